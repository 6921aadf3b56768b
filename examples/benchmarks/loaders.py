"""The contenders that several workloads share, each as a generator of shuffled batches."""

import torch
from harness import endless

from planned_fetch import PlannedSampleLoader, Planner


def ours(dataset, batch_size, **settings):
    planner = Planner(dataset, global_batch_size=batch_size, seed=1, drop_last=True)
    with PlannedSampleLoader(dataset, planner, **settings) as loader:
        yield from endless(loader)


def torch_loader(dataset, batch_size, kind=torch.utils.data.DataLoader, **settings):
    persistent = settings["num_workers"] > 0
    yield from endless(
        kind(dataset, batch_size, shuffle=True, drop_last=True, persistent_workers=persistent, **settings)
    )


def stateful_loader(dataset, batch_size, **settings):
    from torchdata.stateful_dataloader import StatefulDataLoader

    yield from torch_loader(dataset, batch_size, StatefulDataLoader, **settings)


def grain_loader(dataset, batch_size, num_workers, num_threads, buffer_size=1000):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    reads = grain.ReadOptions(num_threads=num_threads, prefetch_buffer_size=buffer_size if num_threads else 0)
    batches = grain.MapDataset.source(dataset).shuffle(seed=1).repeat().to_iter_dataset(reads).batch(batch_size)
    if num_workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers, per_worker_buffer_size=4))
    iterator = iter(batches)
    try:
        yield from iterator
    finally:
        iterator.close()
