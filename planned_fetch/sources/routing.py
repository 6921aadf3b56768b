"""Seeing through `Mixture`, `Packed`, `Subset` and `ConcatDataset` to the datasets that hold the samples."""

import bisect
import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, StackDataset, Subset

from planned_fetch.identity.kinds import parts_of, reads_as
from planned_fetch.planning.inputs.mixture import Mixture
from planned_fetch.planning.inputs.packed import Packed
from planned_fetch.planning.units import Units
from planned_fetch.sources.base import Source


class Style(enum.Enum):
    """How a dataset is read."""

    ONE_BY_ONE = enum.auto()
    GETITEMS = enum.auto()
    SOURCE = enum.auto()


class Route(NamedTuple):
    """The samples at `positions` of a request are those at `indices` of `dataset`."""

    dataset: Any
    style: Style
    positions: Sequence[int]
    indices: Sequence[Any]

    def singly(self) -> list["Route"]:
        pairs = zip(self.positions, self.indices, strict=True)
        return [Route(self.dataset, self.style, (position,), (index,)) for position, index in pairs]

    def divided(self) -> list["Route"]:
        """A route for each call to the dataset."""
        return self.singly() if self.style is Style.ONE_BY_ONE else [self]


def source_of(dataset: Any, keys: Units, position: int) -> Any:
    """The dataset that this key's index is an index of."""
    if keys.sources is None:
        return dataset
    if (name := keys.sources[position]) not in dataset.datasets:
        raise LookupError(f"The loader's Mixture has no source {name!r}. Keep it there, with a weight of 0.")
    return dataset.datasets[name]


def routes_of_keys(dataset: Any, keys: Units, positions: Sequence[int], indices: Sequence[Any]) -> Iterator[Route]:
    """The routes to `indices`, each in the source of the key at its position."""
    if keys.sources is None:
        yield from routes(dataset, positions, indices)
        return
    by_source: defaultdict[str, list[tuple[int, Any]]] = defaultdict(list)
    for position, index in zip(positions, indices, strict=True):
        by_source[keys.sources[position]].append((position, index))
    for pairs in by_source.values():
        own_positions, own_indices = map(list, zip(*pairs, strict=True))
        yield from routes(source_of(dataset, keys, own_positions[0]), own_positions, own_indices)


def routes(dataset: Any, positions: Sequence[int], indices: Sequence[Any]) -> Iterator[Route]:
    """Nothing is remembered, since a `set_epoch` or a hook may change a subset's indices."""
    if isinstance(dataset, Packed):
        yield from _packed_routes(dataset, positions, indices)
    elif reads_as(type(dataset), Subset):
        chosen = dataset.indices
        inner = chosen[list(indices)].tolist() if hasattr(chosen, "ndim") else [chosen[i] for i in indices]
        yield from routes(dataset.dataset, positions, inner)
    elif reads_as(type(dataset), ConcatDataset):
        ends = dataset.cumulative_sizes
        parts: defaultdict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for position, index in zip(positions, indices, strict=True):
            index = int(index) + (ends[-1] if index < 0 else 0)
            part = bisect.bisect_right(ends, index)
            parts[part][0].append(position)
            parts[part][1].append(index - (ends[part - 1] if part else 0))
        for part, (part_positions, part_indices) in parts.items():
            yield from routes(dataset.datasets[part], part_positions, part_indices)
    else:
        yield Route(dataset, style_of(dataset), positions, indices)


def _packed_routes(packed: Packed, positions: Sequence[int], indices: Sequence[Any]) -> Iterator[Route]:
    """A call of `__getitems__` is seeded from all its keys, so a sample that is split gets one to itself."""
    counts = packed._rule.piece_counts(packed._lengths.values[list(indices)])
    split = {position for position, count in zip(positions, counts.tolist(), strict=True) if count > 1}
    for route in routes(packed.dataset, positions, indices):
        if route.style is not Style.GETITEMS or split.isdisjoint(route.positions):
            yield route
            continue
        yield from (single for single in route.singly() if single.positions[0] in split)
        if whole := [pair for pair in zip(route.positions, route.indices, strict=True) if pair[0] not in split]:
            yield Route(route.dataset, route.style, *zip(*whole, strict=True))


def members(dataset: Any) -> list[Any]:
    """The dataset and every one inside it, each once, outermost first."""
    inner = [member for part in parts_of(dataset) for member in members(part)]
    return list({id(member): member for member in [dataset, *inner]}.values())


def leaves(dataset: Any) -> list[Any]:
    """The datasets that routes can end at."""
    if any(reads_as(type(dataset), kind) for kind in (Subset, ConcatDataset)) or isinstance(dataset, Mixture | Packed):
        return [leaf for part in parts_of(dataset) for leaf in leaves(part)]
    return [dataset]


def style_of(dataset: Any) -> Style:
    kind = type(dataset)
    if reads_as(kind, Source):
        return Style.SOURCE
    if reads_as(kind, StackDataset):
        # It has __getitems__ even when none of its parts has.
        styles = {style_of(leaf) for part in parts_of(dataset) for leaf in leaves(part)}
        return Style.ONE_BY_ONE if styles == {Style.ONE_BY_ONE} else Style.GETITEMS
    bulk = getattr(kind, "__getitems__", None)
    if bulk is Source.__getitems__:
        return Style.ONE_BY_ONE
    # Not getattr(dataset, ...): a wrapper that forwards unknown names would have its __getitem__ passed by.
    bulk = getattr(dataset, "__dict__", {}).get("__getitems__", bulk)
    return Style.GETITEMS if callable(bulk) else Style.ONE_BY_ONE
