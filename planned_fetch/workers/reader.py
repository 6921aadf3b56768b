"""One worker's copy of the dataset, and what is known of it between tasks."""

from collections.abc import Callable
from typing import Any

import torch

from planned_fetch.planning.inputs.packed import Packed
from planned_fetch.sources.base import Source
from planned_fetch.sources.collation import Collator, allocate_private
from planned_fetch.sources.routing import Style, leaves, members, style_of
from planned_fetch.workers.liaison import Liaison
from planned_fetch.workers.seeding import Seeds, rng, seed_all, seed_own, seeds_for_epoch
from planned_fetch.workers.tasks import Recipe


def has_epoch_hooks(recipe: Recipe) -> bool:
    return bool(recipe.reset_fns or _with_set_epoch(recipe))


def runs_users_code(recipe: Recipe) -> bool:
    plain_reads = all(style_of(leaf) is Style.SOURCE and leaf._finish is None for leaf in leaves(recipe.dataset))
    return not plain_reads or has_epoch_hooks(recipe) or (recipe.transform, recipe.collate_fn) != (None, None)


def _with_set_epoch(recipe: Recipe) -> list[Any]:
    return [member for member in members(recipe.dataset) if callable(getattr(member, "set_epoch", None))]


class Memory:
    """Where one task's batch is built."""

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return allocate_private(shape, dtype)


class Reader:
    def __init__(self, recipe: Recipe, new_memory: Callable[[], Memory] = Memory) -> None:
        self.recipe, self.new_memory = recipe, new_memory
        self.seed: Callable[[Seeds], None] = seed_all if recipe.threads == 1 else seed_own
        self.liaison = Liaison(recipe)
        self.is_packed = any(isinstance(member, Packed) for member in members(recipe.dataset))
        self.is_bare_source = style_of(recipe.dataset) is Style.SOURCE
        self.has_one_dataset = len(leaves(recipe.dataset)) == 1
        # A table may hold nulls and ragged lists, which are no mistake of the user's.
        self.collate = Collator(keep_irregular=any(isinstance(member, Source) for member in members(recipe.dataset)))
        self.can_prestack = recipe.threads == 1 and recipe.collate_fn is None and self.collate.stacks_as_torch_does
        self._has_hooks = has_epoch_hooks(recipe)
        self._epoch: int | None = None

    def needs_hooks_for(self, epoch: int) -> bool:
        return self._has_hooks and epoch != self._epoch

    def run_hooks(self, epoch: int) -> None:
        """Tell the dataset its epoch, with the same randomness in every worker. No read may be under way."""
        self._epoch = None
        self.seed(seeds_for_epoch(self.recipe.seed, epoch))
        for dataset in _with_set_epoch(self.recipe):
            dataset.set_epoch(epoch)
        for reset in self.recipe.reset_fns:
            reset(self.recipe.dataset, epoch, rng())
        self.recipe.require_same_length()
        self._epoch = epoch
