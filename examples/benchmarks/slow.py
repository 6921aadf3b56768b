"""A slow store with a long tail, 64 reads at once."""

import itertools
import statistics
import time
from functools import partial

import torch
from harness import GRAIN, LIMIT, OURS, TORCH, TORCHDATA, ZEPHON, compare, endless, grid, options
from loaders import grain_loader, ours, torch_loader, zephon_loader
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


def torchdata_nodes(dataset, prebatch):
    """Its threads, since `StatefulDataLoader` has only torch's processes."""
    from torchdata import nodes

    indices = nodes.SamplerWrapper(torch.utils.data.RandomSampler(dataset))
    samples = nodes.ParallelMapper(indices, dataset.__getitem__, READS, prebatch=prebatch)
    yield from endless(nodes.Loader(nodes.Mapper(nodes.Batcher(samples, BATCH_SIZE), torch.utils.data.default_collate)))


def the_mean_wait():
    """The limit: batches at the pace that this many reads of the mean length allow."""
    started = time.perf_counter()
    for count in itertools.count(1):
        time.sleep(max(0, started + count * BATCH_SIZE * Slow.MEAN_WAIT_S / READS - time.perf_counter()))
        yield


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
        GRAIN: (
            partial(grain_loader, dataset, BATCH_SIZE),
            [{"num_workers": w, "num_threads": t, "buffer_size": b} for w, t in layouts[::2] for b in (1000, 4000)],
        ),
        TORCH: (partial(torch_loader, dataset, BATCH_SIZE), grid(num_workers=[READS], prefetch_factor=[4])),
        TORCHDATA: (partial(torchdata_nodes, dataset), grid(prebatch=[None, 8, 32])),
        ZEPHON: (
            partial(zephon_loader, dataset, BATCH_SIZE),
            grid(runner=["threads"], parallelism=[READS], by_sample=[True]),
        ),
        LIMIT: (the_mean_wait, grid()),
    }
    compare("slow", contenders, BATCH_SIZE, options(__doc__, seconds=5, rounds=3))

    print(f"\nepochs of {EPOCH_STEPS} steps: mean wait for a batch, in ms")
    waits_by_place(f"{OURS}, 2 x 16 threads", ours(ShortEpochs(), BATCH_SIZE, num_workers=2, threads_per_worker=16))
    waits_by_place(f"{OURS}, 7 workers", ours(ShortEpochs(), BATCH_SIZE, num_workers=7), epochs=21)
    waits_by_place("torch DataLoader, 7 workers", torch_loader(ShortEpochs(), BATCH_SIZE, num_workers=7), epochs=7)
