"""What a plan asks of a table, judged from a few of its steps."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from planned_fetch.planning.keys import Indices
from planned_fetch.sources.outlook import Outlook
from planned_fetch.sources.tables.ahead.sizes import CellSizes, guessed_sizes, measured_sizes
from planned_fetch.sources.tables.blocks import Blocks
from planned_fetch.sources.tables.shelf import Request, distinct

# What a dataset would ask of its table to make these samples. The columns are grouped alike in every answer.
RequestsFor: TypeAlias = Callable[[Indices], Sequence[Request]]

# The rest of the budget is for errors in the estimates, and for processes that lag.
USABLE_SHARE = 0.9
_SAMPLES_TO_JUDGE_BY = 16_384
# With this many samples for each block that they touch, few other blocks can be in use.
_SAMPLES_PER_BLOCK_TO_HAVE_SEEN_ALL = 8


@attrs.frozen(kw_only=True)
class Demand:
    """Of all the ranks that share the cache."""

    # The blocks that are in use at one time.
    block_count: int
    block_bytes: float
    # How many of them only the grouping by length keeps in use.
    grouped_count: int
    # The requests of some steps, and how many steps those are.
    requests: Sequence[Request]
    step_count: float
    overflows: bool


def sharers(blocks: Blocks, outlook: Outlook) -> list[Outlook]:
    return outlook.on_this_machine() if blocks.cache.is_shared else [outlook]


def sharer_count(blocks: Blocks, outlook: Outlook) -> int:
    """The ranks that share the cache. One of the `sharers` may stand for them all."""
    return outlook.ranks_on_this_machine if blocks.cache.is_shared else 1


def need_of(blocks: Blocks, outlook: Outlook) -> float:
    """The decoded bytes that are in use at one time, from metadata alone."""
    in_use = outlook.window_blocks or (len(blocks) if outlook.is_shuffled else 1)
    return min((in_use + 1) / max(len(blocks), 1), 1) * blocks.row_count * guessed_sizes(blocks).row_bytes


def demand_at(step: int, blocks: Blocks, sizes: CellSizes, outlook: Outlook, requests_for: RequestsFor) -> Demand:
    is_local = outlook.window_blocks is not None or not outlook.is_shuffled
    sharing = sharer_count(blocks, outlook)
    samples = min(_SAMPLES_TO_JUDGE_BY, blocks.row_count // len(blocks)) if is_local else _SAMPLES_TO_JUDGE_BY
    count = math.ceil(samples / (outlook.share_size * sharing)) if outlook.is_shuffled else 1
    epoch = outlook.epoch_around(step)
    steps = range(step, min(step + count, epoch.stop))
    # The last step of an epoch may be short, and so says little alone.
    steps = epoch[-max(count, 2) :] if steps.stop == epoch.stop else steps
    indices = np.concatenate([each.reads(steps)[0] for each in sharers(blocks, outlook)])
    requests = requests_for(indices)

    lengths = np.diff(blocks.starts)
    touched = lengths[distinct(np.concatenate([blocks.numbers_of(rows.ravel()) for _, rows in requests]))]
    if not is_local and len(touched) * _SAMPLES_PER_BLOCK_TO_HAVE_SEEN_ALL > len(indices):
        touched = lengths
    # Any step of a group may have rows of every block that the group passes through.
    grouped = outlook.group_steps * len(indices) / len(steps) / lengths.mean() if is_local else 0
    window = ((outlook.window_blocks or -1) + 1) * sharing / outlook.world_size
    window = min(math.ceil(window + grouped), len(blocks))
    block_count = max(len(touched), window)
    block_bytes = max(touched.sum(), window * lengths.mean()) * sizes.row_bytes
    # The latest block is always held, and reading in order is done with one as it begins the next.
    is_one_at_a_time = block_count <= (1 if outlook.is_shuffled else 2)
    return Demand(
        block_count=block_count,
        block_bytes=block_bytes,
        grouped_count=math.ceil(grouped),
        requests=requests,
        step_count=len(steps),
        overflows=block_bytes > USABLE_SHARE * budget_of(blocks, outlook) and not is_one_at_a_time,
    )


def sizes_at(
    step: int, blocks: Blocks, outlook: Outlook, requests_for: RequestsFor, payload_columns: Sequence[str] = ()
) -> CellSizes:
    """Measured in a block that the step needs anyway."""
    rows = [rows for _, rows in requests_for(outlook.reads(range(step, step + 1))[0]) if rows.size]
    return measured_sizes(blocks, int(blocks.numbers_of(rows[0]).flat[0]) if rows else 0, payload_columns)


def budget_of(blocks: Blocks, outlook: Outlook) -> float:
    return outlook.cache_share * blocks.cache.bound_bytes
