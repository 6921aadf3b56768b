"""Carrying out one task: read, retry, replace, transform, collate. The same code under every executor."""

import functools
import time
import traceback
from typing import Any

import numpy as np

from planned_fetch.planning.hashing import Words, hash_of
from planned_fetch.sources.prestacking import Prestacker
from planned_fetch.sources.routing import Route, Style, routes
from planned_fetch.workers.board import Desk
from planned_fetch.workers.reader import Reader
from planned_fetch.workers.seeding import Purpose, Seeds, hash_keys, seeds_for_all, seeds_for_each
from planned_fetch.workers.tasks import Failed, Replacement, Stage, Task

_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 10.0
_MAX_SUBSTITUTES = 16
_LASTING_IO_ERRORS = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


def failure(task_id: int, place: int, error: BaseException) -> Failed:
    return Failed(task_id, place, error, "".join(traceback.format_exception(error)))


def _is_transient(error: Exception) -> bool:
    # Pillow reports a file that is no image as an OSError.
    lasting = isinstance(error, _LASTING_IO_ERRORS) or type(error).__name__ == "UnidentifiedImageError"
    return isinstance(error, OSError) and not lasting


class Job:
    """Call `begin`, then `read` for each of its parts, in any order or at once, then `finish`.

    The user's errors are not raised. They end up in `failed`, where the earliest key's wins.
    """

    def __init__(self, reader: Reader, task: Task) -> None:
        self.task = task
        self.memory = reader.new_memory()
        self.replacements: list[Replacement] = []
        self._reader, self._recipe = reader, reader.recipe
        self._samples: list[Any] = [None] * len(task.indices)
        # What a source has collated itself. The samples then hold only the keys that are left to finish.
        self._collated: dict[str, Any] | None = None
        self._failures: list[Failed] = []
        self._prestacker = None
        if task.collate and reader.can_prestack:
            self._prestacker = Prestacker(len(task.indices), self.memory.allocate)

    @property
    def failed(self) -> Failed | None:
        return min(self._failures, key=lambda failed: failed.place, default=None)

    def begin(self, desk: Desk) -> list[Route]:
        """Run the epoch's hooks if they are due, and return the parts: one for each dataset involved."""
        task = self.task
        try:
            if self._reader.needs_hooks_for(task.epoch):
                desk.show(task.id, Stage.EPOCH_HOOKS)
                self._reader.run_hooks(task.epoch)
            desk.show(task.id, Stage.BULK_READ)
            return list(routes(self._recipe.dataset, range(len(task.indices)), task.indices.tolist()))
        except Exception as error:
            self._failures.append(failure(task.id, desk.place, error))
            return []

    def read(self, part: Route, desk: Desk) -> None:
        if self._failures and self._failures[0].place < part.positions[0]:
            return
        if part.style is Style.ONE_BY_ONE:
            return self._read_each(part, desk)
        if self.task.careful and len(part.positions) > 1:
            # Only so that a key which kills or hangs the worker does it with its name on the board.
            for single in part.singly():
                self._attempt(single, desk)
        if failed := self._attempt(part, desk):
            self._recover(part, failed, desk)

    def finish(self, desk: Desk) -> Any:
        """The batch, or the samples. Meaningless if `failed` is set afterwards."""
        if self._collated is not None and not self._samples:
            return self._collated
        if self._failures or not self.task.collate:
            return self._samples
        desk.show(self.task.id, Stage.COLLATING)
        try:
            if self._recipe.collate_fn is not None:
                self._reader.seed(seeds_for_all(self._key_hashes, Purpose.COLLATE))
                return self._recipe.collate_fn(self._samples)
            samples = self._prestacker.ready_to_collate(self._samples) if self._prestacker else self._samples
            batch = self._reader.collate(samples, self.memory.allocate)
            return batch if self._collated is None else self._collated | batch
        except Exception as error:
            self._failures.append(failure(self.task.id, Stage.COLLATING, error))
            return None

    def _read_each(self, part: Route, desk: Desk) -> None:
        """The loop that most samples go through: `_load`, without its set-up for each."""
        dataset, seed, seeds, task_id = part.dataset, self._reader.seed, self._read_seeds, self.task.id
        show, keep = desk.show, self._keep
        for position, index in zip(part.positions, part.indices, strict=True):
            if not show(task_id, position):
                return
            try:
                seed(seeds[position])
                keep(dataset[index], position)
            except Exception as error:
                single = Route(dataset, part.style, (position,), (index,))
                if failed := self._retry(single, error, desk):
                    self._recover(single, failed, desk)
                if self._failures:
                    return

    def _attempt(self, part: Route, desk: Desk) -> Failed | None:
        try:
            self._load(part, desk)
        except Exception as error:
            return self._retry(part, error, desk)
        return None

    def _retry(self, part: Route, error: Exception, desk: Desk) -> Failed | None:
        """Load again while the error is transient. Every try is seeded afresh, so it leaves no trace."""
        for retries in range(self._recipe.io_retries):
            if not _is_transient(error):
                break
            time.sleep(min(_FIRST_BACKOFF_S * 2**retries, _MAX_BACKOFF_S))
            try:
                self._load(part, desk)
                return None
            except Exception as next_error:
                error = next_error
        return failure(self.task.id, desk.place, error)

    def _load(self, part: Route, desk: Desk) -> None:
        dataset, style, positions, indices = part
        seed = self._reader.seed
        desk.show(self.task.id, positions[0] if len(positions) == 1 else Stage.BULK_READ)
        finish, self._collated = None, None
        if style is Style.ONE_BY_ONE:
            seed(self._read_seeds[positions[0]])
            samples = [dataset[indices[0]]]
        elif style is Style.GETITEMS:
            seed(seeds_for_all(self._key_hashes[list(positions)], Purpose.BULK_READ))
            samples = dataset.__getitems__(list(indices))
            if self._takes_as_is(part, samples):
                return
        elif self._wants_plain_batch(part) and (apart := dataset._keys_to_finish) is not None:
            batch = self._collated = dataset._read_batch(self._source_indices(part), apart)
            if not apart:
                self._samples = []
                return
            samples = [dict(zip(apart, values, strict=True)) for values in zip(*map(batch.get, apart), strict=True)]
            finish = dataset._finish
        else:
            samples, finish = dataset._read_samples(self._source_indices(part)), dataset._finish
        for position, sample in zip(positions, samples, strict=True):
            desk.show(self.task.id, position)
            if finish is not None:
                seed(self._read_seeds[position])
                sample = finish(sample)
            self._keep(sample, position)

    def _keep(self, sample: Any, position: int) -> None:
        if self._recipe.transform is not None:
            self._reader.seed(self._transform_seeds[position])
            sample = self._recipe.transform(sample)
        if self._prestacker is not None:
            sample = self._prestacker.place(sample, position)
            if self._prestacker.is_idle:
                self._prestacker = None
        self._samples[position] = sample

    def _is_whole_batch(self, part: Route) -> bool:
        return self.task.collate and self._recipe.transform is None and len(part.positions) == len(self.task.indices)

    def _wants_plain_batch(self, part: Route) -> bool:
        return self._recipe.collate_fn is None and self._is_whole_batch(part)

    def _takes_as_is(self, part: Route, samples: Any) -> bool:
        """As under torch, `__getitems__` may hand the user's own `collate_fn` a ready batch of any type."""
        if self._recipe.collate_fn is not None and self._is_whole_batch(part):
            self._samples = samples
            return True
        if isinstance(samples, dict) or len(samples) != len(part.positions):
            raise TypeError(
                f"{type(part.dataset).__name__}.__getitems__ must return one sample for each of the "
                f"{len(part.positions)} indices, but gave a {type(samples).__name__} of {len(samples)}."
            )
        return False

    def _source_indices(self, part: Route) -> Any:
        # The loader has checked its own indices; a Subset's may be negative or out of range.
        if part.dataset is self._recipe.dataset:
            return np.array(part.indices, np.int64)
        return part.dataset._checked(part.indices)

    def _recover(self, part: Route, failed: Failed, desk: Desk) -> None:
        """Find the keys at fault, and replace them if that was asked for."""
        if len(part.positions) == 1:
            if not (self._recipe.replaces_errors and self._replace(part.positions[0], failed, desk)):
                self._failures.append(failed)
            return
        if failed.place >= 0 and not self._recipe.replaces_errors:
            self._failures.append(failed)
            return
        found_a_bad_key = False
        for single in part.singly():
            if not self._failures and (failed_alone := self._attempt(single, desk)):
                found_a_bad_key = True
                self._recover(single, failed_alone, desk)
        # Read one by one, the samples were seeded otherwise than a run without the error seeds them.
        if not found_a_bad_key:
            self._failures.append(failed)

    def _replace(self, position: int, failed: Failed, desk: Desk) -> bool:
        """Load another sample, chosen from the failed key alone, with the failed key's randomness."""
        length, own_index = len(self._recipe.dataset), int(self.task.indices[position])
        for number in range(_MAX_SUBSTITUTES if length > 1 else 0):
            distance = hash_of(int(self._key_hashes[position]), Purpose.SUBSTITUTE, number) % (length - 1)
            index = (own_index + 1 + distance) % length
            (substitute,) = routes(self._recipe.dataset, [position], [index])
            if self._attempt(substitute, desk) is None:
                reason = f"{type(failed.cause).__name__}: {failed.cause}"
                self.replacements.append(Replacement(position, index, reason))
                return True
        return False

    @functools.cached_property
    def _key_hashes(self) -> Words:
        return hash_keys(self._recipe.seed, self.task.salt, self.task.indices, self.task.draws)

    @functools.cached_property
    def _read_seeds(self) -> list[Seeds]:
        return seeds_for_each(self._key_hashes, Purpose.READ)

    @functools.cached_property
    def _transform_seeds(self) -> list[Seeds]:
        return seeds_for_each(self._key_hashes, Purpose.TRANSFORM)
