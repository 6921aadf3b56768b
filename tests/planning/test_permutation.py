import itertools
from collections import Counter

import numpy as np
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

from planned_fetch import Planner
from planned_fetch.planning.permutation import Permutation, extend, hash_of

WORDS = st.integers(0, 2**64 - 1)
SIGNIFICANCE = 1e-4


def order(size, seed, epoch=0, count=None):
    planner = Planner(size, global_batch_size=size, seed=seed)
    return planner.plan(epoch).keys[:count].indices()


def test_every_small_size_gives_a_permutation():
    for size in range(1, 1500):
        assert np.array_equal(np.sort(order(size, seed=size)), np.arange(size))


AWKWARD_SIZES = st.builds(int.__add__, st.integers(2, 17).map(lambda bits: 2**bits), st.integers(-1, 1)) | st.builds(
    int.__add__, st.integers(32, 300).map(lambda side: side * side), st.integers(-1, 1)
)


@given(size=st.integers(1, 100_000) | AWKWARD_SIZES, seed=WORDS, epoch=st.integers(0, 2**62))
def test_any_size_gives_a_permutation(size, seed, epoch):
    assert np.array_equal(np.sort(order(size, seed, epoch)), np.arange(size))


@given(size=st.integers(2**20, 2**62) | st.sampled_from([2**32 + 1, 2**53 + 1, 2**61 + 1, 2**62]), seed=WORDS)
def test_huge_orders_are_distinct_in_range_and_spread(size, seed):
    planner = Planner(size, global_batch_size=2000, seed=seed, drop_last=True)
    steps = (0, planner.steps_per_epoch // 2, planner.steps_per_epoch - 1)
    indices = np.concatenate([planner.plan(step).keys.indices() for step in steps])
    assert len(set(indices.tolist())) == 6000
    assert 0 <= indices.min() < size // 100
    assert size - size // 100 < indices.max() < size


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_all_permutations_of_a_tiny_size_are_equally_likely(size):
    counts = Counter(tuple(order(size, seed)) for seed in range(4000))
    assert scipy.stats.chisquare([counts[each] for each in itertools.permutations(range(size))]).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("size", [1024, 1025, 1057, 4097, 2**20 + 1, 2**62])
def test_first_samples_and_their_distances_are_uniform(size):
    firsts = np.array([order(size, seed=3, epoch=epoch, count=40) for epoch in range(1500)])
    distances = [(firsts[:, other] - firsts[:, 0]) % size for other in (1, 32, 33)]
    for values in (firsts[:, 0], firsts[:, 39], *distances):
        assert scipy.stats.kstest(values / size, "uniform").pvalue > SIGNIFICANCE
        assert scipy.stats.chisquare(np.bincount(values % 7)).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("size", [1025, 2**16 + 1, 10**6])
def test_neighbours_and_positions_are_unrelated(size):
    indices = order(size, seed=11)
    for left, right in [(indices[:-1], indices[1:]), (np.arange(size), indices), (indices, order(size, 11, epoch=1))]:
        for cells in (np.histogram2d(left, right, bins=8)[0], np.histogram2d(left % 8, right % 8, bins=8)[0]):
            assert scipy.stats.chi2_contingency(cells).pvalue > SIGNIFICANCE


def test_odd_and_even_permutations_both_occur():
    def is_odd(indices):
        return np.triu(indices[:, None] > indices[None, :]).sum() % 2

    assert {is_odd(order(1089, seed)) for seed in range(20)} == {0, 1}


@pytest.mark.parametrize("size", [50, 5000])
def test_seed_and_epoch_are_hashed_not_added(size):
    orders = {tuple(order(size, seed, epoch)) for seed in range(6) for epoch in range(6)}
    assert len(orders) == 36


@given(st.lists(WORDS, max_size=3), WORDS)
def test_the_array_hash_is_the_scalar_hash(earlier, value):
    values, state = np.array([value], np.uint64), hash_of(*earlier)
    assert extend(state, values)[0] == extend(np.array([state], np.uint64), values)[0] == hash_of(*earlier, value)


@given(size=st.integers(1025, 10**6) | AWKWARD_SIZES, key=WORDS)
def test_many_positions_at_once_give_what_a_few_give(size, key):
    permutation, positions = Permutation(size, key), np.arange(max(size - 2100, 0), size)
    assert np.array_equal(permutation.at(positions)[::70], permutation.at(positions[::70]))
