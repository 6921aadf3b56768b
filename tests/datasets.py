"""Datasets and comparisons that many tests share. At the top level of a module, so that they can be pickled."""

import fcntl
import importlib
import multiprocessing
import os
import random
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from planned_fetch import PlannedSampleLoader, Planner, rng

INLINE = pytest.param({}, id="inline")
THREADS = pytest.param({"threads_per_worker": 3}, id="threads")
FORK = pytest.param({"num_workers": 2}, id="fork")
FORK_THREADS = pytest.param({"num_workers": 2, "threads_per_worker": 3}, id="fork-threads")
FORKSERVER = pytest.param({"num_workers": 1, "multiprocessing_context": "forkserver"}, id="forkserver")
SPAWN = pytest.param({"num_workers": 1, "multiprocessing_context": "spawn"}, id="spawn")
QUICK_EXECUTIONS = [INLINE, THREADS, FORK, FORK_THREADS]
# For a dataset that cannot be forked. It is pickled as for a spawned worker, which would take seconds to import torch.
UNFORKED = {"multiprocessing_context": "forkserver"}


class Numbers:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


class Stored(Numbers):
    def __init__(self, block_lengths):
        super().__init__(sum(block_lengths))
        self.block_lengths = block_lengths


class OwnRandomness(Numbers):
    """Exact under every execution, threads too."""

    def __getitem__(self, index):
        return {"index": index, "noise": rng().random(2)}


class AllRandomness(Numbers):
    def __getitem__(self, index):
        return {"index": index, **draw_from_all()}


def draw_from_all():
    # One normal each: both libraries make them in pairs and keep the second for the next call.
    return {
        "python": random.random() + random.gauss(0, 1),
        "numpy": np.random.random() + np.random.normal(),
        "torch": torch.rand(2) + torch.randn(2),
        "own": rng().random(),
    }


class Journal:
    """Lines that any process appends, and a test reads or waits for."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def write(self, *words):
        with self.path.open("a") as file:
            file.write(" ".join(map(str, words)) + "\n")

    def claim(self, word, times=1):
        """True for the first `times` callers only, though they come at once."""
        with self.path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if is_granted := self.lines().count([word]) < times:
                self.write(word)
        return is_granted

    def lines(self):
        return [
            [int(word) if word.isdigit() else word for word in line.split()]
            for line in self.path.read_text().splitlines()
        ]


class Journaled(Numbers):
    def __init__(self, length, journal):
        super().__init__(length)
        self.journal = journal

    def __getitem__(self, index):
        self.journal.write(index, os.getpid())
        return index

    def reads(self):
        return [index for index, _ in self.journal.lines()]


def wait_until(condition, limit_s=60):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, "The awaited event never came."
        time.sleep(0.005)


def user_warnings(caught):
    """Without those that Python gives from 3.12 on, when a process with threads forks."""
    return [each for each in caught if each.category is not DeprecationWarning]


def worker_processes():
    workers = [child for child in multiprocessing.active_children() if child.name.startswith("planned_fetch")]
    return [psutil.Process(worker.pid) for worker in sorted(workers, key=lambda worker: worker.name)]


def dcp():
    """Imported late: its 50 MB would slow every fork in every process that collects the tests."""
    return importlib.import_module("torch.distributed.checkpoint")


def make_loader(dataset, batch_size=4, *, seed=7, shuffle=True, drop_last=False, **options):
    planner = Planner(dataset, global_batch_size=batch_size, seed=seed, shuffle=shuffle, drop_last=drop_last)
    return PlannedSampleLoader(dataset, planner, **options)


def indices_of(planner, *steps):
    return [key.dataset_index for step in steps for key in planner.plan(step).keys]


def frozen(value):
    """Plain data that is equal only for the same types, structure, dtypes, shapes and bytes."""
    if isinstance(value, torch.Tensor):
        raw = value.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return type(value), value.dtype, tuple(value.shape), raw.numpy().tobytes()
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.tolist() if value.dtype == object else value.tobytes()
    if isinstance(value, Mapping):
        return type(value), [(key, frozen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [frozen(item) for item in value]
    return type(value), value
