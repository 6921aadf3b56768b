"""Runs contenders in turn, each at its best settings, and prints and records medians."""

import argparse
import contextlib
import gc
import itertools
import json
import os
import statistics
import time
import warnings

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# For the peers' spawned workers. torch's and ours give themselves one thread.
os.environ["OMP_NUM_THREADS"] = "1"
# The peers warn of more workers than cores, and of their own deprecations.
warnings.filterwarnings("ignore", module="torch")

OURS, TORCH, TORCHDATA, GRAIN, ZEPHON, LIMIT = "planned_fetch", "torch", "torchdata", "Grain", "Zephon", "the limit"
RATE = "samples/s"


def options(description, seconds=1.5, rounds=5):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=seconds, help="length of one measurement")
    parser.add_argument("--rounds", type=int, default=rounds, help="measurements of each contender")
    parser.add_argument("--results", help="a file to add each comparison to, as a line of JSON")
    return parser.parse_args()


def grid(**choices):
    """Every combination of the settings."""
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def endless(loader):
    while True:
        yield from loader


def measure(run, settings, seconds):
    """Batches a second, and this process's CPU seconds for each. `run(**settings)` is a generator of full batches.

    Start-up and a warm-up are not timed.
    """
    with contextlib.closing(run(**settings)) as batches:
        next(batches)
        _consume(batches, seconds / 3)
        cpu_before_s = time.process_time()
        count, elapsed_s = _consume(batches, seconds)
        cpu_s = time.process_time() - cpu_before_s
    gc.collect()
    return count / elapsed_s, cpu_s / count


def _consume(batches, seconds):
    started = time.perf_counter()
    for count, _ in enumerate(batches, 1):
        if (elapsed_s := time.perf_counter() - started) >= seconds:
            return count, elapsed_s
    raise RuntimeError("A contender ran out of batches.")


def compare(title, contenders, batch_size, arguments, *, with_cpu=False):
    """`contenders` maps a name to a generator function and the settings to try. Returns the median rates."""
    best = {}
    for name, (run, candidates) in contenders.items():
        best[name] = candidates[0]
        if len(candidates) > 1:
            best[name] = max(candidates, key=lambda tried: measure(run, tried, arguments.seconds * 2 / 3)[0])
    runs = {name: [] for name in contenders}
    for _ in range(arguments.rounds):
        for name, (run, _) in contenders.items():
            runs[name].append(measure(run, best[name], arguments.seconds))
    rates = {name: [per_s * batch_size for per_s, _ in own] for name, own in runs.items()}
    medians = record(title, RATE, rates, arguments, best)
    if with_cpu:
        # Without workers, the dataset's own time would count.
        costs = {name: [1e6 * cpu_s for _, cpu_s in own] for name, own in runs.items() if best[name].get("num_workers")}
        record(f"{title}: trainer's CPU", "µs a batch", costs, arguments, best)
    return medians


def record(title, unit, runs, arguments, settings=None):
    """Print one comparison, and add it to the results. `runs` maps a name to its figures. Returns their medians."""
    medians = {name: statistics.median(values) for name, values in runs.items()}
    print(f"\n{title}: {unit}, median of {arguments.rounds}")
    for name, values in runs.items():
        spread = f"({rounded(min(values))} to {rounded(max(values))})"
        chosen = ", ".join(f"{key}={value}" for key, value in (settings or {}).get(name, {}).items())
        ratio = lead(medians[OURS], medians[name], unit)
        print(f"  {name:24} {rounded(medians[name]):>10} {spread:28} our lead {ratio:8.2f}   {chosen}", flush=True)
    if arguments.results:
        with open(arguments.results, "a") as file:
            print(
                json.dumps({"title": title, "unit": unit, "medians": medians, "runs": runs, "settings": settings}),
                file=file,
            )
    return medians


def lead(ours, theirs, unit):
    """Above 1 where we are ahead. Every unit but a rate is a cost."""
    return ours / theirs if unit == RATE else theirs / ours


def rounded(value, digits=3):
    return f"{float(f'{value:.{digits}g}'):,.10g}"
