"""Running a few lines as a trainer of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python_path():
    """A PYTHONPATH with which another interpreter finds the tests' modules, wherever it runs."""
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def start_script(lines, prefix=(), **options):
    program = "from tests.datasets import *\n" + textwrap.dedent(lines)
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", program], cwd=ROOT, text=True, stdout=subprocess.PIPE, **options
    )


def run_script(lines, prefix=()):
    with start_script(lines, prefix) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    return output
