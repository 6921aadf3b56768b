"""The rows of a table that pass a filter, read by position."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from planned_fetch.arguments import integer_in
from planned_fetch.planning.keys import Indices
from planned_fetch.sources.tables.block_cache import Block, BlockCache
from planned_fetch.sources.tables.columns import (
    Array,
    Cells,
    allocate,
    are_alike,
    column_from,
    one_by_one,
    take,
    tensor_from,
)
from planned_fetch.sources.tables.conditions import Condition
from planned_fetch.sources.tables.names import joined_names
from planned_fetch.sources.tables.storage import HasVideo, Storage

DEFAULT_CACHE_BYTES = 2**30

# Columns to read, and the rows to read them at.
Request: TypeAlias = tuple[Sequence[str], Indices]


@attrs.frozen(eq=False)
class _Part:
    """The rows of one stored block that pass the filter."""

    block: int
    length: int
    # A bit for each of the block's rows, or None when all pass.
    passing: npt.NDArray[np.uint8] | None = None


class Table:
    """Some columns of the rows that pass `where`, numbered from 0 in the storage's order."""

    def __init__(self, storage: Storage, columns: Sequence[str], where: Condition | None, cache_bytes: int) -> None:
        cache_bytes = integer_in(cache_bytes, "cache_bytes", 0)
        storage.require_readable([*columns, *(where.columns if where else ())])
        self.identity = storage.identity.including(columns=joined_names(columns), where=where.text if where else None)
        self._storage = storage
        self._columns = list(columns)
        self.video_columns = storage.video_columns if isinstance(storage, HasVideo) else frozenset()
        self._payload_columns = storage.blob_columns - self.video_columns
        self._parts = [part for part in _parts_passing(storage, where) if part.length]
        starts = list(itertools.accumulate((part.length for part in self._parts), initial=0))
        self._starts = np.array(starts, np.int64)
        self._cache = BlockCache(cache_bytes, starts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def block_lengths(self) -> Indices:
        return np.diff(self._starts)

    def blocks_of(self, rows: Indices) -> Indices:
        return self._starts.searchsorted(rows, "right") - 1

    def remembered(self, name: str, compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        """Small arrays that follow from this table and `name` alone. With a cache directory they are computed once."""
        return compute()

    def scan_blocks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Any columns of every row, a block at a time and past the cache. No block is empty."""
        self._storage.require_readable(columns)
        return (self._decode(part, columns) for part in self._parts)

    def scan(self, columns: Sequence[str]) -> pa.Table:
        """Any columns of every row, read past the cache."""
        self._storage.require_readable(columns)
        if not self._parts:
            return pa.schema(map(self._storage.schema.field, columns)).empty_table()
        return pa.concat_tables(self._decode(part, columns) for part in self._parts)

    def row_ids(self, column: str | None) -> Indices:
        """Each row's id: its value in that hidden column, or else its place in the storage before the filter."""
        starts = list(itertools.accumulate(self._storage.block_lengths, initial=0))
        pieces = [np.empty(0, np.int64)]
        for part in self._parts:
            if column is not None:
                ids = self._decode(part, [column]).column(column)
                if ids.null_count:
                    raise ValueError(f"{ids.null_count} rows of a block have no {column}. Choose anchors by stride.")
                pieces.append(ids.to_numpy())
            elif part.passing is None:
                pieces.append(starts[part.block] + np.arange(part.length))
            else:
                pieces.append(starts[part.block] + np.flatnonzero(np.unpackbits(part.passing)))
        return np.concatenate(pieces)

    def to_arrow(self, rows: Indices) -> pa.Table:
        """The selected columns at valid `rows`, in the storage's own types. It is read past the cache."""
        schema = pa.schema(map(self._storage.schema.field, self._columns))
        if not len(rows):
            return schema.empty_table()
        places, pieces = [], []
        for number, slots, offsets in self._by_block(rows):
            places.append(slots)
            pieces.append(self._decode(self._parts[number], self._columns).take(offsets))
        taken = pa.concat_tables(pieces).take(np.concatenate(places).argsort())
        columns = {name: taken.column(name) for name in self._columns}
        payloads = {name: columns[name].to_pylist() for name in self._payload_columns & columns.keys()}
        if payloads:
            self._replace_references(payloads)
        columns |= {name: pa.array(cells, schema.field(name).type) for name, cells in payloads.items()}
        return pa.table(columns, schema)

    def gather(self, requests: Sequence[Request]) -> dict[str, Cells]:
        """Each column's cells at its rows. No block is decoded twice, and no BLOB read twice."""
        whole = self._cache.whole
        cells, scattered = {}, []
        for names, rows in requests:
            if all(name in whole for name in names):
                for name in names:
                    cells[name] = take(whole[name], rows)
            else:
                scattered.append((names, rows))
        if scattered:
            cells |= self._gather_from_blocks(scattered)
        if not self._payload_columns.isdisjoint(cells):
            self._replace_references(cells)
        if not self.video_columns.isdisjoint(cells):
            shapes = {name: rows.shape for names, rows in requests for name in names if name in self.video_columns}
            cells |= self._frames(cells, shapes)
        return cells

    def _gather_from_blocks(self, requests: Sequence[Request]) -> dict[str, Cells]:
        pieces = {name: _Pieces(rows.shape) for names, rows in requests for name in names}
        wanted: dict[int, list[tuple[Sequence[str], Indices, Indices]]] = {}
        for names, rows in requests:
            for number, slots, offsets in self._by_block(rows.ravel()):
                wanted.setdefault(number, []).append((names, slots, offsets))
        # Held blocks first, since decoding the others may evict them.
        for number in sorted(wanted, key=lambda number: number not in self._cache):
            block = self._cache.get(number, self._decode_block)
            for names, slots, offsets in wanted[number]:
                for name in names:
                    column = block[name]
                    is_array = isinstance(column, np.ndarray)
                    pieces[name].add(slots, column.take(offsets, 0) if is_array else take(column, offsets))
        return {name: column.assembled() for name, column in pieces.items()}

    def _by_block(self, rows: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """For each block with some of `rows`: its number, their places in `rows`, and those in the block."""
        if not len(rows):
            return
        numbers = self._starts.searchsorted(rows, "right") - 1
        slots = numbers.argsort(kind="stable")
        offsets = (rows - self._starts[numbers])[slots]
        numbers = numbers[slots]
        changes = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
        for start, end in itertools.pairwise([0, *changes.tolist(), len(rows)]):
            yield int(numbers[start]), slots[start:end], offsets[start:end]

    def _replace_references(self, cells: Mapping[str, Any]) -> None:
        columns = [cells[name] for name in self._payload_columns if name in cells]
        references = list({reference for column in columns for reference in column} - {None})
        values: dict[bytes | None, Any] = dict(zip(references, self._storage.read_blobs(references), strict=True))
        for column in columns:
            column[:] = (copy.copy(value) if isinstance(value, list) else value for value in map(values.get, column))

    def _frames(self, cells: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Cells]:
        assert isinstance(self._storage, HasVideo)
        references = list({reference for name in shapes for reference in cells[name]} - {None})
        pixels: dict[bytes | None, Array] = dict(zip(references, self._storage.read_frames(references), strict=True))
        return {name: _tensors([pixels.get(each) for each in cells[name]], shape) for name, shape in shapes.items()}

    def _decode_block(self, number: int) -> Block:
        rows = self._decode(self._parts[number], self._columns)
        return {name: column_from(rows.column(name)) for name in self._columns}

    def _decode(self, part: _Part, columns: Sequence[str]) -> pa.Table:
        rows = self._storage.decode(part.block, columns)
        if part.passing is None:
            return rows
        return rows.filter(np.unpackbits(part.passing, count=len(rows)).view(bool))


def _tensors(frames: Sequence[Array | None], shape: tuple[int, ...]) -> Cells:
    if not frames or not are_alike([None if frame is None else frame[None] for frame in frames]):
        return [None if frame is None else tensor_from(frame) for frame in frames]
    assert frames[0] is not None
    stacked, out = allocate(shape + frames[0].shape, frames[0].dtype)
    for place, frame in zip(np.ndindex(shape), frames, strict=True):
        out[place] = frame
    return stacked


def _parts_passing(storage: Storage, where: Condition | None) -> Iterator[_Part]:
    for block, length in enumerate(storage.block_lengths):
        if where is None or not length:
            yield _Part(block, length)
            continue
        passing = where.passes(storage.decode(block, sorted(where.columns)))
        count = int(passing.sum())
        yield _Part(block, count, None if count == length else np.packbits(passing))


class _Pieces:
    """One column's cells as they arrive, a block at a time."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._pieces: list[tuple[Indices, Any]] = []

    def add(self, slots: Indices, values: Array | Cells) -> None:
        self._pieces.append((slots, values))

    def assembled(self) -> Cells:
        count = sum(len(slots) for slots, _ in self._pieces)
        if self._pieces and are_alike([values for _, values in self._pieces]):
            first = self._pieces[0][1]
            stacked, out = allocate(self._shape + first.shape[1:], first.dtype)
            out = out.reshape(count, *first.shape[1:])
            for slots, values in self._pieces:
                out[slots] = values
            return stacked
        cells: list[Any] = [None] * count
        for slots, values in self._pieces:
            listed = one_by_one(tensor_from(values)) if isinstance(values, np.ndarray) else values
            for slot, cell in zip(slots.tolist(), listed, strict=True):
                cells[slot] = cell
        return cells
