"""New processes that start at once, as forks of a server that has done the slow imports.

They share its hash seed and the environment in which it started. A test of a truly new interpreter uses a subprocess.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["tests.preloaded"])


def run_forked(function, *arguments):
    """The exit code, and both streams as one. They end only when every worker, which shares them, is gone too."""
    reader, writer = FORK_SERVER.Pipe(duplex=False)
    process = FORK_SERVER.Process(target=_run, args=(writer, function, arguments))
    with reader, open(reader.fileno(), closefd=False) as stream:
        with writer:
            process.start()
        try:
            output = stream.read()
            process.join()
        finally:
            # Not a kill, after which torchrun could not end its ranks.
            process.terminate()
    return subprocess.CompletedProcess(arguments, process.exitcode, output)


def as_main(script, *arguments):
    sys.argv = [str(script), *map(str, arguments)]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _run(writer, function, arguments):
    with writer:
        os.dup2(writer.fileno(), 1)
        os.dup2(writer.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    # Its own workers start as a script's would.
    multiprocessing.set_start_method(None, force=True)
    function(*arguments)
