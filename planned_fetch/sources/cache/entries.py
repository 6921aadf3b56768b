"""What a cache keeps, and its form as a file.

A file is the columns, each on a multiple of 64 bytes, then their layout as JSON, its length, and a checksum.
"""

import json
import struct
import zlib
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

# NumPy and Arrow arrays, by name.
Entry: TypeAlias = dict[str, Any]

FORMAT = 2
_ALIGNMENT = 64
_LAYOUT_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
# The same numbers, many times as fast. It comes with pypaimon.
_crc32: Callable[[Any, int], int] = (import_module("isal.isal_zlib") if find_spec("isal") else zlib).crc32


class Parcel(NamedTuple):
    """An entry that may not have been made yet."""

    key: str
    load: Callable[[], Entry]


def bytes_of(entry: Entry) -> int:
    return sum(column.nbytes for column in entry.values())


def file_contents(key: str, entry: Entry) -> list[memoryview]:
    """The pieces of the entry's file, in order."""
    pieces, layout, offset = [], [], 0
    for name, column in entry.items():
        is_array = isinstance(column, np.ndarray)
        data = [np.ascontiguousarray(column).reshape(-1).view(np.uint8).data] if is_array else _arrow_stream(column)
        length = sum(map(len, data))
        layout.append([name, offset, length, [column.dtype.str, column.shape] if is_array else None])
        padding = -length % _ALIGNMENT
        pieces += [*data, memoryview(bytes(padding))]
        offset += length + padding
    text = json.dumps(layout).encode()
    pieces.append(memoryview(text + _LAYOUT_LENGTH.pack(len(text))))
    return [*pieces, memoryview(_checksum(key, pieces))]


def mapped_entry(key: str, path: Path) -> Entry | None:
    """Read-only views of the file, which outlast its removal. None if it is damaged, or is another key's."""
    with pa.memory_map(str(path)) as file:
        data = file.read_buffer()
    body = memoryview(data)[: -_CHECKSUM.size]
    if not body or _checksum(key, [body]) != data[len(body) :].to_pybytes():
        return None
    layout_end = len(body) - _LAYOUT_LENGTH.size
    (layout_length,) = _LAYOUT_LENGTH.unpack(body[layout_end:])
    layout = json.loads(bytes(body[layout_end - layout_length : layout_end]))
    return {name: _column(data.slice(offset, length), form) for name, offset, length, form in layout}


class _Sink:
    """Arrow hands a file its buffers themselves, so keeping those copies nothing."""

    closed = False

    def __init__(self) -> None:
        self.pieces: list[memoryview] = []

    def write(self, data: Any) -> None:
        self.pieces.append(memoryview(data))


def _arrow_stream(column: pa.Array) -> list[memoryview]:
    batch, sink = pa.record_batch([column], ["cells"]), _Sink()
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
        writer.write_batch(batch)
    return sink.pieces


def _column(data: pa.Buffer, form: tuple[str, list[int]] | None) -> Any:
    if form is None:
        return pa.ipc.open_stream(data).read_next_batch().column(0)
    dtype, shape = form
    return np.frombuffer(data, dtype).reshape(shape)


def _checksum(key: str, pieces: Iterable[memoryview]) -> bytes:
    checksum = _crc32(key.encode(), 0)
    for piece in pieces:
        checksum = _crc32(piece, checksum)
    return _CHECKSUM.pack(checksum)
