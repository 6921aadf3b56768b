"""One snapshot of a Paimon table, as blocks in a fixed order."""

import warnings
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from planned_fetch.arguments import integer_in
from planned_fetch.identity.description import canonical, digest
from planned_fetch.identity.paimon import describe_snapshot
from planned_fetch.sources.meter import Meter
from planned_fetch.sources.paimon import checksums, contents, library, lifetime, merging, refusals
from planned_fetch.sources.paimon.blocks import (
    blocks_of,
    only_compacted,
    records_awaiting_compaction,
    records_without_a_bucket,
)
from planned_fetch.sources.paimon.payloads import Payloads, stored_bytes
from planned_fetch.sources.paimon.pinning import Pin
from planned_fetch.sources.tables.blobs import ByteRange
from planned_fetch.sources.video.frames import Frame, FrameReader, Pixels, require_pyav


class Snapshot:
    """A `Storage` with video. It is planned here, once: later commits and moved tags cannot reach it."""

    def __init__(self, pin: Pin, table: Any, columns: Sequence[str], blob_parallelism: int) -> None:
        """`columns` are all that will be read, which the catalog of `table` may have to allow."""
        self._pin, self._table = pin, pin.table
        self.meter = Meter()
        self.is_remote = library.local_paths(pin.table.file_io) is None
        self._payloads = Payloads(pin.table, integer_in(blob_parallelism, "blob_parallelism", 1), self.meter)
        self._frames = FrameReader(self._payloads.read_ranges)
        table = library.plain_table(table)
        self._restrictions = library.restrictions_on(table, pin.fields(columns))
        self.identity = describe_snapshot(pin.snapshot, pin.table.table_schema.id)
        splits = self._planned_splits()
        if hidden := records_awaiting_compaction(table, splits):
            splits, self.identity = only_compacted(splits), self.identity.including(files="compacted")
            warnings.warn(
                f"{hidden} records of {pin.name} await compaction and are left out, as by Paimon's own readers. "
                "Compact the table, or set deletion-vectors.merge-on-read=true if it has deletion vectors.",
                stacklevel=4,
            )
        if postponed := records_without_a_bucket(pin.table, pin.snapshot, splits):
            warnings.warn(
                f"{postponed} records of {pin.name} have no bucket yet (bucket=-2) and are left out, as by Paimon's "
                "own readers. Compact the table.",
                stacklevel=4,
            )
        self._blocks = blocks_of(pin.table, splits)

        if (rules := self._restrictions) is not None:
            text = canonical([rules.filter or [], rules.column_masking or {}])
            self.identity = self.identity.including(masks=digest(text))
        self._reading = canonical([library.schema_text(pin.table), self.identity.get("masks")])
        self.schema = pin.schema
        self.blob_columns = pin.blob_columns
        self.video_columns = frozenset(pin.table.options.video_frame_fields())
        self.row_id_column = library.ROW_ID if pin.table.options.row_tracking_enabled() else None
        may_be_remote = any(map(self._payloads.is_outside, self.blob_columns.intersection(columns)))
        self.fork_safe = not (self.is_remote or may_be_remote)
        counted = (pin.table.trimmed_primary_keys if rules is None else []) or columns
        self.block_lengths: Sequence[int] = [self._length_of(block, counted[0]) for block in self._blocks]

    def require_readable(self, columns: Sequence[str]) -> None:
        for name in columns:
            refusals.require_supported_type(self._table, name)
            refusals.require_right_casts(self._table, self._blocks, name, self._read_as_written)
            if self._table.options.data_evolution_enabled():
                refusals.require_right_updates(self._table, self._blocks, name)
            if name in self.video_columns:
                require_pyav()

    def decode(self, block: int, columns: Sequence[str]) -> pa.Table:
        rows = self._decode(self._blocks[block], columns)
        self.meter.add(bytes_read=self.block_bytes(block, columns), requests=1)
        if len(rows) != self.block_lengths[block]:
            raise ValueError(
                f"{self._blocks[block].file_paths[0]} gave {len(rows)} rows, but {self._pin.name} has "
                f"{self.block_lengths[block]} in it. The file was replaced or is damaged: restore it."
            )
        return rows

    def block_key(self, block: int) -> str:
        return contents.key_of(self._blocks[block], self._reading)

    def block_bytes(self, block: int, columns: Sequence[str]) -> int:
        return round(contents.estimated_bytes(self.schema, self._blocks[block], columns))

    def blob_bytes(self, references: Sequence[bytes]) -> list[int]:
        return list(map(stored_bytes, references))

    def read_blobs(self, references: Sequence[bytes]) -> list[Any]:
        try:
            return self._payloads.read(references)
        except FileNotFoundError as error:
            raise lifetime.gone(self._pin, error) from error

    def read_frames(self, references: Sequence[bytes]) -> list[Pixels]:
        places = map(library.descriptor_of, references)
        frames = [Frame(ByteRange(place.uri, place.offset, place.length), place.frame_index) for place in places]
        try:
            return self._frames.read(frames)
        except FileNotFoundError as error:
            raise lifetime.gone(self._pin, error) from error

    def _planned_splits(self) -> list[Any]:
        try:
            return library.planned_splits(self._table)
        except FileNotFoundError as error:
            raise lifetime.gone(self._pin, error) from error
        except Exception as error:
            raise OSError(
                f"pypaimon could not read the manifests of {self._pin.name}: {error!r:.300}. They are missing, "
                "damaged, or in a format that it does not read, such as ORC."
            ) from error

    def _length_of(self, block: Any, column: str) -> int:
        """The manifests do not know what a merge or a row filter leaves, nor always what was deleted."""
        length: int | None = block.merged_row_count()
        if length is None or (self._restrictions is not None and self._restrictions.filter):
            return len(self._decode(block, [column]))
        return length

    def _decode(self, block: Any, columns: Sequence[str]) -> pa.Table:
        is_ours = self._table.primary_keys and not block.raw_convertible and self._restrictions is None
        try:
            lifetime.require_same_sizes(self._table.file_io, block)
            lifetime.require_intact_deletions(self._table.file_io, block)
            if self._restrictions is None:
                checksums.require_intact_pages(self._table, block, columns)
            if is_ours and merging.can_merge(self._table):
                rows = merging.merge(self._table, block, columns)
            else:
                rows = library.decode(self._table, block, columns, self._restrictions)
            for name in self.blob_columns.intersection(columns):
                references = self._payloads.references(name, rows.column(name))
                rows = rows.set_column(rows.schema.get_field_index(name), name, references)
        except Exception as error:
            if (cause := lifetime.explained(self._pin, block, error)) is None:
                raise
            raise cause from error
        return rows

    def _read_as_written(self, split: Any, column: str) -> pa.ChunkedArray:
        schema = self._table.schema_manager.get_schema(split.files[0].schema_id)
        return library.decode(library.pinned_table(self._table, self._pin.snapshot, schema), split, [column])[column]
