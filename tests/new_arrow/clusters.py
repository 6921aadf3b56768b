"""Ray clusters that talk to nothing outside themselves, and datasets for their workers."""

import contextlib
import ctypes
import os
import tempfile
from pathlib import Path
from unittest import mock

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams
from torch.utils.data import get_worker_info

from planned_fetch import Source, rng
from tests.datasets import AllRandomness, frozen
from tests.scripts import python_path

# Ray would ask a cloud's metadata server about TPUs.
NO_TPU = {"TPU": 0}
_STORE_BYTES = 2**27


@contextlib.contextmanager
def cluster(cpu_count, **options):
    """A head node, which this process is connected to. The environment is that of examples/train_ray.py's."""
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, HOME=home, RES_OPTIONS="attempts:0", PYTHONPATH=python_path(), RAY_TMPDIR=home),
    ):
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        options = {"resources": NO_TPU, "object_store_memory": _STORE_BYTES, "include_dashboard": False, **options}
        with ray.init("local", num_cpus=cpu_count, **options) as context:
            yield context.address_info["gcs_address"]


def start_node(address, cpu_count, own_address="127.0.0.1"):
    """Start a further node. `ray start` refuses to, under the variable that keeps Ray from routing to 8.8.8.8."""
    settings = RayParams(
        gcs_address=address,
        node_ip_address=own_address,
        num_cpus=cpu_count,
        resources=dict(NO_TPU),
        object_store_memory=_STORE_BYTES,
        include_log_monitor=False,
        node_manager_port=0,
        dashboard_agent_listen_port=None,
    )
    return Node(settings, head=False, shutdown_at_exit=True, spawn_reaper=True)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(3600)


class Pictures(AllRandomness):
    """Samples with every kind of randomness, and an array that is large enough for shared memory."""

    def __getitem__(self, index):
        return {**super().__getitem__(index), "pixels": rng().integers(0, 256, (3, 128, 128), "u1")}


class InBlocks(Source):
    """Sixty-four samples in eight blocks. The journal has the node on which each block is read, and loaded ahead."""

    block_lengths = (8,) * 8

    def __init__(self, journal):
        self.journal = journal

    def __len__(self):
        return 64

    def read(self, indices):
        self._note("read", indices)
        return [{"index": index} for index in indices.tolist()]

    def decode(self, sample):
        return {**sample, "noise": rng().random()}

    def prefetch(self, lookahead, step):
        self._note("hint", lookahead.reads(range(step, step + 4))[0])

    def _note(self, what, indices):
        for block in set((indices // 8).tolist()) if get_worker_info() else ():
            self.journal.write(what, block, f"node-{ray.get_runtime_context().get_node_id()}")


def take(batches, count):
    return [frozen(next(batches)) for _ in range(count)]
