"""Datasets that cost next to nothing, so that the loader is what is measured."""

import time

import numpy as np
import torch


class Small:
    def __init__(self, length=200_000):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {
            "values": np.full(64, index, np.float32),
            "mask": np.ones(64, np.bool_),
            "index": index,
            "weight": 0.5,
        }


class SmallTensors(Small):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"values": torch.from_numpy(sample["values"]), "mask": torch.from_numpy(sample["mask"])}


class Large:
    """Every sample is newly allocated and written, as a decoder's would be."""

    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        return np.full((3, 224, 224), index, np.float32)


class Slow:
    """A store that answers in 10 ms, and one time in a hundred in 200 ms."""

    MEAN_WAIT_S = 0.99 * 0.010 + 0.01 * 0.200

    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        time.sleep(0.200 if index % 100 == 0 else 0.010)
        return np.full(64, index, np.float32)
