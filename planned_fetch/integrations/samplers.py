"""torch's samplers as settings of a planner, and a `DistributedSampler`'s epoch as a loader's."""

import weakref
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch
from torch.utils import data

from planned_fetch.loader.cursor import Cursor
from planned_fetch.loader.run import Run
from planned_fetch.planning.inputs.blocks import BlockShuffle
from planned_fetch.planning.inputs.sampling import Sampling


@attrs.frozen
class Translation:
    shuffle: bool | BlockShuffle | Sampling
    generator: torch.Generator | None = None


def translate(sampler: Any, length: int, drop_last: bool) -> Translation:
    """By exact type: a subclass may draw in any way at all."""
    kind = type(sampler)
    generator = getattr(sampler, "generator", None)
    if kind is data.SequentialSampler:
        return Translation(_over_first(len(sampler), length, shuffle=False))
    if kind is data.RandomSampler:
        choices = range(len(sampler.data_source))
        if sampler.replacement or len(sampler) != len(choices):
            draws = Sampling.of(length, choices, shuffle=True, count=len(sampler), replacement=sampler.replacement)
            return Translation(draws, generator)
        return Translation(_over_first(len(choices), length, shuffle=True), generator)
    if kind is data.SubsetRandomSampler:
        return Translation(Sampling.of(length, sampler.indices, shuffle=True), generator)
    if kind is data.WeightedRandomSampler and sampler.replacement:
        choices, weights = range(len(sampler.weights)), sampler.weights.cpu().numpy()
        draws = Sampling.of(length, choices, shuffle=True, count=len(sampler), replacement=True, weights=weights)
        return Translation(draws, generator)
    if kind is data.DistributedSampler:
        choices = range(len(sampler.dataset))
        if sampler.drop_last and not drop_last and sampler.total_size != len(choices):
            return Translation(Sampling.of(length, choices, shuffle=sampler.shuffle, count=sampler.total_size))
        return Translation(_over_first(len(choices), length, shuffle=sampler.shuffle))
    if kind in (list, tuple, range, np.ndarray, torch.Tensor):
        return Translation(Sampling.of(length, sampler, shuffle=False))
    name = "WeightedRandomSampler without replacement" if kind is data.WeightedRandomSampler else kind.__name__
    raise TypeError(
        f"The sampler {name} cannot be planned, so it could not be resumed exactly. Use SequentialSampler, "
        "RandomSampler, SubsetRandomSampler, WeightedRandomSampler with replacement, DistributedSampler or a list "
        "of indices; or keep your sampler and read its indices with PlannedSampleLoader.fetch_samples."
    )


def _over_first(count: int, length: int, *, shuffle: bool) -> bool | Sampling:
    return bool(shuffle) if count == length else Sampling.of(length, range(count), shuffle=bool(shuffle))


def follow_epoch(sampler: "data.DistributedSampler[Any]", run: Run) -> None:
    """Its `set_epoch` is how its users set the loader's. One sampler may serve many loaders, at once or in turn."""
    run.cursor.set_epoch(sampler.epoch)
    if not isinstance(hook := sampler.set_epoch, _AlsoSetsEpoch):
        hook = vars(sampler)["set_epoch"] = _AlsoSetsEpoch(sampler.set_epoch)
    # The cursor, not the run: a sampler that is kept must not keep the workers.
    hook.cursors.append(run.cursor)
    weakref.finalize(run, hook.cursors.remove, run.cursor)


@attrs.frozen(eq=False)
class _AlsoSetsEpoch:
    _own: Callable[[int], None]
    # Not a weak set, which could not be pickled.
    cursors: list[Cursor] = attrs.Factory(list)

    def __call__(self, epoch: int) -> None:
        for cursor in self.cursors.copy():
            cursor.set_epoch(epoch)
        self._own(epoch)
