"""Having a block's bytes at hand for pypaimon: fetched together, counted, and checked against their checksums."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from planned_fetch.sources.byte_ranges import ByteRange
from planned_fetch.sources.meter import Meter
from planned_fetch.sources.paimon import damage, library
from planned_fetch.sources.paimon.row_groups import Block, group_edges
from planned_fetch.sources.paimon.splits import deletion_record, holds, is_payload
from planned_fetch.sources.parquet.chunks import ranges_of
from planned_fetch.sources.remote.files import RemoteFiles

# What Arrow reads of a file's end, in the hope that the footer is within it.
_FOOTER_GUESS_BYTES = 2**16
# The most that a BLOB file's index takes for a payload below 128 MiB, and what follows the index.
_INDEX_ENTRY_BYTES, _INDEX_TRAILER_BYTES = 4, 5
# pypaimon writes through Arrow, which stores no checksums, so its files are spared a second decoding.
_WRITER_WITHOUT_CHECKSUMS = "parquet-cpp"


@attrs.frozen(eq=False)
class _Selection:
    """What a block needs of a Parquet file."""

    path: str
    reader: pq.ParquetFile
    groups: list[int]
    names: list[str]

    @property
    def ranges(self) -> list[ByteRange]:
        return ranges_of(self.reader, self.path, self.groups, self.names)

    def rows_if_stored_as(self, schema: pa.Schema, rows: range) -> pa.Table | None:
        """Several times as fast as pypaimon for a small file, and with little of it under the GIL."""
        stored, metadata = self.reader.schema_arrow, self.reader.metadata
        if len(rows) != sum(metadata.row_group(group).num_rows for group in self.groups):
            return None
        if not all(field.name in self.names and stored.field(field.name).type == field.type for field in schema):
            return None
        try:
            found = self.reader.read_row_groups(self.groups, schema.names, use_threads=False)
        except (OSError, pa.ArrowException):
            # The usual way meets the fault again, and names it.
            return None
        return pa.Table.from_arrays([found.column(name) for name in schema.names], schema=schema)

    def require_intact_pages(self) -> None:
        """Flink and Spark write page checksums, and pypaimon does not look at them."""
        if (self.reader.metadata.created_by or "").startswith(_WRITER_WITHOUT_CHECKSUMS):
            return
        try:
            for _ in self.reader.iter_batches(row_groups=self.groups, columns=self.names, use_threads=False):
                pass
        except (OSError, pa.ArrowException) as error:
            # Any other fault is for pypaimon's reader to meet, which may well get past it.
            if "checksum" in str(error).lower():
                raise ValueError(f"a page does not match its checksum ({error})") from error


@attrs.frozen(eq=False)
class Fetcher:
    table: Any
    # None for a local table.
    remote: RemoteFiles | None
    meter: Meter

    def metadata_of(self, file: Any) -> pq.FileMetaData:
        with self._reader(file) as reader:
            return reader.metadata

    @contextlib.contextmanager
    def at_hand(self, block: Block, columns: Sequence[str], schema: pa.Schema | None) -> Iterator[pa.Table | None]:
        """On remote storage, in two round trips: the files' ends, and then the columns.

        Given the table's `schema`, it yields the rows themselves if they are stored just as they are to be read.
        """
        wanted = self._wanted_fields(block, columns)
        with contextlib.ExitStack() as stack:
            if self.remote is not None:
                stack.enter_context(self.remote.holding(_first_ranges(block, columns, [file for file, _ in wanted])))
            damage.require_intact_deletions(self.table.file_io, block.split)
            selections = [
                self._selection(block, file, ids, stack.enter_context(self._reader(file)))
                for file, ids in wanted
                if _is_parquet(file)
            ]
            ranges = [chunk for selection in selections for chunk in selection.ranges]
            if self.remote is not None:
                stack.enter_context(self.remote.holding(ranges))
            else:
                # Arrow reads local files itself. ORC and Avro files count in full.
                others = sum(file.file_size for file, _ in wanted if not _is_parquet(file))
                self.meter.add(bytes_read=others + sum(chunk.length for chunk in ranges), requests=len(wanted))
            if schema is not None and len(wanted) == len(selections) == 1 and self._is_verbatim(block, wanted[0][0]):
                rows = selections[0].rows_if_stored_as(
                    pa.schema(map(schema.field, columns)), block.rows_in(wanted[0][0])
                )
                if rows is not None:
                    yield rows
                    return
            for selection in selections:
                selection.require_intact_pages()
            yield None

    def _is_verbatim(self, block: Block, file: Any) -> bool:
        """Whether nothing has been merged, deleted or altered since this file was written."""
        is_alone = all(other is file or is_payload(other) for other in block.split.files)
        has_same_schema = file.schema_id == self.table.table_schema.id
        return is_alone and has_same_schema and not (self.table.primary_keys or block.split.data_deletion_files)

    def _reader(self, file: Any) -> pq.ParquetFile:
        path = file.physical_path()
        source = self.remote.open(path, file.file_size) if self.remote else library.local_path(self.table.file_io, path)
        return pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)

    def _wanted_fields(self, block: Block, columns: Sequence[str]) -> list[tuple[Any, set[int]]]:
        """Each data file that is read, with the ids of its fields that are. An update hides an older file's column."""
        names = {*columns, *(() if block.split.raw_convertible else self.table.options.sequence_field())}
        files = [file for file in block.split.files if not is_payload(file) and block.rows_in(file)]
        if not self.table.options.data_evolution_enabled():
            return [(file, {field.id for field in self.table.fields if field.name in names}) for file in files]
        held = [(file, self._ids_in(file, names)) for file in files]
        wanted = [
            (file, ids.difference(*(newer_ids for newer, newer_ids in held if _hides(newer, file))))
            for file, ids in held
        ]
        return [(file, ids) for file, ids in wanted if ids]

    def _ids_in(self, file: Any, names: set[str]) -> set[int]:
        written = {field.id for field in self.table.schema_manager.get_schema(file.schema_id).fields}
        present = [field for field in self.table.fields if field.id in written and holds(file, field.name)]
        return {field.id for field in present if field.name in names}

    def _selection(self, block: Block, file: Any, ids: set[int], reader: pq.ParquetFile) -> _Selection:
        written = {field.name: field.id for field in self.table.schema_manager.get_schema(file.schema_id).fields}
        is_merge = self.table.primary_keys and not block.split.raw_convertible
        # What the schema does not name are the keys and sequence numbers that a merge goes by.
        names = [name for name in reader.schema_arrow.names if (written[name] in ids if name in written else is_merge)]
        edges, rows = group_edges(reader.metadata), block.rows_in(file)
        groups = np.flatnonzero((edges[:-1] < rows.stop) & (edges[1:] > rows.start))
        return _Selection(file.physical_path(), reader, groups.tolist(), names)


def _first_ranges(block: Block, columns: Sequence[str], data_files: Sequence[Any]) -> Iterator[ByteRange]:
    """What is known to be needed before any footer is read."""
    yield from map(deletion_record, filter(None, block.split.data_deletion_files or ()))
    for file in data_files:
        yield _tail(file, file.file_size if file.file_name.endswith(".avro") else _FOOTER_GUESS_BYTES)
    for file in block.split.files:
        if is_payload(file) and block.rows_in(file) and any(holds(file, name) for name in columns):
            yield _tail(file, _INDEX_ENTRY_BYTES * file.row_count + _INDEX_TRAILER_BYTES)


def _tail(file: Any, length: int) -> ByteRange:
    length = min(length, file.file_size)
    return ByteRange(file.physical_path(), file.file_size - length, length)


def _hides(newer: Any, file: Any) -> bool:
    return bool(newer.first_row_id == file.first_row_id and newer.max_sequence_number > file.max_sequence_number)


def _is_parquet(file: Any) -> bool:
    return bool(file.file_name.endswith(".parquet"))
