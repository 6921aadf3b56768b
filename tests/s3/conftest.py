import uuid

import pytest

from tests.s3.proxy import Proxy
from tests.s3.server import HOW_TO_INSTALL, Server, catalog_options, find_weed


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


@pytest.fixture
def remote_table(proxy, upload):
    """Copies the Paimon table in `tmp_path` to the server, and opens it there."""
    # Not at the top, since the tests of Parquet files also run without pypaimon.
    from tests.paimon_tables import NAME, CatalogFactory

    return lambda: CatalogFactory.create(catalog_options(proxy.endpoint, upload())).get_table(NAME)
