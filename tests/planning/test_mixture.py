import itertools
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from planned_fetch import Mixture, Packed, Planner
from tests.datasets import Numbers
from tests.planning.runs import keys_of

WEIGHTS = st.lists(st.integers(0, 100) | st.floats(1e-6, 1e3), min_size=1, max_size=30).filter(any)


def mixture_of(weights, size=1, **options):
    names = [f"s{number}" for number in range(len(weights))]
    return Mixture(dict.fromkeys(names, size), dict(zip(names, weights, strict=True)), **options)


def stream_of(planner, steps):
    return list(itertools.chain.from_iterable(keys_of(planner, range(steps))))


@given(weights=WEIGHTS)
def test_every_prefix_is_within_two_samples_of_the_target(weights):
    planner = Planner(mixture_of(weights, size=5000), global_batch_size=5000)
    sources = np.array([key.source for key in planner.plan(0).keys])
    for number, weight in enumerate(weights):
        assert np.abs((sources == f"s{number}").cumsum() - np.arange(1, 5001) * weight / sum(weights)).max() < 2


@given(weights=WEIGHTS, step=st.integers(0, 2**35))
def test_so_it_is_at_any_step(weights, step):
    # Of a source with one sample, a key's draw is the number of its earlier keys.
    planner = Planner(mixture_of(weights, epoch_size=2**62), global_batch_size=1025)
    total = sum(map(Fraction, map(str, weights)))
    for position, key in enumerate(planner.plan(step).keys[:20], step * 1025):
        assert abs(key.draw - position * Fraction(str(weights[int(key.source[1:])])) / total) < 2


def test_a_tiny_weight_is_not_rounded_away():
    planner = Planner(
        Mixture({"bulk": 10**15, "rare": 5}, {"bulk": 1, "rare": 1e-12}), global_batch_size=10, shuffle=False
    )
    steps = [planner.locate(index, source="rare") for index in range(3)]
    assert steps == pytest.approx([0.5e11, 1.5e11, 2.5e11], rel=1e-6)
    assert [sum(key.source == "rare" for key in planner.plan(step).keys) for step in steps] == [1, 1, 1]


def test_sources_go_through_their_own_epochs_in_their_own_orders():
    stream = stream_of(Planner(Mixture({"a": 30, "b": 30}, {"a": 3, "b": 1}), global_batch_size=8), 32)
    orders = [
        [key.dataset_index for key in stream if (key.source, key.draw) == own] for own in [("a", 0), ("a", 1), ("b", 0)]
    ]
    assert all(sorted(order) == list(range(30)) for order in orders)
    assert len(set(map(tuple, orders))) == 3


def test_only_the_ratios_of_the_weights_and_the_names_matter():
    mixtures = [Mixture({"a": 9, "b": 7}, {"a": 0.7, "b": 0.3}), Mixture({"b": 7, "a": 9}, {"b": 3, "a": np.int8(7)})]
    first, second = (stream_of(Planner(mixture, global_batch_size=4), 50) for mixture in mixtures)
    assert first == second
    assert len({Planner(mixture, global_batch_size=4) for mixture in mixtures}) == 1


@pytest.mark.parametrize(
    ("options", "drop_last", "sizes"),
    [
        ({}, False, [8, 8, 4]),
        ({}, True, [8, 8]),
        ({"epoch_size": 11}, False, [8, 3]),
        ({"one_source_per_step": True}, False, [8, 8, 8]),
    ],
)
def test_an_epoch_is_the_sources_sizes_added_up_and_its_end_loses_nothing(options, drop_last, sizes):
    mixture = Mixture({"a": 13, "b": 7, "unused": 99}, {"a": 1, "b": 1, "unused": 0}, **options)
    planner = Planner(mixture, global_batch_size=8, drop_last=drop_last, shuffle=False)
    assert [len(keys) for keys in keys_of(planner, planner.steps(1))] == sizes
    assert [key.dataset_index for key in stream_of(planner, 20) if key.source == "b"][:35] == list(range(7)) * 5


def test_packed_sources_are_weighted_by_tokens():
    # One source's packs are 60% full, and the other's hold ten samples.
    sources = {"long": Packed(500, [60] * 500, 100), "short": Packed(900, [10] * 900, 100)}
    counts = Counter(
        key.source for key in stream_of(Planner(Mixture(sources, {"long": 1, "short": 3}), global_batch_size=50), 40)
    )
    assert counts["short"] * 10 / (counts["long"] * 60) == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize(
    ("datasets", "weights", "error", "message"),
    [
        ({"a": 1, "b": 1}, {"a": 1, "b": -1}, ValueError, "weight of 'b' is -1"),
        ({"a": 1, "b": 1}, {"a": float("nan"), "b": 1}, ValueError, "weight of 'a' is nan"),
        ({"a": 1}, {"a": float("inf")}, ValueError, "weight of 'a' is inf"),
        ({"a": 1}, {"a": "1"}, TypeError, "weight of 'a' must be a number"),
        ({"a": 1, "b": 1}, {"a": 0, "b": 0}, ValueError, r"\['a', 'b'\] are all zero"),
        ({"a": 1}, {"a": 1, "c": 1}, ValueError, "unknown source 'c'"),
        ({"a": 1, "b": 1}, {"a": 1}, ValueError, "'b' has no weight"),
        ({"a": 1}, [1], TypeError, "weights must be a dict"),
        ({"a": 1, "b": []}, {"a": 1, "b": 1}, ValueError, "source 'b' cannot be mixed. The dataset is empty"),
        ({"a": iter([1])}, {"a": 1}, TypeError, "source 'a' cannot be mixed.*iterable"),
        ({"": 1}, {"": 1}, ValueError, "name"),
        ({}, {}, ValueError, "from 1 to 4096 sources"),
        ([1, 2], [1, 1], TypeError, "dict from names to datasets"),
        ({"a": 1, "b": Packed(1, [1], 1)}, {"a": 1, "b": 1}, ValueError, "'b' is Packed, but 'a' is not"),
        ({"a": Mixture({"x": 1}, {"x": 1})}, {"a": 1}, TypeError, "source 'a'.*inside another"),
    ],
)
def test_bad_mixtures_are_refused_by_name(datasets, weights, error, message):
    with pytest.raises(error, match=message):
        Mixture(datasets, weights)


@pytest.mark.parametrize("inner", [Mixture({"a": Numbers(2)}, {"a": 1}), Packed(Numbers(2), [1, 1], 2)])
def test_inside_one_of_torchs_wrappers_they_are_refused(inner):
    for outer in Subset(inner, [0]), ConcatDataset([inner]):
        with pytest.raises(TypeError, match="inside another dataset"):
            Planner(outer, global_batch_size=1)
