"""Seed and settings in, any step's plan out."""

import numbers
from collections.abc import Callable
from typing import Any

import attrs

from planned_fetch.arguments import flag, integer, integer_in, seed_from
from planned_fetch.identity.datasets import checked_length, describe, length_of
from planned_fetch.identity.description import Description
from planned_fetch.planning.keys import Indices
from planned_fetch.planning.order import EpochOrder
from planned_fetch.planning.plan import PlannedKeys, StepPlan
from planned_fetch.planning.sampling import Sampling


@attrs.frozen(init=False)
class Planner:
    """Plans every step of a run without reading a sample or remembering an earlier step.

    `dataset` is a map-style dataset, or just its length. Only its length and identity are kept.
    """

    length: int
    global_batch_size: int
    seed: int
    shuffle: bool
    drop_last: bool
    _identity: Description = attrs.field(repr=False)
    _sampling: Sampling | None = attrs.field(repr=False)

    def __init__(
        self,
        dataset: Any,
        *,
        global_batch_size: int,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
    ) -> None:
        if isinstance(dataset, numbers.Number):
            length = checked_length(integer(dataset, "The dataset's length"))
            identity = Description.of(length=length)
        else:
            length, identity = length_of(dataset), describe(dataset)
        sampling = shuffle if isinstance(shuffle, Sampling) else None
        self.__attrs_init__(
            length,
            integer_in(global_batch_size, "global_batch_size", 1),
            seed_from(seed),
            sampling.shuffle if sampling else flag(shuffle, "shuffle"),
            flag(drop_last, "drop_last"),
            identity,
            sampling,
        )

    def __attrs_post_init__(self) -> None:
        if self.steps_per_epoch == 0:
            raise ValueError(
                f"With drop_last=True, {self._epoch_size} samples make no step of {self.global_batch_size}. "
                "Lower global_batch_size, or keep the short step."
            )

    @property
    def _epoch_size(self) -> int:
        return self._sampling.count if self._sampling else self.length

    @property
    def steps_per_epoch(self) -> int:
        full, rest = divmod(self._epoch_size, self.global_batch_size)
        return full + (rest > 0 and not self.drop_last)

    def steps(self, epoch: int) -> range:
        """The steps that make up an epoch."""
        first = integer_in(epoch, "epoch", 0) * self.steps_per_epoch
        return range(first, first + self.steps_per_epoch)

    def plan(self, step: int) -> StepPlan:
        """The plan of a step, counted from 0 across epochs. Constant time and memory at any step."""
        step = integer_in(step, "step", 0)
        epoch, offset = divmod(step, self.steps_per_epoch)
        start = offset * self.global_batch_size
        epoch_size = self._epoch_size
        positions = range(start, min(start + self.global_batch_size, epoch_size))
        order = EpochOrder(epoch_size, self.seed, epoch, self._sampling or self.shuffle)
        return StepPlan(step, epoch, PlannedKeys(step, order, positions, self.global_batch_size), len(positions))


def replanned(planner: Planner, **changes: Any) -> Planner:
    """The planner with another seed or batch size. `attrs.evolve` would want the dataset again."""
    fields: dict[str, Any] = {str(field.alias): getattr(planner, field.name) for field in attrs.fields(Planner)}
    changed = Planner.__new__(Planner)
    changed.__attrs_init__(**{**fields, **changes})
    return changed


def epochs_of(planner: Planner, draws: Indices) -> Indices:
    """The epochs in which the planner makes these draws."""
    return draws // planner._sampling.count if planner._sampling else draws


def describe_settings(planner: Planner | None) -> Description:
    """The `plan` of a checkpoint: with the seed and the length, all that is needed to plan again."""
    if planner is None:
        return Description.of(planner="none")
    return (planner._sampling.description if planner._sampling else Description()).including(
        global_batch_size=planner.global_batch_size, shuffle=planner.shuffle, drop_last=planner.drop_last
    )


def require_made_for(planner: Planner, length: int, identity: Callable[[], Description]) -> None:
    """Refuse a dataset other than the planner's. One that was given only a length fits any of that length."""
    knows_only_length = planner._identity == Description.of(length=planner.length)
    differences = planner._identity.differences(Description.of(length=length) if knows_only_length else identity())
    if differences:
        listing = "; ".join(
            f"{name} is {planned} for the planner and {found} for the loader"
            for name, (planned, found) in differences.items()
        )
        raise ValueError(
            f"The planner was made for another dataset: {listing}. "
            "Make the planner from the loader's dataset, or from its length."
        )
