"""Lengths and costs from a column."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import ConcatDataset, Subset

from planned_fetch import Mixture, Packed, PaimonRows, ParquetRows, PlannedSampleLoader, Planner
from tests.datasets import make_loader
from tests.paimon_tables import write_multimodal, write_table

LENGTHS = [3, 1, 4, 1, 5, 2]
ROWS = pa.table(
    {
        "input_ids": [[row] * length for row, length in enumerate(LENGTHS)],
        "n": LENGTHS,
        "seconds": [length / 2 for length in LENGTHS],
        "gaps": [1, 1, 1, 1, None, 1],
    }
)


@pytest.fixture(params=["paimon", "parquet"])
def open_rows(request, tmp_path):
    if request.param == "paimon":
        table = write_table(tmp_path, ROWS, commits=2)
        return lambda **options: PaimonRows(table, columns="input_ids", **options)
    pq.write_table(ROWS, tmp_path / "rows.parquet", row_group_size=4)
    return lambda **options: ParquetRows(tmp_path, columns="input_ids", **options)


def test_a_column_plans_as_its_array_does(open_rows):
    rows = open_rows()
    for dataset, lengths in [
        (rows, LENGTHS),
        (open_rows(where="n > 1"), [3, 4, 5, 2]),
        (ConcatDataset([Subset(rows, [4, 0]), rows]), [5, 3, *LENGTHS]),
    ]:
        by_name = Planner(Packed(dataset, "n", 8), global_batch_size=2, costs="seconds")
        assert by_name == Planner(Packed(dataset, lengths, 8), global_batch_size=2, costs=[n / 2 for n in lengths])
    mixture = Mixture({"a": rows, "b": rows}, {"a": 1, "b": 1})
    assert Planner(mixture, global_batch_size=12, lengths="n").plan(0).token_count == 32
    (batch,) = make_loader(Packed(rows, "n", 8))
    assert sorted(batch["input_ids"].flatten().tolist()) == [
        token for row in ROWS["input_ids"].to_pylist() for token in row
    ]


def test_no_payload_is_read(tmp_path):
    rows = pa.table({"n": LENGTHS, "image": pa.array([b"x"] * 6, pa.large_binary())})
    dataset = PaimonRows(write_multimodal(tmp_path, rows))
    for path in (payloads := list(tmp_path.rglob("*.blob"))):
        path.write_bytes(bytes(path.stat().st_size))
    assert payloads
    assert Planner(dataset, global_batch_size=6, lengths="n").plan(0).token_count == 16


@pytest.mark.parametrize(
    ("column", "error", "message"),
    [
        ("tokens", ValueError, "'tokens', which is not among"),
        ("input_ids", TypeError, "column of numbers"),
        ("gaps", ValueError, "null in row 4"),
        ("seconds", ValueError, r"lengths\[0\] is 1.5"),
    ],
)
def test_a_bad_column_is_refused_by_name(open_rows, column, error, message):
    with pytest.raises(error, match=message):
        Packed(open_rows(), column, 8)


def test_a_refusal_names_the_source(open_rows):
    mixture = Mixture({"web": open_rows(where="n < 5"), "code": open_rows()}, {"web": 1, "code": 1})
    with pytest.raises(ValueError, match=r"costs\['code'\]: 'gaps' is null"):
        Planner(mixture, global_batch_size=2, costs="gaps")


def test_a_wrapper_that_reads_in_its_own_way_is_not_seen_through(open_rows):
    class Reversed(Subset):
        def __getitem__(self, index):
            return self.dataset[self.indices[-1 - index]]

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    with pytest.raises(TypeError, match="not Reversed"):
        Planner(Reversed(open_rows(), range(4)), global_batch_size=2, lengths="n")


def test_a_later_snapshot_has_the_columns_of_a_checkpoint(tmp_path):
    table = write_table(tmp_path, ROWS, commits=2)
    first, later = (PaimonRows(table, columns="input_ids", snapshot_id=number) for number in (1, 2))
    columns = {"lengths": "n", "costs": "seconds"}
    planner = Planner(first, global_batch_size=2, **columns)
    with PlannedSampleLoader(first, planner) as loader:
        state = loader.state_dict()
    assert Planner.from_state(state, dataset=later, **columns) == planner
    with pytest.raises(TypeError, match="Pass it in dataset="):
        Planner.from_state(state, **columns)


@pytest.mark.parametrize("lengths", [np.float16([1, np.inf]), np.float32([1, 2**31])])
def test_a_narrow_float_is_held_to_the_bound(lengths):
    with pytest.raises(ValueError, match=r"lengths\[1\]"):
        Planner(2, global_batch_size=2, lengths=lengths)
