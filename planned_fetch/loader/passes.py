"""The iterator of one pass."""

import sys
from collections.abc import Iterator
from typing import Any

from planned_fetch.loader.run import Run


class Pass(Iterator[Any]):
    """Not a generator, which an error would end: here `next()` after a `FetchError` tries the step again."""

    # On the class, since __del__ runs even if Ctrl-C cuts __init__ short.
    _number: int | None = None
    _is_over = False

    def __init__(self, run: Run) -> None:
        self._run = run

    def __len__(self) -> int:
        return self._run.batches_per_epoch

    def __next__(self) -> Any:
        run, cursor = self._run, self._run.cursor
        if self._is_over:
            raise StopIteration
        if self._number is None:
            _refuse_rays_wrapper(sys._getframe(1).f_globals.get("__name__"))
            self._number = run.begin_pass()
            self._epoch = cursor.epoch
        elif not cursor.reopen(self._number):
            raise RuntimeError(
                "Another pass over this loader has begun, and took batches from this one. A loader has one "
                "position: use a second loader, or fetch_samples, to look at samples inside a loop."
            )
        if cursor.epoch == self._epoch:
            if not cursor.is_at_epoch_end:
                try:
                    return run.next_batch(self._epoch)
                except BaseException:
                    # The error has most likely left the loop, and its traceback may keep this object for long.
                    cursor.end_pass()
                    raise
            cursor.mark_used()
        self._is_over = True
        run.end_pass(self._number)
        raise StopIteration

    def __del__(self) -> None:
        # After a `break`, this is the only sign that the loop has been left.
        if self._number is not None and not self._is_over:
            self._run.end_pass(self._number)


def _refuse_rays_wrapper(calling_module: str | None) -> None:
    """By its module, since that wrapper asks nothing of a loader but batches."""
    if calling_module == "ray.train.torch.train_loop_utils":
        raise TypeError(
            "Ray's prepare_data_loader takes a batch ahead of the trainer, so a resume would skip that batch. "
            "Use planned_fetch.integrations.ray.prepare_loader, and the loader's device=."
        )
