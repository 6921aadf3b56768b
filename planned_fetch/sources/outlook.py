"""What a source is told of the reads to come."""

import functools
import os
from collections.abc import Callable

import attrs
import numpy as np

from planned_fetch.arguments import MAX_INT64
from planned_fetch.planning.inquiries import shares_of_steps
from planned_fetch.planning.keys import Indices
from planned_fetch.planning.planner import Planner
from planned_fetch.planning.units import Units, as_array


@attrs.frozen(kw_only=True, eq=False)
class Outlook:
    """The samples that one rank will read from one source, at any step. Any thread may ask."""

    # The same text in every process that has this future, on every rank and after a restart.
    token: str
    rank: int
    world_size: int
    # The processes among which the rank's steps are dealt, in no fixed pattern.
    process_count: int
    # Under BlockShuffle its window, and else None.
    window_blocks: int | None
    # How much of its cache's bound this source may use, beside the others of the same dataset.
    cache_share: float = 1.0
    _planner: Planner
    # For each key, the index that it has in this source, or -1.
    _indices_of: Callable[[Units], Indices]
    # Those to look ahead in. `share_size` and `epoch_around` keep to them.
    steps: range = range(MAX_INT64)

    @property
    def is_shuffled(self) -> bool:
        return bool(self._planner.shuffle)

    @property
    def name(self) -> str:
        """The same for equal outlooks."""
        return f"{self.token} {self.rank}/{self.world_size} from {self.steps.start}"

    @functools.cached_property
    def share_size(self) -> int:
        """About how many keys this rank has in a step, of all sources together."""
        return -(-self._planner._timeline.at(self.steps.start).settings.keys_per_step // self.world_size)

    @property
    def group_steps(self) -> int:
        """How many steps have their samples sorted together by length, or 0."""
        return self._planner._timeline.at(self.steps.start).settings.group_by_length or 0

    @property
    def ranks_on_this_machine(self) -> int:
        """As torchrun says. Where nothing does, they are taken to be all of them."""
        said = os.environ.get("LOCAL_WORLD_SIZE", "")
        count = int(said) if said.isdecimal() else 0
        return count if count and self.world_size % count == 0 else self.world_size

    def reads(self, steps: range) -> tuple[Indices, Indices]:
        """The source's indices that these steps read, and the step of each, in ascending order of step."""
        if not steps:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        keys, counts = shares_of_steps(self._planner, steps, self.rank, self.world_size)
        indices, numbers = self._indices_of(keys), as_array(steps).repeat(counts)
        return indices[indices >= 0], numbers[indices >= 0]

    def epoch_around(self, step: int) -> range:
        epoch = self._planner.steps(self._planner.plan(step).epoch)
        return range(max(epoch.start, self.steps.start), min(epoch.stop, self.steps.stop))

    def between_amendments(self, step: int) -> "Outlook":
        """Of only the steps that have the same batch size and weights as this one."""
        return attrs.evolve(self, steps=self._planner._timeline.steps_around(step))

    def of_all_ranks(self) -> "Outlook":
        return attrs.evolve(self, rank=0, world_size=1)

    def on_this_machine(self) -> list["Outlook"]:
        """Outlooks that together have the reads of this machine's ranks."""
        if (count := self.ranks_on_this_machine) == self.world_size:
            return [self.of_all_ranks()]
        first = self.rank - self.rank % count
        return [attrs.evolve(self, rank=rank) for rank in range(first, first + count)]
