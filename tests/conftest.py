import os

import pytest
from hypothesis import HealthCheck, settings

from tests.datasets import Journal

# Before any S3 client exists, or its SDK calls a metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# torch's store would ask the name server about 127.0.0.1.
os.environ["RES_OPTIONS"] = "attempts:0"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")
