"""What trainers find when they look for torch's `sampler` and `batch_sampler` on a loader."""

from typing import NoReturn

from planned_fetch.arguments import integer_in
from planned_fetch.loader.cursor import Cursor


class SamplerStandIn:
    """It passes `set_epoch` on. It refuses to be iterated, since a stock loader built on it would bypass us."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def set_epoch(self, epoch: int) -> None:
        self._cursor.set_epoch(integer_in(epoch, "epoch", 0))

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A planned_fetch loader cannot be rebuilt from its sampler, as skip_first_batches() and some trainers "
            "do: the copy would lose its seeds and its position. Iterate the loader itself, after "
            "load_state_dict() or seek()."
        )
