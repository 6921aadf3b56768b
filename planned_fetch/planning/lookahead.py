"""A `Lookahead` tells a source which of its samples will be read, and when."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from planned_fetch.datasets.description import digest
from planned_fetch.datasets.source import Source
from planned_fetch.datasets.wrappers import leaf_routes, sources_in, without_maps
from planned_fetch.planning.keys import KeyArrays
from planned_fetch.planning.planner import Planner, describe_settings, shares_of_steps, timeline_of
from planned_fetch.planning.settings import sources_of, unpacked
from planned_fetch.util import MAX_INT64, Indices, as_array

# This fraction of a shared cache is divided evenly, since the sources' needs are only estimates.
_EVEN_SHARE = 0.2


@attrs.frozen(kw_only=True, eq=False)
class Lookahead:
    """Tells a `Source` which of its samples one rank will read, at any step.

    In `Source.prefetch(lookahead, step)`, call `lookahead.reads(range(step, step + 8))` to get the indices of the next
    eight steps, and start loading them. Most sources need nothing else. The other members are for sources that budget a
    cache, or share one among ranks. The loader makes these objects, and any thread may use them.

    Attributes:
        token: Text that stands for this source in this plan. It is the same on every rank and after a restart.
        rank: The rank whose reads these are.
        world_size: The number of ranks that divide each step.
        process_count: How many processes divide this rank's steps, in no fixed pattern. Each has a copy of the source.
        window_blocks: The window of a `BlockShuffle`, or None under any other order.
        cache_share: The fraction of a shared cache that this source may use. See `Source.cache_need`.
        steps: The steps that `share_size`, `group_steps` and `epoch_around` describe. At first, that is all steps.
    """

    token: str
    rank: int
    world_size: int
    process_count: int
    window_blocks: int | None
    cache_share: float = 1.0
    _planner: Planner
    # The keys' reads of this source, in order: the position of each one's key, and its index in the source.
    _reads_of: Callable[[KeyArrays], tuple[Indices, Indices]]
    steps: range = range(MAX_INT64)

    def reads(self, steps: range) -> tuple[Indices, Indices]:
        """Return two int64 arrays: the source's indices that this rank reads in these steps, and the step of each.

        They are in ascending order of step, and an index may repeat. The indices are the source's own, whatever
        `Subset`, `ConcatDataset` or `Mixture` is around it. One call for many steps is much cheaper than one for each.
        """
        if not steps:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        keys, counts = shares_of_steps(self._planner, steps, self.rank, self.world_size)
        positions, indices = self._reads_of(keys)
        return indices, as_array(steps).repeat(counts)[positions]

    @property
    def is_shuffled(self) -> bool:
        """Whether the planner shuffles, by samples or by blocks."""
        return bool(self._planner.shuffle)

    @property
    def name(self) -> str:
        """Text that is the same for equal lookaheads, to use as a key for what is computed from one."""
        return f"{self.token} {self.rank}/{self.world_size} from {self.steps.start}"

    @functools.cached_property
    def share_size(self) -> int:
        """About how many samples this rank reads in a step, from all sources together."""
        return -(-timeline_of(self._planner).settings_at(self.steps.start).keys_per_step // self.world_size)

    @property
    def group_steps(self) -> int:
        """How many steps `group_by_length` sorts together, or 0 without it."""
        return timeline_of(self._planner).settings_at(self.steps.start).group_by_length or 0

    @property
    def ranks_on_this_machine(self) -> int:
        """The number of ranks on this machine, by torchrun's `LOCAL_WORLD_SIZE`. Without that, it is all of them."""
        text = os.environ.get("LOCAL_WORLD_SIZE", "")
        count = int(text) if text.isdecimal() else 0
        return count if count and self.world_size % count == 0 else self.world_size

    def epoch_around(self, step: int) -> range:
        """Return the steps of the epoch that holds this step, as far as they are within `steps`."""
        epoch = self._planner.steps(self._planner.plan(step).epoch)
        return range(max(epoch.start, self.steps.start), min(epoch.stop, self.steps.stop))

    def between_amendments(self, step: int) -> "Lookahead":
        """Return a lookahead whose `steps` run from the amendment before this step to the next one."""
        return attrs.evolve(self, steps=timeline_of(self._planner).steps_around(step))

    def of_all_ranks(self) -> "Lookahead":
        """Return a lookahead that has the reads of all ranks together."""
        return attrs.evolve(self, rank=0, world_size=1)

    def restricted(self, name: str, is_kept: Callable[[Indices], Any]) -> "Lookahead":
        """Return a lookahead that reads only the indices which `is_kept` marks. `name` stands for that choice."""

        def reads_of(keys: KeyArrays) -> tuple[Indices, Indices]:
            positions, indices = self._reads_of(keys)
            kept = np.asarray(is_kept(indices), bool)
            return positions[kept], indices[kept]

        return attrs.evolve(self, token=f"{self.token}{name}", reads_of=reads_of)

    def on_this_machine(self) -> list["Lookahead"]:
        """Return lookaheads that together have the reads of this machine's ranks."""
        if (count := self.ranks_on_this_machine) == self.world_size:
            return [self.of_all_ranks()]
        first = self.rank - self.rank % count
        return [attrs.evolve(self, rank=rank) for rank in range(first, first + count)]


def lookaheads_for(
    dataset: Any, identity: str, planner: Planner, process_count: int, rank: int, world_size: int
) -> list[tuple[Source, Lookahead]]:
    """Pair each `Source` inside a dataset with its lookahead for one rank."""
    run = digest(f"{identity} {planner.seed} {describe_settings(planner)}")
    # For each source, the members of a mixture that have it inside.
    members: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    for name, member in sources_of(dataset).items():
        for source in sources_in(member):
            members[id(source)][name] = without_maps(unpacked(member))
    sources = sources_in(dataset)
    lookaheads = [
        Lookahead(
            token=f"{run}-{number}",
            rank=rank,
            world_size=world_size,
            process_count=process_count,
            window_blocks=getattr(planner.shuffle, "window_blocks", None),
            planner=planner,
            reads_of=functools.partial(_reads_in, source, members[id(source)]),
        )
        for number, source in enumerate(sources)
    ]
    return list(zip(sources, _with_cache_shares(sources, lookaheads), strict=True))


def _reads_in(source: Source, members: Mapping[str, Any], keys: KeyArrays) -> tuple[Indices, Indices]:
    """Return the positions of the keys that read the source, and their indices in it.

    A key reads it several times if several parts of a `StackDataset` hold it.
    """
    found = [(np.empty(0, np.int64), np.empty(0, np.int64))]
    for name, member in members.items():
        own = np.arange(len(keys.indices)) if keys.sources is None else np.flatnonzero(keys.sources == name)
        if member is source:
            found.append((own, keys.indices[own]))
            continue
        for route in leaf_routes(member, own.tolist(), keys.indices[own].tolist()):
            if route.dataset is source:
                found.append((np.array(route.positions, np.int64), route.source_indices()))
    positions, indices = map(np.concatenate, zip(*found, strict=True))
    order = positions.argsort(kind="stable")
    return positions[order], indices[order]


def _with_cache_shares(sources: list[Source], lookaheads: list[Lookahead]) -> list[Lookahead]:
    """Divide each cache that several sources share among them, by their needs."""
    if len(sources) < 2:
        return lookaheads
    needs: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for number, source in enumerate(sources):
        if (need := source.cache_need(lookaheads[number])) is not None:
            needs[need[0]][number] = max(need[1], 1)
    shared = list(lookaheads)
    for sharers in needs.values():
        total = sum(sharers.values())
        for number, size in sharers.items() if len(sharers) > 1 else ():
            share = (1 - _EVEN_SHARE) * size / total + _EVEN_SHARE / len(sharers)
            shared[number] = attrs.evolve(shared[number], cache_share=share)
    return shared
