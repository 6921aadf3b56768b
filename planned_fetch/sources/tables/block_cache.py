"""The decoded blocks that one process keeps."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from planned_fetch.sources.tables.columns import Column, joined

Block: TypeAlias = dict[str, Column]


class BlockCache:
    """The blocks used most recently, up to `budget_bytes`, and always the latest one.

    Safe under threads and forks. A pickled copy is empty.
    """

    def __init__(self, budget_bytes: int, starts: Sequence[int]) -> None:
        """`starts` has the first row of each block, and then the number of rows."""
        self._budget_bytes = budget_bytes
        self._starts = starts
        self._blocks: OrderedDict[int, Block] = OrderedDict()
        # Once every block is held, columns of the whole table. The blocks are then views of these.
        self.whole: Mapping[str, Column] = {}
        self._start_in_this_process()
        _CACHES.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self._budget_bytes, self._starts)

    def __contains__(self, number: int) -> bool:
        return number in self._blocks

    def get(self, number: int, decode: Callable[[int], Block]) -> Block:
        """A block. Threads that ask for it together share one call of `decode`."""
        block = self._held(number)
        if block is not None:
            return block
        with self._decoding.setdefault(number, threading.Lock()):
            block = self._held(number)
            if block is None:
                block = decode(number)
                self._hold(number, block)
            return block

    def _start_in_this_process(self) -> None:
        self._lock = threading.Lock()
        self._decoding: dict[int, threading.Lock] = {}
        self.held_bytes = sum(map(_bytes_of, self._blocks.values()))

    def _held(self, number: int) -> Block | None:
        with self._lock:
            if number in self._blocks:
                self._blocks.move_to_end(number)
            return self._blocks.get(number)

    def _hold(self, number: int, block: Block) -> None:
        with self._lock:
            self._blocks[number] = block
            self.held_bytes += _bytes_of(block)
            while self.held_bytes > self._budget_bytes and len(self._blocks) > 1:
                self.held_bytes -= _bytes_of(self._blocks.popitem(last=False)[1])
            if len(self._blocks) == len(self._starts) - 1:
                self._join_blocks()

    def _join_blocks(self) -> None:
        """One array a column lets a batch be gathered in one go. Nothing is evicted from here on."""
        blocks = [self._blocks[number] for number in range(len(self._blocks))]
        if len(blocks) == 1:
            self.whole = blocks[0]
            return
        whole = {}
        for name in list(blocks[0]):
            # A column is held twice while it is joined.
            if self.held_bytes + sum(block[name].nbytes for block in blocks) > self._budget_bytes:
                continue
            column = joined([block[name] for block in blocks])
            if column is not None:
                whole[name] = column
                for number, block in enumerate(blocks):
                    block[name] = column[self._starts[number] : self._starts[number + 1]]
        self.whole = whole


def _bytes_of(block: Block) -> int:
    return sum(column.nbytes for column in block.values())


def _restart_caches() -> None:
    """A forked child keeps the blocks, but not the locks: their holders were left behind."""
    for cache in _CACHES:
        cache._start_in_this_process()


_CACHES: weakref.WeakSet[BlockCache] = weakref.WeakSet()
os.register_at_fork(after_in_child=_restart_caches)
