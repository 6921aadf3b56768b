"""A keyed permutation that is computed per position. A stored format."""

import math

import attrs
import numpy as np

from planned_fetch.planning.hashing import Words, extend, hash_of
from planned_fetch.planning.keys import Indices

# A Feistel network over a handful of values is measurably biased; sorting hashes is not.
_MAX_SORTED_SIZE = 1024
_ROUNDS = 8


@attrs.frozen
class Permutation:
    """A bijection of `range(size)`, chosen by `key`."""

    size: int
    key: int

    def at(self, positions: Indices) -> Indices:
        if self.size <= _MAX_SORTED_SIZE:
            hashes = extend(self.key, np.arange(self.size, dtype=np.uint64))
            return np.argsort(hashes, kind="stable").astype(np.int64)[positions]
        values = self._scramble(positions.astype(np.uint64))
        # Cycle-walking: a value past the end is scrambled again until it lands inside.
        while len(outside := np.flatnonzero(values >= np.uint64(self.size))):
            values[outside] = self._scramble(values[outside])
        return values.astype(np.int64)

    def _scramble(self, values: Words) -> Words:
        """A Feistel network over a near-square grid that just holds `size`.

        Unlike a power of two, such a grid has at most about sqrt(size) spare cells, so walks are rare at any size.
        """
        # An even side, since a grid of odd sides gives only even permutations.
        side = (math.isqrt(self.size - 1) + 2) // 2 * 2
        height, width = np.uint64(side), np.uint64(-(-self.size // side))
        row, column = np.divmod(values, width)
        for number in range(_ROUNDS):
            shifted = extend(hash_of(self.key, number), column) >> np.uint64(1)
            shifted += row
            # NumPy vectorises division by a scalar, and not the remainder.
            shifted -= shifted // height * height
            row, column, height, width = column, shifted, width, height
        scrambled: Words = row * width + column
        return scrambled
