"""A dataset that is neither mixed nor packed, or just its length."""

import numbers
from typing import Any

from planned_fetch.arguments import integer
from planned_fetch.identity.datasets import checked_length, describe, length_of
from planned_fetch.identity.description import Description
from planned_fetch.identity.kinds import is_a, parts_of


def identity_of(dataset: Any) -> Description:
    """Whatever cannot be planned is refused."""
    if isinstance(dataset, numbers.Number):
        return Description.of(length=checked_length(integer(dataset, "The dataset's length")))
    refuse_nesting(dataset)
    length_of(dataset)
    return describe(dataset)


def length_now(dataset: Any) -> int:
    return int(dataset) if isinstance(dataset, numbers.Integral) else len(dataset)


def refuse_nesting(dataset: Any) -> None:
    """A planner would not see it there, and would neither mix nor pack."""
    if is_a(dataset, "planned_fetch", "Mixture") or is_a(dataset, "planned_fetch", "Packed"):
        raise TypeError(
            f"A {type(dataset).__name__} cannot stand inside another dataset. From the outside in, the order is "
            "Mixture, Packed, and then any dataset, such as a Subset."
        )
    for part in parts_of(dataset):
        refuse_nesting(part)
