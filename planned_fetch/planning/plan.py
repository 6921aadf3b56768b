"""One step's keys, and how ranks share them."""

from collections.abc import Iterator, Sequence
from typing import overload

import attrs

from planned_fetch.arguments import integer_in
from planned_fetch.planning.keys import Indices, SampleKey
from planned_fetch.planning.order import EpochOrder

# Up to this many keys a step, computing whole steps in bulk is cheaper than computing one share.
_MAX_BULK_STEP = 1024
_ITERATION_CHUNK = 65536


@attrs.frozen(eq=False, repr=False)
class PlannedKeys(Sequence[SampleKey]):
    """Keys of one step, as positions in its epoch's order. Nothing is computed until it is asked for."""

    step: int
    _order: EpochOrder
    _positions: range
    _global_batch_size: int

    def indices(self) -> Indices:
        """Every key's `dataset_index`."""
        return self._order.indices(self._positions, neighbours_follow=self._global_batch_size <= _MAX_BULK_STEP)

    def draws(self) -> Indices:
        """Every key's `draw`."""
        return self._order.draws(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, where: int) -> SampleKey: ...
    @overload
    def __getitem__(self, where: slice) -> "PlannedKeys": ...
    def __getitem__(self, where: int | slice) -> "SampleKey | PlannedKeys":
        if isinstance(where, slice):
            return PlannedKeys(self.step, self._order, self._positions[where], self._global_batch_size)
        position = range(len(self))[where]
        return next(iter(self[position : position + 1]))

    def __iter__(self) -> Iterator[SampleKey]:
        for start in range(0, len(self), _ITERATION_CHUNK):
            chunk = self[start : start + _ITERATION_CHUNK]
            yield from map(SampleKey, chunk.indices().tolist(), chunk.draws().tolist())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, PlannedKeys) and (self._order, self._positions) == (
            other._order,
            other._positions,
        ):
            return True
        if not isinstance(other, PlannedKeys | list | tuple):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        rest = f", and {len(self) - 8} more" if len(self) > 8 else ""
        return f"[{', '.join(map(repr, self[:8]))}{rest}]"


@attrs.frozen
class StepPlan:
    """What one step holds, or one rank's share of it."""

    step: int
    epoch: int
    keys: PlannedKeys
    _step_size: int = attrs.field(repr=False)
    _part_count: int = attrs.field(default=1, repr=False)
    _is_filler: bool = attrs.field(default=False, repr=False)
    is_last_micro_batch: bool = attrs.field(default=True, repr=False)

    @property
    def padding(self) -> tuple[bool, ...]:
        """For each key, whether it is a filler: a repeat that only keeps this rank in step."""
        return (self._is_filler,) * len(self.keys)

    @property
    def loss_weight(self) -> float:
        """Times this batch's mean loss, it averages over ranks and micro-batches to the whole step's mean loss.

        It is 1 where the shares are even, and 0 for a filler.
        """
        return 0.0 if self._is_filler else len(self.keys) * self._part_count / self._step_size

    def for_rank(self, rank: int, world_size: int) -> "StepPlan":
        """This rank's contiguous share. Shares differ by at most one key; an empty one gets a filler."""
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
        each, extra = divmod(len(self.keys), part_count)
        count = each + (number < extra)
        start = number * each + min(number, extra) if count else number % len(self.keys)
        return StepPlan(
            self.step,
            self.epoch,
            self.keys[start : start + max(count, 1)],
            self._step_size,
            self._part_count * part_count,
            self._is_filler or not count,
            is_last_micro_batch,
        )
