"""Checks for arguments, made once, where they enter."""

import math
import numbers
import operator
from typing import Any

import numpy as np

MAX_INT64 = 2**63 - 1


def integer(value: Any, name: str) -> int:
    """`value` as a Python int. NumPy integers pass; floats and bools do not."""
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, not {type(value).__name__} {value!r:.40}.")


def integer_in(value: Any, name: str, low: int, high: int = MAX_INT64) -> int:
    """`value` as a Python int from `low` to `high`, both included."""
    number = integer(value, name)
    if number < low:
        bound = "must not be negative" if low == 0 else f"must be at least {low}"
        raise ValueError(f"{name} {bound}, but it is {number}.")
    if number > high:
        raise ValueError(f"{name} must be at most {high}, but it is {number}.")
    return number


def number_in(value: Any, name: str, low: float, high: float = math.inf) -> float:
    """`value` as a float from `low` to `high`, both included."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} {value!r:.40}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, but it is {value}.")
    return float(value)


def flag(value: Any, name: str) -> bool:
    """`value` as a bool. Truthiness is not enough: the string "false" is true."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r:.40}.")
    return bool(value)


def seed_from(value: Any) -> int:
    return integer_in(value, "seed", 0, 2**64 - 1)
