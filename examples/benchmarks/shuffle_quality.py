"""How well BlockShuffle mixes 512 blocks of 1,000 samples that are stored sorted by class, a class to 32 blocks."""

import numpy as np
from harness import options

from planned_fetch import BlockShuffle, Planner

BLOCKS, BLOCK_SIZE, CLASSES, BATCH_SIZE = 512, 1000, 16, 256
FEATURES = 32


def batches(shuffle, seed):
    planner = Planner(BLOCKS * BLOCK_SIZE, global_batch_size=BATCH_SIZE, shuffle=shuffle, seed=seed)
    return np.array([planner.plan(step).keys.indices() for step in planner.steps(0)])


def accuracy_after_one_epoch(labels, seed):
    """Of softmax regression by plain SGD, on overlapping Gaussian classes."""
    random = np.random.default_rng(seed)
    centres, weights = 0.4 * random.normal(size=(CLASSES, FEATURES)), np.zeros((FEATURES + 1, CLASSES))

    def features(classes):
        return np.c_[centres[classes] + random.normal(size=(len(classes), FEATURES)), np.ones(len(classes))]

    for classes in labels:
        inputs = features(classes)
        scores = np.exp(inputs @ weights)
        weights -= 0.1 * inputs.T @ (scores / scores.sum(1, keepdims=True) - np.eye(CLASSES)[classes]) / len(classes)
    held_out = random.integers(CLASSES, size=20_000)
    return ((features(held_out) @ weights).argmax(1) == held_out).mean()


def quality(shuffle, seed):
    indices = batches(shuffle, seed)
    labels = indices * CLASSES // (BLOCKS * BLOCK_SIZE)
    shares = np.array([np.bincount(classes, minlength=CLASSES) / BATCH_SIZE for classes in labels])
    blocks = np.mean([len(np.unique(batch // BLOCK_SIZE)) for batch in indices])
    return blocks, np.abs(shares - 1 / CLASSES).sum(1).mean() / 2, accuracy_after_one_epoch(labels, seed)


if __name__ == "__main__":
    rounds = options(__doc__).rounds
    print(f"\nshuffle quality: mean of {rounds} seeds")
    print(f"  {'order':20} {'blocks a batch':>15} {'class skew':>12} {'accuracy':>10}")
    windows = {
        f"window_blocks={width}": BlockShuffle(window_blocks=width, block_size=BLOCK_SIZE)
        for width in (1, 4, 16, 64, 256)
    }
    for name, shuffle in {"no shuffle": False, **windows, "full shuffle": True}.items():
        blocks, skew, accuracy = np.mean([quality(shuffle, seed) for seed in range(rounds)], axis=0)
        print(f"  {name:20} {blocks:15.1f} {skew:12.2f} {accuracy:10.1%}")
