"""A snapshot's files as splits: the smallest groups that can be decoded alone. Their order is a stored format."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from planned_fetch.sources.byte_ranges import ByteRange
from planned_fetch.sources.paimon import library

_WRITTEN_BY_COMPACTION = 1
_POSTPONED_BUCKET = -2


def splits_of(table: Any, splits: Sequence[Any]) -> list[Any]:
    """By row id, else by partition and bucket; in a bucket by primary key, else in the manifests' order."""
    if table.primary_keys:
        buckets = itertools.groupby(sorted(splits, key=_place_in_order), _place_in_order)
        return [own for _, bucket in buckets for own in _by_key(table, list(bucket))]
    divided = _by_row_id if table.options.data_evolution_enabled() else _by_file
    return sorted((own for split in splits for own in divided(table, split)), key=_place_in_order)


def holds(file: Any, column: str) -> bool:
    return file.write_cols is None or column in file.write_cols


def is_payload(file: Any) -> bool:
    """Whether it holds BLOBs or videos, of which a decoded block has only the places."""
    return bool(file.file_name.endswith((".blob", ".video")))


def deletion_record(place: Any) -> ByteRange:
    """A deletion vector's length, its bytes and their CRC32."""
    return ByteRange(place.dv_index_path, place.offset, 4 + place.length + 4)


def records_awaiting_compaction(splits: Sequence[Any]) -> int:
    """Those that Paimon's readers do not show yet, in a table with deletion vectors or that keeps first rows.

    pypaimon's writer never compacts, so a table that only it has written would stay empty. There they are shown.
    """
    files = [file for split in splits for file in split.files]
    if not any(file.level for file in files):
        return 0
    return sum(file.row_count for file in files if not file.level)


def records_without_a_bucket(table: Any, snapshot: Any, splits: Sequence[Any]) -> int:
    """Those that a scan does not even list, in a table that leaves it to a compaction to choose their buckets."""
    if table.options.bucket() != _POSTPONED_BUCKET:
        return 0
    return max(0, int(snapshot.total_record_count or 0) - sum(int(split.row_count) for split in splits))


def only_compacted(splits: Sequence[Any]) -> list[Any]:
    return [kept for split in splits if (kept := split.filter_file(lambda file: file.level > 0)) is not None]


def looks_stale(earlier: Any, later: Any) -> bool:
    """Whether a file's sequence number lets one that was committed before it win some of its rows."""
    lead = earlier.max_sequence_number - later.max_sequence_number
    return bool(
        # Data files of one commit may share a column.
        (lead > 0 or (lead == 0 and earlier.is_blob_file(earlier.file_name)))
        and later.file_source != _WRITTEN_BY_COMPACTION
        and earlier.row_id_range().overlaps(later.row_id_range())
    )


def _place_in_order(split: Any) -> tuple[Any, ...]:
    row_ids = [file.first_row_id for file in split.files]
    if None not in row_ids:
        return 0, min(row_ids)
    return 1, [(value is not None, value) for value in split.partition.values], split.bucket


def _by_file(table: Any, split: Any) -> Iterator[Any]:
    for file, deletions in library.with_deletions(split):
        yield library.split_of([file], [deletions], split, is_raw=True)


def _by_key(table: Any, bucket: Sequence[Any]) -> Iterator[Any]:
    pairs = [pair for split in bucket for pair in library.with_deletions(split)]
    deletions = {file.file_name: deleted for file, deleted in pairs}
    for group in library.overlapping_in_keys([file for file, _ in pairs]):
        # Above level 0, deletion vectors have removed every record that a newer one replaced.
        are_unique = len(group) == 1 or table.options.deletion_vectors_enabled()
        # pypaimon, which writes only to level 0, says that its files hold no deletes even when they do.
        is_raw = are_unique and all(file.level and file.delete_row_count == 0 for file in group)
        for files in [[file] for file in group] if is_raw else [group]:
            yield library.split_of(files, [deletions[file.file_name] for file in files], bucket[0], is_raw=is_raw)


def _by_row_id(table: Any, split: Any) -> Iterator[Any]:
    deletions = {file.file_name: deleted for file, deleted in library.with_deletions(split)}
    for group in library.overlapping_in_row_ids(split.files):
        renamed = [file for each in group if (file := _with_present_names(table, each)) is not None]
        files = [_behind_its_updates(file, renamed[place + 1 :]) for place, file in enumerate(renamed)]
        yield library.split_of(files, [deletions[file.file_name] for file in files], split, is_raw=len(files) == 1)


def _with_present_names(table: Any, file: Any) -> Any:
    """pypaimon takes the names that a file's columns had for their present ones. None if it is of no more use."""
    if file.write_cols is None or file.schema_id == table.table_schema.id:
        return file
    present = {field.id: field.name for field in table.fields}
    written = table.schema_manager.get_schema(file.schema_id).fields
    names = [present[field.id] for field in written if field.name in file.write_cols and field.id in present]
    if file.is_blob_file(file.file_name):
        # It has no column names inside, so that any schema describes it.
        return dataclasses.replace(file, write_cols=names, schema_id=table.table_schema.id) if names else None
    if file.is_vector_file(file.file_name) and not names:
        return None
    # An empty list would stand for all columns.
    return dataclasses.replace(file, write_cols=names or [library.ROW_ID])


def _behind_its_updates(file: Any, later_files: Sequence[Any]) -> Any:
    """The highest sequence number wins, but pypaimon gives a rolled BLOB file row numbers for them."""
    has_row_numbers = file.max_sequence_number - file.min_sequence_number == file.row_count - 1
    if not (has_row_numbers and file.is_blob_file(file.file_name)):
        return file
    for later in later_files:
        is_update = later.write_cols == file.write_cols and _created_at(later) >= _created_at(file)
        if is_update and looks_stale(file, later):
            return dataclasses.replace(file, min_sequence_number=0, max_sequence_number=0)
    return file


def _created_at(file: Any) -> int:
    return int(file.creation_time_epoch_millis() or 0)
