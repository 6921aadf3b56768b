"""Stores the rows of chosen steps in a disk cache before a run, and finds them there during it.

The cache gets items that have only those rows, and then an index of them. Readers search the index by row number, so
it serves any number of ranks and workers, and rows that it lacks are read as usual.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from planned_fetch.io.cache import Cache
from planned_fetch.io.disk_cache import CacheItem, Entry, key_of
from planned_fetch.tables.blocks import TableBlocks
from planned_fetch.tables.budget import sizes_by_block
from planned_fetch.tables.convert import Array, Cells
from planned_fetch.tables.gather import Request, RequestsFor, RowIndex, find_loaded, split
from planned_fetch.tables.subsets import blob_group, row_subset
from planned_fetch.util import Indices, distinct, lazy

# A source keeps the indexes of this many runs of `warm`, which may be for other ranks, steps or seeds.
MAX_INDEXES = 16
_GROUP_BYTES, _OFFSET_BYTES = 2**23, 8
_CHUNK_ROWS = 2**19
# Stands for the size of a column's BLOBs if the block that was measured has none.
_UNKNOWN_BLOB_BYTES = 2**15
# When this share of a block is wanted, neighbouring rows share requests.
_DENSE_SHARE = 1 / 8


class WarmedRows:
    """What has been warmed of one table or one set of files. A pickled copy looks for it again."""

    def __init__(self, cache: Cache, key: Callable[[], str]) -> None:
        """`key` gives what stands for the rows' content. It is called only if there is a disk cache."""
        self.cache, self._key = cache, key
        self._hint: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WarmedRows, (self.cache, self._key)

    def __bool__(self) -> bool:
        return bool(self._indexes)

    def defer(self, hint: Callable[[], None] | None) -> None:
        """Keep a hint until a read finds that its rows are not here. Reading ahead would fetch them again."""
        self._hint = hint

    def cells(self, requests: Sequence[Request]) -> dict[str, Cells] | None:
        """Return the cells if they were all warmed. Otherwise give the deferred hint, and return None."""
        plan = find_loaded(self.cache, requests, lambda name: [by_column[name] for by_column in self._indexes])
        if plan is not None:
            with contextlib.suppress(_Evicted):
                return plan.cells()
        hint, self._hint = self._hint, None
        if hint is not None:
            hint()
        return None

    def publish(self, index_key: str) -> None:
        """Show readers an index that is in the disk cache."""
        disk, key = self.cache.disk, self.list_key()
        assert disk is not None
        with disk.file_lock(key_of(key, "update")):
            keys = list(dict.fromkeys([index_key, *self._listed()]))
            disk.put(key, {"keys": np.array(keys[:MAX_INDEXES])})
        vars(self).pop("_indexes", None)

    def list_key(self) -> str:
        """Return the key of the list of indexes. Datasets that have the same rows share it."""
        return key_of(self._key(), "warmed")

    def _listed(self) -> list[str]:
        entry = self.cache.disk and self.cache.disk.get(self.list_key())
        return entry["keys"].tolist() if entry else []

    @lazy
    def _indexes(self) -> list[dict[str, RowIndex]]:
        """For each run of `warm`, latest first, where each column's rows are."""
        disk = self.cache.disk
        return [_indexes_in(self.cache, entry) for key in self._listed() if disk and (entry := disk.get(key))]


@attrs.define
class Warming:
    """What to put into a disk cache so that some of a source's samples need no request."""

    warmed: WarmedRows
    # Each stage's items, with about their bytes. Loading one may read those of earlier stages.
    stages: list[list[tuple[CacheItem, float]]] = attrs.Factory(list)
    # The entries that opening the source looks for.
    kept_keys: Sequence[str] = ()
    # The columns whose values will still be read from the storage.
    left_out: Sequence[str] = ()
    # Puts in what reading needs besides the rows.
    prepare: Callable[[], None] = lambda: None
    _index: Entry = attrs.Factory(dict)
    _columns: list[Sequence[str]] = attrs.Factory(list)

    def add_groups(
        self,
        column: str,
        rows: Indices,
        block_starts: Indices,
        sizes_of: Callable[[Indices], Array],
        item_of: Callable[[Indices], CacheItem],
    ) -> None:
        """Add a stage for values that can be fetched one by one. `rows` are in the order of their use.

        A process checks all of an item when it first maps it. So rows are grouped as they are used, unless they are
        so close together that their stored order saves requests.
        """
        ascending, first_uses = np.unique(rows, return_index=True)
        sizes = np.concatenate([sizes_of(own) for own in _in_chunks(ascending)]) + _OFFSET_BYTES
        numbers = block_starts.searchsorted(ascending, "right") - 1
        is_dense = np.bincount(numbers, minlength=len(block_starts) - 1) >= _DENSE_SHARE * np.diff(block_starts)
        order = np.where(is_dense[numbers], -1, first_uses).argsort(kind="stable")
        firsts = np.flatnonzero(np.diff(sizes[order].cumsum() // _GROUP_BYTES, prepend=-1))
        groups = list(map(np.sort, np.split(order, firsts[1:])))
        self.stages.append([(item_of(ascending[own]), float(sizes[own].sum())) for own in groups])
        self.add_to_index([column], ascending, firsts, np.concatenate(groups).argsort())

    def add_to_index(self, columns: Sequence[str], rows: Indices, starts: Indices, places: Array | None = None) -> None:
        """Note that the latest stage has these columns' ascending `rows`. The rest is as in a `RowIndex`."""
        arrays = {"rows": rows, "starts": starts, "keys": np.array([item.key for item, _ in self.stages[-1]], "S")}
        arrays |= {} if places is None else {"places": places}
        self._index |= {f"{len(self._columns)} {name}": values for name, values in arrays.items()}
        self._columns.append(columns)

    def finish(self) -> None:
        """Call this once all items are in the cache."""
        self.prepare()
        self.warmed.publish(self.stages[-1][0][0].key)

    def closed(self) -> "Warming":
        """Add the index as the last stage."""
        entry = self._index | {"columns": np.array(json.dumps(self._columns))}
        item = CacheItem(key_of(list(entry), *entry.values()), lambda: entry)
        self.stages.append([(item, sum(values.nbytes for values in entry.values()))])
        return self


def warming_of_table(blocks: TableBlocks, warmed: WarmedRows, indices: Indices, requests_for: RequestsFor) -> Warming:
    """Plan a row subset of each block that these samples read, and groups of their remote BLOBs.

    One of the subsets is loaded, to measure it.
    """
    storage, blob_columns = blocks.storage, blocks.remote_blob_columns
    used = _rows_in_order_of_use(indices, requests_for)
    ascending = [(names, distinct(rows)) for names, rows in used]
    offsets: dict[int, dict[str, Indices]] = {}
    for names, rows in ascending:
        for number, _, own in split(blocks.starts, rows):
            offsets.setdefault(number, dict.fromkeys(blocks.columns, own[:0])).update(dict.fromkeys(names, own))
    numbers = sorted(offsets)
    items = [
        blocks.item(number)
        if all(len(own) == blocks.filtered[number].length for own in offsets[number].values())
        else row_subset(blocks, number, offsets.__getitem__)
        for number in numbers
    ]
    counts = np.array([[len(offsets[number][name]) for name in blocks.columns] for number in numbers])
    fullest = int(counts.sum(1).argmax())
    sizes = sizes_by_block(blocks, numbers[fullest], blocks.cache.get_once(items[fullest]), blob_columns)
    item_bytes = counts @ [sizes.cells[name] for name in blocks.columns]

    left_out = [name for name in blocks.columns if name in storage.blob_columns and name not in blob_columns]
    stage = list(zip(items, item_bytes.tolist(), strict=True))
    warming = Warming(warmed, [stage], list(blocks.remembered_keys), left_out, storage.warm)
    starts = [rows.searchsorted(blocks.starts[numbers]) for _, rows in ascending]
    for (names, rows), own_starts in zip(ascending, starts, strict=True):
        if plain := [name for name in names if name not in blob_columns]:
            warming.add_to_index(plain, rows, own_starts)
    for (names, rows), (_, in_order), own_starts in zip(ascending, used, starts, strict=True):
        for name in (name for name in names if name in blob_columns):
            cells = RowIndex(blocks.cache, items.__getitem__, {name: own_starts}, rows={name: rows})
            sizes_of = functools.partial(np.full_like, fill_value=sizes.blobs.get(name, _UNKNOWN_BLOB_BYTES))
            item_of = functools.partial(_blob_group, blocks, cells, name)
            warming.add_groups(name, in_order, blocks.starts, sizes_of, item_of)
    return warming.closed()


def _blob_group(blocks: TableBlocks, cells: RowIndex, name: str, rows: Indices) -> CacheItem:
    return blob_group(blocks, cells, name, lambda: rows)


def _rows_in_order_of_use(indices: Indices, requests_for: RequestsFor) -> list[Request]:
    """Return the requests of all these samples. Windows repeat rows, so most repeats are dropped on the way."""
    chunks = [
        [(names, rows.ravel()[np.sort(np.unique(rows, return_index=True)[1])]) for names, rows in requests_for(own)]
        for own in _in_chunks(indices)
    ]
    return [(same[0][0], np.concatenate([rows for _, rows in same])) for same in zip(*chunks, strict=True)]


def _in_chunks(values: Indices) -> list[Indices]:
    return np.split(values, range(_CHUNK_ROWS, len(values), _CHUNK_ROWS))


class _Evicted(Exception):
    """An item has gone from the disk cache, or is damaged."""


def _indexes_in(cache: Cache, entry: Entry) -> dict[str, RowIndex]:
    by_column: dict[str, RowIndex] = {}
    for part, names in enumerate(json.loads(str(entry["columns"]))):
        items = [CacheItem(key.decode(), _raise_evicted) for key in entry[f"{part} keys"].tolist()]
        starts: dict[str, Any] = dict.fromkeys(names, entry[f"{part} starts"])
        rows: dict[str, Any] = dict.fromkeys(names, entry[f"{part} rows"])
        index = RowIndex(cache, items.__getitem__, starts, rows=rows, places=entry.get(f"{part} places"))
        by_column |= dict.fromkeys(names, index)
    return by_column


def _raise_evicted() -> Entry:
    raise _Evicted
