"""Workers that die or hang."""

import ctypes
import functools
import os
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from planned_fetch import FetchError, SampleKey
from planned_fetch.workers import scheduler
from planned_fetch.workers.process import main as worker_main
from planned_fetch.workers.process.wire import Channel
from planned_fetch.workers.tasks import Stage
from tests.datasets import (
    FORK,
    FORK_THREADS,
    FORKSERVER,
    INLINE,
    SPAWN,
    THREADS,
    Journal,
    OwnRandomness,
    frozen,
    make_loader,
    wait_until,
    worker_processes,
)
from tests.scripts import python_path, start_script
from tests.workers.test_epochs import hooks

RELEASE = threading.Event()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def leave():
    sys.exit(3)


def hang():
    RELEASE.wait()


def hang_holding_the_gil():
    ctypes.PyDLL(None).sleep(3600)
    hang_holding_the_gil()  # A signal ends the sleep.


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def die_while_replying():
    def send_half(channel):
        channel._socket.send(channel._unsent[: len(channel._unsent) // 2])
        kill()

    Channel._flush = send_half


def die_leaving_a_child():
    if os.fork() == 0:
        signal.alarm(20)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        hang()
    kill()


@pytest.fixture(autouse=True)
def release_threads():
    RELEASE.clear()
    yield
    RELEASE.set()


class Faulty(OwnRandomness):
    """Sample 9 meets a fault, the first `times` that it is read."""

    def __init__(self, fault, journal, times=1):
        super().__init__(24)
        self.fault, self.journal, self.times = fault, journal, times

    def __getitem__(self, index):
        if index == 9 and self.journal.claim("fault", self.times):
            self.fault()
        return super().__getitem__(index) | {"large": np.full(10_000, index)}


class FaultyInBulk(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def two_epochs(dataset, **options):
    with make_loader(dataset, shuffle=False, **options) as loader:
        return frozen([batch for _ in range(2) for batch in loader]), loader.stats().restarts


def quiet(kind, journal):
    return two_epochs(kind(None, journal, times=0))[0]


@pytest.mark.parametrize("execution", [FORK, FORK_THREADS])
@pytest.mark.parametrize("fault", [kill, segfault, leave, die_while_replying])
def test_a_dead_worker_is_replaced_with_one_log_line(fault, execution, journal, caplog):
    assert two_epochs(Faulty(fault, journal), **execution) == (quiet(Faulty, journal), 1)
    assert [bool(re.fullmatch(r"Worker \d .* starting another\.", r.message)) for r in caplog.records] == [True]


def test_so_is_one_whose_child_keeps_its_socket_open(journal):
    assert two_epochs(Faulty(die_leaving_a_child, journal), num_workers=2) == (quiet(Faulty, journal), 1)


@pytest.mark.parametrize("execution", [FORKSERVER, SPAWN])
def test_so_is_one_that_was_not_forked(execution, journal):
    assert two_epochs(Faulty(kill, journal), **execution) == (quiet(Faulty, journal), 1)


@pytest.mark.parametrize("execution", [FORK, FORK_THREADS])
@pytest.mark.parametrize("kind", [Faulty, FaultyInBulk])
def test_a_batch_read_with_care_is_the_same_batch(kind, execution, journal):
    # Persistent workers would read ahead into the next epoch, and might meet the second fault there.
    found = two_epochs(kind(kill, journal, times=2), persistent_workers=False, **execution)
    assert found == (quiet(kind, journal), 2)


def test_a_replacement_runs_the_hooks_too(journal, tmp_path):
    notes = Journal(tmp_path / "hooks")
    two_epochs(Faulty(kill, journal), num_workers=1, **hooks(notes))
    by_process = {}
    for name, process, number, *_ in notes.lines():
        by_process.setdefault(process, []).append((name, number))
    assert [calls[:3] for calls in by_process.values()] == [[("init", 0), ("first", 0), ("second", 0)]] * 2


@pytest.mark.parametrize("execution", [FORK, FORK_THREADS])
@pytest.mark.parametrize("kind", [Faulty, FaultyInBulk])
def test_a_sample_that_always_kills_is_named(kind, execution, journal):
    dataset = kind(segfault, journal, times=100)
    with make_loader(dataset, shuffle=False, persistent_workers=False, **execution) as loader:
        with pytest.raises(FetchError, match=r"(?s)SIGSEGV.*in segfault") as caught:
            list(loader)
        assert (caught.value.key, caught.value.step, loader.step) == (SampleKey(9), 2, 2)
        assert len(journal.lines()) <= 5
        loader.seek(3)
        assert len(list(loader)) == 3


@pytest.mark.parametrize(("option", "doing"), [("collate_fn", "collating"), ("worker_init_fn", "worker_init_fn")])
def test_other_code_that_always_kills_is_named(option, doing):
    loader = make_loader(OwnRandomness(4), num_workers=1, **{option: lambda _: kill()})
    with pytest.raises(FetchError, match=f"SIGKILL.*{doing}") as caught:
        list(loader)
    assert (caught.value.key, worker_processes()) == (None, [])


def test_workers_killed_while_idle_are_replaced():
    with make_loader(OwnRandomness(40), num_workers=2) as loader:
        first = list(loader)
        for worker in worker_processes():
            worker.kill()
        batches = first + [batch for _ in range(9) for batch in loader]
    expected = make_loader(OwnRandomness(40))
    assert (frozen(batches), loader.stats().restarts) == (frozen([b for _ in range(10) for b in expected]), 2)


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "from tests.datasets import *\nlist(make_loader(Numbers(4), num_workers=1, multiprocessing_context='spawn'))"
    )
    result = subprocess.run(
        [sys.executable, script], env=os.environ | {"PYTHONPATH": python_path()}, capture_output=True
    )
    assert b"FetchError: Worker 0 exited with code 1 while starting up" in result.stderr


@pytest.mark.parametrize(
    ("fault", "execution"),
    [
        (hang, *THREADS.values),
        (hang, *FORK_THREADS.values),
        (hang_holding_the_gil, *FORK.values),
        (freeze, *FORK.values),
    ],
)
def test_a_stuck_task_is_retried_after_the_timeout(fault, execution, journal):
    batches, restarts = two_epochs(Faulty(fault, journal), timeout=0.5, **execution)
    assert (batches, restarts > 0) == (quiet(Faulty, journal), True)


@pytest.mark.parametrize("execution", [THREADS, FORK, FORK_THREADS])
@pytest.mark.parametrize("kind", [Faulty, FaultyInBulk])
def test_a_sample_that_always_hangs_is_named_with_the_stack(kind, execution, journal):
    loader = make_loader(
        kind(hang, journal, times=100), shuffle=False, timeout=0.3, persistent_workers=False, **execution
    )
    with loader, pytest.raises(FetchError, match=r"(?s)timed out after 0\.3 s.*in hang") as caught:
        list(loader)
    assert (caught.value.key, caught.value.step, loader.step) == (SampleKey(9), 2, 2)


def serve():
    """It has the name of the function at which a worker's stack is cut."""
    wait_for_work()


def wait_for_work():
    """It has the name of the method that marks an idle thread."""
    hang()


@pytest.mark.parametrize("execution", [THREADS, FORK, FORK_THREADS])
def test_a_stack_has_all_of_the_stuck_read_but_no_idle_thread_or_trainers_frame(execution, journal):
    dataset = Faulty(serve, journal, times=100)
    loader = make_loader(dataset, shuffle=False, timeout=0.3, persistent_workers=False, **execution)
    with loader, pytest.raises(FetchError) as caught:
        list(loader)
    functions = re.findall(r"line \d+,? in (\w+)", str(caught.value))
    assert {"hang", "wait_for_work", "serve", "__getitem__"} <= set(functions)
    assert functions.count("_bootstrap_inner") == ("threads_per_worker" in execution)
    assert not [name for name in functions if name.startswith("test_")]


@pytest.mark.parametrize("execution", [FORK, FORK_THREADS])
def test_a_sample_is_not_blamed_for_workers_that_are_stopped_from_outside(execution, journal):
    batches, _ = two_epochs(Faulty(freeze, journal, times=4), timeout=0.3, persistent_workers=False, **execution)
    assert batches == quiet(Faulty, journal)


def test_workers_that_are_always_stopped_end_the_run_without_naming_a_sample(journal):
    loader = make_loader(Faulty(freeze, journal, times=100), shuffle=False, num_workers=1, timeout=0.2)
    with loader, pytest.raises(FetchError, match="stopped from outside") as caught:
        list(loader)
    assert caught.value.key is None


def test_the_time_for_which_the_whole_job_is_suspended_is_no_stall():
    script = """
        import os, signal, time

        def suspend_the_job(sample):
            time.sleep(0.5)
            os.killpg(0, signal.SIGSTOP)
            time.sleep(0.3)
            return sample

        with make_loader(Numbers(1), num_workers=1, transform=suspend_the_job, timeout=2) as loader:
            list(loader)
            print(loader.stats().restarts)
        """
    with start_script(script, start_new_session=True) as trainer:
        while os.waitid(os.P_PID, trainer.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED:
            time.sleep(2)
            os.killpg(trainer.pid, signal.SIGCONT)
        assert trainer.stdout.read() == "0\n"


def test_starting_up_does_not_count_against_the_timeout(caplog):
    with make_loader(OwnRandomness(4), num_workers=1, multiprocessing_context="spawn", timeout=0.3) as loader:
        assert len(list(loader)) == 1
    # Not the count of restarts, since on a busy machine any other stage may take that long.
    assert "starting up" not in caplog.text


def wait_for_a_line(journal):
    """One about this very wait: a busy machine makes others long too."""
    wait_until(lambda: "in wait_for_a_line" in journal.path.read_text())


@pytest.mark.parametrize("execution", [INLINE, THREADS, FORK, FORK_THREADS])
def test_without_a_timeout_a_long_wait_is_logged_and_goes_on(execution, journal, tmp_path, monkeypatch):
    log = Journal(tmp_path / "log")
    monkeypatch.setattr(scheduler, "LONG_WAIT_S", 0.3)
    monkeypatch.setattr(scheduler.logger, "warning", lambda text, *values: log.write(repr(text % values)))
    dataset = Faulty(functools.partial(wait_for_a_line, log), journal)
    assert two_epochs(dataset, **execution) == (quiet(Faulty, journal), 0)
    assert re.search(r"dataset_index=9, draw=0.*at step 2.*in wait_for_a_line", log.path.read_text())


def test_a_hang_in_a_step_that_was_sought_past_does_not_block_the_run(journal):
    with make_loader(Faulty(hang, journal), shuffle=False, num_workers=1, prefetch_factor=4, timeout=0.3) as loader:
        next(iter(loader))
        wait_until(journal.lines)
        loader.seek(4)
        assert [batch["index"][0] for batch in loader] == [16, 20]


def test_nor_does_it_for_long_without_a_timeout(journal, monkeypatch):
    monkeypatch.setattr(scheduler, "LONG_WAIT_S", 0.3)
    with make_loader(Faulty(hang, journal), shuffle=False, num_workers=1, prefetch_factor=4) as loader:
        next(iter(loader))
        wait_until(journal.lines)
        loader.seek(4)
        assert [batch["index"][0] for batch in loader] == [16, 20]


def unavailable():
    raise ConnectionError("503")


def test_pauses_between_retries_do_not_count_against_the_timeout(journal, caplog):
    loader = make_loader(Faulty(unavailable, journal, times=100), num_workers=1, timeout=0.5, io_retries=4)
    with loader, pytest.raises(FetchError, match="503"):
        list(loader)
    assert "pausing" not in caplog.text


def test_a_worker_that_never_starts_is_replaced_in_the_end(journal, monkeypatch):
    monkeypatch.setitem(scheduler._ALLOWANCES_S, Stage.STARTING, 1.0)
    monkeypatch.setattr(worker_main, "_keep_freed_memory", lambda: journal.claim("stuck") and hang())
    with make_loader(OwnRandomness(4), num_workers=1, timeout=0.3) as loader:
        assert (len(list(loader)), loader.stats().restarts > 0) == (1, True)
