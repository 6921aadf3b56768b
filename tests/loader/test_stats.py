import time

import attrs
import pytest

from tests.datasets import QUICK_EXECUTIONS, Numbers, make_loader


def test_a_new_loader_has_done_nothing():
    assert set(attrs.astuple(make_loader(Numbers(4), num_workers=2).stats())) == {0}


@pytest.mark.parametrize("execution", QUICK_EXECUTIONS)
def test_the_figures_agree_with_the_clock(execution):
    readers = execution.get("num_workers", 1) * execution.get("threads_per_worker", 1)
    with make_loader(Numbers(22), transform=lambda sample: time.sleep(0.01) or sample, **execution) as loader:
        started = time.perf_counter()
        for _ in loader:
            time.sleep(0.01)
        stats, elapsed_s = loader.stats(), time.perf_counter() - started
    # Only bounds that follow from the sleeps, which hold however slow the machine is.
    assert stats.samples == 22
    assert 22 / elapsed_s <= stats.samples_per_s <= 22 / 0.06
    assert 0.01 / elapsed_s <= stats.wait_fraction <= 1 - 0.06 / elapsed_s
    assert 0.22 / readers / elapsed_s <= stats.worker_utilization <= 1
