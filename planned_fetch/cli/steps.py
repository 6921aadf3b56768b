"""`show` and `locate`: from a step to its samples, and back."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from planned_fetch.checkpoint.state import Checkpoint
from planned_fetch.cli.output import Refusal, Report, name_of
from planned_fetch.planning.fitting import settings_at
from planned_fetch.planning.keys import SampleKey
from planned_fetch.planning.plan import StepPlan
from planned_fetch.planning.planner import Planner

_MAX_UNITS = 2**20
_EPOCHS_TO_LOCATE_IN = 10


@attrs.frozen
class Shares:
    """One rank's share of a step, or every rank's."""

    world_size: int
    rank: int | None

    def __attrs_post_init__(self) -> None:
        if self.rank is not None and self.rank >= self.world_size:
            raise Refusal(f"--rank is {self.rank}, so it needs a --world-size above that, not {self.world_size}.")

    @property
    def ranks(self) -> Sequence[int]:
        return range(self.world_size) if self.rank is None else [self.rank]


def bounded_plan(planner: Planner, step: int) -> StepPlan:
    settings = settings_at(planner, step)
    # Other steps are planned without computing a key, and may be far shorter than the batch size.
    size = settings.global_batch_size if settings.needs_whole_steps else len(planner.plan(step).keys)
    if size > _MAX_UNITS:
        raise Refusal(f"Step {step} has a size of {size}, which is over this command's limit of 2**20.")
    return planner.plan(step)


def keys_of_step(saved: Checkpoint, planner: Planner, step: int, shares: Shares) -> Report:
    plan = bounded_plan(planner, step)
    is_packed = settings_at(planner, step).inventory.any_part.rule is not None
    rows = []
    for rank in shares.ranks:
        share = plan.for_rank(rank, shares.world_size)
        place = {"rank": rank if shares.world_size > 1 else None, "filler": any(share.padding) or None}
        for number, keys in enumerate(share.packs if is_packed else [share.keys]):
            rows.append(place | {"pack": number if is_packed else None, "keys": list(keys)})
    facts = {"step": step, "epoch": plan.epoch, "delivered": step < saved.step, "samples": len(plan.keys)}
    return Report(facts | {"tokens": plan.token_count, "shares": rows})


def steps_of_samples(saved: Checkpoint, planner: Planner, samples: Sequence[str], epochs: Sequence[int]) -> Report:
    rows = [row for sample in samples for row in _occurrences(saved, planner, _key_named(sample), epochs)]
    return Report({"checkpoint_step": saved.step, "occurrences": rows})


def _key_named(sample: str) -> SampleKey:
    source, _, index = sample.rpartition(":")
    if not (index.isascii() and index.isdigit() and len(index) < 20):
        raise Refusal(f"A sample is an index, such as 17, or in a mixture a source and one: web:17. Not {sample!r}.")
    return SampleKey(int(index), source=source)


def _occurrences(saved: Checkpoint, planner: Planner, key: SampleKey, epochs: Sequence[int]) -> Iterator[Any]:
    # A source goes through epochs at its own pace, so the checkpoint's says nothing about it.
    latest = _EPOCHS_TO_LOCATE_IN - 1 if key.source else saved.epoch
    for epoch in epochs or range(max(latest + 1 - _EPOCHS_TO_LOCATE_IN, 0), latest + 1):
        step = planner.locate(attrs.evolve(key, draw=epoch))
        status = "dropped, skipped or excluded" if step is None else "delivered" if step < saved.step else "to come"
        yield {"sample": name_of(key), "epoch": epoch, "step": step, "status": status}
        if status == "to come" and not epochs:
            return
