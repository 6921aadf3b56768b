import warnings

import pytest

from planned_fetch import PlannedSampleLoader, Planner, SampleKey
from tests.datasets import (
    QUICK_EXECUTIONS,
    AllRandomness,
    Journaled,
    Numbers,
    frozen,
    indices_of,
    make_loader,
    wait_until,
)


@pytest.mark.parametrize("execution", QUICK_EXECUTIONS)
def test_samples_come_in_the_keys_order_and_nothing_else_is_read(execution, journal):
    keys = [SampleKey(7), SampleKey(2, draw=5), SampleKey(7, draw=1), SampleKey(0), SampleKey(3)]
    with make_loader(Journaled(100, journal), transform=str, **execution) as loader:
        assert list(loader.fetch_samples(iter(keys)).items()) == [(key, str(key.dataset_index)) for key in keys]
        assert loader.fetch_samples([]) == {}
    assert (sorted(loader.dataset.reads()), loader.step) == ([0, 2, 3, 7, 7], 0)


def test_fetching_gives_the_samples_that_iterating_does():
    iterating = make_loader(AllRandomness(10), collate_fn=list)
    batches = [frozen(batch) for _ in range(2) for batch in iterating]
    with make_loader(AllRandomness(10), num_workers=3) as loader:
        for step in (4, 0, 1, 2, 5):
            assert frozen(list(loader.fetch_samples(list(loader.planner.plan(step).keys)).values())) == batches[step]


def test_only_the_cursors_step_moves_the_cursor():
    loader = make_loader(Numbers(10), rank=1, world_size=2)
    plan = loader.planner.plan(0)
    for keys in (loader.planner.plan(1).keys, plan.for_rank(0, 2).keys, plan.keys[::-1], plan.keys[:3]):
        loader.fetch_samples(keys)
    loader.fetch_samples(plan.keys, advance=False)
    assert loader.step == 0
    loader.fetch_samples(list(plan.keys))
    loader.fetch_samples(loader.planner.plan(1).for_rank(1, 2).keys)
    assert (loader.step, loader.last_plan) == (2, loader.planner.plan(1).for_rank(1, 2))
    loader.fetch_samples(loader.planner.plan(2).keys)
    assert (loader.step, loader.epoch) == (3, 1)


@pytest.mark.parametrize("execution", QUICK_EXECUTIONS)
def test_looking_at_samples_inside_a_pass_does_not_disturb_it(execution):
    with make_loader(Numbers(20), **execution) as loader:
        seen = []
        for batch in loader:
            seen += batch.tolist()
            peeked = loader.fetch_samples(loader.planner.plan(loader.step).keys)
            assert list(peeked.values()) == indices_of(loader.planner, loader.step)
    assert seen == indices_of(loader.planner, *range(5))


@pytest.mark.parametrize("first_step", [0, 50])
def test_successive_steps_are_read_ahead_once_each(journal, first_step):
    with make_loader(Journaled(1000, journal), num_workers=2) as loader:
        for step in (first_step, first_step + 1):
            loader.fetch_samples(loader.planner.plan(step).keys)
        wait_until(lambda: set(indices_of(loader.planner, first_step + 2)) <= set(loader.dataset.reads()))
        loader.fetch_samples(loader.planner.plan(first_step + 2).keys)
    assert len(loader.dataset.reads()) == len(set(loader.dataset.reads()))


def test_state_dict_warns_if_the_cursor_never_moved():
    loader = make_loader(Numbers(10))
    loader.fetch_samples([SampleKey(1)])
    with pytest.warns(UserWarning, match="cursor never moved"):
        loader.state_dict()
    loader.seek(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert loader.state_dict()["step"] == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([SampleKey(0), 1], "not int 1"),
        (SampleKey(0), "sequence of SampleKey"),
        (Planner(10, global_batch_size=2).plan(0), "plan.keys"),
        ([SampleKey(0), SampleKey(1), SampleKey(0)], "duplicate"),
        ([SampleKey(0), SampleKey(10)], "out of range"),
        ([SampleKey(0), SampleKey(-1)], "out of range"),
        ([SampleKey(0), SampleKey(1, draw=-1)], "draw"),
        ([SampleKey(0, source="web")], "source"),
        (Planner(1000, global_batch_size=50).plan(0).keys, "out of range"),
    ],
)
def test_bad_keys_are_refused_before_anything_is_read(keys, message, journal):
    loader = make_loader(Journaled(10, journal))
    with pytest.raises(ValueError, match=message):
        loader.fetch_samples(keys)
    assert loader.dataset.reads() == []


def test_without_a_planner_the_seed_and_the_checkpointed_epoch_salt_the_samples():
    keys = [SampleKey(3), SampleKey(4), SampleKey(3, draw=1)]
    loader = PlannedSampleLoader(AllRandomness(10), seed=5)
    at_first = frozen(loader.fetch_samples(keys))
    assert frozen(loader.fetch_samples(keys)) == at_first
    assert frozen(PlannedSampleLoader(AllRandomness(10), seed=6).fetch_samples(keys)) != at_first
    loader.set_epoch(2)
    later = frozen(loader.fetch_samples(keys))
    assert later != at_first
    with PlannedSampleLoader(AllRandomness(10), seed=5, num_workers=2) as again:
        again.load_state_dict(loader.state_dict())
        assert (again.epoch, frozen(again.fetch_samples(keys))) == (2, later)


def test_state_dict_warns_if_the_fetched_steps_have_run_away_from_the_cursor():
    loader = make_loader(Numbers(40))
    for step in (0, 1, 3, 4):
        loader.fetch_samples(loader.planner.plan(step).keys)
    with pytest.warns(UserWarning, match="never moved from step 2"):
        loader.state_dict()
