"""With which planner, and in which epoch, a checkpoint goes on."""

import logging
from typing import Any

import attrs

from planned_fetch.checkpoint.refusal import calls_of, can_be_amended, require_same_run, shares_past
from planned_fetch.checkpoint.state import Checkpoint, CheckpointMismatch
from planned_fetch.planning.fitting import amended_to_fit, replanned
from planned_fetch.planning.planner import Planner

logger = logging.getLogger("planned_fetch")


def planner_for(
    saved: Checkpoint, current: Checkpoint, planner: Planner | None, dataset: Any, *, takes_seed: bool, amends: bool
) -> Planner | None:
    """Raises `CheckpointMismatch` if there is none."""
    if takes_seed and planner is not None:
        current, planner = attrs.evolve(current, seed=saved.seed), replanned(planner, seed=saved.seed)
    if planner is None or not amends or shares_past(saved, current) or not can_be_amended(saved, current):
        require_same_run(saved, current)
        return planner
    amended = amended_to_fit(planner, dataset, saved, current)
    logger.warning(
        "To fit the checkpoint at step %d, the plan is now planner%s.", saved.step, calls_of(amended._timeline.history)
    )
    return amended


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
