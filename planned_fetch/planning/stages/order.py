"""Which unit stands at which position of an epoch. A key stands for the seed, the source and the epoch."""

from typing import Protocol

import attrs

from planned_fetch.planning.inputs.measures import Floats
from planned_fetch.planning.keys import Indices
from planned_fetch.planning.permutation import Permutation
from planned_fetch.planning.recent import Recent
from planned_fetch.planning.units import as_array

_CHUNK = 256


class Order(Protocol):
    @property
    def size(self) -> int: ...

    def at(self, key: int, positions: Indices) -> tuple[Indices, Floats | None]:
        """The units at ascending positions, of which there is at least one; and their lanes, if it has blocks."""

    def positions_of(self, key: int, units: Indices) -> Indices: ...


@attrs.frozen
class InOrder:
    size: int

    def at(self, key: int, positions: Indices) -> tuple[Indices, None]:
        return positions, None

    def positions_of(self, key: int, units: Indices) -> Indices:
        return units


@attrs.frozen(eq=False)
class Shuffled:
    size: int
    _chunks: Recent = attrs.field(factory=lambda: Recent(1), init=False)
    _permutations: Recent = attrs.field(factory=lambda: Recent(1), init=False)

    def at(self, key: int, positions: Indices) -> tuple[Indices, None]:
        first = int(positions[0]) // _CHUNK * _CHUNK
        if positions[-1] >= first + _CHUNK:
            return self._permutations.get(key, Permutation, self.size, key).at(positions), None
        # A few cost as much as a chunk, and each source of a large mixture is asked for a few at a time.
        return self._chunks.get((key, first), self._chunk, key, first)[positions - first], None

    def positions_of(self, key: int, units: Indices) -> Indices:
        return Permutation(self.size, key).positions_of(units)

    def _chunk(self, key: int, first: int) -> Indices:
        return Permutation(self.size, key).at(as_array(range(first, min(first + _CHUNK, self.size))))
