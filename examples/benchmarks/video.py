"""Shuffled windows of 8 frames from H.264 videos in a Paimon table: a sweep a window against a seek a frame."""

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import torch
from av.video.reformatter import VideoReformatter
from harness import OURS, compare, grid, options
from loaders import ours, stateful_loader
from pypaimon.multimodal import connect
from pypaimon.table.row.blob import Blob

from planned_fetch import PaimonWindows

BATCH_SIZE = 16
EPISODE_COUNT, EPISODE_LENGTH = 8, 300
SIDE, FPS, KEYFRAME_INTERVAL = 224, 30, 30
WINDOW = 8


def write_video(path, random):
    """A camera that pans over a scene whose detail fades with frequency, with a little noise."""
    side = SIDE + EPISODE_LENGTH
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    planes = np.fft.irfft2(np.fft.rfft2(random.standard_normal((3, side, side))) / np.maximum(frequency, 1 / side))
    scene = np.ascontiguousarray((128 + 40 * planes / planes.std()).clip(0, 250).transpose(1, 2, 0), np.uint8)
    with av.open(path, "w") as output:
        stream = output.add_stream("libx264", FPS, options={"g": str(KEYFRAME_INTERVAL), "preset": "veryfast"})
        stream.width = stream.height = SIDE
        for number in range(EPISODE_LENGTH):
            view = scene[number // 2 :, number:][:SIDE, :SIDE] + random.integers(0, 5, (SIDE, SIDE, 1), np.uint8)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
        output.mux(stream.encode())


@contextlib.contextmanager
def videos_and_table():
    with tempfile.TemporaryDirectory(prefix="planned-fetch-benchmark-") as folder:
        paths = [str(Path(folder, f"{episode}.mp4")) for episode in range(EPISODE_COUNT)]
        schema = pa.schema({"episode_index": pa.int64(), "frame_index": pa.int64(), "camera": pa.large_binary()})
        connection = connect(options={"warehouse": folder})
        table = connection.create_table("frames", schema=schema, options={"video-frame-field": "camera"})
        write_video(footage := str(Path(folder, "footage.mp4")), np.random.default_rng(0))
        for episode, path in enumerate(paths):
            # Encoding is slow, and no reader can tell that the episodes look alike.
            shutil.copyfile(footage, path)
            rows = pa.table({"episode_index": [episode] * EPISODE_LENGTH, "frame_index": range(EPISODE_LENGTH)})
            table.add_video(Blob.from_local(path), rows)
        yield paths, table


@functools.cache
def opened(path):
    stream = av.open(path).streams.video[0]
    stream.codec_context.thread_count = 1
    return stream, VideoReformatter()


class Seeking(torch.utils.data.Dataset):
    """The same windows from the plain files, which stay open, with a seek for every so many frames."""

    def __init__(self, paths, frames_per_seek):
        self.paths, self.frames_per_seek = paths, frames_per_seek

    def __len__(self):
        return len(self.paths) * (EPISODE_LENGTH - WINDOW + 1)

    def __getitem__(self, index):
        episode, anchor = divmod(index, EPISODE_LENGTH - WINDOW + 1)
        stream, reformatter = opened(self.paths[episode])
        frames = []
        for first in range(anchor, anchor + WINDOW, self.frames_per_seek):
            time = round(first / FPS / stream.time_base)
            stream.container.seek(time, stream=stream)
            decoded = (frame for frame in stream.container.decode(stream) if frame.pts >= time)
            for _ in range(self.frames_per_seek):
                frames.append(reformatter.reformat(next(decoded), format="rgb24", threads=1).to_ndarray())
        return {"camera": torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)}


def main(arguments):
    with videos_and_table() as (paths, table):
        datasets = {"a seek a frame": Seeking(paths, 1), "a seek a window": Seeking(paths, WINDOW)}
        windows = PaimonWindows(table, window_size=WINDOW)
        for dataset in datasets.values():
            for index in (0, 25, len(windows) // 3, len(windows) - 1):
                assert torch.equal(dataset[index]["camera"], windows[index]["camera"])
        # Forked workers would share the files' positions.
        opened.cache_clear()
        contenders = {OURS: (functools.partial(ours, windows, BATCH_SIZE), grid(num_workers=[2]))}
        for name, dataset in datasets.items():
            contenders[name] = functools.partial(stateful_loader, dataset, BATCH_SIZE), grid(num_workers=[2])
        compare("video", contenders, BATCH_SIZE, arguments)


if __name__ == "__main__":
    main(options(__doc__, seconds=4.0))
