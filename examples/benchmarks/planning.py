"""One rank of 4,096 planning its share of steps of 65,536 samples, beside planning the whole step."""

import statistics
import time

from harness import options

from planned_fetch import Planner

STEPS = 200


def milliseconds_per_step(planner, first_step, world_size):
    started = time.perf_counter()
    for step in range(first_step, first_step + STEPS):
        planner.plan(step).for_rank(world_size - 1, world_size).keys.indices()
    return 1000 * (time.perf_counter() - started) / STEPS


if __name__ == "__main__":
    rounds, planner = options(__doc__).rounds, Planner(10**12, global_batch_size=65_536)
    print(f"\nplanning: ms a step, median of {rounds} runs of {STEPS} steps")
    for name, first_step, world_size in [
        ("one rank of 4,096", 0, 4096),
        ("the same at step 1e9", 10**9, 4096),
        ("the whole step", 0, 1),
    ]:
        times = [milliseconds_per_step(planner, first_step + run * STEPS, world_size) for run in range(rounds)]
        print(f"  {name:32} {statistics.median(times):10.3f}")
