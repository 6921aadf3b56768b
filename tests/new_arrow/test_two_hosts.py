"""Runs across two hosts give a local run's bytes. two_hosts.py has the hosts and the jobs."""

import gzip
import json
import os
import pickle
import subprocess

import pytest

from tests.new_arrow.clusters import take
from tests.new_arrow.two_hosts import MYSELF, STEPS, loader_in
from tests.scripts import ROOT, python_path

pytestmark = pytest.mark.timeout(600)

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]


@pytest.fixture
def folder(tmp_path):
    probe = "ip link add name one type veth peer name two && mount -t tmpfs own . && command -v nsenter"
    try:
        subprocess.run([*UNSHARE, "sh", "-c", probe], cwd=tmp_path, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", error)
        pytest.skip(f"Two hosts need unshare, nsenter, ip, and leave to make network namespaces: {cause}")
    for name in ("own", "lines"):
        (tmp_path / name).mkdir()
    for number in range(6):
        rows = ({"id": row, "length": 1 + row * 7 % 40} for row in range(100 * number, 100 * number + 100))
        (tmp_path / f"lines/{number}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    return tmp_path


def run(job, folder):
    environment = os.environ | {"PYTHONPATH": python_path()}
    subprocess.run([*UNSHARE, *MYSELF, job, folder], cwd=ROOT, env=environment, check=True)
    return {path.stem: pickle.loads(path.read_bytes()) for path in folder.glob("*.pickle")}


def test_torchrun_with_a_cache_dir_on_each_host(folder):
    results = run("under_torchrun", folder)
    assert not any((folder / "own").iterdir())
    for rank in range(2):
        batches, restarts, cached_files = results[f"rank-{rank}"]
        assert batches == take(loader_in(folder, rank=rank, world_size=2).endless(), STEPS)
        assert (restarts, len(cached_files) > 6) == (2 * rank, True)


def test_a_trainer_on_one_host_and_ray_workers_on_the_other(folder):
    results, local = run("with_ray_workers", folder)["ray"], loader_in(folder).endless()
    assert results["is elsewhere"]
    restarts = []
    for part in ("undisturbed", "killed", "cut briefly", "cut until the node was given up"):
        assert results[part][0] == take(local, STEPS // 4), part
        restarts.append(results[part][1])
    assert restarts[:2] == [0, 1]
    assert restarts[3] > restarts[2]
    assert "private.jsonl" in results["unseen"]
    assert "Every node must see" in results["unseen"]
