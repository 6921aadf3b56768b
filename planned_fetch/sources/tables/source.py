"""What rows and windows have in common: a table, which they tell of the plan."""

from abc import abstractmethod

from planned_fetch.planning.keys import Indices
from planned_fetch.sources.base import Source
from planned_fetch.sources.outlook import Outlook
from planned_fetch.sources.tables.ahead.advice import advice_on
from planned_fetch.sources.tables.ahead.demand import need_of
from planned_fetch.sources.tables.ahead.sizes import BlockSizes, block_sizes
from planned_fetch.sources.tables.shelf import Request
from planned_fetch.sources.tables.table import Table


class TableSource(Source):
    def __init__(self, table: Table) -> None:
        self._table = table
        self._meter = table.blocks.storage.meter
        self._cache_place = table.blocks.cache.place
        self.fork_safe = table.blocks.storage.fork_safe

    @abstractmethod
    def _requests_for(self, indices: Indices) -> list[Request]:
        """What reading these samples asks of the table."""

    @property
    def _is_in_memory(self) -> bool:
        return self._table.is_in_memory

    def _block_sizes(self) -> BlockSizes:
        """From metadata alone, so the decoded sizes are estimates."""
        return block_sizes(self._table.blocks)

    def _cache_need(self, outlook: Outlook) -> float:
        return need_of(self._table.blocks, outlook)

    def _foresee(self, outlook: Outlook, step: int) -> None:
        self._table.retrieval.foresee(outlook, step, self._requests_for)

    def _rest(self) -> None:
        self._table.retrieval.rest()

    def _advice(self, outlook: Outlook) -> str | None:
        has_bundles = bool(self._table.retrieval.bundled_columns)
        return advice_on(self._table.blocks, outlook, self._requests_for, has_bundles=has_bundles)
