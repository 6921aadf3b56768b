"""Which sample stands at which position of which epoch."""

import functools

import attrs
import numpy as np

from planned_fetch.planning.hashing import hash_of
from planned_fetch.planning.keys import Indices
from planned_fetch.planning.permutation import Permutation
from planned_fetch.planning.sampling import Sampling

_ORDER_DOMAIN = 1
_CHUNK = 8192


@attrs.frozen
class EpochOrder:
    """One epoch's dataset indices, by position."""

    size: int
    seed: int
    epoch: int
    shuffle: bool | Sampling

    def indices(self, positions: range, *, neighbours_follow: bool) -> Indices:
        """The indices at these positions. Where their neighbours will be wanted, they are computed too."""
        if neighbours_follow and self.shuffle and positions.step == 1:
            number, start = divmod(positions.start, _CHUNK)
            if start + len(positions) <= _CHUNK:
                return _chunk(self, number)[start : start + len(positions)].copy()
        return self._compute(positions)

    def draws(self, positions: range) -> Indices:
        """A sampling may repeat an index within an epoch, so there each position is a draw of its own."""
        if isinstance(self.shuffle, Sampling):
            return _as_array(positions) + self.epoch * self.size
        return np.full(len(positions), self.epoch, np.int64)

    def _compute(self, positions: range) -> Indices:
        array = _as_array(positions)
        if isinstance(self.shuffle, Sampling):
            return self.shuffle.at(array, self.seed, self.epoch)
        if not self.shuffle:
            return array
        return Permutation(self.size, hash_of(_ORDER_DOMAIN, self.seed, self.epoch)).at(array)


def _as_array(positions: range) -> Indices:
    # np.arange sizes its result in floats, which go wrong past 2**53.
    return np.arange(len(positions), dtype=np.int64) * positions.step + positions.start


@functools.lru_cache(maxsize=16)
def _chunk(order: EpochOrder, number: int) -> Indices:
    return order._compute(range(number * _CHUNK, min((number + 1) * _CHUNK, order.size)))
