"""The real torchrun, with its store on the loopback interface. By itself it would listen on all of them."""

import os
import socket
import subprocess
import sys

import torch.distributed as dist
from torch.distributed import run

from tests.ranks import LOOPBACK
from tests.scripts import ROOT


def torchrun(rank_count, *arguments):
    command = [sys.executable, "-m", __name__, f"--nproc-per-node={rank_count}", *map(str, arguments)]
    # With no attempts allowed, the store's clients cannot ask the name server about 127.0.0.1.
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1", "RES_OPTIONS": "attempts:0"}
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as agent:
        try:
            output = agent.communicate(timeout=240)[0]
        finally:
            # Not a kill, after which it could not end its ranks.
            agent.terminate()
    return subprocess.CompletedProcess(command, agent.returncode, output)


def loopback_store():
    """Any later store of this process on the same port shares this one's server."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


if __name__ == "__main__":
    store = loopback_store()
    run.main(["--master-addr=127.0.0.1", f"--master-port={store.port}", *sys.argv[1:]])
