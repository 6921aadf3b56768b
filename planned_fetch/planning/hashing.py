"""The 64-bit hash under every order and every seed. A stored format: no constant here may change."""

import enum
import functools

import numpy as np
import numpy.typing as npt

from planned_fetch.identity.description import digest

Words = npt.NDArray[np.uint64]

# The increment and the finaliser's constants are those published for SplitMix64.
_GOLDEN = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB
_MASK = 2**64 - 1

# NumPy converts a Python int, or even one of its own scalars, again in every operation.
_CONSTANTS = tuple(np.array(value, np.uint64) for value in (_GOLDEN, _FIRST, _SECOND, 30, 27, 31))


class Domain(enum.IntEnum):
    """The first value of a hash says what it is for, so that no two uses are related."""

    ORDER = 1
    KEY = 2
    EPOCH = 3
    WORKER = 4
    ROUND = 5
    REPLACEMENT = 6
    BLOCK = 7
    STOP = 8
    CLASS = 9
    GROUP = 10


def hash_of(*values: int) -> int:
    """A hash of the values in their order. They are chained, not added, so (1, 1) and (2, 0) are unrelated."""
    state = 0
    for value in values:
        state = (state + (value + 1) * _GOLDEN) & _MASK
        state = ((state ^ (state >> 30)) * _FIRST) & _MASK
        state = ((state ^ (state >> 27)) * _SECOND) & _MASK
        state ^= state >> 31
    return state


def extend(states: Words | int, values: Words) -> Words:
    """`hash_of(*earlier, value)` for arrays, given `states = hash_of(*earlier)`."""
    golden, first, second, by30, by27, by31 = _CONSTANTS
    mixed: Words
    if isinstance(states, int):
        mixed = values * golden + np.array((states + _GOLDEN) & _MASK, np.uint64)
    else:
        mixed = values * golden + golden + states
    mixed ^= mixed >> by30
    mixed *= first
    mixed ^= mixed >> by27
    mixed *= second
    mixed ^= mixed >> by31
    return mixed


@functools.lru_cache(maxsize=2**16)
def hash_name(name: str) -> int:
    """A source's name as a value to hash."""
    return int(digest(name)[1:], 16)
