"""The loader's fast paths are taken. Batches are the same without them, so these tests count calls and copies."""

import collections
import contextlib
import itertools
import os
import pickletools
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

import planned_fetch
from planned_fetch import ParquetRows, Planner, SampleKey, Source, rng
from planned_fetch.collate import Prestacker
from planned_fetch.loader.prefetch import Depth
from planned_fetch.workers import scheduler
from planned_fetch.workers.process.arena import Leases, Slots
from planned_fetch.workers.process.wire import Channel, Packer, SharedPayload
from tests.datasets import Numbers, make_loader
from tests.sources.parquet_files import write

PACKAGE = os.path.dirname(planned_fetch.__file__) + os.sep


@contextlib.contextmanager
def calls():
    """Count the calls on this thread, by function name and by the package's file."""
    names, files = collections.Counter(), collections.Counter()

    def count(frame, event, function):
        if event == "c_call":
            names[function.__name__] += 1
        elif event == "call":
            names[frame.f_code.co_name] += 1
            if frame.f_code.co_filename.startswith(PACKAGE):
                files[frame.f_code.co_filename.removeprefix(PACKAGE)] += 1

    sys.setprofile(count)
    try:
        yield names, files
    finally:
        sys.setprofile(None)


def spy(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


def count_batches(dataset, batch_size=4, **options):
    with make_loader(dataset, batch_size, persistent_workers=False, **options) as loader:
        return sum(1 for _ in loader)


class Rows(Source):
    def __init__(self, length, is_in_memory=False):
        self.length, self.in_memory, self.reads = length, is_in_memory, 0

    def __len__(self):
        return self.length

    def read(self, indices):
        self.reads += 1
        return [{"id": index} for index in indices.tolist()]

    def is_in_memory(self):
        return self.in_memory


# Many batches at once.


@pytest.mark.parametrize(("is_in_memory", "reads"), [(True, range(1, 9)), (False, [200])])
def test_a_source_in_memory_is_read_many_batches_at_a_time(is_in_memory, reads):
    source = Rows(800, is_in_memory)
    assert count_batches(source) == 200
    assert source.reads in reads


def test_batches_are_planned_together_without_workers():
    with spy(Planner, "plan") as plan:
        assert count_batches(Numbers(800)) == 200
    assert 0 < plan.call_count <= 10


@pytest.fixture
def quick_tasks(monkeypatch):
    """Tasks count as quick, and the depth is at its ceiling, however busy the machine is."""
    refill = Depth.refill_range
    monkeypatch.setattr(scheduler, "_QUICK_TASK_S", 100.0)
    monkeypatch.setattr(Depth, "refill_range", lambda depth, *rest: (depth.deepen(100, 4), refill(depth, *rest))[1])


@pytest.mark.usefixtures("quick_tasks")
def test_quick_batches_are_planned_together_for_workers():
    with spy(Planner, "plan") as plan:
        assert count_batches(Numbers(800), num_workers=1) == 200
    assert 0 < plan.call_count <= 40


@pytest.mark.usefixtures("quick_tasks")
def test_quick_tasks_are_sent_several_to_a_message():
    with spy(Channel, "send") as send:
        assert count_batches(Numbers(800), num_workers=1) == 200
    assert 0 < send.call_count <= 40


# Collating.


class CountingLiveArrays(Numbers):
    """Each sample tells how many of the earlier samples' arrays still exist."""

    def __init__(self, length, make):
        super().__init__(length)
        self.make, self.made = make, []

    def __getitem__(self, index):
        alive = sum(array() is not None for array in self.made)
        self.made.append(weakref.ref(image := self.make((128, 128))))
        return {"image": image, "alive": alive}


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_a_large_array_is_stacked_and_freed_before_the_next_is_read(make, num_workers):
    with make_loader(CountingLiveArrays(16, make), 16, num_workers=num_workers) as loader:
        assert next(iter(loader))["alive"].tolist() == [0] * 16


@pytest.mark.parametrize("value", [1, 0.5, np.zeros(3), torch.zeros(3)], ids=lambda value: type(value).__name__)
def test_plain_values_are_collated_without_torchs_slower_functions(value):
    slower = {"collate_int_fn", "collate_float_fn", "collate_numpy_array_fn", "collate_tensor_fn"}
    with calls() as (names, _):
        torch.utils.data.default_collate([value])
    assert slower & names.keys(), "These must be torch's names, or this test shows nothing."
    with calls() as (names, _):
        assert count_batches(Numbers(8), transform=lambda _: value) == 2
    assert not slower & names.keys()


# From a worker to the trainer.


@pytest.fixture
def leased(monkeypatch):
    """The address of each slot that the trainer has viewed."""
    addresses, lease = [], Leases.lease

    def note(*arguments):
        addresses.append((array := lease(*arguments)).ctypes.data)
        return array

    monkeypatch.setattr(Leases, "lease", note)
    return addresses


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("length", [1000, 20_000], ids=["collated", "prestacked"])
@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_a_batch_is_made_in_the_arena_and_not_copied_again(make, length, threads, leased, journal, monkeypatch):
    take, pack = Slots.take, Packer.pack
    monkeypatch.setattr(Slots, "take", lambda *arguments: (journal.write("take"), take(*arguments))[1])
    monkeypatch.setattr(Packer, "pack", lambda *arguments: (journal.write("pack"), pack(*arguments))[1])
    options = {"num_workers": 1, "threads_per_worker": threads, "persistent_workers": False}
    with make_loader(Numbers(16), 16, transform=lambda _: make(length), **options) as loader:
        assert [batch.data_ptr() for batch in loader] == leased
    assert journal.lines() == [["take"], ["pack"]]


def test_a_few_slots_serve_all_batches(leased):
    assert count_batches(Numbers(100), 1, transform=lambda _: np.zeros(10_000), num_workers=1, prefetch_factor=2) == 100
    assert (len(leased), len(set(leased)) <= 5) == (100, True)


def pickle_that_arrives(receive):
    with spy(SharedPayload, "open") as opened:
        receive()
    return opened.call_args.args[0].stream


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
@pytest.mark.parametrize("wrap", [lambda leaf: leaf, lambda leaf: {"pair": (leaf, 1)}], ids=["bare", "nested"])
def test_uncollated_samples_travel_as_columns(make, wrap):
    with make_loader(Numbers(100), transform=lambda _: wrap(make(3)), num_workers=1) as loader:
        stream = pickle_that_arrives(lambda: loader.fetch_samples(list(map(SampleKey, range(100)))))
    assert 0 < sum(operation.name == "REDUCE" for operation, *_ in pickletools.genops(stream)) <= 4


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_a_small_array_or_tensor_is_rebuilt_by_one_call_and_takes_no_slot(make, leased):
    with make_loader(Numbers(4), collate_fn=lambda _: make(3), num_workers=1) as loader:
        stream = pickle_that_arrives(lambda: next(iter(loader)))
    assert sum(operation.name == "REDUCE" for operation, *_ in pickletools.genops(stream)) == 1
    assert leased == []


# Randomness.


@pytest.mark.parametrize(("options", "saved", "seeded"), [({}, 0, 0), ({"transform": dict}, 5, 20)])
def test_generators_are_saved_and_seeded_only_for_the_users_code(options, saved, seeded):
    with calls() as (names, _):
        assert count_batches(Rows(20), **options) == 5
    # With NumPy 1, the one call for its generator's state is seen too.
    numpy_calls = 1 if saved and np.__version__.startswith("1.") else 0
    assert (names["get_state"], names["manual_seed"]) == (saved + numpy_calls, seeded)


def test_seeds_are_computed_for_many_batches_at_once():
    with calls() as (names, _):
        assert count_batches(Numbers(800)) == 200
    assert 0 < names["hash_keys"] <= 10


def test_only_the_named_generators_are_seeded_and_restored():
    with calls() as (names, _):
        assert count_batches(Numbers(20), seed_globals=("torch",)) == 5
    assert (names["manual_seed"], names["set_state"], names["setstate"], names["equal"]) == (20, 5, 0, 0)


def test_the_states_of_python_and_numpy_are_copied_only_when_the_trainer_has_drawn():
    with calls() as (names, _):
        assert count_batches(Numbers(80)) == 20
    assert names["getstate"] == 2  # Python's method, and the one in C that it calls.


def test_a_sample_costs_two_calls_of_our_functions():
    def count(batch_size):
        batches = iter(make_loader(Numbers(100 * batch_size), batch_size))
        collections.deque(itertools.islice(batches, 20), maxlen=0)
        with calls() as (_, files):
            next(batches)
        return files.total()

    # A slow sample, which is noted by its key, costs a few more.
    assert (count(300) - count(100)) / 200 == pytest.approx(2, abs=0.4)


def test_small_samples_are_not_searched_for_large_arrays_in_every_batch():
    with spy(Prestacker, "place") as place:
        assert count_batches(Numbers(400), transform=lambda _: np.zeros(2048)) == 100
    assert place.call_count == 2


def test_a_generator_is_made_only_for_a_sample_that_asks_for_it(monkeypatch):
    monkeypatch.setattr(np.random, "PCG64", made := mock.Mock(side_effect=np.random.PCG64))
    assert (
        count_batches(Numbers(20), transform=lambda index: rng().random() + rng().random() if index < 3 else 0.0) == 5
    )
    assert made.call_count == 3


# The length of the path.


def table_in_memory(folder):
    table = ParquetRows(write(folder / "rows.parquet", {"id": range(40_000)}, row_group_size=10_000))
    table[:]
    return table


@pytest.mark.parametrize(
    "make", [lambda _: Numbers(40_000), lambda _: Rows(40_000), table_in_memory], ids=["dataset", "source", "table"]
)
def test_a_steady_batch_without_workers_runs_code_in_at_most_18_files(make, tmp_path):
    batches = iter(make_loader(make(tmp_path), 64))
    collections.deque(itertools.islice(batches, 100), maxlen=0)
    each = []
    for _ in range(300):
        with calls() as (_, files):
            next(batches)
        each.append(sorted(files))
    # One batch in 64 or fewer also plans those that follow it, or reads them, and so runs more.
    longer = [files for files in each if len(files) > 18]
    assert all(each)
    assert len(longer) <= 10, longer[0]
