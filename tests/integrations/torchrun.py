"""The real torchrun, with its store on the loopback interface. By itself it would listen on all of them."""

import os
import socket
import subprocess
import sys

import torch
import torch.distributed as dist
from torch.distributed import run

from tests.forks import run_forked
from tests.ranks import LOOPBACK
from tests.scripts import ROOT

# With no attempts allowed, the store's clients cannot ask the name server about 127.0.0.1.
_ENVIRONMENT = LOOPBACK | {"OMP_NUM_THREADS": "1", "RES_OPTIONS": "attempts:0"}


def torchrun(rank_count, *arguments):
    """As on the command line: the agent and each rank is a new interpreter."""
    command = [sys.executable, "-m", __name__, f"--nproc-per-node={rank_count}", *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | _ENVIRONMENT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as agent:
        try:
            output = agent.communicate(timeout=240)[0]
        finally:
            # Not a kill, after which it could not end its ranks.
            agent.terminate()
    return subprocess.CompletedProcess(command, agent.returncode, output)


def forking_torchrun(rank_count, *arguments):
    """The same agent in its mode that forks the ranks, which spares each its imports. It takes a script's path."""
    return run_forked(_run_agent, f"--nproc-per-node={rank_count}", "--start-method=fork", "--run-path", *arguments)


def loopback_store():
    """Any later store of this process on the same port shares this one's server."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def _run_agent(*arguments):
    os.environ.update(_ENVIRONMENT)
    torch.set_num_threads(1)
    store = loopback_store()
    run.main(["--master-addr=127.0.0.1", f"--master-port={store.port}", *map(str, arguments)])


if __name__ == "__main__":
    _run_agent(*sys.argv[1:])
