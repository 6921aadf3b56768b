import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from planned_fetch import BlockShuffle, CheckpointMismatch, DataLoader, Planner
from tests.datasets import Numbers, Stored, indices_of, make_loader


def epoch_of(planner, epoch=0):
    return np.concatenate([planner.plan(step).keys.indices() for step in planner.steps(epoch)])


def most_blocks_in_use(blocks):
    """A block is in use from its first sample to its last."""
    firsts = np.unique(blocks, return_index=True)[1]
    lasts = len(blocks) - 1 - np.unique(blocks[::-1], return_index=True)[1]
    return max(int(((firsts <= first) & (first <= lasts)).sum()) for first in firsts)


@given(
    lengths=st.lists(st.integers(0, 60), min_size=1, max_size=40).filter(any),
    window=st.integers(1, 50),
    batch=st.integers(1, 200),
    epoch=st.integers(0, 10**9),
)
def test_an_epoch_holds_every_sample_once_and_keeps_to_the_window(lengths, window, batch, epoch):
    planner = Planner(Stored(lengths), global_batch_size=batch, shuffle=BlockShuffle(window_blocks=window))
    order = epoch_of(planner, epoch)
    assert sorted(order) == list(range(sum(lengths)))
    assert most_blocks_in_use(np.repeat(np.arange(len(lengths)), lengths)[order]) <= window
    for position in range(0, len(order), 37):
        assert planner.locate(order[position], epoch=epoch) == planner.steps(epoch)[position // batch]


@given(size=st.integers(1, 3000), block_size=st.integers(1, 400), window=st.integers(1, 300))
def test_blocks_of_one_size_are_ordered_as_if_they_were_listed(size, block_size, window):
    listed = Stored([min(block_size, size - start) for start in range(0, size, block_size)])
    shuffle = BlockShuffle(window_blocks=window, block_size=block_size)
    even, own = (epoch_of(Planner(dataset, global_batch_size=999, shuffle=shuffle)) for dataset in (size, listed))
    assert even.tolist() == own.tolist()


def test_the_order_does_not_depend_on_how_it_is_cut_and_differs_by_epoch_and_seed():
    def order(batch, seed=0, epoch=0):
        return epoch_of(Planner(30_000, global_batch_size=batch, seed=seed, shuffle=BlockShuffle(block_size=7)), epoch)

    assert order(100).tolist() == order(5000).tolist() == order(30_000).tolist()
    for other in order(5000, seed=1), order(5000, epoch=1):
        assert len(set(other[:1000] // 7) & set(order(5000)[:1000] // 7)) < 25


def test_new_blocks_come_one_at_a_time_and_a_step_draws_on_the_whole_window():
    blocks = epoch_of(Planner(200_000, global_batch_size=256, shuffle=BlockShuffle(block_size=2000))) // 2000
    gaps = np.diff(np.sort(np.unique(blocks, return_index=True)[1])[16:])
    assert 1800 < gaps.min() <= gaps.max() < 2200
    assert np.median([len(set(step)) for step in blocks[:199_936].reshape(-1, 256)]) == 16


def test_a_rank_touches_few_blocks():
    planner = Planner(640_000, global_batch_size=1024, shuffle=BlockShuffle(window_blocks=64, block_size=2000))
    touched = [set() for _ in range(8)]
    for step in planner.steps(0):
        plan = planner.plan(step)
        shares = [plan.for_rank(rank, 8).keys.indices() for rank in range(8)]
        assert sorted(np.concatenate(shares)) == sorted(plan.keys.indices())
        assert {len(share) for share in shares} == {128}
        for blocks, share in zip(touched, shares, strict=True):
            blocks.update(share // 2000)
    # Of 320 blocks, all of which a contiguous share would touch.
    assert max(map(len, touched)) < 110


def test_any_number_of_blocks_takes_no_memory():
    tracemalloc.start()
    planner = Planner(2**62, global_batch_size=64, shuffle=BlockShuffle(block_size=1000))
    key = planner.plan(2**55).keys[3]
    assert planner.locate(key) == 2**55
    assert tracemalloc.get_traced_memory()[1] < 5_000_000
    tracemalloc.stop()


def test_blocks_are_seen_through_subset_and_concat():
    chosen = np.random.default_rng(0).permutation(1000)[:600]
    dataset = ConcatDataset([Subset(Stored([100] * 10), chosen), Stored([50] * 4)])
    order = epoch_of(Planner(dataset, global_batch_size=50, shuffle=BlockShuffle(window_blocks=2)))
    assert sorted(order) == list(range(800))
    assert most_blocks_in_use(np.append(chosen // 100, 10 + np.arange(200) // 50)[order]) == 2


def test_a_resume_goes_on_and_other_blocks_or_another_window_are_refused():
    def loader(lengths, window=2):
        return make_loader(Stored(lengths), shuffle=BlockShuffle(window_blocks=window))

    first, resumed = loader([10, 20, 10]), loader([10, 20, 10])
    first.seek(3)
    resumed.load_state_dict(first.state_dict())
    assert [index for batch in resumed for index in batch.tolist()] == indices_of(first.planner, *range(3, 10))
    with pytest.raises(CheckpointMismatch, match="blocks: #"):
        loader([20, 10, 10]).load_state_dict(first.state_dict())
    with pytest.raises(CheckpointMismatch, match=r"shuffle=BlockShuffle\(window_blocks=2\)"):
        loader([10, 20, 10], window=3).load_state_dict(first.state_dict())


def test_the_drop_in_takes_it():
    batches = list(DataLoader(Numbers(100), 10, shuffle=BlockShuffle(window_blocks=1, block_size=10), seed=0))
    assert Counter(len(set((batch // 10).tolist())) for batch in batches) == {1: 10}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: BlockShuffle(window_blocks=0), ValueError, "window_blocks must be at least 1"),
        (lambda: BlockShuffle(window_blocks=2**17), ValueError, "at most 65536"),
        (lambda: BlockShuffle(block_size=1.5), TypeError, "block_size must be an integer"),
        (lambda: Planner(9, global_batch_size=1, shuffle=BlockShuffle()), ValueError, "has none of its own"),
        (lambda: Planner(Stored([5, -1]), global_batch_size=1, shuffle=BlockShuffle()), ValueError, r"\[1\] is -1"),
        (lambda: Planner(9, global_batch_size=1, shuffle=BlockShuffle), TypeError, "shuffle must be"),
    ],
)
def test_bad_settings_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
