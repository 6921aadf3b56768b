"""What a plan asks of a table, judged from a few of its steps, and what to change if that is too much."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from planned_fetch.planning.keys import Indices
from planned_fetch.sources.outlook import Outlook
from planned_fetch.sources.tables.ahead.sizes import CellSizes, guessed_sizes, has_fixed_sizes, measured_sizes
from planned_fetch.sources.tables.blocks import Blocks
from planned_fetch.sources.tables.shelf import Request, distinct
from planned_fetch.wording import size_text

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


def need_of(blocks: Blocks, outlook: Outlook) -> float:
    """The decoded bytes that are in use at one time, from metadata alone."""
    in_use = outlook.window_blocks or (len(blocks) if outlook.is_shuffled else 1)
    return min((in_use + 1) / max(len(blocks), 1), 1) * blocks.row_count * guessed_sizes(blocks).row_bytes


def demand_at(step: int, blocks: Blocks, sizes: CellSizes, outlook: Outlook, requests_for: RequestsFor) -> Demand:
    is_local = outlook.window_blocks is not None or not outlook.is_shuffled
    sharing = outlook.ranks_on_this_machine if blocks.cache.is_shared else 1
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
        overflows=block_bytes > USABLE_SHARE * _budget_bytes(blocks, outlook) and not is_one_at_a_time,
    )


def sizes_at(
    step: int, blocks: Blocks, outlook: Outlook, requests_for: RequestsFor, payload_columns: Sequence[str] = ()
) -> CellSizes:
    """Measured in a block that the step needs anyway."""
    rows = [rows for _, rows in requests_for(outlook.reads(range(step, step + 1))[0]) if rows.size]
    return measured_sizes(blocks, int(blocks.numbers_of(rows[0]).flat[0]) if rows else 0, payload_columns)


def advice_on(blocks: Blocks, outlook: Outlook, requests_for: RequestsFor, *, has_bundles: bool) -> str | None:
    """A block is decoded only if metadata gives cause for advice, and cannot give its numbers."""
    outlook_at_start = outlook.between_amendments(0)
    said = _advice_by(guessed_sizes(blocks), blocks, outlook_at_start, requests_for)
    if said and not has_fixed_sizes(blocks):
        # The guess stands if that fails: the step that needs the block raises the error.
        with contextlib.suppress(Exception):
            sizes = sizes_at(0, blocks, outlook_at_start, requests_for)
            said = _advice_by(sizes, blocks, outlook_at_start, requests_for)
    if has_bundles and not blocks.cache.is_shared and outlook.process_count > 1:
        said.append(
            f"Each of the {outlook.process_count} workers will fetch remote BLOBs only when a batch needs them, which "
            "is several times slower. Give the dataset a cache_dir=, so that they are fetched ahead and together."
        )
    return " ".join(said) or None


def _advice_by(sizes: CellSizes, blocks: Blocks, outlook: Outlook, requests_for: RequestsFor) -> list[str]:
    budget_bytes = _budget_bytes(blocks, outlook)
    table_bytes = blocks.row_count * sizes.row_bytes
    if len(blocks) <= 1 or table_bytes <= USABLE_SHARE * budget_bytes:
        return []
    said = []
    demand = demand_at(0, blocks, sizes, outlook, requests_for)
    if demand.overflows:
        limit = "cache_bytes" if outlook.cache_share == 1 else "its share of cache_bytes, among those in its cache_dir,"
        said.append(
            f"This order uses {demand.block_count:,} blocks of a table at once, about {size_text(demand.block_bytes)} "
            f"when decoded, but {limit} is {size_text(budget_bytes)}. Each will be decoded many times an epoch. "
            + _remedy(demand, outlook, budget_bytes)
        )
    if not blocks.cache.is_shared and outlook.process_count > 1:
        said.append(
            f"Each of the {outlook.process_count} workers will read and decode the table's {size_text(table_bytes)} "
            "for itself, in every epoch. Give the dataset a cache_dir=, so that they share that work."
        )
    return said


def _budget_bytes(blocks: Blocks, outlook: Outlook) -> float:
    return outlook.cache_share * blocks.cache.bound_bytes


def _remedy(demand: Demand, outlook: Outlook, budget_bytes: float) -> str:
    enough = f"cache_bytes to {math.ceil(demand.block_bytes / USABLE_SHARE / outlook.cache_share) + 1:_} or more."
    fitting_share = USABLE_SHARE * budget_bytes / demand.block_bytes
    if demand.grouped_count > 1:
        spare_blocks = demand.grouped_count - (1 - fitting_share) * demand.block_count - 1
        group_steps = int(outlook.group_steps * spare_blocks / demand.grouped_count)
        smaller = f"with group_by_length={group_steps} or less" if group_steps > 1 else "without group_by_length"
        return f"Plan {smaller}, or raise {enough}"
    if not outlook.is_shuffled:
        return f"Raise {enough}"
    window = (
        int(fitting_share * (demand.block_count if outlook.window_blocks is None else outlook.window_blocks + 1)) - 1
    )
    if window < 1:
        return f"Write the table in smaller blocks, or raise {enough}"
    return f"Plan with shuffle=BlockShuffle(window_blocks={window}) or a smaller window, or raise {enough}"
