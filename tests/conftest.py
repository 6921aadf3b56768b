import gc
import os
import signal
from unittest import mock

import pyarrow.fs
import pytest
from hypothesis import HealthCheck, settings

import tests.forks  # noqa: F401 (the fork server is the same whichever test starts it)

# Before any S3 client exists, or its SDK calls a metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# With these, an s3:// path in a test would mean the developer's own server, or AWS.
for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"):
    os.environ.pop(name, None)
# torch's store would ask the name server about 127.0.0.1.
os.environ["RES_OPTIONS"] = "attempts:0"
# Before torch is imported. Its idle threads would spin, on cores that other tests need.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would wait for it in vain.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported here lives to the end. Unless it is set aside, each `gc.collect()` and each fork pays for it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file's tests share their fixtures in one process, and so do all that need the S3 server."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return "tests/s3" if nodeid.startswith("tests/s3/") else super()._split_scope(nodeid)

    return Scheduling(config, log)


@pytest.fixture(autouse=True, scope="session")
def _no_default_s3_host():
    """Without an endpoint or a region, this lookup comes before any request."""
    refusal = AssertionError("A test must give S3 a loopback endpoint and a region.")
    with mock.patch.object(pyarrow.fs, "resolve_s3_region", side_effect=refusal):
        yield


@pytest.fixture
def journal(tmp_path):
    from tests.datasets import Journal

    return Journal(tmp_path / "journal")
