import os
import signal
from unittest import mock

import pyarrow.fs
import pytest
from hypothesis import HealthCheck, settings

from tests.datasets import Journal

# Before any S3 client exists, or its SDK calls a metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# With these, an s3:// path in a test would mean the developer's own server, or AWS.
for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"):
    os.environ.pop(name, None)
# torch's store would ask the name server about 127.0.0.1.
os.environ["RES_OPTIONS"] = "attempts:0"
# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would wait for it in vain.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _no_default_s3_host():
    """Without an endpoint or a region, this lookup comes before any request."""
    refusal = AssertionError("A test must give S3 a loopback endpoint and a region.")
    with mock.patch.object(pyarrow.fs, "resolve_s3_region", side_effect=refusal):
        yield


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")
