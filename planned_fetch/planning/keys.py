"""The name of one occurrence of a sample."""

from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from planned_fetch.arguments import integer

Indices = npt.NDArray[np.int64]


def _dataset_index(value: Any) -> int:
    return value if type(value) is int else integer(value, "dataset_index")


def _draw(value: Any) -> int:
    return value if type(value) is int else integer(value, "draw")


def _source(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"source must be a string, not {type(value).__name__}.")
    return value


@attrs.frozen(order=True)
class SampleKey:
    """One occurrence of a sample. `draw` tells repeats apart: a planner sets it to the epoch."""

    dataset_index: int = attrs.field(converter=_dataset_index)
    draw: int = attrs.field(default=0, converter=_draw)
    source: str = attrs.field(default="", converter=_source)
