"""How Arrow values become the values of a sample.

What a cell becomes depends on that cell alone, never on its neighbours: numbers, and rectangular lists of
numbers with no null in them, are tensors; everything else is a Python value.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import torch

from planned_fetch.planning.keys import Indices
from planned_fetch.sources.collation import WholeDict, WholeList, allocate_private, collate

Array: TypeAlias = npt.NDArray[Any]
# Decoded cells: a NumPy array where all are tensors of one shape, else an Arrow array.
Column: TypeAlias = "Array | pa.Array"
# Cells taken from a column: stacked in one tensor, or else a flat list of them.
Cells: TypeAlias = torch.Tensor | list[Any]


def number_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    """The dtype of a number, or of the numbers in nested lists. None for other types."""
    while is_list(kind):
        kind = kind.value_type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        dtype: np.dtype[Any] = np.dtype(kind.to_pandas_dtype())
        return dtype
    return None


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def column_from(chunks: pa.ChunkedArray) -> Column:
    """A column that holds no memory beyond its `nbytes`."""
    array = pa.concat_arrays(chunks.chunks or [pa.array([], chunks.type)])
    stacked = _stacked(array) if number_dtype(array.type) is not None else None
    return array if stacked is None else stacked


def joined(columns: Sequence[Column]) -> "Column | None":
    """The columns end to end, or None if one array cannot hold them."""
    if are_alike(columns):
        return np.concatenate(columns)
    if any(isinstance(column, np.ndarray) for column in columns):
        return None
    try:
        return pa.concat_arrays(columns)
    except (pa.ArrowInvalid, pa.ArrowCapacityError):  # Too much for 32-bit offsets.
        return None


def are_alike(columns: Sequence[Column]) -> bool:
    """Whether every cell of these columns is a tensor of the same shape."""
    return all(isinstance(each, np.ndarray) and each.shape[1:] == columns[0].shape[1:] for each in columns)


def take(column: Column, rows: Indices) -> Cells:
    """Copies of the cells at valid `rows`. A tensor's leading axes have the shape of `rows`."""
    if not isinstance(column, np.ndarray):
        return _cells(column.take(rows.ravel()))
    taken, out = allocate(rows.shape + column.shape[1:], column.dtype)
    # NumPy's default mode would go through a buffer of its own.
    column.take(rows, 0, out, "clip")
    return taken


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[torch.Tensor, Array]:
    """A new tensor, and an array to fill it through."""
    tensor = allocate_private(shape, _torch_dtype(dtype))
    return tensor, tensor.numpy()


def tensor_from(values: Array) -> torch.Tensor:
    tensor, out = allocate(values.shape, values.dtype)
    out[...] = values
    return tensor


def one_by_one(values: Cells) -> list[Any]:
    """A value for each entry of the first axis, none sharing memory with another."""
    if isinstance(values, list):
        return values
    # Through the operator, since torch's type stubs know only the form that takes `out`.
    copies: list[Any] = torch.ops.aten.unbind_copy.int(values)
    return copies


def as_batch(values: Cells) -> Any:
    """What collating `one_by_one(values)` gives."""
    return collate(values, keep_irregular=True) if isinstance(values, list) else values


def samples_from(values: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """A dict for each sample, from a list for each key."""
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _stacked(array: pa.Array) -> Array | None:
    """Numeric cells as one array. None if they hold a null or differ in shape."""
    shape = [len(array)]
    while not array.null_count and is_list(array.type):
        lengths = pc.list_value_length(array).to_numpy()
        if len(lengths) and lengths.min() != lengths.max():
            return None
        shape.append(int(lengths[0]) if len(lengths) else getattr(array.type, "list_size", 0))
        array = array.flatten()
    if array.null_count:
        return None
    stacked: Array = array.to_numpy(zero_copy_only=False).reshape(shape)
    return stacked


def _cells(array: pa.Array) -> list[Any]:
    if number_dtype(array.type) is None:
        values: list[Any] = array.to_pylist()
        return [_whole(value) for value in values] if pa.types.is_nested(array.type) else values
    if not array.null_count:
        return _numeric_cells(array)
    present = iter(_numeric_cells(array.drop_null()))
    return [next(present) if valid else None for valid in array.is_valid().to_pylist()]


def _numeric_cells(array: pa.Array) -> list[Any]:
    """The cells of a numeric array in which no whole cell is null."""
    stacked = _stacked(array)
    if stacked is not None:
        return one_by_one(tensor_from(stacked))
    items = array.flatten()
    if is_list(items.type) or items.null_count:
        return [_nested_cell(array.slice(row, 1)) for row in range(len(array))]
    numbers = items.to_numpy(zero_copy_only=False)
    ends = itertools.accumulate(pc.list_value_length(array).to_numpy().tolist(), initial=0)
    return [tensor_from(numbers[start:end]) for start, end in itertools.pairwise(ends)]


def _nested_cell(cell: pa.Array) -> Any:
    stacked = _stacked(cell)
    return _whole(cell[0].as_py()) if stacked is None else tensor_from(stacked[0])


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return WholeList(value)
    return WholeDict(value) if isinstance(value, dict) else value
