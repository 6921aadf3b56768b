"""The identity of a Paimon snapshot, and of pypaimon's own window dataset."""

from typing import Any

from planned_fetch.identity.description import Description, canonical, canonical_integers, digest


def describe_snapshot(snapshot: Any, schema_id: int) -> Description:
    """The id says what to reopen; the uuid tells it from a later snapshot that a rollback gave that id."""
    unique = snapshot.uuid or f"{snapshot.base_manifest_list} {snapshot.delta_manifest_list}"
    return Description.of(snapshot=snapshot.id, uuid=digest(unique), schema=schema_id)


def describe_window_dataset(dataset: Any) -> Description:
    """pypaimon's `ContiguousWindowDataset` forgets its filter, so the rows that passed stand for it."""
    table = dataset._table
    tag = table.options.scan_tag_name()
    if tag is None:
        snapshot = table.snapshot_manager().get_snapshot_by_id(dataset.snapshot_id)
    else:
        snapshot = table.tag_manager().get(tag)
    if snapshot is None or snapshot.id != dataset.snapshot_id:
        raise ValueError(
            f"The window dataset was opened at snapshot {dataset.snapshot_id}, which has since expired "
            "or lost its tag. Open the dataset again."
        )
    return describe_snapshot(snapshot, table.table_schema.id).including(
        kind="pypaimon-windows",
        columns=",".join(dataset.columns),
        rows=canonical_integers(dataset._row_ids),
        keys=f"{dataset.group_key},{dataset.order_key}",
        offsets=canonical([dataset.window_size, [dataset.frame_offsets[name] for name in dataset.columns]]),
        stride=dataset.stride,
        boundary=dataset.boundary,
        pad_values=canonical(dataset.pad_values) if dataset.pad_values else None,
    )
