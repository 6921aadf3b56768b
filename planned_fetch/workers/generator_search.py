"""The search through the user's objects and code for random generators. It never raises, and runs none of that code.

What it finds has a *name*, the expression that leads to it, such as `transform.steps[0].rng`. Names are a stored
format, which docs/format.md spells out, so they hold nothing that differs between processes or runs.
"""

import contextlib
import dis
import enum
import functools
import gc
import itertools
import operator
import os
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from planned_fetch.collate import attributes_of
from planned_fetch.datasets.wrappers import PlannedDataset, cached_by_class
from planned_fetch.workers.inspection import MAX_ITEMS, MAX_VALUES, Held, is_long_table
from planned_fetch.workers.seeding import (
    GENERATOR_TYPES,
)

# From an object to its class's attributes, or from a function to its globals. More would reach all that is imported.
_MAX_JUMPS = 6

_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_DATA = (str, bytes, int, float, complex, type(None), np.generic, np.ndarray, torch.Tensor, os.PathLike, enum.Enum)
_SPECIAL_METHODS = ("__call__", "__getitem__", "__getitems__", "__iter__", "__next__")
_CACHED_FUNCTION: Any = type(functools.cache(id))
CODE_TYPES = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)
# The whole of a training script can be reached from objects of these classes.
_TRAINERS = frozenset({"Accelerator", "DataLoader", "Logger", "Trainer"})
# Their classes and modules keep no generator but the global ones. Their instances are still searched.
# pytest rewrites each `assert` in a test's file to call `_pytest`, which leads to all the tests.
_LIBRARIES = sys.stdlib_module_names | {
    "PIL", "_pytest", "accelerate", "cv2", "datasets", "fsspec", "huggingface_hub", "lightning", "numpy", "pandas",
    "planned_fetch", "pyarrow", "pydantic", "pytorch_lightning", "scipy", "torch", "torchvision", "transformers",
}  # fmt: skip


def walk(
    roots: Iterable[tuple[str, Any]], variables: list[tuple[Mapping[str, Any], str]], known: Mapping[int, Any] = {}
) -> Held:
    """The objects that the roots lead to, each under its nearest name, and of those the first in sorted order.

    Classes and globals come only once the attributes are exhausted, since a spawned worker has other objects there.
    The class attributes and globals that were looked at are added to `variables`.
    """
    level, in_code = list(roots), []
    seen: dict[int, Any] = {}
    classes: set[type] = set()
    jumps_left = _MAX_JUMPS
    while level:
        inside: list[tuple[str, Any]] = []
        for name, value in sorted(level, key=operator.itemgetter(0)):
            if id(value) in seen or id(value) in known or is_opaque(value):
                continue
            if len(seen) == MAX_VALUES:
                return
            seen[id(value)] = value
            yield name, value
            if not issubclass(type(value), GENERATOR_TYPES):
                with contextlib.suppress(Exception):
                    inside += [pair for pair in _inside(name, value) if not is_opaque(pair[1])]
                    for prefix, namespace, key in _variables_of(value, classes):
                        in_code.append((f"{prefix}.{key}", namespace[key]))
                        if not isinstance(namespace[key], CODE_TYPES):
                            variables.append((namespace, key))
        if not inside and jumps_left:
            inside, in_code, jumps_left = in_code, [], jumps_left - 1
        level = inside


def _inside(name: str, value: Any) -> Held:
    """What an object holds itself: items, attributes, and a function's enclosed variables and default arguments."""
    kind = type(value)
    if issubclass(kind, dict):
        for key, item in itertools.islice(dict.items(value), MAX_ITEMS):
            if not is_opaque(item):
                yield f"{name}[{_key_text(key, value)}]", item
    elif issubclass(kind, set | frozenset):
        # A set's order differs between runs.
        yield from ((f"{name}[{type(item).__name__}]", item) for item in itertools.islice(value, MAX_ITEMS))
    elif issubclass(kind, list | tuple | deque) and not is_long_table(value):
        yield from ((f"{name}[{number}]", item) for number, item in enumerate(itertools.islice(value, MAX_ITEMS)))
    elif kind is np.ndarray:
        yield from ((f"{name}[{number}]", item) for number, item in enumerate(value.flat[:MAX_ITEMS]))
    elif kind is _CACHED_FUNCTION and is_small(value):
        # Only the garbage collector shows what it has cached.
        yield from ((f"{name}[{type(item).__name__}]", item) for item in gc.get_referents(value))
    elif kind is types.FunctionType:
        code, defaults = value.__code__, value.__defaults__ or ()
        cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
        held = {key: cell.cell_contents for key, cell in cells if gc.get_referents(cell)}
        held |= zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
        yield from ((f"{name}.{key}", item) for key, item in (held | (value.__kwdefaults__ or {})).items())
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield f"{name}.__self__", value.__self__
    elif issubclass(kind, functools.partial):
        yield from ((f"{name}.{key}", getattr(value, key)) for key in ("func", "args", "keywords"))
    if kind in (types.MethodType, staticmethod, classmethod):
        yield name, value.__func__
    elif kind is property:
        yield name, value.fget
    elif kind not in _CONTAINERS and not issubclass(kind, type | types.ModuleType):
        for key, item in (vars(value) if issubclass(kind, threading.local) else attributes_of(value)).items():
            # How our own classes keep the user's functions is no part of the format.
            is_ours = key.startswith("_") and package_of(type(item)) == "planned_fetch"
            yield name if is_ours else f"{name}.{key}", item


def _key_text(key: Any, holder: dict[Any, Any]) -> str:
    """A dict's key as it reads in every process. The `repr` of an object may have an address, or a set's order."""
    if type(key) is int:
        ours = {os.getpid(), threading.get_ident()}
        return "process" if key in ours and holder.keys() <= {*ours, os.getppid()} else str(key)
    if isinstance(key, enum.Enum):
        return key.name
    if isinstance(key, tuple):
        return ", ".join(_key_text(part, holder) for part in key)
    if isinstance(key, np.generic):
        key = key.item()
    return repr(key) if type(key) in (str, bytes, int, float, bool, type(None)) else type(key).__name__


def _variables_of(value: Any, classes_done: set[type]) -> Iterator[tuple[str, Mapping[str, Any], str]]:
    """The class attributes and globals that an object's code may read: a name's start, a namespace and a key in it."""
    if isinstance(value, type):
        # Not its methods, or a registry of classes would lead to the whole of a library.
        for kind in _users_classes(value):
            keys = [key for key, item in vars(kind).items() if not (callable(item) or key.startswith("__"))]
            yield from ((kind.__name__, vars(kind), key) for key in keys)
    elif not isinstance(value, CODE_TYPES):
        for kind in _users_classes(type(value)):
            if kind not in classes_done:
                classes_done.add(kind)
                keys = [key for key in vars(kind) if key in _SPECIAL_METHODS or not key.startswith("__")]
                yield from ((kind.__name__, vars(kind), key) for key in keys)
    elif type(value) is types.FunctionType and not _is_library(value.__globals__):
        code, namespace = value.__code__, value.__globals__
        for key in _names_in(code) & namespace.keys():
            item = namespace[key]
            if isinstance(item, types.ModuleType):
                if not _is_library(module := vars(item)):
                    yield from ((_module_name(module), module, own) for own in _names_in(code) & module.keys())
            elif isinstance(item, type):
                for kind in _users_classes(item):
                    yield from (
                        (kind.__name__, vars(kind), own)
                        for own in vars(kind).keys() & {*_names_in(code), "__init__", "__call__"}
                    )
            elif isinstance(item, CODE_TYPES) or key in _globals_in(code):
                yield _module_name(namespace), namespace, key


def holders_in(value: Any) -> list[Any]:
    """The parts of an object in which a generator could be put later."""
    if type(value) is types.FunctionType:
        return [*(value.__closure__ or ()), vars(value)]
    if issubclass(type(value), (*CODE_TYPES, *GENERATOR_TYPES, tuple)):
        return []
    if issubclass(type(value), threading.local):
        return [vars(value)]
    try:
        return [value, object.__getattribute__(value, "__dict__")]
    except (AttributeError, TypeError):
        return [value]


def is_small(holder: Any) -> bool:
    if type(holder) is _CACHED_FUNCTION:
        return bool(holder.cache_info().currsize <= MAX_ITEMS)
    return type(holder) not in _CONTAINERS or len(holder) <= MAX_ITEMS


def _with_nested(code: types.CodeType) -> list[types.CodeType]:
    """A function's code, and that of its lambdas and comprehensions."""
    return [code, *(inner for each in code.co_consts if type(each) is types.CodeType for inner in _with_nested(each))]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and the attributes that a function names."""
    return frozenset(name for each in _with_nested(code) for name in each.co_names)


@functools.lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    """The globals alone, which takes far longer to find out."""
    instructions = itertools.chain.from_iterable(map(dis.get_instructions, _with_nested(code)))
    return frozenset(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")


def _module_name(namespace: Mapping[str, Any]) -> str:
    """The last part of a module's name. A script's is the same whether it is run, imported or spawned."""
    name: str = namespace.get("__name__", "")
    if name in ("__main__", "__mp_main__"):
        return Path(namespace.get("__file__") or "__main__").stem
    return name.rpartition(".")[2]


def _is_library(namespace: Mapping[str, Any]) -> bool:
    return _is_library_module(namespace.get("__name__", ""))


@functools.lru_cache(maxsize=1024)
def _is_library_module(name: str) -> bool:
    package = name.partition(".")[0]
    # Many a project has a package of its own with that name.
    if package == "datasets":
        return hasattr(sys.modules.get(package), "load_dataset")
    return package in _LIBRARIES and package != "__main__"


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@cached_by_class
def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not _is_library_module(str(base.__module__))]


def is_opaque(value: Any) -> bool:
    """Whether an object is not searched: plain data, trainers, and the inner parts of our sources."""
    return value.dtype != object if type(value) is np.ndarray else _is_opaque_class(type(value))


@cached_by_class
def _is_opaque_class(kind: type) -> bool:
    # Many a user's dataset has one of those names too.
    is_indexed = hasattr(kind, "__getitem__") or hasattr(kind, "__getitems__")
    if issubclass(kind, _DATA) or (not is_indexed and any(base.__name__ in _TRAINERS for base in kind.__mro__)):
        return True
    holds_functions = issubclass(kind, PlannedDataset) or any(
        name in vars(base) for base in kind.__mro__ for name in ("__call__", "__getitem__")
    )
    return package_of(kind) == "planned_fetch" and not holds_functions
