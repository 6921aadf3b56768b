"""The `preflight` command: list a run's heaviest batches by each measure, and its shapes, with no sample read."""

from collections import Counter
from typing import Any

from planned_fetch.checkpoint.state import Checkpoint
from planned_fetch.cli.factory import as_loader, planner_to_come, require_fixed_seed, require_same_shares, world_size_of
from planned_fetch.cli.output import Report, with_progress
from planned_fetch.cli.questions import bounded_plan
from planned_fetch.planning.micro_batches import Division
from planned_fetch.planning.planner import timeline_of
from planned_fetch.planning.preflight import HeavyStep, measure, measures_of

# The progress bar moves this many times.
_PARTS = 100


def preflight_steps(
    saved: Checkpoint | None,
    made: Any,
    start: int | None,
    steps: int | None,
    world_size: int | None,
    micro_batches: int | None,
    count: int,
) -> Report:
    """Measure `steps` steps from `start`. By default they are what is left of the checkpoint's epoch, or the first."""
    known_world_size = world_size or world_size_of(made)
    planner, world_size = planner_to_come(saved, made, known_world_size), known_world_size or 1
    division = _division(made, world_size, micro_batches)
    if start is None:
        start = saved.step if saved else 0
    timeline, plan = timeline_of(planner).planned("preflight"), bounded_plan(planner, start)
    heaviest: dict[str, list[HeavyStep]] = {by: [] for by in measures_of(timeline)}
    if saved:
        require_same_shares(saved, planner, world_size * division.micro_batches_for(len(plan.packs)))
    else:
        require_fixed_seed(made)
    chosen = range(start, planner.steps(plan.epoch).stop if steps is None else start + steps)
    shapes, part_size = Counter[tuple[int, int]](), -(-len(chosen) // _PARTS)
    for done in with_progress(range(0, len(chosen), part_size), "Planning"):
        for measured in measure(timeline, chosen[done : done + part_size], division):
            heaviest = {by: measured.heaviest(count, by, found) for by, found in heaviest.items()}
            shapes.update(measured.shape_counts())
    largest_first = sorted(shapes, key=lambda shape: (-shape[0] * shape[1], shape))
    facts = {
        "first_step": start,
        "steps": len(chosen),
        "world_size": world_size,
        "distinct_shapes": len(shapes) or None,
        "heaviest": [_row(by, heavy) for by, found in heaviest.items() for heavy in found],
        "shapes": [{"rows": rows, "width": width, "batches": shapes[rows, width]} for rows, width in largest_first],
    }
    return Report(facts)


def _division(made: Any, world_size: int, micro_batches: int | None) -> Division:
    """Return the division into batches that was asked for, or else that of the factory's loader."""
    if micro_batches is None and (loader := as_loader(made)):
        from planned_fetch.loader.loader import session_of

        session = session_of(loader)
        return Division.checked(world_size, session.micro_batches, session.micro_batch_size)
    return Division.checked(world_size, micro_batches or 1, None)


def _row(by: str, heavy: HeavyStep) -> dict[str, Any]:
    rows, width = heavy.shape or (None, None)
    where = {"step": heavy.step, "rank": heavy.rank, "micro_batch": heavy.micro_batch}
    return {"by": by, "size": heavy.size, **where, "rows": rows, "width": width}
