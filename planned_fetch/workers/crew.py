"""The threads of one worker, reading the parts of many tasks at once."""

import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

import attrs

from planned_fetch.sources.routing import Route
from planned_fetch.workers.board import Board, Desk
from planned_fetch.workers.job import Job
from planned_fetch.workers.reader import Reader
from planned_fetch.workers.tasks import Task

# Called once for every task, cancelled or not, with the seconds that its reads took. It finishes the job.
Conclude = Callable[[Job, Desk, float], None]


def work_alone(reader: Reader, task: Task, board: Board, desk: Desk, conclude: Conclude) -> None:
    """A whole task on the calling thread."""
    started, job = time.perf_counter(), Job(reader, task)
    for part in () if board.is_cancelled(task.id) else job.begin(desk):
        if board.is_cancelled(task.id):
            break
        job.read(part, desk)
    conclude(job, desk, time.perf_counter() - started)
    desk.clear()


def stack_of(thread_id: int | None) -> str:
    frame = sys._current_frames().get(thread_id or 0)
    return "".join(traceback.format_stack(frame)) if frame else ""


def shows_idle_thread(stack: str) -> bool:
    return f"in {Crew._wait_for_work.__name__}\n" in stack


@attrs.define
class _Progress:
    job: Job
    parts_left: int
    busy_s: float = 0.0


class Crew:
    """Parts are taken in plan order, by whichever thread is free, so a slow sample holds up only itself."""

    def __init__(self, reader: Reader, board: Board, conclude: Conclude, on_crash: Callable[[], None]) -> None:
        self._reader, self._board, self._conclude, self._on_crash = reader, board, conclude, on_crash
        # Entered directly: Ctrl-C inside a Condition's own __enter__ or __exit__ would leave it held.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._tasks: deque[Task] = deque()
        self._parts: deque[tuple[_Progress, Route]] = deque()
        self._busy_threads = 0
        self._is_beginning = False
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._work, args=(board.desk(n),), name=f"planned_fetch-{n}", daemon=True)
            for n in range(reader.recipe.threads)
        ]
        try:
            for thread in self._threads:
                thread.start()
        except BaseException:
            self.close(0.0)
            raise

    def submit(self, task: Task) -> None:
        with self._lock:
            self._tasks.append(task)
            self._changed.notify()

    def close(self, wait_s: float) -> None:
        """A thread that is stuck in a read cannot be ended. It ends when its read does."""
        # Garbage collection may close a loader on any thread, even one of these while it holds the lock.
        is_own_thread = threading.current_thread() in self._threads
        if is_own_thread:
            threading.Thread(target=self.close, args=(0.0,), daemon=True).start()
            return
        with self._lock:
            self._is_closed = True
            self._changed.notify_all()
        deadline = time.monotonic() + wait_s
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(max(0.0, deadline - time.monotonic()))

    def stacks(self) -> str:
        stacks = dict.fromkeys(stack_of(thread.ident) for thread in self._threads)
        return "\n".join(stack for stack in stacks if not shows_idle_thread(stack))

    def _work(self, desk: Desk) -> None:
        try:
            while (work := self._wait_for_work()) is not None:
                if isinstance(work, Task):
                    self._begin(work, desk)
                else:
                    self._read(*work, desk)
                del work  # Or an idle thread would keep its last batch.
                desk.clear()
                with self._lock:
                    self._busy_threads -= 1
        except BaseException:
            # Such as sys.exit() in a dataset. The desk still shows where.
            traceback.print_exc()
            self._on_crash()

    def _wait_for_work(self) -> Task | tuple[_Progress, Route] | None:
        with self._lock:
            while not (self._is_closed or self._parts or self._may_begin()):
                self._changed.wait()
            if self._is_closed:
                return None
            self._busy_threads += 1
            if self._parts:
                return self._parts.popleft()
            self._is_beginning = True
            return self._tasks.popleft()

    def _may_begin(self) -> bool:
        if self._is_beginning or not self._tasks:
            return False
        needs_quiet = self._tasks[0].careful or self._reader.needs_hooks_for(self._tasks[0].epoch)
        return not (needs_quiet and self._busy_threads)

    def _begin(self, task: Task, desk: Desk) -> None:
        job, parts = Job(self._reader, task), []
        if task.careful or self._board.is_cancelled(task.id):
            work_alone(self._reader, task, self._board, desk, self._conclude)
        else:
            for route in job.begin(desk):
                parts += route.divided()
            if not parts:
                self._conclude(job, desk, 0.0)
        progress = _Progress(job, len(parts))
        with self._lock:
            self._parts.extend((progress, part) for part in parts)
            self._is_beginning = False
            self._changed.notify(len(parts) + 1)

    def _read(self, progress: _Progress, part: Route, desk: Desk) -> None:
        started = time.perf_counter()
        if not self._board.is_cancelled(progress.job.task.id):
            progress.job.read(part, desk)
        with self._lock:
            progress.busy_s += time.perf_counter() - started
            progress.parts_left -= 1
            is_last = progress.parts_left == 0
        if is_last:
            self._conclude(progress.job, desk, progress.busy_s)
