"""Finds cells in the entries of a cache, and puts them in the order that was asked for."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from planned_fetch.io.cache import Cache
from planned_fetch.io.disk_cache import CacheItem
from planned_fetch.tables.convert import (
    Array,
    Cells,
    Column,
    allocate,
    are_alike,
    joined,
    one_by_one,
    take,
    take_column,
    tensor_from,
)
from planned_fetch.util import Indices

# Columns to read, and the rows to read them at.
Request: TypeAlias = tuple[Sequence[str], Indices]
# Gives what a dataset would ask of its table to make these samples. The columns are grouped alike in every answer.
RequestsFor: TypeAlias = Callable[[Indices], Sequence[Request]]


class _Piece(NamedTuple):
    """The cells of one request that lie in one cache item."""

    names: Sequence[str]
    # Their positions among the request's rows, and among the item's.
    slots: Indices
    offsets: Indices


@attrs.frozen(eq=False)
class RowIndex:
    """Says which of some numbered cache items has each row: the table's blocks, row subsets, or BLOB groups."""

    cache: Cache
    item: Callable[[int], CacheItem]
    # For each column, the position of each item's first row among `rows`.
    starts: Mapping[str, Indices]
    # Each item's estimated size, if the items are to be loaded ahead.
    item_bytes: Sequence[float] = ()
    # For each column, the rows that the items have, in ascending order. None means all of the table's.
    rows: Mapping[str, Array] | None = None
    # The key under which `rows` is itself cached.
    rows_key: str | None = None
    # Where each of `rows` is once the items are joined, if they are not in ascending order there.
    places: Array | None = None

    def find(self, requests: Sequence[Request]) -> "GatherPlan | None":
        """Return where the requested cells are, or None if a row is not here. Nothing is loaded yet."""
        pieces: dict[int, list[_Piece]] = {}
        for names, rows in requests:
            positions = rows if self.rows is None else positions_among(self.rows[names[0]], rows)
            if positions is None:
                return None
            positions = positions if self.places is None else self.places[positions]
            for number, slots, offsets in split(self.starts[names[0]], positions.ravel()):
                pieces.setdefault(number, []).append(_Piece(names, slots, offsets))
        return GatherPlan(self.cache, requests, [(self.item(number), own) for number, own in pieces.items()])


class GatherBuffer(NamedTuple):
    """The cells of a few steps, copied into one array for each column, so that a batch takes one `take` of each."""

    # For each column, the rows that it has, in ascending order.
    rows: dict[str, Array]
    columns: dict[str, Column]


@attrs.frozen(eq=False)
class GatherPlan:
    """The cache items that have the cells of some requests, and where in each they are."""

    _cache: Cache
    _requests: Sequence[Request]
    _pieces: list[tuple[CacheItem, list[_Piece]]]

    @property
    def is_loaded(self) -> bool:
        return all(self._cache.is_loaded(item.key) for item, _ in self._pieces)

    def cells(self) -> dict[str, Cells]:
        """Return each column's cells in the order of its request, loading the items that are not in the cache."""
        taken = self._taken(
            lambda column, at: column.take(at, 0) if isinstance(column, np.ndarray) else take(column, at)
        )
        return {name: _assembled(taken[name], rows.shape) for names, rows in self._requests for name in names}

    def to_buffer(self) -> GatherBuffer:
        """Copy the cells of requests whose rows ascend. A column is left out if one array cannot hold it."""
        columns = {
            name: joined([column for _, column in sorted(pieces, key=lambda piece: piece[0][0])])
            for name, pieces in self._taken(take_column).items()
            if pieces
        }
        return GatherBuffer(
            {name: rows for names, rows in self._requests for name in names},
            {name: column for name, column in columns.items() if column is not None},
        )

    def _taken(self, take_from: Callable[[Column, Indices], Any]) -> dict[str, list[tuple[Indices, Any]]]:
        """Return, for each column, the slots and the values that each item gives."""
        taken: dict[str, list[tuple[Indices, Any]]] = {name: [] for names, _ in self._requests for name in names}
        # Held items come first, since loading the others may evict them.
        for item, pieces in sorted(self._pieces, key=lambda pair: pair[0].key not in self._cache):
            entry = self._cache.get(item)
            for names, slots, offsets in pieces:
                for name in names:
                    taken[name].append((slots, take_from(entry[name], offsets)))
        return taken


def find_loaded(
    cache: Cache, requests: Sequence[Request], indexes_of: Callable[[str], Sequence[RowIndex]]
) -> GatherPlan | None:
    """Return where the cells are among the loaded items of each column's indexes, or None if one is in none of them.

    A cell comes from the first index that has it. Each index must list its `rows`.
    """
    pieces: dict[str, tuple[CacheItem, list[_Piece]]] = {}
    for all_names, shaped in requests:
        for indexes, group in itertools.groupby(all_names, indexes_of):
            names, rows = list(group), shaped.ravel()
            searches = [(index, *_searched(index.rows[names[0]], rows)) for index in indexes if index.rows]
            # Before any item is looked for, which takes a call to the file system.
            if not np.any([is_held for _, _, is_held in searches], axis=0).all():
                return None
            is_missing = np.ones(len(rows), bool)
            for index, positions, is_held in searches:
                slots = np.flatnonzero(is_held & is_missing)
                places = positions[slots] if index.places is None else index.places[positions[slots]]
                for number, own, offsets in split(index.starts[names[0]], places):
                    if cache.is_loaded((item := index.item(number)).key):
                        pieces.setdefault(item.key, (item, []))[1].append(_Piece(names, slots[own], offsets))
                        is_missing[slots[own]] = False
            if is_missing.any():
                return None
    return GatherPlan(cache, requests, list(pieces.values()))


def positions_among(held: Array, rows: Indices) -> Indices | None:
    """Return where each of `rows` is in the ascending `held`, or None if one is not there."""
    positions, is_held = _searched(held, rows)
    return positions if is_held.all() else None


def _searched(held: Array, rows: Indices) -> tuple[Indices, Array]:
    """Return where each of `rows` belongs in the ascending `held`, and whether it is there."""
    if not len(held):
        return rows, np.zeros(rows.shape, bool)
    # Unless the types are equal, NumPy converts all of `held`.
    positions = held.searchsorted(rows.astype(held.dtype, copy=False))
    return positions, held.take(positions, mode="clip") == rows


def split(starts: Indices, positions: Indices) -> Iterator[tuple[int, Indices, Indices]]:
    """Sort positions into the runs that begin at `starts`.

    For each run that has some, yield its number, which of the positions it has, and their offsets in it.
    """
    if not len(positions):
        return
    numbers = starts.searchsorted(positions, "right") - 1
    slots = numbers.argsort(kind="stable")
    offsets = (positions - starts[numbers])[slots]
    numbers = numbers[slots]
    changes = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
    for start, end in itertools.pairwise([0, *changes.tolist(), len(positions)]):
        yield int(numbers[start]), slots[start:end], offsets[start:end]


def _assembled(pieces: Sequence[tuple[Indices, "Array | Cells"]], shape: tuple[int, ...]) -> Cells:
    """Put one column's cells in order, from the slots and the values that each item gave."""
    count = sum(len(slots) for slots, _ in pieces)
    if pieces and are_alike([values for _, values in pieces]):
        first: Any = pieces[0][1]
        stacked, out = allocate(shape + first.shape[1:], first.dtype)
        out = out.reshape(count, *first.shape[1:])
        for slots, values in pieces:
            out[slots] = values
        return stacked
    cells: list[Any] = [None] * count
    for slots, values in pieces:
        listed = one_by_one(tensor_from(values) if isinstance(values, np.ndarray) else values)
        for slot, cell in zip(slots.tolist(), listed, strict=True):
            cells[slot] = cell
    return cells
