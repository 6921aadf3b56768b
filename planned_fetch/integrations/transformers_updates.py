"""How many optimizer steps a `PlannedTrainer` takes in epochs that amendments have made unequal."""

import itertools
import math

import attrs

from planned_fetch.integrations.harness import Harness


@attrs.frozen
class Updates:
    """The optimizer's steps: one after every `accumulated` batches of an epoch, and one at its end."""

    _harness: Harness
    _accumulated: int

    def in_epoch(self, epoch: int) -> int:
        return -(-self._harness.batches_in(epoch) // self._accumulated)

    def in_first(self, epochs: float) -> int:
        whole = math.floor(epochs)
        last = self.in_epoch(whole)
        # Not `(epochs - whole) * last`, which rounds up where Transformers' product does not, as for 1.1 epochs of 10.
        return sum(map(self.in_epoch, range(whole))) + math.ceil(epochs * last) - whole * last

    def epochs_for(self, count: int) -> int:
        totals = itertools.accumulate(map(self.in_epoch, itertools.count()), initial=0)
        return next(epochs for epochs, total in enumerate(totals) if total >= count)
