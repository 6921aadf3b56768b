"""Runs contenders in turn, each at its best settings, and prints medians and ratios."""

import argparse
import contextlib
import gc
import itertools
import os
import statistics
import time
import warnings

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# The peers warn of more workers than cores, and of their own deprecations.
warnings.filterwarnings("ignore", module="torch")

OURS = "planned_fetch"


def options(description, seconds=2.0, rounds=5):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=seconds, help="length of one measurement")
    parser.add_argument("--rounds", type=int, default=rounds, help="measurements of each contender")
    return parser.parse_args()


def grid(**choices):
    """Every combination of the settings."""
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def endless(loader):
    while True:
        yield from loader


def samples_per_s(run, settings, batch_size, seconds):
    """`run(**settings)` is a generator of full batches. Start-up and a warm-up are not timed."""
    with contextlib.closing(run(**settings)) as batches:
        next(batches)
        _consume(batches, seconds / 3)
        count, elapsed_s = _consume(batches, seconds)
    gc.collect()
    return count * batch_size / elapsed_s


def _consume(batches, seconds):
    started = time.perf_counter()
    for count, _ in enumerate(batches, 1):
        if (elapsed_s := time.perf_counter() - started) >= seconds:
            return count, elapsed_s
    raise RuntimeError("A contender ran out of batches.")


def compare(title, contenders, batch_size, arguments):
    """`contenders` maps a name to a generator function and the settings to try. Ours is named OURS."""
    best = {}
    for name, (run, candidates) in contenders.items():
        best[name] = candidates[0]
        if len(candidates) > 1:
            best[name] = max(candidates, key=lambda tried: samples_per_s(run, tried, batch_size, arguments.seconds / 2))
    rates = {name: [] for name in contenders}
    for _ in range(arguments.rounds):
        for name, (run, _) in contenders.items():
            rates[name].append(samples_per_s(run, best[name], batch_size, arguments.seconds))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    print(f"\n{title}: samples a second, median of {arguments.rounds} runs of {arguments.seconds:g} s")
    for name, values in rates.items():
        spread = f"({min(values):,.0f} to {max(values):,.0f})"
        settings = ", ".join(f"{key}={value}" for key, value in best[name].items())
        ratio = medians[OURS] / medians[name]
        print(f"  {name:32} {medians[name]:10,.0f} {spread:24} ours/this {ratio:8.2f}   {settings}")
    return medians
