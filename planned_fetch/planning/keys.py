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


def _piece(value: Any) -> int:
    return value if type(value) is int else integer(value, "piece")


def _source(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"source must be a string, not {type(value).__name__}.")
    return value


@attrs.frozen(order=True, repr=False)
class SampleKey:
    """One occurrence of a sample. It is frozen, hashable and ordered, and with the seed it decides its randomness.

    Attributes:
        dataset_index: The sample's index in the dataset, or in its source of a `Mixture`.
        draw: Tells repeats apart. A planner sets it to the source's epoch.
        source: The name of its source in a `Mixture`, and else empty.
        piece: The number of this part of a sample that `Packed` has split.
    """

    dataset_index: int = attrs.field(converter=_dataset_index)
    draw: int = attrs.field(default=0, converter=_draw)
    source: str = attrs.field(default="", converter=_source)
    piece: int = attrs.field(default=0, converter=_piece)

    def __repr__(self) -> str:
        piece = f", piece={self.piece}" if self.piece else ""
        return f"SampleKey(dataset_index={self.dataset_index}, draw={self.draw}, source={self.source!r}{piece})"
