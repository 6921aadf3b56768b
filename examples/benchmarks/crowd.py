"""100 workers that mostly wait: the trainer's own time for a batch, which is what caps a large machine."""

import time
from functools import partial

from harness import OURS, TORCH, TORCHDATA, compare, grid, options
from loaders import ours, stateful_loader, torch_loader
from small import BATCH_SIZE
from synthetic import Small

WORKERS = 100
WAIT_S = 0.05


class Waiting(Small):
    """It waits once a batch, so that two cores can stand in for a hundred."""

    def __getitems__(self, indices):
        time.sleep(WAIT_S)
        return [self[index] for index in indices]


if __name__ == "__main__":
    # Grain and Zephon are left out: their workers are spawned, so each of the hundred would import torch afresh.
    loaders = {OURS: ours, TORCH: torch_loader, TORCHDATA: stateful_loader}
    contenders = {
        name: (partial(run, Waiting(), BATCH_SIZE), grid(num_workers=[WORKERS])) for name, run in loaders.items()
    }
    compare(f"crowd, {WORKERS} workers", contenders, BATCH_SIZE, options(__doc__, seconds=3, rounds=3), with_cpu=True)
