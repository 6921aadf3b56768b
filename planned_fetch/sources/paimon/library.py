"""All that we import from pypaimon, or use of its private parts."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
from pypaimon.common.predicate import Predicate
from pypaimon.filesystem.local_file_io import LocalFileIO
from pypaimon.read.split import DataSplit
from pypaimon.schema.data_types import PyarrowFieldParser
from pypaimon.snapshot.time_travel_util import TimeTravelUtil
from pypaimon.table.file_store_table import FileStoreTable
from pypaimon.table.row.blob import BlobDescriptor
from pypaimon.table.special_fields import SpecialFields
from pypaimon.utils.range_helper import RangeHelper

from planned_fetch.sources.tables.blobs import ByteRange

_READ_OPTIONS = {
    "blob-as-descriptor": "true",
    # The optional Rust reader is not safe under fork, and its order is not the one that we have pinned.
    "read.native.enabled": "false",
    "scan.native-plan.enabled": "false",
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


def arrow_schema(fields: Sequence[Any]) -> pa.Schema:
    return PyarrowFieldParser.from_paimon_schema(fields)


def blocks_of(split: Any, *, by_row_id: bool) -> list[Any]:
    """A split for each file, or for each group of files that hold columns of the same rows."""
    if by_row_id:
        groups = RangeHelper(lambda file: file.non_null_row_id_range()).merge_overlapping_ranges(split.files)
    else:
        groups = [[file] for file in split.files]
    deletions = dict(zip(map(id, split.files), split.data_deletion_files or (), strict=False))
    return [
        DataSplit(
            files=files,
            partition=split.partition,
            bucket=split.bucket,
            raw_convertible=len(files) == 1,
            data_deletion_files=[deletions[id(file)] for file in files] if deletions else None,
            snapshot_id=split.snapshot_id,
        )
        for files in groups
    ]


def decode(table: Any, block: Any, columns: Sequence[str]) -> pa.Table:
    # By field, since a projection by name would take the dot in "observation.state" for a path.
    fields = [field for field in table.fields if field.name in columns]
    written = {name for file in block.files for name in file.write_cols or ()}
    if table.options.data_evolution_enabled() and written.isdisjoint(columns):
        # Asked only for columns that were added after a block was written, pypaimon returns no rows.
        fields.append(SpecialFields.ROW_ID)
    reader = table.new_read_builder().with_read_type(fields).new_read()
    return reader.to_arrow([block], parallelism=1).select(columns)


def byte_range(reference: bytes) -> ByteRange:
    descriptor = BlobDescriptor.deserialize(reference)
    return ByteRange(descriptor.uri, descriptor.offset, descriptor.length)


def local_paths(file_io: Any) -> Callable[[str], str] | None:
    """What turns the table's URIs into paths for `os.open`. None unless its storage is local."""
    return file_io._to_file if isinstance(file_io, LocalFileIO) else None
