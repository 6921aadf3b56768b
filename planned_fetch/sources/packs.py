"""The samples of a `Packed` dataset: checked against their stated lengths, cut, and collated."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt
import torch

from planned_fetch.arguments import flag, integer, integer_in
from planned_fetch.planning.inputs.packed import TOKENS, Packed
from planned_fetch.planning.units import concatenated_ranges

_IGNORED = -100


@attrs.frozen(kw_only=True)
class PackCollator:
    """A `collate_fn` from packs of token sequences to the inputs of a causal language model.

    Each pack is a row, padded to `width` or to the longest pack. With `flatten`, all are one row, without padding.
    """

    column: str = TOKENS
    width: int = 0
    pad_id: int = 0
    flatten: bool = False

    def __attrs_post_init__(self) -> None:
        integer_in(self.width, "width", 0)
        integer(self.pad_id, "pad_id")
        flag(self.flatten, "flatten")

    def __call__(self, packs: Sequence[Sequence[Any]]) -> dict[str, Any]:
        rows = [[sample for pack in packs for sample in pack]] if self.flatten else packs
        pairs = [[self._tokens_and_labels(sample) for sample in row] for row in rows]
        totals = [sum(len(tokens) for tokens, _ in row) for row in pairs]
        width = max(totals) if self.flatten else max(self.width, *totals)
        # Padding is a sequence of its own, so that nothing attends to it.
        padding = np.full(width, self.pad_id), np.full(width, _IGNORED)
        padded = [[*row, (padding[0][total:], padding[1][total:])] for row, total in zip(pairs, totals, strict=True)]
        tokens, labels = zip(*(pair for row in padded for pair in row), strict=True)
        lengths = np.array([len(own) for own in tokens if len(own)], np.int64)
        columns = {
            "input_ids": np.concatenate(tokens),
            "labels": np.concatenate(labels),
            "position_ids": concatenated_ranges(0 * lengths, lengths),
        }
        # The model shifts the labels by one, which would have each sample's end predict the next one's start.
        columns["labels"][columns["position_ids"] == 0] = _IGNORED
        return {
            **{name: torch.from_numpy(values.reshape(len(rows), width)) for name, values in columns.items()},
            "cu_seqlens": torch.from_numpy(np.append(0, lengths.cumsum()).astype(np.int32)),
            "max_seqlen": int(lengths.max(initial=0)),
        }

    def _tokens_and_labels(self, sample: Any) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]:
        tokens = _integers(_sequence_of(sample, self.column), self.column)
        if not isinstance(sample, Mapping) or "labels" not in sample:
            return tokens, tokens
        if len(labels := _integers(sample["labels"], "labels")) != len(tokens):
            raise ValueError(f"A sample has {len(tokens)} tokens, but {len(labels)} labels.")
        return tokens, labels


def piece_of(sample: Any, packed: Packed, index: int, piece: int, at_most: int) -> Any:
    """What the plan has of this sample. In a dict, every sequence that is as long as the tokens is cut with them."""
    stated, found = int(packed._lengths.values[index]), len(_sequence_of(sample, packed.column))
    if found != stated:
        raise ValueError(f"Sample {index} has the length {found}, but Packed was told that it has {stated}.")
    start = piece * packed.capacity
    if start == 0 and stated <= at_most:
        return sample
    kept = slice(start, start + at_most)
    if not isinstance(sample, Mapping):
        return sample[kept]
    return {
        name: value[kept] if name == packed.column or _is_per_token(value, stated) else value
        for name, value in sample.items()
    }


def _sequence_of(sample: Any, column: str) -> Any:
    if isinstance(sample, Mapping) and column not in sample:
        raise KeyError(f"The sample has no {column!r}, but {list(sample)!r:.200}. Name its tokens with column=.")
    return sample[column] if isinstance(sample, Mapping) else sample


def _is_per_token(value: Any, length: int) -> bool:
    return (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0) and len(value) == length


def _integers(values: Any, name: str) -> npt.NDArray[np.int64]:
    array = np.frombuffer(values, np.uint8) if isinstance(values, bytes) else np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} must be a flat sequence of integers, not {array.dtype} of shape {array.shape}. "
            "For other samples, give the loader a collate_fn: it gets a list of packs."
        )
    return array.astype(np.int64, copy=False)
