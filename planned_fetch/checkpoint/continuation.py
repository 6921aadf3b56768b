"""A saved past, joined to another run's present and future."""

import attrs

from planned_fetch.checkpoint.history import Change, History
from planned_fetch.identity.description import split_field_name

_AMENDABLE = frozenset({"global_batch_size", "weight", "epoch_size", "lengths", "blocks"})


def can_continue(saved: History, current: History, step: int) -> bool:
    """Whether amendments could join them. A dataset that differs has yet to show that it only grew."""
    past, ours = saved.before(step), current.before(step)
    then, now = past.all[-1], ours.all[-1]
    kept_sources = then.identities.keys() & now.identities.keys()
    differing = map(split_field_name, then.settings.differences(now.settings))
    return (
        bool(kept_sources)
        and not _has_renamed_source(then, now)
        and all(name in _AMENDABLE for source, name in differing if not source or source in kept_sources)
        and ours.skips <= past.skips
    )


def continued(saved: History, current: History, step: int) -> History:
    """The saved past; at `step`, the current settings and whatever else was excluded by now; and the current future."""
    past, ours = saved.before(step), current.before(step)
    then, now = past.all[-1], attrs.evolve(ours.all[-1], at_step=step, skip_steps=0, exclude=())
    joints = [] if (then.settings, then.dataset) == (now.settings, now.dataset) else [now]
    already_excluded = past.exclusions
    for change in ours.changes:
        if exclude := tuple(own for own in change.exclude if own not in already_excluded and own[0] in now.identities):
            joints.append(attrs.evolve(now, exclude=exclude))
    return History(past.start, (*past.changes, *joints, *current.changes[len(ours.changes) :]))


def _has_renamed_source(then: Change, now: Change) -> bool:
    """Under its new name it would start again, and repeat its samples."""
    gone = {identity for name, identity in then.identities.items() if name not in now.identities}
    return any(identity in gone for name, identity in now.identities.items() if name not in then.identities)
