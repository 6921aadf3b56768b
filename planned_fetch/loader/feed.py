"""The batches that one rank wants of a planner."""

import attrs

from planned_fetch.planning.inquiries import settings_at, shares_of_steps
from planned_fetch.planning.plan import StepPlan
from planned_fetch.planning.planner import Planner
from planned_fetch.planning.units import Units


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
