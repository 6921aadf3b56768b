"""Where a run stands, and the rules by which passes, `set_epoch`, `seek` and checkpoints move it."""

import logging
import warnings

from planned_fetch.arguments import integer_in
from planned_fetch.planning.planner import Planner

logger = logging.getLogger("planned_fetch")


class Cursor:
    """A resumed loop does what the uninterrupted one would have done from the same line.

    So after an epoch's last batch the epoch stays the same for as long as its pass is open.
    """

    def __init__(self, planner: Planner | None) -> None:
        self.step = 0
        # Those of `step` that are delivered. No checkpoint holds it, so a resume repeats the whole step.
        self.micro_batches_done = 0
        self.has_moved = False
        self.restarts_after_break = False
        self._planner = planner
        self._epoch = 0
        self._open_pass: int | None = None
        self._pass_count = 0
        # Restored or sought, and not used yet.
        self._is_placed = False
        self._resumed_epoch: int | None = None
        self._steps_of: tuple[int | None, range] = None, range(0)
        self._go_to_start_of(0)

    @property
    def epoch(self) -> int:
        return self._epoch + (self._open_pass is None and not self._is_placed and self.is_at_epoch_end)

    @property
    def is_in_pass(self) -> bool:
        return self._open_pass is not None

    @property
    def is_at_epoch_end(self) -> bool:
        return self._planner is not None and self.step == self._steps.stop

    @property
    def is_inside_epoch(self) -> bool:
        return self._steps.start < self.step < self._steps.stop or self.micro_batches_done > 0

    @property
    def _steps(self) -> range:
        """Those of `_epoch`, which is asked for at every batch."""
        if self._planner is not None and self._steps_of[0] != self._epoch:
            self._steps_of = self._epoch, self._planner.steps(self._epoch)
        return self._steps_of[1]

    def begin_pass(self) -> int:
        """Returns the pass's number. An earlier pass that is still open ends here."""
        self._open_pass = None
        self._epoch = self.epoch
        if self.restarts_after_break and not self._is_placed:
            if self.is_inside_epoch and self._epoch == self._resumed_epoch:
                warnings.warn(
                    f"This unshuffled DataLoader starts from the top after an unfinished pass, so it leaves its "
                    f"resumed position, step {self.step}. Load the checkpoint after looking at a batch, not before.",
                    stacklevel=4,
                )
            self._go_to_start_of(self._epoch)
        self._pass_count += 1
        self._open_pass = self._pass_count
        return self._pass_count

    def reopen(self, pass_number: int) -> bool:
        """Go on with a pass, which is possible unless a later one has begun."""
        if pass_number == self._pass_count:
            self._open_pass = pass_number
        return pass_number == self._pass_count

    def end_pass(self) -> None:
        self._open_pass = None

    def mark_used(self) -> None:
        self._is_placed = False

    def advance(self, epoch: int, micro_batches: int) -> None:
        """Count one batch of a step that is delivered in this many."""
        if self.micro_batches_done + 1 >= micro_batches:
            self.step, self.micro_batches_done = self.step + 1, 0
        else:
            self.micro_batches_done += 1
        self._epoch, self._is_placed, self.has_moved = epoch, False, True

    def replan(self, planner: Planner) -> None:
        """Follow a planner with other steps, which is possible only from the start of an epoch."""
        assert self._planner is not None
        if planner.global_batch_size == self._planner.global_batch_size:
            self._follow(planner)
            return
        if self._is_placed and self.step:
            raise RuntimeError("The loader was sharded after its position was restored. Shard it first.")
        epoch = self.epoch
        self._follow(planner)
        self._go_to_start_of(epoch)

    def _follow(self, planner: Planner | None) -> None:
        self._planner, self._steps_of = planner, (None, range(0))

    def _go_to_start_of(self, epoch: int) -> None:
        self._epoch, self._resumed_epoch = epoch, None
        if self._planner is not None:
            self.step, self.micro_batches_done = self._steps.start, 0
        # An epoch that an amendment skipped gets its own, empty pass, or the user's count of epochs would be off.
        self._is_placed = self._planner is not None and not self._steps

    def set_epoch(self, epoch: int) -> None:
        epoch = integer_in(epoch, "epoch", 0)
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
        self._go_to_start_of(epoch)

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
        self.step, self.micro_batches_done, self.has_moved, self._resumed_epoch = step, 0, True, None

    def restore(self, planner: Planner | None, step: int, epoch: int) -> None:
        self._follow(planner)
        self.step, self.micro_batches_done, self._epoch, self._resumed_epoch = step, 0, epoch, epoch
        self._is_placed, self.has_moved = True, False
