"""A run's segments, one after another."""

import bisect
import functools
import operator

import attrs
import numpy as np

from planned_fetch.arguments import MAX_INT64
from planned_fetch.checkpoint.exclusions import MAX_EXCLUDED, describe_exclusions
from planned_fetch.checkpoint.history import MAX_AMENDMENTS, Change, History
from planned_fetch.planning.amendments import Amendment
from planned_fetch.planning.inputs.inventory import Part
from planned_fetch.planning.inputs.settings import Settings
from planned_fetch.planning.keys import Indices, SampleKey
from planned_fetch.planning.segment import Segment
from planned_fetch.planning.units import Units

_FIRST_STEP = operator.attrgetter("first_step")


@attrs.frozen(eq=False)
class Timeline:
    """An amendment that changes nothing has no segment, so that equal histories mean equal plans."""

    segments: tuple[Segment, ...]
    amendments: tuple[Amendment, ...] = ()

    @classmethod
    def of(cls, settings: Settings, *amendments: Amendment) -> "Timeline":
        return functools.reduce(cls._followed, amendments, cls((Segment.first(settings),)))

    def amended(self, amendment: Amendment) -> "Timeline":
        """Amendments at later steps stay, and then apply to what this one leaves."""
        earlier = tuple(each for each in self.amendments if each.at_step <= amendment.at_step)
        later = self.amendments[len(earlier) :]
        segments = tuple(segment for segment in self.segments if segment.first_step <= amendment.at_step)
        return functools.reduce(Timeline._followed, (amendment, *later), Timeline(segments, earlier))

    def at(self, step: int) -> Segment:
        segments = self.segments
        return segments[0] if len(segments) == 1 else segments[bisect.bisect(segments, step, key=_FIRST_STEP) - 1]

    def first_step_of(self, epoch: int) -> int:
        segments = self.segments
        # The segments before this number begin in earlier epochs.
        number = bisect.bisect_left(segments, epoch, key=lambda segment: segment.stream.epoch)
        step = segments[number - 1].first_step_of(epoch) if number else 0
        return min(step, segments[number].first_step) if number < len(segments) else step

    def steps_around(self, step: int) -> range:
        """From the amendment before it to the next."""
        later = (segment.first_step for segment in self.segments if segment.first_step > step)
        return range(self.at(step).first_step, next(later, MAX_INT64))

    def shares(self, steps: range, rank: int, world_size: int) -> tuple[Units, Indices]:
        """A rank's keys in at least one step, and how many each has: what the plans have, but many times as fast."""
        found = []
        while steps:
            own = range(steps.start, min(steps.stop, self.steps_around(steps.start).stop))
            found.append(self.at(steps.start).shares_from(own, rank, world_size))
            steps = steps[len(found[-1][1]) :]
        return Units.joined([keys for keys, _ in found]), np.concatenate([counts for _, counts in found])

    def step_of(self, key: SampleKey) -> int | None:
        for segment, following in zip(self.segments, [*self.segments[1:], None], strict=True):
            if (step := segment.step_of(key)) is not None and (following is None or step < following.first_step):
                return step
        return None

    @functools.cached_property
    def parts(self) -> dict[str, Part]:
        """The latest form of every source that there has been."""
        inventories = dict.fromkeys(segment.settings.inventory for segment in self.segments)
        return {name: part for inventory in inventories for name, part in inventory.parts.items()}

    @functools.cached_property
    def history(self) -> History:
        changes = [
            Change(
                at_step=segment.first_step,
                settings=segment.settings.description,
                dataset=segment.settings.inventory.identity,
                skip_steps=segment.skipped_steps,
                exclude=describe_exclusions(segment.excluded),
            )
            for segment in self.segments
        ]
        return History(changes[0], tuple(changes[1:]))

    def _followed(self, amendment: Amendment) -> "Timeline":
        amendments, last = (*self.amendments, amendment), self.segments[-1]
        if len(amendments) > MAX_AMENDMENTS:
            raise ValueError(f"A planner takes at most {MAX_AMENDMENTS} amendments.")
        if amendment.exclude and sum(len(own) for each in amendments for own in each.exclude.values()) > MAX_EXCLUDED:
            raise ValueError("At most 2**24 samples can be excluded, over all amendments.")
        before, after = last.settings, amendment.applied_to(last.settings, self.parts if amendment.inventory else {})
        is_same = (before.description, before.inventory.identity) == (after.description, after.inventory.identity)
        if is_same and not amendment.skip_steps and not amendment.exclude:
            if before.inventory.costs_digest != after.inventory.costs_digest:
                raise ValueError("Costs change no step and no checkpoint, so give them to the Planner itself.")
            return Timeline(self.segments, amendments)
        segment = last.followed(amendment.at_step, after, amendment.skip_steps, amendment.exclude)
        return Timeline((*self.segments, segment), amendments)
