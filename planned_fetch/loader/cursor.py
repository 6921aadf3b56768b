"""Where a run stands, and the rules by which passes, `set_epoch`, `seek` and checkpoints move it."""

import logging
import warnings

from planned_fetch.checkpoint import CheckpointMismatch
from planned_fetch.planning.planner import Planner

logger = logging.getLogger("planned_fetch")


class Cursor:
    """A resumed loop does what the uninterrupted one would have done from the same line.

    So after an epoch's last batch the epoch stays the same for as long as its pass is open.
    """

    def __init__(self, planner: Planner | None) -> None:
        self.step = 0
        self.has_moved = False
        self._planner = planner
        self._epoch = 0
        self._open_pass: int | None = None
        self._pass_count = 0
        # Restored or sought, and not used yet.
        self._is_placed = False
        self._resumed_epoch: int | None = None

    @property
    def epoch(self) -> int:
        return self._epoch + (self.is_at_epoch_end and not self._is_placed and not self.is_in_pass)

    @property
    def is_in_pass(self) -> bool:
        return self._open_pass is not None

    @property
    def is_at_epoch_end(self) -> bool:
        return self._planner is not None and self.step == (self._epoch + 1) * self._planner.steps_per_epoch

    def begin_pass(self) -> int:
        """Returns the pass's number. An earlier pass that is still open ends here."""
        self._open_pass = None
        self._epoch = self.epoch
        self._pass_count += 1
        self._open_pass = self._pass_count
        return self._pass_count

    def is_open(self, pass_number: int) -> bool:
        return self._open_pass == pass_number

    def end_pass(self) -> None:
        self._open_pass = None

    def mark_used(self) -> None:
        self._is_placed = False

    def advance(self, delivered_epoch: int) -> None:
        self.step += 1
        self._epoch = delivered_epoch
        self._is_placed = False
        self.has_moved = True

    def set_epoch(self, epoch: int) -> None:
        if self._is_placed and epoch == self._epoch:
            return
        if self._is_placed and epoch < self._epoch:
            raise ValueError(
                f"set_epoch({epoch}) would go back behind the restored position, step {self.step} in epoch "
                f"{self._epoch}, and repeat samples. Start the loop at loader.epoch, as in "
                "`for epoch in range(loader.epoch, epochs)`, or call seek() to go back on purpose."
            )
        if self._planner is not None:
            self._announce_jump(epoch, self._planner.steps(self._epoch))
            self.step = self._planner.steps(epoch).start
        self._epoch, self._is_placed, self._resumed_epoch = epoch, False, None

    def _announce_jump(self, epoch: int, current: range) -> None:
        if not current.start < self.step < current.stop:
            return
        if epoch == self._epoch == self._resumed_epoch:
            warnings.warn(
                f"set_epoch({epoch}) rewinds a resumed epoch from step {self.step} to step {current.start}, "
                "so its samples will repeat. Call seek() to do that on purpose.",
                stacklevel=4,
            )
        elif self._is_placed:
            logger.warning(
                "set_epoch(%d) passes over steps %d to %d, the rest of the restored epoch %d.",
                *(epoch, self.step, current.stop - 1, self._epoch),
            )

    def seek(self, step: int) -> None:
        if self._planner is not None:
            self._epoch, self._is_placed = self._planner.plan(step).epoch, True
        self.step, self.has_moved, self._resumed_epoch = step, True, None

    def restore(self, step: int, epoch: int) -> None:
        if self._planner is not None:
            steps = self._planner.steps(epoch)
            if not steps.start <= step <= steps.stop:
                raise CheckpointMismatch(
                    f"The checkpoint is damaged: its step {step} is not in its epoch {epoch}, which runs from "
                    f"step {steps.start} to {steps.stop}. To go to another step, load it unchanged and call seek()."
                )
        self.step, self._epoch, self._resumed_epoch = step, epoch, epoch
        self._is_placed, self.has_moved = True, False
