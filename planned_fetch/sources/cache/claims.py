"""Locks between processes that only save work: nothing goes wrong if two of them think that they hold one."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

_FIRST_NAP_S, _LONGEST_NAP_S = 0.0005, 0.02


@contextlib.contextmanager
def claim(path: Path, patience_s: float) -> Iterator[None]:
    """Wait for the holder to finish or to die, but go on after `patience_s`, or if the lock cannot be made."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            held.callback(os.close, _acquire(path, patience_s))
            # Removal is what frees the lock: a child that was forked meanwhile has the descriptor too.
            held.callback(remove, path)
        yield


def is_claimed(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def remove(path: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _acquire(path: Path, patience_s: float) -> int:
    deadline, nap_s = time.monotonic() + patience_s, _FIRST_NAP_S
    while (descriptor := _try_to_lock(path)) is None:
        if time.monotonic() > deadline:
            remove(path)
            raise TimeoutError(path)
        time.sleep(nap_s)
        nap_s = min(2 * nap_s, _LONGEST_NAP_S)
    return descriptor


def _try_to_lock(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(os.close, descriptor)
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file since it was opened.
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                on_failure.pop_all()
                return descriptor
    return None
