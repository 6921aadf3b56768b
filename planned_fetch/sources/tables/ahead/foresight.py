"""One process's view of the coming steps: what to load, what to keep, and where a read will find its rows."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from planned_fetch.planning.keys import Indices
from planned_fetch.sources.cache.background import Background
from planned_fetch.sources.cache.entries import Parcel
from planned_fetch.sources.outlook import Outlook
from planned_fetch.sources.tables.ahead.demand import USABLE_SHARE, RequestsFor
from planned_fetch.sources.tables.ahead.failures import FailureLog
from planned_fetch.sources.tables.ahead.pace import MAX_STRETCH_SAMPLES, Pace, portion
from planned_fetch.sources.tables.ahead.spans import Span, Spans
from planned_fetch.sources.tables.blocks import Blocks
from planned_fetch.sources.tables.columns import Array, Column
from planned_fetch.sources.tables.shelf import Request, Shelf, distinct

_PAYLOAD_SPANS_AHEAD = 2


@attrs.frozen(eq=False)
class Tray:
    """A stretch's cells, copied out of their blocks, so that a batch is gathered in one go."""

    rows: dict[str, Array]
    columns: dict[str, Column]


@attrs.define(kw_only=True, eq=False)
class _Stretch:
    steps: range
    indices: Indices
    span: Span
    # The span's parcels that these steps use, in the order of their first use.
    numbers: Indices
    # A span for each column whose payloads are read ahead.
    payloads: tuple[Span, ...]
    # How many of `numbers` have been seen in the cache.
    held_count: int = 0
    has_tried_to_pregather: bool = False


class Foresight:
    """The three public attributes are for the stretch being read and the one before, which a thread may still be on.

    Invariants:
    - Nothing here decides a value. Shelves and trays are searched by row, and a miss falls back on the blocks.
    - Readers take no lock, so the public attributes are replaced, never changed in place. Writers hold `_lock`.
    - `_stretches` are consecutive, each within one span and one payload span. The first is the one being read.
    - Spans follow from the pace and the step alone, so processes that share a cache name the same parcels.
    - Only parcels that fit in the budget are loaded ahead, and no step waits for those of later spans.
    """

    def __init__(
        self, blocks: Blocks, outlook: Outlook, requests_for: RequestsFor, pace: Pace, failures: FailureLog
    ) -> None:
        self.shelves: Sequence[Shelf] = ()
        self.payload_shelves: Sequence[Shelf] = ()
        self.trays: Sequence[Tray] = ()
        self._blocks, self._outlook, self._requests_for, self._pace = blocks, outlook, requests_for, pace
        self._spans = Spans(blocks, outlook, requests_for, pace)
        self._background = Background(blocks.cache, pace.thread_count, failures.add)
        self._lock = threading.Lock()
        self._previous: _Stretch | None = None
        # The one being read, and those that follow it.
        self._stretches: deque[_Stretch] = deque()
        # Those for which nothing is left to do.
        self._settled_steps = range(0)

    @property
    def reads_payloads(self) -> bool:
        return self._pace.payload_span_steps is not None

    def move_to(self, step: int) -> None:
        if step in self._settled_steps:
            return
        with self._lock:
            if step not in self._outlook.steps or (self._previous is not None and step in self._previous.steps):
                return
            self._settled_steps = range(0)
            # The very first batch gets the storage to itself.
            is_first = not self._stretches
            has_moved = self._advance(step)
            has_planned = is_first or self._plan_further()
            if has_moved or has_planned:
                self._load_ahead()
            if self._pregather(step) and not has_planned:
                self._settled_steps = self._stretches[0].steps

    def stop(self) -> None:
        self._background.stop()

    def _advance(self, step: int) -> bool:
        stretches = self._stretches
        if stretches and step in stretches[0].steps:
            return False
        self._previous = stretches[0] if stretches else None
        while stretches and step not in stretches[0].steps:
            stretches.popleft()
        if not stretches:
            stretches.append(self._stretch_from(step))
        in_use = [stretches[0], *filter(None, [self._previous])]
        self.shelves = [span.shelf for span in dict.fromkeys(stretch.span for stretch in in_use)]
        self.payload_shelves = [span.shelf for span in dict.fromkeys(s for each in in_use for s in each.payloads)]
        self.trays = self.trays[:1]
        return True

    def _plan_further(self) -> bool:
        """A little at each call, so that a far horizon delays no batch for long."""
        stretches, planned_until = self._stretches, self._stretches[-1].steps.stop
        quota = max(MAX_STRETCH_SAMPLES // self._outlook.share_size, 2 * self._outlook.process_count)
        horizon = min(stretches[0].steps.stop + self._pace.ahead_steps, planned_until + quota, self._outlook.steps.stop)
        while (step := stretches[-1].steps.stop) < horizon:
            stretches.append(self._stretch_from(step))
        return step > planned_until

    def _stretch_from(self, step: int) -> _Stretch:
        pace = self._pace
        span_steps = portion(self._outlook.epoch_around(step), pace.span_steps, step)
        payload_steps = portion(span_steps, pace.payload_span_steps, step)
        steps = range(step, portion(payload_steps, pace.stretch_steps, step).stop)
        indices, _ = self._outlook.reads(steps)
        span = self._spans.of_cells(span_steps)
        return _Stretch(
            steps=steps,
            indices=indices,
            span=span,
            numbers=self._by_first_use(self._requests_for(indices)),
            payloads=self._spans.of_payloads(payload_steps, span.shelf),
        )

    def _by_first_use(self, requests: Sequence[Request]) -> Indices:
        first_uses = np.full(len(self._blocks), np.inf)
        for _, rows in requests:
            np.minimum.at(first_uses, self._blocks.numbers_of(rows.ravel()), np.linspace(0, 1, rows.size))
        used = np.flatnonzero(first_uses < np.inf)
        return used[first_uses[used].argsort()]

    def _load_ahead(self) -> None:
        """Whatever has no use in sight is evicted first, and then what is used last."""
        cache, stretches = self._blocks.cache, self._stretches
        spans = dict.fromkeys(span for stretch in stretches for span in (stretch.span, *stretch.payloads))
        keys = [*self._blocks.remembered_keys, *(span.rows_key for span in spans if span.rows_key)]
        affordable, room_bytes = [], USABLE_SHARE * cache.budget_bytes
        for parcel, size in self._wanted():
            keys.append(parcel.key)
            if (room_bytes := room_bytes - size) >= 0:
                affordable.append(parcel)
        cache.prefer(keys)
        self._background.load(affordable)
        self._spans.forget_all_but([*spans])

    def _wanted(self) -> Iterator[tuple[Parcel, float]]:
        """In the order of first use, with their sizes."""
        seen: dict[Span, Array] = {}
        payload_spans: set[tuple[Span, ...]] = set()
        for stretch in self._stretches:
            span = stretch.span
            is_seen = seen.setdefault(span, np.zeros(len(self._blocks), bool))
            # Only part of the next span has room, and all ranks must choose the same part.
            numbers = stretch.numbers if span is self._stretches[0].span else np.flatnonzero(span.parcel_bytes)
            for number in numbers[~is_seen[numbers]].tolist():
                yield span.shelf.parcel(number), span.parcel_bytes[number]
            is_seen[numbers] = True
            if stretch.payloads not in payload_spans and len(payload_spans) < _PAYLOAD_SPANS_AHEAD:
                payload_spans.add(stretch.payloads)
                for span in stretch.payloads:
                    yield from ((span.shelf.parcel(number), size) for number, size in enumerate(span.parcel_bytes))

    def _pregather(self, step: int) -> bool:
        """False while some of the stretch's parcels are missing: a step must not wait for the blocks of later ones."""
        stretch = self._stretches[0]
        if not self._pace.pregathers or stretch.has_tried_to_pregather or self._blocks.is_whole:
            return True
        while stretch.held_count < len(stretch.numbers):
            if stretch.span.shelf.parcel(int(stretch.numbers[stretch.held_count])).key not in self._blocks.cache:
                return False
            stretch.held_count += 1
        stretch.has_tried_to_pregather = True
        if stretch.steps.stop - step > self._outlook.process_count:
            requests = [(names, distinct(rows)) for names, rows in self._requests_for(stretch.indices)]
            columns = self._blocks.find(requests, [stretch.span.shelf]).columns()
            self.trays = [Tray({name: rows for names, rows in requests for name in names}, columns), *self.trays[:1]]
        return True
