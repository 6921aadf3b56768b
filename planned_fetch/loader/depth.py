"""How many batches may be in flight."""

import math

import attrs

_DEFAULT_BYTES_PER_WORKER = 2**28
# A deep window of large batches is slower than a shallow one: none of it is in the processor's cache.
_LEARNT_BYTES_PER_READER = 2**25
# Adapting stops at this many tasks a worker, or samples a reader: enough to ride out a sample that takes
# some tens of times as long as the others.
_MAX_TASKS_PER_WORKER = 32
_MAX_SAMPLES_PER_READER = 64


@attrs.define(kw_only=True)
class Depth:
    """Fixed by `prefetch_factor`, or else deepened whenever the trainer waits while a reader is idle."""

    worker_count: int
    reader_count: int
    prefetch_factor: int | None
    prefetch_bytes: int | None
    _learnt: int = 0

    def marks(self, batch_size: int, batch_bytes: int | None, are_frequent: bool) -> tuple[int, int]:
        """At how many batches in flight to ask for more, and up to how many.

        `batch_bytes` is None until a batch has been seen.
        """
        allowed = self._allowed(batch_size, batch_bytes)
        # Tasks cost the trainer half as much when they are planned and sent several at a time.
        together = allowed // 4 if are_frequent and self.prefetch_factor is None else 1
        return allowed - max(together, 1), allowed

    def _allowed(self, batch_size: int, batch_bytes: int | None) -> int:
        one_round = max(self.worker_count, math.ceil(self.reader_count / batch_size))
        batches = 2 * one_round if self.prefetch_factor is None else self.prefetch_factor * self.worker_count
        if batch_bytes is None:
            return min(batches, one_round if self.prefetch_bytes is None else 1)
        batch_bytes = max(batch_bytes, 1)
        if self.prefetch_bytes is not None:
            return max(1, min(max(batches, self._learnt), self.prefetch_bytes // batch_bytes))
        affordable = self.worker_count * max(1, _DEFAULT_BYTES_PER_WORKER // batch_bytes)
        learnt = min(self._learnt, self.reader_count * _LEARNT_BYTES_PER_READER // batch_bytes)
        return min(max(batches, learnt), affordable)

    def deepen(self, in_flight: int, batch_size: int) -> None:
        ceiling = max(
            _MAX_TASKS_PER_WORKER * self.worker_count,
            _MAX_SAMPLES_PER_READER * self.reader_count // batch_size,
            2 * self.reader_count,  # A dataset that reads in bulk keeps one reader busy with each task.
        )
        self._learnt = max(self._learnt, min(ceiling, in_flight + 1 + in_flight // 4))
