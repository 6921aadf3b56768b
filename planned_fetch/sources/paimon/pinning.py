"""Which snapshot, and which schema, the arguments of a dataset mean."""

from typing import Any

from planned_fetch.arguments import integer_in
from planned_fetch.sources.paimon import library


def resolve(table: Any, snapshot_id: int | None, tag: str | None, schema_id: int | None) -> tuple[Any, Any]:
    """The snapshot and the schema to read."""
    if snapshot_id is not None and tag is not None:
        raise ValueError(f"snapshot_id={snapshot_id} and tag={tag!r} each choose a snapshot. Give only one.")
    name = table.identifier.get_full_name()
    if not table.file_io.exists(table.table_path):
        raise FileNotFoundError(
            f"The table {name} is no longer at {table.table_path}. It was dropped or moved: "
            "get it again from a catalog of the warehouse that holds it now."
        )
    if snapshot_id is not None:
        snapshot = _numbered(table, integer_in(snapshot_id, "snapshot_id", 1))
    elif tag is not None:
        snapshot = _tagged(table, tag)
    elif (snapshot := library.current_snapshot(table)) is None:
        raise ValueError(f"The table {name} has no snapshot. Commit some rows to it first.")

    if schema_id is None:
        is_chosen = snapshot_id is not None or tag is not None
        schema_id = snapshot.schema_id if is_chosen else table.table_schema.id
    schema = table.schema_manager.get_schema(integer_in(schema_id, "schema_id", 0))
    if schema is None:
        raise ValueError(
            f"The table {name} has no schema {schema_id}; snapshot {snapshot.id} was written with schema "
            f"{snapshot.schema_id}. Leave schema_id out to use that."
        )
    return snapshot, schema


def _numbered(table: Any, snapshot_id: int) -> Any:
    snapshot = table.snapshot_manager().get_snapshot_by_id(snapshot_id)
    if snapshot is not None:
        return snapshot
    # A tag keeps its snapshot readable after that has expired.
    for tagged in _tags(table).values():
        if tagged.id == snapshot_id:
            return tagged.trim_to_snapshot()
    latest = table.snapshot_manager().get_latest_snapshot()
    raise ValueError(
        f"The table {table.identifier.get_full_name()} has no snapshot {snapshot_id}; its latest is "
        f"{latest.id if latest else 'none'}. It has expired, was rolled back or never existed. "
        "Tag a snapshot to keep it from expiring."
    )


def _tagged(table: Any, tag: str) -> Any:
    if not isinstance(tag, str):
        raise TypeError(f"tag must be a tag's name, not {type(tag).__name__}. For a number, use snapshot_id=.")
    tagged = table.tag_manager().get(tag) if tag.strip() else None
    if tagged is None:
        raise ValueError(
            f"The table {table.identifier.get_full_name()} has no tag {tag!r}; "
            f"its tags are {list(_tags(table))!r:.200}."
        )
    return tagged.trim_to_snapshot()


def _tags(table: Any) -> dict[str, Any]:
    tags = table.tag_manager()
    names = sorted(tags.list_tags()) if table.file_io.exists(tags.tag_directory()) else []
    return {name: tagged for name in names if (tagged := tags.get(name)) is not None}
