"""The end of a Parquet file, and the fingerprint that stands for the file in an identity."""

import hashlib
from pathlib import Path

import attrs
import pyarrow as pa

_MAGIC = b"PAR1"
_TRAILER_BYTES = 8
# Rows can change order without changing the footer, so a few stretches of data are hashed with it.
_PROBE_COUNT = 4
_PROBE_BYTES = 2**14


@attrs.frozen
class Footer:
    data: bytes
    # A stored format.
    fingerprint: str
    # Whether the fingerprint has seen every byte of the file.
    is_exhaustive: bool


def read_footer(source: pa.NativeFile, path: Path) -> Footer:
    size = source.size()
    trailer = source.read_at(_TRAILER_BYTES, max(size - _TRAILER_BYTES, 0))
    start = size - _TRAILER_BYTES - int.from_bytes(trailer[:4], "little")
    if trailer[4:] != _MAGIC or start < len(_MAGIC):
        raise ValueError(f"{path} {_fault(source.read_at(32, 0), trailer)}.")
    data = source.read_at(size - start, start)
    is_exhaustive = start <= _PROBE_COUNT * _PROBE_BYTES
    if is_exhaustive:
        probes = [source.read_at(start, 0)]
    else:
        offsets = ((start - _PROBE_BYTES) * number // (_PROBE_COUNT - 1) for number in range(_PROBE_COUNT))
        probes = [source.read_at(_PROBE_BYTES, offset) for offset in offsets]
    fingerprint = hashlib.sha256(b"".join([size.to_bytes(8, "little"), *probes, data])).hexdigest()
    return Footer(data, fingerprint, is_exhaustive)


def _fault(head: bytes, trailer: bytes) -> str:
    if trailer.endswith(b"PARE"):
        return "is encrypted, which is not supported. Decrypt it first"
    if head.startswith(_MAGIC):
        return "has no whole Parquet footer: it is truncated, or still being written. Restore it, or leave it out"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the Parquet file itself. Fetch that with `git lfs pull`"
    return f"is not a Parquet file: it begins with {head[:8]!r}, not {_MAGIC!r}. Leave it out of paths"
