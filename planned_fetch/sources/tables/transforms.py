"""The user's per-sample code."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from planned_fetch.sources.tables.names import by_column

Transform: TypeAlias = Callable[[Any], Any]


@attrs.frozen(eq=False)
class _Finish:
    column_transforms: Mapping[str, Transform]
    adapter: Transform | None

    def __call__(self, sample: dict[str, Any]) -> Any:
        for name, transform in self.column_transforms.items():
            sample[name] = transform(sample[name])
        return sample if self.adapter is None else self.adapter(sample)


def keys_to_finish(finish: Transform | None) -> tuple[str, ...] | None:
    if not isinstance(finish, _Finish):
        return ()
    return tuple(finish.column_transforms) if finish.adapter is None else None


def finisher(
    columns: Sequence[str], column_transforms: Mapping[str, Transform] | None, adapter: Transform | None
) -> Transform | None:
    """The column transforms, in the order of `columns`, and then the adapter. None if there are neither."""
    given = by_column(column_transforms, "column_transforms", columns)
    for name, transform in given.items():
        if not callable(transform):
            raise TypeError(f"column_transforms[{name!r}] must be callable, not {type(transform).__name__}.")
    if adapter is not None and not callable(adapter):
        raise TypeError(f"adapter must be callable, not {type(adapter).__name__}.")
    if not given and adapter is None:
        return None
    return _Finish({name: given[name] for name in columns if name in given}, adapter)
