"""Accelerate: what `Accelerator.prepare` does for torch's loaders, done for planned ones."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from planned_fetch.integrations.data_loader import DataLoader
from planned_fetch.integrations.harness import Harness
from planned_fetch.integrations.positions import Position, require_whole_steps, state_at
from planned_fetch.loader.loader import PlannedSampleLoader
from planned_fetch.planning.inquiries import units_in_step
from planned_fetch.wording import needing_extra

with needing_extra("accelerate", "The Accelerate integration"):
    from accelerate import Accelerator
    from accelerate.utils import concatenate, gather_object, recursively_apply, send_to_device

__all__ = ["prepare_loader"]


def prepare_loader(
    accelerator: Accelerator, loader: PlannedSampleLoader, *, evaluation: bool = False
) -> "PreparedLoader":
    """The loader, sharded, on the accelerator's device and part of `save_state` and `load_state`.

    It takes the place of `accelerator.prepare`. Call it before `accelerator.load_state`. From then on,
    `accelerator.gather_for_metrics` also takes this loader's uneven batches, and drops its fillers.

    Args:
        accelerator: Its processes share each step, unless the loader was given ranks.
        loader: A `planned_fetch.DataLoader` or a `PlannedSampleLoader`.
        evaluation: Whether to leave it out of checkpoints, and start every pass over it from the top.

    Returns:
        What to iterate in the loader's place. It has all of the loader's attributes.
    """
    prepared = PreparedLoader(accelerator, loader, accelerator.gradient_accumulation_steps, evaluation=evaluation)
    if not evaluation:
        accelerator.register_for_checkpointing(prepared)
    return prepared


class PreparedLoader:
    """Tells Accelerate where an epoch ends, which its own loaders learn by taking a batch ahead.

    Any attribute that it lacks is the loader's.
    """

    # Accelerate trims this many repeated samples from a last batch. Ours repeats none but fillers.
    remainder = 0

    def __init__(
        self, accelerator: Accelerator, loader: PlannedSampleLoader, accumulated: int, *, evaluation: bool
    ) -> None:
        _require_exact_settings(accelerator, loader, None if evaluation else accumulated)
        self.loader, self._harness = loader, Harness(loader)
        self._harness.shard(accelerator.process_index, accelerator.num_processes)
        self.end_of_dataloader = False
        self._accelerator = accelerator
        self._is_for_evaluation = evaluation
        # The loader's position before its first batch for an optimizer step, under Accelerate's count of those.
        self._position_before: dict[int, Position] = {}
        vars(accelerator)["gather_for_metrics"] = functools.partial(_gather_for_metrics, accelerator)

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __enter__(self) -> "PreparedLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.loader.close()

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        accelerator, loader = self._accelerator, self.loader
        if self._is_for_evaluation:
            loader.seek(0)
        self.end_of_dataloader = False
        accelerator.gradient_state._add_dataloader(self)
        try:
            for batch in loader:
                if accelerator.sync_gradients or self._optimizer_step not in self._position_before:
                    self._position_before = {self._optimizer_step: Position.before_delivered(self._harness)}
                self.end_of_dataloader = self._harness.is_at_epoch_end
                if accelerator.device_placement:
                    batch = send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
                yield batch
        finally:
            accelerator.gradient_state._remove_dataloader(self)
            if accelerator.sync_gradients:
                self._position_before = {}

    def endless(self) -> Iterator[Any]:
        while True:
            yield from self

    def state_dict(self) -> dict[str, Any]:
        position = None if self._accelerator.sync_gradients else self._position_before.get(self._optimizer_step)
        return state_at(self._harness, position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        # Accelerate has restored its count of accumulated batches, but not their gradients.
        self._accelerator.step, self._accelerator.sync_gradients = 0, True

    @property
    def _optimizer_step(self) -> int:
        return int(self._accelerator.step // self._accelerator.gradient_accumulation_steps)


def _require_exact_settings(accelerator: Accelerator, loader: PlannedSampleLoader, accumulated: int | None) -> None:
    if not isinstance(loader, PlannedSampleLoader):
        raise TypeError(
            f"Expected a planned_fetch.DataLoader or a PlannedSampleLoader, not {type(loader).__qualname__} from "
            f"{type(loader).__module__}. Prepare a planned loader once, and give any other to accelerator.prepare()."
        )
    harness = Harness(loader)
    if accumulated is not None:
        require_whole_steps(harness, accumulated, "gradient_accumulation_steps")
    if accelerator.split_batches and isinstance(loader, DataLoader):
        raise ValueError(
            "split_batches=True makes batch_size global, but that of planned_fetch.DataLoader is for each process. "
            "Use a PlannedSampleLoader, whose planner has a global_batch_size."
        )
    replicas = getattr(accelerator.parallelism_config, "non_data_parallel_size", 1)
    if replicas > 1 and harness.ranks.replication == 1 and not harness.ranks.are_given:
        raise ValueError(
            f"The parallelism_config has groups of {replicas} processes that need the same batches. "
            f"Pass replication={replicas} to the loader."
        )


def _gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    """Accelerate's own needs batches of one size, with any repeated samples at the end."""
    stock = functools.partial(type(accelerator).gather_for_metrics, accelerator, use_gather_object=use_gather_object)
    prepared = accelerator.gradient_state.active_dataloader
    if not isinstance(prepared, PreparedLoader):
        return stock(input_data)
    harness = Harness(prepared.loader)
    plan, share, full_size = harness.delivered, harness.ranks.resolve(), harness.full_batch_size
    # Every process must choose alike, so this cannot depend on its own batch.
    is_even = full_size * share.world_size * harness.micro_batches == units_in_step(plan)
    if is_even and share.world_size == accelerator.num_processes:
        return stock(input_data)

    def trimmed(tensor: torch.Tensor) -> torch.Tensor:
        # As in `loss.repeat(batch_size)`, which counts on the trimming of a short batch.
        tensor = torch.atleast_1d(tensor).detach()
        return (tensor[: len(plan.packs)] if len(tensor) == full_size else tensor).to("cpu", copy=True)

    are_objects = use_gather_object or not _has_only_tensors(input_data)
    own = input_data if are_objects else recursively_apply(trimmed, input_data)
    # Replicas count once. The loader's own rank will not do: over data that is already divided, each has rank 0.
    owner = share.rank if share.world_size > 1 else accelerator.process_index // harness.ranks.replication
    parts = list(dict(gather_object([] if any(plan.padding) else [(owner, own)])).values())
    if not parts:
        return [] if are_objects else recursively_apply(lambda tensor: tensor[:0].to(accelerator.device), own)
    if not are_objects:
        return send_to_device(concatenate(parts), accelerator.device)
    return own if accelerator.num_processes == 1 else [entry for part in parts for entry in part]


def _has_only_tensors(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    return all(map(_has_only_tensors, value)) if isinstance(value, list | tuple) else isinstance(value, torch.Tensor)
