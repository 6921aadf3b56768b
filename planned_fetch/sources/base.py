"""What our own datasets offer beyond `__getitem__`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from planned_fetch.arguments import integer
from planned_fetch.identity.description import Description
from planned_fetch.planning.keys import Indices
from planned_fetch.sources.meter import Meter
from planned_fetch.sources.outlook import Outlook


class Source(Dataset[Any], ABC):
    """A map-style dataset that reads in bulk and keeps the user's code apart from its reads.

    That split lets the loader read a whole batch at once and still seed the user's code per sample.
    Every method may be called from several threads at once, and an instance can be pickled.
    """

    identity: Description
    fork_safe: bool = True
    _meter: Meter | None = None
    # Equal for the sources that share one bound on their cache.
    _cache_place: str | None = None
    # The user's per-sample code, applied to each result of `_read_samples`.
    _finish: Callable[[Any], Any] | None = None
    # The keys of a sample that `_finish` looks at and replaces. None if it needs the whole sample.
    _keys_to_finish: tuple[str, ...] | None = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _read_samples(self, indices: Indices) -> list[Any]:
        """Unfinished samples at valid indices. They share no memory with a cache or with each other."""

    @abstractmethod
    def _read_batch(self, indices: Indices, apart: Sequence[str] = ()) -> dict[str, Any]:
        """The same as `collate(self._read_samples(indices), keep_irregular=True)`, without the samples.

        The keys in `apart` are left uncollated, as a list of the samples' values.
        """

    @property
    def _is_in_memory(self) -> bool:
        """Whether every read is a copy from memory, so that the order and size of reads make no difference."""
        return False

    def _cache_need(self, outlook: Outlook) -> float:
        """About how many bytes of `_cache_place` this order uses at once."""
        return 0

    def _foresee(self, outlook: Outlook, step: int) -> None:
        """Called before each read of a planned step, in the process that reads it. Only a hint."""

    def _rest(self) -> None:
        """Stop reading ahead, until the next `_foresee`."""

    def _advice(self, outlook: Outlook) -> str | None:
        """What to change, if reading in this order will decode the same data over and over."""
        return None

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.__getitems__(range(len(self))[index])
        return self._finished([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        if type(self).__getitem__ is not Source.__getitem__:
            # A subclass changed what a sample is, and a bulk read would pass it by.
            return [self[index] for index in indices]
        return self._finished(indices)

    def _finished(self, indices: Iterable[int]) -> list[Any]:
        checked = self._checked(indices)
        samples = self._read_samples(checked) if len(checked) else []
        return samples if self._finish is None else [self._finish(sample) for sample in samples]

    def _checked(self, indices: Iterable[int]) -> Indices:
        """Valid indices. Negative ones count from the end."""
        length = len(self)
        numbers = [index if type(index) is int else integer(index, "An index") for index in indices]
        for index in (min(numbers), max(numbers)) if numbers else ():
            if not -length <= index < length:
                raise IndexError(f"Index {index} is out of range for a dataset of {length} samples.")
        return np.array(numbers, np.int64) % max(length, 1)
