import gc
import os
import signal
from pathlib import Path
from unittest import mock

import pyarrow.fs
import pytest
from hypothesis import HealthCheck, settings

import tests.forks  # noqa: F401 (the fork server is the same whichever test starts it)
from tests.startup import sitecustomize

# Before any S3 client exists, or its SDK calls a metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# With these, an s3:// path in a test would mean the developer's own server, or AWS.
for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"):
    os.environ.pop(name, None)
# torch's store would ask the name server about 127.0.0.1.
os.environ["RES_OPTIONS"] = "attempts:0"
# Before torch is imported. Its idle threads would spin, on cores that other tests need.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# As would those of NumPy's OpenBLAS, in each new interpreter.
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"
# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would wait for it in vain.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "read_ahead_may_fail: the test provokes failures in reading ahead")


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of a test's name, which must be the same in each process: gzip, for one, writes the time."""
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported here lives to the end. Unless it is set aside, each `gc.collect()` and each fork pays for it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Those with Ray or S3 go first, or they would run alone at the end.

    Next come those that fork most, since a fork's cost grows with the process, which doubles during a run.
    """
    longest = ["new_arrow/test_ray", "new_arrow/test_two_hosts", "new_arrow/test_manual", "s3/"]
    first = [f"tests/{start}" for start in (*longest, "integrations/test_against_torch", "workers/", "loader/")]
    items.sort(key=lambda item: [not item.nodeid.startswith(start) for start in first])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file's tests share their fixtures in one process, and so do all that need the S3 server."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return "tests/s3" if nodeid.startswith("tests/s3/") else super()._split_scope(nodeid)

    return Scheduling(config, log)


@pytest.fixture(autouse=True, scope="module")
def _set_aside_survivors():
    """As after collection, for what the earlier files have imported and cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _no_default_s3_host():
    """Without an endpoint or a region, this lookup comes before any request."""
    refusal = AssertionError("A test must give S3 a loopback endpoint and a region.")
    with mock.patch.object(pyarrow.fs, "resolve_s3_region", side_effect=refusal):
        yield


@pytest.fixture(autouse=True, scope="session")
def _read_ahead_log(tmp_path_factory):
    """One file serves all tests, since the fork server keeps the environment in which it started."""
    path = tmp_path_factory.mktemp("read-ahead") / "failures"
    path.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(sitecustomize.PATH_VARIABLE, str(path))
        patch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)
        yield path


@pytest.fixture(autouse=True)
def read_ahead_failures(request, _read_ahead_log):
    """Fail a test in which reading ahead failed in any process, unless it is marked `read_ahead_may_fail`.

    The value is the file that has a line for each of the test's failures.
    """
    yield _read_ahead_log
    if failures := _read_ahead_log.read_text():
        _read_ahead_log.write_text("")
        if request.node.get_closest_marker("read_ahead_may_fail") is None:
            pytest.fail(f"{failures}If the test provokes this, give it @pytest.mark.read_ahead_may_fail.", False)


@pytest.fixture
def journal(tmp_path):
    from tests.datasets import Journal

    return Journal(tmp_path / "journal")
