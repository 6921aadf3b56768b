"""The small tables that stand for the reader's own."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from pypaimon.multimodal import connect

from tests.paimon_tables import catalog_at


def frames(episodes):
    """Twenty frames each. `reward` is the frame's number."""
    episode, frame = np.repeat(episodes, 20), np.tile(np.arange(20), len(episodes))
    return pa.table(
        {
            "episode_index": episode,
            "frame_index": frame,
            "reward": frame.astype(np.float32),
            "action": [[float(number), 0.0] for number in frame],
            "image": pa.array([_png(number) for number in frame], pa.large_binary()),
            "split": np.where(episode < 400, "train", "test"),
            "task": ["push"] * len(frame),
            "label": frame % 2,
        }
    )


def write_frames(folder):
    """The table `default.frames` in `warehouse`: 40 rows for training and 20 for testing."""
    connect(options={"warehouse": str(folder / "warehouse")}).create_table("frames", data=frames([0, 1, 400]))
    return catalog_at(folder / "warehouse").get_table("default.frames")


def write_clicks(folder):
    """Ten rows for each of three years."""
    for year in (2023, 2024, 2025):
        columns = {
            "features": [[float(year), float(row)] for row in range(10)],
            "label": [None, *range(1, 10)],
            "user": [{"age": 10 * row} for row in range(10)],
            "visits": [30] * 10,
        }
        write_parquet(folder / f"year={year}" / "0.parquet", pa.table(columns))


def write_parquet(path, rows):
    path.parent.mkdir(parents=True)
    pq.write_table(rows, path)


def _png(grey):
    Image.new("RGB", (16, 12), (int(grey),) * 3).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
