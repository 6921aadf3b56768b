"""Batches that the trainer holds in shared memory: how many there may be, and who else can see them."""

import os
import select
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from planned_fetch.workers.arena import Bytes
from planned_fetch.workers.packing import private_copy, unpack

# Past this, batches are copied out. A user who keeps every batch then holds neither slots nor descriptors.
_MAX_BATCHES_ON_LOAN = 16

_all_loans: "weakref.WeakSet[Loans]" = weakref.WeakSet()


class Loans:
    """The delivered batches of one loader that are still viewed."""

    def __init__(self) -> None:
        self._batches: list[list[weakref.ref[Bytes]]] = []
        _all_loans.add(self)

    def lend(self, leases: list[Bytes]) -> list[Bytes]:
        """The leases themselves, or copies. The user is never waited for."""
        _forks.forget_ended()
        self._batches = [batch for batch in self._batches if any(lease() is not None for lease in batch)]
        if len(self._batches) >= _MAX_BATCHES_ON_LOAN:
            return [private_copy(lease) for lease in leases]
        self._batches.append([weakref.ref(lease) for lease in leases])
        return leases

    def viewed(self) -> list[Bytes]:
        return [array for batch in self._batches for lease in batch if (array := lease()) is not None]


@attrs.frozen(eq=False)
class SharedParcel:
    _stream: bytes | None
    _leases: list[Bytes]
    _loans: Loans
    nbytes: int

    def open(self) -> Any:
        return unpack(self._stream, self._loans.lend(self._leases) if self._leases else [])


class _Forks:
    """A child that the user forks sees the batches of that moment, so they stay leased until it ends.

    The child inherits the writing end of a pipe, whose closing tells that it has ended.
    """

    def __init__(self) -> None:
        self._held: dict[int, list[Bytes]] = {}
        self.this_thread = threading.local()

    def before(self) -> None:
        self.this_thread.writing_end = None
        if getattr(self.this_thread, "is_starting_worker", False):
            return
        self.forget_ended()
        viewed = [lease for loans in list(_all_loans) for lease in loans.viewed()]
        if viewed:
            reading_end, self.this_thread.writing_end = os.pipe()
            self._held[reading_end] = viewed

    def after_in_parent(self) -> None:
        if self.this_thread.writing_end is not None:
            os.close(self.this_thread.writing_end)

    def forget_ended(self) -> None:
        if not self._held:
            return
        poller = select.poll()
        for reading_end in list(self._held):
            poller.register(reading_end, select.POLLIN)
        for reading_end, _ in poller.poll(0):
            if self._held.pop(reading_end, None) is not None:
                os.close(reading_end)


_forks = _Forks()
os.register_at_fork(before=_forks.before, after_in_parent=_forks.after_in_parent)


@contextmanager
def starting_own_worker() -> Iterator[None]:
    """Our workers outlive many batches and look at none, so a fork inside this holds nothing."""
    _forks.this_thread.is_starting_worker = True
    try:
        yield
    finally:
        _forks.this_thread.is_starting_worker = False
