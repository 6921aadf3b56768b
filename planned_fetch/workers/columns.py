"""Uncollated samples travel as columns, since pickling costs by the object and not by the byte."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt
import torch

from planned_fetch.sources.collation import TORCH_DTYPES, is_plain_tensor
from planned_fetch.workers.packing import MIN_SHARED_BYTES

_ARRAY_LAYOUT = operator.attrgetter("dtype", "shape", "strides")
_TENSOR_LAYOUT = operator.attrgetter("dtype", "shape")


@attrs.frozen
class _Rebuilt:
    """Unpickles as `function(*arguments)`."""

    function: Callable[..., list[Any]]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def as_columns(values: Sequence[Any]) -> Any:
    """Something that unpickles as `list(values)`, each array with memory of its own."""
    first = values[0]
    kind = type(first)
    if len(set(map(type, values))) > 1:
        return list(values)
    if kind is dict and first and len(set(map(tuple, values))) == 1:
        columns = zip(*map(dict.values, values), strict=True)
        return _Rebuilt(_dicts, (tuple(first), [as_columns(column) for column in columns]))
    if kind is tuple and first and len(set(map(len, values))) == 1:
        return _Rebuilt(_tuples, ([as_columns(column) for column in zip(*values, strict=True)],))
    if kind is np.ndarray and _are_alike_arrays(values):
        return _Rebuilt(_arrays, (np.array(values),))
    if kind is torch.Tensor and _are_alike_tensors(values):
        return _Rebuilt(_tensors, (torch.stack(tuple(values)),))
    return list(values)


def _are_alike_arrays(arrays: Sequence[npt.NDArray[Any]]) -> bool:
    first = arrays[0]
    is_simple = first.dtype in TORCH_DTYPES and first.ndim > 0 and first.flags.c_contiguous
    return is_simple and first.nbytes < MIN_SHARED_BYTES and len(set(map(_ARRAY_LAYOUT, arrays))) == 1


def _are_alike_tensors(tensors: Sequence[torch.Tensor]) -> bool:
    is_simple = all(map(is_plain_tensor, tensors)) and all(map(torch.Tensor.is_contiguous, tensors))
    return is_simple and tensors[0].nbytes < MIN_SHARED_BYTES and len(set(map(_TENSOR_LAYOUT, tensors))) == 1


def _dicts(names: tuple[Any, ...], columns: list[list[Any]]) -> list[Any]:
    return [dict(zip(names, row, strict=True)) for row in _tuples(columns)]


def _tuples(columns: list[list[Any]]) -> list[Any]:
    return list(zip(*columns, strict=True))


def _arrays(stacked: npt.NDArray[Any]) -> list[Any]:
    return [row.copy() for row in stacked]


def _tensors(stacked: torch.Tensor) -> list[Any]:
    return list(torch.ops.aten.unbind_copy.int(stacked))
