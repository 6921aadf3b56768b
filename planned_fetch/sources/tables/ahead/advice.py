"""What to tell the user to change, if a plan asks more of a table than its cache can hold."""

import contextlib
import math

from planned_fetch.sources.outlook import Outlook
from planned_fetch.sources.tables.ahead.demand import USABLE_SHARE, Demand, RequestsFor, budget_of, demand_at, sizes_at
from planned_fetch.sources.tables.ahead.sizes import CellSizes, guessed_sizes, has_fixed_sizes
from planned_fetch.sources.tables.blocks import Blocks
from planned_fetch.wording import size_text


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
    budget_bytes = budget_of(blocks, outlook)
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
