"""What test_transformers.py runs in new processes."""

import contextlib

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback

from planned_fetch import DataLoader
from planned_fetch.integrations.transformers import PlannedTrainer
from tests.integrations.trainer_runs import (
    EPOCHS,
    GLOBAL_BATCH_SIZE,
    LENGTH,
    SEED,
    Crash,
    Points,
    error_without,  # noqa: F401
    make_loader,
    samples_of,
    world_size,
)


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches = []

    def forward(self, index, noise, labels):
        loss = ((self.weight - labels) ** 2).mean()
        if self.training:
            samples = samples_of({"index": index, "noise": noise})
            # Only the gradient shows whether the batch counted.
            loss.register_hook(lambda gradient: self.batches.append(samples if gradient else []))
        return {"loss": loss, "logits": index}


class Stops(TrainerCallback):
    """Saves at one event of one step, and crashes once the checkpoint is written."""

    def __init__(self, trainer, event, step):
        self._trainer, self._point = trainer, (event, step)

    def on_step_end(self, args, state, control, **_):
        control.should_save |= self._point == ("step", state.global_step)
        control.should_epoch_stop |= self._point == ("cut epoch", state.global_step)

    def on_epoch_end(self, args, state, control, train_dataloader, **_):
        if self._point == ("epoch and a look", state.global_step):
            control.should_save = bool(list(train_dataloader))
        control.should_save |= self._point in [("epoch", state.global_step), ("cut epoch", state.global_step)]

    def on_pre_optimizer_step(self, args, state, control, **_):
        if self._point == ("signal", state.global_step):
            # What enable_jit_checkpoint does after a SIGTERM.
            self._trainer._save_checkpoint(self._trainer.model, trial=None)
            raise Crash

    def on_save(self, args, state, control, **_):
        raise Crash


class WithSeq2Seq(PlannedTrainer, Seq2SeqTrainer):
    pass


class WithOwnLoader(PlannedTrainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset)


TRAINERS = {"planned": PlannedTrainer, "stock": Trainer, "seq2seq": WithSeq2Seq, "own loader": WithOwnLoader}


def make_arguments(folder, gradient_accumulation_steps=1, **options):
    defaults = {
        "per_device_train_batch_size": GLOBAL_BATCH_SIZE // world_size() // gradient_accumulation_steps,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": EPOCHS,
        "data_seed": SEED,
        "optim": "sgd",
        "learning_rate": 0.01,
        "max_grad_norm": 0,
        "save_strategy": "no",
        "ddp_backend": "gloo" if world_size() > 1 else None,
    }
    return Seq2SeqTrainingArguments(
        str(folder),
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        gradient_accumulation_steps=gradient_accumulation_steps,
        **defaults | options,
    )


def train(folder, *, stop=None, resume=False, loader=None, identity="points", kind="planned", **options):
    model = Recorder()
    trainer = TRAINERS[kind](
        model,
        make_arguments(folder, **options),
        train_dataset=make_loader(world_size=world_size(), **loader) if loader else Points(identity=identity),
        eval_dataset=Points(13),
    )
    if stop:
        trainer.add_callback(Stops(trainer, *stop))
    with contextlib.suppress(Crash):
        trainer.train(resume_from_checkpoint=resume)
    return {"batches": model.batches, "weight": model.weight.item()}


def evaluate(folder, length, kind="planned", batch_size=None):
    def compute_metrics(output):
        return {"indices": str(output.predictions.tolist())}

    data = DataLoader(Points(length), batch_size) if batch_size else Points(length)
    trainer = TRAINERS[kind](Recorder(), make_arguments(folder), eval_dataset=data, compute_metrics=compute_metrics)
    return trainer.evaluate() | {"predictions": trainer.predict(data).predictions.tolist()}


def train_language_model(folder, kind, **options):
    """A loss that is summed over tokens. The order is sequential, so that the stock trainer has the same."""
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, **no_dropout))
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (LENGTH + 2, 8))]
    defaults = {"train_sampling_strategy": "sequential", "num_train_epochs": 1, "learning_rate": 0.5}
    arguments = make_arguments(folder, **defaults | options)
    trainer = TRAINERS[kind](model, arguments, train_dataset=texts[:LENGTH])
    trainer.train()
    losses = [trainer.evaluate(texts[:length])["eval_loss"] for length in (LENGTH, LENGTH + 2)]
    return [*losses, *model.lm_head.weight.flatten().tolist()]
