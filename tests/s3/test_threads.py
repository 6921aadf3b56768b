import gc
import threading

import pyarrow as pa
import pytest

from planned_fetch import PaimonRows, ParquetRows
from tests.datasets import wait_until
from tests.paimon_tables import write_table
from tests.s3.server import filesystem


@pytest.mark.parametrize("kind", [PaimonRows, ParquetRows])
def test_a_dataset_that_is_dropped_leaves_no_thread(tmp_path, proxy, upload, remote_table, kind):
    write_table(tmp_path, pa.table({"id": [1, 2], "part": [0, 0]}), partition_keys=["part"])
    before = set(threading.enumerate())
    if kind is PaimonRows:
        dataset = PaimonRows(remote_table())
    else:
        path = next(tmp_path.rglob("*.parquet")).relative_to(tmp_path)
        dataset = ParquetRows(f"{upload()}/{path}", filesystem=filesystem(proxy.endpoint))
    assert dataset[1]["id"] == 2
    threads = [own for own in set(threading.enumerate()) - before if own.name.startswith("planned_fetch-request")]
    assert threads
    del dataset
    gc.collect()
    wait_until(lambda: not any(thread.is_alive() for thread in threads), 10)
