import pytest

from tests.integrations.trainer_runs import Host


@pytest.fixture(scope="module")
def host():
    with Host("tests.docs.trainers") as running:
        yield running


def test_lightning(host, tmp_path):
    ((first, resumed),) = host.run("follow_lightning", tmp_path)
    assert (first, resumed) == ([32, 8, 32, 8], [32, 8])


def test_transformers(host, tmp_path):
    assert host.run("follow_transformers", tmp_path) == [(3, 1)]


def test_accelerate(host, tmp_path):
    ((first, resumed, labels),) = host.run("follow_accelerate", tmp_path)
    assert (len(first), resumed, labels) == (104, first[100:], [32, 33, 34])
