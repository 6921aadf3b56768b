"""Fully shuffled rows of numbers from Parquet files: the cost of decoding and gathering."""

import contextlib
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import GRAIN, LIMIT, OURS, TORCH, TORCHDATA, ZEPHON, compare, endless, grid, options
from loaders import ours, zephon_work
from torch.utils.data import BatchSampler, DataLoader, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from planned_fetch import ParquetRows

ROW_COUNT = 200_000
FILE_COUNT = 10
BATCH_SIZE = 64
COLUMNS = ("state", "action")
FLOATS = 14


def write_files(folder):
    random = np.random.default_rng(0)
    columns = {name: random.random((ROW_COUNT, FLOATS), np.float32) for name in COLUMNS}
    rows = pa.table({name: pa.FixedSizeListArray.from_arrays(own.ravel(), FLOATS) for name, own in columns.items()})
    length = ROW_COUNT // FILE_COUNT
    folder.mkdir()
    for number in range(FILE_COUNT):
        pq.write_table(rows.slice(number * length, length), folder / f"part-{number}.parquet")
    return columns


def zephon_loader(folder, cache, runner, parallelism, max_batch):
    """With its cache of decoded row groups on, and its records stacked into the tensors that we deliver."""
    from zephon import Dataset, Pipeline

    pipeline = Pipeline(zephon_work(Dataset.from_path("rows", str(folder)))).fetch(parallelism, max_batch)
    pipeline = pipeline.batch(BATCH_SIZE)
    pipeline.options(runner=runner, io_options={"parquet": {"rg_cache": {"root": cache}}})
    with contextlib.closing(iter(pipeline)) as batches:
        for batch in batches:
            yield {
                name: torch.from_numpy(np.array([record.payload[name] for record in batch.records])) for name in COLUMNS
            }


class InMemory:
    """For the peers that read no Parquet: the decoded columns, gathered a whole batch at a time."""

    def __init__(self, columns):
        self.columns = columns

    def __getitem__(self, rows):
        rows = np.asarray(rows)
        return {name: torch.from_numpy(column.take(rows, axis=0)) for name, column in self.columns.items()}


def torch_in_memory(columns, kind):
    sampler = BatchSampler(RandomSampler(range(ROW_COUNT)), BATCH_SIZE, drop_last=True)
    yield from endless(kind(InMemory(columns), batch_size=None, sampler=sampler, collate_fn=dict))


def grain_in_memory(columns):
    import grain

    rows = grain.MapDataset.range(ROW_COUNT).shuffle(seed=1).repeat()
    batches = rows.batch(BATCH_SIZE, batch_fn=InMemory(columns).__getitem__)
    yield from batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def numpy_gather(columns):
    """The limit: the same rows from columns that are already decoded, with no loader around them."""
    random = np.random.default_rng(1)
    while True:
        for rows in random.permutation(ROW_COUNT).reshape(-1, BATCH_SIZE):
            yield {name: column.take(rows, axis=0) for name, column in columns.items()}


def main(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "rows")
        columns = write_files(folder)
        zephon_settings = [
            *grid(runner=["inline"], parallelism=[1], max_batch=[2048, 4096, 8192]),
            *grid(runner=["threads"], parallelism=[2], max_batch=[4096]),
        ]
        contenders = {
            OURS: (partial(ours, ParquetRows(folder), BATCH_SIZE), grid(num_workers=[0])),
            TORCH: (partial(torch_in_memory, columns, DataLoader), grid()),
            TORCHDATA: (partial(torch_in_memory, columns, StatefulDataLoader), grid()),
            GRAIN: (partial(grain_in_memory, columns), grid()),
            ZEPHON: (partial(zephon_loader, folder, Path(scratch, "cache")), zephon_settings),
            LIMIT: (partial(numpy_gather, columns), grid()),
        }
        compare("rows", contenders, BATCH_SIZE, arguments)


if __name__ == "__main__":
    main(options(__doc__, rounds=7))
