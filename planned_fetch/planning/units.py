"""Keys as columns. A *unit* is what a batch size counts: a sample, or a pack."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from planned_fetch.planning.keys import Indices, SampleKey


class Units(NamedTuple):
    """Each column has an entry for each key. A stage that is not in use leaves its column out."""

    indices: Indices
    draws: Indices
    sources: npt.NDArray[np.object_] | None = None
    pieces: Indices | None = None
    # Whether the key is the first of its pack.
    opens: npt.NDArray[np.bool_] | None = None
    lengths: Indices | None = None
    # From 0 to 1, and the same for all keys of a block.
    lanes: npt.NDArray[np.float64] | None = None
    costs: npt.NDArray[np.float64] | None = None

    @classmethod
    def joined(cls, parts: Sequence["Units"]) -> "Units":
        if len(parts) == 1:
            return parts[0]
        return cls._make(None if column[0] is None else np.concatenate(column) for column in zip(*parts, strict=True))

    @property
    def unit_count(self) -> int:
        return len(self.indices) if self.opens is None else int(np.count_nonzero(self.opens))

    def bounds(self) -> Indices:
        """Each unit's first key, and then the number of keys."""
        return np.arange(len(self.indices) + 1) if self.opens is None else np.flatnonzero(np.append(self.opens, True))

    def take_keys(self, where: Any) -> "Units":
        columns: Any = self
        return Units._make([None if column is None else column[where] for column in columns])

    def take(self, units: Indices | slice) -> "Units":
        if self.opens is None:
            return self.take_keys(units)
        bounds = self.bounds()
        return self.take_keys(concatenated_ranges(bounds[:-1][units], np.diff(bounds)[units]))

    def keeping(self, kept: npt.NDArray[np.bool_]) -> "Units":
        """Only these keys. A pack that loses all of its own is gone."""
        rest = self.take_keys(kept)
        return rest if self.opens is None else rest._replace(opens=np.diff(self.opens.cumsum()[kept], prepend=0) > 0)

    def sample_keys(self) -> Iterator[SampleKey]:
        columns = [self.indices.tolist(), self.draws.tolist()]
        if self.sources is not None or self.pieces is not None:
            columns.append([""] * len(self.indices) if self.sources is None else self.sources.tolist())
        if self.pieces is not None:
            columns.append(self.pieces.tolist())
        return map(SampleKey, *columns)

    def has_same_keys(self, other: "Units") -> bool:
        if self.indices.tobytes() != other.indices.tobytes() or self.draws.tobytes() != other.draws.tobytes():
            return False
        are_plain = all(column is None for column in (self.sources, self.pieces, other.sources, other.pieces))
        return are_plain or list(self.sample_keys()) == list(other.sample_keys())


def concatenated_ranges(starts: Indices, counts: Indices) -> Indices:
    """`range(start, start + count)` for each pair, one after another."""
    offsets: Indices = np.repeat(starts - (counts.cumsum() - counts), counts)
    return offsets + np.arange(len(offsets))


def as_array(positions: range) -> Indices:
    # np.arange sizes its result in floats, which go wrong past 2**53.
    return np.arange(len(positions), dtype=np.int64) * positions.step + positions.start
