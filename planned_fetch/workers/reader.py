"""One worker's copy of the dataset, and what is known of it between tasks."""

import weakref
from collections.abc import Callable

import torch

from planned_fetch.sources.base import Source
from planned_fetch.sources.collation import Collator, allocate_private
from planned_fetch.sources.routing import leaves, members
from planned_fetch.workers.seeding import Seeds, rng, seed_all, seed_own, seeds_for_epoch
from planned_fetch.workers.tasks import Recipe

# Loaders in one process may share a dataset, as the halves of a random_split do. By the dataset's id,
# this is the reader whose epoch it was told last.
_last_to_set_epoch: "weakref.WeakValueDictionary[int, Reader]" = weakref.WeakValueDictionary()


def has_epoch_hooks(recipe: Recipe) -> bool:
    return bool(recipe.reset_fns or _with_set_epoch(recipe))


def _with_set_epoch(recipe: Recipe) -> list[object]:
    return [member for member in members(recipe.dataset) if callable(getattr(member, "set_epoch", None))]


class Memory:
    """Where one task's batch is built."""

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return allocate_private(shape, dtype)


class Reader:
    def __init__(self, recipe: Recipe, new_memory: Callable[[], Memory] = Memory) -> None:
        self.recipe, self.new_memory = recipe, new_memory
        self.seed: Callable[[Seeds], None] = seed_all if recipe.threads == 1 else seed_own
        # A table may hold nulls and ragged lists, which are no mistake of the user's.
        self.collate = Collator(keep_irregular=any(isinstance(leaf, Source) for leaf in leaves(recipe.dataset)))
        self.can_prestack = recipe.threads == 1 and recipe.collate_fn is None and self.collate.stacks_as_torch_does
        self._with_set_epoch = _with_set_epoch(recipe)
        self._epoch: int | None = None

    def needs_hooks_for(self, epoch: int) -> bool:
        if epoch != self._epoch:
            return bool(self._with_set_epoch or self.recipe.reset_fns)
        return any(_last_to_set_epoch.get(id(dataset)) is not self for dataset in self._with_set_epoch)

    def run_hooks(self, epoch: int) -> None:
        """Tell the dataset its epoch, with the same randomness in every worker. No read may be under way."""
        is_new, self._epoch = epoch != self._epoch, None
        self.seed(seeds_for_epoch(self.recipe.seed, epoch))
        for dataset in self._with_set_epoch:
            dataset.set_epoch(epoch)  # type: ignore[attr-defined]
            _last_to_set_epoch[id(dataset)] = self
        for reset in self.recipe.reset_fns if is_new else ():
            reset(self.recipe.dataset, epoch, rng())
        self._epoch = epoch
