"""The rows and windows of Parquet files, against the values written and against pyarrow's own reader."""

import csv
import datetime
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

from planned_fetch import PlannedSampleLoader, Planner
from planned_fetch.formats.parquet import ParquetRows, ParquetWindows
from tests.datasets import FORK, FORKSERVER, INLINE, THREADS
from tests.scripts import ROOT, run_script
from tests.sources.parquet_files import plain, rows_in, values_of, write

PUBLIC = ROOT.parent / "shared" / "data" / "parquet"
needs_public_files = pytest.mark.skipif(not PUBLIC.is_dir(), reason=f"{PUBLIC} is absent")
END_OF_TIME = datetime.datetime(9999, 12, 31)

ROWS = pa.table(
    {
        "id": range(6),
        "small": pa.array([0, 1, 2, None, 4, 255], pa.uint8()),
        "half": np.array([0.1, 0.5, 1, 2, 3, 4], np.float16),
        "kind": pa.array(["a", "b", None, "c", "a", "ab"]).dictionary_encode(),
        "long": pa.array(list("abcdef"), pa.large_string()),
        "raw": [b"0", b"1"] * 3,
        "a.b": range(10, 16),
        "a": [{"b": number, "c": "x"} for number in range(6)],
    }
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    write(folder / "0.parquet", ROWS[:5], row_group_size=2)
    write(folder / "1.parquet", ROWS[5:])
    return folder


@needs_public_files
@pytest.mark.parametrize("execution", [INLINE, FORK])
@pytest.mark.parametrize("path", sorted(PUBLIC.glob("*.parquet")), ids=lambda path: path.stem)
def test_files_of_other_writers_equal_pyarrows_rows(path, execution):
    dataset, reference = ParquetRows(path), pq.read_table(path)
    expected = plain(reference.to_pylist())
    with PlannedSampleLoader(dataset, Planner(dataset, global_batch_size=97, shuffle=False), **execution) as loader:
        assert rows_in(loader) == expected
    assert plain(dataset[:]) == expected
    backwards = dataset.to_arrow(reversed(range(len(dataset))))
    assert (backwards.schema, plain(backwards.to_pylist())) == (reference.schema, expected[::-1])


@needs_public_files
def test_a_file_equals_the_values_published_beside_it():
    with Path(PUBLIC, "delta_encoding_optional_column_expect.csv").open(newline="") as file:
        _, *expected = csv.reader(file)
    rows = plain(ParquetRows(PUBLIC / "delta_encoding_optional_column.parquet")[:])
    assert [["" if value is None else str(value) for value in row.values()] for row in rows] == expected


@pytest.mark.parametrize("execution", [INLINE, THREADS, FORK, FORKSERVER])
@pytest.mark.filterwarnings("ignore:This order uses")
def test_batches_hold_the_planned_rows(folder, execution):
    dataset = ParquetRows(folder, where=pc.field("id") != 1, cache_bytes=0)
    planner = Planner(dataset, global_batch_size=2, seed=3)
    planned = [[0, 2, 3, 4, 5][key.dataset_index] for step in planner.steps(0) for key in planner.plan(step).keys]
    with PlannedSampleLoader(dataset, planner, **execution) as loader:
        assert rows_in(loader) == plain(ROWS.take(planned).to_pylist())


def test_neither_pypaimon_nor_pandas_is_needed(tmp_path):
    path = write(tmp_path / "x.parquet", {"id": [1], "at": pa.array([1001], pa.timestamp("ns"))})
    lines = f"""
        import sys

        class Absent:
            def find_spec(self, name, *_):
                if name in ("pandas", "pypaimon"):
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, Absent())
        from planned_fetch.formats.parquet import ParquetRows

        print(*ParquetRows({str(path)!r}, where="id = 1")[0].values())
    """
    assert run_script(lines) == "tensor(1) 1970-01-01T00:00:00.000001001\n"


def test_to_arrow_gives_the_rows_untouched(folder):
    dataset = ParquetRows(folder, columns=["kind", "a.b", "small"], where="id > 0", adapter=str)
    found, expected = dataset.to_arrow(torch.tensor([4, 0, -3, 0])), ROWS.select(["kind", "a.b", "small"])
    assert (found.schema, found.to_pylist()) == (expected.schema, expected.take([5, 1, 3, 1]).to_pylist())
    with pytest.raises(IndexError, match="Index 5 is out of range"):
        dataset.to_arrow([5])


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("small > -1 AND small < 1000", [0, 1, 2, 4, 5]),
        ("half = 0.1 OR half >= 4", [0, 5]),
        ("kind != 'a'", [1, 3, 5]),
        ("kind LIKE 'a%'", [0, 4, 5]),
        ("kind NOT IN ('a', 'z')", [1, 3, 5]),
        ("kind IS NULL", [2]),
        ("long LIKE 'b'", [1]),
        ("raw = '1'", [1, 3, 5]),
        ("a.b = 12", [2]),
        (pc.field("small") != 1, [0, 2, 4, 5]),
        (pc.field("a", "b") + 2 > pc.field("id") * 2, [0, 1]),
        (pc.field("kind").isin(["a", "c"]), [0, 3, 4]),
        (pc.scalar(True), [0, 1, 2, 3, 4, 5]),
    ],
    ids=str,
)
def test_the_rows_that_pass(folder, where, ids):
    assert values_of(ParquetRows(folder, columns="id", where=where)) == ids


def test_an_expression_is_known_by_its_rows_and_not_by_its_abridged_text(folder):
    def identity(hidden):
        return ParquetRows(folder, where=pc.field("id").isin([*range(100, 200), hidden, *range(200, 300)])).identity

    assert identity(1) == ParquetRows(folder, where=pc.field("a.b") == 11).identity != identity(2)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (pc.field("missing") > 1, "does not fit the columns"),
        (pc.field("id") + 1, "does not fit the columns"),
        (pc.field("long") > 1, "does not fit the columns"),
        (pc.field(1) > 1, "by its position"),
        ("half < 1e6", "not a value of its type"),
        ([("id", "=", 1)], "must be a string or a pyarrow expression"),
    ],
    ids=str,
)
def test_a_doubtful_filter_is_refused(folder, where, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ParquetRows(folder, where=where)


def noon_in(zone, unit="us"):
    return pa.array([12 * 3600], pa.timestamp("s", zone)).cast(pa.timestamp(unit, zone))


def two_files(folder, one, other):
    return [write(folder / "0.parquet", {"id": [0], **one}), write(folder / "1.parquet", {**other, "id": [1]})]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (pa.array([-1], pa.int8()), pa.array([2**62 + 1])),
        (pa.array([0.5], pa.float32()), pa.array([0.1])),
        (pa.array([None]), pa.array([[1]])),
        (pa.array([[]]), pa.array([[1]])),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), pa.array([[300]])),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string())),
        (pa.array([{"path": None, "size": 1}]), pa.array([{"path": "a", "size": 2}])),
        (pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("us"))),
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), pa.array([[]], pa.map_(pa.string(), pa.int64()))),
        (pa.array([255], pa.uint8()), pa.array([-1], pa.int8())),
        (pa.array([1], pa.duration("s")), pa.array([1], pa.duration("us"))),
        (pa.array([1], pa.time32("ms")), pa.array([1], pa.time64("us"))),
        (pa.array([Decimal("123.4")]), pa.array([Decimal("0.001")])),
        (pa.array([b"ab"], pa.binary(2)), pa.array([b"abc"], pa.binary(3))),
        (pa.array(["a"], pa.dictionary(pa.int8(), pa.string())), pa.array(["b"]).dictionary_encode()),
        (pa.array([{"a": 1, "b": 2}]), pa.array([{"b": 3, "a": 4}])),
        (pa.array([[{"a": {"c": 1, "d": 2}}]]), pa.array([[None, {"a": None}, {"a": {"d": 3, "c": 4}}]])),
        (
            pa.array([[("k", {"a": 1, "b": 2})]], pa.map_(pa.string(), pa.struct({"a": pa.int8(), "b": pa.int8()}))),
            pa.array([[("k", {"a": 3, "b": 4})]], pa.map_(pa.string(), pa.struct({"b": pa.int8(), "a": pa.int16()}))),
        ),
    ],
    ids=lambda array: str(array.type),
)
def test_files_may_differ_in_what_a_type_can_hold(tmp_path, one, other):
    dataset = ParquetRows(two_files(tmp_path, {"x": one}, {"x": other}))
    assert values_of(dataset, "x") == dataset.to_arrow([0, 1])["x"].to_pylist() == one.to_pylist() + other.to_pylist()


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        ({"x": [1]}, {"x": [1.5]}, r"is int64 in .*0\.parquet, but double in .*1\.parquet"),
        ({"x": [{"a": 1}]}, {"x": [{"b": 1}]}, "rewrite the files with one type"),
        ({"x": [{"a": 1}]}, {"x": [{"a": 1, "b": 1}]}, r"fill_missing=True to read the fields \['b'\]"),
        ({"x": noon_in("UTC")}, {"x": noon_in("Europe/London")}, "tz=UTC.* but .*tz=Europe/London"),
        ({"x": noon_in("UTC")}, {"x": noon_in(None)}, "rewrite the files with one type"),
        ({"x": pa.array([1], pa.uint64())}, {"x": [1]}, "is uint64 in"),
        ({"x": [1]}, {}, r"is in .*0\.parquet, but not in .*1\.parquet"),
        ({}, {"x": [1]}, "fill_missing=True"),
    ],
)
def test_a_column_that_the_files_disagree_on_is_refused_when_it_is_used(tmp_path, one, other, message):
    files = two_files(tmp_path, one, other)
    for settings in ({}, {"columns": "id", "where": "x IS NULL"}, {"columns": "id", "where": pc.field("x").is_null()}):
        with pytest.raises(ValueError, match=message):
            ParquetRows(files, **settings)
    assert values_of(ParquetRows(files, columns="id")) == [0, 1]


def test_a_missing_column_is_null_when_that_is_asked_for(tmp_path):
    dataset = ParquetRows(two_files(tmp_path, {}, {"x": [7]}), columns="x", fill_missing=True)
    assert values_of(dataset, "x") == [None, 7]


def test_a_missing_field_is_null_when_that_is_asked_for(tmp_path):
    write(tmp_path / "0.parquet", {"x": [[{"a": 1}, None], None, []]})
    write(tmp_path / "1.parquet", {"x": [None, [{"b": "two"}]]})
    expected = [[{"a": 1, "b": None}, None], None, [], None, [{"a": None, "b": "two"}]]
    assert values_of(ParquetRows(tmp_path, fill_missing=True), "x") == expected


@pytest.mark.parametrize(
    ("one", "other", "hour"),
    [
        ("UTC", "Etc/UTC", 12),
        ("+00:00", "UTC", 12),
        ("Etc/GMT-9", "+09:00", 21),
        ("Europe/Rome", "Europe/Vatican", 13),
    ],
)
def test_two_names_of_one_time_zone_are_one_type(tmp_path, one, other, hour):
    first, second = values_of(ParquetRows(two_files(tmp_path, {"x": noon_in(one, "ms")}, {"x": noon_in(other)})), "x")
    assert first == second == datetime.datetime(1970, 1, 1, 12, tzinfo=datetime.timezone.utc)
    assert first.hour == second.hour == hour


@pytest.mark.parametrize("nested", [False, True])
def test_files_may_have_more_categories_together_than_their_codes_can_number(tmp_path, nested):
    labels = [f"label {number}" for number in range(360)]
    for part in range(3):
        codes = pa.array(labels[part::3], pa.dictionary(pa.int8(), pa.string()))
        write(tmp_path / f"{part}.parquet", {"x": pa.ListArray.from_arrays(range(121), codes) if nested else codes})
    expected = [[label] if nested else label for part in range(3) for label in labels[part::3]]
    dataset = ParquetRows(tmp_path)
    assert dataset.to_arrow(range(359, -1, -1))["x"].to_pylist() == expected[::-1]
    assert values_of(dataset, "x") == values_of(dataset, "x") == expected
    assert dataset.to_arrow([1, 0]).schema == pq.read_table(tmp_path / "0.parquet").schema


def write_indexed(path, columns, index, name="sample", **options):
    """Writes what pandas does for a RangeIndex: no column, but its start, stop and step in the metadata."""
    described = {"kind": "range", "name": name, "start": index.start, "stop": index.stop, "step": index.step}
    metadata = {"pandas": json.dumps({"index_columns": [described], "columns": []})}
    return write(path, pa.table(columns, metadata=metadata), **options)


def test_a_named_range_index_is_a_column(tmp_path):
    write_indexed(tmp_path / "0.parquet", {"id": range(5)}, range(100, 85, -3), row_group_size=2)
    write_indexed(tmp_path / "1.parquet", {"id": [5, 6]}, range(7, 9))
    assert values_of(ParquetRows(tmp_path), "sample") == [100, 97, 94, 91, 88, 7, 8]
    assert values_of(ParquetRows(tmp_path, columns="sample", where="sample < 92"), "sample") == [91, 88, 7, 8]

    write(tmp_path / "2.parquet", {"id": [7, 8, 9], "sample": [1, 2, 5]})
    assert ParquetRows(tmp_path).to_arrow([9, 3]).to_pylist() == [{"id": 9, "sample": 5}, {"id": 3, "sample": 91}]


@pytest.mark.parametrize("window", [{}, {"window_size": 2}])
def test_a_range_index_changes_no_identity(tmp_path, window):
    write_indexed(tmp_path / "0.parquet", {"episode_index": [0, 0], "frame_index": [0, 1], "id": [5, 6]}, range(2))
    stored = ["episode_index", "frame_index", "id"]
    assert ParquetRows(tmp_path).identity == ParquetRows(tmp_path, columns=stored).identity
    windows = ParquetWindows(tmp_path, **window)
    assert plain(windows[0]["sample"]) == ([0, 1] if window else [0])
    assert windows.identity == ParquetWindows(tmp_path, columns="id", **window).identity
    assert windows.identity != ParquetWindows(tmp_path, frame_offsets={"sample": [0, 0]}).identity


def test_a_range_index_of_other_rows_is_left_out_with_a_warning(tmp_path):
    write_indexed(tmp_path / "0.parquet", {"id": [0, 1]}, range(2))
    write_indexed(tmp_path / "1.parquet", {"id": [2, 3]}, range(10))
    with pytest.warns(UserWarning, match=r"index 'sample' is left out, since .*1\.parquet") as caught:
        assert plain(ParquetRows(tmp_path)[3]) == {"id": 3}
    assert caught[0].filename == __file__


def test_shards_as_pandas_saves_them(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"id": range(10, 30, 2), "kind": pd.Categorical(list("ababababab"))})
    shards = [frame[:4], frame.iloc[[4, 5, 9]], frame[6:9].rename(index=str)]
    for name, index in [("plain", None), ("named", "id"), ("levels", ["kind", "id"])]:
        (tmp_path / name).mkdir()
        for number, shard in enumerate(shards):
            (shard.set_index(index) if index else shard).to_parquet(tmp_path / name / f"{number}.parquet")
        assert plain(ParquetRows(tmp_path / name)[:]) == pd.concat(shards).to_dict("records")
    assert values_of(ParquetRows(tmp_path / "plain" / "1.parquet"), "__index_level_0__") == [4, 5, 9]


def test_two_columns_of_one_name_are_refused(tmp_path):
    path = write(tmp_path / "x.parquet", pa.table([[0], [1], [2]], names=["id", "x", "x"]))
    with pytest.raises(ValueError, match="more than one column named 'x'"):
        ParquetRows(path)
    assert values_of(ParquetRows(path, columns="id")) == [0]


@pytest.mark.parametrize("cell", [END_OF_TIME, {"times": [None, END_OF_TIME], "n": 1}])
def test_an_int96_timestamp_never_wraps_around(tmp_path, cell):
    rows = pa.table({"at": [None, cell]})
    hive = write(tmp_path / "hive.parquet", rows, use_deprecated_int96_timestamps=True, store_schema=False)
    with pytest.raises(ValueError, match=r"in the year 9999, .* Pass int96_unit='us'"):
        ParquetRows(hive)[0]
    assert values_of(ParquetRows(hive, int96_unit="us"), "at") == [None, cell]

    rows = rows.replace_schema_metadata({"org.apache.spark.version": "3.5.0"})
    spark = write(tmp_path / "spark.parquet", rows, use_deprecated_int96_timestamps=True)
    assert values_of(ParquetRows(spark), "at") == [None, cell]


@pytest.mark.parametrize("group_key", ["episode_index", "name"])
def test_a_lerobot_folder_reads_as_windows(tmp_path, group_key):
    for episode, length in [(1, 2), (0, 3)]:
        frames = {
            "observation.state": [[10.0 * episode + frame] for frame in range(length)],
            "episode_index": [episode] * length,
            "frame_index": range(length),
            "name": pa.array([f"episode {episode}"] * length).dictionary_encode(),
        }
        write(tmp_path / "data" / "chunk-000" / f"episode_{episode:06}.parquet", frames, row_group_size=2)
    write(tmp_path / "meta" / "tasks.parquet", {"task": ["pick"]})
    (tmp_path / "meta" / "info.json").write_text("{}")
    windows = ParquetWindows(
        tmp_path,
        columns="observation.state",
        group_key=group_key,
        delta_timestamps={"observation.state": [0, 0.1]},
        fps=10,
        boundary="pad",
    )
    with PlannedSampleLoader(windows, Planner(windows, global_batch_size=5, shuffle=False), num_workers=1) as loader:
        (batch,) = loader
    assert batch["observation.state"][..., 0].tolist() == [[0, 1], [1, 2], [2, 2], [10, 11], [11, 11]]
    assert batch["observation.state_is_pad"][:, 1].tolist() == [False, False, True, False, True]


def test_an_anchor_is_a_position_among_all_the_files_rows(tmp_path):
    for name, episode in [("a", 7), ("b", 5), ("c", 6)]:
        frames = {"episode_index": [episode] * 3, "frame_index": [2, 1, 0], "id": [f"{name}{n}" for n in (2, 1, 0)]}
        write(tmp_path / f"{name}.parquet", frames, row_group_size=2)
    windows = ParquetWindows(tmp_path, where="episode_index != 5", frame_offsets={"id": [0, 1]}, anchor_row_ids=[8, 1])
    assert values_of(windows) == [["c0", "c1"], ["a1", "a2"]]
