"""Padding a window with a value of the user's."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from planned_fetch.sources.tables.columns import Cells, Column, allocate, number_dtype, one_by_one, take


def pad_cell(value: Any, field: pa.Field) -> pa.Array:
    """`value` as one cell of the column. Floats are rounded to its precision; no other change is made."""
    plain = _plain(value)
    dtype = number_dtype(field.type)
    try:
        cell = pa.array([value if dtype is None else _numbers(plain, dtype)], field.type)
        held = _plain(cell[0].as_py())
        is_map = pa.types.is_map(field.type) and isinstance(plain, dict)
        if dtype is not None or (dict(held) if is_map else held) == plain:
            return cell
    except (ArithmeticError, TypeError, ValueError, NotImplementedError):
        pass
    raise ValueError(
        f"pad_values[{field.name!r}] is {value!r:.60}, which is not a value of that column's type, "
        f"{field.type}. Give one whole cell, as a row would hold it."
    )


def with_pads(cells: Cells, is_pad: npt.NDArray[np.bool_], pad: Column) -> Cells:
    """Cells for all of `is_pad`, from those for where it is false."""
    if not isinstance(cells, list) and isinstance(pad, np.ndarray) and pad.shape[1:] == cells.shape[1:]:
        padded, out = allocate(is_pad.shape + pad.shape[1:], pad.dtype)
        out[is_pad] = pad
        out[~is_pad] = cells.numpy()
        return padded
    real = iter(one_by_one(cells))
    pads = iter(one_by_one(take(pad, np.zeros(is_pad.sum(), np.int64))))
    return [next(pads if padded else real) for padded in is_pad.ravel().tolist()]


def _plain(value: Any) -> Any:
    """Arrays, tensors and tuples as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _numbers(value: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(value, list):
        return [_numbers(item, dtype) for item in value]
    if value is None:
        return None
    if not isinstance(value, int | float):
        raise TypeError
    with np.errstate(over="raise"):
        held = dtype.type(value).item()
    if dtype.kind != "f" and held != value:
        raise ValueError
    return held
