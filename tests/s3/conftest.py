import uuid

import pytest

from tests.s3.proxy import Proxy
from tests.s3.server import HOW_TO_INSTALL, Server, find_weed


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    if find_weed() is None:
        pytest.skip(HOW_TO_INSTALL)
    with Server(tmp_path_factory.mktemp("seaweedfs")) as running:
        yield running


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as running:
        yield running


@pytest.fixture
def upload(server, tmp_path):
    """Copies `tmp_path` to the server, and returns its URL."""
    prefix = uuid.uuid4().hex
    return lambda: server.upload(tmp_path, prefix)
