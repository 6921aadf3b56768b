"""Running a function on several real ranks, with gloo on the loopback interface."""

import os
import pickle
import socket
import tempfile
import traceback
from pathlib import Path

import torch.distributed as dist

from tests.forks import FORK_SERVER

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "MASTER_ADDR": "127.0.0.1"}


def on_ranks(world_size, function, *arguments):
    """Each rank's `function(rank, *arguments)`, or the exception that it raised."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            FORK_SERVER.Process(target=_run, args=(rank, world_size, Path(folder), function, arguments))
            for rank in range(world_size)
        ]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(120)
        finally:
            for process in ranks:
                process.kill()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world_size)]


def _run(rank, world_size, folder, function, arguments):
    os.environ.update(LOOPBACK)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
    try:
        result = function(rank, *arguments)
    except Exception as error:
        traceback.print_exc()
        result = error
    (folder / str(rank)).write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
