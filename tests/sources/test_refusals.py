import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from planned_fetch import PaimonRows, PaimonWindows
from tests.paimon_tables import (
    EVOLVING,
    create_table,
    episodes,
    write_table,
)
from tests.sources.comparing import values_of


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("refusals"), episodes([3]))


@pytest.mark.parametrize("kind", [PaimonRows, PaimonWindows])
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"columns": ["rewards"]}, r"names the column 'rewards', which is not among \['episode_index'"),
        ({"columns": []}, "no column to read"),
        ({"columns": ["task", "task"]}, "names a column twice"),
        ({"columns": {"task"}}, "must be a list of column names, not set"),
        ({"columns": [0]}, "takes column names, not int"),
        ({"snapshot_id": 9}, "has no snapshot 9; its latest is 1"),
        ({"snapshot_id": "1"}, "snapshot_id must be an integer"),
        ({"tag": "nope"}, r"has no tag 'nope'; its tags are \[\]"),
        ({"tag": 1}, "use snapshot_id="),
        ({"tag": "a", "snapshot_id": 1}, "Give only one"),
        ({"schema_id": 4}, "has no schema 4"),
        ({"cache_bytes": -1}, "cache_bytes must not be negative"),
        ({"max_concurrent_requests": 0}, "max_concurrent_requests must be at least 1"),
        ({"columns": "task", "column_transforms": {"reward": abs}}, "column_transforms names the column"),
        ({"column_transforms": {"reward": 1}}, "must be callable"),
        ({"column_transforms": abs}, "must be a dict"),
        ({"adapter": 1}, "adapter must be callable"),
    ],
)
def test_bad_arguments_name_their_cause(table, kind, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(table, **keywords)


@pytest.mark.parametrize("value", [None, "default.samples", pa.table({"a": [1]})])
def test_what_is_no_table(value):
    with pytest.raises(TypeError, match=f"must be a Paimon table from pypaimon, not {type(value).__name__}"):
        PaimonRows(value)


def test_a_table_with_no_snapshot_and_one_that_is_gone(tmp_path):
    table = create_table(tmp_path / "warehouse", episodes([1]).schema)
    with pytest.raises(ValueError, match=r"default\.samples has no snapshot\. Commit"):
        PaimonRows(table)
    shutil.rmtree(tmp_path / "warehouse")
    with pytest.raises(FileNotFoundError, match=r"default\.samples is no longer at"):
        PaimonRows(table)


def test_without_pypaimon_only_opening_a_table_fails():
    script = "import sys; sys.modules['pypaimon'] = None; from planned_fetch import *; PaimonRows(None)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("pip install 'planned-fetch[paimon]'\n")


def test_an_incremental_scan(table):
    with pytest.raises(ValueError, match="has the option incremental-between-timestamp"):
        PaimonRows(table.copy({"incremental-between-timestamp": "0,1"}))


def test_blob_views_are_refused_only_when_read(tmp_path):
    rows = pa.table({"id": [7], "media": pa.array([None], pa.large_binary())})
    table = write_table(tmp_path, rows, EVOLVING | {"blob-view-field": "media"})
    with pytest.raises(ValueError, match="'media' holds BLOB views"):
        PaimonRows(table)
    assert values_of(PaimonRows(table, columns="id"), "id") == [7]


def test_a_file_with_other_rows_than_its_manifest_says(tmp_path):
    dataset = PaimonRows(write_table(tmp_path, episodes([3])))
    path = next(tmp_path.rglob("*.parquet"))
    size = path.stat().st_size
    pq.write_table(episodes([2]).select(["reward"]), path)
    # The reader looks for the footer where the manifest says that the file ends.
    data = path.read_bytes()
    footer = int.from_bytes(data[-8:-4], "little") + 8
    path.write_bytes(data[:-footer].ljust(size - footer, b"\0") + data[-footer:])
    with pytest.raises(ValueError, match=r"gave 2 rows, but snapshot 1 of default\.samples has 3"):
        dataset[0]


def test_unreadable_manifests(tmp_path):
    table = write_table(tmp_path, episodes([3]))
    for path in tmp_path.rglob("manifest-*"):
        path.write_bytes(b"ORC")
    with pytest.raises(OSError, match="could not read the manifests of snapshot 1"):
        PaimonRows(table)
