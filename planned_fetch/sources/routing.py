"""Seeing through `Subset` and `ConcatDataset` to the datasets that hold the samples."""

import bisect
import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, StackDataset, Subset

from planned_fetch.identity.datasets import parts_of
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


def routes(dataset: Any, positions: Sequence[int], indices: Sequence[Any]) -> Iterator[Route]:
    """Nothing is remembered, since a `set_epoch` or a hook may change a subset's indices."""
    if _reads_as(type(dataset), Subset):
        chosen = dataset.indices
        inner = chosen[list(indices)].tolist() if hasattr(chosen, "ndim") else [chosen[i] for i in indices]
        yield from routes(dataset.dataset, positions, inner)
    elif _reads_as(type(dataset), ConcatDataset):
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


def members(dataset: Any) -> list[Any]:
    """The dataset and every one inside it, each once, outermost first."""
    inner = [member for part in parts_of(dataset) for member in members(part)]
    return list({id(member): member for member in [dataset, *inner]}.values())


def leaves(dataset: Any) -> list[Any]:
    """The datasets that routes can end at."""
    if _reads_as(type(dataset), Subset) or _reads_as(type(dataset), ConcatDataset):
        return [leaf for part in parts_of(dataset) for leaf in leaves(part)]
    return [dataset]


def style_of(dataset: Any) -> Style:
    kind = type(dataset)
    if _reads_as(kind, Source):
        return Style.SOURCE
    if _reads_as(kind, StackDataset):
        # It has __getitems__ even when none of its parts has.
        styles = {style_of(leaf) for part in parts_of(dataset) for leaf in leaves(part)}
        return Style.ONE_BY_ONE if styles == {Style.ONE_BY_ONE} else Style.GETITEMS
    bulk = getattr(kind, "__getitems__", None)
    if bulk is Source.__getitems__:
        return Style.ONE_BY_ONE
    # Not getattr(dataset, ...): a wrapper that forwards unknown names would have its __getitem__ passed by.
    bulk = getattr(dataset, "__dict__", {}).get("__getitems__", bulk)
    return Style.GETITEMS if callable(bulk) else Style.ONE_BY_ONE


def _reads_as(kind: type, base: type) -> bool:
    """Whether `kind` is `base`, or a subclass that leaves reading alone."""
    return base in kind.__mro__ and all(
        getattr(kind, name, None) is getattr(base, name, None) for name in ("__getitem__", "__getitems__")
    )
