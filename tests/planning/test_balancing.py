"""Costs, and grouping by length."""

import pickle

import numpy as np
import pytest

from planned_fetch import Mixture, Packed, Planner
from tests.datasets import indices_of

LENGTHS = np.random.default_rng(0).lognormal(6, 1.2, 50_000).astype(int).clip(1, 4096)


def imbalance(parts, costs):
    loads = np.array([costs[part.keys.indices()].sum() for part in parts])
    return loads.max() / loads.mean()


@pytest.mark.parametrize(("world_size", "each"), [(2, 500), (8, 16), (64, 16), (512, 16), (7, 16.5)])
def test_the_heaviest_rank_is_near_the_mean_and_the_step_is_unchanged(world_size, each):
    settings = {"global_batch_size": int(each * world_size)}
    even, balanced = Planner(len(LENGTHS), **settings), Planner(len(LENGTHS), costs=LENGTHS, **settings)
    for step in range(5):
        assert balanced.plan(step).keys == even.plan(step).keys
        assert (
            imbalance([balanced.plan(step).for_rank(rank, world_size) for rank in range(world_size)], LENGTHS) < 1.005
        )


def test_micro_batches_are_balanced_too():
    plan = Planner(len(LENGTHS), global_batch_size=256, costs=LENGTHS).plan(0)
    parts = [plan.for_rank(rank, 4).for_micro_batch(number, 4) for rank in range(4) for number in range(4)]
    assert imbalance(parts, LENGTHS) < 1.02


def test_packs_are_balanced_by_a_function_of_their_lengths():
    planner = Planner(Packed(len(LENGTHS), LENGTHS, 4096), global_batch_size=64, costs=lambda length: length**2)
    plan = pickle.loads(pickle.dumps(planner)).plan(3)
    assert imbalance([plan.for_rank(rank, 8) for rank in range(8)], LENGTHS**2) < 1.02


def test_a_mixtures_costs_are_by_source():
    mixture, costs = Mixture({"a": 4, "b": 4}, {"a": 1, "b": 1}), {"a": [9, 1, 1, 1], "b": [1, 3, 3, 5]}
    plan = Planner(mixture, global_batch_size=8, costs=costs).plan(0)
    assert [sum(costs[key.source][key.dataset_index] for key in plan.for_rank(rank, 2).keys) for rank in (0, 1)] == [
        12,
        12,
    ]


def test_costs_that_are_all_zero_or_far_apart_give_even_counts():
    for costs in np.zeros(7), [1e300, 1e-300, 0, 1, 2, 3, 4]:
        plan = Planner(7, global_batch_size=7, costs=costs).plan(0)
        assert sorted(len(plan.for_rank(rank, 3).keys) for rank in range(3)) == [2, 2, 3]


def test_grouping_saves_padding_and_keeps_samples_in_their_group():
    plain = Planner(len(LENGTHS), global_batch_size=32)
    grouped = Planner(len(LENGTHS), global_batch_size=32, lengths=LENGTHS, group_by_length=True)
    assert sorted(indices_of(grouped, *range(50, 100))) == sorted(indices_of(plain, *range(50, 100)))
    for planner, steps in (grouped, range(100)), (grouped.amend(10, global_batch_size=20, exclude=[1]), range(10, 110)):
        batches = np.array([LENGTHS[planner.plan(step).keys.indices()] for step in steps])
        assert batches.mean() / batches.max(1).mean() > 0.9
        assert abs(np.corrcoef(batches.max(1)[:50], range(50))[0, 1]) < 0.4


@pytest.mark.parametrize(
    ("dataset", "settings", "error", "message"),
    [
        (3, {"costs": [1, -1, 1]}, ValueError, r"costs\[1\] is -1"),
        (3, {"costs": [1, 1, np.inf]}, ValueError, r"costs\[2\] is inf"),
        (3, {"costs": [1, 1]}, ValueError, "costs has 2 entries"),
        (3, {"costs": abs}, ValueError, "needs lengths="),
        (3, {"costs": lambda length: 1 - length, "lengths": [1, 1, 2]}, ValueError, r"costs\(2\) is -1"),
        (3, {"group_by_length": 4}, ValueError, "needs lengths="),
        (3, {"group_by_length": 2**24, "lengths": [1, 1, 1]}, ValueError, r"at most 2\*\*24"),
        (Packed(1, [1], 1), {"group_by_length": 4}, ValueError, "for padded batches"),
        (Packed(1, [1], 1), {"lengths": [1]}, ValueError, "has its own"),
        (Mixture({"a": 1}, {"a": 1}), {"costs": [1]}, TypeError, "dict by source"),
        (Mixture({"a": 1}, {"a": 1}), {"costs": {}}, ValueError, "no entry for the source 'a'"),
        (Mixture({"a": 1}, {"a": 1}), {"lengths": {"a": [-1]}}, ValueError, r"lengths\['a'\]\[0\] is -1"),
    ],
)
def test_bad_settings_are_refused(dataset, settings, error, message):
    with pytest.raises(error, match=message):
        Planner(dataset, global_batch_size=2, **settings)
