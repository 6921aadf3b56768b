"""Real Hugging Face datasets, made here and read offline."""

import json
import random

import datasets
import numpy as np
import pytest
import torch
from torch.utils import data

from planned_fetch import CheckpointMismatch, DataLoader, PlannedSampleLoader, Planner
from tests.datasets import frozen, make_loader
from tests.scripts import run_script

LENGTH = 22


def rows(last_score=0.5):
    scores = [number / 4 for number in range(LENGTH - 1)] + [last_score]
    return datasets.Dataset.from_dict(
        {
            "id": list(range(LENGTH)),
            "text": [f"row {number}" for number in range(LENGTH)],
            "tokens": np.arange(3 * LENGTH).reshape(LENGTH, 3),
            "score": scores,
        }
    )


def doubled(columns):
    return {"id": columns["id"], "score": torch.tensor(columns["score"]) * 2}


def tripled(columns):
    return {"id": columns["id"], "score": torch.tensor(columns["score"]) * 3}


def with_noise(columns):
    return {"id": columns["id"], "noise": [random.random() + torch.rand(()).item() for _ in columns["id"]]}


VIEWS = {
    "plain": lambda dataset: dataset,
    "torch": lambda dataset: dataset.with_format("torch"),
    "numpy": lambda dataset: dataset.with_format("numpy", columns=["id", "tokens"]),
    "transform": lambda dataset: dataset.with_transform(doubled),
    "other transform": lambda dataset: dataset.with_transform(tripled),
    "shuffled": lambda dataset: dataset.shuffle(seed=1),
    "shuffled otherwise": lambda dataset: dataset.shuffle(seed=2),
    "mapped": lambda dataset: dataset.map(lambda row: {"score": -row["score"]}),
    "selected": lambda dataset: dataset.select(range(LENGTH - 1, -1, -1)),
    "subset": lambda dataset: data.Subset(dataset, range(LENGTH - 1, -1, -1)),
    "concatenated": lambda dataset: data.ConcatDataset([dataset.select(range(5, LENGTH)), dataset.select(range(5))]),
}


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("view", VIEWS)
def test_unshuffled_batches_are_torchs(view, num_workers):
    dataset = VIEWS[view](rows())
    expected = frozen(list(data.DataLoader(dataset, 4)))
    with (
        DataLoader(dataset, 4, num_workers=num_workers) as drop_in,
        make_loader(dataset, 4, shuffle=False, num_workers=num_workers) as planned,
    ):
        assert frozen(list(drop_in)) == expected
        assert frozen(list(planned)) == expected


def test_fetched_samples_are_the_datasets_own():
    dataset = rows().with_format("torch")
    keys = Planner(dataset, global_batch_size=5, seed=3).plan(2).keys
    samples = PlannedSampleLoader(dataset).fetch_samples(keys)
    assert frozen(list(samples.values())) == frozen([dataset[key.dataset_index] for key in keys])


def loaders_to_resume(folder, **options):
    stored, in_memory = datasets.load_from_disk(str(folder)), rows()
    return [
        DataLoader(stored.with_transform(with_noise), 4, shuffle=True, **options),
        DataLoader(in_memory.with_format("torch", columns=["id", "tokens"]), 4, shuffle=True, **options),
        make_loader(VIEWS["mapped"](in_memory).shuffle(seed=1).with_transform(with_noise), 4, **options),
    ]


def two_passes(loader):
    return [{name: values.tolist() for name, values in batch.items()} for _ in range(2) for batch in loader]


def test_a_new_process_resumes_exactly(tmp_path):
    rows().save_to_disk(tmp_path / "first")
    states, expected = [], []
    for loader in loaders_to_resume(tmp_path / "first"):
        next(iter(loader))
        states.append(loader.state_dict())
        expected.append(two_passes(loader))
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    output = run_script(f"""
        import json
        from tests.new_arrow.test_hugging_face import loaders_to_resume, two_passes

        for loader, state in zip(loaders_to_resume({str(moved)!r}, num_workers=2), {states!r}):
            loader.load_state_dict(state)
            print(json.dumps(two_passes(loader)))
    """)
    assert [len(batches) for batches in expected] == [11] * 3
    assert list(map(json.loads, output.splitlines())) == expected


@pytest.mark.parametrize("make", [DataLoader, make_loader])
@pytest.mark.parametrize("view", VIEWS)
def test_one_changed_value_is_refused(view, make):
    state = make(VIEWS[view](rows()), 4).state_dict()
    make(VIEWS[view](rows()), 4).load_state_dict(state)
    with pytest.raises(CheckpointMismatch, match=r"fingerprint|part"):
        make(VIEWS[view](rows(last_score=0.75)), 4).load_state_dict(state)


def test_every_view_has_an_identity_of_its_own():
    identities = {make_loader(view(rows())).state_dict()["dataset"] for view in VIEWS.values()}
    assert len(identities) == len(VIEWS)


@pytest.mark.parametrize("stored_as", ["arrow", "parquet"])
def test_changed_files_at_the_same_path_are_refused(tmp_path, stored_as):
    def stored(dataset):
        if stored_as == "arrow":
            dataset.save_to_disk(tmp_path / "rows")
            return datasets.load_from_disk(tmp_path / "rows")
        dataset.to_parquet(tmp_path / "rows.parquet")
        return datasets.Dataset.from_parquet(str(tmp_path / "rows.parquet"), cache_dir=str(tmp_path / "cache"))

    state = make_loader(stored(rows())).state_dict()
    with pytest.raises(CheckpointMismatch, match="fingerprint"):
        make_loader(stored(rows(last_score=0.75))).load_state_dict(state)


@pytest.mark.parametrize("make", [DataLoader, PlannedSampleLoader])
def test_an_iterable_dataset_is_refused(make):
    with pytest.raises(TypeError, match=r"iterable dataset.*map-style"):
        make(rows().to_iterable_dataset())
