"""What a loader asks of its planner, besides plans."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from planned_fetch.checkpoint.continuation import continued
from planned_fetch.checkpoint.state import Checkpoint, CheckpointMismatch
from planned_fetch.identity.description import Description
from planned_fetch.planning.growth import require_growth
from planned_fetch.planning.inputs.inventory import Inventory, label_of, sources_of
from planned_fetch.planning.inputs.mixture import Mixture, shares_of
from planned_fetch.planning.inputs.packed import Packed
from planned_fetch.planning.inputs.settings import Settings
from planned_fetch.planning.keys import Indices
from planned_fetch.planning.planner import Planner, planner_of
from planned_fetch.planning.restoring import Stock
from planned_fetch.planning.timeline import Timeline
from planned_fetch.planning.units import Units


def settings_at(planner: Planner, step: int) -> Settings:
    return planner._timeline.at(step).settings


def units_per_epoch(planner: Planner, step: int) -> int:
    """Those that a whole epoch has under the settings at this step, with any that `drop_last` drops."""
    return planner._timeline.at(step).stream.size


def exclusions_of(planner: Planner) -> tuple[tuple[int, Mapping[str, Indices]], ...]:
    return tuple((each.at_step, each.exclude) for each in planner._timeline.amendments if each.exclude)


def describe_settings(planner: Planner | None) -> Description:
    """The `plan` of a checkpoint."""
    return Description.of(planner="none") if planner is None else planner._description


def replanned(planner: Planner, **changes: Any) -> Planner:
    """The planner with another seed or batch size from the start."""
    timeline = planner._timeline
    settings = timeline.segments[0].settings
    if all(getattr(settings, name) == value for name, value in changes.items()):
        return planner
    return planner_of(Timeline.of(attrs.evolve(settings, **changes), *timeline.amendments))


def epochs_of(planner: Planner, keys: Units) -> Indices:
    """The epochs in which the planner makes these draws."""
    if keys.sources is not None:
        steps = map(planner._timeline.step_of, keys.sample_keys())
        return np.array([0 if step is None else planner.plan(step).epoch for step in steps], np.int64)
    sampling = settings_at(planner, 0).sampling
    return keys.draws // sampling.count if sampling else keys.draws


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
