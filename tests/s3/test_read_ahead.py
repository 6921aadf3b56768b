"""Reading the BLOBs of coming steps together."""

import pyarrow as pa
import pytest
from torch.utils.data import Subset

from planned_fetch import BlockShuffle, FetchError, PaimonRows, PaimonWindows, PlannedSampleLoader, Planner
from planned_fetch.tables.rows import table_of
from tests.datasets import UNFORKED
from tests.paimon_tables import NAME, CatalogFactory, episodes, write_multimodal
from tests.s3.server import catalog_options
from tests.shard_files import checked_epoch
from tests.sources.comparing import assert_same

IMAGES = [None if row % 50 == 7 else b"%04d" % row * (0 if row == 9 else 1000) for row in range(400)]


def write_images(warehouse):
    rows = pa.table({"id": range(len(IMAGES)), "image": pa.array(IMAGES, pa.large_binary())})
    write_multimodal(warehouse, rows, commits=2)


def loader_of(dataset, **options):
    return PlannedSampleLoader(dataset, Planner(dataset, global_batch_size=4), collate_fn=list, **options)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_epoch_takes_far_fewer_requests_than_steps(tmp_path, tmp_path_factory, proxy, remote_table, num_workers):
    write_images(tmp_path)
    dataset = PaimonRows(remote_table(), cache_dir=tmp_path_factory.mktemp("cache") if num_workers else None)
    # Persistent workers would go on into the next epoch, and count that too.
    with loader_of(dataset, num_workers=num_workers, persistent_workers=False, **UNFORKED) as loader:
        samples = [sample for batch in loader for sample in batch]
    assert {int(sample["id"]): sample["image"] for sample in samples} == dict(enumerate(IMAGES))
    assert sum(request.path.endswith(".blob") for request in proxy.requests) < 20
    assert loader.stats().bytes_used == pytest.approx(sum(map(len, filter(None, IMAGES))), rel=0.01)


def test_blobs_that_fit_are_fetched_once(tmp_path, proxy, remote_table):
    write_images(tmp_path)
    with loader_of(PaimonRows(remote_table())) as loader:
        for _ in range(3):
            assert {int(sample["id"]): sample["image"] for batch in loader for sample in batch} == dict(
                enumerate(IMAGES)
            )
    assert loader.stats().bytes_read < 1.1 * sum(map(len, filter(None, IMAGES)))


@pytest.fixture(scope="module")
def frames(server, tmp_path_factory):
    """The URL of a table with 12 blocks, and its images."""
    images = [b"%04d" % row * 7000 for row in range(12 * 64)]
    rows = pa.table({"id": range(len(images)), "image": pa.array(images, pa.large_binary())})
    write_multimodal(folder := tmp_path_factory.mktemp("frames"), rows, commits=12)
    return server.upload(folder, "frames-in-blocks"), images


def blob_reads(proxy, frames, cache_share, window_blocks, rows=slice(None), cache_dir=None, **options):
    """Check an epoch's images. Return how many reads of BLOBs it took, and their share of the table's bytes."""
    url, images = frames
    table, size = CatalogFactory.create(catalog_options(proxy.endpoint, url)).get_table(NAME), sum(map(len, images))
    dataset = PaimonRows(table, columns="image", cache_bytes=int(cache_share * size), cache_dir=cache_dir)
    dataset = Subset(dataset, range(len(images))[rows])
    planner = Planner(dataset, global_batch_size=8, shuffle=BlockShuffle(window_blocks=window_blocks))
    checked_epoch(
        PlannedSampleLoader(dataset, planner, collate_fn=list, **options), [{"image": each} for each in images[rows]]
    )
    # The others are of the files' indexes.
    reads = [len(each.span) for each in proxy.requests if each.path.endswith(".blob") and len(each.span) > 28_000]
    return len(reads), sum(reads) / size


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_block_shuffle_fetches_each_blocks_blobs_once_in_one_request(tmp_path, proxy, frames, is_shared):
    count, share = blob_reads(proxy, frames, 0.3, 2, cache_dir=tmp_path if is_shared else None)
    # The next epoch's first window may have been begun.
    assert 12 <= count <= 14
    assert share == pytest.approx(count / 12, rel=0.01)


@pytest.mark.read_ahead_may_fail
def test_a_block_whose_blobs_fail_together_slows_only_its_own_steps(proxy, frames):
    paths = []

    def fault(request):
        """Refuse to send the first block's BLOBs at once."""
        if len(request.span) > 10**6:
            paths.append(request.path)
            return 404 if request.path == paths[0] else None

    proxy.fault = fault
    count, _ = blob_reads(proxy, frames, 0.3, 2)
    assert 32 < count < 250


def test_blobs_are_fetched_one_by_one_if_few_of_a_block_are_read(proxy, frames):
    _, share = blob_reads(proxy, frames, 2, 2, slice(None, None, 16))
    assert share < 3 / 16


def test_a_window_of_blobs_that_does_not_fit_is_not_fetched_whole_again_and_again(proxy, frames):
    _, share = blob_reads(proxy, frames, 0.3, 8)
    assert share < 2.5


def test_windows_of_blobs_through_a_cache_that_holds_few(tmp_path, proxy, remote_table):
    table = write_multimodal(tmp_path, episodes([20] * 6, images=True), commits=2)
    settings = {
        "columns": "image",
        "frame_offsets": {"image": [-1, 2]},
        "boundary": "pad",
        "pad_values": {"image": b""},
    }
    local, remote = PaimonWindows(table, **settings), PaimonWindows(remote_table(), cache_bytes=40_000, **settings)
    with loader_of(remote) as loader:
        for samples in loader:
            assert_same(samples, local.__getitems__(loader.last_plan.keys.indices()))
            assert table_of(remote).read_ahead.current.blob_indexes


@pytest.mark.read_ahead_may_fail
def test_a_corrupt_blob_fails_only_its_own_step(tmp_path, proxy, remote_table):
    write_images(tmp_path)
    for path in tmp_path.rglob("*.blob"):
        path.write_bytes(path.read_bytes().replace(b"0123" * 1000, b"0124" * 1000))
    dataset = PaimonRows(remote_table())
    with loader_of(dataset) as loader, pytest.raises(FetchError, match="corrupt") as raised:
        list(loader)
    assert raised.value.step == Planner(dataset, global_batch_size=4).locate(123) > 0


def test_workers_that_read_blobs_are_advised_of_a_cache_dir(tmp_path, proxy, remote_table):
    write_images(tmp_path)
    with loader_of(PaimonRows(remote_table()), num_workers=2, **UNFORKED) as loader:
        with pytest.warns(UserWarning, match="remote BLOBs .* cache_dir="):
            samples = next(iter(loader))
        assert [sample["image"] for sample in samples] == [IMAGES[index] for index in loader.last_plan.keys.indices()]
