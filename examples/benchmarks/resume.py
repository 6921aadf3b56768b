"""The time from making a loader to its first batch, afresh and from a checkpoint, each in a new process."""

import importlib
import itertools
import json
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import GRAIN, OURS, TORCH, TORCHDATA, ZEPHON, options, record
from loaders import from_zephon, grain_batches, zephon_pipeline
from synthetic import Small

from planned_fetch import PlannedSampleLoader, Planner

BATCH_SIZE = 32
SAVED_AT_STEP = 1000
RESUMERS = [OURS, TORCHDATA, GRAIN, ZEPHON]
# Whether it resumes, the dataset's length as a power of ten, the workers, and who can do it.
CASES = [
    *((False, 6, workers, [OURS, TORCH, TORCHDATA, GRAIN, ZEPHON]) for workers in (0, 2)),
    *((True, 7, workers, RESUMERS) for workers in (0, 2)),
    # The others shuffle by listing every index.
    (True, 12, 2, [OURS, GRAIN]),
]


def start_ours(dataset, workers, state):
    loader = PlannedSampleLoader(dataset, Planner(dataset, global_batch_size=BATCH_SIZE), num_workers=workers)
    if state:
        loader.load_state_dict(state)
    return iter(loader), loader.state_dict


def start_torch(dataset, workers, state):
    return iter(torch.utils.data.DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=workers)), None


def start_torchdata(dataset, workers, state):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=workers)
    if state:
        loader.load_state_dict(state)
    return iter(loader), loader.state_dict


def start_grain(dataset, workers, state):
    batches = iter(grain_batches(dataset, BATCH_SIZE, workers))
    if state:
        batches.set_state(state)
    return batches, batches.get_state


def start_zephon(dataset, workers, state):
    pipeline = zephon_pipeline(dataset, BATCH_SIZE, "threads" if workers else "inline", workers or 1, by_sample=True)
    if state:
        pipeline.restore(state)
    return map(from_zephon, pipeline), pipeline.checkpoint


# Each gives the batches and a function for the checkpoint. The module is imported before the clock starts.
STARTS = {
    OURS: (start_ours, "planned_fetch"),
    TORCH: (start_torch, "torch"),
    TORCHDATA: (start_torchdata, "torchdata.stateful_dataloader"),
    GRAIN: (start_grain, "grain"),
    ZEPHON: (start_zephon, "zephon"),
}


def save(name, length, workers, path):
    batches, checkpoint = STARTS[name][0](Small(length), workers, None)
    for _ in itertools.islice(batches, SAVED_AT_STEP):
        pass
    state = pickle.dumps(checkpoint())
    Path(path).write_bytes(pickle.dumps((state, next(batches)["index"].tolist())))


def time_to_first_batch(name, length, workers, path):
    start, module = STARTS[name]
    importlib.import_module(module)
    pickled, expected = pickle.loads(Path(path).read_bytes()) if path else (None, None)
    state = pickled and pickle.loads(pickled)
    started = time.perf_counter()
    batches, _ = start(Small(length), workers, state)
    batch = next(batches)
    print(1000 * (time.perf_counter() - started))
    if expected and batch["index"].tolist() != expected:
        sys.exit(f"{name} resumed at another batch.")


def in_new_process(function, *arguments):
    command = [sys.executable, "-W", "ignore", __file__, json.dumps([function.__name__, *arguments])]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def compare_starts(resumes, power, workers, names, arguments):
    with tempfile.TemporaryDirectory() as folder:
        cases = {name: (name, 10**power, workers, str(Path(folder, name)) if resumes else None) for name in names}
        for case in cases.values() if resumes else ():
            in_new_process(save, *case)
        runs = {name: [] for name in names}
        for _, name in itertools.product(range(arguments.rounds), names):
            runs[name].append(float(in_new_process(time_to_first_batch, *cases[name])))
    title = f"{'resume' if resumes else 'first batch'}, 10^{power} samples, {workers or 'no'} workers"
    record(title, "ms", runs, arguments)


if __name__ == "__main__":
    if len(sys.argv) == 2 and sys.argv[1].startswith("["):
        function_name, *values = json.loads(sys.argv[1])
        globals()[function_name](*values)
    else:
        for case in CASES:
            compare_starts(*case, options(__doc__, rounds=3))
