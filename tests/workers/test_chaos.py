"""Kills, pauses, seeks and resumes at random. CHAOS_KILLS=1000 makes it the long run."""

import contextlib
import json
import os
import random
import signal
import time

import psutil
import pytest

from planned_fetch import rng
from tests.datasets import Numbers, draw_from_all, frozen, make_loader, worker_processes

KILLS = int(os.environ.get("CHAOS_KILLS", "40"))
STEPS = 120


class Uneven(Numbers):
    """Samples of changing size that take a moment, so that kills land in reads, in packing and in between."""

    def __init__(self, uses_global_generators):
        super().__init__(150)
        self.uses_global_generators = uses_global_generators

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        time.sleep(0.001 * rng().random())
        sample = {"index": index, "epoch": self.epoch, "image": rng().random(3000), "bytes": rng().bytes(100 * index)}
        return sample | (draw_from_all() if self.uses_global_generators else {})


@pytest.mark.timeout(300 + KILLS)
@pytest.mark.parametrize("threads", [1, 3])
def test_every_batch_equals_the_quiet_runs(threads):
    dataset, dice = Uneven(threads == 1), random.Random(threads)
    reference = make_loader(dataset, 8)
    quiet = [frozen(batch) for _ in range(8) for batch in reference]
    kept, restarts, delivered, state = [], 0, 0, reference.state_dict() | {"step": 0, "epoch": 0}

    while restarts < KILLS:
        options = {"num_workers": dice.randint(1, 3), "prefetch_factor": dice.choice([None, 1, 4])}
        with make_loader(dataset, 8, threads_per_worker=threads, timeout=0.5, **options) as loader:
            loader.load_state_dict(json.loads(json.dumps(state)))
            expected_step = state["step"]
            for _ in range(dice.randint(1, 6)):
                for batch in loader:
                    assert (loader.last_plan.step, frozen(batch)) == (expected_step, quiet[expected_step])
                    kept = [*kept[-dice.randint(1, 30) :], (expected_step, batch)]
                    state, expected_step, delivered = loader.state_dict(), expected_step + 1, delivered + 1
                    disturb(dice)
                    if dice.random() < 0.05 or expected_step >= STEPS:
                        expected_step = dice.randrange(STEPS)
                        loader.seek(expected_step)
                        state = loader.state_dict()
                    if dice.random() < 0.05:
                        break
        restarts += loader.stats().restarts
        assert all(frozen(batch) == quiet[step] for step, batch in kept)
    print(f"{restarts} workers replaced, {delivered} batches compared")


def disturb(dice):
    chance, workers = dice.random(), worker_processes()
    if chance > 0.3 or not workers:
        return
    victim = dice.choice(workers)
    time.sleep(0.004 * dice.random())
    with contextlib.suppress(psutil.NoSuchProcess):
        if chance < 0.2:
            victim.kill()
            return
        victim.send_signal(signal.SIGSTOP)
        # A few stay stopped, for the timeout to find.
        if chance > 0.205:
            time.sleep(0.01 * dice.random())
            victim.send_signal(signal.SIGCONT)
