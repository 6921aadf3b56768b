"""Copying a batch to an accelerator, in three calls that need not follow each other at once.

`begin` gets the batch into pinned memory, `send` queues its copy on a stream of our own, and `receive` makes the
trainer's stream wait for that. Every call to the accelerator is made on the trainer's thread, since one from another
thread would invalidate a CUDA graph that the trainer is capturing. Other threads only copy bytes.
"""

import contextlib
import ctypes
import dataclasses
import functools
import os
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from typing import Any, NamedTuple

import attrs
import torch

from planned_fetch.collate import attributes_of, is_plain_tensor, map_leaves
from planned_fetch.workers.process.arena import MAX_IDLE_REPLIES, Bytes, alias_of_slot

# A smaller tensor is pinned at once, and a smaller batch is copied at once: a thread or a stream would cost more.
_LARGE_BYTES = 2**19
# CUDA copies this much without waiting even from memory that is not pinned.
_MAX_UNPINNED_BYTES = 2**16
# One thread copies at a tenth of what the bus can carry.
_COPYING_THREADS = 4
# Fewer small tensors of a dtype than this are quicker to copy one by one.
_MIN_JOINED = 4
# That of CUDA's allocator: some kernels round differently by alignment.
_ALIGNMENT_BYTES = 512
# If the trainer runs further ahead of the device, it waits, so that pinned memory and leased slots stay bounded.
_MAX_UNFINISHED = 6


class Accelerator:
    """The calls that need an accelerator."""

    def __init__(self, device: torch.device | None) -> None:
        if device is not None and device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        self.device = device
        self._stream = None if device is None else torch.Stream(device)

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        # `pin_memory` keeps the strides, and then fails to write to an expanded tensor, such as position ids.
        is_expanded = _has_own_memory(tensor) and 0 in tensor.stride()
        return (tensor.contiguous() if is_expanded else tensor).pin_memory()

    def empty_pinned(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(like, device="cpu", pin_memory=True)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Queue a copy on the current stream. Pinned memory is read later, and any other before this returns."""
        return tensor.to(self.device, non_blocking=True)

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[torch.Stream]:
        """Run a block on our stream."""
        assert self._stream is not None
        index, trainers = torch.accelerator.current_device_index(), torch.accelerator.current_stream(self.device)
        # The block may read what the trainer has queued, or reuse the memory of a tensor that `hand_over` missed.
        self._stream.wait_stream(trainers)
        torch.accelerator.set_stream(self._stream)
        try:
            yield self._stream
        finally:
            torch.accelerator.set_stream(trainers)
            torch.accelerator.set_device_index(index)

    def hand_over(self, batch: Any, event: torch.Event) -> None:
        """Make the trainer's stream wait for a batch. The trainer itself goes on."""
        trainers = torch.accelerator.current_stream(self.device)
        trainers.wait_event(event)
        # Or our stream could reuse this memory once the trainer drops it, though its kernels may not have run.
        for tensor in _tensors_in(batch, {}):
            if _has_own_memory(tensor) and tensor.device == self.device:
                tensor.record_stream(trainers)

    def finish(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def register(self, memory: Bytes) -> None:
        # Portable, so that it counts as pinned for every device.
        if status := int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 1)):
            raise RuntimeError(
                f"CUDA would not pin {memory.nbytes:,} bytes of a worker's shared memory (error {status}). "
                'Leave device_copy="direct" out.'
            )

    def unregister(self, memory: Bytes) -> None:
        torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)


@attrs.define(eq=False)
class Transfer:
    """One batch on its way. `value` is the batch as it is at the moment."""

    value: Any
    # What the copies read, which has to stay as it is until they are done.
    held: list[Any] = attrs.Factory(list)
    pinning: list[Future[None]] = attrs.Factory(list)
    is_small: bool = False
    is_sent: bool = False
    event: torch.Event | None = None

    @property
    def is_pinned(self) -> bool:
        return all(future.done() for future in self.pinning)


class Copier:
    """Pins batches, and copies them to the accelerator's device if it has one.

    If `is_direct`, large tensors are copied from the workers' arenas as they lie, and small ones are joined.
    """

    def __init__(self, accelerator: Accelerator, is_direct: bool, worker_count: int, is_inline: bool) -> None:
        self._accelerator, self._is_inline = accelerator, is_inline
        self._slots = _PinnedSlots(accelerator, MAX_IDLE_REPLIES * worker_count) if is_direct else None
        self._threads = ThreadPoolExecutor(_COPYING_THREADS, "planned_fetch-pin")
        self._unfinished: deque[tuple[torch.Event, list[Any]]] = deque()
        # Not at exit, when the accelerator may have shut down.
        weakref.finalize(self, _release, accelerator, self._slots, self._unfinished, os.getpid()).atexit = False

    def begin(self, batch: Any, is_transformed: bool) -> Transfer:
        """Begin to pin a batch. One that is small, and is not to be transformed, is copied at once instead."""
        if self._accelerator.device is not None:
            leaves = _movable_in(batch)
            if self._is_inline and any(map(_is_read_late, leaves)):
                # It may be a buffer of the user's, which the next read fills again.
                batch = _map_movable(batch, lambda leaf: leaf.clone() if _is_read_late(leaf) else leaf)
                leaves = _movable_in(batch)
            if not is_transformed and _are_small(leaves):
                return Transfer(self._copy(batch, leaves), is_small=True, is_sent=True)
        transfer = Transfer(None)
        if self._slots is not None:
            self._slots.count_batch()
            transfer.held.append(batch)
        transfer.value = _map_movable(batch, functools.partial(self._pin, transfer))
        return transfer

    def send(self, transfer: Transfer, transform: Callable[[Any], Any] | None) -> None:
        """Queue the copy and the transform of a batch, once it is pinned."""
        for future in transfer.pinning:
            future.result()
        if self._accelerator.device is not None:
            while self._unfinished and (len(self._unfinished) >= _MAX_UNFINISHED or self._unfinished[0][0].query()):
                self._unfinished[0][0].synchronize()
                self._unfinished.popleft()
            transfer.held.append(transfer.value)
            with self._accelerator.own_stream() as stream:
                try:
                    batch = self._copy(transfer.value)
                    transfer.value = batch if transform is None else transform(batch)
                finally:
                    transfer.event = stream.record_event()
                    self._unfinished.append((transfer.event, transfer.held))
        transfer.held, transfer.is_sent = [], True

    def receive(self, transfer: Transfer) -> Any:
        """Return a batch that has been sent, ready for use on the trainer's current stream."""
        if transfer.event is not None:
            self._accelerator.hand_over(transfer.value, transfer.event)
        return transfer.value

    def _pin(self, transfer: Transfer, leaf: Any) -> Any:
        """A leaf in pinned memory. A large tensor's bytes are there only once `transfer.pinning` is done."""
        if not _is_dense(leaf):
            return self._pin_now(leaf)
        if leaf.nbytes < _LARGE_BYTES:
            return self._pin_now(leaf) if self._slots is None else leaf
        if self._slots is not None and (view := self._slots.view_of(leaf)) is not None:
            return view
        pinned, part_bytes = self._accelerator.empty_pinned(leaf), -(-leaf.nbytes // _COPYING_THREADS)
        transfer.pinning += [
            self._threads.submit(_copy_bytes, pinned, leaf, start, min(part_bytes, leaf.nbytes - start))
            for start in range(0, leaf.nbytes, part_bytes)
        ]
        return pinned

    def _pin_now(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self._accelerator.pinned(leaf) if leaf.is_cpu else leaf
        return leaf.pin_memory() if _has(leaf, "pin_memory") else _map_inside(leaf, self._pin_now)

    def _copy(self, batch: Any, leaves: list[Any] | None = None) -> Any:
        """Queue a batch's copy. `leaves` is `_movable_in(batch)`, if the caller has that already."""
        by_dtype: defaultdict[torch.dtype, list[torch.Tensor]] = defaultdict(list)
        # It keeps the tensors to the end. A mapping may make new ones at each look, which must not get their ids.
        for leaf in () if self._slots is None else leaves or _movable_in(batch):
            if _is_dense(leaf) and 0 < leaf.nbytes < _LARGE_BYTES:
                by_dtype[leaf.dtype].append(leaf)
        # A tensor that is twice in the batch gets two copies, as from `to()`: labels are often masked in place.
        joined: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        for tensors in by_dtype.values():
            if len(tensors) >= _MIN_JOINED:
                for tensor, on_device in zip(tensors, self._copy_joined(tensors), strict=True):
                    joined[id(tensor)].append(on_device)

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if copies := joined.get(id(tensor)):
                return copies.pop()
            is_pinned_late = tensor.layout is torch.strided and _MAX_UNPINNED_BYTES < tensor.nbytes < _LARGE_BYTES
            return self._accelerator.copy(self._pin_now(tensor) if is_pinned_late else tensor)

        return moved(batch, self._accelerator.device, copy)

    def _copy_joined(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Copy tensors in one piece. They have one dtype, since torch.save refuses a storage that has several."""
        *starts, size = accumulate((_rounded_up(tensor.nbytes, _ALIGNMENT_BYTES) for tensor in tensors), initial=0)
        whole = self._accelerator.empty_pinned(torch.empty(size, dtype=torch.uint8, device="cpu"))
        for tensor, start in zip(tensors, starts, strict=True):
            ctypes.memmove(whole.data_ptr() + start, tensor.data_ptr(), tensor.nbytes)
        # Not slices of the storage, on which `record_stream` would silently do nothing.
        storage = self._accelerator.copy(whole).untyped_storage()
        return [_laid_out_as(tensor, storage, start) for tensor, start in zip(tensors, starts, strict=True)]


class _PinnedSlot(NamedTuple):
    memory: Bytes
    generation: int
    last_batch: int


class _PinnedSlots:
    """The arenas' slots that are registered as pinned memory.

    They are registered at other addresses than the user sees. Or the user's own copy of an array in such a slot would
    go on after the array's lease has ended.
    """

    def __init__(self, accelerator: Accelerator, max_idle_batches: int) -> None:
        self._accelerator, self._max_idle_batches = accelerator, max_idle_batches
        # By address, the longest unused first.
        self._slots: OrderedDict[int, _PinnedSlot] = OrderedDict()
        self._batch_count = 0

    def view_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The tensor as pinned memory, if it begins a slot. The view holds no lease."""
        if (found := alias_of_slot(tensor.data_ptr())) is None:
            return None
        memory, generation = found
        known = self._slots.get(address := memory.ctypes.data)
        # After the worker has freed a slot's pages, the device would still read the old ones.
        if known is not None and known.generation == generation and known.memory.nbytes >= tensor.nbytes:
            memory = self._slots.pop(address).memory
        else:
            if known is not None:
                self._accelerator.unregister(self._slots.pop(address).memory)
            # Rounded up, so that batches of changing size seldom need another registration.
            memory = memory[: _rounded_up(tensor.nbytes, memory.nbytes // 8)]
            self._accelerator.register(memory)
        self._slots[address] = _PinnedSlot(memory, generation, self._batch_count)
        return _laid_out_as(tensor, torch.from_numpy(memory).untyped_storage())

    def count_batch(self) -> None:
        """Count a batch, and unpin the slots that have long been unused, such as a dead worker's."""
        self._batch_count += 1
        while self._slots and self._batch_count - next(iter(self._slots.values())).last_batch > self._max_idle_batches:
            self._accelerator.unregister(self._slots.popitem(last=False)[1].memory)

    def close(self) -> None:
        while self._slots:
            self._accelerator.unregister(self._slots.popitem()[1].memory)


def _release(accelerator: Accelerator, slots: _PinnedSlots | None, unfinished: deque[Any], owner_pid: int) -> None:
    # A forked child has copies of these objects, but cannot call the accelerator.
    if os.getpid() == owner_pid:
        if unfinished:
            accelerator.finish()
        if slots is not None:
            slots.close()


def moved(batch: Any, device: torch.device | None, copy: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A batch with `copy` of each tensor, and with `to(device)` of each other object that has that method."""
    return _map_movable(batch, functools.partial(_move, device, copy))


def _move(device: torch.device | None, copy: Callable[[torch.Tensor], torch.Tensor], leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return copy(leaf)
    return leaf.to(device) if _has(leaf, "to") else _map_inside(leaf, functools.partial(_move, device, copy))


def _map_movable(batch: Any, apply: Callable[[Any], Any]) -> Any:
    """The same structure with `apply` on its tensors, and on other objects that pin or move themselves."""
    kind = type(batch)
    if kind is torch.Tensor:
        return apply(batch)
    if kind is dict:
        return {key: _map_movable(item, apply) for key, item in batch.items()}
    if kind is list:
        return [item if type(item) in (str, bytes) else _map_movable(item, apply) for item in batch]
    # Transformers' mappings have a `to` that waits for the copy, so they are entered.
    if _has(batch, "pin_memory") or (_has(batch, "to") and not isinstance(batch, Mapping)):
        return apply(batch)
    return _map_inside(batch, apply)


def _map_inside(value: Any, apply: Callable[[Any], Any]) -> Any:
    """As `_map_movable` for what a container holds, whatever methods the container has."""
    return map_leaves(value, lambda item, path: _map_movable(item, apply) if path else item, lambda it: it is value)


def _movable_in(batch: Any) -> list[Any]:
    found: list[Any] = []
    _map_movable(batch, lambda leaf: found.append(leaf) or leaf)  # type: ignore[func-returns-value]
    return found


def _tensors_in(value: Any, seen: dict[int, Any], is_in_object: bool = False) -> Iterator[torch.Tensor]:
    """The tensors in a batch, which a transform or a `to()` may have put in objects of any kind.

    An object inside another is entered only if it could have been moved, since it may be a whole dataset. Unlike
    `leaves_of`, this enters array-likes, has no greatest depth, and passes over plain values quickly.
    """
    if isinstance(value, torch.Tensor):
        yield value
        return
    if id(value) in seen:
        return
    seen[id(value)] = value
    inside: Iterable[Any] = ()
    if isinstance(value, Mapping):
        inside = value.values()
    elif isinstance(value, list | tuple | deque):
        inside = value
    elif not is_in_object or dataclasses.is_dataclass(value) or _has(value, "to"):
        inside, is_in_object = attributes_of(value).values(), True
    for item in inside:
        if type(item) not in (str, bytes, int, float):
            yield from _tensors_in(item, seen, is_in_object)


def _is_read_late(leaf: Any) -> bool:
    """Whether the device would read a tensor where it lies, at some later time. A large dense one is copied first."""
    if not _has_own_memory(leaf) or not leaf.is_cpu or not leaf.is_pinned():
        return False
    return leaf.nbytes < _LARGE_BYTES or not _is_dense(leaf)


def _are_small(leaves: list[Any]) -> bool:
    """Whether they have only a few bytes to copy, and no object whose size is unknown."""
    are_plain = all(type(leaf) is torch.Tensor and leaf.layout is torch.strided for leaf in leaves)
    return are_plain and sum(leaf.nbytes for leaf in leaves) < _LARGE_BYTES


def _has(value: Any, method: str) -> bool:
    # A mapping whose keys are its attributes may raise KeyError for any other.
    return callable(getattr(type(value) if isinstance(value, Mapping) else value, method, None))


def _has_own_memory(leaf: Any) -> bool:
    """Whether it is a tensor that `record_stream` takes: not a sparse one, nor a wrapper such as `DTensor`."""
    if not isinstance(leaf, torch.Tensor) or type(leaf).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return leaf.layout is torch.strided and not (leaf.is_nested or leaf.is_quantized)


def _is_dense(leaf: Any) -> bool:
    """Whether it is a tensor whose values are just the `nbytes` from its `data_ptr()`."""
    if not is_plain_tensor(leaf) or leaf.is_conj() or leaf.is_neg():
        return False
    return bool(leaf.is_contiguous() or leaf.is_contiguous(memory_format=torch.channels_last))


def _laid_out_as(tensor: torch.Tensor, storage: torch.UntypedStorage, start_byte: int = 0) -> torch.Tensor:
    empty = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return empty.set_(storage, start_byte // tensor.itemsize, tensor.shape, tensor.stride())


def _rounded_up(value: int, step: int) -> int:
    return -(-value // step) * step


def _copy_bytes(target: torch.Tensor, source: torch.Tensor, start: int, nbytes: int) -> None:
    ctypes.memmove(target.data_ptr() + start, source.data_ptr() + start, nbytes)
