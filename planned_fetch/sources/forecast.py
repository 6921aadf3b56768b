"""Turning a planner's future into an outlook for each of the sources inside a dataset."""

import functools
from collections import defaultdict
from typing import Any

import attrs
import numpy as np

from planned_fetch.identity.description import digest
from planned_fetch.planning.inputs.inventory import sources_of, unpacked
from planned_fetch.planning.inquiries import describe_settings
from planned_fetch.planning.keys import Indices
from planned_fetch.planning.planner import Planner
from planned_fetch.planning.units import Units
from planned_fetch.sources.base import Source
from planned_fetch.sources.outlook import Outlook
from planned_fetch.sources.routing import leaves, routes

# Needs are estimates, and leave out BLOBs, so this much of a shared bound is divided evenly.
_EVEN_SHARE = 0.2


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
        by_place: defaultdict[str | int, list[tuple[Source, Outlook]]] = defaultdict(list)
        for number, source in enumerate(sources_in(self._dataset)):
            outlook = make(
                token=f"{run}-{number}",
                window_blocks=getattr(planner.shuffle, "window_blocks", None),
                indices_of=functools.partial(self._indices_of, source, holders[id(source)]),
            )
            by_place[source._cache_place or number].append((source, outlook))
        return [pair for neighbours in by_place.values() for pair in _with_cache_shares(neighbours)]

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


def _with_cache_shares(neighbours: list[tuple[Source, Outlook]]) -> list[tuple[Source, Outlook]]:
    if len(neighbours) == 1:
        return neighbours
    needs = np.array([max(source._cache_need(outlook), 1) for source, outlook in neighbours])
    shares = (1 - _EVEN_SHARE) * needs / needs.sum() + _EVEN_SHARE / len(needs)
    return [
        (source, attrs.evolve(outlook, cache_share=share))
        for (source, outlook), share in zip(neighbours, shares.tolist(), strict=True)
    ]
