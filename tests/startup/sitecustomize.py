"""Writes each failure in reading ahead to a file, in every process that a test starts.

The package only logs such a failure, since the samples are still right. `tests/conftest.py` fails the test for it,
and puts this folder on PYTHONPATH, so that a new interpreter runs this file when it starts.
"""

import gc
import logging
import os

PATH_VARIABLE = "TESTS_READ_AHEAD_FAILURES"


def _record_failure(record):
    if str(record.msg).startswith("Reading ahead failed") and PATH_VARIABLE in os.environ:
        with open(os.environ[PATH_VARIABLE], "a") as file:
            file.write(f"Process {os.getpid()}: {record.getMessage()}\n")
    return True


# A handler would keep the package's warnings from stderr, where tests look for them.
logging.getLogger("planned_fetch").addFilter(_record_failure)

if __name__ == "sitecustomize":
    # Full collections take a quarter of the time in which torch is imported. Those of young objects stay as they are.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
