"""What names a cache's entries. Two share a key only if they hold the same."""

import functools
import hashlib
import os
from importlib import metadata
from typing import Any

import numpy as np
import pyarrow as pa

from planned_fetch.sources.cache.entries import FORMAT


def key_of(*parts: Any) -> str:
    """A name for what follows from these parts alone. They are arrays, or have an exact `repr`."""
    digest = hashlib.sha256(_software().encode())
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        digest.update(repr((part.dtype.str, part.shape) if is_array else [part]).encode())
        digest.update(np.ascontiguousarray(part).data if is_array else b"")
    return digest.hexdigest()[:32]


def stamp_of(status: os.stat_result) -> str:
    """Tells a local file from all others, and from itself before a write. A modification time can be set at will."""
    return f"{status.st_dev} {status.st_ino} {status.st_ctime_ns} {status.st_mtime_ns}"


@functools.cache
def _software() -> str:
    """An upgrade may mend how something is decoded, so it must not find what came before."""
    names = ("planned-fetch", "pypaimon")
    versions = [found.version for name in names for found in metadata.distributions(name=name)]
    return f"{FORMAT} {pa.__version__} {sorted(set(versions))}"
