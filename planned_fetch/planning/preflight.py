"""Measures every batch of a run from lengths and costs, to find the heaviest and the distinct shapes.

Steps are measured many at a time. Only those that have fillers, or are balanced by cost, are planned one by one.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import attrs
import numpy as np

from planned_fetch.datasets.array_cache import Array
from planned_fetch.planning.keys import KeyArrays
from planned_fetch.planning.micro_batches import Division
from planned_fetch.planning.plan import arrays_of, by_block, contiguous
from planned_fetch.planning.settings import DatasetSpec
from planned_fetch.planning.timeline import Segment, Timeline, segments_of, spans_of
from planned_fetch.planning.token_counts import checked_steps
from planned_fetch.util import Indices, integer_in

Measure = Literal["tokens", "longest", "padded", "cost"]
_MEASURES_OF_LENGTHS = ("padded", "tokens", "longest")
_KEYS_AT_ONCE = 2**16


@attrs.frozen
class HeavyStep:
    """A step, and the heaviest of its batches.

    Attributes:
        step: The step's number.
        rank: The rank that gets that batch.
        micro_batch: Its number among the rank's micro-batches.
        size: Its tokens, longest sample, padded size or cost, whichever was asked for.
        shape: Its samples or packs, and the length that they are padded to. None if the planner has only costs.
    """

    step: int
    rank: int
    micro_batch: int
    size: float
    shape: tuple[int, int] | None


class Measured(NamedTuple):
    """The batches of some steps. Each array has a row for each step, and a column for each rank's each micro-batch."""

    steps: range
    micro_batches: int
    sizes: Mapping[str, Array]
    rows: Indices
    # Of the longest row, if there are lengths, and of the costliest, if there are costs.
    widths: Indices | None
    row_costs: Array | None

    def heaviest(self, count: int, by: str, earlier: list[HeavyStep]) -> list[HeavyStep]:
        """Return the heaviest of these steps and of `earlier` ones. Of equal steps, or batches, the first wins."""
        sizes, found = self.sizes[by], list(earlier)
        worst = sizes.max(1)
        heavier = np.flatnonzero(worst > _size_to_beat(earlier, count))
        for at in heavier[(-worst[heavier]).argsort(kind="stable")[:count]].tolist():
            batch = int(sizes[at].argmax())
            shape = None if self.widths is None else (int(self.rows[at, batch]), int(self.widths[at, batch]))
            found.append(HeavyStep(self.steps[at], *divmod(batch, self.micro_batches), worst[at].item(), shape))
        return sorted(found, key=lambda heavy: -heavy.size)[:count]

    def bounds(self, by: str, division: Division) -> Array:
        """For whole steps, return a size that none of their batches will exceed once they are balanced by cost."""
        units = int(self.rows[0, 0])
        micro_batches = division.micro_batches_for(units)
        batch_count = division.world_size * micro_batches
        if by == "cost":
            assert self.row_costs is not None
            # Each balancing leaves a share within one row of the mean. The last factor covers its rounding.
            balancings = (division.world_size > 1) + (micro_batches > 1)
            bounds: Array = (self.sizes[by] / batch_count + balancings * self.row_costs) * (1 + units * 2**-30)
            return bounds.ravel()
        assert self.widths is not None
        return (self.sizes[by] if by == "longest" else -(-units // batch_count) * self.widths).ravel()

    def shape_counts(self) -> Counter[tuple[int, int]]:
        if self.widths is None:
            return Counter()
        numbers, counts = np.unique(self.rows << 31 | self.widths, return_counts=True)
        return Counter({divmod(number, 2**31): n for number, n in zip(numbers.tolist(), counts.tolist(), strict=True)})


def heaviest_steps(
    timeline: Timeline, count: int, by: Measure | None, steps: range | None, division: Division
) -> list[HeavyStep]:
    count, measures = integer_in(count, "count", 1), measures_of(timeline)
    if by is not None and by not in measures:
        causes = {"cost": "needs costs="} | dict.fromkeys(_MEASURES_OF_LENGTHS, "needs lengths=")
        cause = causes.get(str(by), 'is none of "tokens", "longest", "padded" and "cost"')
        raise ValueError(f"by={by!r:.40} {cause}. This planner can measure {measures}.")
    found: list[HeavyStep] = []
    chosen, undivided = by or measures[0], Division(1, 1, None)
    if "cost" not in measures or division == undivided:
        for measured in measure(timeline, steps, division):
            found = measured.heaviest(count, chosen, found)
        return found
    # Balancing is slow, so only the steps that might be among the heaviest are balanced.
    for whole in measure(timeline, steps, undivided):
        for step, bound in zip(whole.steps, whole.bounds(chosen, division).tolist(), strict=True):
            if bound > _size_to_beat(found, count):
                found = next(measure(timeline, range(step, step + 1), division)).heaviest(count, chosen, found)
    return found


def _size_to_beat(found: list[HeavyStep], count: int) -> float:
    return found[-1].size if len(found) == count else -1


def batch_shapes(timeline: Timeline, steps: range | None, division: Division) -> dict[tuple[int, int], int]:
    if "padded" not in measures_of(timeline):
        raise ValueError("The shapes of batches follow from lengths, not from costs. Give the planner lengths=.")
    counts = Counter[tuple[int, int]]()
    for measured in measure(timeline, steps, division):
        counts.update(measured.shape_counts())
    return dict(sorted(counts.items()))


def measures_of(timeline: Timeline) -> list[str]:
    """Return what can be measured of this run's batches, the default first. Refuse a run where that is nothing."""
    specs = timeline.sources.values()
    measures = list(_MEASURES_OF_LENGTHS) if all(spec.lengths or spec.sequence_length for spec in specs) else []
    if all(spec.costs for spec in specs):
        measures.append("cost")
    if not measures:
        raise ValueError(
            "A batch's size is known only from its samples' lengths or costs. Give the planner lengths= or costs=, "
            "or plan a Packed dataset."
        )
    return measures


def measure(timeline: Timeline, steps: range | None, division: Division) -> Iterator[Measured]:
    """Measure these steps in order. By default, they are the first epoch's."""
    if not isinstance(steps, range | None):
        # A number could mean one step, or that many.
        raise TypeError(f"steps must be a range, such as range(1000) for the first 1000, not {steps!r:.40}.")
    steps = range(timeline.first_step_of(1)) if steps is None else checked_steps(steps)
    for segment, in_segment in segments_of(timeline, steps):
        batch_size = segment.settings.global_batch_size
        for epoch, own, positions in spans_of(segment, in_segment):
            if full := len(positions) // batch_size:
                yield from _of_equal_steps(segment, epoch, own[:full], positions[: full * batch_size], division)
            # An epoch's last step may be smaller.
            if own[full:]:
                yield from _of_equal_steps(segment, epoch, own[full:], positions[full * batch_size :], division)


def _of_equal_steps(
    segment: Segment, epoch: int, steps: range, positions: range, division: Division
) -> Iterator[Measured]:
    """Measure steps of equal size, which have the units at these positions of an epoch."""
    spec, size, world_size = segment.settings.dataset_spec, len(positions) // len(steps), division.world_size
    micro_batches = division.micro_batches_for(size)
    batch_count = world_size * micro_batches
    at_once = max(_KEYS_AT_ONCE // max(segment.settings.keys_per_step, batch_count), 1)
    # Without fillers and costs, a batch is a run of the step's units, which are sorted by block if they have blocks.
    are_runs = batch_count == 1 or (size >= batch_count and spec.any_source.costs is None)
    starts = _batch_starts(size, world_size, micro_batches)
    for done in range(0, len(steps), at_once):
        own, order = steps[done : done + at_once], None
        if are_runs:
            keys = segment.stream.units(epoch, positions[done * size :][: len(own) * size])
            step_starts = np.arange(len(own))[:, None] * size
            firsts = step_starts + starts
            if keys.lanes is not None and batch_count > 1:
                order = (step_starts + by_block(keys, size)).ravel()
        else:
            shares = (plan.for_rank(rank, world_size) for plan in map(segment.plan, own) for rank in range(world_size))
            batches = [
                arrays_of(share.for_micro_batch(number, micro_batches).keys)
                for share in shares
                for number in range(micro_batches)
            ]
            keys = KeyArrays.joined(batches)
            firsts = np.cumsum([0, *(batch.unit_count for batch in batches[:-1])]).reshape(len(own), -1)
        yield _measured(spec, own, micro_batches, keys, firsts, order)


def _batch_starts(batch_size: int, world_size: int, micro_batches: int) -> Indices:
    """Return where in a step each rank's each micro-batch begins."""
    shares = [range(batch_size)[contiguous(batch_size, rank, world_size)] for rank in range(world_size)]
    return np.array([own[contiguous(len(own), n, micro_batches)].start for own in shares for n in range(micro_batches)])


def _measured(
    spec: DatasetSpec, steps: range, micro_batches: int, keys: KeyArrays, firsts: Indices, order: Indices | None
) -> Measured:
    """Measure batches that begin at `firsts`, when the units are taken in this order."""
    first_keys = None if keys.opens is None else keys.bounds()[:-1]

    def of_units(function: np.ufunc, values: Array) -> Array:
        return values if first_keys is None else function.reduceat(values, first_keys)

    def of_batches(function: np.ufunc, values: Array) -> Array:
        return function.reduceat(values if order is None else values[order], firsts.ravel()).reshape(firsts.shape)

    rows, sizes, row_costs = np.diff(firsts.ravel(), append=keys.unit_count).reshape(firsts.shape), {}, None
    if keys.costs is not None:
        costs = of_units(np.add, keys.costs)
        sizes["cost"], row_costs = of_batches(np.add, costs), of_batches(np.maximum, costs)
    if keys.lengths is None:
        return Measured(steps, micro_batches, sizes, rows, None, row_costs)
    widths = tokens = of_units(np.add, keys.lengths)
    if first_keys is not None:
        # As the default collator pads them.
        capacities = {name: own.rule.capacity if own.rule else 0 for name, own in spec.sources.items()}
        names = [""] if keys.sources is None else keys.sources[first_keys]
        widths = np.maximum(tokens, [capacities[name] for name in names])
    widths = of_batches(np.maximum, widths)
    longest = widths if first_keys is None else of_batches(np.maximum, of_units(np.maximum, keys.lengths))
    sizes |= {"tokens": of_batches(np.add, tokens), "longest": longest, "padded": rows * widths}
    return Measured(steps, micro_batches, sizes, rows, widths, row_costs)
