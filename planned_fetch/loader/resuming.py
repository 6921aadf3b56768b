"""With which planner, and in which epoch, a checkpoint goes on."""

import itertools
import logging
from typing import Any

from planned_fetch.checkpoint.history import History
from planned_fetch.checkpoint.refusal import call_of, calls_of, can_be_amended, require_same_run, shares_past
from planned_fetch.checkpoint.state import Checkpoint, CheckpointMismatch
from planned_fetch.planning.fitting import amended_to_fit
from planned_fetch.planning.planner import Planner

logger = logging.getLogger("planned_fetch")


def planner_for(
    saved: Checkpoint, current: Checkpoint, planner: Planner | None, dataset: Any, amends: bool
) -> Planner | None:
    """`current` is a checkpoint of `planner`. Raises `CheckpointMismatch` if none will do."""
    if planner is None or not amends or shares_past(saved, current) or not can_be_amended(saved, current):
        require_same_run(saved, current)
        _warn_of_dropped_amendments(saved, current.history)
        return planner
    amended = amended_to_fit(planner, dataset, saved, current)
    history = amended._timeline.history
    logger.warning("To fit the checkpoint at step %d, the plan is now planner%s.", saved.step, calls_of(history))
    _warn_of_dropped_amendments(saved, history)
    if skips := [change.at_step for change in history.changes if change.skip_steps and change.at_step >= saved.step]:
        logger.warning(
            "The skip_steps at step %d passes over the steps of this amended plan, which may hold other samples than "
            "you meant. exclude= names samples, whatever the plan.",
            skips[0],
        )
    return amended


def _warn_of_dropped_amendments(saved: Checkpoint, history: History) -> None:
    """Its future may be left, but hardly by intent if that was to keep samples away."""
    excluded, skips = history.exclusions, history.skips
    for before, change in itertools.pairwise(saved.history.all):
        if not excluded.issuperset(change.exclude) or (
            change.skip_steps and (change.at_step, change.skip_steps) not in skips
        ):
            logger.warning("The checkpoint's planner was yet to %s, and this one will not.", call_of(before, change))


def epoch_for(saved: Checkpoint, planner: Planner | None) -> int:
    if planner is None:
        return saved.epoch
    steps = planner.steps(saved.epoch)
    if steps.start <= saved.step <= steps.stop:
        return saved.epoch
    if any(change.at_step == saved.step for change in saved.history.changes):
        # Its own planner had ended an epoch early there, by an amendment that this one need not have.
        return planner.plan(saved.step).epoch
    raise CheckpointMismatch(
        f"The checkpoint is damaged: its step {saved.step} is not in its epoch {saved.epoch}, which runs from "
        f"step {steps.start} to {steps.stop}. To go to another step, load it unchanged and call seek()."
    )
