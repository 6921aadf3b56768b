"""A slow store with a long tail, 64 reads at once."""

import statistics
import time
from functools import partial

from harness import OURS, compare, grid, options
from loaders import grain_loader, ours, torch_loader
from synthetic import Slow

BATCH_SIZE = 32
READS = 64
EPOCH_STEPS = 8


class ShortEpochs(Slow):
    def __len__(self):
        return EPOCH_STEPS * BATCH_SIZE

    def __getitem__(self, index):
        time.sleep(0.010)
        return index


def waits_by_place(name, batches, epochs=30):
    """Mean wait for an epoch's first batch and for its others, from a trainer that takes no time."""
    waits = []
    for _ in range((epochs + 2) * EPOCH_STEPS):
        started = time.perf_counter()
        next(batches)
        waits.append(1000 * (time.perf_counter() - started))
    batches.close()
    by_place = [statistics.mean(waits[2 * EPOCH_STEPS + place :: EPOCH_STEPS]) for place in range(EPOCH_STEPS)]
    print(
        f"  {name:32} first {by_place[0]:6.1f}   the other places {min(by_place[1:]):6.1f} to {max(by_place[1:]):6.1f}"
    )


if __name__ == "__main__":
    dataset = Slow()
    layouts = [(0, READS), (1, READS), (2, READS // 2)]
    contenders = {
        OURS: (partial(ours, dataset, BATCH_SIZE), [{"num_workers": w, "threads_per_worker": t} for w, t in layouts]),
        "Grain": (
            partial(grain_loader, dataset, BATCH_SIZE),
            [{"num_workers": w, "num_threads": t, "buffer_size": b} for w, t in layouts[::2] for b in (1000, 4000)],
        ),
        "torch DataLoader": (
            partial(torch_loader, dataset, BATCH_SIZE),
            grid(num_workers=[16, 64], prefetch_factor=[4]),
        ),
    }
    medians = compare("slow", contenders, BATCH_SIZE, options(__doc__, seconds=6))
    limit = READS / Slow.MEAN_WAIT_S
    print(f"  {'limit: reads / mean wait':32} {limit:10,.0f} {'':24} ours/this {medians[OURS] / limit:8.2f}")

    print(f"\nepochs of {EPOCH_STEPS} steps: mean wait for a batch, in ms")
    waits_by_place(f"{OURS}, 2 x 16 threads", ours(ShortEpochs(), BATCH_SIZE, num_workers=2, threads_per_worker=16))
    waits_by_place(f"{OURS}, 7 workers", ours(ShortEpochs(), BATCH_SIZE, num_workers=7), epochs=21)
    waits_by_place("torch DataLoader, 7 workers", torch_loader(ShortEpochs(), BATCH_SIZE, num_workers=7), epochs=7)
