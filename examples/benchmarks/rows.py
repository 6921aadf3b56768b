"""Fully shuffled rows of numbers from Parquet files: the cost of decoding and gathering."""

import logging
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import OURS, compare, grid, options
from loaders import ours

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
    from zephon import Dataset, Pipeline, StaticMixtureWorkSource

    work = StaticMixtureWorkSource(
        [Dataset.from_path("rows", str(folder))],
        {"rows": 1.0},
        seed=1,
        shuffle_block_size="global",
        exhausted_policy="repeat",
    )
    pipeline = Pipeline(work).fetch(parallelism, max_batch).batch(BATCH_SIZE)
    pipeline.options(runner=runner, io_options={"parquet": {"rg_cache": {"root": cache}}})
    batches = iter(pipeline)
    try:
        for batch in batches:
            yield {
                name: torch.from_numpy(np.array([record.payload[name] for record in batch.records])) for name in COLUMNS
            }
    finally:
        batches.close()


def numpy_gather(columns):
    """The limit: the same rows from columns that are already decoded, with no loader around them."""
    random = np.random.default_rng(1)
    while True:
        for rows in random.permutation(ROW_COUNT).reshape(-1, BATCH_SIZE):
            yield {name: column.take(rows, axis=0) for name, column in columns.items()}


def main(arguments):
    logging.getLogger("zephon").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "rows")
        columns = write_files(folder)
        zephon_settings = [
            *grid(runner=["inline"], parallelism=[1], max_batch=[2048, 4096, 8192]),
            *grid(runner=["threads"], parallelism=[2], max_batch=[4096]),
        ]
        contenders = {
            OURS: (partial(ours, ParquetRows(folder), BATCH_SIZE), grid(num_workers=[0, 1, 2])),
            "Zephon": (partial(zephon_loader, folder, Path(scratch, "cache")), zephon_settings),
            "NumPy gather (the limit)": (partial(numpy_gather, columns), grid()),
        }
        compare("rows", contenders, BATCH_SIZE, arguments)


if __name__ == "__main__":
    main(options(__doc__))
