import gc
import inspect
import itertools
import pickle
import sys
from collections import Counter

import numpy as np
import pytest
import scipy
import torch
from torch.utils import data

from planned_fetch import CheckpointMismatch, DataLoader
from planned_fetch.loader.loader import session_of
from tests.datasets import AllRandomness, Numbers, frozen, make_loader
from tests.planning.test_planner import Stream
from tests.workers.test_batches import COLLATABLE, Made
from tests.workers.test_epochs import KnowsEpoch

TEN = Numbers(10)


def epoch_of(loader):
    return [index for batch in loader for index in batch.tolist()]


def test_the_signature_and_defaults_are_torchs():
    theirs, ours = (list(inspect.signature(kind).parameters.values()) for kind in (data.DataLoader, DataLoader))
    assert [(p.name, p.kind, p.default) for p in ours[: len(theirs)]] == [(p.name, p.kind, p.default) for p in theirs]
    assert not issubclass(DataLoader[int].__origin__, data.DataLoader)


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 3, "drop_last": True}, {"batch_size": None}, {"batch_size": 4, "num_workers": 1}]
)
@pytest.mark.parametrize("name", COLLATABLE)
def test_unshuffled_batches_are_torchs(name, options):
    dataset = Made(COLLATABLE[name])
    ours, theirs = DataLoader(dataset, **options), data.DataLoader(dataset, **options | {"num_workers": 0})
    assert (len(ours), frozen(list(ours))) == (len(theirs), frozen(list(theirs)))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": data.SequentialSampler(TEN), "batch_size": 4},
        {"sampler": data.SequentialSampler(range(5)), "batch_size": 2},
        {"sampler": [7, 7, -1, 0, 7], "batch_size": 3, "collate_fn": lambda indices: [i % 10 for i in indices]},
        {"sampler": range(9, 0, -2)},
        {"batch_sampler": data.BatchSampler(data.SequentialSampler(TEN), 4, drop_last=True)},
        {"batch_size": None, "collate_fn": str},
        {"sampler": data.DistributedSampler(TEN, 1, 0, shuffle=False), "batch_size": 4},
    ],
)
def test_so_are_those_of_samplers_that_do_not_shuffle(options):
    ours, theirs = DataLoader(TEN, **options), data.DataLoader(TEN, **options)
    assert (len(ours), frozen([list(ours), list(ours)])) == (len(theirs), frozen([list(theirs), list(theirs)]))


SHUFFLING = {
    "shuffle": lambda: {"shuffle": True},
    "random": lambda: {"sampler": data.RandomSampler(TEN)},
    "random, fewer": lambda: {"sampler": data.RandomSampler(TEN, num_samples=7)},
    "random, more": lambda: {"sampler": data.RandomSampler(TEN, num_samples=25)},
    "random, replaced": lambda: {"sampler": data.RandomSampler(TEN, replacement=True, num_samples=13)},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(torch.tensor([9, 1, 1, 4, 6, 2]))},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(np.arange(10), 14)},
    "distributed": lambda: {"sampler": data.DistributedSampler(TEN, 2, 1)},
}


@pytest.mark.parametrize("name", SHUFFLING)
def test_changing_the_import_gives_exact_resume_at_every_step(name):
    def run(state=None, **options):
        loader = DataLoader(AllRandomness(10), 4, **SHUFFLING[name](), **options)
        assert len(loader) == len(data.DataLoader(TEN, 4, **SHUFFLING[name]()))
        if state:
            loader.load_state_dict(state)
        return [(frozen(batch), loader.state_dict()) for _ in range(loader.epoch, 2) for batch in loader]

    whole = run()
    assert len({repr(batch) for batch, _ in whole}) == len(whole)
    for done, (_, state) in enumerate(whole, 1):
        assert run(state, num_workers=done % 2) == whole[done:]


def test_checkpoints_tell_samplers_apart():
    samplers = [
        *[make().get("sampler") for make in SHUFFLING.values()][1:-1],
        data.SubsetRandomSampler([9, 1, 1, 4, 6, 3]),
        data.WeightedRandomSampler(np.arange(10) + 1, 14),
    ]
    loaders = [DataLoader(TEN, 4, sampler=sampler) for sampler in samplers]
    for saving, loading in itertools.permutations(loaders, 2):
        before = loading.state_dict()
        with pytest.raises(CheckpointMismatch):
            loading.load_state_dict(saving.state_dict())
        assert loading.state_dict() == before


def test_samplers_without_replacement_keep_their_counts():
    subset = DataLoader(TEN, 4, **SHUFFLING["subset"](), seed=1)
    first, second = epoch_of(subset), epoch_of(subset)
    assert (sorted(first), sorted(second), first != second) == ([1, 1, 2, 4, 6, 9], [1, 1, 2, 4, 6, 9], True)
    more = epoch_of(DataLoader(TEN, 4, **SHUFFLING["random, more"](), seed=1))
    assert sorted(more[:10]) == sorted(more[10:20]) == list(range(10))
    assert (len(set(more[20:])), more[:10] != more[10:20]) == (5, True)


@pytest.mark.parametrize("weights", [[0, 1, 0, 2, 3, 0, 0, 10, 0.5, 0], None])
def test_draws_with_replacement_follow_the_weights(weights):
    sampler = data.WeightedRandomSampler(weights, 20_000) if weights else data.RandomSampler(TEN, True, 20_000)
    plan = DataLoader(TEN, 20_000, sampler=sampler, seed=1).planner.plan(1)
    counts, weights = np.bincount(plan.keys.indices(), minlength=10), np.array(weights or [1] * 10)
    assert (counts[weights == 0].sum(), len(set(plan.keys))) == (0, 20_000)
    assert scipy.stats.chisquare(counts[weights > 0], weights[weights > 0] / weights.sum() * 20_000).pvalue > 1e-4


def test_a_sampled_key_knows_its_epoch():
    loader = DataLoader(KnowsEpoch(10), 4, **SHUFFLING["weighted"]())
    assert torch.stack(list(loader.fetch_samples(list(loader.planner.plan(9).keys)).values())).unique() == 2


def test_the_seed_is_drawn_as_torchs_sampler_draws_its_own():
    def seed(**options):
        return DataLoader(TEN, **options).state_dict()["seed"]

    torch.manual_seed(3)
    expected = int(torch.empty((), dtype=torch.int64).random_().item())
    torch.manual_seed(3)
    assert seed(shuffle=True) == expected != seed(shuffle=True)
    assert seed(shuffle=True, generator=torch.Generator().manual_seed(3)) == expected
    assert seed(sampler=data.RandomSampler(TEN, generator=torch.Generator().manual_seed(3))) == expected
    assert seed(sampler=data.DistributedSampler(TEN, 2, 0, seed=11)) == seed(shuffle=True, seed=11) == 11


def test_a_given_seed_is_not_replaced_and_a_refused_load_adopts_nothing():
    state = DataLoader(TEN, 4, shuffle=True, seed=1).state_dict()
    with pytest.raises(CheckpointMismatch, match="seed: 1 in the checkpoint, 2 now"):
        DataLoader(TEN, 4, shuffle=True, seed=2).load_state_dict(state)
    loader = DataLoader(TEN, 4, shuffle=True)
    before = loader.state_dict()
    with pytest.raises(CheckpointMismatch, match="damaged"):
        loader.load_state_dict(state | {"step": 99})
    assert loader.state_dict() == before


def test_a_running_loader_adopts_a_seed_in_its_workers_too():
    source = DataLoader(AllRandomness(10), 4, shuffle=True)
    with DataLoader(AllRandomness(10), 4, shuffle=True, num_workers=1, persistent_workers=True) as loader:
        batches = iter(loader)
        next(batches)
        loader.load_state_dict(source.state_dict())
        assert frozen(list(batches)) == frozen(list(source))


def test_only_the_unshuffled_loader_starts_from_the_top_after_a_break():
    plain, shuffled, resumed = DataLoader(TEN, 4), DataLoader(TEN, 4, shuffle=True), DataLoader(TEN, 4)
    next(iter(plain)), next(iter(shuffled))
    resumed.load_state_dict(plain.state_dict())
    assert [len(epoch_of(loader)) for loader in (plain, shuffled, resumed)] == [10, 6, 6]


@pytest.mark.parametrize(("drop_last", "count"), [(False, 10), (True, 9)])
def test_a_distributed_sampler_shards_without_repeats(drop_last, count):
    seen = Counter()
    for rank in range(3):
        sampler = data.DistributedSampler(TEN, 3, rank, drop_last=drop_last)
        loader = DataLoader(TEN, 2, sampler=sampler)
        assert len(loader) == len(data.DataLoader(TEN, 2, sampler=sampler))
        seen.update(index for batch in loader for index in batch.tolist() if loader.last_plan.loss_weight)
    assert list(seen.values()) == [1] * count


def test_the_samplers_own_set_epoch_reaches_the_loader():
    sampler = data.DistributedSampler(TEN, 2, 0)
    sampler.set_epoch(1)
    loader = DataLoader(TEN, 2, sampler=sampler)
    assert (loader.epoch, loader.sampler) == (1, sampler)
    sampler.set_epoch(4)
    copy = pickle.loads(pickle.dumps(loader))
    copy.sampler.set_epoch(6)
    assert (loader.epoch, sampler.epoch, copy.epoch) == (4, 4, 6)
    loader.load_state_dict(copy.state_dict())
    with pytest.raises(ValueError, match="behind the restored position"):
        sampler.set_epoch(0)


def test_a_sampler_serves_any_number_of_loaders():
    sampler = data.DistributedSampler(TEN, 2, 0)
    loaders = [DataLoader(TEN, 2, sampler=sampler) for _ in range(sys.getrecursionlimit())]
    sampler.set_epoch(3)
    assert {loader.epoch for loader in loaders} == {3}


def test_a_loader_that_is_gone_has_no_say_in_its_samplers_epoch():
    sampler = data.DistributedSampler(TEN, 2, 0)
    DataLoader(TEN, 2, sampler=sampler).seek(20)
    gc.collect()
    loader = DataLoader(TEN, 2, sampler=sampler)
    sampler.set_epoch(1)
    assert loader.epoch == 1


def test_in_a_job_of_ranks_it_shards_only_when_asked(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert epoch_of(DataLoader(TEN, 4)) == sorted(epoch_of(DataLoader(TEN, 4, shuffle=True, world_size=1)))
    with pytest.warns(UserWarning, match="not sharded"):
        assert len(epoch_of(DataLoader(TEN, 4, shuffle=True))) == 10
    assert epoch_of(DataLoader(TEN, 4, rank=1, world_size=2, seed=0)) == [4, 5, 6, 7, 9]
    with pytest.raises(ValueError, match="same seed="):
        epoch_of(DataLoader(TEN, 4, shuffle=True, rank=1, world_size=2))


def test_without_shuffling_ranks_that_cannot_meet_need_no_seed():
    assert epoch_of(DataLoader(TEN, 4, rank=1, world_size=2)) == [4, 5, 6, 7, 9]


def test_batch_size_is_that_of_a_micro_batch_on_one_rank():
    loader = DataLoader(Numbers(48), 2, rank=5, world_size=6, replication=2, micro_batches=4, seed=0)
    assert (loader.planner.global_batch_size, len(loader), next(iter(loader)).tolist()) == (24, 8, [16, 17])


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        (Stream(), {}, TypeError, "iterable dataset.*map-style"),
        (TEN, {"sampler": [10]}, ValueError, "index 10, out of range"),
        (TEN, {"sampler": [0.5]}, TypeError, "integers"),
        (TEN, {"sampler": []}, ValueError, "empty"),
        (TEN, {"sampler": data.WeightedRandomSampler([1] * 11, 5)}, ValueError, "out of range"),
        (TEN, {"sampler": data.WeightedRandomSampler([1, -1], 5)}, ValueError, "weight 1 is -1"),
        (TEN, {"sampler": data.WeightedRandomSampler([0, 0], 5)}, ValueError, "add up to 0"),
        (TEN, {"sampler": [1], "shuffle": True}, ValueError, "excludes shuffle"),
        (TEN, {"batch_sampler": [[1]], "batch_size": 2}, ValueError, "excludes batch_size"),
        (TEN, {"batch_size": None, "drop_last": True}, ValueError, "excludes drop_last"),
        (TEN, {"batch_size": 0}, ValueError, "batch_size"),
        (TEN, {"sampler": data.DistributedSampler(TEN, 2, 0), "world_size": 1}, ValueError, "already gives the ranks"),
    ],
)
def test_what_cannot_be_planned_is_refused(dataset, options, error, message):
    with pytest.raises(error, match=message):
        DataLoader(dataset, **options)


def test_what_scripts_read_of_a_loader_is_there():
    options = {"batch_size": 4, "sampler": data.SubsetRandomSampler(range(7)), "num_workers": 1, "prefetch_factor": 3}
    ours, theirs = DataLoader(TEN, **options), data.DataLoader(TEN, **options)
    names = ["batch_size", "collate_fn", "dataset", "drop_last", "num_workers", "prefetch_factor", "timeout"]
    assert [getattr(ours, name) for name in names] == [getattr(theirs, name) for name in names]
    assert (len(ours.sampler), len(ours.batch_sampler), len(iter(ours))) == (7, 2, 2)
    ours.batch_sampler.sampler.set_epoch(3)
    assert ours.epoch == 3


def test_changes_that_would_be_ignored_are_refused():
    sampler = data.WeightedRandomSampler([1.0] * 10, 10)
    loader = DataLoader(TEN, 4, sampler=sampler)
    for name in ("collate_fn", "batch_size", "sampler"):
        with pytest.raises(ValueError, match=f"{name} cannot be changed"):
            setattr(loader, name, None)
    sampler.weights[0] = 0
    with pytest.raises(ValueError, match="weights or indices have changed"):
        iter(loader)


def test_leaving_a_resumed_position_by_starting_from_the_top_warns():
    loader = DataLoader(TEN, 2)
    loader.load_state_dict(loader.state_dict() | {"step": 2})
    next(iter(loader))
    with pytest.warns(UserWarning, match="leaves its resumed position"):
        assert epoch_of(loader) == list(range(10))


@pytest.mark.parametrize("make", [lambda: DataLoader(TEN, 2), lambda: make_loader(TEN, shuffle=False)])
def test_a_later_trainers_ranks_replace_an_earlier_ones(make):
    loader = make()
    session_of(loader).shard(0, 2)
    assert epoch_of(loader) == [0, 1, 4, 5, 8]
    session_of(loader).shard(0, 1)
    assert epoch_of(loader) == list(range(10))
