"""Paimon datasets, ours and pypaimon's own, through the loader."""

import itertools
import json
import os
import random
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import ConcatDataset, default_collate, random_split

from planned_fetch import (
    CheckpointMismatch,
    FetchError,
    PaimonRows,
    PaimonWindows,
    PlannedSampleLoader,
    Planner,
    rng,
    snapshot_of,
)

pytest.importorskip("pypaimon")

from pypaimon.multimodal import connect

from tests.datasets import FORKSERVER
from tests.paimon_tables import episodes, image_of, write_multimodal
from tests.sources.comparing import assert_same, plain

LENGTHS = [7, 5, 7, 5]
CODES = [100 * episode + frame for episode, length in enumerate(LENGTHS) for frame in range(length)]
WINDOWS = {"columns": ["reward", "action", "image"], "frame_offsets": {"action": [-1, 0, 2]}, "boundary": "pad"}

INLINE = pytest.param({}, id="inline")
THREADS = pytest.param({"threads_per_worker": 3}, id="threads")
FORK = pytest.param({"num_workers": 2, "multiprocessing_context": "fork"}, id="fork")
FORKED_THREADS = pytest.param({"num_workers": 2, "threads_per_worker": 2}, id="forked-threads")
SPAWN = pytest.param({"num_workers": 1, "multiprocessing_context": "spawn"}, id="spawn")


def our_rows(table, where=None, **settings):
    return PaimonRows(table, where=where, **settings)


def our_windows(table, where=None, **settings):
    return PaimonWindows(table, where=where, **WINDOWS | settings)


def their_windows(table, where=None, snapshot_id=None, tag=None, **settings):
    scan = table.scan(snapshot_id=snapshot_id, tag_name=tag)
    return (scan.where(where) if where else scan).to_contiguous_window_dataset(**WINDOWS | settings)


OURS = [our_rows, our_windows]
ALL = [*OURS, their_windows]


def write_frames(warehouse):
    return write_multimodal(warehouse, episodes(LENGTHS, images=True), commits=2)


def reopen(warehouse):
    return connect(options={"warehouse": str(warehouse)}).get_table("samples")


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return write_frames(tmp_path_factory.mktemp("frames"))


def loader_of(dataset, batch_size=6, **options):
    return PlannedSampleLoader(dataset, Planner(dataset, global_batch_size=batch_size, seed=3), **options)


def two_epochs(dataset, **options):
    with loader_of(dataset, **options) as loader:
        return [*loader, *loader]


def interrupted(dataset):
    """A checkpoint from the middle of an epoch, and the batches that came after it."""
    with loader_of(dataset) as loader:
        batches = iter(loader)
        next(batches)
        return loader.state_dict(), list(batches)


def resumed(dataset, state, **options):
    with loader_of(dataset, **options) as loader:
        loader.load_state_dict(state)
        return list(loader)


def refusal(dataset, state):
    with loader_of(dataset) as loader:
        with pytest.raises(CheckpointMismatch) as refused:
            loader.load_state_dict(state)
        assert loader.step == 0
    return str(refused.value)


def draw_globally(_=None):
    return torch.tensor([random.random(), np.random.random(), torch.rand((), dtype=float).item()], dtype=float)


def with_global_draws(sample):
    return sample | {"draws": draw_globally()}


def with_own_draw(sample):
    return sample | {"draw": rng().random()}


GLOBALLY_RANDOM = {"column_transforms": {"action": draw_globally}, "adapter": with_global_draws}


def draws_by_key(dataset, world_size=1, **options):
    """The six numbers that GLOBALLY_RANDOM drew for each key of two epochs, on whichever rank."""
    draws = {}
    for rank in range(world_size):
        with loader_of(dataset, rank=rank, world_size=world_size, **options) as loader:
            for batch in itertools.chain(loader, loader):
                plan, numbers = loader.last_plan, torch.cat([batch["action"], batch["draws"]], 1).tolist()
                draws |= {key: own for key, own, pad in zip(plan.keys, numbers, plan.padding, strict=True) if not pad}
    return draws


@pytest.mark.parametrize("execution", [INLINE, THREADS, FORK])
@pytest.mark.parametrize("open_dataset", ALL)
def test_batches_hold_the_planned_samples(frames, open_dataset, execution):
    dataset = open_dataset(frames)
    with loader_of(dataset, **execution) as loader:
        batches = list(loader)
    assert len(batches) == 4
    for step, batch in enumerate(batches):
        indices = [key.dataset_index for key in loader.planner.plan(step).keys]
        expected = default_collate([dataset[index] for index in indices])
        assert np.ravel(plain(batch["reward"])).tolist() == [CODES[index] for index in indices]
        assert np.ravel(batch["image"]).tolist() == [image_of(CODES[index]) for index in indices]
        assert_same(batch, expected)


@pytest.mark.parametrize("execution", [THREADS, FORK, FORKED_THREADS, SPAWN])
def test_batches_that_use_rng_are_the_same_in_every_execution(frames, execution):
    dataset = our_windows(frames, adapter=with_own_draw)
    expected = two_epochs(dataset)
    assert len({draw for batch in expected for draw in batch["draw"].tolist()}) == 2 * len(CODES)
    assert_same(two_epochs(dataset, **execution), expected)


@pytest.mark.parametrize("execution", [FORK, FORKSERVER])
@pytest.mark.parametrize("open_dataset", [our_rows, their_windows])
def test_a_resume_on_workers_repeats_the_global_generators(frames, open_dataset, execution):
    dataset = open_dataset(frames, **GLOBALLY_RANDOM)
    state, rest = interrupted(dataset)
    assert_same(resumed(dataset, state, **execution), rest)


def split(dataset):
    return random_split(dataset, [17, 7], generator=torch.Generator().manual_seed(0))[0]


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda dataset: dataset, id="bare"),
        pytest.param(split, id="split"),
        pytest.param(lambda dataset: ConcatDataset([dataset, split(dataset)]), id="concat"),
    ],
)
@pytest.mark.parametrize("open_dataset", OURS)
def test_transforms_are_seeded_per_sample_however_a_step_is_shared(frames, open_dataset, wrap):
    dataset = wrap(open_dataset(frames, **GLOBALLY_RANDOM))
    expected = draws_by_key(dataset)
    assert len({number for numbers in expected.values() for number in numbers}) == 2 * len(dataset) * 6
    assert draws_by_key(dataset, batch_size=5) == expected
    assert draws_by_key(dataset, world_size=4) == expected
    assert draws_by_key(dataset, world_size=2, num_workers=2) == expected


class Relabelled(PaimonRows):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return {"label": -sample["reward"], "action": draw_globally(), "draws": draw_globally()}


@pytest.mark.parametrize("execution", [INLINE, FORK])
@pytest.mark.filterwarnings("ignore:.*use planned_fetch.Map")
def test_a_subclass_with_its_own_getitem_is_not_bypassed(frames, execution):
    dataset = Relabelled(frames)
    with loader_of(dataset, **execution) as loader:
        assert sorted(-label for batch in loader for label in batch["label"].tolist()) == CODES
        for key, sample in loader.fetch_samples(loader.planner.plan(0).keys).items():
            assert sample["label"] == -CODES[key.dataset_index]
    assert draws_by_key(split(dataset), world_size=2, **execution) == draws_by_key(split(dataset))


@pytest.mark.parametrize(
    ("then", "now", "named"),
    [
        ({"where": "episode_index < 2"}, {"where": "episode_index >= 2"}, "filter"),
        ({}, {"frame_offsets": {"action": [-1, 0, 1]}}, "window offsets"),
        ({}, {"pad_values": {"action": [0.0] * 3}}, "pad_values"),
        ({"pad_values": {"action": [1.0] * 3}}, {"pad_values": {"action": [0.0] * 3}}, "pad_values"),
        ({"frame_offsets": {}}, {"frame_offsets": {}, "boundary": "drop"}, "boundary"),
        ({}, {"columns": ["reward", "action"]}, "columns"),
    ],
)
@pytest.mark.parametrize("open_dataset", [our_windows, their_windows])
def test_other_settings_are_refused_at_the_same_length(frames, open_dataset, then, now, named):
    original, other = open_dataset(frames, **then), open_dataset(frames, **now)
    assert len(original) == len(other)
    _, *differences, remedy = refusal(other, interrupted(original)[0]).splitlines()
    assert any(named in line and "in the checkpoint" in line for line in differences)
    assert remedy == "Open the dataset as it was then, or start without the checkpoint."


@pytest.mark.parametrize("open_dataset", ALL)
def test_a_newer_snapshot_is_refused_and_the_remedy_works(tmp_path, open_dataset):
    table = write_frames(tmp_path)
    original = open_dataset(table, "episode_index < 4")
    state, rest = interrupted(original)
    table.add(episodes([3], first_episode=4, images=True))

    latest = open_dataset(table, "episode_index < 4")
    assert len(latest) == len(original)
    message = refusal(latest, state)
    assert "snapshot: 2 in the checkpoint, 3 now" in message
    assert "Open the table with snapshot_id=2, schema_id=0; snapshot_of(state) gives both." in message

    keywords = snapshot_of(state)
    if open_dataset is their_windows:
        del keywords["schema_id"]
    assert_same(resumed(open_dataset(table, "episode_index < 4", **keywords), state), rest)


def test_snapshot_of_sees_through_a_split(tmp_path):
    table = write_frames(tmp_path)
    state, rest = interrupted(split(our_windows(table)))
    table.add(episodes([3], first_episode=4, images=True))
    assert_same(resumed(split(our_windows(table, **snapshot_of(state))), state), rest)


@pytest.mark.parametrize("open_dataset", ALL)
def test_another_table_is_refused_at_the_same_snapshot_id(frames, tmp_path, open_dataset):
    message = refusal(open_dataset(write_frames(tmp_path)), interrupted(open_dataset(frames))[0])
    assert "snapshot uuid" in message
    assert "Open the original table" in message


@pytest.mark.parametrize("open_dataset", ALL)
def test_a_tag_stands_for_its_snapshot_and_not_for_its_name(tmp_path, open_dataset):
    table = write_frames(tmp_path)
    state, rest = interrupted(open_dataset(table))
    table.raw_table.create_tag("run", 2)
    table.add(episodes([3], first_episode=4, images=True))
    tagged = open_dataset(table, tag="run")
    assert_same(resumed(tagged, state), rest)

    state, _ = interrupted(tagged)
    table.raw_table.delete_tag("run")
    table.raw_table.create_tag("run", 3)
    assert "snapshot_id=2" in refusal(open_dataset(table, tag="run"), state)


def test_pypaimons_windows_are_refused_once_their_tag_has_moved(tmp_path):
    table = write_frames(tmp_path)
    table.raw_table.create_tag("run", 1)
    dataset = their_windows(table, tag="run")
    table.raw_table.delete_tag("run")
    table.raw_table.create_tag("run", 2)
    with pytest.raises(ValueError, match=r"opened at snapshot 1, .* Open the dataset again"):
        loader_of(dataset)


@pytest.mark.parametrize("open_dataset", ALL)
def test_a_moved_warehouse_is_accepted(tmp_path, open_dataset):
    state, rest = interrupted(open_dataset(write_frames(tmp_path / "old")))
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert_same(resumed(open_dataset(reopen(tmp_path / "new")), state), rest)


@pytest.mark.parametrize("open_dataset", [our_windows, their_windows])
def test_a_checkpoint_is_under_512_bytes_however_long_the_settings(tmp_path, open_dataset):
    rows = episodes(LENGTHS)
    names = [f"observation_of_joint_number_{number}" for number in range(20)]
    for name in names:
        rows = rows.append_column(name, pa.array(CODES, pa.float32()))
    dataset = open_dataset(
        write_multimodal(tmp_path, rows),
        f"episode_index IN ({', '.join(map(str, range(200)))})",
        columns=names,
        frame_offsets={name: range(-number, 50, 3) for number, name in enumerate(names)},
        pad_values=dict.fromkeys(names, 0.5),
    )
    with PlannedSampleLoader(dataset, Planner(dataset, global_batch_size=6, seed=2**63 - 1)) as loader:
        loader.seek(10**12)
        assert len(json.dumps(loader.state_dict()).encode()) < 512


@pytest.mark.parametrize("execution", [INLINE, THREADS, FORK])
@pytest.mark.parametrize("adapter", [None, with_own_draw])
@pytest.mark.parametrize("open_dataset", OURS)
def test_a_truncated_blob_is_blamed_on_its_sample(tmp_path, open_dataset, adapter, execution):
    dataset = open_dataset(write_frames(tmp_path), adapter=adapter)
    expected = two_epochs(dataset)[:4]
    # The last record of a file, so that no other sample is harmed.
    index = sum(LENGTHS[:2]) - 1
    payload = image_of(CODES[index])
    path = next(path for path in tmp_path.rglob("*.blob") if payload in path.read_bytes())
    intact = path.read_bytes()
    os.truncate(path, intact.index(payload) + 5)

    with loader_of(dataset, **execution) as loader:
        step, key = next(
            (step, key) for step in range(4) for key in loader.planner.plan(step).keys if key.dataset_index == index
        )
        with pytest.raises(FetchError, match="truncated") as failure:
            list(loader)
        assert (failure.value.key, failure.value.step, loader.state_dict()["step"]) == (key, step, step)
        assert isinstance(failure.value.__cause__, ValueError)

        path.write_bytes(intact)
        assert_same(list(loader), expected[step:])
