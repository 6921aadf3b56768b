"""All that we import from pypaimon, or use of its private parts, apart from what `mending` changes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pypaimon.common.predicate import Predicate
from pypaimon.common.uri_reader import UriReaderFactory
from pypaimon.deletionvectors.apply_deletion_vector_reader import ApplyDeletionVectorReader
from pypaimon.deletionvectors.deletion_vector import DeletionVector
from pypaimon.filesystem.local_file_io import LocalFileIO
from pypaimon.filesystem.resolving_file_io import ResolvingFileIO
from pypaimon.globalindex.indexed_split import IndexedSplit
from pypaimon.read.interval_partition import IntervalPartition
from pypaimon.read.merge_engine_support import check_supported
from pypaimon.read.query_auth_split import QueryAuthSplit
from pypaimon.read.reader.format_blob_reader import FormatBlobReader
from pypaimon.read.split import DataSplit
from pypaimon.read.split_read import MergeFileSplitRead
from pypaimon.read.table_scan import authorize
from pypaimon.schema.data_types import PyarrowFieldParser
from pypaimon.snapshot.time_travel_util import TimeTravelUtil
from pypaimon.table.file_store_table import FileStoreTable
from pypaimon.table.row.blob import Blob, BlobDescriptor
from pypaimon.table.special_fields import SpecialFields
from pypaimon.utils.range import Range
from pypaimon.utils.range_helper import RangeHelper
from pypaimon.write.blob_format_writer import crc_backend

from planned_fetch.sources.paimon.mending import mended

ROW_ID: str = SpecialFields.ROW_ID.name
# Several times as fast as zlib's, where pypaimon has found a library for it.
crc32: Callable[[bytes | memoryview], int] = crc_backend.crc32

_READ_OPTIONS = {
    "blob-as-descriptor": "true",
    # The optional Rust reader is not safe under fork, and its order is not the one that we have pinned.
    "read.native.enabled": "false",
    "scan.native-plan.enabled": "false",
    # Only whole row groups are read, so an index of pages would cost requests and save nothing.
    "parquet.filter.columnindex.enabled": "false",
}


def plain_table(table: Any) -> Any:
    """The table itself, or the one inside a multimodal table."""
    plain = getattr(table, "raw_table", table)
    if not isinstance(plain, FileStoreTable):
        raise TypeError(
            f"table must be a Paimon table from pypaimon, not {type(table).__name__}. "
            "Get one with catalog.get_table('database.name')."
        )
    return plain


def is_predicate(value: Any) -> bool:
    return isinstance(value, Predicate)


def current_snapshot(table: Any) -> Any:
    """The snapshot that the table would read now, or None if it has none."""
    return TimeTravelUtil.resolve_snapshot(table)


def pinned_table(table: Any, snapshot: Any, schema: Any) -> Any:
    """A table that reads this snapshot with this schema and looks nothing up again.

    It has the stored options rather than the caller's, so that the identity alone decides what is read,
    and no catalog, whose caches hold locks that a fork could inherit.
    """
    stored = schema.copy(new_options=schema.options | _READ_OPTIONS)
    detached = FileStoreTable(table.file_io, table.identifier, table.table_path, stored)
    return detached._copy_with_snapshot(snapshot)


def with_file_io(pinned: Any, file_io: Any) -> Any:
    table = FileStoreTable(file_io, pinned.identifier, pinned.table_path, pinned.table_schema)
    table.schema_manager.schema_cache = {pinned.table_schema.id: pinned.table_schema}
    table.schema_manager.schema_cache |= pinned.schema_manager.schema_cache
    return table


def restrictions_on(table: Any, fields: Sequence[Any]) -> Any:
    """The row filter and masks that the table's catalog puts on a read of these fields. None if neither."""
    return authorize(table, table.catalog_environment.table_query_auth(table.options, table.identifier), fields)


def require_known_merge(table: Any) -> None:
    """Raises `NotImplementedError` for merge options that pypaimon does not have."""
    check_supported(table)


def arrow_schema(fields: Sequence[Any]) -> pa.Schema:
    return PyarrowFieldParser.from_paimon_schema(fields)


def arrow_type(kind: Any) -> pa.DataType:
    return PyarrowFieldParser.from_paimon_type(kind)


def planned_splits(table: Any) -> list[Any]:
    """With the files that some primary-key tables hide until a compaction."""
    scan = table.new_read_builder().new_scan()
    scan.file_scanner.skip_level0 = False
    return list(scan.plan().splits())


def split_of(files: Sequence[Any], deletions: Sequence[Any], like: Any, *, is_raw: bool) -> Any:
    """A split in the partition and bucket of `like`. A raw one needs no merging."""
    return DataSplit(
        files=list(files),
        partition=like.partition,
        bucket=like.bucket,
        raw_convertible=is_raw,
        data_deletion_files=list(deletions) if any(deletions) else None,
        snapshot_id=like.snapshot_id,
    )


def with_deletions(split: Any) -> list[tuple[Any, Any]]:
    """Each file, and the place of its deletion vector or None."""
    return list(zip(split.files, split.data_deletion_files or [None] * len(split.files), strict=True))


def deleted_rows(table: Any, deletions: Any) -> Iterable[int]:
    rows: Iterable[int] = DeletionVector.read(table.file_io, deletions).bit_map()
    return rows


def overlapping_in_row_ids(files: Sequence[Any]) -> list[list[Any]]:
    return list(RangeHelper(lambda file: file.non_null_row_id_range()).merge_overlapping_ranges(files))


def overlapping_in_keys(files: Sequence[Any]) -> list[list[Any]]:
    """Groups in the order of their keys, each in the order of its files' first keys."""
    partition = IntervalPartition(list(files))
    places = {file.file_name: place for place, file in enumerate(partition.files)}
    groups = [[file for run in section for file in run.files] for section in partition.partition()]
    return [sorted(group, key=lambda file: places[file.file_name]) for group in groups]


def decode(
    table: Any, split: Any, columns: Sequence[str], restrictions: Any = None, rows: range | None = None
) -> pa.Table:
    """`rows` are places in the split, deleted rows included."""
    # By field, since a projection by name would take the dot in "observation.state" for a path.
    fields = [field for field in table.fields if field.name in columns]
    written = {name for file in split.files for name in file.write_cols or ()}
    # Asked only for columns that were added after a split was written, pypaimon returns no rows.
    if ROW_ID in columns or (table.options.data_evolution_enabled() and written.isdisjoint(columns)):
        fields.append(SpecialFields.ROW_ID)
    elif not table.primary_keys and split.files[0].file_name.endswith(".avro"):
        fields += _one_stored_field(table, split.files[0], fields)
    reader = table.new_read_builder().with_read_type(fields).new_read()
    build = reader._build_split_read
    reader._build_split_read = lambda *arguments, **keywords: mended(build(*arguments, **keywords))
    if rows is not None:
        first = min(file.first_row_id for file in split.files) if table.options.row_tracking_enabled() else 0
        split = IndexedSplit(split, [Range(first + rows[0], first + rows[-1])])
    if restrictions is not None:
        split = QueryAuthSplit(split, restrictions)
    return reader.to_arrow([split], parallelism=1).select(columns)


def _one_stored_field(table: Any, file: Any, fields: Sequence[Any]) -> list[Any]:
    """One more to read if need be: asked only for partition keys or later columns, Avro's reader gives no rows."""
    written = {field.id for field in table.schema_manager.get_schema(file.schema_id).fields}
    stored = [field for field in table.fields if field.id in written and field.name not in table.partition_keys]
    return [] if any(field in stored for field in fields) else stored[:1]


def versions_in(table: Any, split: Any, fields: Sequence[Any]) -> Iterator[pa.Table]:
    """For each file of a primary-key table, its undeleted records: key, sequence number, kind and `fields`."""
    read = mended(MergeFileSplitRead(table, None, list(fields), split, row_tracking_enabled=False))
    schema = pa.schema([(field.name, arrow_type(field.type)) for field in read.read_fields])
    for file, deletions in with_deletions(split):
        reader = read.file_reader_supplier(file, True, read._get_final_read_data_fields(), False)
        try:
            if deletions is not None:
                reader = ApplyDeletionVectorReader(reader, DeletionVector.read(table.file_io, deletions))
            batches = [pa.record_batch(batch.columns, schema=schema) for batch in iter(reader.read_arrow_batch, None)]
        finally:
            reader.close()
        yield pa.Table.from_batches(batches, schema)


def descriptor_of(reference: bytes) -> Any:
    """Has `uri`, `offset` and `length`, and for a video's frame `frame_index`."""
    return BlobDescriptor.deserialize(reference)


def records_in(table: Any, path: str, column: str) -> list[tuple[int, int]]:
    """The offset and the length of each record of a BLOB file, from the file's index."""
    reader = FormatBlobReader(table.file_io, path, [column], table.fields, None, blob_as_descriptor=True)
    reader.close()
    return [record for record in zip(reader.blob_offsets, reader.blob_lengths, strict=True) if record[1] > 0]


def read_outside(file_io: Any, reference: bytes) -> bytes:
    """A BLOB that may be in other storage than its table."""
    blob = Blob.from_descriptor_bytes(reference, file_io, UriReaderFactory.from_file_io(file_io))
    # Not to_data(), which turns every error into an OSError.
    with blob.new_input_stream() as stream:
        return bytes(stream.read())


def is_local(file_io: Any) -> bool:
    return isinstance(file_io, LocalFileIO)


def local_path(file_io: Any, uri: str) -> str:
    return str(file_io._to_file(uri))


def locate(file_io: Any, uri: str) -> tuple[Any, str]:
    """The Arrow file system that has a URI, and its path there. Asked anew each time, as tokens expire."""
    if isinstance(file_io, ResolvingFileIO):
        file_io = file_io._get_fileio(uri)
    return file_io.filesystem, file_io.to_filesystem_path(uri)
