"""Transformers: a `Trainer` that reads through planned loaders and resumes them exactly."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from planned_fetch.checkpoint.state import CheckpointMismatch
from planned_fetch.integrations.data_loader import DataLoader
from planned_fetch.loader.loader import PlannedSampleLoader
from planned_fetch.planning.plan import StepPlan

try:
    from transformers import Trainer

    from planned_fetch.integrations.accelerate import PreparedLoader, full_batch_size
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"The Transformers integration needs {error.name}: pip install 'planned-fetch[transformers]'.", name=error.name
    ) from error

__all__ = ["PlannedTrainer"]

_STATE_KEY = "planned_fetch"
_IGNORED_LABEL = -100


class PlannedTrainer(Trainer):
    """A `Trainer` whose datasets are read by planned loaders. A ready loader may stand in for any dataset.

    To combine it with another subclass, put it first: `class Mine(PlannedTrainer, Seq2SeqTrainer)`.
    """

    _loader: PlannedSampleLoader
    # `Trainer` takes all the batches of an optimizer step before it trains on any.
    _untrained: tuple[tuple[Any, StepPlan], ...] = ()
    # The loader's position before and after it gave those batches, under the `global_step` that each belongs to.
    # The loader itself may have moved since, if a callback or an evaluation has iterated it.
    _positions: dict[int, dict[str, int]]

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        if isinstance(dataset, IterableDataset) and not is_training:
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, dataloader_key)
        if isinstance(dataset, PlannedSampleLoader):
            loader = dataset
        else:
            loader = self._loader_for(dataset, description, batch_size, is_training)
        accumulated = self.args.gradient_accumulation_steps
        prepared = PreparedLoader(self.accelerator, loader, accumulated, evaluation=not is_training)
        if not is_training and (found := full_batch_size(loader)) != batch_size:
            raise ValueError(
                f"The evaluation loader's batches have {found} samples, but Trainer weighs their losses as if they "
                f"had {batch_size}. Set per_device_eval_batch_size={found}."
            )
        return prepared

    def _loader_for(self, dataset: Any, description: str, batch_size: int, is_training: bool) -> PlannedSampleLoader:
        args, collate_fn = self.args, self.data_collator
        if _is_hugging_face_dataset(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate_fn = self._get_collator_with_removed_columns(collate_fn, description=description)
        return DataLoader(
            dataset,
            batch_size,
            sampler=self._get_train_sampler(dataset) if is_training else None,
            collate_fn=collate_fn,
            drop_last=args.dataloader_drop_last,
            seed=args.seed if args.data_seed is None else args.data_seed,
            # A planned step is then an optimizer step, whichever way processes and accumulation divide it.
            micro_batches=args.gradient_accumulation_steps if is_training else 1,
            replication=self.get_tp_size() * self.get_cp_size(),
            agreement_timeout=args.ddp_timeout,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers and is_training,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
        )

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            raise TypeError(
                f"get_train_dataloader() returned a {type(dataloader).__name__} that PlannedTrainer did not prepare, "
                "so it could not be resumed exactly. Remove the override, and pass a planned loader as train_dataset."
            )
        if self.get_sp_size() > 1:
            raise ValueError("Sequence parallelism divides batches behind the loader's back. Use the stock Trainer.")
        self._loader, self._positions = dataloader.loader, {}
        return super().set_initial_training_values(args, dataloader)  # type: ignore[arg-type]

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # A signal can save while batches are taken but not yet applied, before `global_step` has moved on.
        position = self._positions.get(self.state.global_step, {})
        if self.control.should_epoch_stop and position:
            epoch = position["epoch"] + 1
            position = {"step": self._loader._run.required_planner().steps(epoch).start, "epoch": epoch}
        # The one place in trainer_state.json that takes a key of ours.
        stored: Any = self.state.stateful_callbacks
        stored[_STATE_KEY] = self._loader.state_dict() | position
        super()._save_checkpoint(model, trial)

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        """The epoch to begin with, and the batches of it that are done."""
        counted = super()._init_training_state(*arguments, **keywords)
        stored: Any = self.state.stateful_callbacks
        if self.args.ignore_data_skip or not (self.state.global_step or _STATE_KEY in stored):
            return counted
        if _STATE_KEY not in stored:
            raise CheckpointMismatch(
                "The checkpoint was not saved by PlannedTrainer, so it does not say which samples were trained on. "
                "Set ignore_data_skip=True to begin its epoch again."
            )
        self._loader.load_state_dict(stored[_STATE_KEY])
        epoch, batches = divmod(self._loader.step * self._loader._run.micro_batches, len(self._loader))
        if batches % self.args.gradient_accumulation_steps:
            raise CheckpointMismatch(
                f"The checkpoint is {batches} batches into its epoch, which is inside an optimizer step of "
                f"{self.args.gradient_accumulation_steps} batches. Keep gradient_accumulation_steps as it was."
            )
        return epoch, batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is already there, so nothing is left to skip."""
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        loader = self._loader
        global_step = self.state.global_step
        self._positions = {global_step: {"step": loader.step, "epoch": loader.epoch}}
        self._untrained = ()

        def noted(batch: Any) -> Any:
            assert loader.last_plan is not None
            self._untrained += ((batch, loader.last_plan),)
            self._positions[global_step + 1] = {"step": loader.step, "epoch": loader.last_plan.epoch}
            return batch

        return super().get_batch_samples(map(noted, epoch_iterator), num_batches, device)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        fillers = {id(batch) for batch, plan in self._untrained if any(plan.padding)}
        counted = [_without_labels(batch) if id(batch) in fillers else batch for batch in batch_samples]
        count = super()._get_num_items_in_batch(counted, device)
        # A process with only fillers divides by this before its loss is weighted with 0.
        return count.clamp(min=1) if fillers and isinstance(count, torch.Tensor) else count

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Weighs the batches of an uneven step, so that each sample counts once and a filler not at all."""
        weight = 1.0
        if self._untrained:
            (_, plan), self._untrained = self._untrained[0], self._untrained[1:]
            weight = float(not any(plan.padding)) if self._loss_is_summed(num_items_in_batch) else plan.loss_weight
        if weight == 1:
            return super().training_step(model, inputs, num_items_in_batch)
        # Not in `compute_loss`, which subclasses replace.
        backward = self.accelerator.backward
        with _replaced(self.accelerator, "backward", lambda loss, **options: backward(loss * weight, **options)):
            return super().training_step(model, inputs, num_items_in_batch) * weight

    def _loss_is_summed(self, num_items_in_batch: Any) -> bool:
        """Whether a batch's loss is already its part of the optimizer step's, rather than its own mean."""
        if self.loss_is_scaled_for_ga is not None:
            return bool(self.loss_is_scaled_for_ga)
        return self.compute_loss_func is not None or (self.model_accepts_loss_kwargs and num_items_in_batch is not None)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        # Losses are weighted by their batches' sizes afterwards, so each must be its own batch's mean.
        with _replaced(self.args, "average_tokens_across_devices", False):
            return super().evaluation_loop(dataloader, *arguments, **keywords)  # type: ignore[arg-type]


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _without_labels(batch: Any) -> dict[str, Any]:
    return {
        name: torch.full_like(value, _IGNORED_LABEL, dtype=torch.int64)
        if name in ("labels", "shift_labels") and isinstance(value, torch.Tensor)
        else value
        for name, value in batch.items()
    }


def _is_hugging_face_dataset(dataset: Any) -> bool:
    datasets = sys.modules.get("datasets")
    return isinstance(dataset, getattr(datasets, "Dataset", ()))
