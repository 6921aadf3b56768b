"""`reshard`: ranks leave and join, and the others go on with the same global batches."""

import itertools
import os
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from planned_fetch import BlockShuffle, DataLoader, Mixture, Packed, ParquetRows, PlannedSampleLoader, Planner, Source
from tests.ranks import on_ranks
from tests.samplers import ByEpoch, Changing, RunningOn


class Noisy:
    """Each sample says which it is, and has a random number."""

    def __init__(self, length, name=""):
        self.lengths, self.identity = np.arange(length) % 5 + 1, name or "noisy"

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return {"input_ids": [1] * self.lengths[index], "name": (self.identity, index, torch.rand(()).item())}


def names_in(batch):
    return [sample["name"] for each in batch for sample in (each if isinstance(each, list) else [each])]


def packed(length, name=""):
    return Packed(dataset := Noisy(length, name), lengths=dataset.lengths, capacity=6)


DATASETS = {
    "plain": lambda: (Noisy(17), {}),
    "blocks": lambda: (Noisy(17), {"shuffle": BlockShuffle(block_size=4, window_blocks=2)}),
    "costs": lambda: (Noisy(17), {"costs": Noisy(17).lengths}),
    "packs": lambda: (packed(31), {}),
    "mixture": lambda: (Mixture({"a": Noisy(11, "a"), "b": Noisy(6, "b")}, {"a": 1, "b": 2}), {}),
    "mixed packs": lambda: (Mixture({"a": packed(20, "a"), "b": packed(13, "b")}, {"a": 2, "b": 1}), {}),
}


class Rank:
    def __init__(self, loader):
        self.loader, self.batches = loader, loader.endless()

    def take_step(self, most=None):
        """Return the samples of a step's batches, or of the first few, and their total weight."""
        names, weight = [], 0
        for batch in itertools.islice(self.batches, most):
            plan = self.loader.last_plan
            names += [] if any(plan.padding) else names_in(batch)
            weight += plan.loss_weight / plan.micro_batches
            if plan.is_last_micro_batch:
                break
        return names, weight


@settings(max_examples=40)
@given(
    st.sampled_from(sorted(DATASETS)),
    st.integers(2, 7),
    st.sampled_from([{}, {"micro_batches": 2}, {"micro_batches": 3}, {"micro_batch_size": 1}, {"micro_batch_size": 2}]),
    st.just([3, 2, 4]) | st.lists(st.integers(1, 4), min_size=3, max_size=3),
    st.data(),
)
def test_no_sample_is_lost_or_repeated(kind, batch_size, division, world_sizes, drawn):
    dataset, options = DATASETS[kind]()
    planner = Planner(dataset, global_batch_size=batch_size, **options).amend(5, global_batch_size=batch_size + 2)

    def new(**ranks):
        return Rank(PlannedSampleLoader(dataset, planner, collate_fn=list, **division, **ranks))

    alone, ranks, step = new(world_size=1), [], 0
    for world_size in world_sizes:
        # Any of the ranks stay, in any order. Each has failed at another point of the step.
        ranks = drawn.draw(st.permutations(ranks))[:world_size]
        for rank in ranks:
            rank.take_step(most=drawn.draw(st.integers(0, 3)))
        for number, rank in enumerate(ranks):
            rank.loader.reshard(rank=number, world_size=world_size)
            if rank.loader.step > step:
                rank.loader.seek(step)
        for number in range(len(ranks), world_size):
            ranks.append(new(rank=number, world_size=world_size))
            ranks[-1].loader.load_state_dict(ranks[0].loader.state_dict())
        for _ in range(drawn.draw(st.integers(0, 4))):
            names, weights = zip(*(rank.take_step() for rank in ranks), strict=True)
            assert Counter(itertools.chain(*names)) == Counter(alone.take_step()[0])
            assert sum(weights) == pytest.approx(world_size)
            assert all(rank.loader.state_dict() == alone.loader.state_dict() for rank in ranks)
            step += 1


class Processes(Source):
    """Each sample has its index, its worker's process, and the share that the source was last told of."""

    share = None

    def __len__(self):
        return 24

    def prefetch(self, lookahead, step):
        self.share = lookahead.rank, lookahead.world_size

    def read(self, indices):
        return [(int(index), os.getpid(), self.share) for index in indices]


def test_the_pass_and_its_workers_go_on_and_sources_learn_the_new_share():
    found = []
    with DataLoader(Processes(), 2, rank=2, world_size=3, num_workers=1, collate_fn=list) as loader:
        for batch in loader:
            found.append(batch)
            if len(found) == 2:
                loader.reshard(rank=0, world_size=2)
    assert [[index for index, _, _ in batch] for batch in found] == [[4, 5], [10, 11], [12, 13, 14], [18, 19, 20]]
    assert [batch[0][2] for batch in found] == [(2, 3), (2, 3), (0, 2), (0, 2)]
    assert len({process for batch in found for _, process, _ in batch} - {os.getpid()}) == 1
    assert (loader.batch_size, loader.batch_sampler.batch_size, len(loader)) == (3, 3, 4)


def test_a_table_keeps_its_cache(tmp_path):
    pq.write_table(pa.table({"row": range(240)}), tmp_path / "rows.parquet", row_group_size=40)
    rows = ParquetRows(tmp_path / "rows.parquet")
    planner = Planner(rows, global_batch_size=24)
    loader = PlannedSampleLoader(rows, planner, rank=0, world_size=3)
    list(loader)
    before = loader.stats().bytes_read
    for step, batch in enumerate(loader, 10):
        share = (0, 3) if step == 10 else (1, 2)
        assert batch["row"].tolist() == planner.plan(step).for_rank(*share).keys.indices().tolist()
        loader.reshard(rank=1, world_size=2)
    assert loader.stats().bytes_read == before > 0


@pytest.mark.parametrize("shuffle", [False, True])
def test_after_an_error_has_left_the_loop_a_new_pass_goes_on_from_the_step(shuffle):
    loader = DataLoader(range(24), 2, shuffle, seed=0, world_size=1, micro_batches=3)
    list(itertools.islice(loader, 7))
    loader.reshard(rank=0, world_size=1, micro_batches=1)
    loader.set_epoch(0)
    assert [batch.tolist() for batch in loader] == [loader.planner.plan(n).keys.indices().tolist() for n in (2, 3)]


def test_at_an_epochs_end_it_adds_no_pass():
    loader = DataLoader(range(8), 4)
    for _ in loader:
        loader.reshard(rank=0, world_size=2)
    loader.reshard(rank=1, world_size=2)
    assert (loader.epoch, [batch.tolist() for batch in loader]) == (1, [[2, 3], [6, 7]])


def test_a_resharded_data_loaders_state_fits_one_that_is_made_for_the_new_ranks():
    dataset = range(48)
    loader = DataLoader(dataset, 4, sampler=data.DistributedSampler(dataset, 3, 0))
    next(batches := iter(loader))
    loader.reshard(rank=1, world_size=2)
    other = DataLoader(dataset, loader.batch_size, sampler=data.DistributedSampler(dataset, 2, 1))
    other.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in batches] == [batch.tolist() for batch in other]


def test_a_rank_joins_with_the_first_sampler_if_that_drops_samples():
    def as_the_job_began(rank):
        return DataLoader(range(100), 4, sampler=data.DistributedSampler(range(100), 3, rank, drop_last=True), seed=1)

    survivors = [as_the_job_began(rank) for rank in range(3)]
    seen = [index for loader in survivors for index in next(iter(loader)).tolist()]
    loaders = [*survivors, as_the_job_began(0)]
    for rank, loader in enumerate(loaders):
        loader.reshard(rank=rank, world_size=4)
    loaders[3].load_state_dict(survivors[0].state_dict())
    for loader in loaders:
        seen += [index for batch in loader if not any(loader.last_plan.padding) for index in batch.tolist()]
    assert len(seen) == len(set(seen)) == 99


def test_replicas_stay_replicas():
    loader = PlannedSampleLoader(range(6), Planner(6, global_batch_size=6, shuffle=False), world_size=1, replication=2)
    loader.reshard(rank=3, world_size=6)
    assert next(iter(loader)).tolist() == [2, 3]


def test_one_list_is_dealt_to_the_new_ranks_batch_by_batch():
    def make(**options):
        return DataLoader(range(40), batch_sampler=Changing(RunningOn(40), [2, 3, 1]), seed=0, **options)

    whole, loader = [batch.tolist() for batch in make()], make(rank=2, world_size=3, micro_batches=2)
    batches = iter(loader)
    assert [batch.tolist() for batch in itertools.islice(batches, 3)] == whole[2:9:3]
    loader.reshard(rank=1, world_size=2, micro_batches=3)
    assert [batch.tolist() for batch in batches if loader.last_plan.loss_weight] == whole[7::2]


def test_a_per_rank_sampler_goes_on_if_its_rank_stays():
    loader, same = (DataLoader(range(12), 2, sampler=ByEpoch(12, rank=1, num_replicas=2)) for _ in range(2))
    found = []
    for batch in loader:
        found.append(batch.tolist())
        loader.reshard(rank=1, world_size=2)
    assert found == [batch.tolist() for batch in same]


ONE_LIST = {"batch_sampler": [[index] for index in range(24)], "rank": 0, "world_size": 4}


@pytest.mark.parametrize(
    ("options", "ranks", "message"),
    [
        ({}, {}, "no process group"),
        ({}, {"rank": 1}, "needs a world_size"),
        ({}, {"rank": 2, "world_size": 2}, "rank must be"),
        ({}, {"world_size": 1, "micro_batches": 0}, "micro_batches must be"),
        ({"micro_batch_size": 2}, {"world_size": 1, "micro_batches": 2}, "not both"),
        ({"replication": 2, "rank": 0, "world_size": 4}, {"rank": 0, "world_size": 3}, "replication=2 does not divide"),
        ({"batch_size": 4}, {"rank": 0, "world_size": 3}, r"4 samples.*3 \* 1.*equal batches.*PlannedSampleLoader"),
        ({"batch_size": None, "rank": 0, "world_size": 2}, {"world_size": 1}, "single samples"),
        ({"sampler": ByEpoch(24, num_replicas=3)}, {"rank": 0, "world_size": 2}, "ByEpoch makes a list for each rank"),
        ({"sampler": ByEpoch(24, num_replicas=2)}, {"rank": 1, "world_size": 2}, "here for rank 0 of 2"),
        (ONE_LIST, {"rank": 0, "world_size": 2}, "Pass micro_batches=2"),
        (ONE_LIST, {"rank": 0, "world_size": 3}, "ranks that divides 4"),
    ],
)
def test_a_refusal_changes_nothing(options, ranks, message):
    loader, same = (DataLoader(range(24), seed=0, **options) for _ in range(2))
    next(batches := iter(loader))
    with pytest.raises(ValueError, match=message):
        loader.reshard(**ranks)
    assert list(map(str, batches)) == list(map(str, same))[1:]


def regrouping(rank):
    """Ranks 0 and 1 begin, and rank 2 joins at several points of a pass. In the end one of them is out of step."""
    warnings.simplefilter("error")
    pair, planner, found = dist.new_group([0, 1]), Planner(18, global_batch_size=6, shuffle=False), []
    for steps_done in 1, 3, 4:
        group = {"process_group": pair} if rank < 2 else {}
        loader = PlannedSampleLoader(range(18), planner, agreement_timeout=20, **group)
        batches = loader.endless()
        if rank < 2:
            list(itertools.islice(batches, steps_done))
            loader.reshard()
        dist.broadcast_object_list(states := [loader.state_dict()])
        if rank == 2:
            loader.load_state_dict(states[0])
        found.append([batch[0].item() for batch in itertools.islice(batches, 3)])
    if rank < 2:
        loader.reshard(process_group=pair)
        loader.seek(loader.step - rank)
        with pytest.raises(ValueError, match="step: 7 on rank 0; 6 on rank 1"):
            next(batches)
        loader.seek(7)
        found.append(next(batches).tolist())
    return found


def test_the_new_ranks_agree_at_their_next_batch():
    for rank, found in enumerate(on_ranks(3, regrouping)):
        expected = [[6 * (step % 3) + 2 * rank for step in range(done, done + 3)] for done in (1, 3, 4)]
        assert found == expected + [list(range(6 + 3 * rank, 9 + 3 * rank))] * (rank < 2)


def joining_as_the_leader(rank):
    torch.manual_seed(rank)
    loader = DataLoader(range(8), 2, shuffle=True, world_size=1)
    if rank == 1:
        next(iter(loader))
    loader.reshard()
    loader.seek(1)
    next(iter(loader))


def test_a_seed_that_is_in_use_is_not_replaced_by_that_of_a_rank_which_joins():
    assert all("seed:" in str(error) for error in on_ranks(2, joining_as_the_leader))
