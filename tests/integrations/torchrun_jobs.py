"""What each rank runs in test_torchrun.py: the name of a function here, a folder, and its keywords as JSON."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from planned_fetch import CheckpointMismatch, DataLoader, PlannedSampleLoader, Planner, shared_seed
from tests.datasets import Numbers, make_loader

# Four steps an epoch. The last has two samples, so that most worlds need fillers.
LENGTH, GLOBAL_BATCH_SIZE, EPOCHS, SAVE_EVERY_STEPS = 26, 8, 3, 2


def record(folder, **entry):
    attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    with (folder / "records").open("a") as file:
        file.write(json.dumps({"attempt": attempt, "rank": rank, **entry}) + "\n")


class WatchedLoader(PlannedSampleLoader):
    """Records what it delivers. It kills the last rank when the trainer comes back to it at `fatal_moment`."""

    def __init__(self, folder, fatal_moment, *arguments, **options):
        super().__init__(*arguments, **options)
        self.folder, self.fatal_moment = folder, fatal_moment

    def __iter__(self):
        self.reach(f"before epoch {self.epoch}")
        for batch in super().__iter__():
            plan = self.last_plan
            record(self.folder, step=plan.step, points=[] if any(plan.padding) else batch["point"].tolist())
            yield batch
            if plan.is_last_micro_batch:
                self.reach(f"after step {plan.step}")
        record(self.folder, ended_at=self.step)

    def reach(self, moment):
        if moment == self.fatal_moment and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            dist.barrier()
            if dist.get_rank() == dist.get_world_size() - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            signal.pause()


def train(folder, fatal_moment=None, frequency=2, **options):
    from examples import train_torchrun as example

    example.join_process_group()
    dataset = example.NoisyWaves(LENGTH, frequency)
    planner = Planner(dataset, global_batch_size=GLOBAL_BATCH_SIZE, seed=7)
    try:
        with WatchedLoader(folder, fatal_moment, dataset, planner, **options) as loader:
            model = example.train(loader, folder, EPOCHS, SAVE_EVERY_STEPS)
        torch.save(model.state_dict(), folder / f"weights-{dist.get_rank()}.pt")
    except CheckpointMismatch as refusal:
        record(folder, refusal=str(refusal), position=loader.step)
    dist.destroy_process_group()


def load_without_a_process_group(folder):
    rank = int(os.environ["RANK"])
    torch.manual_seed(rank)
    batches = [batch.tolist() for batch in make_loader(Numbers(8), 4, shuffle=False)]
    drop_in = DataLoader(Numbers(40), 4, shuffle=True, rank=rank, world_size=2)
    shuffled = torch.cat(list(drop_in)).tolist()
    try:
        disagreement = next(iter(make_loader(Numbers(8), 4, seed=10 + rank))).tolist()
    except ValueError as error:
        disagreement = str(error)
    seed = shared_seed()
    assert not dist.is_initialized()
    record(folder, batches=batches, shuffled=shuffled, disagreement=disagreement, seed=seed)


if __name__ == "__main__":
    name, folder, keywords = sys.argv[1:]
    globals()[name](Path(folder), **json.loads(keywords))
