"""Data-parallel training that can be killed, and go on with any number of ranks:

torchrun --master-addr=127.0.0.1 --nproc-per-node=2 --max-restarts=3 examples/train_torchrun.py
"""

import argparse
import contextlib
import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from planned_fetch import PlannedSampleLoader, Planner


class NoisyWaves:
    """Points of a plane, and the height of a wave above them."""

    def __init__(self, length, frequency=2):
        self.points = torch.rand(length, 2, generator=torch.Generator().manual_seed(0))
        self.heights = torch.sin(frequency * self.points.sum(dim=1, keepdim=True))
        self.identity = {"frequency": frequency}

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        # The noise depends on the sample and the epoch, and not on the rank that loads it.
        return {"point": self.points[index] + 0.01 * torch.randn(2), "height": self.heights[index]}


def train(loader, folder, epochs, save_every_steps):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    micro_batches = len(loader) // loader.planner.steps_per_epoch
    if saved := checkpoints_in(folder):
        load(saved[-1], model, optimizer, loader)
        report(f"Resuming at step {loader.step} with a world size of {dist.get_world_size()}.")

    for epoch in range(loader.epoch, epochs):
        for batch in loader:
            plan = loader.last_plan
            with contextlib.nullcontext() if plan.is_last_micro_batch else model.no_sync():
                loss = nn.functional.mse_loss(model(batch["point"]), batch["height"])
                # With the weight, the gradient is that of the whole step's mean loss, however the step is divided.
                (loss * plan.loss_weight / micro_batches).backward()
            if plan.is_last_micro_batch:
                optimizer.step()
                optimizer.zero_grad()
                if loader.step % save_every_steps == 0:
                    save(folder, model, optimizer, loader)
                    report(f"epoch {epoch}  step {loader.step}  loss {loss.item():.4f}")
        save(folder, model, optimizer, loader)
    report(f"Finished at step {loader.step}.")
    return model.module


def checkpoints_in(folder):
    """The complete ones, oldest first."""
    return sorted(folder.glob("epoch-*"))


def state_of(model, optimizer, loader):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    # The loader itself, and at the top level: only there is its load_state_dict called.
    return {"model": model_state, "optimizer": optimizer_state, "loader": loader}


def load(checkpoint, model, optimizer, loader):
    state = state_of(model, optimizer, loader)
    dcp.load(state, checkpoint_id=checkpoint)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def save(folder, model, optimizer, loader):
    """Renamed into place once every rank has written: a kill at any moment leaves a whole checkpoint."""
    unfinished = folder / "unfinished"
    dcp.save(state_of(model, optimizer, loader), checkpoint_id=unfinished)
    if dist.get_rank() == 0:
        unfinished.rename(folder / f"epoch-{loader.epoch:06}-step-{loader.step:012}")
        for older in checkpoints_in(folder)[:-1]:
            shutil.rmtree(older)
    dist.barrier()


def report(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def join_process_group():
    """torchrun's store outlives a restart, so each attempt needs keys of its own, or it finds dead ranks' addresses."""
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt-{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default="runs/torchrun", help="where checkpoints are kept")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--micro-batches", type=int, default=2, help="for each rank and step")
    parser.add_argument("--workers", type=int, default=1, help="for each rank")
    arguments = parser.parse_args()

    join_process_group()
    dataset = NoisyWaves(4000)
    planner = Planner(dataset, global_batch_size=64, seed=7)
    options = {"micro_batches": arguments.micro_batches, "num_workers": arguments.workers}
    with PlannedSampleLoader(dataset, planner, **options) as loader:
        train(loader, arguments.folder, arguments.epochs, save_every_steps=25)
    dist.destroy_process_group()
