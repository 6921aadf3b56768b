"""The trainers' pages. A host process imports this and forks each run, since the frameworks keep global state."""

import lightning
import torch
from accelerate import Accelerator
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

# Here, and not once in each fork.
import planned_fetch.integrations.transformers  # noqa: F401
from tests.docs.pages import following


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.sizes = torch.nn.Linear(1, 1), []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def loss(self, batch):
        self.sizes.append(len(batch))
        return self.linear(batch).square().mean()

    def training_step(self, batch):
        return self.loss(batch)


def follow_lightning(folder):
    """The sizes of the batches that a first run, and then a resumed one, trained on."""
    first = Line()
    with following("docs/guides/lightning.md", folder) as page:
        page.run(dataset=torch.rand(40, 1), model=first, epochs=2)
        resumed = type("Weighted", (Line,), {"training_step": page["training_step"]})()
        page.run_again("trainer.fit", model=resumed, epochs=3)
    return first.sizes, resumed.sizes


def follow_transformers(folder):
    """The steps of the first trainer, and of the one over packs."""
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=2048, n_embd=4, n_layer=1, n_head=1))
    arguments = TrainingArguments(str(folder), num_train_epochs=1, use_cpu=True, report_to="none", disable_tqdm=True)
    dataset = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 20
    with following("docs/guides/transformers.md", folder) as page:
        page.run("trainer.train", model=model, arguments=arguments, dataset=dataset, held_out=dataset, resuming=False)
        steps = page["trainer"].state.global_step
        page.run(lengths=[8] * 20)
    return steps, page["trainer"].train().global_step


def follow_accelerate(folder):
    """The batches that a first run, and then a resumed one, trained on; and the labels last gathered."""
    dataset, runs = torch.arange(32.0 * 52)[:, None], []

    def given(resuming):
        model = torch.nn.Linear(1, 1)
        runs.append(batches := [])

        def loss_of(batch):
            batches.append(batch.tolist())
            return model(batch).mean()

        parts = {"accelerator": Accelerator(cpu=True), "model": model, "optimizer": torch.optim.SGD(model.parameters())}
        return parts | {"dataset": dataset, "loss_of": loss_of, "epochs": 2, "folder": "state", "resuming": resuming}

    with following("docs/guides/accelerate.md", folder) as page:
        page.run("load_state", **given(resuming=False))
        page.run_again("load_state", **given(resuming=True))
        page.run(held_out=[{"labels": label} for label in range(35)], predict=lambda batch: batch["labels"] + 1)
    return *runs, page["labels"].tolist()
