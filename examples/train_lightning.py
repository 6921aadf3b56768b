"""Fits a line under Lightning. Stop it and run it again: it ends with the same weights."""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from planned_fetch import DataLoader
from planned_fetch.integrations.lightning import PlannedLoading


class NoisyLine:
    def __init__(self, length):
        self.inputs = torch.linspace(-1, 1, length).unsqueeze(1)
        self.identity = "3x + 1"

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        # The loader seeds the global generators for each sample, so the noise is the same after a resume.
        return self.inputs[index], 3 * self.inputs[index] + 1 + 0.1 * torch.randn(1)


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def loss(self, batch):
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.linear(inputs), targets)

    def on_train_start(self):
        self.print(f"Training from step {self.global_step}")

    def training_step(self, batch):
        return self.loss(batch) * self.trainer.train_dataloader.last_plan.loss_weight

    def validation_step(self, batch):
        self.log("validation_loss", self.loss(batch), sync_dist=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
    parser.add_argument("--stop-at", type=int, default=-1, metavar="STEP")
    parser.add_argument("--processes", type=int, default=1)
    arguments = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    trainer = lightning.Trainer(
        callbacks=[PlannedLoading(), ModelCheckpoint(arguments.folder, save_last=True, every_n_train_steps=5)],
        max_epochs=3,
        max_steps=arguments.stop_at,
        accelerator="cpu",
        devices=arguments.processes,
        logger=False,
        enable_progress_bar=False,
    )
    model, checkpoint = Line(), arguments.folder / "last.ckpt"
    trainer.fit(
        model,
        DataLoader(NoisyLine(500), batch_size=32 // arguments.processes, shuffle=True, num_workers=1),
        DataLoader(NoisyLine(101), batch_size=32),
        ckpt_path=checkpoint if checkpoint.exists() else None,
    )
    trainer.print(f"slope {model.linear.weight.item():.6f}, intercept {model.linear.bias.item():.6f}")


if __name__ == "__main__":
    main()
