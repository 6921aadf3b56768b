"""Delivering steps: through a pass, or through `fetch_samples`."""

from collections.abc import Iterator
from typing import Any

from planned_fetch.arguments import MAX_INT64
from planned_fetch.loader.cursor import Cursor
from planned_fetch.loader.requests import Wanted
from planned_fetch.loader.window import Feed, Window
from planned_fetch.planning.plan import StepPlan
from planned_fetch.planning.planner import Planner
from planned_fetch.sources.routing import Style, leaves, style_of


class Run:
    """Keeps the cursor and the window in step. The cursor moves only once a step is in hand."""

    def __init__(self, planner: Planner | None, window: Window, length: int, rank: int, world_size: int) -> None:
        self.planner, self.window, self.length = planner, window, length
        self.cursor = Cursor(planner)
        self.last_plan: StepPlan | None = None
        self.has_fetched = False
        self._rank, self._world_size = rank, world_size
        self._last_fetched_step: int | None = None
        self._workers_epoch: int | None = None

    def required_planner(self) -> Planner:
        if self.planner is None:
            raise TypeError("A loader without a planner has no steps. Give it a Planner, or call fetch_samples.")
        return self.planner

    def follow_cursor(self) -> None:
        self.window.drop_unless_at(self.cursor.step)

    def begin_pass(self) -> tuple[int, Feed]:
        if (length := len(self.window.pool.recipe.dataset)) != self.length:
            raise ValueError(
                f"The dataset had {self.length} samples when the loader was made, and now has {length}. "
                "Make a new planner and loader for it."
            )
        self._renew_workers()
        return self.cursor.begin_pass(), Feed(self.required_planner(), self._rank, self._world_size, True)

    def end_pass(self, number: int) -> None:
        if self.cursor.is_open(number):
            self.cursor.end_pass()
            self._renew_workers()

    def read_ahead_stop(self, epoch: int) -> int:
        return MAX_INT64 if self.window.pool.reads_across_epochs else self.required_planner().steps(epoch).stop

    def next_batch(self, feed: Feed, stop: int) -> Any:
        self.last_plan, batch = self.window.take(feed, self.cursor.step, stop)
        self.cursor.advance(self.last_plan.epoch)
        return batch

    def fetch(self, wanted: Wanted, advance: bool) -> list[Any]:
        if not wanted.keys:
            return []
        cursor = self.cursor
        if not cursor.is_in_pass and self._workers_epoch != cursor.epoch:
            self._renew_workers()
            self._workers_epoch = cursor.epoch
        feed, plan = self._recognise(wanted)
        if feed and plan and plan.step - 1 == self._last_fetched_step and not cursor.is_in_pass:
            _, samples = self.window.take(feed, plan.step, self.read_ahead_stop(plan.epoch))
        else:
            samples = self._fetch_only(wanted, plan.step if plan else wanted.step)
        self.has_fetched = True
        if plan is not None:
            self._last_fetched_step = plan.step
            if advance and plan.step == cursor.step and not cursor.is_in_pass:
                cursor.advance(plan.epoch)
                self.last_plan = plan
        elif self.planner is None:
            cursor.mark_used()
        return list(samples)

    def _recognise(self, wanted: Wanted) -> tuple[Feed, StepPlan] | tuple[None, None]:
        """The step whose keys these are, whole or as this rank's share, if it is one that could be expected."""
        if self.planner is None:
            return None, None
        following = None if self._last_fetched_step is None else self._last_fetched_step + 1
        for step in dict.fromkeys((self.cursor.step, following, wanted.step)):
            for share in dict.fromkeys([(self._rank, self._world_size), (0, 1)]) if step is not None else ():
                feed = Feed(self.planner, *share, False)
                if wanted.are_exactly(plan := feed.plan(step)):  # type: ignore[arg-type]
                    return feed, plan
        return None, None

    def _fetch_only(self, wanted: Wanted, step: int | None) -> list[Any]:
        pool = self.window.pool
        # A call to __getitems__ is seeded from all its keys, so dividing it would tie it to the worker count.
        is_divisible = all(style_of(leaf) is not Style.GETITEMS for leaf in leaves(pool.recipe.dataset))
        unplanned_epoch = self.cursor.epoch if self.planner is None else None
        requests = wanted.divided(pool.worker_count if is_divisible else 1, step, unplanned_epoch)
        samples: list[Any] = [None] * len(wanted.keys)
        for request, values in zip(requests, self.window.fetch(self._rank, requests), strict=True):
            for position, sample in zip(request.positions.tolist(), values, strict=True):
                samples[position] = sample
        return samples

    def _renew_workers(self) -> None:
        if not self.window.pool.is_persistent:
            self.window.close()


class Pass(Iterator[Any]):
    """Not a generator, which an error would end: here `next()` after a `FetchError` tries the step again."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._number: int | None = None
        self._is_over = False

    def __next__(self) -> Any:
        run, cursor = self._run, self._run.cursor
        if self._is_over:
            raise StopIteration
        if self._number is None:
            self._number, self._feed = run.begin_pass()
            self._epoch, self._stop = cursor.epoch, run.read_ahead_stop(cursor.epoch)
        elif not cursor.is_open(self._number):
            raise RuntimeError(
                "Another pass over this loader has begun, and took batches from this one. A loader has one "
                "position: use a second loader, or fetch_samples, to look at samples inside a loop."
            )
        if cursor.epoch == self._epoch:
            if not cursor.is_at_epoch_end:
                return run.next_batch(self._feed, self._stop)
            cursor.mark_used()
        self._is_over = True
        run.end_pass(self._number)
        raise StopIteration

    def __del__(self) -> None:
        # After a `break`, this is the only sign that the loop has been left.
        if self._number is not None:
            self._run.end_pass(self._number)
