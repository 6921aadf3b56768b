"""What a batch of any structure holds."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_MAX_DEPTH = 8


def contents(value: Any, depth: int = 0) -> Iterator[Any]:
    """Its tensors, arrays and other leaves, inside containers and the attributes of objects."""
    inside = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", None)
    if inside is None or depth == _MAX_DEPTH or _is_array(value):
        yield value
        return
    for item in inside.values() if isinstance(inside, Mapping) else inside:
        yield from contents(item, depth + 1)


def estimated_bytes(value: Any) -> int:
    return sum(map(_bytes_of, contents(value)))


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or hasattr(type(value), "__array_interface__")  # Pillow's images too.


def _bytes_of(leaf: Any) -> int:
    if isinstance(leaf, torch.Tensor):
        return leaf.numel() * leaf.element_size()
    return np.asarray(leaf).nbytes if _is_array(leaf) else sys.getsizeof(leaf)
