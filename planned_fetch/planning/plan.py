"""One step's keys, and how ranks share them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import overload

import attrs
import numpy as np

from planned_fetch.arguments import integer_in
from planned_fetch.planning.keys import Indices, SampleKey
from planned_fetch.planning.recent import Recent
from planned_fetch.planning.shares import assigned, contiguous
from planned_fetch.planning.units import Units

_ITERATION_CHUNK = 65536
_NO_KEYS = Units(np.empty(0, np.int64), np.empty(0, np.int64))


@attrs.frozen(eq=False, repr=False)
class PlannedKeys(Sequence[SampleKey]):
    """Keys of one step, as positions in something that can supply them. Nothing is computed until it is asked for."""

    step: int
    _supply: Callable[[slice], Units]
    _positions: range

    def indices(self) -> Indices:
        """Every key's `dataset_index`."""
        return self._columns().indices.copy()

    def draws(self) -> Indices:
        """Every key's `draw`."""
        return self._columns().draws.copy()

    def _columns(self) -> Units:
        """Not to be changed: other plans may share the arrays."""
        if not (positions := self._positions):
            return _NO_KEYS
        if positions.step == 1:
            return self._supply(slice(positions.start, positions.stop))
        low, high = sorted([positions[0], positions[-1]])
        return self._supply(slice(low, high + 1)).take_keys(slice(None, None, positions.step))

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, where: int) -> SampleKey: ...
    @overload
    def __getitem__(self, where: slice) -> "PlannedKeys": ...
    def __getitem__(self, where: int | slice) -> "SampleKey | PlannedKeys":
        if isinstance(where, slice):
            return PlannedKeys(self.step, self._supply, self._positions[where])
        position = range(len(self))[where]
        return next(iter(self[position : position + 1]))

    def __iter__(self) -> Iterator[SampleKey]:
        for start in range(0, len(self), _ITERATION_CHUNK):
            yield from self[start : start + _ITERATION_CHUNK]._columns().sample_keys()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PlannedKeys | list | tuple):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        rest = f", and {len(self) - 8} more" if len(self) > 8 else ""
        return f"[{', '.join(map(repr, self[:8]))}{rest}]"


@attrs.frozen
class StepTotals:
    """Of a whole step."""

    units: int
    tokens: int | None = None
    targets: int | None = None

    @classmethod
    def of(cls, units: Units) -> "StepTotals":
        if units.lengths is None:
            return cls(units.unit_count)
        tokens = int(units.lengths.sum())
        return cls(units.unit_count, tokens, tokens - int(np.count_nonzero(units.lengths)))


@attrs.frozen
class StepPlan:
    """What one step holds, or one rank's share of it."""

    step: int
    epoch: int
    keys: PlannedKeys
    _totals: StepTotals = attrs.field(repr=False)
    # The keys, if they have been computed because dividing them takes more than counting.
    _units: Units | None = attrs.field(default=None, repr=False, eq=False)
    _part_count: int = attrs.field(default=1, repr=False)
    _is_filler: bool = attrs.field(default=False, repr=False)
    is_last_micro_batch: bool = attrs.field(default=True, repr=False)
    _assignments: Recent | None = attrs.field(default=None, repr=False, eq=False)

    @property
    def padding(self) -> tuple[bool, ...]:
        """For each key, whether it is a filler: a repeat that only keeps this rank in step."""
        return (self._is_filler,) * len(self.keys)

    @property
    def packs(self) -> tuple[PlannedKeys, ...]:
        """The keys, pack by pack. Without `Packed`, each key is alone in its pack."""
        bounds = range(len(self.keys) + 1) if self._units is None else self._units.bounds().tolist()
        return tuple(self.keys[start:stop] for start, stop in itertools.pairwise(bounds))

    @property
    def token_count(self) -> int | None:
        """The sum of the lengths in the whole step, on all ranks. None if the planner has no lengths."""
        return self._totals.tokens

    @property
    def target_count(self) -> int | None:
        """Those of `token_count` that a causal model predicts: all but the first of each sample."""
        return self._totals.targets

    @property
    def loss_weight(self) -> float:
        """Times this batch's mean loss, it averages over ranks and micro-batches to the whole step's mean loss.

        It is 1 where the shares are even, and 0 for a filler. Of packs, the mean is over the predicted tokens.
        """
        if self._is_filler:
            return 0.0
        if self._units is not None and self._units.opens is not None:
            return (StepTotals.of(self._units).targets or 0) * self._part_count / (self._totals.targets or 1)
        return len(self.keys) * self._part_count / self._totals.units

    def for_rank(self, rank: int, world_size: int) -> "StepPlan":
        """This rank's share: a contiguous run, unless costs or blocks assign it.

        Shares differ by at most one key, or pack; an empty one gets a filler.
        """
        world_size = integer_in(world_size, "world_size", 1)
        return self._part(integer_in(rank, "rank", 0, world_size - 1), world_size, self.is_last_micro_batch)

    def for_micro_batch(self, number: int, micro_batches: int) -> "StepPlan":
        """One part of this share, by the same rule as `for_rank`."""
        micro_batches = integer_in(micro_batches, "micro_batches", 1)
        number = integer_in(number, "The micro-batch's number", 0, micro_batches - 1)
        return self._part(number, micro_batches, number == micro_batches - 1)

    def _part(self, number: int, part_count: int, is_last_micro_batch: bool) -> "StepPlan":
        if part_count == 1:
            return self
        units, count = self._units, len(self.keys)
        is_empty = number >= (count if units is None else units.unit_count)
        filler = slice(number % count, number % count + 1)
        if units is None or self._assignments is None:
            keys = self.keys[filler if is_empty else contiguous(count, number, part_count)]
        else:
            if is_empty:
                units = units.keeping(np.arange(count) == filler.start)
            else:
                units = units.take(
                    np.flatnonzero(self._assignments.get(part_count, assigned, units, part_count) == number)
                )
            keys = _keys_of(self.step, units)
        state = self._part_count * part_count, self._is_filler or is_empty, is_last_micro_batch
        return StepPlan(self.step, self.epoch, keys, self._totals, units, *state, None if units is None else Recent(1))


def plan_of(step: int, epoch: int, units: Units) -> StepPlan:
    return StepPlan(step, epoch, _keys_of(step, units), StepTotals.of(units), units, assignments=Recent(1))


def _keys_of(step: int, units: Units) -> PlannedKeys:
    return PlannedKeys(step, units.take_keys, range(len(units.indices)))
