"""Accelerate: what `Accelerator.prepare` does for torch's loaders, done for planned ones."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from planned_fetch.integrations.data_loader import DataLoader
from planned_fetch.loader.loader import PlannedSampleLoader
from planned_fetch.loader.ranks import Ranks
from planned_fetch.planning.inquiries import settings_at

try:
    from accelerate import Accelerator
    from accelerate.utils import concatenate, gather_object, recursively_apply, send_to_device
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"The Accelerate integration needs {error.name}: pip install 'planned-fetch[accelerate]'.", name=error.name
    ) from error

__all__ = ["prepare_loader"]


def prepare_loader(
    accelerator: Accelerator, loader: PlannedSampleLoader, *, evaluation: bool = False
) -> "PreparedLoader":
    """The loader, sharded, on the accelerator's device and part of `save_state` and `load_state`.

    One for `evaluation` is left out of checkpoints, and every pass over it starts from the top.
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
        loader._shard(Ranks(rank=accelerator.process_index, world_size=accelerator.num_processes))
        self.loader = loader
        self.end_of_dataloader = False
        self._accelerator = accelerator
        self._is_for_evaluation = evaluation
        # The loader's position before its first batch for an optimizer step, under Accelerate's count of those.
        self._position_before: dict[int, dict[str, int]] = {}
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
                plan = loader.last_plan
                assert plan is not None
                if accelerator.sync_gradients or self._optimizer_step not in self._position_before:
                    self._position_before = {self._optimizer_step: {"step": plan.step, "epoch": plan.epoch}}
                self.end_of_dataloader = loader._run.cursor.is_at_epoch_end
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
        """No checkpoint holds accumulated gradients, so the batches since the last optimizer step come again."""
        position = {} if self._accelerator.sync_gradients else self._position_before.get(self._optimizer_step, {})
        return self.loader.state_dict() | position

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
    micro_batches, ranks = loader._run.micro_batches, loader._run.ranks
    if accumulated is not None and accumulated % micro_batches:
        raise ValueError(
            f"The loader has micro_batches={micro_batches}, but gradient_accumulation_steps is {accumulated}, so "
            f"the optimizer would step inside a planned step. Set gradient_accumulation_steps={micro_batches}."
        )
    if accelerator.split_batches and isinstance(loader, DataLoader):
        raise ValueError(
            "split_batches=True makes batch_size global, but that of planned_fetch.DataLoader is for each process. "
            "Use a PlannedSampleLoader, whose planner has a global_batch_size."
        )
    replicas = getattr(accelerator.parallelism_config, "non_data_parallel_size", 1)
    if replicas > 1 and ranks.replication == 1 and not ranks.are_given:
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
    run, plan = prepared.loader._run, prepared.last_plan
    share, full_size = run.ranks.resolve(), full_batch_size(prepared.loader)
    # Every process must choose alike, so this cannot depend on its own batch.
    is_even = full_size * share.world_size * run.micro_batches == plan._totals.units
    if is_even and share.world_size == accelerator.num_processes:
        return stock(input_data)

    def trimmed(tensor: torch.Tensor) -> torch.Tensor:
        # As in `loss.repeat(batch_size)`, which counts on the trimming of a short batch.
        tensor = torch.atleast_1d(tensor).detach()
        return (tensor[: len(plan.packs)] if len(tensor) == full_size else tensor).to("cpu", copy=True)

    are_objects = use_gather_object or not _has_only_tensors(input_data)
    own = input_data if are_objects else recursively_apply(trimmed, input_data)
    # Replicas count once. The loader's own rank will not do: over data that is already divided, each has rank 0.
    owner = share.rank if share.world_size > 1 else accelerator.process_index // run.ranks.replication
    parts = list(dict(gather_object([] if any(plan.padding) else [(owner, own)])).values())
    if not parts:
        return [] if are_objects else recursively_apply(lambda tensor: tensor[:0].to(accelerator.device), own)
    if not are_objects:
        return send_to_device(concatenate(parts), accelerator.device)
    return own if accelerator.num_processes == 1 else [entry for part in parts for entry in part]


def full_batch_size(loader: PlannedSampleLoader) -> int:
    """The size of the largest batch that any rank gets from a full step."""
    run = loader._run
    step = run.cursor.step if run.last_plan is None else run.last_plan.step
    return -(
        -settings_at(run.required_planner(), step).global_batch_size
        // (run.ranks.resolve().world_size * run.micro_batches)
    )


def _has_only_tensors(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    return all(map(_has_only_tensors, value)) if isinstance(value, list | tuple) else isinstance(value, torch.Tensor)
