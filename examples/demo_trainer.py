"""The trainer that demo.py starts, kills and starts again. It reports its progress as lines of JSON."""

import argparse
import io
import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pypaimon import CatalogFactory
from torch import nn

from planned_fetch import PaimonRows, PlannedSampleLoader, Planner, snapshot_of

EPOCHS = 10
CHECKPOINT_EVERY_STEPS = 50


def decode(png):
    return as_tensor(Image.open(io.BytesIO(png)))


def augment(png):
    """Ordinary code on the three global generators, which the loader seeds for each sample."""
    image = Image.open(io.BytesIO(png)).rotate(random.uniform(-12, 12), Image.Resampling.BILINEAR)
    return as_tensor(image) * np.random.uniform(0.8, 1.2) + 0.05 * torch.randn(1, 8, 8)


def as_tensor(image):
    return torch.from_numpy(np.array(image, np.float32))[None] / 255


def open_digits(warehouse, split, transform, position=None):
    return PaimonRows(
        CatalogFactory.create({"warehouse": str(warehouse)}).get_table("default.digits"),
        columns=["image", "label"],
        where=f"split = '{split}'",
        column_transforms={"image": transform},
        **snapshot_of(position),
    )


def new_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 4 * 4, 10),
    )


@torch.no_grad()
def held_out_accuracy(warehouse, weights):
    model = new_model().eval()
    model.load_state_dict(weights)
    dataset = open_digits(warehouse, "test", decode)
    with PlannedSampleLoader(dataset, Planner(dataset, global_batch_size=128, shuffle=False)) as loader:
        correct = sum((model(batch["image"]).argmax(1) == batch["label"]).sum().item() for batch in loader)
    return correct / len(dataset)


def save(checkpoint, model, optimizer, loader):
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "rng": torch.get_rng_state(),
        "loader": loader.state_dict(),
    }
    unfinished = checkpoint.with_suffix(".partial")
    torch.save(state, unfinished)
    unfinished.replace(checkpoint)


def train(warehouse, checkpoint, workers, pause_after_steps):
    # A network this small gains nothing from more, and the workers need the other cores.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    saved = torch.load(checkpoint, weights_only=True) if checkpoint.exists() else {}
    dataset = open_digits(warehouse, "train", augment, saved.get("loader"))
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    with PlannedSampleLoader(dataset, Planner(dataset, global_batch_size=32, seed=7), num_workers=workers) as loader:
        if saved:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            torch.set_rng_state(saved["rng"])
            loader.load_state_dict(saved["loader"])
        print(json.dumps({"initial": loader.step, "total": EPOCHS * len(loader)}), flush=True)
        for _ in range(loader.epoch, EPOCHS):
            for batch in loader:
                loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if loader.step % CHECKPOINT_EVERY_STEPS == 0:
                    save(checkpoint, model, optimizer, loader)
                print(json.dumps([loader.last_plan.step, loss.item()]), flush=True)
                if loader.step == pause_after_steps:
                    # So that the kill lands on the same step, however fast this machine is.
                    sys.stdin.read()
        save(checkpoint, model, optimizer, loader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("warehouse", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--pause-after-steps", type=int, help="then wait until standard input is closed")
    train(**vars(parser.parse_args()))
