"""Workers, their copies of the dataset, and the hooks around an epoch."""

import functools
import os
import threading

import pytest
import torch

from planned_fetch import FetchError, rng
from tests.datasets import (
    FORK,
    FORK_THREADS,
    FORKSERVER,
    QUICK_EXECUTIONS,
    SPAWN,
    Journaled,
    Numbers,
    make_loader,
    wait_until,
)


class KnowsEpoch(Numbers):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        at_first = self.epoch
        threading.Event().wait(0.002 * rng().random())  # Lets other threads overtake, if they are allowed to.
        return torch.tensor([at_first, self.epoch])


@pytest.mark.parametrize("execution", QUICK_EXECUTIONS)
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: torch.utils.data.Subset(dataset, range(9))])
def test_set_epoch_comes_before_that_epochs_samples_and_after_the_last_ones(execution, wrap):
    with make_loader(wrap(KnowsEpoch(10)), **execution) as loader:
        loader.seek(4)
        assert [torch.cat(list(loader)).unique().tolist() for _ in range(4)] == [[1], [2], [3], [4]]
        assert torch.stack(list(loader.fetch_samples(loader.planner.plan(0).keys).values())).unique() == 0
        assert torch.cat(list(loader)).unique() == 5


def mark_reset(dataset, epoch, generator):
    dataset.epoch += 1000


@pytest.mark.parametrize("threads", [1, 4])
def test_loaders_that_share_a_dataset_each_read_it_at_their_own_epoch(threads):
    dataset = KnowsEpoch(40)
    training = make_loader(dataset, threads_per_worker=threads, worker_reset_fn=mark_reset)
    validation = make_loader(torch.utils.data.Subset(dataset, range(8)), threads_per_worker=threads)
    validation.set_epoch(50)
    seen = [(batch.unique().item(), torch.cat(list(validation)).unique().item()) for batch in training]
    assert seen == [(1000, 50 + number) for number in range(10)]


class Grows(Numbers):
    def set_epoch(self, epoch):
        self.length = 8 + epoch


@pytest.mark.parametrize("execution", QUICK_EXECUTIONS)
def test_a_set_epoch_that_changes_the_length_is_an_error(execution):
    with make_loader(Grows(8), **execution) as loader:
        list(loader)
        with pytest.raises(FetchError, match=r"had 8 samples.*now has 9"):
            list(loader)


def test_workers_do_not_inherit_the_trainers_autocast():
    with make_loader(Numbers(4), num_workers=1, transform=lambda _: torch.eye(2) @ torch.eye(2)) as loader:
        with torch.autocast("cpu"):
            batch = next(iter(loader))
        assert batch.dtype == torch.float32


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
def test_nor_a_block_without_gradients(block):
    def modes(_):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    with make_loader(Numbers(4), num_workers=1, transform=modes, collate_fn=set) as loader, block():
        assert next(iter(loader)) == {(True, False)}


class DescribesWorker(Numbers):
    def __getitem__(self, index):
        info = torch.utils.data.get_worker_info()
        return info.id, info.num_workers, info.dataset is self, info.seed, torch.get_num_threads(), os.getpid()


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_get_worker_info_works(method):
    with make_loader(DescribesWorker(16), num_workers=2, collate_fn=set, multiprocessing_context=method) as loader:
        workers = sorted(set().union(*loader, *loader))
    assert [(*worker[:3], worker[4]) for worker in workers] == [(0, 2, True, 1), (1, 2, True, 1)]
    assert workers[0][3] != workers[1][3]
    assert torch.utils.data.get_worker_info() is None


@pytest.mark.parametrize("execution", [FORK, FORK_THREADS])
def test_the_next_epoch_is_read_before_it_is_asked_for(execution, journal):
    with make_loader(Journaled(8, journal), **execution) as loader:
        list(loader)
        wait_until(lambda: len(loader.dataset.reads()) >= 16)
        loader.set_epoch(1)
        assert loader.stats().bytes_in_flight > 0


class Offset(Numbers):
    offset = 0

    def __getitem__(self, index):
        return index + self.offset


@pytest.mark.parametrize(("persistent", "second_pass"), [(True, [0, 1]), (False, [100, 101])])
def test_only_workers_that_are_not_persistent_see_changes(persistent, second_pass):
    with make_loader(Offset(2), shuffle=False, num_workers=2, persistent_workers=persistent) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1]]
        loader.dataset.offset = 100
        assert [batch.tolist() for batch in loader] == [second_pass]


def note_start(journal, worker):
    journal.write("init", os.getpid(), worker)


def note_reset(journal, name, dataset, epoch, generator):
    journal.write(name, os.getpid(), epoch, generator.integers(10**9), type(dataset).__name__)


def hooks(journal):
    resets = [functools.partial(note_reset, journal, name) for name in ("first", "second")]
    return {"worker_init_fn": functools.partial(note_start, journal), "worker_reset_fn": resets}


@pytest.mark.parametrize("execution", [*QUICK_EXECUTIONS, FORKSERVER, SPAWN])
def test_hooks_run_in_order_in_every_worker_after_a_resume(execution, journal):
    with make_loader(Journaled(16, journal), persistent_workers=True, **hooks(journal), **execution) as loader:
        loader.load_state_dict(loader.state_dict() | {"step": 5, "epoch": 1})
        list(loader), list(loader)
    lines = journal.lines()
    processes = {line[1] for line in lines}
    assert len(processes) == execution.get("num_workers", 1)
    for process in processes:
        own = [line for line in lines if line[1] == process]
        if "num_workers" in execution:
            assert own.pop(0)[0] == "init"
        assert [[line[0], line[2]] for line in own[:2]] == [["first", 1], ["second", 1]]
        # A worker that has read further ahead may be closed between two hooks.
        resets = [(line[0], line[2]) for line in own if isinstance(line[0], str) and line[2] <= 2]
        assert resets == [(name, epoch) for _, epoch in sorted(set(resets[::2])) for name in ("first", "second")]
    draws = {(line[0], line[2], line[3], line[4]) for line in lines if line[0] in ("first", "second")}
    assert len(draws) == len({draw[:2] for draw in draws}) == len({draw[2] for draw in draws}) >= 4


def fail(*arguments):
    raise KeyError("no such handle")


@pytest.mark.parametrize(
    ("hook", "message"), [("worker_init_fn", "worker_init_fn"), ("worker_reset_fn", "worker_reset_fn")]
)
@pytest.mark.parametrize("execution", [FORK, FORK_THREADS])
def test_a_failing_hook_is_named(hook, message, execution):
    with (
        make_loader(Numbers(8), **{hook: fail}, **execution) as loader,
        pytest.raises(FetchError, match=message) as caught,
    ):
        list(loader)
    assert isinstance(caught.value.__cause__, KeyError)


def test_what_cannot_be_pickled_for_spawn_is_explained():
    loader = make_loader(Numbers(8), num_workers=1, multiprocessing_context="spawn", transform=lambda sample: sample)
    with pytest.raises(TypeError, match=r"can be pickled.*top level"):
        list(loader)


FORKED_FROM_HERE = {}


class NotForkSafe(Numbers):
    fork_safe = False

    def __getitem__(self, index):
        return bool(FORKED_FROM_HERE)


def test_a_dataset_that_is_not_fork_safe_is_not_forked(monkeypatch):
    monkeypatch.setitem(FORKED_FROM_HERE, "mark", True)
    with make_loader(torch.utils.data.Subset(NotForkSafe(4), [0]), num_workers=1) as loader:
        assert [batch.item() for batch in loader] == [False]
