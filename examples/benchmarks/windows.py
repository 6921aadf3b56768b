"""Shuffled windows of numbers from a Paimon table: the cost of decoding and gathering."""

from functools import partial

import numpy as np
from episodes import (
    BATCH_SIZE,
    COMMITS,
    EPISODE_LENGTH,
    FLOATS,
    FRAME_OFFSETS,
    both_datasets,
    frames_of,
    our_dataset,
    temporary_keyed_table,
    temporary_table,
)
from harness import LIMIT, OURS, compare, grid, options
from loaders import ours, peers

EPISODE_COUNT = 500


def numpy_gather(rows):
    """The limit: the same windows from columns that are already decoded, with no loader around them."""
    columns = {name: rows[name].combine_chunks().flatten().to_numpy().reshape(-1, FLOATS) for name in FRAME_OFFSETS}
    offsets = {name: np.array(own) for name, own in FRAME_OFFSETS.items()}
    random = np.random.default_rng(1)
    while True:
        for anchors in random.permutation(len(rows)).reshape(-1, BATCH_SIZE):
            episode, frame = np.divmod(anchors, EPISODE_LENGTH)
            batch = {"episode_index": episode, "frame_index": frame}
            for name, column in columns.items():
                wanted = frame[:, None] + offsets[name]
                nearest = np.minimum(np.maximum(wanted, 0), EPISODE_LENGTH - 1)
                batch[name] = column.take((anchors - frame)[:, None] + nearest, axis=0)
                batch[f"{name}_is_pad"] = nearest != wanted
            yield batch


def main(arguments):
    rows = frames_of(EPISODE_COUNT)
    with temporary_table(rows) as table, temporary_keyed_table(rows) as keyed:
        our_windows, their_windows = both_datasets(table)
        # Both are pinned, so they do not see this. An episode of each commit goes.
        table.delete(f"episode_index IN {tuple(range(7, EPISODE_COUNT, EPISODE_COUNT // COMMITS))}")
        kinds = {"primary key": our_dataset(keyed), "deletion vectors": our_dataset(table)}
        contenders = {
            OURS: (partial(ours, our_windows, BATCH_SIZE), grid(num_workers=[0])),
            **{name: (partial(ours, kind, BATCH_SIZE), grid(num_workers=[0])) for name, kind in kinds.items()},
            **peers(their_windows, BATCH_SIZE, [0, 2]),
            LIMIT: (partial(numpy_gather, rows), grid()),
        }
        compare("windows", contenders, BATCH_SIZE, arguments)


if __name__ == "__main__":
    # The peers give only a few batches a second, so a shorter run would count too few.
    main(options(__doc__, seconds=2.5))
