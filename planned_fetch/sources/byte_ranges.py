"""Reading byte ranges of files, each in full or not at all."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class ByteRange(NamedTuple):
    path: str
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


def read_local(ranges: Sequence[ByteRange], local_path: Callable[[str], str]) -> list[bytes]:
    """One file is open at a time, and none afterwards."""
    slots_by_path: dict[str, list[int]] = {}
    for slot, wanted in enumerate(ranges):
        slots_by_path.setdefault(wanted.path, []).append(slot)
    values = [b""] * len(ranges)
    for path, slots in slots_by_path.items():
        descriptor = os.open(local_path(path), os.O_RDONLY)
        try:
            for slot in slots:
                wanted = ranges[slot]
                values[slot] = complete(os.pread(descriptor, wanted.length, wanted.offset), wanted)
        finally:
            os.close(descriptor)
    return values


def merged_ranges(
    ranges: Iterable[ByteRange], max_gap_bytes: int, max_merged_bytes: float = math.inf
) -> dict[ByteRange, list[ByteRange]]:
    """Ranges that cover all of these, each with those that it covers. Only a single range exceeds the limit."""
    runs: list[list[ByteRange]] = []
    ends: list[int] = []
    for wanted in sorted({wanted for wanted in ranges if wanted.length}):
        if (
            runs
            and wanted.path == runs[-1][0].path
            and wanted.offset - ends[-1] <= max_gap_bytes
            and (wanted.end <= ends[-1] or wanted.end - runs[-1][0].offset <= max_merged_bytes)
        ):
            runs[-1].append(wanted)
            ends[-1] = max(ends[-1], wanted.end)
        else:
            runs.append([wanted])
            ends.append(wanted.end)
    return {
        ByteRange(run[0].path, run[0].offset, end - run[0].offset): run for run, end in zip(runs, ends, strict=True)
    }


def complete(data: bytes, wanted: ByteRange) -> bytes:
    if len(data) != wanted.length:
        raise ValueError(
            f"{wanted.path} gave {len(data)} bytes at offset {wanted.offset}, where a read needs "
            f"{wanted.length}. The file is truncated: restore it."
        )
    return data
