"""With stand-ins for both releases of torchtitan. tests/real_packages has the runs with torchtitan itself."""

import dataclasses
import importlib
import sys
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from planned_fetch import CheckpointMismatch, Mixture, Packed

DOCUMENTS = [list(range(10 * number + 1, 10 * number + 2 + number % 5)) for number in range(60)]
PACKED = Packed(DOCUMENTS, list(map(len, DOCUMENTS)), 6)


class BaseDataLoader:
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config:
        max_num_documents: int | None = None
        num_mtp_layers: int = 0


@pytest.fixture(params=["0.3.0", "0.4.0"])
def build(request):
    """Makes a loader with micro-batches of 2 sequences of 6 tokens."""
    collator = SimpleNamespace(Config=lambda: SimpleNamespace(build=lambda context: lambda rows: rows[0]))
    data = SimpleNamespace(DatasetBuildContext=dict, TextCollator=collator, TextSequence=SimpleNamespace)
    modules = {"torchtitan": SimpleNamespace(__version__=request.param)}
    if request.param == "0.3.0":
        modules["torchtitan.components.dataloader"] = SimpleNamespace(BaseDataLoader=BaseDataLoader)
        sizes = {"seq_len": 6, "local_batch_size": 2, "snapshot_every_n_steps": None}
    else:
        modules["torchtitan.components.data"] = data
        modules["torchtitan.components.data.loader"] = SimpleNamespace(BaseDataLoader=BaseDataLoader)
        sizes = {"max_context_length": 6, "num_tokens_per_microbatch": 12}
    with mock.patch.dict(sys.modules, modules):
        kind = importlib.import_module("planned_fetch.integrations.torchtitan").PlannedDataLoader

    def build(dataset=PACKED, rank=0, world_size=1, **fields):
        config = kind.Config(open_dataset=lambda tokenizer, length: dataset, **{"global_batch_size": 8} | fields)
        return kind(config, dp_world_size=world_size, dp_rank=rank, tokenizer=None, **sizes)

    return build


def rows_in(loader, count):
    """The tokens, labels and positions of each sequence in so many micro-batches."""
    rows = []
    for batch in islice(loader, count):
        if isinstance(batch, tuple):
            fields = batch[0]["input"], batch[1], batch[0]["positions"]
        else:
            assert torch.equal(batch.padding_mask, batch.input_ids == 0)
            fields = [values.view(2, 6) for values in (batch.input_ids, batch.labels, batch.positions)]
        rows += torch.stack(list(fields), dim=1).tolist()
    return rows


def test_two_ranks_go_on_as_one_with_the_same_global_batches(build):
    whole, ranks = rows_in(build(), 4 * 7), [build(rank=rank, world_size=2) for rank in range(2)]
    assert sorted(row for loader in ranks for row in rows_in(loader, 2 * 2)) == sorted(whole[:16])
    assert ranks[0].state_dict() == ranks[1].state_dict()
    (resumed := build()).load_state_dict(ranks[0].state_dict())
    assert rows_in(resumed, 4 * 5) == whole[16:]
    assert resumed.loader.epoch > 0
    with pytest.raises(CheckpointMismatch, match="seed"):
        build(seed=1).load_state_dict(ranks[0].state_dict())


@pytest.mark.parametrize(
    ("dataset", "row"),
    [
        (Packed([[1, 2], [1, 2]] * 8, [2] * 16, 5), [[1, 2, 1, 2, 0, 0], [2, -100, 2, -100, -100, -100], [0, 1] * 3]),
        (
            [{"input_ids": [1, 2, 3, 4], "completion_mask": [0, 0, 1, 1]}] * 8,
            [[1, 2, 3, 4, 0, 0], [-100, 3, 4, -100, -100, -100], [0, 1, 2, 3, 0, 1]],
        ),
        (
            [{"input_ids": range(1, 7), "targets": range(2, 8), "position_ids": [0, 1, 0, 1, 2, 3]}] * 8,
            [[1, 2, 3, 4, 5, 6], [2, 3, 4, 5, 6, 7], [0, 1, 0, 1, 2, 3]],
        ),
    ],
    ids=["packs", "documents", "windows"],
)
def test_each_label_is_the_next_token_of_its_document(build, dataset, row):
    assert rows_in(build(dataset), 1) == [row, row]


def test_tokens_come_from_the_column_that_all_sources_name(build):
    sources = {name: Packed([{"x": [1] * 6, "y": [2] * 6}] * 8, [6] * 8, 6, column=name) for name in "xy"}
    assert rows_in(build(sources["y"]), 1)[0][0] == [2] * 6
    with pytest.raises(ValueError, match="different columns"):
        build(Mixture(sources, {"x": 1, "y": 1}))


@pytest.mark.parametrize("field", ["infinite", "repeat"])
def test_a_validator_gets_one_epoch_of_whole_steps(build, field):
    assert len(list(build(DOCUMENTS[:20], **{field: False}))) == 2 * 4


def test_amendments_apply(build):
    skipping = build(amend=lambda planner: planner.amend(0, skip_steps=1))
    assert rows_in(skipping, 4) == rows_in(build(), 8)[8:]
    with pytest.raises(ValueError, match="set global_batch_size in the config"):
        rows_in(build(amend=lambda planner: planner.amend(1, global_batch_size=4)), 5)


def test_a_checkpoint_inside_a_step_is_refused(build):
    rows_in(loader := build(), 2)
    with pytest.raises(ValueError, match="a resume would repeat samples"):
        loader.state_dict()


def test_sizes_that_do_not_fit_are_refused(build):
    with pytest.raises(ValueError, match="multiple of 6"):
        build(world_size=3)
    with pytest.raises(RuntimeError, match="has 7 tokens, but the trainer's length is 6"):
        rows_in(build([[1] * 7] * 8), 1)


@pytest.mark.parametrize("build", ["0.4.0"], indirect=True)
def test_more_documents_than_the_model_has_room_for_are_refused(build):
    pairs = Packed([[1, 2]] * 16, [2] * 16, 5)
    assert rows_in(build(pairs, max_num_documents=4), 1)
    with pytest.raises(ValueError, match="4 documents, but max_num_documents is 3"):
        rows_in(build(pairs, max_num_documents=3), 1)


def test_a_torchtitan_that_needs_a_newer_torch_says_so(tmp_path, monkeypatch):
    (tmp_path / "torchtitan/components").mkdir(parents=True)
    (tmp_path / "torchtitan/__init__.py").write_text("__version__ = '0.4.0'")
    (tmp_path / "torchtitan/components/data.py").write_text("from torch.distributed import a_later_function")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules), pytest.raises(ImportError, match=r"newer torch than .*'torchtitan<0\.4'"):
        importlib.import_module("planned_fetch.integrations.torchtitan")
