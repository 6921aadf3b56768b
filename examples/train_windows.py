"""Learns the next 16 actions from the last 2 states. Kill it and run it again: it ends with the same weights.

The table needs `episode_index`, `frame_index`, and lists of floats in `state` and `action`.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from pypaimon import CatalogFactory
from pypaimon.multimodal import connect
from torch import nn

from planned_fetch import PaimonWindows, PlannedSampleLoader, Planner, snapshot_of

FRAME_OFFSETS = {"state": [-1, 0], "action": range(16)}
CHECKPOINT_EVERY_STEPS = 25


def add_noise(state):
    # The loader seeds the global generators for each sample, so this needs nothing in the checkpoint.
    return state + 0.01 * torch.randn_like(state)


def train(table, checkpoint, epochs, workers):
    saved = torch.load(checkpoint, weights_only=True) if checkpoint.exists() else {}
    dataset = PaimonWindows(
        table,
        columns=["state", "action"],
        frame_offsets=FRAME_OFFSETS,
        boundary="pad",
        column_transforms={"state": add_noise},
        # The snapshot that the run began on, even if the table has had commits since.
        **snapshot_of(saved.get("loader")),
    )
    planner = Planner(dataset, global_batch_size=64, seed=7)

    inputs, outputs = dataset[0]["state"].numel(), dataset[0]["action"].numel()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(inputs, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, outputs))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with PlannedSampleLoader(dataset, planner, num_workers=workers) as loader:
        if saved:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            torch.set_rng_state(saved["rng"])
            loader.load_state_dict(saved["loader"])
            print(f"Resuming at step {loader.step}.")
        for epoch in range(loader.epoch, epochs):
            for batch in loader:
                errors = model(batch["state"]).view_as(batch["action"]) - batch["action"]
                loss = errors[~batch["action_is_pad"]].square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if loader.step % CHECKPOINT_EVERY_STEPS == 0:
                    save(checkpoint, model, optimizer, loader)
                    print(f"epoch {epoch}  step {loader.step}  loss {loss.item():.4f}")
        save(checkpoint, model, optimizer, loader)
        print(f"Finished at step {loader.step}. The weights are in {checkpoint}.")


def save(checkpoint, model, optimizer, loader):
    """All in one file, renamed into place: a kill at any moment leaves the old checkpoint or the new one."""
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        # For dropout. On a GPU, keep torch.cuda.get_rng_state() as well.
        "rng": torch.get_rng_state(),
        "loader": loader.state_dict(),
    }
    unfinished = checkpoint.with_suffix(".partial")
    with unfinished.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(checkpoint)


def write_toy_table(warehouse, name):
    """Points that go round a circle, each episode at its own speed. An action is the next position."""
    episode, frame = np.divmod(np.arange(40 * 100), 100)
    angle = (0.1 + episode / 400)[:, None] * (frame[:, None] + [0, 1])
    points = np.stack([np.cos(angle), np.sin(angle)], axis=-1).astype(np.float32)
    state, action = list(points[:, 0]), list(points[:, 1])
    rows = pa.table({"episode_index": episode, "frame_index": frame, "state": state, "action": action})
    # Renamed into place too, so that a kill cannot leave half a table.
    unfinished = tempfile.mkdtemp(dir=warehouse.parent)
    connect(options={"warehouse": unfinished}).create_table(name, data=rows)
    os.rename(unfinished, warehouse)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default="runs/windows", help="where the checkpoint is kept")
    parser.add_argument("--warehouse", help="without one, a toy table is written to the folder")
    parser.add_argument("--table", default="default.frames", help="its name in --warehouse")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warehouse = arguments.warehouse or arguments.folder.resolve() / "warehouse"
    if not arguments.warehouse and not warehouse.exists():
        write_toy_table(warehouse, arguments.table)
    frames = CatalogFactory.create({"warehouse": str(warehouse)}).get_table(arguments.table)
    train(frames, arguments.folder / "checkpoint.pt", arguments.epochs, arguments.workers)
