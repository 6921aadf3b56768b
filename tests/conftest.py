import os

from hypothesis import HealthCheck, settings

# Before any S3 client exists, or its SDK calls a metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
