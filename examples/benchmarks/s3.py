"""The `frames` workload on S3, with 30 ms added to each request, against the same table on the local disk.

Then the bytes that a resume in mid-epoch reads. The server and its proxy run here, and share the cores.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from episodes import BATCH_SIZE, COMMITS, FRAME_OFFSETS, temporary_table
from frames import decode, frames_with_images
from harness import OURS, compare, grid, options
from loaders import ours
from pypaimon import CatalogFactory

from planned_fetch import BlockShuffle, PaimonWindows, PlannedSampleLoader, Planner

sys.path.append(str(Path(__file__).parents[2]))
from tests.s3.proxy import Proxy
from tests.s3.server import HOW_TO_INSTALL, Server, catalog_options, find_weed

DELAY_S = 0.03
# With less room to read ahead, fewer images are neighbours, and nearly each takes a request.
SMALL_CACHE_BYTES = 2**27
WINDOW_BLOCKS = 2


def dataset_of(table, **cache):
    return PaimonWindows(
        table,
        columns=[*FRAME_OFFSETS, "image"],
        frame_offsets=FRAME_OFFSETS,
        boundary="pad",
        column_transforms={"image": decode},
        **cache,
    )


def without_a_cache_dir(table, num_workers):
    yield from ours(dataset_of(table), BATCH_SIZE, num_workers=num_workers)


def from_an_empty_cache_dir(table, num_workers, **cache):
    with tempfile.TemporaryDirectory(prefix="planned-fetch-benchmark-") as folder:
        yield from ours(dataset_of(table, cache_dir=folder, **cache), BATCH_SIZE, num_workers=num_workers)


def report_resume(table, proxy, table_bytes):
    dataset = dataset_of(table, cache_bytes=SMALL_CACHE_BYTES)
    planner = Planner(dataset, global_batch_size=BATCH_SIZE, shuffle=BlockShuffle(window_blocks=WINDOW_BLOCKS))
    with PlannedSampleLoader(dataset, planner) as loader:
        loader.seek(planner.steps_per_epoch // 2)
        proxy.requests.clear()
        next(iter(loader))
        requests, asked_bytes = len(proxy.requests), proxy.bytes_asked
        blocks = len({request.path for request in proxy.requests if request.path.endswith(".parquet")})
    print(f"\nA resume in mid-epoch with window_blocks={WINDOW_BLOCKS}, up to its first batch, read-ahead included:")
    print(f"  {blocks} of {COMMITS} blocks, {asked_bytes / 1e6:.0f} of {table_bytes / 1e6:.0f} MB, {requests} requests")


def main(arguments):
    rows, _ = frames_with_images()
    with (
        temporary_table(rows) as local,
        tempfile.TemporaryDirectory(prefix="planned-fetch-benchmark-") as folder,
        Server(folder) as server,
        Proxy(server.port, DELAY_S) as proxy,
    ):
        warehouse = Path(local.raw_table.table_path).parents[1]
        table_bytes = sum(path.stat().st_size for path in warehouse.rglob("*") if path.is_file())
        catalog = CatalogFactory.create(catalog_options(proxy.endpoint, server.upload(warehouse, "warehouse")))
        remote = catalog.get_table("default.frames")
        two_workers, small_cache = grid(num_workers=[2]), grid(num_workers=[2], cache_bytes=[SMALL_CACHE_BYTES])
        contenders = {
            OURS: (partial(from_an_empty_cache_dir, remote), two_workers),
            "on the local disk": (partial(without_a_cache_dir, local), two_workers),
            "on S3, with a small cache_dir": (partial(from_an_empty_cache_dir, remote), small_cache),
            "on S3, without a cache_dir": (partial(without_a_cache_dir, remote), two_workers),
        }
        compare(f"frames on S3, {DELAY_S * 1000:.0f} ms a request", contenders, BATCH_SIZE, arguments)
        report_resume(remote, proxy, table_bytes)


if __name__ == "__main__":
    if find_weed() is None:
        print(f"\nSkipped the S3 workload. {HOW_TO_INSTALL}.")
    else:
        # About an epoch, so that what was fetched before the clock started counts for little.
        main(options(__doc__, seconds=9.0, rounds=5))
