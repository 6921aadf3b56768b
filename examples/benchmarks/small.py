"""Small samples: the cost of a sample and of a message."""

from functools import partial

from harness import OURS, compare, grid, options
from loaders import ours, peers
from synthetic import Small

BATCH_SIZE = 32


def compare_with(workers, title, dataset, arguments, batch_size=BATCH_SIZE, *, with_cpu=False):
    contenders = {OURS: (partial(ours, dataset, batch_size), grid(num_workers=[workers]))}
    contenders |= peers(dataset, batch_size, [workers], prefetch_factors=[2, 4, 16])
    compare(f"{title}, {workers or 'no'} workers", contenders, batch_size, arguments, with_cpu=with_cpu)


if __name__ == "__main__":
    compare_with(2, "small", Small(), options(__doc__), with_cpu=True)
    compare_with(0, "small", Small(), options(__doc__))
