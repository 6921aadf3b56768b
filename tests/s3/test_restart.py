"""A server that goes away and comes back. It runs last, since the server then takes no writes for a while."""

import itertools

import pytest

from planned_fetch import PaimonWindows
from tests.datasets import UNFORKED
from tests.paimon_tables import write_multimodal
from tests.s3.test_paimon import FRAMES, WINDOWS, epoch_of, loader_of
from tests.sources.comparing import assert_same


@pytest.mark.filterwarnings("ignore:Each of the")
def test_a_restart_of_the_server_in_mid_epoch_gives_workers_the_same_batches(tmp_path, server, proxy, remote_table):
    local = PaimonWindows(write_multimodal(tmp_path, FRAMES, commits=3), **WINDOWS)
    remote = PaimonWindows(remote_table(), **WINDOWS)
    with loader_of(remote, num_workers=2, prefetch_factor=1, io_retries=0, **UNFORKED) as loader:
        batches = iter(loader)
        found = list(itertools.islice(batches, 4))
        server.kill()
        server.start()
        proxy.requests.clear()
        found += batches
    assert proxy.requests
    assert_same(found, epoch_of(local))
