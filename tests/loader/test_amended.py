"""Amendments in checkpoints and in passes."""

import numpy as np
import pytest
from torch.utils.data import Subset

from planned_fetch import BlockShuffle, CheckpointMismatch, DataLoader, Mixture, Packed, PlannedSampleLoader, Planner
from tests.datasets import Numbers, Stored, indices_of, make_loader

DATASET = Numbers(100)
PLANNER = Planner(DATASET, global_batch_size=10, seed=7)


def state_at(step, planner, dataset=DATASET):
    loader = PlannedSampleLoader(dataset, planner)
    loader.seek(step)
    return loader.state_dict()


def resumed(state, planner, dataset=DATASET, **options):
    loader = PlannedSampleLoader(dataset, planner, **options)
    loader.load_state_dict(state)
    return loader


def delivered(loader, steps):
    return [index for _, batch in zip(range(steps), loader.endless(), strict=False) for index in batch.tolist()]


@pytest.mark.parametrize("change", [{"global_batch_size": 3}, {"skip_steps": 8}, {"exclude": [1, 2]}])
def test_a_shared_past_is_accepted_whatever_the_future_and_another_is_refused(change):
    amended = PLANNER.amend(5, **change)
    for saved, now in (PLANNER, amended), (amended, PLANNER), (amended, amended.amend(6, skip_steps=1)):
        for step in 4, 5:
            assert delivered(resumed(state_at(step, saved), now), 9) == indices_of(now, *range(step, step + 9))
    with pytest.raises(CheckpointMismatch, match="Leave those amendments out"):
        resumed(state_at(6, PLANNER), amended)


def test_a_refusal_shows_calls_that_fit():
    amended = PLANNER.amend(2, skip_steps=1, exclude=[3, 4, 9, 10, 11]).amend(4, global_batch_size=5)
    with pytest.raises(CheckpointMismatch) as caught:
        resumed(state_at(6, amended), Planner(DATASET, global_batch_size=20, seed=7))
    _, _, _, rebuild, as_it_was, onwards = str(caught.value).splitlines()
    assert rebuild == "Build the planner with global_batch_size=10."
    calls = [line[line.index("planner.amend") : line.rindex(")") + 1] for line in (as_it_was, onwards)]
    assert [eval(call, {"planner": PLANNER}) for call in calls] == [amended, amended.amend(6, global_batch_size=20)]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_job_requeued_on_other_ranks_at_the_same_batch_size_goes_on(num_workers):
    state, seen = None, []
    for world_size, steps in (2, 3), (5, 2), (1, 0), (3, 4), (3, 4):
        options = {"world_size": world_size, "num_workers": num_workers, "on_mismatch": "amend", "seed": 7}
        for rank in range(world_size):
            with DataLoader(DATASET, 2, shuffle=True, rank=rank, **options) as loader:
                if state:
                    loader.load_state_dict(state)
                seen += delivered(loader, steps)
        state = loader.state_dict()
    assert sorted(seen) == sorted(indices_of(PLANNER, *range(8)))
    assert state["plan"].startswith("@3:global_batch_size=10;@5:global_batch_size=6;drop_last")
    assert Planner.from_state(state) == loader.planner


def test_amending_on_request_keeps_the_saved_past_and_adds_the_scripts_exclusions_and_future():
    saved = PLANNER.amend(2, skip_steps=3, exclude=[1])
    wanted = Planner(DATASET, global_batch_size=4, seed=7).amend(1, exclude=[5]).amend(9, global_batch_size=8)
    loader = resumed(state_at(6, saved), wanted, on_mismatch="amend")
    assert loader.planner == saved.amend(6, global_batch_size=4).amend(6, exclude=[5]).amend(9, global_batch_size=8)
    loader.seek(20)
    assert resumed(loader.state_dict(), wanted, on_mismatch="amend").planner == loader.planner


def test_each_checkpoint_is_fitted_to_the_planner_that_was_given():
    wanted = Planner(DATASET, global_batch_size=6, seed=7).amend(0, exclude=range(50))
    loader = resumed(state_at(8, PLANNER), wanted, on_mismatch="amend")
    loader.load_state_dict(state_at(3, PLANNER))
    assert loader.planner == resumed(state_at(3, PLANNER), wanted, on_mismatch="amend").planner
    assert min(delivered(loader, 9)) >= 50


def test_the_steps_of_a_superseded_planner_are_not_fetched():
    wanted = Planner(DATASET, global_batch_size=5, seed=7)
    loader = resumed(state_at(4, PLANNER), wanted, on_mismatch="amend")
    with pytest.raises(ValueError, match=r"plan with loader\.planner"):
        loader.fetch_samples(wanted.plan(4).keys)
    assert list(loader.fetch_samples(loader.planner.plan(4).keys)) == PLANNER.plan(4).keys[:5]


def test_amendments_that_are_left_or_that_may_now_miss_are_logged(caplog):
    state = state_at(4, PLANNER.amend(6, exclude=[1]).amend(7, global_batch_size=3))
    resumed(state, PLANNER.amend(5, exclude=[1]))
    assert not caplog.messages
    resumed(state, Planner(DATASET, global_batch_size=5, seed=7).amend(9, skip_steps=1), on_mismatch="amend")
    _, dropped, moved = caplog.messages
    assert "yet to amend(6, exclude=[1])" in dropped
    assert "skip_steps at step 9" in moved


@pytest.mark.parametrize("sizes", [{"x": 4}, {"a": 9, "B": 5}])
def test_an_unrelated_mixture_or_a_renamed_source_is_not_amended_to(sizes):
    before = Mixture({"a": Numbers(9), "b": Numbers(5)}, {"a": 1, "b": 1})
    after = Mixture({name: Numbers(size) for name, size in sizes.items()}, dict.fromkeys(sizes, 1))
    with pytest.raises(CheckpointMismatch, match="source 'b'"):
        make_loader(after, on_mismatch="amend").load_state_dict(make_loader(before).state_dict())


def test_amending_on_request_takes_other_weights_and_sources():
    before = Mixture({"a": Numbers(9), "b": Numbers(5)}, {"a": 1, "b": 1})
    after = Mixture({"a": Numbers(9), "c": Numbers(3)}, {"a": 1, "c": 4})
    planner = Planner(before, global_batch_size=4)
    loader = resumed(state_at(5, planner, before), Planner(after, global_batch_size=4), after, on_mismatch="amend")
    assert loader.planner == planner.amend(5, dataset=after)
    assert delivered(loader, 9) == indices_of(loader.planner, *range(5, 14))


@pytest.mark.parametrize(
    ("dataset", "planner", "message"),
    [
        (DATASET, Planner(DATASET, global_batch_size=10, seed=8), "seed: 7"),
        (DATASET, Planner(DATASET, global_batch_size=10, seed=7, shuffle=False), "shuffle: True"),
        (DATASET, PLANNER.amend(1, skip_steps=1), "amendments before step 5"),
        (Numbers(120), Planner(120, global_batch_size=10, seed=7), "cannot show that itself"),
        (Numbers(90), Planner(90, global_batch_size=10, seed=7), "had 100 samples, and now has 90"),
    ],
)
def test_what_no_amendment_explains_is_still_refused_and_changes_nothing(dataset, planner, message):
    loader = PlannedSampleLoader(dataset, planner, on_mismatch="amend")
    with pytest.raises(CheckpointMismatch, match=message):
        loader.load_state_dict(state_at(5, PLANNER))
    assert (loader.planner, loader.step) == (planner, 0)


def test_a_grown_dataset_accepts_checkpoints_from_before_and_after():
    grown = Numbers(120)
    planner = PLANNER.amend(5, dataset=grown)
    for state in state_at(3, PLANNER), state_at(3, planner, grown), state_at(12, planner, grown):
        assert delivered(resumed(state, planner, grown), 20) == indices_of(
            planner, *range(state["step"], state["step"] + 20)
        )
    assert (state["dataset"], resumed(state_at(3, planner, grown), PLANNER).step) == ("length=120", 3)
    with pytest.raises(CheckpointMismatch, match=r"amend\(5, dataset="):
        resumed(state, Planner(grown, global_batch_size=10, seed=7), grown)
    with pytest.raises(ValueError, match="dataset of the planner's last amendment"):
        PlannedSampleLoader(DATASET, planner)


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_passes_follow_epochs_of_other_lengths_and_empty_ones(sets_epoch):
    planner = PLANNER.amend(0, skip_steps=10).amend(4, skip_steps=19).amend(11, global_batch_size=40)
    loader, found = PlannedSampleLoader(DATASET, planner), []
    for epoch in range(5):
        if sets_epoch:
            loader.set_epoch(epoch)
        assert (loader.epoch, len(loader)) == (epoch, len(planner.steps(epoch)))
        found.append([loader.last_plan.step for _ in loader])
        loader = resumed(loader.state_dict(), planner) if epoch % 2 else loader
    assert found == [[], [0, 1, 2, 3], [], [4, 5, 6, 7, 8, 9, 10], [11, 12, 13]]


class Broken(Numbers):
    def __getitem__(self, index):
        if index == 0:
            raise ValueError("broken")
        return index


def test_an_excluded_sample_does_not_come_back_as_a_substitute():
    planner = Planner(6, global_batch_size=6).amend(10, exclude=[1, 2])
    loader = PlannedSampleLoader(Broken(6), planner, on_error="replace", max_replaced_rate=1)
    before, after = delivered(loader, 10), delivered(loader, 20)
    assert before.count(1) + before.count(2) > 20
    assert set(after) == {3, 4, 5}


def test_a_planner_is_rebuilt_from_a_checkpoint_alone():
    mixture = Mixture({"a;b=c/d": Numbers(10**12), "@é:": Numbers(7)}, {"a;b=c/d": 1 / 3, "@é:": 1e-9}, epoch_size=999)
    planner = Planner(mixture, global_batch_size=8, seed=2**64 - 1, shuffle=BlockShuffle(block_size=99), drop_last=True)
    planner = planner.amend(3, weights={"@é:": 1}, exclude={"a;b=c/d": range(10**4)}).amend(3, skip_steps=2)
    rebuilt = Planner.from_state(state_at(0, planner, mixture))
    assert rebuilt == planner
    assert [rebuilt.plan(step) for step in (2, 3, 10**9)] == [planner.plan(step) for step in (2, 3, 10**9)]


def test_bulky_inputs_are_passed_in_and_checked():
    lengths, scattered = np.arange(4000) % 7, np.arange(0, 4000, 2)
    dataset = Packed(Stored([2000, 2000]), lengths, 16)
    planner = Planner(dataset, global_batch_size=4, shuffle=BlockShuffle()).amend(2, exclude=scattered)
    state, whole = state_at(5, planner, dataset), {"dataset": dataset, "exclude": [scattered]}
    assert len(state["plan"]) < 300
    assert (
        Planner.from_state(state, **whole)
        == Planner.from_state(state, dataset=dataset.dataset, lengths=lengths, exclude=[scattered])
        == planner
    )
    for arguments, message in [
        ({}, "lengths of the dataset, which are not at hand"),
        ({"lengths": lengths}, "blocks of the dataset, which are not at hand"),
        (whole | {"lengths": lengths[::-1]}, "lengths of the dataset are not the checkpoint's"),
        (whole | {"dataset": Packed(Stored([1000, 3000]), lengths, 16)}, "blocks of the dataset are not"),
        (whole | {"exclude": [scattered + 1]}, "excluded at step 2"),
        (whole | {"dataset": Subset(dataset.dataset, range(4000))}, "made with the dataset as length=4000"),
    ]:
        with pytest.raises(CheckpointMismatch, match=message):
            Planner.from_state(state, **arguments)


def test_a_rebuilt_planner_fits_a_loader_with_the_identity_that_was_given():
    planner = Planner.from_state(make_loader(DATASET, identity="x").state_dict())
    assert len(PlannedSampleLoader(DATASET, planner, identity="x")) == 25
    with pytest.raises(ValueError, match="identity is x for the planner"):
        PlannedSampleLoader(DATASET, planner, identity="y")


def test_costs_may_change_at_a_resume():
    costly = Planner(DATASET, global_batch_size=10, seed=7, costs=np.arange(100))
    assert resumed(state_at(5, costly), PLANNER).step == resumed(state_at(5, PLANNER), costly).step == 5
    assert Planner.from_state(state_at(5, costly), costs=np.arange(100)) == costly


@pytest.mark.parametrize(
    "fields",
    ["@1:skip_steps=x", "@1:exclude=5..2", "@1:exclude=0..99999999999", "@1:exclude=100", "@.:a=1", "@1:shuffle=False",
     "@1:global_batch_size=0", "@1:was:length=101", f"@{2**63}:skip_steps=1",
     "novel=1", "capacity=4", "a/weight=1", "@1:a/weight=x",
     ";".join(f"@{step}:skip_steps=1" for step in range(1001))],
    ids=lambda fields: fields[:30],
)  # fmt: skip
def test_a_damaged_history_is_refused(fields):
    state = make_loader(DATASET).state_dict()
    with pytest.raises(CheckpointMismatch, match="damaged"):
        Planner.from_state(state | {"plan": f"{state['plan']};{fields}"})
