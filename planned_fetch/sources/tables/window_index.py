"""Which rows each window is anchored at."""

from typing import Any

import attrs
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from planned_fetch.identity.description import canonical
from planned_fetch.planning.keys import Indices
from planned_fetch.sources.tables.progress import with_progress
from planned_fetch.sources.tables.table import Table
from planned_fetch.sources.tables.window_runs import Runs, find_runs
from planned_fetch.sources.tables.window_settings import WindowSettings


@attrs.frozen(kw_only=True, eq=False)
class WindowIndex:
    """A frame is a row's place when sorted by group and order."""

    # What to add to a frame for its row: an entry for each run, or, where that is smaller, for each frame.
    shifts: Indices
    run_starts: Indices | None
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
        if len(self.shifts) == 1:
            # A single run is the whole table, in order.
            return frames
        runs = frames if self.run_starts is None else self.run_starts.searchsorted(frames, "right") - 1
        rows: Indices = frames + self.shifts[runs]
        return rows


def window_index_of(table: Table, settings: WindowSettings, row_id_column: str | None) -> WindowIndex:
    """`row_id_column` is the storage's hidden column of row ids, which chosen anchors go by."""
    names = [settings.group_key, settings.order_key]

    def scan() -> dict[str, npt.NDArray[Any]]:
        blocks = with_progress(table.scan_blocks(names), "Indexing windows: {} rows", len(table), len)
        return find_runs(blocks, *names).to_arrays()

    # The runs and not the index, so that other window settings find them too.
    runs = Runs.from_arrays(table.remembered(f"runs{canonical(names)}", scan))
    row_ids = None if settings.anchor_row_ids is None else table.row_ids(row_id_column)
    return _index_of(runs, len(table), settings, row_ids)


def _index_of(runs: Runs, frame_count: int, settings: WindowSettings, row_ids: Indices | None) -> WindowIndex:
    first_frames = runs.first_frames
    lengths = np.diff(first_frames, append=frame_count)
    scheduled = _anchors_below(lengths, settings.stride)
    skipped, counts = _complete_windows(lengths, settings)
    if settings.boundary == "pad":
        skipped, counts = np.zeros_like(scheduled), scheduled
    elif settings.boundary == "error" and row_ids is None:
        for group in np.flatnonzero(counts != scheduled)[:1]:
            anchor = 0 if skipped[group] else counts[group] * settings.stride
            raise _incomplete(runs.keys[group].as_py(), runs.first_orders[group] + anchor, settings)
    window_ends = counts.cumsum()
    are_short = 2 * len(runs.starts) > frame_count
    index = WindowIndex(
        run_starts=None if are_short else runs.starts,
        shifts=runs.shifts.repeat(np.diff(runs.starts, append=frame_count)) if are_short else runs.shifts,
        keys=runs.keys,
        first_frames=first_frames,
        last_frames=first_frames + lengths - 1,
        first_orders=runs.first_orders,
        window_ends=window_ends,
        anchor_bases=first_frames + (skipped - (window_ends - counts)) * settings.stride,
        stride=settings.stride,
    )
    return index if row_ids is None else _with_chosen_anchors(index, runs, row_ids, settings)


def _with_chosen_anchors(index: WindowIndex, runs: Runs, row_ids: Indices, settings: WindowSettings) -> WindowIndex:
    wanted = settings.anchor_row_ids
    found = pc.index_in(pa.array(wanted, pa.int64()), pa.array(row_ids))
    if wanted is not None and found.null_count:
        missing = wanted[np.asarray(found.is_null())]
        raise ValueError(
            f"{len(missing)} of anchor_row_ids, such as {missing[:5].tolist()}, are not among the {len(row_ids)} "
            "rows that pass where=. They were deleted or filtered out, or are another snapshot's. Leave them out."
        )
    anchors = runs.frames_of(found.to_numpy().astype(np.int64))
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


def _incomplete(group: Any, order: int, settings: WindowSettings) -> ValueError:
    lowest, highest = settings.reach
    return ValueError(
        f"The window at {settings.group_key} {group!r}, {settings.order_key} {order} is incomplete: offsets "
        f"from {lowest} to {highest} reach outside its group. Use boundary='drop' or boundary='pad'."
    )
