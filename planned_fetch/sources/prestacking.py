"""Copying each large array into its batch as soon as it is read.

It is still in the processor's cache then, and the next sample reuses its memory. Keeping a batch of them
for `collate` costs several times as much.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

from planned_fetch.sources.collation import TORCH_DTYPES, Allocate, StackedRow, is_plain_tensor

_MIN_BYTES = 2**14
_Path = tuple[Any, ...]


@attrs.frozen
class _Stack:
    kind: type
    dtype: Any
    shape: tuple[int, ...]
    tensor: torch.Tensor
    rows: Any
    address: int
    row_bytes: int


class Prestacker:
    """The first sample decides what is stacked. If a later one does not fit, `collate` deals with them all."""

    def __init__(self, batch_size: int, allocate: Allocate) -> None:
        self._allocate = allocate
        self._stacks: dict[_Path, _Stack] | None = None
        self._rows_placed = [0] * batch_size

    @property
    def is_idle(self) -> bool:
        return self._stacks == {}

    def place(self, sample: Any, position: int) -> Any:
        """The sample, with a `StackedRow` in place of each array that is now in the batch."""
        if self._stacks is None:
            self._stacks = {}
            _map_leaves(sample, self._plan)
        if not self._stacks:
            return sample
        stacks, self._rows_placed[position] = self._stacks, 0

        def move(leaf: Any, path: _Path) -> Any:
            stack = stacks.get(path)
            if stack is None or not _is_plain(leaf):
                return leaf
            if (type(leaf), leaf.dtype, leaf.shape) != (stack.kind, stack.dtype, stack.shape):
                return leaf
            if stack.kind is torch.Tensor and leaf.is_contiguous() and not (leaf.is_conj() or leaf.is_neg()):
                # A decoder has just emptied the processor's cache, and torch's indexing is a long way round.
                ctypes.memmove(stack.address + position * stack.row_bytes, leaf.data_ptr(), stack.row_bytes)
            else:
                stack.rows[position] = leaf
            self._rows_placed[position] += 1
            return StackedRow(stack.tensor, position)

        return _map_leaves(sample, move)

    def ready_to_collate(self, samples: list[Any]) -> list[Any]:
        if not self._stacks or set(self._rows_placed) == {len(self._stacks)}:
            return samples
        stacks = self._stacks

        def restore(leaf: Any, path: _Path) -> Any:
            return stacks[path].rows[leaf.position] if isinstance(leaf, StackedRow) else leaf

        return [_map_leaves(sample, restore) for sample in samples]

    def _plan(self, leaf: Any, path: _Path) -> None:
        if _is_plain(leaf) and leaf.nbytes >= _MIN_BYTES and self._stacks is not None:
            is_array = isinstance(leaf, np.ndarray)
            shape = (len(self._rows_placed), *leaf.shape)
            tensor = self._allocate(shape, TORCH_DTYPES[leaf.dtype] if is_array else leaf.dtype)
            rows = tensor.numpy() if is_array else tensor
            self._stacks[path] = _Stack(
                type(leaf), leaf.dtype, leaf.shape, tensor, rows, tensor.data_ptr(), leaf.nbytes
            )


def _is_plain(leaf: Any) -> bool:
    return leaf.dtype in TORCH_DTYPES if type(leaf) is np.ndarray else is_plain_tensor(leaf)


def _map_leaves(value: Any, apply: Callable[[Any, _Path], Any], path: _Path = ()) -> Any:
    """A new structure, since the dataset may keep the sample. Only plain dicts and tuples are entered."""
    if type(value) is dict:
        return {key: _map_leaves(item, apply, (*path, key)) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(_map_leaves(item, apply, (*path, number)) for number, item in enumerate(value))
    return apply(value, path)
