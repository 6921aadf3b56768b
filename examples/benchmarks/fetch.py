"""Small samples, asked for one step at a time and returned by key, 2 workers each."""

import itertools
from functools import partial

import torch
from harness import OURS, TORCH, compare, grid, options
from synthetic import Small, SmallTensors

from planned_fetch import PlannedSampleLoader, Planner

BATCH_SIZE = 32


def plan_for(dataset):
    return Planner(dataset, global_batch_size=BATCH_SIZE, seed=1, drop_last=True)


def fetch_samples(dataset, is_planned, num_workers):
    """Without the planner, the loader cannot tell what comes next."""
    planner = plan_for(dataset)
    with PlannedSampleLoader(dataset, planner if is_planned else None, num_workers=num_workers) as loader:
        for step in itertools.count():
            yield loader.fetch_samples(planner.plan(step).keys)


def torch_iterator_per_call(dataset, collates, sharing, num_workers, tasks):
    """Persistent workers, and a batch sampler that is refilled for each call. It may collate, if that pays."""
    torch.multiprocessing.set_sharing_strategy(sharing)
    planner, requests, size = plan_for(dataset), [], BATCH_SIZE // tasks
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_sampler=requests,
        collate_fn=None if collates else list,
        num_workers=num_workers,
        persistent_workers=True,
    )
    for step in itertools.count():
        indices = [key.dataset_index for key in planner.plan(step).keys]
        requests[:] = [indices[at : at + size] for at in range(0, BATCH_SIZE, size)]
        yield list(loader)


if __name__ == "__main__":
    # torch sends each tensor through a shared segment of its own but pickles arrays, so both are measured.
    for title, dataset, is_planned in [
        ("fetch, tensors", SmallTensors(), True),
        ("fetch, arrays", Small(), True),
        ("fetch, arrays, no planner", Small(), False),
    ]:
        tried = grid(num_workers=[2], tasks=[1, 2], collates=[True, False], sharing=["file_descriptor", "file_system"])
        contenders = {
            OURS: (partial(fetch_samples, dataset, is_planned), grid(num_workers=[2])),
            TORCH: (partial(torch_iterator_per_call, dataset), tried),
        }
        compare(title, contenders, BATCH_SIZE, options(__doc__))
