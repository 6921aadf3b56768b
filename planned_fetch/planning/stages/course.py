"""What is still to come of one source: the rest of its epoch, and then whole ones."""

import functools
from collections.abc import Mapping

import attrs
import numpy as np
import numpy.typing as npt

from planned_fetch.planning.inputs.inventory import Part
from planned_fetch.planning.inputs.settings import Settings
from planned_fetch.planning.keys import Indices, SampleKey
from planned_fetch.planning.recent import Recent
from planned_fetch.planning.stages.deck import Deck, deck_of
from planned_fetch.planning.stages.stream import place_of, size_of
from planned_fetch.planning.units import Units, as_array

_NONE: Indices = np.empty(0, np.int64)


@attrs.frozen(eq=False)
class Course:
    """An epoch that has begun keeps its order, less the excluded samples. Growth and new packs wait for the next."""

    epoch: int
    # With nothing excluded.
    whole: Deck
    _settings: Settings
    _excluded: Indices
    # The deck of an epoch that has begun, and how many of its positions are behind us.
    _current: Deck | None = None
    _passed: int = 0
    _holes: Recent = attrs.field(factory=lambda: Recent(3), init=False)

    @classmethod
    def of(cls, part: Part, settings: Settings) -> "Course":
        return cls(0, deck_of(part, settings, _NONE), settings, _NONE)

    @functools.cached_property
    def left(self) -> int:
        return self._start(self.epoch)[0].size - self._passed - len(self._units_before_holes(self.epoch))

    @functools.cached_property
    def size(self) -> int:
        return self._later.size - (0 if self.whole.packing else len(self._excluded))

    def units(self, epoch: int, positions: range) -> Units:
        units = self._start(epoch)[0].units(epoch, self._in_deck(epoch, as_array(positions)))
        if len(self._excluded) and units.opens is not None:
            return units.keeping(~self._are_excluded(units.indices))
        return units

    def after(self, epoch: int, done: int) -> "Course":
        if not done:
            return self if epoch == self.epoch else attrs.evolve(self, epoch=epoch, current=None, passed=0)
        passed = int(self._in_deck(epoch, np.array([done - 1]))[0]) + 1
        return attrs.evolve(self, epoch=epoch, current=self._start(epoch)[0], passed=passed)

    def changed(self, settings: Settings, exclude: Mapping[str, Indices], ahead: int = 0) -> "Course":
        part = settings.inventory.parts.get(self.whole.part.name, self.whole.part)
        excluded = np.union1d(self._excluded, exclude[part.name]) if part.name in exclude else self._excluded
        if part is self.whole.part and len(excluded) == len(self._excluded):
            return self
        if len(excluded) == part.length:
            raise ValueError(f"exclude leaves no sample of {part.label}.")
        whole = self.whole if part is self.whole.part else deck_of(part, settings, _NONE)
        return attrs.evolve(self, whole=whole, excluded=excluded)

    def find(self, key: SampleKey) -> tuple[int, int] | None:
        index = np.array([key.dataset_index])
        deck, passed = self._start(key.draw)
        found = deck.positions_of(key.draw, index, key.piece)
        if key.draw < self.epoch or not len(found) or found[0] < passed or key.dataset_index in self._excluded:
            return None
        before_holes, position = self._units_before_holes(key.draw), int(found[0]) - passed
        return key.draw, position - int((before_holes + np.arange(len(before_holes))).searchsorted(position))

    def without_first(self, count: int) -> "Course":
        return self.after(*place_of(self, count))

    def run(self, start: int, count: int) -> list[Units]:
        """The units from the `start`th on, across the ends of epochs."""
        found = []
        while count:
            epoch, position = place_of(self, start)
            taken = min(count, size_of(self, epoch) - position)
            found.append(self.units(epoch, range(position, position + taken)))
            start, count = start + taken, count - taken
        return found

    def _start(self, epoch: int) -> tuple[Deck, int]:
        return (self._current, self._passed) if self._current and epoch == self.epoch else (self._later, 0)

    @functools.cached_property
    def _later(self) -> Deck:
        """Packed only when it is needed, since most amendments are followed by another within their epoch."""
        is_repacked = self.whole.packing and len(self._excluded)
        return deck_of(self.whole.part, self._settings, self._excluded) if is_repacked else self.whole

    def _in_deck(self, epoch: int, positions: Indices) -> Indices:
        return positions + self._units_before_holes(epoch).searchsorted(positions, "right") + self._start(epoch)[1]

    def _units_before_holes(self, epoch: int) -> Indices:
        return self._holes.get(epoch, self._find_holes, epoch) if len(self._excluded) else _NONE

    def _find_holes(self, epoch: int) -> Indices:
        """A hole is a position that holds only excluded samples."""
        deck, passed = self._start(epoch)
        holes = deck.positions_of(epoch, self._excluded)
        holes = holes[holes >= passed]
        if deck.packing and len(holes):
            packs = deck.units(epoch, holes)
            holes = holes[np.logical_and.reduceat(self._are_excluded(packs.indices), packs.bounds()[:-1])]
        return holes - passed - np.arange(len(holes))

    def _are_excluded(self, indices: Indices) -> npt.NDArray[np.bool_]:
        return np.equal(self._excluded.take(self._excluded.searchsorted(indices), mode="clip"), indices)
