"""Where a command writes. A file that cannot or must not be written is refused before any work is done."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from planned_fetch.cli.output import Refusal

_SUFFIXES = {"sheet": (".png", ".jpg", ".jpeg"), "plot": (".png", ".svg", ".pdf")}
_STDOUT, _STDERR = 1, 2


def require_writable(state: Path | None, **options: Path | None) -> None:
    """Each path is named as its option is."""
    paths = {option: path for option, path in options.items() if path}
    if len(set(map(os.path.realpath, paths.values()))) < len(paths):
        raise Refusal(f"--{' and --'.join(paths)} name the same file. Give each its own.")
    for option, path in paths.items():
        if not path.parent.is_dir():
            raise Refusal(f"--{option} is {path}, but there is no folder {path.parent}.")
        if (suffixes := _SUFFIXES.get(option)) and path.suffix.lower() not in suffixes:
            raise Refusal(f"--{option} is {path}, but must end in one of {', '.join(suffixes)}.")
        if state and path.exists() and any(each.samefile(state) for each in (path, path.resolve().parent)):
            raise Refusal(f"{path} belongs to the checkpoint, and would be overwritten. Write to another file.")


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps what the user's code prints out of the answer. C libraries and child processes write to the descriptor."""
    original = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, _STDOUT)
        os.close(original)
