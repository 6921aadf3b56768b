"""A table's blocks after its filter: their rows, their keys, and their decoded columns."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from planned_fetch.lazy import lazy
from planned_fetch.planning.keys import Indices
from planned_fetch.sources.cache.cache import Cache
from planned_fetch.sources.cache.entries import Entry, Parcel, bytes_of
from planned_fetch.sources.cache.keys import key_of
from planned_fetch.sources.tables.columns import Array, Column, column_from, joined
from planned_fetch.sources.tables.filters.conditions import Condition
from planned_fetch.sources.tables.filters.passing import parts_passing
from planned_fetch.sources.tables.shelf import Finding, Request, Shelf
from planned_fetch.sources.tables.storage import Storage, scan_in_order

# Joined columns are each process's own, which is what a shared cache is there to avoid.
_MAX_JOINED_BESIDE_A_FOLDER_BYTES = 2**26


class Blocks:
    """The stored blocks in which some row passes `where`, numbered from 0. Safe under threads and forks."""

    def __init__(self, storage: Storage, columns: Sequence[str], where: Condition | None, cache: Cache) -> None:
        self.storage, self.columns, self.cache = storage, list(columns), cache
        parts, self.remembered_keys = parts_passing(storage, where, cache)
        self.parts = [part for part in parts if part.length]
        # The first row of each block, and then the number of rows.
        self.starts = np.array([0, *itertools.accumulate(part.length for part in self.parts)], np.int64)
        # Once every block is held, columns of the whole table. The blocks are then views of these.
        self.whole: Mapping[str, Column] = {}
        # Now, since pickling a type may rename its inner fields.
        self._fields = [(name, str(storage.schema.field(name).type)) for name in columns]
        self._keys: dict[int, str] = {}
        self._may_join = [True]
        self._last_seen_missing = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"whole": {}, "_keys": {}, "_may_join": [True]}

    def __len__(self) -> int:
        return len(self.parts)

    @property
    def row_count(self) -> int:
        return int(self.starts[-1])

    @property
    def is_whole(self) -> bool:
        return len(self.whole) == len(self.columns)

    @property
    def shelf(self) -> Shelf:
        return Shelf(cache=self.cache, parcel=self.parcel, starts=dict.fromkeys(self.columns, self.starts))

    @lazy
    def key(self) -> str:
        """It stands for the content of all blocks."""
        return key_of(*map(self.key_of, range(len(self))))

    def key_of(self, number: int) -> str:
        if number not in self._keys:
            part = self.parts[number]
            self._keys[number] = key_of(self.storage.block_key(part.block), self._fields, part.passing)
        return self._keys[number]

    def numbers_of(self, rows: Indices) -> Indices:
        return self.starts.searchsorted(rows, "right") - 1

    def parcel(self, number: int) -> Parcel:
        return Parcel(self.key_of(number), functools.partial(self.load, number))

    def find(self, requests: Sequence[Request], shelves: Iterable[Shelf]) -> Finding:
        """On the first of `shelves` that has all the rows, else in the blocks themselves."""
        return next(finding for shelf in (*shelves, self.shelf) if (finding := shelf.find(requests)))

    def load(self, number: int) -> Entry:
        rows = self.decode(number, self.columns)
        return {name: column_from(rows.column(name)) for name in self.columns}

    def decode(self, number: int, columns: Sequence[str]) -> pa.Table:
        part = self.parts[number]
        rows = self.storage.decode(part.block, columns)
        if part.passing is None:
            return rows
        return rows.filter(np.unpackbits(part.passing, count=len(rows)).view(bool))

    def scan(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        return scan_in_order(self.storage, lambda number: self.decode(number, columns), len(self))

    def remembered(self, name: str, compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        """With a folder, every process gets the answer of the first one that asked."""
        if not self.cache.is_shared:
            return compute()
        key = key_of(self.key, name)
        self.remembered_keys |= {key}
        return {name: np.array(values) for name, values in self.cache.get_once(Parcel(key, compute)).items()}

    def join_if_all_are_held(self) -> None:
        """One array a column lets a batch be gathered in one go. No block is evicted from then on."""
        if not self._may_join or self.key_of(self._last_seen_missing) not in self.cache:
            return
        for number in range(len(self)):
            if self.key_of(number) not in self.cache:
                self._last_seen_missing = number
                return
        # Only one thread gets the permit, and no lock can be left held by a fork.
        try:
            self._may_join.pop()
        except IndexError:
            return
        keys = [self.key_of(number) for number in range(len(self))]
        entries = [entry for key in keys if (entry := self.cache.held(key)) is not None]
        is_too_large = self.cache.is_shared and sum(map(bytes_of, entries)) > _MAX_JOINED_BESIDE_A_FOLDER_BYTES
        if entries and len(entries) == len(keys) and (len(keys) == 1 or not is_too_large):
            self.cache.pin(keys)
            self.whole = entries[0] if len(keys) == 1 else dict(self._joined(entries))

    def _joined(self, entries: Sequence[Entry]) -> Iterator[tuple[str, Column]]:
        for name in self.columns:
            # A column is held twice while it is joined.
            if self.cache.held_bytes + sum(entry[name].nbytes for entry in entries) > self.cache.budget_bytes:
                continue
            if (column := joined([entry[name] for entry in entries])) is not None:
                for entry, (start, end) in zip(entries, itertools.pairwise(self.starts.tolist()), strict=True):
                    entry[name] = column[start:end]
                yield name, column
