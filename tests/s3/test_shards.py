"""Tar and MDS shards on S3."""

import shutil

import pytest

from planned_fetch import BlockShuffle, FetchError, MdsRows, WebDatasetRows
from tests.s3.proxy import CUT_IN_THE_ANSWER
from tests.s3.server import filesystem
from tests.shard_files import SHARED, checked_epoch, loader_of, write_numbered_mds, write_tars


@pytest.mark.parametrize(
    ("kind", "write", "workers"), [(WebDatasetRows, write_tars, 2), (MdsRows, write_numbered_mds, 0)]
)
def test_an_epoch_is_read_once_in_large_requests(tmp_path, tmp_path_factory, proxy, upload, kind, write, workers):
    samples = write(tmp_path, [16] * 20, 20_000)
    stored = sum(path.stat().st_size for path in tmp_path.iterdir())
    cache = {"cache_dir": tmp_path_factory.mktemp("cache"), "cache_bytes": stored // 2}
    dataset = kind(upload(), filesystem=filesystem(proxy.endpoint), **cache)
    proxy.requests.clear()
    # At the adaptive depth, one worker could finish so short an epoch while the other starts.
    # They are spawned, so that a cache key which depended on the hash seed would show.
    options = {"num_workers": workers, "prefetch_factor": 1, "persistent_workers": False}
    loader = loader_of(dataset, BlockShuffle(window_blocks=3), **options)
    assert len(checked_epoch(loader, samples)) == len(samples)
    assert 0.9 * stored < proxy.bytes_asked <= 1.15 * stored
    assert sum(request.method == "GET" for request in proxy.requests) <= 2 * 20 + 4


def test_a_compressed_shard_outlasts_a_cut_connection(tmp_path, proxy, upload):
    samples = write_tars(tmp_path, [20], 5000, ".tgz", "w:gz")
    faults = [CUT_IN_THE_ANSWER, 503]
    proxy.fault = lambda request: faults.pop() if faults and len(request.span) > 50_000 else None
    assert WebDatasetRows(upload(), filesystem=filesystem(proxy.endpoint))[:] == samples
    assert not faults


@pytest.mark.read_ahead_may_fail
def test_a_full_shuffle_reads_exact_ranges_and_sees_a_replaced_shard(tmp_path, proxy, upload):
    samples = write_tars(tmp_path, [16, 16], 40_000)
    dataset = WebDatasetRows(upload(), filesystem=filesystem(proxy.endpoint))
    proxy.requests.clear()
    (loader := loader_of(dataset)).seek(3)
    checked_epoch(loader, samples)
    assert proxy.bytes_asked == 8 * (40_448 + 2 * 1536 + 512)
    write_tars(tmp_path, [16, 16], 40_001)
    upload()
    with loader, pytest.raises(FetchError, match=r"\.tar has changed .* ETag"):
        list(loader)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public test files")
def test_public_shards_read_as_on_a_disk(tmp_path, proxy, upload):
    for name in ("webdataset", "mds"):
        shutil.copytree(SHARED / name, tmp_path / name)
    url, system = upload(), filesystem(proxy.endpoint)
    assert WebDatasetRows(f"{url}/webdataset", filesystem=system)[:] == WebDatasetRows(SHARED / "webdataset")[:]
    remote, local = MdsRows(f"{url}/mds", filesystem=system), MdsRows(SHARED / "mds")
    assert [each["text"].tolist() for each in remote[:]] == [each["text"].tolist() for each in local[:]]
