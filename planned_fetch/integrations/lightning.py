"""Lightning: a callback that shards planned loaders and resumes them exactly."""

import functools
from collections.abc import Callable
from typing import Any

import attrs

from planned_fetch.checkpoint.state import CheckpointMismatch
from planned_fetch.loader.loader import PlannedSampleLoader
from planned_fetch.loader.ranks import Ranks

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"The Lightning integration needs {error.name}: pip install 'planned-fetch[lightning]'.", name=error.name
    ) from error

__all__ = ["PlannedLoading"]

_CHECKPOINT_KEY = "planned_fetch"


@attrs.frozen
class _Place:
    """A training batch: its epoch, its number in that epoch, and its number in the whole run."""

    epoch: int
    batch: int
    total: int


class PlannedLoading(Callback):
    """Shards the trainer's planned loaders, and resumes training after the last optimizer step of a checkpoint.

    Lightning's counters depend on the hook that saved them, and after some hooks they skip or repeat batches.
    So the loader's position is what counts, and the counters are set from it.
    """

    def __init__(self) -> None:
        self._loader: PlannedSampleLoader | None = None
        # The batch most recently begun, or else the first to come.
        self._place = _Place(0, 0, 0)
        # From a checkpoint, until Lightning asks for the training loader.
        self._saved: dict[str, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        # No callback hook sees a loader before Lightning takes its length, which sharding changes.
        stock = functools.partial(type(strategy).process_dataloader, strategy)
        vars(strategy)["process_dataloader"] = functools.partial(self._process, trainer, stock)
        if stage == "fit":
            self._loader, self._saved = None, None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.train_dataloader is not self._loader:
            raise TypeError(
                f"PlannedLoading trains on one planned_fetch loader, not on {type(trainer.train_dataloader)}. "
                "Use planned_fetch.DataLoader, and join several datasets with ConcatDataset."
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._place = _Place(trainer.current_epoch, 0, _batches_processed(trainer))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert self._loader is not None
        delivered = _batches_delivered(self._loader)
        if delivered != (expected := trainer.current_epoch * len(self._loader) + batch_idx + 1):
            raise RuntimeError(
                f"Lightning has counted {expected} batches, but the loader has delivered {delivered}, so samples "
                "would be skipped or repeated. Let only Lightning iterate and move the training loader, and give "
                "training_step a batch, not a dataloader_iter."
            )
        self._place = _Place(trainer.current_epoch, batch_idx, _batches_processed(trainer))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._saved is not None:
            checkpoint[_CHECKPOINT_KEY] = self._saved
        elif self._loader is not None:
            run, place = self._loader._run, self._first_untrained(trainer, self._loader)
            step = run.required_planner().steps(place.epoch)[place.batch // run.micro_batches]
            state = self._loader.state_dict() | {"step": step, "epoch": place.epoch}
            checkpoint[_CHECKPOINT_KEY] = {"loader": state, "total_batches": place.total}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        self._saved = checkpoint.get(_CHECKPOINT_KEY)
        if self._saved is None and checkpoint.get("global_step"):
            raise CheckpointMismatch(
                "The checkpoint was saved without PlannedLoading, so it does not say which samples were trained on. "
                "To start a new run from its weights, use load_from_checkpoint() in place of ckpt_path."
            )
        # Lightning's own copy of the state counts batches whose gradients were never applied.
        checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).pop("combined_loader", None)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        loop = trainer._evaluation_loop
        assert loop._combined_loader is not None
        loader = loop._combined_loader.flattened[dataloader_idx]
        if isinstance(loader, PlannedSampleLoader) and loader.last_plan and any(loader.last_plan.padding):
            # The weight of this batch in the means of `self.log`.
            loop._results.batch_size = 0

    def on_validation_batch_end(self, trainer: Trainer, *arguments: Any, **keywords: Any) -> None:
        # Lightning averages the ranks' sample counts as integers, which rounds down when shares are uneven.
        for metric in trainer._evaluation_loop._results.result_metrics:
            if hasattr(metric, "cumulated_batch_size"):
                metric.cumulated_batch_size = metric.cumulated_batch_size.float()

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    def _process(self, trainer: Trainer, stock: Callable[[Any], Any], loader: Any) -> Any:
        if not isinstance(loader, PlannedSampleLoader):
            return stock(loader)
        if trainer._accelerator_connector.use_distributed_sampler:
            ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
            loader._shard(Ranks(rank=ranks["rank"], world_size=ranks["num_replicas"]))
        if trainer.training:
            _require_exact_settings(trainer, loader)
            self._loader = loader
            if self._saved is not None:
                _set_counters(trainer, _restored(loader, self._saved))
                self._saved = None
            batch = trainer.fit_loop.epoch_loop.batch_progress.current.completed if trainer.fit_loop.restarting else 0
            self._place = _Place(trainer.current_epoch, batch, _batches_processed(trainer))
        return stock(loader)

    def _first_untrained(self, trainer: Trainer, loader: PlannedSampleLoader) -> _Place:
        """No checkpoint holds accumulated gradients, so the batches since the last optimizer step come again."""
        place, total = self._place, _batches_processed(trainer)
        done = place.batch + total - place.total
        # `is_last_batch` is true from the moment that batch is fetched until the next epoch is under way.
        is_all_trained = done > place.batch and _batches_delivered(loader) == place.epoch * len(loader) + done
        if done == len(loader) or (trainer.is_last_batch and is_all_trained):
            return _Place(place.epoch + 1, 0, total)
        unapplied = done % max(trainer.accumulate_grad_batches, loader._run.micro_batches)
        return _Place(place.epoch, done - unapplied, total - unapplied)


def _batches_delivered(loader: PlannedSampleLoader) -> int:
    return loader.step * loader._run.micro_batches + loader._run.cursor.micro_batches_done


def _batches_processed(trainer: Trainer) -> int:
    total: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return int(total.processed)


def _require_exact_settings(trainer: Trainer, loader: PlannedSampleLoader) -> None:
    micro_batches, accumulated = loader._run.micro_batches, trainer.accumulate_grad_batches
    if trainer.lightning_module.automatic_optimization and accumulated % micro_batches:
        raise ValueError(
            f"The loader has micro_batches={micro_batches}, but accumulate_grad_batches is {accumulated}, so the "
            f"optimizer would step inside a planned step. Pass Trainer(accumulate_grad_batches={micro_batches})."
        )
    if trainer.reload_dataloaders_every_n_epochs and loader._run.seed_is_free:  # type: ignore[attr-defined]
        raise ValueError(
            "With reload_dataloaders_every_n_epochs, each new DataLoader would draw a seed that a resumed run "
            "cannot draw again. Pass seed= to it."
        )


def _restored(loader: PlannedSampleLoader, saved: dict[str, Any]) -> _Place:
    loader.load_state_dict(saved["loader"])
    steps_done = loader.step - loader._run.required_planner().steps(loader.epoch).start
    return _Place(loader.epoch, steps_done * loader._run.micro_batches, saved["total_batches"])


def _set_counters(trainer: Trainer, place: _Place) -> None:
    """To what they are in an uninterrupted run, just before the batch at `place`."""
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop
    if place.total == _batches_processed(trainer) > epoch_loop.batch_progress.total.completed:
        # Saved in on_train_batch_end, before the loggers' step was counted.
        epoch_loop._batches_that_stepped += 1
    epochs = _counts(begun=place.epoch + (place.batch > 0), ended=place.epoch)
    fit_loop.epoch_progress.load_state_dict({"total": epochs, "current": epochs})
    total, current = _counts(begun=place.total, ended=place.total), _counts(begun=place.batch, ended=place.batch)
    epoch_loop.batch_progress.load_state_dict({"total": total, "current": current, "is_last_batch": False})
    # Or a validation that was interrupted would be cut short when it next runs.
    epoch_loop.val_loop.batch_progress.reset()
    fit_loop.restarting = True


def _counts(*, begun: int, ended: int) -> dict[str, int]:
    return {"ready": begun, "started": begun, "processed": ended, "completed": ended}
