"""Whose turn it is in a mixture, at any turn. A stored format.

The sources are the leaves of a Huffman tree. Each fork passes a fixed fraction of its turns to its lighter side, as
evenly as a line is drawn in pixels, and so is never off by more than half a turn. That error shrinks on the way
down, which leaves every source within two turns of its target.
"""

import heapq
from collections.abc import Mapping
from fractions import Fraction

import attrs
import numpy as np

from planned_fetch.planning.keys import Indices

_ONE, _HALF = 2**64, 2**63


@attrs.frozen
class _Fork:
    light: int
    heavy: int
    # The lighter side's share, in 2**64ths.
    fraction: int

    def light_turns_before(self, turn: int) -> int:
        return (turn * self.fraction + _HALF) // _ONE

    def turn_of(self, side: int, own_turn: int) -> int:
        if side == self.light:
            return ((own_turn + 1) * _ONE - _HALF - 1) // self.fraction
        return ((own_turn + 1) * _ONE - _HALF) // (_ONE - self.fraction)


@attrs.frozen
class Schedule:
    """The nodes are numbered: first the sources, and then the forks, of which the last is the root."""

    names: tuple[str, ...]
    _forks: tuple[_Fork, ...]

    @classmethod
    def of(cls, weights: Mapping[str, Fraction]) -> "Schedule":
        names = tuple(sorted(name for name, weight in weights.items() if weight))
        largest = max(weights.values())
        # Whole numbers, since sums of fractions grow without bound.
        heap = [(max(weights[name] * _ONE**2 // largest, 1), number) for number, name in enumerate(names)]
        heapq.heapify(heap)
        forks: list[_Fork] = []
        while len(heap) > 1:
            (lighter, light), (heavier, heavy) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (lighter + heavier, len(names) + len(forks)))
            forks.append(_Fork(light, heavy, max(lighter * _ONE // (lighter + heavier), 1)))
        return cls(names, tuple(forks))

    def counts_before(self, turn: int) -> dict[str, int]:
        counts = [0] * self._root + [turn]
        for node, fork in reversed(list(enumerate(self._forks, len(self.names)))):
            counts[fork.light] = fork.light_turns_before(counts[node])
            counts[fork.heavy] = counts[node] - counts[fork.light]
        return dict(zip(self.names, counts, strict=False))

    def divide(self, first: int, count: int) -> list[tuple[str, int, Indices]]:
        """For each source with some of these turns: its turns before them, and which of them are its own."""
        found, pending = [], [(self._root, first, np.arange(count))]
        for node, before, own in pending:
            if not len(own):
                continue
            if node < len(self.names):
                found.append((self.names[node], before, own))
                continue
            fork = self._forks[node - len(self.names)]
            fraction, start = np.uint64(fork.fraction), np.uint64(((before + 1) * fork.fraction + _HALF) % _ONE)
            # A turn is the lighter side's when adding the fraction carries out of 64 bits.
            is_light = np.arange(len(own), dtype=np.uint64) * fraction + start < fraction
            lighter = fork.light_turns_before(before)
            pending += [(fork.light, lighter, own[is_light]), (fork.heavy, before - lighter, own[~is_light])]
        return found

    def turn_of(self, name: str, own_turn: int) -> int:
        node = self.names.index(name)
        for number, fork in enumerate(self._forks, len(self.names)):
            if node in (fork.light, fork.heavy):
                node, own_turn = number, fork.turn_of(node, own_turn)
        return own_turn

    @property
    def _root(self) -> int:
        return 2 * len(self._forks)
