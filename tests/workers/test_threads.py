import random
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image

from planned_fetch.workers.local import ThreadExecutor
from planned_fetch.workers.seeding import GlobalStates
from tests.datasets import AllRandomness, Journaled, Numbers, OwnRandomness, frozen, make_loader, wait_until
from tests.workers.test_epochs import KnowsEpoch


class Meeting(Numbers):
    """No sample can be read unless eight are read at once."""

    barrier = threading.Barrier(8, timeout=60)

    def __getitem__(self, index):
        self.barrier.wait()
        return index


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("batch_size", [2, 8, 16])
def test_samples_are_read_at_once_within_and_across_steps(batch_size, num_workers):
    options = {"num_workers": num_workers, "threads_per_worker": 8, "persistent_workers": False}
    with make_loader(Meeting(32), batch_size, shuffle=False, **options) as loader:
        assert torch.cat(list(loader)).tolist() == list(range(32))


class OneStraggler(Journaled):
    """Sample 9 ends only after 50 of the samples behind it, many more than the first window holds."""

    def __getitem__(self, index):
        if index == 9:
            wait_until(lambda: sum(other > 9 for other in self.reads()) >= 50)
        return super().__getitem__(index)


@pytest.mark.parametrize(("num_workers", "threads"), [(0, 2), (1, 2), (2, 1), (2, 2)])
def test_one_slow_sample_does_not_idle_the_others(num_workers, threads, journal):
    with make_loader(
        OneStraggler(200, journal), shuffle=False, num_workers=num_workers, threads_per_worker=threads
    ) as loader:
        assert torch.cat(list(loader)).tolist() == list(range(200))


def test_threads_read_ahead_of_the_trainer(journal):
    with make_loader(Journaled(100, journal), threads_per_worker=2) as loader:
        next(iter(loader))
        wait_until(lambda: len(loader.dataset.reads()) >= 12)
        assert loader.step == 1


def test_threads_leave_the_users_dataset_at_the_current_epoch():
    with make_loader(KnowsEpoch(8), threads_per_worker=4) as loader:
        assert len(list(loader)) == 2
        assert (loader.dataset.epoch, loader.stats().bytes_in_flight) == (0, 0)


def test_global_generators_in_a_workers_threads_get_one_warning():
    with make_loader(AllRandomness(40), num_workers=2, threads_per_worker=2) as loader:
        with pytest.warns(UserWarning, match=r"global random generators.*rng\(\)") as caught:
            assert len(list(loader)) == 10
        assert len([w for w in caught if "generators" in str(w.message)]) == 1


def test_draws_between_two_waits_are_refused_too(monkeypatch):
    poll = ThreadExecutor.poll
    monkeypatch.setattr(ThreadExecutor, "poll", lambda self, timeout_s: (poll(self, timeout_s), time.sleep(0.05))[0])
    loader = make_loader(Numbers(40), threads_per_worker=2, transform=lambda _: random.random())
    with pytest.raises(RuntimeError, match="global random generators"):
        next(iter(loader))


@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: torch.rand(1)])
def test_global_generators_in_the_trainers_process_are_refused_and_restored(draw):
    loader, before = make_loader(Numbers(40), threads_per_worker=2, transform=lambda _: draw()), GlobalStates()
    with pytest.raises(RuntimeError, match=r"global random generators.*rng\(\)"):
        next(iter(loader))
    assert (before.have_moved(), loader.step) == (False, 0)


def test_the_trainer_may_draw_while_threads_read():
    def train(**options):
        torch.manual_seed(0)
        with make_loader(OwnRandomness(200), **options) as loader:
            return frozen([(batch, torch.rand(3)) for batch in loader])

    assert train(threads_per_worker=4) == train()


def test_a_draw_by_some_other_thread_is_not_blamed_on_the_dataset():
    bystander = threading.Thread(target=random.random)

    def while_the_bystander_draws(sample):
        if sample == 0 and bystander.ident is None:
            bystander.start()
            bystander.join()
        return sample

    with make_loader(Numbers(40), shuffle=False, threads_per_worker=2, transform=while_the_bystander_draws) as loader:
        assert torch.cat(list(loader)).tolist() == list(range(40))


@pytest.mark.parametrize("make", [lambda _: Image.new("RGB", (200, 200)), lambda _: torch.eye(200).to_sparse()])
def test_images_and_sparse_tensors_count_towards_the_byte_bound(make):
    with make_loader(Numbers(40), 1, threads_per_worker=2, transform=make, collate_fn=list) as loader:
        next(iter(loader))
        assert loader.stats().bytes_in_flight >= 3 * 200 * 200
