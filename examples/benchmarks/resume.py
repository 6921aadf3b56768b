"""Seconds and memory from `load_state_dict` to the first batch, each in a new process with 2 workers."""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import OURS, options
from synthetic import Small

from planned_fetch import PlannedSampleLoader, Planner

BATCH_SIZE = 32
PEER = "StatefulDataLoader"
# The contender, the dataset's length, and how many epochs into the run the checkpoint is.
CASES = [
    (OURS, 10**6, 0.001),
    (OURS, 10**6, 0.5),
    (OURS, 10**7, 0.5),
    (OURS, 10**12, 0.001),
    (OURS, 10**12, 0.5),
    (OURS, 10**12, 1000.5),
    (PEER, 10**6, 0.5),
    (PEER, 10**7, 0.001),
    (PEER, 10**7, 0.5),
]


def make_loader(name, length, num_workers=2):
    dataset = Small(length)
    if name == OURS:
        return PlannedSampleLoader(dataset, Planner(dataset, global_batch_size=BATCH_SIZE), num_workers=num_workers)
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=num_workers, collate_fn=len)


def save(name, length, epochs, path):
    loader = make_loader(name, length)
    step = int(epochs * length / BATCH_SIZE)
    if name == OURS:
        loader.seek(step)
    else:
        batches = iter(loader)
        for _ in range(step):
            next(batches)
    torch.save(loader.state_dict(), path)


def resume(name, length, path):
    loader, state = make_loader(name, length), torch.load(path, weights_only=False)
    peak_before_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.perf_counter()
    loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    seconds = time.perf_counter() - started
    print(json.dumps([seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_before_kb) / 1024]))


def in_new_process(*arguments):
    command = [sys.executable, "-W", "ignore", __file__, json.dumps(arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def main():
    rounds = options(__doc__).rounds
    results = {case: [] for case in CASES}
    with tempfile.TemporaryDirectory() as folder:
        paths = {case: str(Path(folder, str(number))) for number, case in enumerate(CASES)}
        for case in CASES:
            in_new_process("save", *case, paths[case])
        for _ in range(rounds):
            for case in CASES:
                results[case].append(json.loads(in_new_process("resume", *case[:2], paths[case])))
    medians = {case: [statistics.median(column) for column in zip(*results[case], strict=True)] for case in CASES}
    print(f"\nresume: median of {rounds} new processes")
    for (name, length, epochs), (seconds, megabytes) in medians.items():
        print(
            f"  {name:20} {length:6.0e} samples, epoch {epochs:<7g} {seconds:7.3f} s   peak memory +{megabytes:.0f} MB"
        )
    for epochs in (0.001, 0.5):
        ratio = medians[PEER, 10**7, epochs][0] / medians[OURS, 10**7, 0.5][0]
        print(f"  at 1e7 samples we are {ratio:.0f} times as fast as {PEER} at epoch {epochs:g}")


if __name__ == "__main__":
    if len(sys.argv) == 2 and sys.argv[1].startswith("["):
        action, *arguments = json.loads(sys.argv[1])
        {"save": save, "resume": resume}[action](*arguments)
    else:
        main()
