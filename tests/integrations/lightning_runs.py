"""What test_lightning.py runs in new processes."""

import contextlib

import lightning
import s3fs  # noqa: F401 (Lightning would import it in each fork, to save a checkpoint)
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from planned_fetch import DataLoader, PlannedSampleLoader, Planner
from planned_fetch.integrations.lightning import PlannedLoading
from tests.integrations.trainer_runs import (
    EPOCHS,
    SEED,
    Crash,
    Points,
    amended_loader,
    error_without,  # noqa: F401
    import_beside,  # noqa: F401
    make_loader,
    samples_of,
    world_size,
)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches, self.epochs, self.validations = [], [], []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def training_step(self, batch):
        plan = self.trainer.train_dataloader.last_plan
        self.batches.append([] if any(plan.padding) else samples_of(batch))
        self.epochs.append(self.current_epoch)
        return ((self.weight - batch["labels"]) ** 2).mean() * plan.loss_weight

    def validation_step(self, batch):
        self.log("index", batch["labels"].mean().float(), sync_dist=True)

    test_step = validation_step

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.validations.append(self.trainer.callback_metrics["index"].item())


class Reloads(Recorder):
    def train_dataloader(self):
        return make_loader("drop-in", world_size=world_size(), seed=SEED)


class ReloadsAndAmends(Reloads):
    def train_dataloader(self):
        return make_loader("drop-in", batch_size=2, seed=SEED, on_mismatch="amend")


class EstimatesItsSteps(Recorder):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class CutsEpochsShort(Recorder):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 else None


class FailsToMoveLastBatch(Recorder):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training and self.trainer.is_last_batch:
            raise Crash
        return batch


MODELS = {
    "plain": Recorder,
    "fails to move": FailsToMoveLastBatch,
    "reloads": Reloads,
    "reloads and amends": ReloadsAndAmends,
    "estimates its steps": EstimatesItsSteps,
    "cuts epochs short": CutsEpochsShort,
}


class Meddler(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        next(iter(trainer.train_dataloader))


class SavesAndCrashes(lightning.pytorch.callbacks.Checkpoint):
    """At the `count`th call of a hook."""

    def __init__(self, path, hook, count):
        self._path, self._calls_left = path, count
        setattr(self, hook, self._count)

    def _count(self, trainer, *_):
        self._calls_left -= not trainer.sanity_checking
        if self._calls_left == 0:
            trainer.save_checkpoint(self._path)
            raise Crash


def make_trainer(callbacks, **options):
    if world_size() > 1:
        options = {"devices": world_size(), "strategy": "ddp"} | options
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    checkpoints = any(isinstance(callback, lightning.pytorch.callbacks.Checkpoint) for callback in callbacks)
    return lightning.Trainer(
        accelerator="cpu", callbacks=callbacks, enable_checkpointing=checkpoints, **quiet, **options
    )


def evaluation_loader(kind, length):
    dataset = Points(length)
    if kind == "amended evaluation":
        return amended_loader()
    if kind == "planned":
        return PlannedSampleLoader(dataset, Planner(dataset, global_batch_size=4, shuffle=False))
    return DataLoader(dataset, batch_size=2)


def fit(
    path, *, stop=None, resume=False, loader=None, validates=True, callbacks=("planned",), model="plain", **options
):
    loader = {"kind": "planned"} | (loader or {})
    known = {
        "planned": PlannedLoading,
        "meddler": Meddler,
        "on exception": lambda: OnExceptionCheckpoint(path.parent, path.stem),
        "every step": lambda: ModelCheckpoint(path.parent, "{step}", save_top_k=-1, every_n_train_steps=1),
        "every epoch": lambda: ModelCheckpoint(path.parent, "{step}", save_top_k=-1),
    }
    callbacks = [known[name]() for name in callbacks] + ([SavesAndCrashes(path, *stop)] if stop else [])
    trainer, model = make_trainer(callbacks, **{"max_epochs": EPOCHS} | options), MODELS[model]()
    with contextlib.suppress(Crash):
        trainer.fit(
            model,
            None if isinstance(model, Reloads) else make_loader(world_size=world_size(), **loader),
            evaluation_loader(loader["kind"], 13) if validates else None,
            ckpt_path=path if resume else None,
        )
        trainer.save_checkpoint(path)
    return {
        "batches": model.batches,
        "epochs": model.epochs,
        "validations": model.validations,
        "weight": model.weight.item(),
    }


def fit_with_validation_from_step_0():
    dataset = evaluation_loader("planned", 13).dataset
    shuffled = PlannedSampleLoader(dataset, Planner(dataset, global_batch_size=4, seed=0))

    class GoesBack(Recorder):
        def on_validation_start(self):
            shuffled.seek(0)

    make_trainer([PlannedLoading()], max_epochs=3, limit_val_batches=1).fit(
        model := GoesBack(), make_loader(), shuffled
    )
    return model.validations


def fit_on_two_loaders():
    make_trainer([PlannedLoading()], max_epochs=1).fit(Recorder(), [make_loader(), make_loader()])


def evaluate(kind, length):
    trainer, loader = make_trainer([PlannedLoading()]), evaluation_loader(kind, length)
    return [each(Recorder(), loader, verbose=False)[0]["index"] for each in (trainer.validate, trainer.test)]


def fit_by_iterator():
    class TakesItsOwn(Recorder):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

    make_trainer([PlannedLoading()], max_epochs=1).fit(TakesItsOwn(), make_loader())


def fit_with_sampler_keywords(path, keywords):
    """A strategy with model parallelism tells which processes need the same batches in this way."""
    strategy = type("Mine", (DDPStrategy,), {"distributed_sampler_kwargs": keywords})()
    return fit(path, loader={"kind": "drop-in"}, strategy=strategy, max_epochs=1)


def batch_size_for_deepspeed(**loader):
    """The strategy itself needs DeepSpeed and a GPU, but this method of it needs neither."""
    model, trainer = Recorder(), make_trainer([PlannedLoading()])
    model.trainer = trainer
    trainer.strategy.connect(model)
    trainer._data_connector.attach_dataloaders(model, make_loader(world_size=world_size(), **loader))
    return DeepSpeedStrategy._auto_select_batch_size(trainer.strategy)
