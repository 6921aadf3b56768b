"""Turning a planner's future into an outlook for each of the sources inside a dataset."""

import functools
from collections import defaultdict
from typing import Any

import attrs
import numpy as np

from planned_fetch.identity.description import digest
from planned_fetch.planning.fitting import describe_settings
from planned_fetch.planning.inputs.inventory import sources_of, unpacked
from planned_fetch.planning.keys import Indices
from planned_fetch.planning.planner import Planner
from planned_fetch.planning.units import Units
from planned_fetch.sources.base import Source
from planned_fetch.sources.outlook import Outlook
from planned_fetch.sources.routing import leaves, routes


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
        holders = defaultdict(list)
        for name, holder in sources_of(self._dataset).items():
            for source in sources_in(holder):
                holders[id(source)].append(name)
        return [
            (
                source,
                make(
                    token=f"{run}-{number}",
                    window_blocks=getattr(planner.shuffle, "window_blocks", None),
                    indices_of=functools.partial(self._indices_of, source, holders[id(source)]),
                ),
            )
            for number, source in enumerate(sources_in(self._dataset))
        ]

    def _indices_of(self, source: Source, holders: list[str], keys: Units) -> Indices:
        """`holders` names those of a mixture's sources that have this one in them."""
        found = np.full(len(keys.indices), -1)
        for name in holders:
            holder = unpacked(sources_of(self._dataset)[name])
            own = np.arange(len(found)) if keys.sources is None else np.flatnonzero(keys.sources == name)
            if holder is source:
                found[own] = keys.indices[own]
                continue
            for route in routes(holder, own.tolist(), keys.indices[own].tolist()):
                if route.dataset is source:
                    found[route.positions] = source._checked(route.indices)
        return found
