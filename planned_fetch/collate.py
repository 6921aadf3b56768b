"""Collating samples into a batch, by torch's rules but faster and into given memory, and walking a batch."""

import contextlib
import copy
import ctypes
import dataclasses
import datetime
import decimal
import operator
import os
import sys
import types
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]
# The keys and positions that lead to a leaf of a batch.
Path = tuple[Any, ...]
_Leaf = Callable[..., Any]
_CPU = torch.device("cpu")
_LAYOUT = operator.attrgetter("dtype", "shape")

_SCALARS = (str, bytes, int, float, os.PathLike)
_MAX_DEPTH = 16
_MIN_PRESTACKED_BYTES = 2**16

TORCH_DTYPES = {np.dtype(code): getattr(torch, np.dtype(code).name) for code in "?BbHhIiQqefd"}


@attrs.frozen
class StackedRow:
    """A placeholder in a sample, for an array that already lies in its batch."""

    stack: torch.Tensor
    position: int


class WholeList(list[Any]):
    """A table cell that is one value. Collation keeps it whole, where it would transpose a list."""


class WholeDict(dict[Any, Any]):
    """A table cell that is one value. Collation keeps it whole, where it would transpose a dict."""


_KEPT_WHOLE = (
    type(None), WholeList, WholeDict, decimal.Decimal, uuid.UUID,
    datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64,
)  # fmt: skip


def allocate_private(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Allocate a tensor with torch's own alignment, since some kernels round differently by alignment."""
    return torch.empty(*shape or [()], dtype=dtype, device=_CPU)


def is_plain_tensor(value: Any) -> bool:
    """Whether a value is a tensor in the CPU's memory, with nothing to it but a dtype, a shape and bytes."""
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout is not torch.strided:
        return False
    # Autograd's zero tensors have no memory behind them.
    return not (
        value.requires_grad or value.is_nested or value.is_quantized or value.__dict__ or value._is_zerotensor()  # noqa: SLF001
    )


def collate(samples: Sequence[Any], allocate: Allocate = allocate_private, *, keep_irregular: bool = False) -> Any:
    """Collate to the structures and dtypes of torch's `default_collate`, with tensors always contiguous.

    With `keep_irregular`, values that torch would refuse (nulls, decimals, dates, tensors of unequal
    shape) become a list with one entry a sample, and a mix of integers and floats is not rounded.
    """
    return Collator(keep_irregular)(samples, allocate)


class Collator:
    """A callable that collates as `collate` does, with its table of types built once."""

    def __init__(self, keep_irregular: bool) -> None:
        # Types that the user has registered with torch keep the user's function.
        leaves = {kind: _FASTER.get(leaf, leaf) for kind, leaf in torch_collate.default_collate_fn_map.items()}
        self.stacks_as_torch_does = leaves[torch.Tensor] is stack_tensors and leaves[np.ndarray] is _stack_arrays
        if keep_irregular:
            leaves = {kind: _or_list(leaf) for kind, leaf in leaves.items()} | dict.fromkeys(_KEPT_WHOLE, _as_list)
            leaves[list] = _transposed_if_alike
        self._leaves = leaves | {StackedRow: _already_stacked}
        # Unless the user has registered a function for them.
        self._containers = [kind for kind in (dict, tuple) if not issubclass(kind, tuple(leaves))]

    def __call__(self, samples: Sequence[Any], allocate: Allocate) -> Any:
        leaves = _Leaves(self._leaves)
        leaves.allocate = allocate
        return self._collate(samples, leaves)

    def _collate(self, samples: Sequence[Any], leaves: "_Leaves") -> Any:
        """Do as torch does, which tries a dozen other types before it comes to a plain dict or tuple."""
        if (leaf := leaves.get(kind := type(samples[0]))) is not None:
            return leaf(samples, collate_fn_map=leaves)
        if kind is dict and kind in self._containers:
            return {key: self._collate([sample[key] for sample in samples], leaves) for key in samples[0]}
        if kind is tuple and kind in self._containers and len(set(map(len, samples))) == 1:
            return [self._collate(column, leaves) for column in zip(*samples, strict=True)]
        return torch_collate.collate(samples, collate_fn_map=leaves)


class _Leaves(dict[Any, _Leaf]):
    """The collate function for each type. torch hands it to each of them, so it also carries the allocator."""

    allocate: Allocate


def stack_tensors(values: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """Stack tensors as torch's collate function does, but never into shared memory of torch's."""
    first, allocate = values[0], getattr(collate_fn_map, "allocate", allocate_private)
    if first.is_nested or first.layout is not torch.strided:
        return torch_collate.collate_tensor_fn(values)  # Raises torch's own explanation.
    if allocate is not allocate_private and is_plain_tensor(first):
        dtype = first.dtype
        if all(type(value) is torch.Tensor and value.dtype == dtype and not value.requires_grad for value in values):
            return torch.stack(tuple(values), out=allocate((len(values), *first.shape), dtype))
    stacked = torch.stack(tuple(values))
    return stacked if stacked.is_contiguous() or not is_plain_tensor(stacked) else stacked.contiguous()


def _stack_arrays(values: Sequence[Any], *, collate_fn_map: _Leaves) -> Any:
    dtype, shape = values[0].dtype, values[0].shape
    if (
        dtype not in TORCH_DTYPES
        or not shape
        or set(map(type, values)) != {np.ndarray}
        or len(set(map(_LAYOUT, values))) > 1
    ):
        return torch_collate.collate_numpy_array_fn(values, collate_fn_map=collate_fn_map)
    stacked = collate_fn_map.allocate((len(values), *shape), TORCH_DTYPES[dtype])
    np.concatenate(values, out=stacked.numpy().reshape(len(values) * shape[0], *shape[1:]))
    return stacked


def _numbers(kind: type, dtype: torch.dtype, general: _Leaf) -> _Leaf:
    def stack(values: Sequence[Any], *, collate_fn_map: _Leaves) -> Any:
        if set(map(type, values)) != {kind}:
            return general(values)
        stacked = allocate_private((len(values),), dtype)
        try:
            stacked.numpy()[:] = values
        except OverflowError:
            return general(values)  # Raises torch's own error.
        return stacked

    return stack


def _already_stacked(values: Sequence[StackedRow], *, collate_fn_map: _Leaves) -> torch.Tensor:
    return values[0].stack


def _as_list(values: Sequence[Any], *, collate_fn_map: _Leaves) -> list[Any]:
    return [_unmarked(value) for value in values]


def _unmarked(value: Any) -> Any:
    """A value with plain lists and dicts, so that a batch can be saved and loaded without this package."""
    if isinstance(value, WholeList):
        return [_unmarked(item) for item in value]
    return dict(value) if isinstance(value, WholeDict) else value


def _transposed_if_alike(values: Sequence[Any], *, collate_fn_map: _Leaves) -> list[Any]:
    if set(map(type, values)) != {list} or len(set(map(len, values))) > 1:
        return _as_list(values, collate_fn_map=collate_fn_map)
    return [torch_collate.collate(column, collate_fn_map=collate_fn_map) for column in zip(*values, strict=True)]


def _or_list(leaf: _Leaf) -> _Leaf:
    def stack_or_list(values: Sequence[Any], *, collate_fn_map: _Leaves) -> Any:
        shape = getattr(values[0], "shape", ())
        if any(isinstance(value, (list, *_KEPT_WHOLE)) or getattr(value, "shape", ()) != shape for value in values):
            return _as_list(values, collate_fn_map=collate_fn_map)
        if type(values[0]) in (int, float) and {int, float} == set(map(type, values)):
            # torch would round them to float32 if an integer came first.
            is_exact = all(abs(value) <= 2**53 for value in values if type(value) is int)
            return torch.tensor(values, dtype=torch.float64, device=_CPU) if is_exact else list(values)
        return leaf(values, collate_fn_map=collate_fn_map)

    return stack_or_list


_FASTER: dict[_Leaf, _Leaf] = {
    torch_collate.collate_tensor_fn: stack_tensors,
    torch_collate.collate_numpy_array_fn: _stack_arrays,
    torch_collate.collate_int_fn: _numbers(int, torch.int64, torch_collate.collate_int_fn),
    torch_collate.collate_float_fn: _numbers(float, torch.float64, torch_collate.collate_float_fn),
}


@attrs.frozen
class _Stack:
    """The batch tensor of one leaf, and what a sample's array must be like to be copied into it."""

    kind: type
    dtype: Any
    shape: tuple[int, ...]
    tensor: torch.Tensor
    rows: Any
    address: int
    row_bytes: int


class Prestacker:
    """Copies each large array into its batch as soon as it is read.

    It is still in the processor's cache then, and the next sample reuses its memory. Keeping a batch of them for
    `collate` costs several times as much. The first sample decides what is stacked. If a later one does not fit,
    `collate` deals with them all.
    """

    def __init__(self, batch_size: int, allocate: Allocate) -> None:
        self._allocate = allocate
        self._stacks: dict[Path, _Stack] | None = None
        self._rows_placed = [0] * batch_size

    @property
    def is_idle(self) -> bool:
        """Whether the first sample had nothing to stack."""
        return self._stacks == {}

    def place(self, sample: Any, position: int) -> Any:
        """The sample, with a `StackedRow` in place of each array that is now in the batch."""
        if self._stacks is None:
            self._stacks = {}
            map_leaves(sample, self._plan)
        if not self._stacks:
            return sample
        stacks, self._rows_placed[position] = self._stacks, 0

        def move(leaf: Any, path: Path) -> Any:
            stack = stacks.get(path)
            if stack is None or not _is_plain(leaf):
                return leaf
            if (type(leaf), leaf.dtype, leaf.shape) != (stack.kind, stack.dtype, stack.shape):
                return leaf
            if stack.kind is torch.Tensor and leaf.is_contiguous() and not (leaf.is_conj() or leaf.is_neg()):
                # A decoder has just emptied the processor's cache, and torch's indexing is a long way round.
                ctypes.memmove(stack.address + position * stack.row_bytes, leaf.data_ptr(), stack.row_bytes)
            else:
                stack.rows[position] = leaf
            self._rows_placed[position] += 1
            return StackedRow(stack.tensor, position)

        return map_leaves(sample, move)

    def ready_to_collate(self, samples: list[Any]) -> list[Any]:
        """The samples as they are if all were stacked alike, and else with their arrays back in place."""
        if not self._stacks or set(self._rows_placed) == {len(self._stacks)}:
            return samples
        stacks = self._stacks

        def restore(leaf: Any, path: Path) -> Any:
            return stacks[path].rows[leaf.position] if isinstance(leaf, StackedRow) else leaf

        return [map_leaves(sample, restore) for sample in samples]

    def _plan(self, leaf: Any, path: Path) -> None:
        if _is_plain(leaf) and leaf.nbytes >= _MIN_PRESTACKED_BYTES and self._stacks is not None:
            is_array = isinstance(leaf, np.ndarray)
            shape = (len(self._rows_placed), *leaf.shape)
            tensor = self._allocate(shape, TORCH_DTYPES[leaf.dtype] if is_array else leaf.dtype)
            rows = tensor.numpy() if is_array else tensor
            self._stacks[path] = _Stack(
                type(leaf), leaf.dtype, leaf.shape, tensor, rows, tensor.data_ptr(), leaf.nbytes
            )


def _is_plain(leaf: Any) -> bool:
    return leaf.dtype in TORCH_DTYPES if type(leaf) is np.ndarray else is_plain_tensor(leaf)


def map_leaves(
    value: Any, apply: Callable[[Any, Path], Any], enters: Callable[[Any], bool] | None = None, path: Path = ()
) -> Any:
    """A copy of a batch's structure, with `apply(leaf, path)` in place of each leaf.

    Plain dicts and tuples are always entered. Other mappings, lists, tuples and dataclasses are if `enters` says so.
    """
    if type(value) is dict:
        return {key: map_leaves(item, apply, enters, (*path, key)) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map_leaves(item, apply, enters, (*path, number)) for number, item in enumerate(value))
    if enters is None or not enters(value):
        return apply(value, path)
    if isinstance(value, Mapping):
        items = map_leaves(dict(value.items()), apply, enters, path)
        if not isinstance(value, MutableMapping):
            return items
        mapping = copy.copy(value)
        mapping.update(items)
        return mapping
    if isinstance(value, list | tuple):
        items = map_leaves(tuple(value), apply, enters, path)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return apply(value, path)
    instance = copy.copy(value)
    for name in (field.name for field in dataclasses.fields(value)):
        object.__setattr__(instance, name, map_leaves(getattr(value, name), apply, enters, (*path, name)))
    return instance


def leaves_of(
    value: Any, path: str = "", depth: int = 0, entered: dict[int, Any] | None = None
) -> Iterator[tuple[str, Any]]:
    """Every array and plain value in a batch, inside containers and the attributes of objects.

    Each comes after the expression that leads there from `path`. Without a `path` none is made, which is quicker.
    With `entered`, which keeps containers by their ids, one that is reached again counts as a plain value.
    """
    if depth == _MAX_DEPTH or isinstance(value, _SCALARS) or is_array_like(value) or id(value) in (entered or ()):
        inside = []
    elif isinstance(value, Mapping):
        inside = [(path and f"{path}[{name!r}]", item) for name, item in value.items()]
    elif isinstance(value, list | tuple | deque):
        inside = [(path and f"{path}[{number}]", item) for number, item in enumerate(value)]
    else:
        inside = [(path and f"{path}.{name}", item) for name, item in attributes_of(value).items()]
    if not inside:
        yield path, value
    elif entered is not None:
        entered[id(value)] = value
    for own_path, item in inside:
        yield from leaves_of(item, own_path, depth + 1, entered)


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's own attributes, in its `__dict__` and its slots. None of its code is run."""
    if isinstance(value, type):
        return {}
    found = {}
    # Not the names in `__slots__`, which may be one string, and has private ones unmangled.
    for members in (vars(kind) for kind in type(value).__mro__ if "__slots__" in vars(kind)):
        for name, member in members.items():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    return {name: item for name, item in found.items() if isinstance(name, str) and not name.startswith("__")}


def is_array(value: Any) -> bool:
    """Whether it is a tensor, a NumPy array or a Pillow image."""
    return isinstance(value, torch.Tensor) or hasattr(type(value), "__array_interface__")


def is_array_like(value: Any) -> bool:
    """As `is_array`, and also for the arrays of Arrow, pandas and others."""
    return is_array(value) or (hasattr(type(value), "__array__") and not isinstance(value, Mapping))


def estimated_bytes(value: Any) -> int:
    """About how much memory a batch takes."""
    return sum(_bytes_of(leaf) for _, leaf in leaves_of(value, entered={}))


def _bytes_of(leaf: Any) -> int:
    if isinstance(leaf, torch.Tensor):
        return leaf.numel() * leaf.element_size()
    return np.asarray(leaf).nbytes if is_array(leaf) else sys.getsizeof(leaf)
