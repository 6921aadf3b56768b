"""Running the examples as their users do."""

import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_python(*arguments, exit_code=0, **environment):
    """The standard output. It ends only when every worker, which shares that pipe, is gone too."""
    command = [sys.executable, "-u", *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=240)
    assert finished.returncode == exit_code, finished.stdout + finished.stderr
    return finished.stdout
