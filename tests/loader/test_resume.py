"""A resumed run equals the uninterrupted one, byte for byte."""

import json

import pytest

from tests.datasets import (
    FORK,
    FORKSERVER,
    INLINE,
    QUICK_EXECUTIONS,
    SPAWN,
    AllRandomness,
    Journaled,
    OwnRandomness,
    draw_from_all,
    frozen,
    indices_of,
    make_loader,
)

EPOCHS = 2
STEPS = 8


def augment(sample):
    return sample | {"augmented": draw_from_all()}


def by_iterating(loader):
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            yield epoch, frozen(batch), loader.state_dict()


def by_iterating_with_set_epoch(loader):
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            yield epoch, frozen(batch), loader.state_dict()


def by_fetching(loader):
    for step in range(loader.step, STEPS):
        plan = loader.planner.plan(step)
        yield plan.epoch, frozen(loader.fetch_samples(plan.keys)), loader.state_dict()


def run(loop, num_workers, state=None, count=STEPS):
    with make_loader(AllRandomness(14), transform=augment, num_workers=num_workers) as loader:
        if state is not None:
            loader.load_state_dict(json.loads(json.dumps(state)))
        return [result for _, result in zip(range(count), loop(loader), strict=False)]


@pytest.mark.parametrize("loop", [by_iterating, by_iterating_with_set_epoch, by_fetching])
@pytest.mark.parametrize(("workers_before", "workers_after"), [(2, 0), (0, 2), (1, 3)])
def test_resume_at_every_step(loop, workers_before, workers_after):
    whole = run(loop, workers_before)
    assert [state["step"] for _, _, state in whole] == list(range(1, STEPS + 1))
    for done, (_, _, state) in enumerate(whole, 1):
        assert run(loop, workers_after, state) == whole[done:]


@pytest.mark.parametrize("loop", [by_iterating, by_iterating_with_set_epoch, by_fetching])
def test_resume_twice_in_a_row_at_every_pair_of_steps(loop):
    whole = run(loop, 0)
    for first in range(1, STEPS):
        for more in range(1, STEPS - first + 1):
            middle = run(loop, first % 2, whole[first - 1][2], more)
            assert middle + run(loop, 1 - first % 2, middle[-1][2]) == whole[first:]


def test_saving_straight_after_loading_changes_nothing():
    for _, _, state in run(by_iterating, 0):
        loader = make_loader(AllRandomness(14))
        loader.load_state_dict(state)
        assert loader.state_dict() == state


@pytest.mark.parametrize("execution", [*QUICK_EXECUTIONS, FORKSERVER, SPAWN])
def test_every_execution_continues_the_stream(execution):
    whole = list(by_iterating(make_loader(OwnRandomness(14))))
    with make_loader(OwnRandomness(14), **execution) as loader:
        loader.load_state_dict(whole[2][2])
        assert list(by_iterating(loader)) == whole[3:]


@pytest.mark.parametrize("execution", [INLINE, FORK])
def test_no_skipped_sample_is_read(execution, journal):
    dataset = Journaled(10**9, journal)
    with make_loader(dataset, **execution) as loader:
        loader.load_state_dict(loader.state_dict() | {"step": 660_000})
        assert next(iter(loader)).tolist() == indices_of(loader.planner, 660_000)
    assert set(indices_of(loader.planner, 660_000)) <= set(dataset.reads())
    assert set(dataset.reads()) <= set(indices_of(loader.planner, *range(660_000, 660_100)))


@pytest.mark.parametrize("execution", QUICK_EXECUTIONS)
def test_rolling_back_a_running_loader_drops_what_was_in_flight(execution):
    with make_loader(OwnRandomness(40), **execution) as loader:
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        first_time = [frozen(next(batches)) for _ in range(4)]
        loader.load_state_dict(state)
        assert [frozen(next(batches)) for _ in range(4)] == first_time


def samples_of_step(state, world_size):
    samples = []
    for rank in range(world_size):
        loader = make_loader(AllRandomness(14), 6, rank=rank, world_size=world_size, transform=augment, collate_fn=list)
        loader.load_state_dict(state)
        batch = next(iter(loader))
        samples += [frozen(s) for s, is_filler in zip(batch, loader.last_plan.padding, strict=True) if not is_filler]
    return samples


@pytest.mark.parametrize("step", [1, 2])
def test_any_number_of_ranks_gives_the_same_samples_and_augmentations(step):
    state = make_loader(AllRandomness(14), 6).state_dict() | {"step": step}
    assert all(samples_of_step(state, world_size) == samples_of_step(state, 1) for world_size in (2, 4, 7))
