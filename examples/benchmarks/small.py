"""Small samples, 2 workers each: the cost of a sample and of a message."""

from functools import partial

from harness import OURS, compare, grid, options
from loaders import grain_loader, ours, torch_loader
from synthetic import Small

BATCH_SIZE = 32


def main(title, dataset):
    contenders = {
        OURS: (partial(ours, dataset, BATCH_SIZE), grid(num_workers=[2])),
        "torch DataLoader": (
            partial(torch_loader, dataset, BATCH_SIZE),
            grid(num_workers=[2], prefetch_factor=[2, 4, 16]),
        ),
        "Grain": (
            partial(grain_loader, dataset, BATCH_SIZE),
            grid(num_workers=[2], num_threads=[0, 1], buffer_size=[64]),
        ),
    }
    compare(title, contenders, BATCH_SIZE, options(__doc__))


if __name__ == "__main__":
    main("small", Small())
