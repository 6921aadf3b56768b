"""The drop-in beside torch's loader. What differs on purpose is at the end, and in the migration guide's table."""

import collections
import random
import types
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch.utils import data

from planned_fetch import DataLoader, FetchError
from tests.datasets import Numbers, frozen
from tests.workers.test_batches import BIG, COLLATABLE, UNCOLLATABLE, Box, Pair, Tagged

LENGTH = 7
pytestmark = pytest.mark.filterwarnings("ignore:::torch")


def read_only(array):
    array.flags.writeable = False
    return array


def twice(value):
    return {"input_ids": value, "labels": value}


SAMPLES = {
    **COLLATABLE,
    **UNCOLLATABLE,
    "read-only": lambda i: (read_only(np.full(3, i)), read_only(np.full(BIG, i)), read_only(np.array(["a"]))),
    "fortran": lambda i: [np.asfortranarray(np.full((size, 3), i)) for size in (2, BIG)],
    "one value twice": lambda i: [twice(torch.full((size,), i)) for size in (2, BIG)],
    "gradient": lambda i: torch.full((2,), float(i), requires_grad=True),
    "parameter": lambda i: torch.nn.Parameter(torch.full((2,), float(i)), requires_grad=False),
    "sparse": lambda i: torch.eye(2).mul(i).to_sparse(),
    "expanded": lambda i: [torch.tensor([i]).expand(size, 2) for size in (2, BIG)],
    "channels last, in four dimensions": lambda i: torch.full((2, 3, 4, 5), i).to(memory_format=torch.channels_last),
    "small subclass": lambda i: torch.full((2,), i).as_subclass(Tagged),
    "other mappings": lambda i: [collections.UserDict(a=i), collections.defaultdict(list, a=i)],
    "other sequences": lambda i: [range(i, i + 2), collections.deque([i, 2.0]), Pair(i, Pair(1.0, "a"))],
    "beyond int64": lambda i: 2**63 + i,
    "bools and ints": lambda i: [True, 2][i % 2],
    "keys change": lambda i: {"a": i} if i % 2 else {"a": i, "b": np.ones(BIG)},
    "lengths change": lambda i: [i] * (1 + i % 2),
    "tuples change": lambda i: (np.ones(BIG),) * (1 + i % 2),
    "masked": lambda i: np.ma.masked_less(np.arange(3), i),
    "namespace": lambda i: types.SimpleNamespace(x=torch.full((BIG,), i)),
    "fails": lambda i: 1 // (i - 5),
}


class Plain(Numbers):
    def __init__(self, make):
        super().__init__(LENGTH)
        self.make = make

    def __getitem__(self, index):
        return self.make(int(index))


class Bulk(Plain):
    """Its two methods disagree, so the samples show which was called."""

    def __getitems__(self, indices):
        return [self.make(LENGTH - 1 - int(index)) for index in indices]


class Overriding(Bulk):
    def __getitem__(self, index):
        return self.make((int(index) + 2) % LENGTH)


class BulkSwitchedOff(Bulk):
    __getitems__ = None


class OwnSubset(data.Subset):
    def __getitem__(self, index):
        return self.dataset[self.indices[-1 - index]]

    def __getitems__(self, indices):
        return [self.dataset[self.indices[index]] for index in indices]


class OwnConcat(data.ConcatDataset):
    def __getitem__(self, index):
        return super().__getitem__(-1 - index)


def random_dataset(chance, make, depth):
    if depth == 0:
        return chance.choice([Plain, Plain, Bulk, Overriding, BulkSwitchedOff])(make)
    inner, other = (random_dataset(chance, make, chance.randrange(depth)) for _ in range(2))
    indices = [chance.randrange(-LENGTH, LENGTH) for _ in range(LENGTH)]
    halves = [data.Subset(inner, range(3)), data.Subset(other, range(3, LENGTH))]
    return chance.choice([
        data.Subset(inner, chance.choice([list, np.array, torch.tensor])(indices)),
        OwnSubset(inner, indices),
        data.ConcatDataset(halves),
        data.ConcatDataset([inner]),
        OwnConcat(halves),
        data.StackDataset(inner, other),
        data.StackDataset(first=inner, second=other),
    ])  # fmt: skip


def random_options(chance, dataset):
    order = chance.choice([
        None,
        data.SequentialSampler(range(5)),
        [chance.randrange(LENGTH) for _ in range(6)],
        range(LENGTH - 1, 0, -2),
        data.DistributedSampler(dataset, 1, 0, shuffle=False),
    ])  # fmt: skip
    size, drop_last = chance.choice([1, 2, 3, 4]), chance.random() < 0.3
    batching = chance.choice([
        {"sampler": order, "batch_size": None},
        {"sampler": order, "batch_size": min(size, 3), "drop_last": drop_last},
        {"sampler": order, "batch_size": size},
        {"batch_sampler": data.BatchSampler(order or range(LENGTH), min(size, 3), drop_last)},
    ])  # fmt: skip
    workers = chance.choice([{}, {}, {}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}])
    return batching | workers | {"collate_fn": chance.choice([None, None, Box, data.default_collate])}


def observed(batch, with_strides):
    """Types, values and flags, and which of the tensors are one and the same."""
    numbers = {}

    def visit(value):
        if isinstance(value, torch.Tensor):
            flags = value.requires_grad, value.layout, value.is_inference(), numbers.setdefault(id(value), len(numbers))
            return flags, with_strides and not value.is_sparse and value.is_contiguous(), frozen(value.to_dense())
        if isinstance(value, np.ndarray):
            return value.flags.writeable, with_strides and value.flags.f_contiguous, frozen(value)
        if isinstance(value, Box | types.SimpleNamespace):
            return type(value), visit(vars(value))
        if isinstance(value, Mapping):
            return type(value), [(key, visit(item)) for key, item in value.items()]
        if isinstance(value, list | tuple | collections.deque):
            return type(value), [visit(item) for item in value]
        return type(value), value

    return visit(batch)


def outcome(kind, dataset, options, with_strides):
    """The length, two passes, and the type of the error that ended them."""
    loader, found, batches = kind(dataset, **options), [], None
    try:
        for _ in range(2):
            found.append(len(loader))
            batches = iter(loader)
            found.extend(observed(batch, with_strides) for batch in batches)
    except FetchError as error:
        found.append(type(error.__cause__))
    except Exception as error:
        found.append(type(error))
    if kind is DataLoader:
        loader.close()
    elif batches is not None and options.get("num_workers"):
        # After an error, the garbage collector would do this, and wait five seconds for each worker.
        batches._shutdown_workers()
    return found


# A worker of torch's refuses to stack these, or hangs as it sends them.
NOT_FOR_WORKERS = ("gradient", "sparse")
# It drops a conjugation, casts to the first sample's dtype, and changes the byte order. Ours give what no workers give.
CHANGED_BY_TORCHS_WORKERS = ("tensors", "large, dtype changes", "records")
# Ours are dense, where torch's may keep the strides of a view.
WITH_OTHER_STRIDES = ("strided arrays", "expanded", "channels last, in four dimensions")


def assert_alike(name, dataset, options):
    no_workers = options | {"num_workers": 0, "persistent_workers": False}
    ours = no_workers if name in NOT_FOR_WORKERS else options
    theirs = no_workers if name in NOT_FOR_WORKERS + CHANGED_BY_TORCHS_WORKERS else options
    with_strides = name not in WITH_OTHER_STRIDES
    assert outcome(DataLoader, dataset, ours, with_strides) == outcome(data.DataLoader, dataset, theirs, with_strides)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_kind_of_sample_arrives_as_under_torch(name):
    worker = {"num_workers": 1, "persistent_workers": True}
    for options in ({"batch_size": 4}, {"batch_size": None}, {"batch_size": 4} | worker, {"collate_fn": Box} | worker):
        assert_alike(name, Plain(SAMPLES[name]), options)


@pytest.mark.parametrize("seed", range(120))
def test_random_wrappers_and_options_give_torchs_batches(seed):
    chance = random.Random(seed)
    name = chance.choice(["int", chance.choice(list(SAMPLES))])
    dataset = random_dataset(chance, SAMPLES[name], chance.randrange(4))
    assert_alike(name, dataset, random_options(chance, dataset))


class Columnar(Numbers):
    def __getitems__(self, indices):
        return {"x": torch.tensor(indices)}


@pytest.mark.parametrize("dataset", [Columnar(4), data.Subset(Columnar(4), [3, 1]), data.ConcatDataset([Columnar(4)])])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_ready_batch_reaches_the_collate_fn_only_where_it_does_under_torch(dataset, batch_size):
    assert_alike("int", dataset, {"batch_size": batch_size, "collate_fn": Box})


class WorkerSeed(Numbers):
    def __getitem__(self, index):
        return self.seed


def keep_seed(number):
    info = data.get_worker_info()
    assert (info.id, info.seed) == (number, torch.initial_seed())
    info.dataset.seed = info.seed


def test_workers_get_other_seeds_in_each_epoch_and_after_a_restart():
    def seeds(rank=0, epochs=(0,), step=None):
        loader = DataLoader(WorkerSeed(8), num_workers=2, worker_init_fn=keep_seed, seed=1, rank=rank, world_size=2)
        for epoch in epochs:
            loader.set_epoch(epoch)
            if step is not None:
                loader.seek(step)
            yield set(torch.cat(list(loader)).tolist())

    first, second, sixth = seeds(epochs=[0, 1, 5])
    assert list(seeds(epochs=[5])) == [sixth]
    assert len(first.union(second, sixth, *seeds(rank=1), *seeds(step=2))) == 10


def test_workers_get_other_seeds_when_a_pass_starts_from_the_top_again():
    loader = DataLoader(WorkerSeed(8), num_workers=1, worker_init_fn=keep_seed)
    assert len({int(next(iter(loader))) for _ in range(3)}) == 3


@pytest.mark.parametrize("measure", [len, list, lambda loader: len(loader.sampler), lambda own: len(own.batch_sampler)])
def test_a_dataset_that_has_grown_is_refused_wherever_its_length_counts(measure):
    samples = [0, 1, 2]
    loader = DataLoader(samples)
    samples.append(3)
    with pytest.raises(ValueError, match=r"had 3 samples .* now has 4"):
        measure(loader)


@pytest.mark.parametrize("measure", [len, iter])
@pytest.mark.parametrize(
    ("sampler", "change"),
    [
        (lambda: [0, 1], lambda batches: batches.sampler.append(2)),
        (lambda: [0, 1], lambda batches: setattr(batches, "batch_size", 1)),
        (lambda: [0, 1], lambda batches: setattr(batches, "sampler", [1, 0])),
        (lambda: data.DistributedSampler(range(4), 2, 0), lambda batches: setattr(batches.sampler, "seed", 1)),
    ],
)
def test_a_sampler_that_has_changed_is_refused(sampler, change, measure):
    batches = data.BatchSampler(sampler(), 2, drop_last=False)
    loader = DataLoader(range(4), batch_sampler=batches)
    change(batches)
    with pytest.raises(ValueError, match="changed since the DataLoader was made"):
        measure(loader)


def test_the_batch_sampler_has_torchs_settings():
    ours, theirs = (kind(range(9), 4, drop_last=True).batch_sampler for kind in (DataLoader, data.DataLoader))
    assert (ours.batch_size, ours.drop_last, len(ours)) == (theirs.batch_size, theirs.drop_last, len(theirs))


class Described(Numbers):
    def __getitem__(self, index):
        return f"{type(index).__name__} {index}"


class Forwarding(Described):
    def __getattr__(self, name):
        return getattr(Bulk(lambda index: "passed by"), name)


class Filtering(Numbers):
    def __getitems__(self, indices):
        return indices[:1]


class Stopping(Numbers):
    def __getitem__(self, index):
        return next(iter([0][index:]))


@pytest.mark.parametrize(
    ("dataset", "options", "ours", "theirs"),
    [
        (data.Subset(Described(2), torch.tensor([1])), {}, [["int 1"]], [["Tensor 1"]]),
        (Described(2), {"sampler": [-1]}, [["int 1"]], [["int -1"]]),
        (Forwarding(1), {}, [["int 0"]], [["passed by"]]),
        (Filtering(2), {"batch_size": 2}, TypeError, [[0]]),
        (Stopping(2), {}, StopIteration, [[0]]),
    ],
)
def test_what_the_migration_guide_says_differs(dataset, options, ours, theirs):
    assert [list(batch) for batch in data.DataLoader(dataset, **options)] == theirs
    try:
        found = [list(batch) for batch in DataLoader(dataset, **options)]
    except FetchError as error:
        found = type(error.__cause__)
    assert found == ours
