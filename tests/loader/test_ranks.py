"""Shares, micro-batches and replicas, with every rank simulated in this process."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from planned_fetch import FetchError, Planner
from tests.datasets import FORK, INLINE, AllRandomness, Numbers, frozen, indices_of, make_loader
from tests.workers.test_bad_samples import Flaky


@pytest.fixture
def environment(monkeypatch):
    def set_up(rank, world_size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))

    return set_up


def share_of(loader, step, rank, world_size):
    return loader.planner.plan(step).for_rank(rank, world_size).keys.indices().tolist()


def test_ranks_are_found_late_from_the_environment(environment):
    loader = make_loader(Numbers(12), 6)
    assert next(iter(loader)).tolist() == share_of(loader, 0, 0, 1)
    environment(2, 3)
    assert next(iter(loader)).tolist() == share_of(loader, 1, 2, 3)
    loader.fetch_samples(loader.planner.plan(2).for_rank(2, 3).keys)
    assert loader.step == 3


@pytest.mark.parametrize(("given", "share"), [({"world_size": 1}, (0, 1)), ({"rank": 0, "world_size": 2}, (0, 2))])
def test_given_ranks_win_over_the_environment(given, share, environment):
    environment(2, 3)
    loader = make_loader(Numbers(12), 6, **given)
    assert next(iter(loader)).tolist() == share_of(loader, 0, *share)


@pytest.mark.parametrize("values", [("x", 2), (2, 2), (-1, 2)])
def test_a_nonsensical_environment_is_refused(values, environment):
    environment(*values)
    with pytest.raises(ValueError, match="RANK="):
        next(iter(make_loader(Numbers(4))))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rank": 1}, ValueError, "needs a world_size"),
        ({"world_size": 2}, ValueError, "needs a rank"),
        ({"rank": 0, "world_size": 3, "replication": 2}, ValueError, "does not divide"),
        ({"process_group": "dp"}, TypeError, "process group"),
        ({"process_group": object(), "world_size": 1}, ValueError, "not both"),
        ({"micro_batches": 0}, ValueError, "micro_batches"),
        ({"agreement_timeout": -1}, ValueError, "agreement_timeout"),
    ],
)
def test_bad_ranks_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        make_loader(Numbers(4), **options)


def rest_of_epoch(state, world_size, replication=1, micro_batches=1):
    """Each step's samples without fillers, having checked that replicas and states are the same."""
    steps, runs = {}, []
    for rank in range(world_size):
        options = {"replication": replication, "micro_batches": micro_batches, "collate_fn": list}
        loader = make_loader(AllRandomness(29), 12, rank=rank, world_size=world_size, **options)
        loader.load_state_dict(state)
        runs.append([(loader.last_plan, frozen(batch)[1], loader.state_dict()) for batch in loader])
        assert runs[rank] == runs[rank - rank % replication]
        assert [state for *_, state in runs[rank]] == [state for *_, state in runs[0]]
    for plan, samples, _ in itertools.chain(*runs[::replication]):
        steps.setdefault(plan.step, []).extend(itertools.compress(samples, [not filler for filler in plan.padding]))
    return steps


@pytest.mark.parametrize("layout", [(8,), (2, 1, 4), (6, 2), (6, 3, 5), (24,)])
def test_rank_0s_state_restores_any_layout(layout):
    first = make_loader(AllRandomness(29), 12, rank=0, world_size=8, replication=2, micro_batches=2)
    list(itertools.islice(first, 2))
    expected = rest_of_epoch(first.state_dict(), 1)
    assert {step: len(samples) for step, samples in expected.items()} == {1: 12, 2: 5}
    assert rest_of_epoch(first.state_dict(), *layout) == expected


@pytest.mark.parametrize("execution", [INLINE, FORK])
def test_a_state_inside_a_step_points_at_its_start(execution):
    with make_loader(Numbers(10), 6, micro_batches=3, **execution) as loader:
        seen = [(len(batch), loader.last_plan.is_last_micro_batch, loader.state_dict()["step"]) for batch in loader]
        assert seen == [(2, False, 0), (2, False, 0), (2, True, 1), (2, False, 1), (1, False, 1), (1, True, 2)]
        assert (len(loader), loader.epoch) == (6, 1)
        next(iter(loader))
        assert next(iter(loader)).tolist() == indices_of(loader.planner, 2)[2:4]
        loader.load_state_dict(loader.state_dict())
        assert torch.cat(list(loader)).tolist() == indices_of(loader.planner, 2, 3)


@given(size=st.integers(1, 30), world_size=st.integers(1, 6), micro_batches=st.integers(1, 4))
def test_weighted_losses_average_to_the_steps_mean(size, world_size, micro_batches):
    plan = Planner(size, global_batch_size=30).plan(0)
    parts = [
        plan.for_rank(r, world_size).for_micro_batch(n, micro_batches)
        for r in range(world_size)
        for n in range(micro_batches)
    ]
    losses = [part.loss_weight * (part.keys.indices() ** 2).mean() for part in parts]
    assert sum(losses) / len(losses) == pytest.approx((plan.keys.indices() ** 2).mean())
    assert ({part.loss_weight for part in parts} == {1}) == (size % len(parts) == 0)


@pytest.mark.parametrize("execution", [INLINE, FORK])
def test_endless_iteration_crosses_epochs_and_resumes_at_every_step(execution):
    with make_loader(Numbers(10), **execution) as loader:
        whole = [(batch.tolist(), loader.state_dict()) for batch in itertools.islice(loader.endless(), 10)]
        assert [indices for indices, _ in whole] == [indices_of(loader.planner, step) for step in range(10)]
        for done, (_, state) in enumerate(whole, 1):
            loader.load_state_dict(state)
            assert [(b.tolist(), loader.state_dict()) for b in itertools.islice(loader.endless(), 10 - done)] == whole[
                done:
            ]


def test_an_error_does_not_end_endless_iteration():
    batches = make_loader(Flaky(2, 1, KeyError), shuffle=False).endless()
    with pytest.raises(FetchError):
        next(batches)
    assert [next(batches)["index"].tolist() for _ in range(2)] == [[0, 1]] * 2


def test_the_sampler_sets_the_epoch_and_cannot_be_used_to_bypass_the_loader():
    loader = make_loader(Numbers(10))
    loader.sampler.set_epoch(2)
    assert loader.step == 6
    with pytest.raises(TypeError, match="cannot be rebuilt"):
        list(torch.utils.data.DataLoader(loader.dataset, batch_sampler=loader.batch_sampler))
