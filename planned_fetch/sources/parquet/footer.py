"""The end of a Parquet file, and the fingerprint that stands for the file in an identity."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import attrs
import pyarrow.parquet as pq

_MAGIC = b"PAR1"
_TRAILER_BYTES = 8
# Rows can change order without changing the footer, so a few stretches of data are hashed with it.
_PROBE_COUNT = 4
_PROBE_BYTES = 2**14
_COLUMN_PROBE_BYTES = 2**11


@attrs.frozen
class Footer:
    data: bytes
    # A stored format.
    fingerprint: str
    # Whether the fingerprint has seen every byte of the file.
    is_exhaustive: bool


def footer_start(read_at: Callable[[int, int], bytes], size: int, path: Path | str) -> int:
    """`read_at` takes an offset and a length."""
    trailer = read_at(max(size - _TRAILER_BYTES, 0), min(_TRAILER_BYTES, size))
    start = size - _TRAILER_BYTES - int.from_bytes(trailer[:4], "little")
    if trailer[4:] != _MAGIC or start < len(_MAGIC):
        raise ValueError(f"{path} {_fault(read_at(0, min(32, size)), trailer)}.")
    return start


def read_footer(source: BinaryIO, path: Path) -> Footer:
    def read_at(offset: int, length: int) -> bytes:
        # Past the file object's buffer, which could still hold what a writer has replaced.
        return os.pread(source.fileno(), length, offset)

    size = os.fstat(source.fileno()).st_size
    start = footer_start(read_at, size, path)
    data = read_at(start, size - start)
    is_exhaustive = start <= _PROBE_COUNT * _PROBE_BYTES
    if is_exhaustive:
        probes = [read_at(0, start)]
    else:
        offsets = ((start - _PROBE_BYTES) * number // (_PROBE_COUNT - 1) for number in range(_PROBE_COUNT))
        probes = [read_at(offset, _PROBE_BYTES) for offset in offsets]
    fingerprint = hashlib.sha256(b"".join([size.to_bytes(8, "little"), *probes, data])).hexdigest()
    return Footer(data, fingerprint, is_exhaustive)


def with_every_column(footer: Footer, source: BinaryIO, metadata: pq.FileMetaData) -> str:
    """The fingerprint for an identity: a narrow column, such as labels, lies between the footer's own probes."""
    if footer.is_exhaustive or not metadata.num_row_groups:
        return footer.fingerprint
    hashed, size = hashlib.sha256(footer.fingerprint.encode()), os.fstat(source.fileno()).st_size
    last = metadata.num_row_groups - 1
    for number in sorted({last * step // (_PROBE_COUNT - 1) for step in range(_PROBE_COUNT)}):
        group = metadata.row_group(number)
        for chunk in map(group.column, range(group.num_columns)):
            first, length = chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size
            for offset in (first + (length - _COLUMN_PROBE_BYTES) // 2, first + length - _COLUMN_PROBE_BYTES):
                hashed.update(os.pread(source.fileno(), _COLUMN_PROBE_BYTES, min(max(offset, 0), size)))
    return hashed.hexdigest()


def _fault(head: bytes, trailer: bytes) -> str:
    if trailer.endswith(b"PARE"):
        return "is encrypted, which is not supported. Decrypt it first"
    if head.startswith(_MAGIC):
        return "has no whole Parquet footer: it is truncated, or still being written. Restore it, or leave it out"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the Parquet file itself. Fetch that with `git lfs pull`"
    return f"is not a Parquet file: it begins with {head[:8]!r}, not {_MAGIC!r}. Leave it out of paths"
