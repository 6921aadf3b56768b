"""`planned-fetch warm`, with a local folder that stands in for remote storage. tests/s3 has every format."""

import itertools
import multiprocessing
import os
import re
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DistributedSampler, StackDataset, Subset

from planned_fetch import BlockShuffle, DataLoader, Mixture, PaimonRows, ParquetRows, PlannedSampleLoader, TokenWindows
from planned_fetch.cli import warm as command
from planned_fetch.io.disk_cache import DiskCache
from planned_fetch.tables import warmed
from tests.cli.commands import refusal, run, written
from tests.cli.warming import loader_of, steps_of, warm
from tests.paimon_tables import episodes, write_multimodal
from tests.samplers import ByEpoch
from tests.shard_files import as_remote

pytestmark = pytest.mark.filterwarnings("ignore:This order")
SAMPLES, SAMPLE_BYTES = 1000, 2000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("warm"), np.random.default_rng(0)
    rng.integers(60_000, size=SAMPLES * 999 + 1, dtype=np.uint16).tofile(folder / "a.bin")
    rows = {"id": range(SAMPLES), "bytes": [rng.bytes(SAMPLE_BYTES) for _ in range(SAMPLES)]}
    pq.write_table(pa.table(rows), folder / "a.parquet", row_group_size=50)
    return folder


def windows(folder, **options):
    return TokenWindows(**as_remote(folder / "a.bin"), sequence_length=999, dtype="uint16", **options)


def rows(folder, **options):
    return ParquetRows(**as_remote(folder / "a.parquet"), **options)


each_kind = pytest.mark.parametrize("kind", [windows, rows])


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    monkeypatch.setattr(warmed, "_GROUP_BYTES", 10 * SAMPLE_BYTES)


def entries_in(cache):
    return sorted(cache.glob("*/*.entry"))


def requests_for(dataset, start, count, **options):
    before, loader = dataset.io_counter.total().requests, loader_of(dataset, **options)
    return steps_of(loader, start, count), dataset.io_counter.total().requests - before


@each_kind
def test_it_says_the_bytes_first_and_stores_only_the_samples_of_those_ranks(folder, tmp_path, kind):
    def make():
        # The whole dataset is five times the cache, which a full shuffle would pass through many times.
        return loader_of(kind(folder, cache_dir=tmp_path, cache_bytes=400_000))

    options, expected = ("--start=20", "--steps=20", "--world-size=4", "--ranks=0,3"), 20 * 6 * SAMPLE_BYTES
    [said] = warm(make, *options, "--dry-run")["caches"]
    assert len(entries_in(tmp_path)) <= 1
    assert (said["needed_bytes"], said["room_bytes"]) == (pytest.approx(expected, rel=0.1), 360_000)

    result = warm(make, *options, command=run)
    assert re.fullmatch(
        rf"Steps 20 to 39 need about 2\d\d(\.\d)? \w+ in {tmp_path}, which has room .*\n", result.stderr
    )
    assert expected < sum(path.stat().st_size for path in entries_in(tmp_path)) < 1.1 * expected
    for rank in (0, 3):
        share = {"rank": rank, "world_size": 4}
        found, requests = requests_for(kind(folder, cache_dir=tmp_path), 20, 20, **share)
        assert (found, requests) == (steps_of(loader_of(kind(folder), **share), 20, 20), 0)


@each_kind
@settings(max_examples=8)
@given(st.integers(0, 170), st.integers(1, 20), st.integers(1, 4), st.sampled_from([True, False, BlockShuffle()]))
def test_any_steps_on_any_ranks(folder, tmp_path_factory, kind, start, count, world_size, shuffle):
    cache = tmp_path_factory.mktemp("cache")
    warm(lambda: loader_of(kind(folder, cache_dir=cache), shuffle), f"--start={start}", f"--steps={count}")
    options = {"shuffle": shuffle, "rank": world_size - 1, "world_size": world_size}
    expected = steps_of(loader_of(kind(folder), **options), start, count + 3)
    assert requests_for(kind(folder, cache_dir=cache), start, count, **options) == (expected[:count], 0)
    assert requests_for(kind(folder, cache_dir=cache), start, count + 3, **options)[0] == expected


@each_kind
def test_a_source_that_each_sample_reads_twice_is_warmed_for_both(folder, tmp_path, kind):
    def pairs(source):
        return loader_of(StackDataset(source, Subset(source, range(SAMPLES - 1, -1, -1))))

    warm(lambda: pairs(kind(folder, cache_dir=tmp_path)), "--steps=3")
    source = kind(folder, cache_dir=tmp_path)
    before = source.io_counter.total().requests
    assert steps_of(pairs(source), 0, 3) == steps_of(pairs(kind(folder)), 0, 3)
    assert source.io_counter.total().requests == before


@each_kind
def test_reading_ahead_takes_over_after_the_warmed_steps(folder, tmp_path, kind):
    warm(lambda: loader_of(kind(folder, cache_dir=tmp_path)), "--steps=3")
    dataset, prefetched = kind(folder, cache_dir=tmp_path), []
    inner = dataset._table if kind is rows else dataset._reader
    inner._prefetch = lambda lookahead, step, *_: prefetched.append(step)
    steps_of(loader_of(dataset), 0, 6)
    assert prefetched == [3, 4, 5]


@each_kind
def test_after_a_kill_it_fetches_only_the_rest(folder, tmp_path, monkeypatch, kind):
    def make():
        return loader_of(kind(folder, cache_dir=tmp_path))

    def killed():
        calls, put = itertools.count(), DiskCache.put
        DiskCache.put = lambda *own: put(*own) if next(calls) < 8 else os.kill(os.getpid(), signal.SIGKILL)
        warm(make, "--steps=20")

    monkeypatch.setattr(command, "_THREADS", 1)
    (process := multiprocessing.get_context("fork").Process(target=killed)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    kept = {path: path.stat().st_ino for path in entries_in(tmp_path)}
    assert len(kept) == 8

    [cache] = warm(make, "--steps=20")["caches"]
    assert cache["found_bytes"] == sum(path.stat().st_size for path in kept)
    assert kept == {path: path.stat().st_ino for path in kept}
    assert requests_for(kind(folder, cache_dir=tmp_path), 0, 20) == (steps_of(loader_of(kind(folder)), 0, 20), 0)

    loader = make()
    before = loader.dataset.io_counter.total()
    warm(lambda: loader, "--steps=20")
    assert loader.dataset.io_counter.total().requests == before.requests


@each_kind
@pytest.mark.parametrize("spoil", [os.remove, lambda path: os.truncate(path, 100)], ids=["evicted", "damaged"])
def test_what_is_lost_is_read_again(folder, tmp_path, kind, spoil):
    warm(lambda: loader_of(kind(folder, cache_dir=tmp_path / "whole")), "--steps=1")
    expected = steps_of(loader_of(kind(folder)), 0, 1)
    for number, path in enumerate(entries_in(tmp_path / "whole")):
        cache = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        spoil(cache / path.relative_to(tmp_path / "whole"))
        found, requests = requests_for(kind(folder, cache_dir=cache), 0, 1)
        assert found == expected
        assert requests > 0


def test_runs_for_other_steps_add_up_and_evict_what_else_is_there(folder, tmp_path):
    def make():
        return windows(folder, cache_dir=tmp_path, cache_bytes=400_000)

    steps_of(loader_of(make()), 50, 30)
    for start in (0, 7):
        warm(lambda: loader_of(make()), f"--start={start}", "--steps=7")
    assert requests_for(make(), 0, 14)[1] == 0


@each_kind
def test_a_batch_may_have_rows_from_several_runs(folder, tmp_path, kind):
    for rank in (0, 1):
        warm(lambda: loader_of(kind(folder, cache_dir=tmp_path)), "--steps=9", "--world-size=4", f"--ranks={rank}")
    share = {"rank": 0, "world_size": 2}
    expected = steps_of(loader_of(kind(folder), **share), 0, 9)
    assert requests_for(kind(folder, cache_dir=tmp_path), 0, 9, **share) == (expected, 0)


@each_kind
def test_an_earlier_run_serves_what_a_later_one_has_lost(folder, tmp_path, kind):
    warm(lambda: loader_of(kind(folder, cache_dir=tmp_path)), "--steps=5")
    earlier = entries_in(tmp_path)
    warm(lambda: loader_of(kind(folder, cache_dir=tmp_path)), "--start=2", "--steps=5")
    # Its largest items. The index is smaller.
    for path in sorted(set(entries_in(tmp_path)) - set(earlier), key=lambda path: path.stat().st_size)[-3:]:
        path.unlink()
    assert requests_for(kind(folder, cache_dir=tmp_path), 0, 5) == (steps_of(loader_of(kind(folder)), 0, 5), 0)


def test_files_that_are_opened_too_often_are_refused(folder, tmp_path):
    def make(count):
        parts = [Subset(rows(folder, cache_dir=tmp_path), range(own, SAMPLES, count)) for own in range(count)]
        return loader_of(ConcatDataset(parts), batch_size=60)

    assert "Open them once" in warm(lambda: make(17), "--steps=3", command=refusal)
    warm(lambda: make(16), "--steps=3")
    steps_of(loader := make(16), 0, 3)
    assert loader.stats().requests == 0


def test_a_checkpoint_gives_the_plan_and_the_first_step(folder, tmp_path):
    (loader := loader_of(windows(folder), batch_size=5)).seek(30)
    report = warm(
        lambda: windows(folder, cache_dir=tmp_path), written(tmp_path / "s", loader.state_dict()), "--steps=4"
    )
    assert (report["first_step"], report["sources"][0]["samples"]) == (30, 20)
    assert requests_for(windows(folder, cache_dir=tmp_path), 30, 4, batch_size=5)[1] == 0


def test_an_amendment_since_the_checkpoint_is_followed(folder, tmp_path):
    def make():
        dataset = windows(folder, cache_dir=tmp_path)
        planner = loader_of(dataset).planner.amend(31, global_batch_size=20, skip_steps=9)
        return PlannedSampleLoader(dataset, planner, collate_fn=list)

    (loader := loader_of(windows(folder))).seek(30)
    report = warm(make, written(tmp_path / "s", loader.state_dict()), "--steps=3")
    steps_of(loader := make(), 30, 3)
    assert (report["sources"][0]["samples"], loader.stats().requests) == (12 + 20 + 20, 0)


@pytest.mark.parametrize(("options", "samples"), [(["--world-size=2"], 3 * 8), ([], 3 * 32)])
def test_a_run_that_is_amended_to_fit_other_ranks_is_followed(folder, tmp_path, options, samples):
    def make(**share):
        return DataLoader(windows(folder, cache_dir=tmp_path), 4, shuffle=True, on_mismatch="amend", **share)

    (loader := make(rank=0, world_size=8, seed=5)).seek(9)
    report = warm(make, written(tmp_path / "s", state := loader.state_dict()), "--steps=3", *options)
    (loader := make(rank=1, world_size=2)).load_state_dict(state)
    steps_of(loader, 9, 3)
    assert (report["sources"][0]["samples"], loader.stats().requests) == (samples, 0)


@pytest.mark.parametrize(
    ("options", "share"), [(["--world-size=1"], {}), ([], {"rank": 1, "world_size": 3})], ids=["one", "the loader's"]
)
def test_a_larger_batch_is_followed_if_the_ranks_are_known(folder, tmp_path, options, share):
    def make(batch_size=16, **share):
        dataset = windows(folder, cache_dir=tmp_path)
        return DataLoader(dataset, batch_size, shuffle=True, seed=5, on_mismatch="amend", **share)

    (loader := make(4)).seek(9)
    arguments = written(tmp_path / "s", state := loader.state_dict()), "--steps=3"
    assert "give the run's --world-size" in warm(make, *arguments, "--dry-run", command=run).stderr
    report = warm(lambda: make(**share), *arguments, *options)
    (loader := make(**share)).load_state_dict(state)
    steps_of(loader, 9, 3)
    assert (report["world_size"], loader.stats().requests) == (share.get("world_size", 1), 0)


def test_a_dataloaders_batch_is_one_ranks(folder, tmp_path):
    def make(**share):
        return DataLoader(windows(folder, cache_dir=tmp_path), 4, shuffle=True, seed=1, **share)

    warm(make, "--steps=5", "--world-size=8", "--ranks=6")
    steps_of(loader := make(rank=6, world_size=8), 0, 5)
    assert (loader.stats().requests, loader.stats().cache_hits) == (0, 20)


def test_a_per_rank_sampler_warms_only_its_own_rank(folder, tmp_path):
    def make():
        sampler = ByEpoch(SAMPLES, rank=2, num_replicas=4)
        return DataLoader(windows(folder, cache_dir=tmp_path), 4, sampler=sampler, seed=0)

    for others in [], ["--world-size=4"], ["--world-size=4", "--ranks=1"], ["--world-size=8", "--ranks=2"]:
        assert "which is --world-size 4 --ranks 2." in warm(make, "--steps=5", *others, command=refusal)
    warm(make, "--steps=5", "--world-size=4", "--ranks=2")
    steps_of(loader := make(), 0, 5)
    assert loader.stats().requests == 0


def test_a_sampler_that_drops_samples_for_another_world_size_is_refused(folder, tmp_path):
    def make(world_size=1, rank=0):
        dataset = windows(folder, cache_dir=tmp_path)
        return DataLoader(dataset, 4, sampler=DistributedSampler(dataset, world_size, rank, drop_last=True))

    options = "--start=34", "--steps=5", "--world-size=7", "--ranks=2"
    assert "num_replicas=7" in warm(make, *options, command=refusal)
    warm(lambda: make(7), *options)
    steps_of(loader := make(7, 2), 34, 5)
    assert loader.stats().requests == 0


@each_kind
def test_a_range_that_does_not_fit_is_refused_with_remedies_that_work(folder, tmp_path, kind):
    def make(cache_bytes=300_000):
        return loader_of(kind(folder, cache_dir=tmp_path, cache_bytes=cache_bytes))

    line = warm(make, "--steps=40", command=refusal)
    assert len(entries_in(tmp_path)) <= 1
    steps, cache_bytes = re.search(
        r"Steps 0 to 39 need .* --steps (\d+), or raise .* cache_bytes to ([\d_]+)\.", line
    ).groups()
    warm(make, f"--steps={steps}")
    warm(lambda: make(int(cache_bytes)), "--steps=40")


def test_it_stops_when_its_estimate_proves_too_low(tmp_path):
    """These texts are stored in almost no bytes, and the first block's are short."""
    texts = ["a"] * 100 + ["b" * 5000] * 100
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=100, compression="zstd")
    options = {"cache_dir": tmp_path / "cache", "cache_bytes": 300_000}
    result = warm(lambda: loader_of(rows(tmp_path, **options)), "--steps=17", command=run)
    assert (result.exit_code, "cache_bytes to" in result.stderr.splitlines()[1]) == (2, True)


def test_a_full_disk_is_refused(folder, tmp_path, monkeypatch):
    def make():
        return loader_of(windows(folder, cache_dir=tmp_path))

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
        assert "free some of its disk" in warm(make, "--steps=10", command=refusal)
    monkeypatch.setattr(DiskCache, "put", lambda *_: None)
    result = warm(make, "--steps=10", command=run)
    assert (result.exit_code, "cannot be written to" in result.stderr) == (2, True)


def test_what_cannot_be_warmed_is_named(folder, tmp_path):
    table = write_multimodal(tmp_path / "warehouse", episodes([20], images=True))
    sources = {
        "list": list(range(50)),
        "local": TokenWindows(folder / "a.bin", 9, dtype="uint16", cache_dir=tmp_path),
        "payloads": PaimonRows(table, cache_dir=tmp_path),
        "remote": rows(folder, cache_dir=tmp_path),
    }
    mixture = Mixture(
        {name: sources[name] for name in ("list", "payloads", "remote")}, {"list": 1, "payloads": 1, "remote": 1}
    )
    report = warm(lambda: loader_of(mixture), "--steps=3")
    notes = {source["source"]: source["left_out"] for source in report["sources"]}
    assert "not one of planned_fetch's" in notes["list"]
    assert (notes["payloads"], notes["remote"]) == ("The values of image are read in place.", None)
    assert steps_of(loader_of(PaimonRows(table, cache_dir=tmp_path)), 0, 2) == steps_of(
        loader_of(PaimonRows(table)), 0, 2
    )
    assert "TokenWindows reads local files" in warm(lambda: loader_of(sources["local"]), "--steps=3", command=refusal)


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda folder, cache: loader_of(windows(folder)), [], "TokenWindows has no cache_dir="),
        (lambda folder, cache: loader_of(ParquetRows(folder)), [], "nothing to warm: ParquetRows is local"),
        (lambda folder, cache: windows(folder, cache_dir=cache), [], "must return the run's loader"),
        (lambda folder, cache: DataLoader(windows(folder, cache_dir=cache), 4, shuffle=True), [], "Give it seed="),
        (lambda folder, cache: loader_of(windows(folder, cache_dir=cache, cache_bytes=9)), [], r"\. Raise the dataset"),
        *(
            (lambda folder, cache: loader_of(windows(folder, cache_dir=cache)), options, cause)
            for options, cause in [
                (["--ranks=1"], "below --world-size 1"),
                (["--world-size=4", "--ranks=3-1"], "--ranks takes"),
                (["--ranks=all"], "--ranks takes"),
                ([f"--steps={10**9}"], "here is --steps 11184810"),
                ([f"--start={2**63 - 2}"], r"below 2\*\*63"),
            ]
        ),
    ],
)
def test_a_mistake_is_refused(folder, tmp_path, make, options, cause):
    assert re.search(cause, warm(lambda: make(folder, tmp_path), "--steps=3", *options, command=refusal))
