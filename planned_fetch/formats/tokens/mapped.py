"""Copies byte ranges out of local files, which are mapped into memory as far as a process can afford that."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planned_fetch.datasets.array_cache import map_file
from planned_fetch.io.files import ByteRange, read_local
from planned_fetch.io.scan import Record
from planned_fetch.util import Indices

# For all datasets of a process. Linux allows it 65,530 mappings, and random reads come to cost it 1/512 of what it has
# mapped in page tables. Files beyond these limits are opened for each read.
MAX_MAPPED_FILES = 2**13
MAX_MAPPED_BYTES = 2**35

# From this many equally long ranges of one file on, one NumPy gather is quicker than a slice for each.
_MIN_GATHERED = 32

# By the id of each mapping.
_mapped_sizes: dict[int, int] = {}


class MappedFiles:
    """Local files, each mapped at its first read. No descriptor stays open, and a pickled copy has mapped nothing."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self._contents: dict[int, memoryview | _Unmapped] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFiles, (self._records,)

    def read(self, numbers: Indices, offsets: Indices, lengths: Indices | int) -> memoryview:
        """Return these ranges of the files with these numbers, joined."""
        listed, contents = numbers.tolist(), {}
        try:
            for number in set(listed):
                # Before the read, since to touch what was cut off a mapped file ends the process.
                self._records[number].require_unchanged()
                contents[number] = self._contents.get(number) or self._open(number)
            data = _joined(contents, listed, offsets, np.asarray(lengths))
            for number in contents:
                self._records[number].require_unchanged()
        except Exception:
            # What was mapped may be the other file, and the right one may come back.
            self._contents = {}
            raise
        return data

    def _open(self, number: int) -> "memoryview | _Unmapped":
        record = self._records[number]
        content: memoryview | _Unmapped = _Unmapped(record.path)
        sizes = list(_mapped_sizes.values())
        if len(sizes) < MAX_MAPPED_FILES and sum(sizes) + record.size <= MAX_MAPPED_BYTES:
            content = map_file(record.path).data
            _mapped_sizes[id(content)] = record.size
            weakref.finalize(content, _mapped_sizes.pop, id(content))
        self._contents[number] = content
        return content


def _joined(
    contents: Mapping[int, "memoryview | _Unmapped"], numbers: list[int], offsets: Indices, lengths: Indices
) -> memoryview:
    content = contents[numbers[0]] if len(contents) == 1 and len(numbers) >= _MIN_GATHERED else None
    if isinstance(content, memoryview) and lengths.min() == (length := int(lengths.max())) > 0:
        # A row begins at every byte.
        rows = np.ndarray((len(content) - length + 1, length), np.uint8, content, strides=(1, 1))
        return rows[offsets].ravel().data
    ranges = zip(numbers, offsets.tolist(), (offsets + lengths).tolist(), strict=True)
    return memoryview(b"".join([contents[number][start:stop] for number, start, stop in ranges]))


class _Unmapped:
    """A file that is sliced as a mapping is."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getitem__(self, wanted: slice) -> bytes:
        return read_local([ByteRange(self._path, wanted.start, wanted.stop - wanted.start)], str)[0]
