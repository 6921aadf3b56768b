"""How far to look ahead, and in what portions.

An epoch is cut into spans, a span into payload spans, and those into stretches.
"""

import json
import math
from collections.abc import Mapping

import attrs
import numpy as np

from planned_fetch.sources.outlook import Outlook
from planned_fetch.sources.tables.ahead.demand import USABLE_SHARE, Demand, sharer_count
from planned_fetch.sources.tables.ahead.sizes import CellSizes
from planned_fetch.sources.tables.blocks import Blocks
from planned_fetch.sources.tables.columns import Array

MAX_STRETCH_SAMPLES = 16_384
_MAX_STRETCH_BYTES = 2**23
_BLOCKS_AHEAD = 4
_MAX_SAMPLES_AHEAD = 2**20
# What one span takes of the budget. The next one begins to load into the remainder.
_SPAN_SHARE = 0.8
# The more payloads are asked for together, the more are neighbours. But the first batch waits for them all.
_MAX_PAYLOAD_SPAN_BYTES = 2**28
_MAX_PAYLOAD_SPAN_SAMPLES = 2**18
# The merged requests of a span that has this share of all payloads read most of the others too.
_SHARE_THAT_READS_ALL = 0.25
# Copying this much takes about as long as finding one sample in its block.
_MAX_PREGATHERED_BYTES_PER_SAMPLE = 8192
_LOCAL_THREADS, _REMOTE_THREADS = 2, 8
_MAX_DECODING_BYTES = 2**28


@attrs.frozen(kw_only=True)
class Pace:
    sizes: CellSizes
    # None if the blocks in use fit in the cache whole.
    span_steps: int | None
    # None if payloads are read only when they are needed.
    payload_span_steps: int | None
    # Whether all payloads are bundled once, for every span.
    keeps_all_payloads: bool
    stretch_steps: int
    ahead_steps: int
    # Whether a stretch's cells are best copied out of their blocks in one go.
    pregathers: bool
    thread_count: int


def pace_for(demand: Demand, blocks: Blocks, sizes: CellSizes, outlook: Outlook) -> Pace:
    budget_bytes, block_rows = blocks.cache.budget_bytes, blocks.row_count / len(blocks)
    sharing = sharer_count(blocks, outlook)
    # Per step, for all the ranks that share the cache.
    cell_bytes = max(sizes.bytes_of(demand.requests) / demand.step_count, 1)
    number_bytes = sum(rows.size for _, rows in demand.requests) * row_dtype(blocks).itemsize / demand.step_count
    payload_bytes = sizes.payload_bytes_of(demand.requests) / demand.step_count

    span_steps = int(_SPAN_SHARE * budget_bytes / (cell_bytes + number_bytes)) if demand.overflows else 0
    spare_bytes = USABLE_SHARE * budget_bytes - (_SPAN_SHARE * budget_bytes if span_steps else demand.block_bytes)
    payload_span_steps = 0
    if payload_bytes:
        # This span and the next, and room to spare for the blocks ahead.
        allowed_bytes = min(max(spare_bytes, 0) / 2.5, _MAX_PAYLOAD_SPAN_BYTES * sharing)
        payload_span_steps = int(min(allowed_bytes / payload_bytes, _MAX_PAYLOAD_SPAN_SAMPLES / outlook.share_size))

    is_fully_shuffled = outlook.is_shuffled and outlook.window_blocks is None
    span_bytes = min(payload_span_steps, len(outlook.epoch_around(outlook.steps.start))) * payload_bytes
    room_for_all = min(_SPAN_SHARE * spare_bytes, span_bytes / _SHARE_THAT_READS_ALL)
    all_payloads_fit = 0 < blocks.row_count * sum(sizes.payloads.values()) <= room_for_all

    block_steps = block_rows / (outlook.share_size * outlook.world_size)
    # Where blocks come and go, a stretch must not outlast them. Under a full shuffle they all stay.
    lasting_steps = math.inf if is_fully_shuffled else block_steps
    stretch_steps = min(
        lasting_steps, MAX_STRETCH_SAMPLES / outlook.share_size, _MAX_STRETCH_BYTES * sharing / cell_bytes
    )
    # Each rank sees only its own blocks, so that together they could load more than there is room for.
    must_make_room = lasting_steps < math.inf and not span_steps and len(blocks) > demand.block_count
    room = spare_bytes / max(block_rows * sizes.row_bytes, 1) if must_make_room and sharing > 1 else math.inf
    ahead_steps = min(min(room, _BLOCKS_AHEAD) * block_steps, _MAX_SAMPLES_AHEAD / outlook.share_size)
    sample_bytes = cell_bytes / (outlook.share_size * sharing)
    most_threads = _REMOTE_THREADS if blocks.storage.is_remote else _LOCAL_THREADS
    return Pace(
        sizes=sizes,
        span_steps=span_steps or None,
        payload_span_steps=payload_span_steps or None,
        keeps_all_payloads=bool(is_fully_shuffled and all_payloads_fit and not span_steps),
        stretch_steps=max(int(stretch_steps), 1),
        ahead_steps=max(math.ceil(ahead_steps), payload_span_steps),
        # Each worker copies the cells of all steps, since it cannot know which will be its own.
        pregathers=stretch_steps >= 2 * outlook.process_count
        and sample_bytes * outlook.process_count <= _MAX_PREGATHERED_BYTES_PER_SAMPLE,
        thread_count=int(np.clip(_MAX_DECODING_BYTES / max(block_rows * sizes.row_bytes, 1), 1, most_threads)),
    )


def as_arrays(pace: Pace) -> dict[str, Array]:
    return {"json": np.array(json.dumps(attrs.asdict(pace)))}


def from_arrays(arrays: Mapping[str, Array]) -> Pace:
    fields = json.loads(str(arrays["json"]))
    return Pace(**fields | {"sizes": CellSizes(**fields["sizes"])})


def row_dtype(blocks: Blocks) -> np.dtype[np.integer]:
    return np.dtype(np.uint32 if blocks.row_count < 2**32 else np.int64)


def portion(whole: range, most: int | None, step: int) -> range:
    """The part that has `step`, when `whole` is cut evenly into parts of at most `most` steps."""
    count = 1 if most is None else -(-len(whole) // most)
    length = -(-len(whole) // count)
    start = (step - whole.start) // length * length
    return whole[start : start + length]
