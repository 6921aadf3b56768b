"""The Paimon table of robot episodes that two workloads share, and the two datasets over it."""

import contextlib
import tempfile

import numpy as np
import pyarrow as pa
import torch
from pypaimon import CatalogFactory, Schema
from pypaimon.multimodal import connect

from planned_fetch import PaimonWindows

BATCH_SIZE = 64
EPISODE_LENGTH = 400
COMMITS = 10
FLOATS = 14
FRAME_OFFSETS = {"state": [-1, 0], "action": list(range(16))}


def frames_of(episode_count):
    episode, frame = np.divmod(np.arange(episode_count * EPISODE_LENGTH), EPISODE_LENGTH)
    random = np.random.default_rng(0)
    vectors = {name: list(random.standard_normal((len(frame), FLOATS), np.float32)) for name in FRAME_OFFSETS}
    return pa.table({"episode_index": episode, "frame_index": frame, **vectors})


@contextlib.contextmanager
def temporary_table(rows):
    with tempfile.TemporaryDirectory(prefix="planned-fetch-benchmark-") as warehouse:
        table = connect(options={"warehouse": warehouse}).create_table("frames", schema=rows.schema)
        size = len(rows) // COMMITS
        for commit in range(COMMITS):
            table.add(rows.slice(commit * size, size))
        yield table


@contextlib.contextmanager
def temporary_keyed_table(rows):
    """A primary-key table that was never compacted. Its last commit writes every tenth row again."""
    with tempfile.TemporaryDirectory(prefix="planned-fetch-benchmark-") as warehouse:
        catalog = CatalogFactory.create({"warehouse": warehouse})
        catalog.create_database("default", True)
        keys = ["episode_index", "frame_index"]
        schema = Schema.from_pyarrow_schema(rows.schema, primary_keys=keys, options={"bucket": "4"})
        catalog.create_table("default.frames", schema, False)
        table, size = catalog.get_table("default.frames"), len(rows) // COMMITS
        for part in [*(rows.slice(commit * size, size) for commit in range(COMMITS)), rows[::10]]:
            builder = table.new_batch_write_builder()
            writer = builder.new_write()
            writer.write_arrow(part)
            builder.new_commit().commit(writer.prepare_commit())
            writer.close()
        yield table


def our_dataset(table, **blob_transforms):
    return PaimonWindows(table, column_transforms=blob_transforms, **_settings(blob_transforms))


def _settings(blob_columns):
    return {"columns": [*FRAME_OFFSETS, *blob_columns], "frame_offsets": FRAME_OFFSETS, "boundary": "pad"}


def both_datasets(table, **blob_transforms):
    """Ours and pypaimon's, checked to give the same tensors."""
    ours = our_dataset(table, **blob_transforms)
    transforms = dict.fromkeys(FRAME_OFFSETS, as_tensor) | blob_transforms
    theirs = table.scan().to_contiguous_window_dataset(column_transforms=transforms, **_settings(blob_transforms))
    for index in (0, len(theirs) // 3, -1):
        torch.testing.assert_close(ours[index], theirs[index], rtol=0, atol=0)
    return ours, theirs


def as_tensor(frames):
    """pypaimon gives nested lists, which torch would collate float by float. torch.tensor is slower."""
    return torch.from_numpy(np.array(frames, np.float32))
