"""Small samples, asked for one step at a time and returned by key, 2 workers each."""

import itertools

import torch
from harness import OURS, compare, grid, options
from synthetic import Small

from planned_fetch import PlannedSampleLoader, Planner

BATCH_SIZE = 32
DATASET = Small()
PLANNER = Planner(DATASET, global_batch_size=BATCH_SIZE, seed=1, drop_last=True)


def fetch_samples(num_workers):
    with PlannedSampleLoader(DATASET, PLANNER, num_workers=num_workers) as loader:
        for step in itertools.count():
            yield loader.fetch_samples(PLANNER.plan(step).keys)


def torch_iterator_per_call(num_workers, tasks):
    """Persistent workers, and a batch sampler that is refilled for each call."""
    requests = []
    loader = torch.utils.data.DataLoader(
        DATASET, batch_sampler=requests, collate_fn=list, num_workers=num_workers, persistent_workers=True
    )
    for step in itertools.count():
        keys = list(PLANNER.plan(step).keys)
        size = BATCH_SIZE // tasks
        requests[:] = [[key.dataset_index for key in keys[at : at + size]] for at in range(0, BATCH_SIZE, size)]
        yield dict(zip(keys, itertools.chain.from_iterable(loader), strict=True))


if __name__ == "__main__":
    contenders = {
        OURS: (fetch_samples, grid(num_workers=[2])),
        "torch iterator per call": (torch_iterator_per_call, grid(num_workers=[2], tasks=[1, 2])),
    }
    compare("fetch", contenders, BATCH_SIZE, options(__doc__))
