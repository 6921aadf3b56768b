"""Primary-key tables, against the values that were written."""

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pypaimon.schema.data_types import AtomicType
from pypaimon.schema.schema_change import SchemaChange
from torch.utils.data import DataLoader

from planned_fetch import PaimonRows, PaimonWindows
from tests.paimon_tables import alter, append, create_table, episodes, write_table
from tests.sources.comparing import assert_same, plain, values_of

SCHEMA = pa.schema(
    [
        ("part", pa.int32()),
        ("key", pa.string()),
        ("version", pa.int32()),
        ("count", pa.int64()),
        ("vector", pa.list_(pa.float32())),
        ("kind", pa.string()),
    ]
)
ROWS = st.fixed_dictionaries(
    {
        "part": st.integers(0, 1),
        "key": st.sampled_from(["", "a", "é", "z"]),
        "version": st.none() | st.integers(0, 2),
        "count": st.none() | st.integers(-9, 9),
        "vector": st.none() | st.lists(st.sampled_from([0.5, 2.0]), max_size=2),
        "kind": st.sampled_from(["+I", "+U", "-D"]),
    }
)


def latest_version(old, new):
    return max(new, old, key=lambda row: -1 if row["version"] is None else row["version"])


def present_cells(old, new):
    return old | {name: cell for name, cell in new.items() if cell is not None}


def summed(old, new):
    counts = [row["count"] for row in (old, new) if row["count"] is not None]
    return present_cells(old, new) | {"count": sum(counts) if counts else None}


ENGINES = {
    "deduplicate": ({"rowkind.field": "kind"}, lambda old, new: new),
    "deletion vectors": ({"rowkind.field": "kind", "deletion-vectors.enabled": "true"}, lambda old, new: new),
    "sequence field": ({"sequence.field": "version", "file.format": "avro"}, latest_version),
    "first row": ({"merge-engine": "first-row", "file.format": "orc"}, lambda old, new: old),
    "partial update": ({"merge-engine": "partial-update"}, present_cells),
    "aggregation": ({"merge-engine": "aggregation", "fields.count.aggregate-function": "sum"}, summed),
}


@pytest.mark.parametrize("engine", ENGINES)
@settings(max_examples=5, phases=[Phase.generate])
@given(commits=st.lists(st.lists(ROWS, min_size=2, max_size=8), min_size=2, max_size=4), column=st.integers(0, 4))
def test_a_history_of_upserts_and_deletes_gives_the_values_written(tmp_path_factory, engine, commits, column):
    options, merged = ENGINES[engine]
    keys = {"partition_keys": ["part"], "primary_keys": ["part", "key"]}
    table = create_table(tmp_path_factory.mktemp("keyed"), SCHEMA, options | {"bucket": "1"}, **keys)
    held = {}
    for rows in commits:
        append(table, pa.Table.from_pylist(rows, SCHEMA))
        for row in rows:
            key = row["part"], row["key"]
            held[key] = merged(held[key], row) if key in held else row
            if row["kind"] == "-D" and "rowkind.field" in options:
                del held[key]
    expected = [{name: held[key][name] for name in SCHEMA.names} for key in sorted(held)]
    assert plain(PaimonRows(table)[:]) == expected
    name = SCHEMA.names[column]
    assert values_of(PaimonRows(table, columns=name, where="count > 0"), name) == [
        row[name] for row in expected if (row["count"] or 0) > 0
    ]


@pytest.mark.parametrize("split_size", ["1 b", "128 mb"])
def test_golden_row_order_is_by_bucket_and_key(tmp_path, split_size):
    schema = pa.schema({"id": pa.int32()})
    options = {"bucket": "2", "source.split.target-size": split_size}
    table = create_table(tmp_path, schema, options, primary_keys=["id"])
    for ids in ([7, 6, 5], [2, 0], [4, 1, 3]):
        append(table, pa.table({"id": ids}, schema))
    assert values_of(PaimonRows(table), "id") == [1, 2, 4, 5, 6, 0, 3, 7]


@pytest.mark.parametrize("engine", ["deduplicate", "aggregation"])
def test_a_merge_keeps_nanoseconds_and_maps_through_a_change_of_schema(tmp_path, engine):
    moment, pairs = pd.Timestamp("2024-02-29 12:00:00.000000001"), pa.map_(pa.string(), pa.int32())
    rows = pa.table(
        {"id": [1, 2], "at": pa.array([moment] * 2, pa.timestamp("ns")), "tags": pa.array([[("a", 1)]] * 2, pairs)}
    )
    write_table(tmp_path, rows, {"bucket": "1", "merge-engine": engine}, primary_keys=["id"])
    table = alter(tmp_path, SchemaChange.rename_column("at", "on"), SchemaChange.add_column("at", AtomicType("BIGINT")))
    append(table, rows[1:].rename_columns(["id", "on", "tags"]).append_column("at", pa.array([5])))
    assert plain(PaimonRows(table)[:]) == [
        {"id": 1, "on": moment, "tags": [("a", 1)], "at": None},
        {"id": 2, "on": moment, "tags": [("a", 1)], "at": 5},
    ]


def test_an_aggregate_of_maps(tmp_path):
    maps = pa.array([[("a", 1), ("b", 2)], [("b", 3)]], pa.map_(pa.string(), pa.int32()))
    options = {"bucket": "1", "merge-engine": "aggregation", "fields.tags.aggregate-function": "merge_map"}
    table = write_table(tmp_path, pa.table({"id": [1, 1], "tags": maps}), options, commits=2, primary_keys=["id"])
    assert dict(PaimonRows(table)[0]["tags"]) == {"a": 1, "b": 3}


@pytest.mark.parametrize("engine", ["deduplicate", "aggregation"])
def test_a_forked_worker_merges_after_its_parent_has(tmp_path, engine):
    """With this many rows, pypaimon's own reader deadlocks in the child."""
    rows = episodes([100] * 30)
    options = {"bucket": "2", "merge-engine": engine}
    table = write_table(tmp_path, rows, options, primary_keys=["episode_index", "frame_index"])
    append(table, rows[::2])
    builder = table.new_read_builder()
    assert len(builder.new_read().to_arrow(builder.new_scan().plan().splits())) == len(rows)

    dataset = PaimonWindows(table, window_size=2, stride=7, cache_bytes=0)
    assert dataset.fork_safe
    batches = list(DataLoader(dataset, batch_size=256, num_workers=2, multiprocessing_context="fork", timeout=60))
    appended = PaimonWindows(write_table(tmp_path / "appended", rows), window_size=2, stride=7)
    assert_same(batches, list(DataLoader(appended, batch_size=256)))
