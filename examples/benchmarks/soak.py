"""A million batches, some of them kept for a while: memory and descriptors must stay flat."""

import argparse
import collections
import time

import numpy as np
import psutil
from loaders import ours


class Varied:
    """Every batch goes through the arena, in slots of several sizes."""

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        return {"index": index, "values": np.full(8192 << index % 4, index, np.float32)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=1_000_000)
    total = parser.parse_args().batches
    trainer, kept, started = psutil.Process(), collections.deque(maxlen=20), time.perf_counter()
    print("   batches  seconds   MB (trainer, workers)   descriptors")
    for count, batch in zip(range(1, total + 1), ours(Varied(), 1, num_workers=2), strict=False):
        kept.append(batch)
        if kept[0]["values"][0, -1].item() != kept[0]["index"].item():
            raise SystemExit(f"A kept batch had changed by batch {count}.")
        if count % (total // 10) == 0:
            processes = [trainer, *trainer.children()]
            megabytes = " ".join(f"{process.memory_info().rss / 2**20:7.1f}" for process in processes)
            descriptors = " ".join(f"{process.num_fds():3}" for process in processes)
            print(f"{count:10,} {time.perf_counter() - started:8.0f}  {megabytes}   {descriptors}", flush=True)


if __name__ == "__main__":
    main()
