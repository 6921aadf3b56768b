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
    tried = grid(num_workers=[WORKERS], prefetch_factor=[2, 8], sharing=["file_descriptor", "file_system"])
    contenders = {
        OURS: (partial(ours, Waiting(), BATCH_SIZE), grid(num_workers=[WORKERS])),
        TORCH: (partial(torch_loader, Waiting(), BATCH_SIZE), tried),
        TORCHDATA: (partial(stateful_loader, Waiting(), BATCH_SIZE), tried),
    }
    compare(f"crowd, {WORKERS} workers", contenders, BATCH_SIZE, options(__doc__, seconds=3, rounds=3), with_cpu=True)
