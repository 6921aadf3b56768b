"""Tables and columns that we cannot read, or that pypaimon's reader would get wrong without saying so."""

import itertools
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from planned_fetch.sources.paimon import library

# Each makes a scan return other rows than one snapshot's.
_OTHER_ROWS = (
    "incremental-between",
    "incremental-between-timestamp",
    "scan.creation-time-millis",
    "scan.fallback-branch",
    "scan.file-creation-time-millis",
)
# The changes of type that leave every value as it was.
_WIDENINGS = (("int8", "int16", "int32", "int64"), ("float", "double"))
_REMEDY = "Leave it out of columns= and where="


def require_supported_table(table: Any) -> None:
    name = table.identifier.get_full_name()
    if table.primary_keys:
        raise ValueError(f"{name} is a primary-key table, which is not supported. Use an append table.")
    if table.options.query_auth_enabled:
        raise ValueError(f"{name} has query authorization (query-auth.enabled), which is not supported.")
    for option in _OTHER_ROWS:
        if table.table_schema.options.get(option):
            raise ValueError(
                f"{name} has the option {option}, but a dataset reads exactly the rows of one snapshot. "
                "Remove the option."
            )


def require_readable_column(table: Any, blocks: Sequence[Any], name: str) -> None:
    field = table.field_dict[name]
    _require_supported_type(table, field)
    files = [file for block in blocks for file in block.files]
    for schema_id in sorted({file.schema_id for file in files} - {table.table_schema.id}):
        _require_same_values(field, table.schema_manager.get_schema(schema_id))
    if table.options.data_evolution_enabled():
        for schema_id in sorted({file.schema_id for file in files if file.write_cols}):
            _require_same_name(field, table.schema_manager.get_schema(schema_id))
        for block in blocks:
            _require_updates_in_order(name, block.files)


def _require_supported_type(table: Any, field: Any) -> None:
    kinds = {
        "video frames": field.name in table.options.video_frame_fields(),
        "BLOB views": field.name in table.options.blob_view_fields(),
        "BLOBs stored outside the table": field.name in table.options.blob_descriptor_fields(),
        "BLOBs inside an array, a map or a row": _has_nested_blob(_arrow_type(field)),
    }
    for kind, applies in kinds.items():
        if applies:
            raise ValueError(f"The column {field.name!r} holds {kind}, which are not supported. {_REMEDY}.")


def _require_same_values(field: Any, written_with: Any) -> None:
    """pypaimon casts old files to the new type unchecked, so that values may wrap around or be cut."""
    for old in written_with.fields:
        if old.id != field.id or (before := _arrow_type(old)) == (now := _arrow_type(field)):
            continue
        if not any((str(before), str(now)) in itertools.combinations(chain, 2) for chain in _WIDENINGS):
            raise ValueError(
                f"The type of the column {field.name!r} was changed: some files hold {before}, and the "
                f"schema says {now}. Only wider integers and floats are supported. {_REMEDY}."
            )


def _require_same_name(field: Any, written_with: Any) -> None:
    """pypaimon looks up the columns of a file that holds only some by their present names."""
    for old in written_with.fields:
        if (old.id == field.id) != (old.name == field.name):
            change = f"renamed from {old.name!r}" if old.id == field.id else "given another column's name"
            raise ValueError(
                f"The column {field.name!r} was {change} in a data-evolution table, and pypaimon would read "
                f"stale values or nulls for it. {_REMEDY}, or open it with schema_id={written_with.id}."
            )


def _require_updates_in_order(name: str, files: Sequence[Any]) -> None:
    """The highest sequence number wins, but pypaimon gives a rolled BLOB file a row number for one."""
    holding = [file for file in files if file.write_cols is None or name in file.write_cols]
    for earlier, later in itertools.combinations(holding, 2):
        if earlier.max_sequence_number >= later.max_sequence_number and _overlap(earlier, later):
            raise ValueError(
                f"The column {name!r} was updated in {later.file_name}, whose sequence number "
                f"{later.max_sequence_number} is not above the {earlier.max_sequence_number} of the older "
                f"{earlier.file_name}, so pypaimon could ignore the update. {_REMEDY}, or rewrite the table."
            )


def _overlap(one: Any, other: Any) -> bool:
    return bool(one.row_id_range().overlaps(other.row_id_range()))


def _arrow_type(field: Any) -> pa.DataType:
    return library.arrow_schema([field]).field(0).type


def _has_nested_blob(kind: pa.DataType) -> bool:
    parts = [kind.field(number).type for number in range(kind.num_fields)]
    return any(pa.types.is_large_binary(part) or _has_nested_blob(part) for part in parts)
