"""Counting what a source reads."""

import os
import threading
from collections import defaultdict
from typing import Any, NamedTuple


class Traffic(NamedTuple):
    # As stored: what came from the files.
    bytes_read: int = 0
    # The share of the stored bytes that belongs to the samples which were asked for.
    bytes_used: int = 0
    requests: int = 0
    # Samples whose read found all of its blocks decoded already.
    cache_hits: int = 0

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(sum, zip(self, other, strict=True)))


class Meter:
    """One process's traffic. Any thread may add to it, and a forked or pickled copy starts from nothing."""

    def __init__(self) -> None:
        # A row for each thread, so that no lock is needed, and none can be inherited while it is held.
        self._rows: defaultdict[tuple[int, int], Traffic] = defaultdict(Traffic)

    def __reduce__(self) -> tuple[Any, ...]:
        return Meter, ()

    def add(self, *, bytes_read: int = 0, bytes_used: int = 0, requests: int = 0, cache_hits: int = 0) -> None:
        thread = os.getpid(), threading.get_ident()
        read, used, asked, hits = self._rows[thread]
        self._rows[thread] = Traffic(read + bytes_read, used + bytes_used, asked + requests, hits + cache_hits)

    def total(self) -> Traffic:
        process = os.getpid()
        rows = [row for (owner, _), row in self._rows.copy().items() if owner == process]
        return Traffic(*map(sum, zip(*rows, strict=True)))
