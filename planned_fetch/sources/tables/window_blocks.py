"""Which windows are stored together. BlockShuffle shuffles by it, so it is a stored format."""

from collections.abc import Callable, Iterator

import numpy as np

from planned_fetch.planning.keys import Indices
from planned_fetch.sources.tables.window_index import WindowIndex

_CHUNK = 2**20


def runs_of_windows(index: WindowIndex, block_of_rows: Callable[[Indices], Indices]) -> tuple[Indices, Indices | None]:
    """The lengths of the runs of windows that belong to one block, and their blocks if any has several runs.

    A window belongs to its anchor's block. But a group stays whole, in the block of its first window, if it ends in
    that block too or ever goes back to an earlier one: its windows then draw on the same blocks wherever they are.
    """

    def block_of(windows: Indices) -> Indices:
        return block_of_rows(index.rows_of(index.locate(windows)[1]))

    if index.chosen_anchors is None:
        starts = np.concatenate([np.empty(0, np.int64), *_cuts(index.window_ends, block_of)])
        starts.sort()
    else:
        starts = np.arange(len(index))
    blocks = block_of(starts)
    is_new = np.diff(blocks, prepend=-1) != 0
    starts, blocks = starts[is_new], blocks[is_new]
    return np.diff(starts, append=len(index)), None if len(np.unique(blocks)) == len(blocks) else blocks


def _cuts(group_ends: Indices, block_of: Callable[[Indices], Indices]) -> Iterator[Indices]:
    counts = np.diff(group_ends, prepend=0)
    starts, ends = (group_ends - counts)[counts > 0], group_ends[counts > 0]
    yield starts
    for group in np.flatnonzero(block_of(starts) < block_of(ends - 1)):
        yield from _cuts_within(int(starts[group]), int(ends[group]), block_of)


def _cuts_within(start: int, end: int, block_of: Callable[[Indices], Indices]) -> list[Indices]:
    cuts = []
    for first in range(start, end, _CHUNK):
        rises = np.diff(block_of(np.arange(first, min(first + _CHUNK + 1, end))))
        if (rises < 0).any():
            return []
        cuts.append(first + 1 + np.flatnonzero(rises))
    return cuts
