"""A change of course."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from planned_fetch.arguments import integer
from planned_fetch.checkpoint.exclusions import MAX_EXCLUDED
from planned_fetch.planning.growth import grown, require_alike
from planned_fetch.planning.inputs.inventory import Inventory, Part, label_of
from planned_fetch.planning.inputs.mixture import checked_weights, shares_of
from planned_fetch.planning.inputs.settings import Settings
from planned_fetch.planning.keys import Indices, SampleKey


@attrs.frozen(kw_only=True, eq=False)
class Amendment:
    """What it leaves as None stays as the amendments before it have it."""

    at_step: int
    global_batch_size: int | None = None
    weights: Mapping[str, float] | None = None
    inventory: Inventory | None = None
    skip_steps: int = 0
    # By source, ascending.
    exclude: Mapping[str, Indices] = attrs.Factory(dict)

    def applied_to(self, settings: Settings, known: Mapping[str, Part]) -> Settings:
        """`known` has the latest form of every source that there has been."""
        inventory = settings.inventory
        if self.inventory is not None:
            require_alike(inventory, self.inventory)
            parts = {name: grown(known.get(name), part) for name, part in self.inventory.parts.items()}
            inventory = attrs.evolve(self.inventory, parts=parts)
        if self.weights is not None:
            if inventory.weights is None:
                raise ValueError("weights= needs a planner whose dataset is a Mixture.")
            inventory = attrs.evolve(inventory, weights=shares_of(checked_weights(self.weights, inventory.parts)))
        for name, indices in self.exclude.items():
            part = part_named(name, inventory.parts)
            if outside := [index for index in (indices[0], indices[-1]) if not 0 <= index < part.length]:
                raise ValueError(f"exclude has the index {outside[0]}, but {part.label} has {part.length} samples.")
        batch_size = self.global_batch_size or settings.global_batch_size
        return attrs.evolve(settings, inventory=inventory, global_batch_size=batch_size)


def part_named(name: str, parts: Mapping[str, Part]) -> Part:
    if name in parts:
        return parts[name]
    if "" in parts:
        raise ValueError(f"The source {name!r} is unknown: the dataset is no Mixture.")
    cause = f"The source {name!r} is unknown" if name else "An index of a Mixture needs its source"
    raise ValueError(f"{cause}. The sources are {list(parts)!r:.200}.")


def checked_exclusions(exclude: Any) -> dict[str, Indices]:
    """From indices, from keys, or from indices by source name."""
    found: dict[str, Any] = {}
    if isinstance(exclude, Mapping) and all(isinstance(name, str) for name in exclude):
        found = dict(exclude)
    elif isinstance(exclude, range) or hasattr(exclude, "ndim"):
        found = {"": exclude}
    elif isinstance(exclude, Iterable) and not isinstance(exclude, str | bytes):
        for item in exclude:
            name, index = (item.source, item.dataset_index) if isinstance(item, SampleKey) else ("", item)
            found.setdefault(name, []).append(integer(index, "An index in exclude"))
    elif exclude is not None:
        raise TypeError(f"exclude must be indices, keys or a dict of indices by source, not {exclude!r:.40}.")
    distinct = {name: _distinct(indices, name) for name, indices in sorted(found.items())}
    return {name: indices for name, indices in distinct.items() if len(indices)}


def _distinct(indices: Any, source: str) -> Indices:
    if isinstance(indices, range) and len(indices[: MAX_EXCLUDED + 1]) > MAX_EXCLUDED:
        raise ValueError(f"At most 2**24 samples can be excluded, and {indices} has more.")
    array = np.asarray(list(indices) if isinstance(indices, set | frozenset) else indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"What is excluded of {label_of(source)} must be a list of indices, not {indices!r:.60}.")
    return np.unique(array).astype(np.int64)
