"""Packing, balancing and mixing, on the lengths of the paragraphs of Python's own library."""

import statistics
import sysconfig
import time
from pathlib import Path

import numpy as np
from harness import options

from planned_fetch import BlockShuffle, Mixture, Packed, Planner

CAPACITY = 2048
STEPS = 200


def paragraph_lengths():
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    return np.array([len(text) for path in files for text in path.read_bytes().split(b"\n\n") if text])


def next_fit_fill(lengths):
    packs, room = 0, 0
    for length in np.random.default_rng(0).permutation(lengths).tolist():
        packs, room = (packs, room - length) if length <= room else (packs + 1, CAPACITY - length)
    return lengths.sum() / (packs * CAPACITY)


def median_s(work, rounds):
    times = []
    for number in range(rounds):
        started = time.perf_counter()
        work(number)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def ms_per_step(planner, first_step, rounds, world_size=1):
    def plan(number):
        for step in range(first_step + number * STEPS, first_step + (number + 1) * STEPS):
            planner.plan(step).for_rank(0, world_size).keys.indices()

    return 1000 * median_s(plan, rounds) / STEPS


def early_and_late(planner, rounds):
    return " and ".join(f"{ms_per_step(planner, step, rounds):.3f}" for step in (0, 10**9)) + " ms at steps 0 and 1e9"


def packing(lengths, rounds):
    clipped = lengths.clip(max=CAPACITY)
    print(f"  fill by next fit, in a shuffled order    {next_fit_fill(clipped):.3%}")
    for name, shuffle in [("ours", True), ("ours, in blocks of 10,000", BlockShuffle(block_size=10_000))]:
        packs = Planner(Packed(len(clipped), clipped, CAPACITY), global_batch_size=1, shuffle=shuffle).steps_per_epoch
        print(f"  fill by {name:32} {clipped.sum() / (packs * CAPACITY):.3%}")
    for count in 10**6, 10**7, 4 * 10**7:
        many = np.random.default_rng(0).choice(clipped, count)

        def set_up(_, many=many):
            return Planner(Packed(len(many), many, CAPACITY), global_batch_size=64)

        print(
            f"  set-up for {count:.0e} samples {median_s(set_up, rounds):17.2f} s; {early_and_late(set_up(0), rounds)}"
        )


def balancing(name, lengths, rounds):
    for world_size in 8, 64, 512:
        settings = {"global_batch_size": 16 * world_size, "drop_last": True}
        even, balanced = Planner(len(lengths), **settings), Planner(len(lengths), costs=lengths, **settings)
        found = []
        for planner in even, balanced:
            plans = map(planner.plan, range(50))
            loads = np.array(
                [
                    [lengths[plan.for_rank(r, world_size).keys.indices()].sum() for r in range(world_size)]
                    for plan in plans
                ]
            )
            found.append(loads.max(1) / loads.mean(1))
        times = [
            ms_per_step(planner, 0, rounds, world_size)
            for planner in (Planner(len(lengths), costs=lengths, **settings), even)
        ]
        print(
            f"  {name}, {world_size:3} ranks of 16: heaviest over mean {found[1].mean():.4f} "
            f"(worst step {found[1].max():.4f}; an even split {found[0].mean():.2f}); "
            f"{times[0]:.2f} ms a step ({times[1]:.2f} without)"
        )


def mixing(rounds):
    for count in 2, 1000:
        sizes = {f"source{number}": 10**7 + number for number in range(count)}
        mixture = Mixture(sizes, {name: 1 / rank for rank, name in enumerate(sizes, 1)})
        print(
            f"  {count:4} sources, 256 keys a step: {early_and_late(Planner(mixture, global_batch_size=256), rounds)}"
        )


if __name__ == "__main__":
    rounds, lengths = options(__doc__, rounds=3).rounds, paragraph_lengths()
    print(f"\nstages: {len(lengths):,} paragraphs, median {np.median(lengths):.0f} bytes, longest {lengths.max():,}")
    packing(lengths, rounds)
    balancing("paragraphs", lengths.clip(max=CAPACITY), rounds)
    balancing("log-normal", np.random.default_rng(0).lognormal(6, 1.2, 10**6).astype(int).clip(1, 8192), rounds)
    mixing(rounds)
