"""Turning a planner's future into an outlook for each of the sources inside a dataset."""

import functools
from typing import Any

import attrs
import numpy as np

from planned_fetch.identity.description import digest
from planned_fetch.planning.fitting import describe_settings
from planned_fetch.planning.keys import Indices
from planned_fetch.planning.plan import StepPlan
from planned_fetch.planning.planner import Planner
from planned_fetch.planning.units import Units
from planned_fetch.sources.base import Source
from planned_fetch.sources.outlook import Outlook
from planned_fetch.sources.routing import leaves, routes_of_keys


def sources_in(dataset: Any) -> list[Source]:
    return list({id(leaf): leaf for leaf in leaves(dataset) if isinstance(leaf, Source)}.values())


@attrs.frozen(kw_only=True, eq=False)
class Forecast:
    _dataset: Any
    _identity: str
    _planner: Planner
    _process_count: int

    def outlooks(self, rank: int, world_size: int) -> list[tuple[Source, Outlook]]:
        planner = self._planner
        run = digest(f"{self._identity} {planner.seed} {describe_settings(planner)}")
        make = functools.partial(
            Outlook, rank=rank, world_size=world_size, process_count=self._process_count, planner=planner
        )
        return [
            (
                source,
                make(
                    token=f"{run}-{number}",
                    window_blocks=getattr(planner.shuffle, "window_blocks", None),
                    indices_in=functools.partial(self._indices_in, source),
                ),
            )
            for number, source in enumerate(sources_in(self._dataset))
        ]

    def _indices_in(self, source: Source, plans: list[StepPlan]) -> tuple[Indices, Indices]:
        keys = Units.joined([plan.keys._columns() for plan in plans])
        indices = keys.indices.copy()
        steps = np.repeat([plan.step for plan in plans], [len(plan.keys) for plan in plans])
        if source is self._dataset:
            return indices, steps
        found = np.full(len(indices), -1)
        for route in routes_of_keys(self._dataset, keys, range(len(indices)), indices.tolist()):
            if route.dataset is source:
                found[route.positions] = source._checked(route.indices)
        return found[found >= 0], steps[found >= 0]
