"""Each loader over any map-style dataset, as a generator of shuffled batches, and the settings to try."""

import contextlib
import logging
from functools import partial

import torch
from harness import GRAIN, TORCH, TORCHDATA, ZEPHON, endless, grid

from planned_fetch import PlannedSampleLoader, Planner


def peers(dataset, batch_size, workers, prefetch_factors=(2,)):
    """Every peer as a contender, with any of these numbers of workers."""
    torch_settings = [
        {"num_workers": count, "prefetch_factor": factor}
        for count in workers
        for factor in (prefetch_factors if count else [None])
    ]
    runners = [runner for count in workers for runner in (["threads", "process"] if count else ["inline"])]
    return {
        TORCH: (partial(torch_loader, dataset, batch_size), torch_settings),
        TORCHDATA: (partial(stateful_loader, dataset, batch_size), torch_settings),
        GRAIN: (partial(grain_loader, dataset, batch_size), grid(num_workers=workers, num_threads=[0])),
        ZEPHON: (partial(zephon_loader, dataset, batch_size), grid(runner=runners, parallelism=[max(*workers, 1)])),
    }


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


def grain_batches(dataset, batch_size, num_workers, num_threads=0, buffer_size=1000):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    reads = grain.ReadOptions(num_threads=num_threads, prefetch_buffer_size=buffer_size if num_threads else 0)
    batches = grain.MapDataset.source(dataset).shuffle(seed=1).repeat().to_iter_dataset(reads).batch(batch_size)
    if num_workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers, per_worker_buffer_size=4))
    return batches


def grain_loader(dataset, batch_size, **settings):
    with contextlib.closing(iter(grain_batches(dataset, batch_size, **settings))) as batches:
        yield from batches


def zephon_work(source):
    from zephon import StaticMixtureWorkSource

    logging.getLogger("zephon").setLevel(logging.ERROR)
    options = {"seed": 1, "shuffle_block_size": "global", "exhausted_policy": "repeat"}
    return StaticMixtureWorkSource([source], {source.name: 1.0}, **options)


class _Indices:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"index": index}


def _sample_at(dataset, row):
    return {"sample": dataset[row["index"]]}


def zephon_pipeline(dataset, batch_size, runner, parallelism):
    """Zephon reads shards, so it gets one of indices, and reads each sample in a transform."""
    from zephon import Dataset, InMemoryShard, Pipeline

    work = zephon_work(Dataset.from_dict("samples", {0: InMemoryShard(_Indices(len(dataset)))}))
    pipeline = Pipeline(work).map_transform(partial(_sample_at, dataset), parallelism=parallelism).batch(batch_size)
    return pipeline.options(
        runner=runner, max_workers=max(4, parallelism + 2), auto_validation="off", shutdown_mode="hard"
    )


def zephon_loader(dataset, batch_size, **settings):
    with contextlib.closing(iter(zephon_pipeline(dataset, batch_size, **settings))) as batches:
        for batch in batches:
            yield torch.utils.data.default_collate([record.payload["sample"] for record in batch.records])
