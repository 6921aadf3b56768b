"""The trainer's signal handlers never run in a worker, and a signal that it handles never ends the run."""

import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

from tests.datasets import Numbers, make_loader, worker_processes
from tests.scripts import python_path

# It runs in a session of its own, so the signals to its group reach nothing else.
TRAINER = """
import multiprocessing, os, signal, sys

CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP} - CRASHES
TRAINER = int(os.environ.setdefault("TRAINER", str(os.getpid())))
method, moment = os.environ["CASE"].split()

def handle(number, _):
    if os.getpid() != TRAINER:
        os.write(1, b"a worker ran the handler of %d\\n" % number)

def install():
    for number in SIGNALS | {signal.SIGABRT}:
        signal.signal(number, handle)

def signal_the_group():
    for number in SIGNALS:
        os.killpg(TRAINER, number)

def is_first(name):
    try:
        os.mkdir(name)
    except FileExistsError:
        return False
    return True

class Samples:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index >= 12:
            signal_the_group()
        if index == 20 and is_first("aborted"):
            os.abort()
        return index

if moment == "early":
    install()
    if __name__ == "__mp_main__":
        signal_the_group()

if __name__ == "__main__":
    from planned_fetch import PlannedSampleLoader, Planner

    multiprocessing.set_forkserver_preload(["preloaded"])
    if moment == "early":
        os.register_at_fork(after_in_child=signal_the_group)
    planner = Planner(24, global_batch_size=4, shuffle=False)
    options = {"num_workers": 1, "prefetch_factor": 1, "multiprocessing_context": method}
    with PlannedSampleLoader(Samples(), planner, **options) as loader:
        found = next(iter(loader)).tolist()
        install()
        found += [index for batch in loader for index in batch.tolist()]
        assert found == list(range(24))
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
        print(loader.stats().restarts, "restarts")
"""
# What the fork server imports as it starts.
PRELOADED = """
import os, signal
if "early" in os.environ["CASE"]:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGRTMIN):
        os.killpg(int(os.environ["TRAINER"]), number)
import planned_fetch.workers.process.main
"""


def output_of(script, folder, **variables):
    (folder / "train.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": f"{python_path()}{os.pathsep}{folder}"} | variables
    options = {"cwd": folder, "env": environment, "start_new_session": True, "timeout": 200}
    result = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


# The abort costs one worker. A worker that is older than the handler of SIGTERM is replaced too.
@pytest.mark.parametrize(
    ("case", "restarts"),
    [("fork early", 1), ("spawn early", 1), ("forkserver early", 1), ("fork late", 2), ("forkserver late", 2)],
)
def test_signals_to_the_group_reach_only_the_trainers_handlers(case, restarts, tmp_path):
    (tmp_path / "preloaded.py").write_text(PRELOADED)
    assert output_of(TRAINER, tmp_path, CASE=case) == f"{restarts} restarts\n"


def test_workers_that_survive_sigterm_do_not_hold_up_the_exit(tmp_path):
    script = """
import atexit, multiprocessing.util, signal
from tests.datasets import Numbers, make_loader

signal.signal(signal.SIGTERM, lambda *_: None)
loader = make_loader(Numbers(40), num_workers=1)
next(iter(loader))
atexit.register(print, "ended")
multiprocessing.get_logger()  # After this, multiprocessing's exit function runs before the loader's.
"""
    assert output_of(script, tmp_path) == "ended\n"


def test_a_worker_does_not_wake_the_trainers_event_loop():
    def signal_itself(_):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.raise_signal(signal.SIGUSR1)

    reading_end, writing_end = os.pipe2(os.O_NONBLOCK)
    before = signal.set_wakeup_fd(writing_end)
    try:
        with make_loader(Numbers(4), num_workers=1, worker_init_fn=signal_itself) as loader:
            list(loader)
        # The trainer's own signals, such as SIGCHLD, may be there.
        os.write(writing_end, bytes(1))
        assert signal.SIGUSR1 not in os.read(reading_end, 100)
    finally:
        signal.set_wakeup_fd(before)
        os.close(reading_end)
        os.close(writing_end)


@pytest.fixture
def install():
    """A `signal.signal` that is undone after the test."""
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


def in_a_worker(function):
    with make_loader(Numbers(1), num_workers=1, transform=lambda _: function(), collate_fn=list) as loader:
        return next(iter(loader))[0]


def end_a_subprocess(number):
    with subprocess.Popen(["sleep", "20"]) as process:
        process.send_signal(number)
    return process.returncode


@pytest.mark.parametrize("handler", [signal.SIG_DFL, lambda *_: None], ids=["default", "handled"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, signal.SIGPROF])
def test_a_datasets_subprocesses_get_their_signals(number, handler, install):
    install(number, handler)
    assert in_a_worker(functools.partial(end_a_subprocess, number)) == -number


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_ctrl_c_and_preemption_do_not_end_a_datasets_subprocess(number, install):
    install(number, lambda *_: None)
    command = ["sh", "-c", f"kill -{number:d} $$; echo whole"]
    assert in_a_worker(lambda: subprocess.check_output(command)) == b"whole\n"


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGALRM])
def test_a_signal_does_not_fail_a_system_call_in_c(number, install):
    def read_while_signalled():
        reading_end, writing_end = os.pipe()

        def signal_and_write():
            for _ in range(10):
                time.sleep(0.01)
                signal.pthread_kill(threading.main_thread().ident, number)
            os.write(writing_end, b".")

        threading.Thread(target=signal_and_write).start()
        return ctypes.CDLL(None).read(reading_end, ctypes.create_string_buffer(1), 1)

    install(number, lambda *_: None)
    assert in_a_worker(read_while_signalled) == 1


def time_out(*_):
    raise TimeoutError


def times_out(*actions):
    try:
        for action in actions:
            action()
    except TimeoutError:
        return True
    return False


def read_forever():
    os.read(os.pipe()[0], 1)


def compute_forever():
    while True:
        pass


@pytest.mark.parametrize(
    ("number", "arm", "wait"),
    [
        (signal.SIGALRM, lambda: signal.alarm(1), read_forever),
        (signal.SIGALRM, lambda: signal.setitimer(signal.ITIMER_REAL, 0.01), read_forever),
        (signal.SIGALRM, lambda: signal.raise_signal(signal.SIGALRM), read_forever),
        (signal.SIGPROF, lambda: signal.setitimer(signal.ITIMER_PROF, 0.01), compute_forever),
    ],
)
def test_a_timeout_of_the_datasets_own_keeps_its_inherited_handler(number, arm, wait, install):
    install(number, time_out)
    assert in_a_worker(lambda: times_out(arm, wait))


def expire_under_another_handler():
    inherited = signal.signal(signal.SIGALRM, time_out)
    times_out(lambda: signal.setitimer(signal.ITIMER_REAL, 0.01), read_forever)
    signal.signal(signal.SIGALRM, inherited)


@pytest.mark.parametrize(
    "earlier",
    [
        pytest.param(lambda: None, id="never armed"),
        pytest.param(lambda: signal.alarm(1000), id="still running"),
        pytest.param(lambda: (signal.alarm(1000), signal.alarm(0)), id="cancelled"),
        pytest.param(lambda: times_out(lambda: signal.raise_signal(signal.SIGALRM)), id="over"),
        expire_under_another_handler,
    ],
)
def test_an_alarm_from_outside_runs_no_inherited_handler_and_says_so_once(earlier, install, capfd):
    def send_from_outside():
        subprocess.run(["sh", "-c", f"kill -ALRM {os.getpid()}"], check=True)

    install(signal.SIGALRM, time_out)
    assert not in_a_worker(lambda: times_out(earlier, send_from_outside, send_from_outside))
    assert capfd.readouterr().err.count("install it in worker_init_fn") == 1


def test_sigterm_ends_a_worker_if_the_trainer_does_not_handle_it():
    with make_loader(Numbers(40), shuffle=False, num_workers=1, prefetch_factor=1) as loader:
        batches = [next(iter(loader))]
        worker_processes()[0].terminate()
        assert (torch.cat([*batches, *loader]).tolist(), loader.stats().restarts) == (list(range(40)), 1)


def exit_with_the_count_of_blocked_signals():
    sys.exit(len(signal.pthread_sigmask(signal.SIG_BLOCK, ())))


def test_the_users_own_forkserver_processes_get_their_signals():
    with make_loader(Numbers(4), num_workers=1, multiprocessing_context="forkserver") as loader:
        list(loader)
    process = multiprocessing.get_context("forkserver").Process(target=exit_with_the_count_of_blocked_signals)
    process.start()
    process.join()
    assert process.exitcode == 0
