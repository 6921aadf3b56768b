"""Tables whose cells and schemas were changed, against the values that were written."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest
from pypaimon.schema.data_types import AtomicType
from pypaimon.schema.schema_change import SchemaChange

from planned_fetch import PaimonRows
from tests.paimon_tables import EVOLVING, alter, append, episodes, open_table, write_multimodal, write_table
from tests.sources.comparing import plain, values_of

ACTIONS = ["add", "update", "update", "update", "delete", "rename", "swap", "replace"]


def committed(change, *arguments):
    """pypaimon's writer can trip over the sequence numbers of its own rolled files."""
    try:
        change(*arguments)
    except ValueError as error:
        if "within the same max sequence" not in str(error):
            raise
        return False
    return True


@pytest.mark.parametrize("seed", range(8))
def test_a_history_of_updates_deletes_and_alterations_gives_the_values_written(tmp_path, seed):
    random = np.random.default_rng(seed)
    kinds = {"id": pa.int64(), "a": pa.string(), "b": pa.string(), "image": pa.large_binary()}
    expected = {}

    def cell(name):
        text = f"{name} {random.integers(10**6)}"
        return text.encode() * 3 if kinds[name] == pa.large_binary() else text

    def new_rows(count):
        ids = range(len(written), len(written) + count)
        rows = [{name: id_ if name == "id" else cell(name) for name in kinds} for id_ in ids]
        written.extend(ids)
        expected.update(zip(ids, rows, strict=True))
        return pa.Table.from_pylist(rows, pa.schema(kinds))

    def rename(old, new):
        nonlocal kinds
        alter(tmp_path, SchemaChange.rename_column(old, new))
        kinds = {new if name == old else name: kind for name, kind in kinds.items()}
        for row in expected.values():
            row[new] = row.pop(old)

    written = []
    table = write_multimodal(tmp_path, new_rows(12), {"blob.target-file-size": "150 b" if seed % 2 else "1 mb"})
    for step, action in enumerate(random.permutation(ACTIONS * 2)[:10]):
        table.raw_table = open_table(tmp_path)
        id_, name = int(random.choice(list(expected))), str(random.choice([*kinds][1:]))
        texts = [each for each in kinds if kinds[each] == pa.string()]
        if action == "add":
            table.add(new_rows(3))
        elif action == "update":
            # pypaimon's writer copies a column's other cells as its reader sees them, which after an ALTER is wrong.
            ids = list(expected) if table.raw_table.table_schema.id and name != "image" else [id_]
            value = cell(name)
            if committed(table.update, f"id >= {ids[0]} AND id <= {ids[-1]}", {name: value}):
                for each in ids:
                    expected[each][name] = value
        elif action == "delete":
            if committed(table.delete, f"id = {id_}"):
                del expected[id_]
        elif action == "rename":
            rename(texts[0], f"renamed{step}")
        elif action == "swap":
            for old, new in zip([*texts, "spare"], ["spare", *texts], strict=True):
                rename(old, new)
        else:
            alter(tmp_path, SchemaChange.drop_column(texts[0]))
            alter(tmp_path, SchemaChange.add_column(texts[0], AtomicType("STRING")))
            kinds[texts[0]] = kinds.pop(texts[0])
            for row in expected.values():
                row[texts[0]] = None
        assert plain(PaimonRows(open_table(tmp_path))[:]) == list(expected.values()), (step, action)
    for name in kinds:
        assert values_of(PaimonRows(open_table(tmp_path), columns=name), name) == [r[name] for r in expected.values()]


def test_an_update_survives_a_rename_and_an_old_schema_still_opens(tmp_path):
    write_multimodal(tmp_path, episodes([2])).update("reward = 1", {"task": "updated"})
    table = alter(tmp_path, SchemaChange.rename_column("task", "goal"))
    assert values_of(PaimonRows(table), "goal") == ["task 0", "updated"]
    assert values_of(PaimonRows(table, schema_id=0), "task") == ["task 0", "updated"]


def test_a_dropped_blob_column(tmp_path):
    rows = episodes([2], images=True)
    write_multimodal(tmp_path, rows.append_column("depth", rows["image"]))
    assert plain(PaimonRows(alter(tmp_path, SchemaChange.drop_column("depth")))[:]) == rows.to_pylist()


def test_an_update_of_a_rolled_blob_file(tmp_path):
    rows = episodes([6, 6], images=True)
    table = write_multimodal(tmp_path, rows, {"blob.target-file-size": "150 b"})
    table.update("reward = 104", {"image": b"updated"})
    images = rows["image"].to_pylist()
    assert values_of(PaimonRows(table), "image") == [*images[:10], b"updated", images[11]]


def retyped(warehouse, cells, kind, options=None):
    write_table(warehouse, pa.table({"id": range(len(cells)), "cell": cells}), options)
    return alter(warehouse, SchemaChange.update_column_type("cell", AtomicType(kind)))


@pytest.mark.parametrize("options", [{}, EVOLVING])
@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        ([127, None], "TINYINT", [127, None]),
        ([2, 0], "BOOLEAN", [True, False]),
        (["-12"], "INT", [-12]),
        (["TRUE", "0", "Yes", "n", None], "BOOLEAN", [True, False, True, False, None]),
        ([decimal.Decimal("1.5")], "DECIMAL(6, 3)", [decimal.Decimal("1.500")]),
        ([datetime.date(1969, 1, 2)], "TIMESTAMP(6)", [datetime.datetime(1969, 1, 2)]),
        ([datetime.datetime(2024, 1, 2, 3, 4, 5)], "STRING", ["2024-01-02 03:04:05.000000"]),
    ],
)
def test_a_changed_type_that_keeps_the_values(tmp_path, options, cells, kind, expected):
    assert values_of(PaimonRows(retyped(tmp_path, cells, kind, options)), "cell") == expected


@pytest.mark.parametrize(
    ("cells", "kind", "message"),
    [
        ([1, 128], "TINYINT", "hold int64, and the schema says int8. A value in .* does not fit"),
        ([1.5], "INT", "does not fit"),
        (["twelve"], "INT", "does not fit"),
        (["maybe"], "BOOLEAN", "does not fit"),
        ([1.0], "STRING", "does not cast that as Paimon does"),
    ],
)
def test_a_changed_type_that_would_alter_a_value(tmp_path, cells, kind, message):
    table = retyped(tmp_path, cells, kind)
    with pytest.raises(ValueError, match=f"'cell' was changed: .*{message}.* schema_id=0"):
        PaimonRows(table)
    assert values_of(PaimonRows(table, schema_id=0), "cell") == cells
    assert len(PaimonRows(table, columns="id")) == len(cells)


def test_a_field_that_was_added_to_a_row_column(tmp_path):
    write_table(tmp_path, pa.table({"point": [{"x": 1}]}))
    table = alter(tmp_path, SchemaChange.add_column(["point", "y"], AtomicType("BIGINT")))
    append(table, pa.table({"point": [{"x": 2, "y": 3}]}))
    assert values_of(PaimonRows(table), "point") == [{"x": 1, "y": None}, {"x": 2, "y": 3}]


@pytest.mark.parametrize("file_format", ["avro", "orc", "parquet"])
def test_columns_that_no_file_stores_can_be_read_alone(tmp_path, file_format):
    rows = pa.table({"day": [1, 2, 2], "value": [10, 20, 30]})
    write_table(tmp_path, rows, {"file.format": file_format}, partition_keys=["day"])
    table = alter(tmp_path, SchemaChange.add_column("later", AtomicType("BIGINT")))
    assert values_of(PaimonRows(table, columns="later"), "later") == [None] * 3
    assert values_of(PaimonRows(table, columns="day"), "day") == [1, 2, 2]
    assert values_of(PaimonRows(table, where="day = 2 AND later IS NULL"), "value") == [20, 30]


def test_records_that_have_no_bucket_yet_are_not_left_out_in_silence(tmp_path):
    table = write_table(tmp_path, pa.table({"key": [1, 2], "value": [3, 4]}), {"bucket": "-2"}, primary_keys=["key"])
    with pytest.warns(UserWarning, match="2 records .* no bucket yet"):
        assert len(PaimonRows(table)) == 0
