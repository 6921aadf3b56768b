"""What a source is told of the reads to come."""

from collections.abc import Callable

import attrs
import numpy as np

from planned_fetch.planning.keys import Indices
from planned_fetch.planning.plan import StepPlan
from planned_fetch.planning.planner import Planner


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
    _planner: Planner
    _indices_in: Callable[[list[StepPlan]], tuple[Indices, Indices]]

    @property
    def is_shuffled(self) -> bool:
        return bool(self._planner.shuffle)

    def reads(self, steps: range) -> tuple[Indices, Indices]:
        """The source's indices that these steps read, and the step of each, in ascending order of step."""
        if not steps:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        return self._indices_in([self._planner.plan(step).for_rank(self.rank, self.world_size) for step in steps])

    def epoch_around(self, step: int) -> range:
        return self._planner.steps(self._planner.plan(step).epoch)

    def of_all_ranks(self) -> "Outlook":
        return attrs.evolve(self, rank=0, world_size=1)
