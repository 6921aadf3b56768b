"""The lengths of a loader's epochs, which amendments make unequal."""

import itertools
import math

import attrs

from planned_fetch.loader.loader import PlannedSampleLoader
from planned_fetch.planning.inquiries import settings_at


def steps_of(loader: PlannedSampleLoader, epoch: int) -> range:
    return loader._run.required_planner().steps(epoch)


def batches_in(loader: PlannedSampleLoader, epoch: int) -> int:
    return len(steps_of(loader, epoch)) * loader._run.micro_batches


def batches_delivered_in(loader: PlannedSampleLoader, epoch: int) -> int:
    """Counted from the start of that epoch, even if the loader is in another."""
    run = loader._run
    return (loader.step - steps_of(loader, epoch).start) * run.micro_batches + run.cursor.micro_batches_done


def amended_steps(loader: PlannedSampleLoader) -> list[int]:
    return [change.at_step for change in loader._run.checkpoint().history.changes]


def units_in(loader: PlannedSampleLoader, epoch: int) -> int:
    """The samples, or packs, of an epoch that has steps. Only its last can be short."""
    planner, steps = loader._run.required_planner(), steps_of(loader, epoch)
    cuts = sorted({steps[0], steps[-1], *(step for step in amended_steps(loader) if step in steps)})
    runs = itertools.pairwise(cuts)
    in_full_steps = sum((stop - start) * settings_at(planner, start).global_batch_size for start, stop in runs)
    return in_full_steps + planner.plan(steps[-1])._totals.units


@attrs.frozen
class Updates:
    """The optimizer's steps: one after every `accumulated` batches of an epoch, and one at its end."""

    _loader: PlannedSampleLoader
    _accumulated: int

    def in_epoch(self, epoch: int) -> int:
        return -(-batches_in(self._loader, epoch) // self._accumulated)

    def in_first(self, epochs: float) -> int:
        whole = math.floor(epochs)
        last = self.in_epoch(whole)
        # Not `(epochs - whole) * last`, which rounds up where Transformers' product does not, as for 1.1 epochs of 10.
        return sum(map(self.in_epoch, range(whole))) + math.ceil(epochs * last) - whole * last

    def epochs_for(self, count: int) -> int:
        totals = itertools.accumulate(map(self.in_epoch, itertools.count()), initial=0)
        return next(epochs for epochs, total in enumerate(totals) if total >= count)
