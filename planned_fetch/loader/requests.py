"""The keys given to `fetch_samples`: checked, recognised as a step, or divided among workers."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from planned_fetch.arguments import MAX_INT64
from planned_fetch.planning.keys import Indices, SampleKey
from planned_fetch.planning.plan import PlannedKeys, StepPlan
from planned_fetch.workers.tasks import Task


@attrs.frozen(eq=False)
class Request:
    """Keys for one worker to read, uncollated. `positions` says where they stand among all the keys."""

    positions: Indices
    step: int | None
    epoch: int
    salt: int
    indices: Indices
    draws: Indices

    def as_task(self, task_id: int) -> Task:
        return Task(task_id, self.step, self.epoch, self.salt, False, self.indices, self.draws)


@attrs.frozen(eq=False)
class Wanted:
    """Valid, distinct keys. `step` is the step that they were planned for, if they say so themselves."""

    keys: list[SampleKey]
    indices: Indices
    draws: Indices
    step: int | None

    @classmethod
    def checked(cls, keys: Iterable[SampleKey], length: int) -> "Wanted":
        if isinstance(keys, PlannedKeys) and (indices := keys.indices()).max(initial=0) < length:
            return cls(list(keys), indices, keys.draws(), keys.step)
        if not isinstance(keys, Iterable):
            hint = " Pass plan.keys." if isinstance(keys, StepPlan) else ""
            raise ValueError(f"fetch_samples takes a sequence of SampleKey, not a {type(keys).__name__}.{hint}")
        listed = list(keys)
        for key in listed:
            _check(key, length)
        if len(set(listed)) < len(listed):
            repeated = next(key for key, count in Counter(listed).items() if count > 1)
            raise ValueError(f"{repeated} is a duplicate. To fetch a sample twice, give each key its own draw.")
        indices = np.array([key.dataset_index for key in listed], np.int64)
        return cls(listed, indices, np.array([key.draw for key in listed], np.int64), None)

    def are_exactly(self, plan: StepPlan) -> bool:
        return (
            len(self.keys) == len(plan.keys)
            and self.indices.tobytes() == plan.keys.indices().tobytes()
            and self.draws.tobytes() == plan.keys.draws().tobytes()
        )

    def divided(self, part_count: int, step: int | None, epochs: Indices, salt: int) -> list[Request]:
        """Up to `part_count` requests for the keys of each epoch."""
        return [
            Request(part, step, epoch, salt, self.indices[part], self.draws[part])
            for epoch in np.unique(epochs).tolist()
            for part in np.array_split(np.flatnonzero(epochs == epoch), part_count)
            if len(part)
        ]


def _check(key: Any, length: int) -> None:
    if not isinstance(key, SampleKey):
        raise ValueError(f"fetch_samples takes SampleKey objects, not {type(key).__name__} {key!r:.40}.")
    if not 0 <= key.dataset_index < length:
        raise ValueError(f"{key} is out of range for a dataset of {length} samples.")
    if not 0 <= key.draw <= MAX_INT64:
        raise ValueError(f"{key} has a draw that is out of range: it must be from 0 to 2**63 - 1.")
    if key.source:
        raise ValueError(f"{key} names a source, but this loader's dataset has no named sources.")
