"""Windows with a 224x224 JPEG of 27 kB from a Paimon table, decoded: how much of the cores goes to decoding."""

import io
import itertools
import multiprocessing
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from episodes import BATCH_SIZE, both_datasets, frames_of, temporary_table
from harness import LIMIT, OURS, compare, grid, options
from loaders import ours, peers
from PIL import Image

EPISODE_COUNT = 50
SIDE = 224
DISTINCT_IMAGES = 500


def camera_like_jpeg(random):
    """Detail that fades with frequency, and more of it in brightness than in colour, as in a photograph."""
    frequency = np.hypot(np.fft.fftfreq(SIDE)[:, None], np.fft.rfftfreq(SIDE))
    spectrum = np.fft.rfft2(random.standard_normal((3, SIDE, SIDE))) / np.maximum(frequency, 1 / SIDE) ** 1.2
    planes = np.fft.irfft2(spectrum)
    pixels = 128 + (planes / planes.std()).transpose(1, 2, 0) * [50, 10, 10]
    file = io.BytesIO()
    Image.frombytes("YCbCr", (SIDE, SIDE), pixels.clip(0, 255).astype(np.uint8).tobytes()).save(
        file, "JPEG", quality=90
    )
    return file.getvalue()


def decode(jpegs):
    """A window's JPEGs as uint8, [frames, height, width, channels]."""
    return torch.from_numpy(np.stack([np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in jpegs]))


def decoding_alone(jpegs, processes):
    """The limit: processes that decode payloads from memory, drop the pixels, and only count their batches."""
    context = multiprocessing.get_context("fork")
    finished_batches = context.Semaphore(0)

    def decode_forever():
        for count, jpeg in enumerate(itertools.cycle(jpegs), 1):
            decode([jpeg])
            if count % BATCH_SIZE == 0:
                finished_batches.release()

    decoders = [context.Process(target=decode_forever, daemon=True) for _ in range(processes)]
    for decoder in decoders:
        decoder.start()
    try:
        while finished_batches.acquire(timeout=60):
            yield
    finally:
        for decoder in decoders:
            decoder.kill()
            decoder.join()


def frames_with_images():
    """The table's rows, and the distinct JPEGs among them."""
    random = np.random.default_rng(0)
    jpegs = [camera_like_jpeg(random) for _ in range(DISTINCT_IMAGES)]
    rows = frames_of(EPISODE_COUNT)
    images = pa.array(itertools.islice(itertools.cycle(jpegs), len(rows)), pa.large_binary())
    return rows.append_column("image", images), jpegs


def main(arguments):
    rows, jpegs = frames_with_images()
    with temporary_table(rows) as table:
        our_frames, their_frames = both_datasets(table, image=decode)
        contenders = {
            OURS: (partial(ours, our_frames, BATCH_SIZE), grid(num_workers=[2])),
            LIMIT: (partial(decoding_alone, jpegs), grid(processes=[2])),
            **peers(their_frames, BATCH_SIZE, [2]),
        }
        compare("frames", contenders, BATCH_SIZE, arguments)


if __name__ == "__main__":
    # Many short turns, since the speed of shared cores drifts by more than the difference that is measured.
    main(options(__doc__, seconds=2.0, rounds=7))
