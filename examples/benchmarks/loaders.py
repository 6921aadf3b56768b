"""Each loader over any map-style dataset, as a generator of shuffled batches, and the settings to try."""

import contextlib
import logging
from functools import partial

import torch
from harness import GRAIN, TORCH, TORCHDATA, ZEPHON, endless, grid

from planned_fetch import PlannedSampleLoader, Planner


def peers(dataset, batch_size, workers, depths=(2,)):
    """Every peer as a contender, with any of these numbers of workers, and of batches ahead for each."""
    settings = [{"num_workers": n, "prefetch_factor": depth} for n in workers for depth in (depths if n else [None])]
    torch_settings = settings + [own | {"sharing": "file_system"} for own in settings if own["num_workers"]]
    runners = [runner for count in workers for runner in (["threads", "process"] if count else ["inline"])]
    by_sample = [False] if hasattr(dataset, "__getitems__") else [False, True]
    zephon_settings = grid(runner=runners, parallelism=[max(*workers, 1)], by_sample=by_sample)
    return {
        TORCH: (partial(torch_loader, dataset, batch_size), torch_settings),
        TORCHDATA: (partial(stateful_loader, dataset, batch_size), torch_settings),
        GRAIN: (partial(grain_loader, dataset, batch_size), settings),
        ZEPHON: (partial(zephon_loader, dataset, batch_size), zephon_settings),
    }


def read_batch(dataset, indices):
    """As torch's loader reads one: in bulk, where the dataset offers that."""
    bulk = getattr(dataset, "__getitems__", None)
    return torch.utils.data.default_collate(bulk(list(indices)) if bulk else [dataset[index] for index in indices])


def ours(dataset, batch_size, **settings):
    planner = Planner(dataset, global_batch_size=batch_size, seed=1, drop_last=True)
    with PlannedSampleLoader(dataset, planner, **settings) as loader:
        yield from endless(loader)


def torch_loader(dataset, batch_size, kind=torch.utils.data.DataLoader, sharing="file_descriptor", **settings):
    torch.multiprocessing.set_sharing_strategy(sharing)
    persistent = settings["num_workers"] > 0
    yield from endless(
        kind(dataset, batch_size, shuffle=True, drop_last=True, persistent_workers=persistent, **settings)
    )


def stateful_loader(dataset, batch_size, **settings):
    from torchdata.stateful_dataloader import StatefulDataLoader

    yield from torch_loader(dataset, batch_size, StatefulDataLoader, **settings)


def grain_batches(dataset, batch_size, num_workers, prefetch_factor=4, num_threads=0, buffer_size=1000):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    reads = grain.ReadOptions(num_threads=num_threads, prefetch_buffer_size=buffer_size if num_threads else 0)
    is_bulk = hasattr(dataset, "__getitems__")
    source = grain.MapDataset.range(len(dataset)) if is_bulk else grain.MapDataset.source(dataset)
    samples = source.shuffle(seed=1).repeat().to_iter_dataset(reads)
    batches = samples.batch(batch_size, batch_fn=partial(_read_arrays, dataset) if is_bulk else None)
    if num_workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers, per_worker_buffer_size=prefetch_factor))
    return batches


def _read_arrays(dataset, indices):
    """Grain's workers send arrays through shared memory."""
    return {name: column.numpy() for name, column in read_batch(dataset, indices).items()}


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


def _read_sample(dataset, row):
    return {"sample": dataset[row["index"]]}


def _read_batches(dataset, batches):
    for batch in batches:
        batch.records[0].payload = {"batch": read_batch(dataset, [record.payload["index"] for record in batch.records])}
    return batches


def zephon_pipeline(dataset, batch_size, runner, parallelism, by_sample):
    """Zephon reads shards, so it gets one of indices. It reads each sample, or each batch into its first record."""
    from zephon import Dataset, InMemoryShard, Pipeline
    from zephon.ops import CountingAccumulator

    work = zephon_work(Dataset.from_dict("samples", {0: InMemoryShard(_Indices(len(dataset)))}))
    pipeline = Pipeline(work)
    if by_sample:
        pipeline = pipeline.map_transform(partial(_read_sample, dataset), parallelism=parallelism).batch(batch_size)
    else:
        # map_batch would hand out 64 batches at a time, which a short measurement cannot bear.
        pipeline = pipeline.batch(batch_size).add_op(
            "read",
            process_many=partial(_read_batches, dataset),
            accumulator=lambda: CountingAccumulator(max_batch=1),
            preserves_cursor_order=True,
            parallelism=parallelism,
        )
    return pipeline.options(
        runner=runner, max_workers=max(4, parallelism + 2), auto_validation="off", shutdown_mode="hard"
    )


def from_zephon(batch):
    if "batch" in batch.records[0].payload:
        return batch.records[0].payload["batch"]
    return torch.utils.data.default_collate([record.payload["sample"] for record in batch.records])


def zephon_loader(dataset, batch_size, **settings):
    with contextlib.closing(iter(zephon_pipeline(dataset, batch_size, **settings))) as batches:
        yield from map(from_zephon, batches)
