"""One snapshot of a Paimon table, as blocks in a fixed order."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from planned_fetch.arguments import integer_in
from planned_fetch.identity.paimon import describe_snapshot
from planned_fetch.sources.paimon import library, pinning, refusals
from planned_fetch.sources.paimon.predicates import condition_from
from planned_fetch.sources.tables.blobs import read_local, read_remote
from planned_fetch.sources.tables.conditions import Condition


class Snapshot:
    """A `Storage`. It is planned here, once: later commits and moved tags cannot reach it."""

    def __init__(
        self,
        table: Any,
        snapshot_id: int | None,
        tag: str | None,
        schema_id: int | None,
        blob_parallelism: int,
    ) -> None:
        self._blob_parallelism = integer_in(blob_parallelism, "blob_parallelism", 1)
        table = library.plain_table(table)
        refusals.require_supported_table(table)
        snapshot, schema = pinning.resolve(table, snapshot_id, tag, schema_id)
        self._table = library.pinned_table(table, snapshot, schema)
        self._name = f"snapshot {snapshot.id} of {table.identifier.get_full_name()}"
        self._blocks = self._planned_blocks()

        self.id: int = snapshot.id
        self.identity = describe_snapshot(snapshot, schema.id)
        self.schema = library.arrow_schema(schema.fields)
        self.blob_columns = frozenset(field.name for field in self.schema if field.type == pa.large_binary())
        self.fork_safe = library.local_paths(table.file_io) is not None
        self.block_lengths: Sequence[int] = [self._length_of(block) for block in self._blocks]

    def condition(self, where: Any) -> Condition | None:
        condition = condition_from(where, self.schema)
        if condition is not None and (blobs := sorted(condition.columns & self.blob_columns)):
            raise ValueError(f"where= cannot test the BLOB columns {blobs}. Filter on other columns.")
        return condition

    def require_readable(self, columns: Sequence[str]) -> None:
        for name in columns:
            refusals.require_readable_column(self._table, self._blocks, name)

    def decode(self, block: int, columns: Sequence[str]) -> pa.Table:
        rows = self._decode(self._blocks[block], columns)
        if len(rows) != self.block_lengths[block]:
            raise OSError(
                f"{self._blocks[block].file_paths[0]} gave {len(rows)} rows, but {self._name} has "
                f"{self.block_lengths[block]} in it. The file was replaced or is damaged: restore it."
            )
        return rows

    def read_blobs(self, references: Sequence[bytes]) -> list[bytes]:
        ranges = [library.byte_range(reference) for reference in references]
        file_io = self._table.file_io
        local_path = library.local_paths(file_io)
        if local_path is None:
            return read_remote(ranges, file_io.read_file_range, self._blob_parallelism)
        return read_local(ranges, local_path)

    def _planned_blocks(self) -> list[Any]:
        try:
            splits = self._table.new_read_builder().new_scan().plan().splits()
        except Exception as error:
            raise OSError(
                f"pypaimon could not read the manifests of {self._name}: {error!r:.300}. They are missing, "
                "damaged, or in a format that it does not read, such as ORC."
            ) from error
        by_row_id = self._table.options.data_evolution_enabled()
        blocks = [block for split in splits for block in library.blocks_of(split, by_row_id=by_row_id)]
        return sorted(blocks, key=_place_in_order)

    def _length_of(self, block: Any) -> int:
        length: int | None = block.merged_row_count()
        if length is None:
            # Older writers do not record how many rows a deletion vector holds.
            return len(self._decode(block, self.schema.names[:1]))
        return length

    def _decode(self, block: Any, columns: Sequence[str]) -> pa.Table:
        try:
            return library.decode(self._table, block, columns)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"A file of {self._name} is gone: {error}. The snapshot has expired, or the table was "
                "moved or dropped. Tag a snapshot to keep it from expiring."
            ) from error


def _place_in_order(block: Any) -> tuple[Any, ...]:
    """A stored format: by row id, else by partition and bucket. Ties keep the manifests' order."""
    row_ids = [file.first_row_id for file in block.files]
    if None not in row_ids:
        return 0, min(row_ids)
    return 1, [(value is not None, value) for value in block.partition.values], block.bucket
