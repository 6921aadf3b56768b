"""Lightning's own counts of epochs and batches, read and set."""

from typing import Any

import attrs
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage


@attrs.frozen
class Place:
    """A training batch: its epoch, its number in that epoch, and its number in the whole run."""

    epoch: int
    batch: int
    total: int


def batches_processed(trainer: Trainer) -> int:
    total: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return int(total.processed)


def next_place(trainer: Trainer) -> Place:
    """Where the epoch that is about to begin, or to be resumed, does so."""
    fit_loop = trainer.fit_loop
    epochs: Any = fit_loop.epoch_progress.current
    batch = fit_loop.epoch_loop.batch_progress.current.completed if fit_loop.restarting else 0
    return Place(epochs.processed, batch, batches_processed(trainer))


def set_counters(trainer: Trainer, place: Place) -> None:
    """To what they are in an uninterrupted run, just before the batch at `place`."""
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop
    if place.total == batches_processed(trainer) > epoch_loop.batch_progress.total.completed:
        # Saved in on_train_batch_end, before the loggers' step was counted.
        epoch_loop._batches_that_stepped += 1
    epochs = _counts(begun=place.epoch + (place.batch > 0), ended=place.epoch)
    fit_loop.epoch_progress.load_state_dict({"total": epochs, "current": epochs})
    total, current = _counts(begun=place.total, ended=place.total), _counts(begun=place.batch, ended=place.batch)
    epoch_loop.batch_progress.load_state_dict({"total": total, "current": current, "is_last_batch": False})
    # Or a validation that was interrupted would be cut short when it next runs.
    epoch_loop.val_loop.batch_progress.reset()
    fit_loop.restarting = True


def set_epoch_length(trainer: Trainer, batches: int) -> None:
    """Lightning takes a loader's length once, and derives all of these from it."""
    fit_loop: Any = trainer.fit_loop
    limit = _parse_num_batches(RunningStage.TRAINING, batches, trainer.limit_train_batches)
    fit_loop._combined_loader.limits = [limit]
    iter(fit_loop._data_fetcher)
    # At 0 Lightning would end the run. The fetcher ends an empty epoch.
    fit_loop.max_batches = max(limit, 1)
    if getattr(trainer, "_val_check_time_interval", None) is None:
        interval: Any = trainer.val_check_interval
        trainer.val_check_batch = interval if isinstance(interval, int) else max(int(limit * interval), 1)


def _counts(*, begun: int, ended: int) -> dict[str, int]:
    return {"ready": begun, "started": begun, "processed": ended, "completed": ended}
