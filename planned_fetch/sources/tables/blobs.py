"""Reading byte ranges of files, each in full or not at all."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import attrs

# Enough to cross the framing between neighbouring records, and too little to read another's payload in vain.
_MAX_GAP_BYTES = 256
# Beyond this, two requests at once are quicker than one.
_MAX_REQUEST_BYTES = 8 * 2**20


@attrs.frozen(order=True)
class ByteRange:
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
                values[slot] = _complete(os.pread(descriptor, wanted.length, wanted.offset), wanted)
        finally:
            os.close(descriptor)
    return values


def read_remote(ranges: Sequence[ByteRange], read: Callable[[str, int, int], bytes], parallelism: int) -> list[bytes]:
    """Up to `parallelism` calls of `read(path, offset, length)` at once. Neighbours share a call."""

    def fetch(run: list[ByteRange]) -> dict[ByteRange, bytes]:
        start = run[0].offset
        span = ByteRange(run[0].path, start, max(wanted.end for wanted in run) - start)
        data = _complete(read(span.path, span.offset, span.length), span)
        return {wanted: bytes(data[wanted.offset - start : wanted.end - start]) for wanted in run}

    values = {wanted: b"" for wanted in ranges if not wanted.length}
    # A pool for each call: one that outlived it would be dead in a forked child.
    with ThreadPoolExecutor(parallelism) as pool:
        for fetched in pool.map(fetch, _runs(sorted(set(ranges) - values.keys()))):
            values |= fetched
    return [values[wanted] for wanted in ranges]


def _runs(ordered: Sequence[ByteRange]) -> Iterator[list[ByteRange]]:
    run: list[ByteRange] = []
    for wanted in ordered:
        if run and (
            wanted.path != run[0].path
            or wanted.offset - run[-1].end > _MAX_GAP_BYTES
            or wanted.end - run[0].offset > _MAX_REQUEST_BYTES
        ):
            yield run
            run = []
        run.append(wanted)
    if run:
        yield run


def _complete(data: bytes, wanted: ByteRange) -> bytes:
    if len(data) != wanted.length:
        raise ValueError(
            f"{wanted.path} gave {len(data)} bytes at offset {wanted.offset}, where a read needs "
            f"{wanted.length}. The file is truncated: restore it."
        )
    return data
