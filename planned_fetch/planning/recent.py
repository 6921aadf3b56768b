"""A small memory of results, which belongs to its owner and ends with it."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")


class Recent:
    """Results of a pure computation. It has no lock, so threads and forks are safe, and a pickled copy is empty."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._results: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._limit,)

    def get(self, key: Hashable, compute: Callable[..., _T], *arguments: Any) -> _T:
        result: _T | None = self._results.pop(key, None)
        if result is None:
            result = compute(*arguments)
            for oldest in list(self._results)[: -self._limit + 1 or None]:
                self._results.pop(oldest, None)
        self._results[key] = result
        return result
