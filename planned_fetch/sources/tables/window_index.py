"""Which rows each window is anchored at."""

from typing import Any

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from planned_fetch.planning.keys import Indices
from planned_fetch.sources.tables.window_settings import WindowSettings


@attrs.frozen(kw_only=True, eq=False)
class WindowIndex:
    """A frame is a row's place when sorted by group and order. Only `rows` has an entry for each."""

    # The table's row for each frame, or None when the table is already in that order.
    rows: Indices | None
    # The rest have an entry for each group.
    keys: pa.Array
    first_frames: Indices
    last_frames: Indices
    first_orders: Indices
    # The number of windows in this group and those before it.
    window_ends: Indices
    # A window's anchor is its group's entry here, plus its index times the stride.
    anchor_bases: Indices
    stride: int
    # Each window's anchor, where the user chose them. The three fields above are then unused.
    chosen_anchors: Indices | None = None

    def __len__(self) -> int:
        if self.chosen_anchors is not None:
            return len(self.chosen_anchors)
        return int(self.window_ends[-1]) if len(self.window_ends) else 0

    def locate(self, indices: Indices) -> tuple[Indices, Indices]:
        """The group and the anchor frame of each window."""
        if self.chosen_anchors is not None:
            anchors = self.chosen_anchors[indices]
            return self.last_frames.searchsorted(anchors), anchors
        groups = self.window_ends.searchsorted(indices, "right")
        return groups, self.anchor_bases[groups] + indices * self.stride

    def rows_of(self, frames: Indices) -> Indices:
        return frames if self.rows is None else self.rows[frames]


def index_windows(keys: pa.Table, settings: WindowSettings, row_ids: Indices | None = None) -> WindowIndex:
    """The index of a table, from its group and order columns and, for chosen anchors, its rows' ids."""
    _require_values(keys, settings)
    ascending = [(settings.group_key, "ascending"), (settings.order_key, "ascending")]
    rows = pc.sort_indices(keys, ascending).to_numpy().astype(np.int64)
    groups = keys.column(settings.group_key).take(rows)
    orders = keys.column(settings.order_key).cast(pa.int64()).to_numpy()[rows]

    begins_group = np.ones(len(rows), bool)
    begins_group[1:] = np.asarray(pc.not_equal(groups[1:], groups[:-1]))
    for frame in np.flatnonzero(~begins_group[1:] & (np.diff(orders) != 1))[:1]:
        raise _not_consecutive(groups[frame].as_py(), orders[frame], orders[frame + 1], settings)
    first_frames = np.flatnonzero(begins_group)
    lengths = np.diff(first_frames, append=len(rows))
    group_keys = groups.take(first_frames).combine_chunks()

    scheduled = _anchors_below(lengths, settings.stride)
    skipped, counts = _complete_windows(lengths, settings)
    if settings.boundary == "pad":
        skipped, counts = np.zeros_like(scheduled), scheduled
    elif settings.boundary == "error" and row_ids is None:
        for group in np.flatnonzero(counts != scheduled)[:1]:
            anchor = 0 if skipped[group] else counts[group] * settings.stride
            raise _incomplete(group_keys[group].as_py(), orders[first_frames[group] + anchor], settings)
    window_ends = counts.cumsum()
    index = WindowIndex(
        rows=None if np.array_equal(rows, np.arange(len(rows))) else rows,
        keys=group_keys,
        first_frames=first_frames,
        last_frames=first_frames + lengths - 1,
        first_orders=orders[first_frames],
        window_ends=window_ends,
        anchor_bases=first_frames + (skipped - (window_ends - counts)) * settings.stride,
        stride=settings.stride,
    )
    return index if row_ids is None else _with_chosen_anchors(index, row_ids[rows], settings)


def _with_chosen_anchors(index: WindowIndex, frame_ids: Indices, settings: WindowSettings) -> WindowIndex:
    wanted = settings.anchor_row_ids
    found = pc.index_in(pa.array(wanted, pa.int64()), pa.array(frame_ids))
    if wanted is not None and found.null_count:
        missing = wanted[np.asarray(found.is_null())]
        raise ValueError(
            f"{len(missing)} of anchor_row_ids, such as {missing[:5].tolist()}, are not among the {len(frame_ids)} "
            "rows that pass where=. They were deleted or filtered out, or are another snapshot's. Leave them out."
        )
    anchors = found.to_numpy().astype(np.int64)
    groups = index.last_frames.searchsorted(anchors)
    first, last = index.first_frames[groups], index.last_frames[groups]
    lowest, highest = settings.reach
    is_complete = (anchors + lowest >= first) & (anchors + highest <= last)
    if settings.boundary == "error":
        for window in np.flatnonzero(~is_complete)[:1]:
            order = index.first_orders[groups[window]] + anchors[window] - first[window]
            raise _incomplete(index.keys[groups[window]].as_py(), order, settings)
    return attrs.evolve(index, chosen_anchors=anchors[is_complete] if settings.boundary == "drop" else anchors)


def _anchors_below(limits: Any, stride: int) -> Indices:
    """How many of 0, stride, 2 * stride and so on are below each limit."""
    counts: Indices = -(-np.maximum(limits, 0) // stride)
    return counts


def _complete_windows(lengths: Indices, settings: WindowSettings) -> tuple[Indices, Indices]:
    """For each group, how many anchors come before its complete windows, and how many of those it has."""
    lowest, highest = settings.reach
    skipped = _anchors_below(np.full_like(lengths, -lowest), settings.stride)
    return skipped, np.maximum(_anchors_below(lengths - max(highest, 0), settings.stride) - skipped, 0)


def _require_values(keys: pa.Table, settings: WindowSettings) -> None:
    for name in (settings.group_key, settings.order_key):
        if missing := pc.sum(keys.column(name).is_null(nan_is_null=True)).as_py():
            raise ValueError(
                f"{name!r} is null or NaN in {missing} rows, which so have no place in any window. "
                "Leave them out with where=."
            )


def _not_consecutive(group: Any, before: int, after: int, settings: WindowSettings) -> ValueError:
    found = f"a duplicate: two rows have {settings.order_key} {before}"
    if before != after:
        found = f"a gap: {settings.order_key} {before} is followed by {after}"
    return ValueError(
        f"The group with {settings.group_key} {group!r} has {found}. Windows need it to rise by exactly "
        "one among the rows that pass where=. Repair that group, or leave all of it out with where=."
    )


def _incomplete(group: Any, order: int, settings: WindowSettings) -> ValueError:
    lowest, highest = settings.reach
    return ValueError(
        f"The window at {settings.group_key} {group!r}, {settings.order_key} {order} is incomplete: offsets "
        f"from {lowest} to {highest} reach outside its group. Use boundary='drop' or boundary='pad'."
    )
