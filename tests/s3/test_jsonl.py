"""JSON lines on S3."""

import gzip
import json

import numpy as np
import pytest

from planned_fetch import BlockShuffle, PlannedSampleLoader, Planner
from planned_fetch.formats import shards
from planned_fetch.formats.jsonl import JsonlRows
from tests.datasets import UNFORKED
from tests.s3.server import filesystem

LINES = 400
# Persistent workers would begin the next epoch.
ONE_EPOCH = {"persistent_workers": False}


def write_files(folder, pack):
    """Eight files of about 200 kB, and all their rows."""
    random = np.random.default_rng(0)
    rows = [{"id": number, "text": random.bytes(240).hex()} for number in range(8 * LINES)]
    folder.mkdir()
    for number in range(8):
        lines = map(json.dumps, rows[number * LINES : (number + 1) * LINES])
        (folder / f"{number}.jsonl").write_bytes(pack("\n".join(lines).encode()))
    return rows


@pytest.mark.parametrize(("pack", "workers"), [(bytes, 0), (gzip.compress, 0), (bytes, 1)])
def test_an_epoch_under_block_shuffle_reads_the_files_once(tmp_path, server, proxy, upload, monkeypatch, pack, workers):
    monkeypatch.setattr(shards, "BLOCK_BYTES", 2**17)
    rows, local = write_files(tmp_path / "data", pack), JsonlRows(tmp_path / "data")
    url, stored_bytes = upload(), sum(path.stat().st_size for path in local.files)
    JsonlRows(f"{url}/data", filesystem=filesystem(server.endpoint), manifest=f"{url}/m")
    options = {"manifest": f"{url}/m", "cache_bytes": 1_200_000}
    dataset = JsonlRows(f"{url}/data", filesystem=filesystem(proxy.endpoint), **options)
    assert (len(proxy.requests), dataset.identity) == (3, local.identity)
    proxy.requests.clear()
    planner = Planner(dataset, global_batch_size=64, shuffle=BlockShuffle(window_blocks=2))
    with PlannedSampleLoader(dataset, planner, num_workers=workers, collate_fn=list, **ONE_EPOCH, **UNFORKED) as loader:
        assert sorted((row for batch in loader for row in batch), key=lambda row: row["id"]) == rows
    assert stored_bytes <= proxy.bytes_asked <= 1.15 * stored_bytes
    reads = [request for request in proxy.requests if request.method == "GET" and "/data/" in request.path]
    assert len(reads) <= 1.15 * len(dataset.block_lengths)


def test_single_lines_are_read_by_their_ranges_and_a_replaced_file_is_an_error(tmp_path, proxy, upload):
    rows = write_files(tmp_path / "data", bytes)
    dataset = JsonlRows(f"{upload()}/data/{{0..1}}.jsonl", filesystem=filesystem(proxy.endpoint))
    proxy.requests.clear()
    assert [dataset[700], dataset[3]] == [rows[700], rows[3]]
    assert proxy.bytes_asked < 1100
    (path := tmp_path / "data/0.jsonl").write_bytes(path.read_bytes().replace(b'"id": 4,', b'"id": 5,'))
    upload()
    with pytest.raises(ValueError, match=r"0\.jsonl has changed since the dataset was opened"):
        dataset[4]
