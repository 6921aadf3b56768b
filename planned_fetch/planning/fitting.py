"""Fitting a planner to a loader: to its dataset, its checkpoint, or another seed or batch size."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from planned_fetch.checkpoint.continuation import continued
from planned_fetch.checkpoint.state import Checkpoint, CheckpointMismatch
from planned_fetch.identity.description import Description
from planned_fetch.planning.growth import require_growth
from planned_fetch.planning.inputs.inventory import Inventory, label_of, sources_of
from planned_fetch.planning.inputs.mixture import Mixture, shares_of
from planned_fetch.planning.inputs.packed import Packed
from planned_fetch.planning.planner import Planner, planner_of
from planned_fetch.planning.restoring import Stock
from planned_fetch.planning.timeline import Timeline


def replanned(planner: Planner, **changes: Any) -> Planner:
    """The planner with another seed or batch size from the start."""
    timeline = planner._timeline
    settings = timeline.segments[0].settings
    if all(getattr(settings, name) == value for name, value in changes.items()):
        return planner
    return planner_of(Timeline.of(attrs.evolve(settings, **changes), *timeline.amendments))


def at_one_batch_size(planner: Planner, global_batch_size: int, seed: int) -> Planner:
    """Its order and amendments, with this batch size at every step."""
    timeline = planner._timeline
    settings = attrs.evolve(timeline.segments[0].settings, global_batch_size=global_batch_size, seed=seed)
    amendments = (attrs.evolve(each, global_batch_size=None) for each in timeline.amendments)
    return planner_of(Timeline.of(settings, *amendments))


def as_saved(planner: Planner, saved: Checkpoint) -> Planner:
    """The checkpoint's planner, with what that has only a digest of taken from this one."""
    return planner_of(Stock.of_timeline(planner._timeline).timeline(saved.history, saved.seed))


def amended_to_fit(planner: Planner, dataset: Any, saved: Checkpoint, current: Checkpoint) -> Planner:
    """A planner with the checkpoint's past, and from there on this planner's settings and future."""
    earlier = {name: own for change in saved.history.before(saved.step).all for name, own in change.identities.items()}

    def refusal(cause: Exception) -> CheckpointMismatch:
        return CheckpointMismatch(f"The plan cannot be amended to fit the checkpoint. {cause}")

    try:
        require_growth(dataset, earlier, current.history.all[-1].identities, trusted=False)
    except ValueError as error:
        raise refusal(error) from error
    history = continued(saved.history, current.history, saved.step)
    return planner_of(Stock.of_timeline(planner._timeline).timeline(history, planner.seed, refusal))


def require_made_for(planner: Planner, dataset: Any, identity: Callable[[], Description]) -> None:
    """Refuse a dataset other than the planner's latest."""
    inventories = [segment.settings.inventory for segment in planner._timeline.segments]
    differences = list(itertools.islice(_differences(inventories, dataset, identity), 8))
    if not differences:
        return
    listing = "; ".join(
        f"{name} is {planned!s:.200} for the planner and {found!s:.200} for the loader"
        for name, planned, found in differences
    )
    if len({inventory.identity for inventory in inventories}) > 1:
        remedy = "Give the loader the dataset of the planner's last amendment."
    elif isinstance(dataset, Mixture | Packed):
        remedy = "Make the planner from the loader's dataset."
    else:
        remedy = "Make the planner from the loader's dataset, or from its length."
    raise ValueError(f"The planner was made for another dataset: {listing}. {remedy}")


def _differences(
    inventories: list[Inventory], dataset: Any, identity: Callable[[], Description]
) -> Iterator[tuple[str, Any, Any]]:
    parts, sources = inventories[-1].parts, sources_of(dataset)
    if parts.keys() != sources.keys():
        yield "the list of sources", list(filter(None, parts)), list(filter(None, sources))
        return
    for name, part in parts.items():
        source, suffix = sources[name], f" of {label_of(name)}" if name else ""
        # A source that the planner knows only by its length fits any of that length.
        found = Description.of(length=len(source))
        if len(part.identity.fields) > 1:
            found = dataset._identities[name] if name else identity()
        yield from ((field + suffix, *values) for field, values in part.identity.differences(found).items())
        planned = (part.rule, part.lengths.digest) if part.rule and part.lengths else None
        if planned != (packing := (source._rule, source._lengths.digest) if isinstance(source, Packed) else None):
            yield f"the packing{suffix}", planned, packing
    if isinstance(dataset, Mixture) and shares_of(dataset.weights) not in (each.weights for each in inventories):
        yield "weights", inventories[-1].weights, dataset.weights
