"""Checking the loader's options, and warning of what would spoil a resume."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from planned_fetch.arguments import integer_in
from planned_fetch.sources.routing import members
from planned_fetch.workers.tasks import Recipe, ResetFn

MAX_WORKERS = 1024
MAX_THREADS = 1024

_Function = TypeVar("_Function", bound=Callable[..., Any])


def function_or_none(value: _Function | None, name: str) -> _Function | None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}.")
    return value


def positive_or_none(value: int | None, name: str) -> int | None:
    return None if value is None else integer_in(value, name, 1)


def reset_functions(value: ResetFn | Sequence[ResetFn] | None) -> tuple[ResetFn, ...]:
    functions = () if value is None else tuple(value) if isinstance(value, Sequence) else (value,)
    if not all(map(callable, functions)):
        raise TypeError(f"worker_reset_fn must be a function or a list of functions, not {value!r:.80}.")
    return functions


def replaces_errors(on_error: str) -> bool:
    if on_error not in ("raise", "replace"):
        raise ValueError(f'on_error must be "raise" or "replace", not {on_error!r}.')
    return on_error == "replace"


def is_fork_safe(dataset: Any) -> bool:
    return all(getattr(member, "fork_safe", True) for member in members(dataset))


def warn_of_private_state(recipe: Recipe) -> None:
    datasets = members(recipe.dataset)
    candidates = [*datasets, *(getattr(dataset, "transform", None) for dataset in datasets), recipe.transform]
    names = dict.fromkeys(type(candidate).__name__ for candidate in candidates if _has_state(candidate))
    if names:
        warnings.warn(
            f"The private state of {' and '.join(names)} (its state_dict) is not saved in the loader's checkpoint, "
            "and each worker has its own copy. If that state is randomness, draw from planned_fetch.rng() "
            "instead, which needs no saving.",
            stacklevel=3,
        )


def _has_state(candidate: Any) -> bool:
    method = getattr(candidate, "state_dict", None)
    # Every torch.nn.Module has the method, and most of torchvision's transforms are modules with nothing in it.
    if getattr(method, "__module__", None) == "torch.nn.modules.module":
        return bool(candidate.state_dict())
    return callable(method)
