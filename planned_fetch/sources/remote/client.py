"""Making requests of a file system: only so many at once, and again while they fail for a passing reason."""

import itertools
import logging
import os
import pickle
import random
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

from pyarrow.fs import FileSystem

from planned_fetch.sources.meter import Meter
from planned_fetch.sources.remote.faults import lasting_fault

Answer = TypeVar("Answer")
# For a URL, the file system that has it and its path there.
Locate: TypeAlias = Callable[[str], tuple[FileSystem, str]]
Request: TypeAlias = tuple[str, Callable[[FileSystem, str], Answer]]

DEFAULT_CONCURRENT_REQUESTS = 64
# Long enough for a server to restart.
PATIENCE_S = 60.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0
_QUIET_S = 5.0
# After this long without a request, the server may have been back in between.
_OUTAGE_MEMORY_S = 10.0
# Arrow's S3 client has no more connections than this, and makes further requests wait.
_CONNECTIONS_PER_COPY = 25

_logger = logging.getLogger("planned_fetch")
# Not the global generator, which belongs to the user's code.
_jitter = random.SystemRandom()


class Client:
    """Each process has its own connections: on one that a fork had shared, it could get another's answer."""

    def __init__(self, locate: Locate, parallelism: int, meter: Meter) -> None:
        self.meter = meter
        self._pickled_locate = pickle.dumps(locate)
        self._parallelism = parallelism
        # A forked child keeps its parent's, since to drop them would close the parent's connections.
        self._by_process: dict[int, tuple[ThreadPoolExecutor, _Copies]] = {}
        # The first and the latest failure since the last answer. All callers wait out one patience together.
        self._outage: tuple[float, float] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_by_process": {}, "_outage": None}

    def ask(self, requests: Sequence[Request[Answer]], patience_s: float | None = None) -> list[Answer]:
        """Raises `FileNotFoundError`, `PermissionError` or, after too long with no answer, `ConnectionError`."""
        patience_s = PATIENCE_S if patience_s is None else patience_s
        answers: dict[int, Answer] = {}
        pause_s, has_warned, answered_at = _FIRST_PAUSE_S, False, self._silent_since()
        while True:
            answered = len(answers)
            if (failure := self._try(requests, answers)) is None:
                return [answers[slot] for slot in range(len(requests))]
            if len(answers) > answered:
                pause_s, answered_at = _FIRST_PAUSE_S, time.monotonic()
            path, error = failure
            waited_s = (now := time.monotonic()) - answered_at
            self._outage = answered_at, now
            if waited_s >= patience_s:
                raise ConnectionError(
                    f"Requests for {path} have failed for {waited_s:.0f} s. Check the endpoint, the network and "
                    f"the server. The last error was: {error!s:.300}"
                ) from error
            if waited_s >= _QUIET_S and not has_warned:
                has_warned = True
                _logger.warning("Requests for %s fail, and are tried again: %.300s", path, error)
            time.sleep(pause_s * _jitter.uniform(0.5, 1))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def rest(self) -> None:
        """End this process's threads. Another request would start new ones."""
        if own := self._by_process.pop(os.getpid(), None):
            own[0].shutdown(wait=False)

    def _silent_since(self) -> float:
        now, outage = time.monotonic(), self._outage
        return outage[0] if outage is not None and now - outage[1] <= _OUTAGE_MEMORY_S else now

    def _try(self, requests: Sequence[Request[Answer]], answers: dict[int, Answer]) -> tuple[str, OSError] | None:
        """Adds to `answers`. After a failure, which it returns, the requests not yet sent wait for the next try."""
        pool, copies = self._of_this_process()

        def send(path: str, request: Callable[[FileSystem, str], Answer]) -> Answer:
            self.meter.add(requests=1)
            answer = request(*copies.of_this_thread()(path))
            self._outage = None
            return answer

        futures = {slot: pool.submit(send, *request) for slot, request in enumerate(requests) if slot not in answers}
        failure = None
        try:
            for slot, future in futures.items():
                try:
                    if not future.cancelled():
                        answers[slot] = future.result()
                except OSError as error:
                    path = requests[slot][0]
                    if (fault := lasting_fault(path, error)) is not None:
                        raise fault from None
                    if failure is None:
                        failure = path, error
                        _cancel(futures.values())
        finally:
            _cancel(futures.values())
        return failure

    def _of_this_process(self) -> tuple[ThreadPoolExecutor, "_Copies"]:
        if (process := os.getpid()) not in self._by_process:
            pool = ThreadPoolExecutor(self._parallelism, "planned_fetch-request")
            self._by_process.setdefault(process, (pool, _Copies(self._pickled_locate)))
        return self._by_process[process]


class _Copies:
    """As few copies of a file system as give each thread a connection."""

    def __init__(self, pickled_locate: bytes) -> None:
        self._pickled_locate = pickled_locate
        self._lock = threading.Lock()
        self._thread = threading.local()
        self._seats = itertools.count()
        self._copies: list[Locate] = []

    def of_this_thread(self) -> Locate:
        if not hasattr(self._thread, "locate"):
            with self._lock:
                if next(self._seats) >= len(self._copies) * _CONNECTIONS_PER_COPY:
                    self._copies.append(pickle.loads(self._pickled_locate))
                self._thread.locate = self._copies[-1]
        locate: Locate = self._thread.locate
        return locate


def _cancel(futures: Iterable[Future[Any]]) -> None:
    for future in futures:
        future.cancel()
