"""Epochs that are not simply every sample once: what torch's samplers ask for. A stored format."""

from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from planned_fetch.arguments import integer_in
from planned_fetch.identity.description import Description, canonical_integers, digest
from planned_fetch.planning.hashing import Domain, extend, hash_of
from planned_fetch.planning.keys import Indices
from planned_fetch.planning.permutation import Permutation


@attrs.frozen(kw_only=True)
class Sampling:
    """`count` draws an epoch from `choice_count` choices, which are dataset indices unless `_indices` maps them."""

    count: int
    choice_count: int
    shuffle: bool
    replacement: bool
    description: Description
    _indices: Indices | None = attrs.field(eq=False, repr=False)
    _cumulative_weights: npt.NDArray[np.float64] | None = attrs.field(eq=False, repr=False)

    @classmethod
    def of(
        cls,
        length: int,
        choices: Any,
        *,
        shuffle: bool,
        count: int | None = None,
        replacement: bool = False,
        weights: Any = None,
    ) -> "Sampling":
        """Draws from `choices`, a sequence of indices into a dataset of `length` samples."""
        if len(choices) == 0:
            raise ValueError("The sampler is empty: there is nothing to plan or fetch.")
        is_prefix = isinstance(choices, range) and choices == range(len(choices)) and len(choices) <= length
        indices = None if is_prefix else _valid_indices(choices, length)
        cumulative = None if weights is None else _cumulative(weights)
        count = len(choices) if count is None else integer_in(count, "num_samples", 1, 2**62)
        description = Description.of(
            num_samples=count,
            sampler_indices=canonical_integers(choices if indices is None else indices),
            replacement=replacement or None,
            weights=None if weights is None else digest(np.asarray(weights, "<f8").tobytes()),
        )
        return cls(
            count=count,
            choice_count=len(choices),
            shuffle=shuffle,
            replacement=replacement,
            description=description,
            indices=indices,
            cumulative_weights=cumulative,
        )

    def at(self, positions: Indices, seed: int, epoch: int) -> Indices:
        if self.replacement:
            choices = self._drawn(positions, hash_of(Domain.REPLACEMENT, seed, epoch))
        else:
            # More draws than choices go through the choices again, in another order.
            rounds, choices = np.divmod(positions, self.choice_count)
            for number in np.unique(rounds).tolist() if self.shuffle else ():
                permutation = Permutation(self.choice_count, hash_of(Domain.ROUND, seed, epoch, number))
                choices[rounds == number] = permutation.at(choices[rounds == number])
        return choices if self._indices is None else self._indices[choices]

    def _drawn(self, positions: Indices, key: int) -> Indices:
        hashes = extend(key, positions.astype(np.uint64))
        if (cumulative := self._cumulative_weights) is None:
            return (hashes % np.uint64(self.choice_count)).astype(np.int64)
        # In (0, 1], and searched from the left, so that a weight of zero is never drawn.
        fractions = ((hashes >> np.uint64(11)) + np.uint64(1)) * 2.0**-53
        return np.searchsorted(cumulative, fractions).astype(np.int64)


def _valid_indices(choices: Any, length: int) -> Indices:
    array = np.asarray(choices)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError(f"A sampler's indices must be a flat sequence of integers, not {choices!r:.60}.")
    if outside := [index for index in (array.min(), array.max()) if not -length <= index < length]:
        raise ValueError(f"The sampler has the index {outside[0]}, out of range for a dataset of {length} samples.")
    return array.astype(np.int64) % length


def _cumulative(weights: Any) -> npt.NDArray[np.float64]:
    array = np.asarray(weights, np.float64)
    if len(bad := np.flatnonzero(~(np.isfinite(array) & (array >= 0)))):
        raise ValueError(f"The sampler's weight {bad[0]} is {array[bad[0]]}. Weights must be finite and not negative.")
    cumulative = np.cumsum(array)
    if not 0 < cumulative[-1] < np.inf:
        raise ValueError(f"The sampler's weights add up to {cumulative[-1]}, so nothing can be drawn.")
    scaled: npt.NDArray[np.float64] = cumulative / cumulative[-1]
    return scaled
