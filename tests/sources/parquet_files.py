"""Writing small Parquet files, and comparing what is read from them. Needs neither pypaimon nor pandas."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def plain(value):
    """With tensors as Python's numbers and lists, and NaN as something that equals itself."""
    if isinstance(value, torch.Tensor | np.floating):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def values_of(dataset, column="id"):
    return [plain(sample[column]) for sample in dataset[:]]


def rows_in(batches):
    """The rows of a loader's batches."""
    return [
        dict(zip(batch, row, strict=True))
        for batch in plain(list(batches))
        for row in zip(*batch.values(), strict=True)
    ]
