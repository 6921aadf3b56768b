"""Small real videos for tests, and tables of their frames."""

import io

import av
import numpy as np
import pyarrow as pa
import torch
from pypaimon.multimodal import connect
from pypaimon.table.row.blob import Blob

B_FRAMES = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}


def encode(length, codec="libx264", options=B_FRAMES, container="mp4", *, seed=0, width=64, times=None):
    """A drifting pattern with a different blot in each frame, so that no two are alike."""
    random, file = np.random.default_rng(seed), io.BytesIO()
    pattern = random.integers(0, 256, (6, width // 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=30, options=options)
        stream.width, stream.height, stream.pix_fmt = width, 48, "yuv420p"
        for number, time in enumerate(times or range(length)):
            pixels = np.roll(pattern, number, 1)
            pixels[:8, :8] = random.integers(0, 256, 3)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = time
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def decode_in_sequence(video):
    with av.open(io.BytesIO(video)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def write_videos(warehouse, videos):
    """An episode for each `(video, frame numbers)`. The numbers are a range."""
    schema = pa.schema({"episode_index": pa.int64(), "frame_index": pa.int64(), "camera": pa.large_binary()})
    connection = connect(options={"warehouse": str(warehouse)})
    table = connection.create_table("samples", schema=schema, options={"video-frame-field": "camera"})
    table.add_videos(
        (
            video_blob(warehouse / f"{episode}.bin", video),
            pa.table({"episode_index": [episode] * len(numbers), "frame_index": range(len(numbers))}),
            numbers.start,
        )
        for episode, (video, numbers) in enumerate(videos)
    )
    return table


def video_blob(path, video):
    path.write_bytes(video)
    return Blob.from_local(str(path))
