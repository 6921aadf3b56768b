"""The batches that one rank wants of a planner."""

from itertools import accumulate, pairwise

import attrs

from planned_fetch.planning.inquiries import settings_at, shares_of_steps
from planned_fetch.planning.plan import StepPlan
from planned_fetch.planning.planner import Planner
from planned_fetch.planning.units import Units
from planned_fetch.workers.tasks import Task

# Fewer, and a plan for each is quicker than planning them together.
_MIN_PLANNED_TOGETHER = 4


@attrs.frozen
class Feed:
    """Which parts of each step are wanted, and in which form. Its batches are numbered from step 0."""

    planner: Planner
    rank: int
    world_size: int
    micro_batches: int
    collate: bool

    def batch_size(self, number: int) -> int:
        """About how many samples that batch has."""
        settings = settings_at(self.planner, number // self.micro_batches)
        units = -(-settings.global_batch_size // (self.world_size * self.micro_batches))
        return units * settings.inventory.any_part.keys_per_unit

    def stop_of(self, epoch: int) -> int:
        """The number of the first batch after that epoch."""
        return self.planner.steps(epoch).stop * self.micro_batches

    def plan(self, number: int) -> StepPlan:
        step, micro_batch = divmod(number, self.micro_batches)
        share = self.planner.plan(step).for_rank(self.rank, self.world_size)
        return share if self.micro_batches == 1 else share.for_micro_batch(micro_batch, self.micro_batches)

    def keys(self, numbers: range) -> tuple[Units, list[int]]:
        """The keys of these batches, one after another, and how many each batch has."""
        if self.micro_batches == 1:
            keys, counts = shares_of_steps(self.planner, numbers, self.rank, self.world_size)
            return keys, counts.tolist()
        each = [self.plan(number).keys._columns() for number in numbers]
        return Units.joined(each), [len(keys.indices) for keys in each]

    def tasks(self, numbers: range, first_id: int) -> list[tuple[Task, StepPlan | None]]:
        """A task for each of these batches, with its plan if that had to be made."""
        found: list[tuple[Task, StepPlan | None]] = []
        share = self.rank, self.world_size
        while rest := numbers[len(found) :]:
            plan = self.plan(rest[0])
            task = Task(first_id + len(found), plan.step, plan.epoch, 0, self.collate, plan.keys._columns(), share)
            found.append((task, plan))
            if len(rest) > _MIN_PLANNED_TOGETHER and (alike := rest[1 : self.stop_of(plan.epoch) - rest[0]]):
                keys, sizes = self.keys(alike)
                for number, bounds in zip(alike, pairwise(accumulate(sizes, initial=0)), strict=True):
                    step, own = number // self.micro_batches, keys.take_keys(slice(*bounds))
                    found.append((Task(first_id + len(found), step, plan.epoch, 0, self.collate, own, share), None))
        return found
