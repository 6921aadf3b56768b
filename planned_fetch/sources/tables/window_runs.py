"""A table's rows in the order of group and order key, as runs of neighbours. An episode is often a single run."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from planned_fetch.planning.keys import Indices


@attrs.frozen(kw_only=True, eq=False)
class Runs:
    """A frame is a row's place in that order. In a run, successive frames are successive rows."""

    # An entry for each group.
    keys: pa.Array
    first_frames: Indices
    first_orders: Indices
    # An entry for each run: its first frame, and what to add to its frames for their rows.
    starts: Indices
    shifts: Indices

    def to_arrays(self) -> dict[str, npt.NDArray[Any]]:
        keys, sink = pa.table({"keys": self.keys}), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, keys.schema) as writer:
            writer.write_table(keys)
        return attrs.asdict(self, recurse=False) | {"keys": np.frombuffer(sink.getvalue(), np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, npt.NDArray[Any]]) -> "Runs":
        keys = pa.ipc.open_stream(arrays["keys"].tobytes()).read_all().column(0).combine_chunks()
        return cls(**{**arrays, "keys": keys})

    def frames_of(self, rows: Indices) -> Indices:
        first_rows = self.starts + self.shifts
        by_row = first_rows.argsort()
        frames: Indices = rows - self.shifts[by_row[first_rows[by_row].searchsorted(rows, "right") - 1]]
        return frames


def find_runs(blocks: Iterable[pa.Table], group_key: str, order_key: str) -> Runs:
    """Only one block's keys are held at a time. Raises unless the order rises by exactly one in each group."""
    keys, first_orders, lengths = _unsorted_runs(blocks, group_key, order_key)
    first_rows = lengths.cumsum() - lengths
    by_key = [("key", "ascending"), ("order", "ascending")]
    order = pc.sort_indices(pa.table({"key": keys, "order": first_orders}), by_key).to_numpy()
    keys, first_orders, lengths, first_rows = keys.take(order), first_orders[order], lengths[order], first_rows[order]

    begins_group = _changes(keys)
    last_orders = first_orders + (lengths - 1)
    for run in np.flatnonzero(~begins_group[1:] & (first_orders[1:] - last_orders[:-1] != 1))[:1]:
        raise _not_consecutive(group_key, keys[run].as_py(), order_key, last_orders[run], first_orders[run + 1])
    starts = lengths.cumsum() - lengths
    shifts = first_rows - starts
    # Runs that only the end of a block or of a group divides become one.
    is_new = _changes(pa.array(shifts))
    return Runs(
        keys=keys.filter(begins_group).combine_chunks(),
        first_frames=starts[begins_group],
        first_orders=first_orders[begins_group],
        starts=starts[is_new],
        shifts=shifts[is_new],
    )


def _unsorted_runs(
    blocks: Iterable[pa.Table], group_key: str, order_key: str
) -> tuple[pa.ChunkedArray, Indices, Indices]:
    """The group, the first order value and the length of each run, in the order of the rows."""
    keys, first_orders, lengths = [], [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    missing: Counter[str] = Counter()
    for block in blocks:
        for name in (group_key, order_key):
            missing[name] += pc.sum(block.column(name).is_null(nan_is_null=True), min_count=0).as_py()
        if missing.total():
            continue
        groups, orders = block.column(group_key), block.column(order_key).cast(pa.int64()).to_numpy()
        begins = _changes(groups)
        begins[1:] |= np.diff(orders) != 1
        firsts = np.flatnonzero(begins)
        keys += groups.take(firsts).chunks
        first_orders.append(orders[firsts])
        lengths.append(np.diff(firsts, append=len(block)))
    for name, count in (+missing).items():
        raise ValueError(
            f"{name!r} is null or NaN in {count} rows, which so have no place in any window. "
            "Leave them out with where=."
        )
    return pa.chunked_array(keys or [np.empty(0, np.int64)]), np.concatenate(first_orders), np.concatenate(lengths)


def _changes(values: "pa.Array | pa.ChunkedArray") -> npt.NDArray[np.bool_]:
    """Whether each value is the first, or differs from the one before it."""
    changes = np.ones(len(values), bool)
    changes[1:] = np.asarray(pc.not_equal(values[1:], values[:-1]))
    return changes


def _not_consecutive(group_key: str, group: Any, order_key: str, before: int, after: int) -> ValueError:
    found = f"a duplicate: two rows have {order_key} {after}"
    if before < after:
        found = f"a gap: {order_key} {before} is followed by {after}"
    return ValueError(
        f"The group with {group_key} {group!r} has {found}. Windows need it to rise by exactly "
        "one among the rows that pass where=. Repair that group, or leave all of it out with where=."
    )
