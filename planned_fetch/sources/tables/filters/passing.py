"""Which rows of each stored block pass a filter. With a cache folder, that is found once."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np
import numpy.typing as npt

from planned_fetch.sources.cache.cache import Cache
from planned_fetch.sources.cache.entries import Entry, Parcel
from planned_fetch.sources.cache.keys import key_of
from planned_fetch.sources.tables.filters.conditions import Condition
from planned_fetch.sources.tables.progress import with_progress
from planned_fetch.sources.tables.storage import Storage, scan_in_order


@attrs.frozen(eq=False)
class Part:
    """The rows of one stored block that pass the filter."""

    block: int
    length: int
    # A bit for each of the block's rows, or None when all pass.
    passing: npt.NDArray[np.uint8] | None = None


def parts_passing(storage: Storage, where: Condition | None, cache: Cache) -> tuple[list[Part], frozenset[str]]:
    """And the keys of the entries that spare the next open this work."""
    lengths = storage.block_lengths
    if where is None or not lengths:
        return list(itertools.starmap(Part, enumerate(lengths))), frozenset()

    def scan(block: int) -> Entry:
        passing = where.passes_in(storage, block) if lengths[block] else np.empty(0, bool)
        count = int(passing.sum())
        return {"counts": np.array([count]), "bits": np.packbits(passing if 0 < count < len(passing) else passing[:0])}

    def joined_scans(read: Callable[[int], Entry]) -> Entry:
        found = with_progress(scan_in_order(storage, read, len(lengths)), "Filtering: {} blocks", len(lengths))
        # Copied as they come, since a process may map only so many files.
        copies = [{name: np.array(values) for name, values in each.items()} for each in found]
        return {name: np.concatenate([each[name] for each in copies]) for name in ("counts", "bits")}

    if not (cache.is_shared and where.is_named_by_text):
        return list(_parts_of(joined_scans(scan), lengths)), frozenset()
    text = where.text
    keys = [key_of(storage.block_key(block), "where", text) for block in range(len(lengths))]

    def recall(block: int) -> Entry:
        return cache.get_once(Parcel(keys[block], functools.partial(scan, block)))

    # A block's entry serves later snapshots. The table's is one file, and so cheap to keep from eviction.
    whole = Parcel(key_of(*keys), functools.partial(joined_scans, recall))
    return list(_parts_of(cache.get_once(whole), lengths)), frozenset([whole.key])


def _parts_of(scans: Entry, lengths: Sequence[int]) -> Iterator[Part]:
    """`scans` has bits only for the blocks in which some rows pass and some do not."""
    end = 0
    for block, count in enumerate(scans["counts"].tolist()):
        start, end = end, end + (-(-lengths[block] // 8) if 0 < count < lengths[block] else 0)
        yield Part(block, count, np.array(scans["bits"][start:end]) if start < end else None)
