"""Getting a table's cells from the nearest place that has them.

Every place is searched by row number, so a plan that proves wrong costs time and nothing else.
"""

import os
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import pyarrow as pa

from planned_fetch.planning.keys import Indices
from planned_fetch.sources.outlook import Outlook
from planned_fetch.sources.tables.ahead.demand import RequestsFor, demand_at, sizes_at
from planned_fetch.sources.tables.ahead.failures import FailureLog
from planned_fetch.sources.tables.ahead.foresight import Foresight
from planned_fetch.sources.tables.ahead.pace import as_arrays, from_arrays, pace_for
from planned_fetch.sources.tables.ahead.sizes import guessed_sizes
from planned_fetch.sources.tables.blocks import Blocks
from planned_fetch.sources.tables.columns import Array, Cells, Column, take
from planned_fetch.sources.tables.shelf import Request, Shelf, places_among

# Loaders may take turns with one dataset, and threads may be on both sides of an amendment.
_MAX_FORESIGHTS = 4
_SMALL_TABLE_BYTES = 2**24
# A size that is guessed from the stored one may be this many times too low.
_WORST_COMPRESSION = 32


@attrs.define
class _Following:
    """The outlooks that one process follows."""

    process: int = attrs.Factory(os.getpid)
    lock: threading.Lock = attrs.Factory(threading.Lock)
    # By the outlook's name. None where looking ahead would gain nothing.
    foresights: dict[str, Foresight | None] = attrs.Factory(dict)
    # The one that was foreseen last, and its foresight for some steps.
    outlook: Outlook | None = None
    steps: range = range(0)
    latest: Foresight | None = None
    failed_payloads: Shelf | None = None


class Retrieval:
    """Safe under threads and forks. A forked or pickled copy follows no plan."""

    def __init__(self, blocks: Blocks, payload_columns: Collection[str]) -> None:
        self._blocks, self._payload_columns = blocks, payload_columns
        self._following = _Following()
        self._failures = FailureLog()

    def __reduce__(self) -> tuple[Any, ...]:
        return Retrieval, (self._blocks, self._payload_columns)

    @property
    def bundled_columns(self) -> list[str]:
        """Those whose payloads are worth reading ahead."""
        storage = self._blocks.storage
        plain = [name for name in self._blocks.columns if not pa.types.is_nested(storage.schema.field(name).type)]
        return [name for name in plain if storage.is_remote and name in self._payload_columns]

    def foresee(self, outlook: Outlook, step: int, requests_for: RequestsFor) -> None:
        if self._following.process != os.getpid():
            self._following = _Following()
        following = self._following
        try:
            if outlook is not following.outlook or step not in following.steps:
                with following.lock:
                    self._follow(following, outlook, step, requests_for)
            if (foresight := following.latest) and (foresight.reads_payloads or not self._blocks.is_whole):
                foresight.move_to(step)
        except Exception as error:
            # If the step needs what failed, its own read raises the error.
            self._failures.add(error)

    def rest(self) -> None:
        following, self._following = self._following, _Following()
        if following.process == os.getpid():
            for foresight in filter(None, list(following.foresights.values())):
                foresight.stop()

    def cells(self, requests: Sequence[Request]) -> tuple[dict[str, Cells], bool]:
        """Each column's cells at its rows, and whether all of them had been decoded before."""
        self._blocks.join_if_all_are_held()
        cells, scattered = {}, []
        for names, rows in requests:
            if found := self._in_one_piece(names, rows):
                columns, places = found
                for name in names:
                    cells[name] = take(columns[name], places)
            else:
                scattered.append((names, rows))
        if not scattered:
            return cells, True
        foresight = self._following.latest
        finding = self._blocks.find(scattered, foresight.shelves if foresight else ())
        was_decoded = finding.is_decoded
        return cells | finding.cells(), was_decoded

    def payloads_read_ahead(self, wanted: Mapping[str, Indices]) -> dict[str, Cells]:
        """The payloads at these rows, for those columns that have them in bundles."""
        following = self._following
        payloads: dict[str, Cells] = {}
        for shelf in following.latest.payload_shelves if following.latest else ():
            (name,) = shelf.starts
            is_of_use = name not in payloads and shelf is not following.failed_payloads
            if is_of_use and (finding := shelf.find([([name], wanted[name])])):
                try:
                    payloads |= finding.cells()
                except Exception as error:
                    # The fault may be in another step's payload.
                    self._failures.add(error)
                    following.failed_payloads = shelf
        return payloads

    def _in_one_piece(self, names: Sequence[str], rows: Indices) -> tuple[Mapping[str, Column], Indices] | None:
        whole, foresight = self._blocks.whole, self._following.latest
        if all(name in whole for name in names):
            return whole, rows
        for tray in foresight.trays if foresight else ():
            has_columns = all(name in tray.columns for name in names)
            if has_columns and (places := places_among(tray.rows[names[0]], rows)) is not None:
                return tray.columns, places
        return None

    def _follow(self, following: _Following, outlook: Outlook, step: int, requests_for: RequestsFor) -> None:
        foresights, steady = following.foresights, outlook.between_amendments(step)
        # A small table is kept whole, also if it proves larger than its share.
        is_limited = outlook.cache_share < 1 and not self._is_small(outlook)
        self._blocks.cache.keep_to(outlook.cache_share if is_limited else 1)
        if steady.name not in foresights:
            foresights[steady.name] = self._foresight(steady, step, requests_for)
        following.latest, following.outlook, following.steps = foresights[steady.name], outlook, steady.steps
        if len(foresights) > _MAX_FORESIGHTS and (oldest := foresights.pop(next(iter(foresights)))):
            oldest.stop()

    def _foresight(self, outlook: Outlook, step: int, requests_for: RequestsFor) -> Foresight | None:
        blocks = self._blocks
        # A worker cannot know which steps will be its own, so it reads payloads ahead only if all gain by it.
        payload_columns = self.bundled_columns if blocks.cache.is_shared or outlook.process_count == 1 else []
        if not payload_columns and (len(blocks) == 1 or self._is_small(outlook)):
            return None

        def set_pace() -> dict[str, Array]:
            sizes = sizes_at(step, blocks, outlook, requests_for, payload_columns)
            return as_arrays(pace_for(demand_at(step, blocks, sizes, outlook, requests_for), blocks, sizes, outlook))

        # The processes that share a cache must cut the steps alike.
        settings = outlook.of_all_ranks().name, outlook.world_size, outlook.ranks_on_this_machine, outlook.process_count
        pace = from_arrays(blocks.remembered(f"pace {settings} {blocks.cache.budget_bytes}", set_pace))
        return Foresight(blocks, outlook, requests_for, pace, self._failures)

    def _is_small(self, outlook: Outlook) -> bool:
        """Whether it is read at once and stays. Planning ahead for each of a mixture's many tables would cost more."""
        size = self._blocks.row_count * guessed_sizes(self._blocks).row_bytes
        limit = min(
            _SMALL_TABLE_BYTES, self._blocks.cache.bound_bytes * min(1 / _WORST_COMPRESSION, outlook.cache_share)
        )
        return size <= limit and not self._blocks.storage.is_remote
