"""What a loader asks of its planner, besides plans."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from planned_fetch.checkpoint.state import Checkpoint, CheckpointMismatch
from planned_fetch.identity.description import Description
from planned_fetch.planning.amendments import require_growth
from planned_fetch.planning.inputs.inventory import label_of, sources_of
from planned_fetch.planning.inputs.mixture import Mixture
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
    history = saved.history.continued_by(current.history, saved.step)
    earlier = {
        name: own for change in saved.history.before(saved.step).all for name, own in _each(change.dataset).items()
    }
    try:
        require_growth(dataset, earlier, _each(current.dataset), trusted=False)
    except ValueError as error:
        raise CheckpointMismatch(str(error)) from error
    return planner_of(Stock.of_timeline(planner._timeline).timeline(history, planner.seed))


def require_made_for(planner: Planner, dataset: Any, identity: Callable[[], Description]) -> None:
    """Refuse a dataset other than the planner's latest. A source known only by its length fits any of that length."""
    inventories = [segment.settings.inventory for segment in planner._timeline.segments]
    parts, sources = inventories[-1].parts, sources_of(dataset)
    differences: dict[str, tuple[Any, Any]] = {}
    if parts.keys() != sources.keys():
        differences["the list of sources"] = [name for name in parts if name], [name for name in sources if name]
    for name, part in () if differences else parts.items():
        source, planned = sources[name], part.identity
        own = dataset._identities[name] if name else Description.of(length=len(dataset))
        found = Description.of(length=own.get("length")) if len(planned.fields) == 1 else own if name else identity()
        if part.rule:
            planned = planned.including(packing=_packing(part.rule, part.lengths))
        if isinstance(source, Packed):
            found = found.including(packing=_packing(source._rule, source._lengths))
        suffix = f" of {label_of(name)}" if name else ""
        differences |= {field + suffix: values for field, values in planned.differences(found).items()}
    if (
        not differences
        and isinstance(dataset, Mixture)
        and all(each.weights != dataset.weights for each in inventories)
    ):
        differences["weights"] = inventories[-1].weights, dataset.weights
    if differences:
        listing = "; ".join(
            f"{name} is {planned!s:.200} for the planner and {found!s:.200} for the loader"
            for name, (planned, found) in list(differences.items())[:8]
        )
        remedy = "Give the loader the dataset of the planner's last amendment."
        if len({inventory.identity for inventory in inventories}) == 1:
            remedy = "Make the planner from the loader's dataset" + (", or from its length." if "" in sources else ".")
        raise ValueError(f"The planner was made for another dataset: {listing}. {remedy}")


def _packing(rule: Any, lengths: Any) -> str:
    return f"{rule.capacity} {rule.oversized[:5]} {lengths.digest[:9]}"


def _each(dataset: Description) -> dict[str, Description]:
    return dataset.sources() or {"": dataset}
