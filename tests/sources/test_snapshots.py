"""Which snapshot a dataset reads, and the identity that says so."""

import pickle
import re
import shutil

import pyarrow as pa
import pytest
from pypaimon.schema.data_types import AtomicType
from pypaimon.schema.schema_change import SchemaChange

from planned_fetch import PaimonRows, PaimonWindows, snapshot_of
from tests.paimon_tables import NAME, append, catalog_at, episodes, open_table, write_multimodal, write_table
from tests.sources.comparing import plain, values_of


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path, episodes([2, 2]), commits=2)


@pytest.fixture(scope="module")
def unchanging(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("unchanging"), episodes([4, 4]), commits=2)


def state_of(dataset):
    return {"version": 1, "step": 0, "epoch": 0, "seed": 0, "dataset": str(dataset.identity), "plan": "a=1"}


def test_every_way_to_name_a_snapshot_gives_the_same_dataset(table):
    latest = PaimonRows(table)
    table.create_tag("release", 2)
    append(table, episodes([2], first_episode=2))
    for dataset in (
        latest,
        PaimonRows(table, snapshot_id=2),
        PaimonRows(table, tag="release"),
        PaimonRows(table, **snapshot_of(state_of(latest))),
        PaimonRows(table.copy({"scan.snapshot-id": "2"})),
        PaimonRows(table.copy({"scan.tag-name": "release"})),
        PaimonRows(table.copy({"scan.snapshot-id": "1"}), tag="release"),
    ):
        assert (dataset.snapshot_id, dataset.identity) == (2, latest.identity)
        assert values_of(dataset, "reward") == [0, 1, 100, 101]
    assert len(PaimonRows(table)) == 6


def test_a_moved_tag_does_not_move_an_open_dataset(table):
    table.create_tag("release", 1)
    dataset = PaimonRows(table, tag="release")
    table.delete_tag("release")
    table.create_tag("release", 2)
    assert values_of(pickle.loads(pickle.dumps(dataset)), "reward") == [0, 1]


def test_an_expired_snapshot_opens_through_its_tag(table, tmp_path):
    identity = PaimonRows(table, snapshot_id=1).identity
    table.create_tag("kept", 1)
    next(tmp_path.rglob("snapshot-1")).unlink()
    dataset = PaimonRows(table, snapshot_id=1)
    assert (dataset.identity, values_of(dataset, "reward")) == (identity, [0, 1])
    table.delete_tag("kept")
    with pytest.raises(ValueError, match="has no snapshot 1; its latest is 2"):
        PaimonRows(table, snapshot_id=1)


def test_a_branch_reads_its_own_snapshots(table, tmp_path):
    table.create_tag("fork", 1)
    table.branch_manager().create_branch("side", "fork")
    branch = catalog_at(tmp_path).get_table(f"{NAME}$branch_side")
    append(branch, episodes([2], first_episode=7))
    assert values_of(PaimonRows(branch), "reward") == [0, 1, 700, 701]
    assert PaimonRows(branch).identity != PaimonRows(table).identity


def test_a_checkpoint_reopens_its_schema_after_an_alter_with_no_commit(table, tmp_path):
    before = PaimonRows(table)
    changes = [
        SchemaChange.add_column("extra", AtomicType("INT")),
        SchemaChange.rename_column("task", "goal"),
        SchemaChange.update_column_type("reward", AtomicType("BIGINT")),
    ]
    catalog_at(tmp_path).alter_table(NAME, changes)
    altered = open_table(tmp_path)
    after = PaimonRows(altered)
    assert (after[3]["extra"], after[3]["goal"], after[3]["reward"]) == (None, "task 101", 101)
    assert after.identity != before.identity == PaimonRows(altered, snapshot_id=2).identity
    for dataset in (before, after):
        reopened = PaimonRows(altered, **snapshot_of(state_of(dataset)))
        assert (reopened.identity, plain(reopened[:])) == (dataset.identity, plain(dataset[:]))


def test_a_rollback_that_reuses_the_id_changes_the_identity(table):
    before = PaimonRows(table)
    table.rollback_to(1)
    append(table, episodes([2], first_episode=5))
    assert list(before.identity.differences(PaimonRows(table).identity)) == ["uuid"]


def test_a_moved_warehouse_keeps_the_identity(tmp_path):
    rows = episodes([3], images=True)
    before = PaimonRows(write_multimodal(tmp_path / "here", rows))
    shutil.move(tmp_path / "here", tmp_path / "over there")
    after = PaimonRows(open_table(tmp_path / "over there"))
    assert (after.identity, plain(after[:])) == (before.identity, rows.to_pylist())
    with pytest.raises(FileNotFoundError, match=r"A file of snapshot 1 of default\.samples is gone"):
        before[0]


def test_golden_identities(unchanging):
    """Checkpoints hold these strings."""
    rows = PaimonRows(unchanging, columns=["task", "reward"], where="task <> 'x' AND reward > 1")
    offsets = {"reward": [-1, 0], "action": range(16)}
    windows = PaimonWindows(unchanging, frame_offsets=offsets, boundary="pad", pad_values={"reward": 0})
    sized = PaimonWindows(unchanging, columns=["reward", "task"], window_size=3, anchor_columns="task")
    assert [re.sub("uuid=#[0-9a-f]{16}", "U", str(each.identity)) for each in (rows, windows, sized)] == [
        "columns=task,reward;kind=rows;length=6;schema=0;snapshot=2;U;where=(reward>1 and task!='x')",
        "boundary=pad;columns=reward,action,task;keys=episode_index,frame_index;kind=windows;length=8;"
        "offsets=-1,0 0..15 0;pad_values=('reward':0);schema=0;snapshot=2;stride=1;U",
        "boundary=drop;columns=reward,task;keys=episode_index,frame_index;kind=windows;length=4;"
        "offsets=3:0..2 0;schema=0;snapshot=2;stride=1;U",
    ]


def test_other_samples_have_another_identity_even_at_the_same_length(unchanging):
    base = {"columns": ["reward", "action"], "boundary": "pad", "where": "episode_index = 0"}
    changes = [
        {},
        {"snapshot_id": 1},
        {"where": "episode_index = 1"},
        {"columns": ["reward", "task"]},
        {"frame_offsets": {"reward": [0, 1]}},
        {"frame_offsets": {"reward": [1, 0]}},
        {"frame_offsets": {"action": [0, 1]}},
        {"frame_offsets": {"reward": [0, 1]}, "pad_values": {"reward": 0}},
        {"frame_offsets": {"reward": [0, 1]}, "pad_values": {"reward": 1}},
        {"window_size": 1},
        {"window_size": 2, "anchor_columns": ["action"]},
        {"window_size": 2, "anchor_columns": ["action", "reward"]},
        {"group_key": "task"},
        {"boundary": "drop"},
        {"where": None, "stride": 2},
        {"where": None, "stride": 3},
    ]
    datasets = [PaimonWindows(unchanging, **base | change) for change in changes]
    datasets.append(PaimonRows(unchanging, columns=base["columns"], where=base["where"]))
    assert {len(dataset) for dataset in datasets} == {4}
    assert len({dataset.identity for dataset in datasets}) == len(datasets)


def test_the_same_samples_have_the_same_identity(unchanging):
    one = PaimonWindows(
        unchanging, frame_offsets={"reward": range(3)}, boundary="pad", pad_values={"action": [0, 0, 0]}
    )
    other = PaimonWindows(
        unchanging,
        columns=["reward", "action", "task"],
        delta_timestamps={"task": [0], "reward": [0, 0.1, 0.2]},
        fps=10,
        boundary="pad",
        pad_values={"action": (0.0, 0.0, 0.0)},
        column_transforms={"task": len},
        adapter=list,
        cache_bytes=1,
        max_concurrent_requests=1,
    )
    assert one.identity == other.identity


def test_the_longest_identity_leaves_room_in_a_checkpoint(tmp_path):
    group, order, first, second = "g" * 14, "o" * 13, "a" * 14, "b" * 13
    dataset = PaimonWindows(
        write_table(tmp_path, pa.table({name: [0] for name in (group, order, first, second)})),
        where=f"{first}<1000000000000",
        group_key=group,
        order_key=order,
        frame_offsets={first: [10**12, 10**11], second: [0]},
        stride=2**40,
        boundary="pad",
        pad_values={first: 10**8},
    )
    # A value any longer than these would be stored as a shorter digest.
    widest = [dataset.identity.get(name) for name in ("columns", "keys", "where", "offsets", "pad_values")]
    assert [len(value) for value in widest] == [28, 28, 28, 28, 28]
    assert len(str(dataset.identity.including(length=2**62, snapshot=2**63 - 1, schema=2**31))) < 330
