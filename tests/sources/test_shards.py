"""What all sources of byte ranges share: resuming, reading remote files by the plan, caching and growing."""

import copy
import os
import pickle
import shutil
import warnings
from unittest import mock

import pytest

from planned_fetch import BlockShuffle, CheckpointMismatch, FetchError, MdsRows, Planner, WebDatasetRows
from planned_fetch.formats import shards
from planned_fetch.planning.lookahead import lookaheads_for
from planned_fetch.testing import check_source
from tests.shard_files import as_remote, checked_epoch, loader_of, write_numbered_mds, write_tars

LARGE = 40_000


def tars(folder, counts, size=100, is_compressed=False):
    return WebDatasetRows, write_tars(folder, counts, size, *((".tgz", "w:gz") if is_compressed else ()))


def mds(folder, counts, size=100, is_compressed=False):
    return MdsRows, write_numbered_mds(folder, counts, size, "zstd" if is_compressed else None)


each_format = pytest.mark.parametrize("write", [tars, mds])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


def shard_paths(folder):
    return sorted(path for path in folder.iterdir() if path.name != "index.json")


def stored_bytes(folder):
    return sum(path.stat().st_size for path in shard_paths(folder))


@each_format
@pytest.mark.parametrize(("is_remote", "is_compressed"), [(False, False), (False, True), (True, False)])
def test_the_contract_of_a_source(folder, write, is_remote, is_compressed):
    kind, samples = write(folder, [9, 0, 1, 12], is_compressed=is_compressed)
    dataset = kind(**as_remote(folder)) if is_remote else kind(folder)
    check_source(dataset)
    assert dataset[:] == copy.deepcopy(dataset)[:] == pickle.loads(pickle.dumps(dataset))[:] == samples
    assert dataset.block_lengths.tolist() == [9, 1, 12]


@each_format
@pytest.mark.parametrize("shuffle", [True, BlockShuffle(window_blocks=2)])
def test_a_resume_on_another_world_size(folder, write, shuffle):
    kind, samples = write(folder, [10, 20, 18])
    with loader_of(kind(folder), shuffle, 12, num_workers=2) as loader:
        batches = iter(loader)
        seen = [int(sample["cls"]) for sample in next(batches) + next(batches)]
        state = loader.state_dict()
    for rank in range(3):
        resumed = loader_of(kind(**as_remote(folder)), shuffle, 12, rank=rank, world_size=3)
        resumed.load_state_dict(state)
        seen += checked_epoch(resumed, samples)
    assert sorted(seen) == list(range(48))


@each_format
@pytest.mark.parametrize("shuffle", [False, BlockShuffle(window_blocks=3)])
def test_blocks_are_read_once_in_large_requests(folder, monkeypatch, write, shuffle):
    monkeypatch.setattr(shards, "BLOCK_BYTES", 100_000)
    kind, samples = write(folder, [100, 100], 15_000)
    dataset = kind(**as_remote(folder), cache_bytes=1_200_000)
    blocks = len(dataset.block_lengths)
    assert blocks > 30
    loader = loader_of(dataset, shuffle, persistent_workers=False)
    assert sorted(checked_epoch(loader, samples)) == list(range(200))
    assert loader.stats().bytes_read < 1.02 * stored_bytes(folder)
    assert loader.stats().requests < 5 * blocks


@pytest.mark.parametrize(("size", "has_cache_dir"), [(2000, True), (LARGE, False)])
def test_workers_together_read_the_shards_once(folder, tmp_path, size, has_cache_dir):
    fsspec = pytest.importorskip("fsspec")
    samples = write_tars(folder, [20] * 4, size)
    fsspec.filesystem("memory").put(str(folder), url := f"memory://{tmp_path.name}", recursive=True)
    dataset = WebDatasetRows(url, cache_dir=tmp_path / "cache" if has_cache_dir else None)
    loader = loader_of(dataset, BlockShuffle(window_blocks=2), num_workers=2, persistent_workers=False)
    checked_epoch(loader, samples)
    assert 0.5 * stored_bytes(folder) < loader.stats().bytes_read <= stored_bytes(folder)


@each_format
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_resume_reads_nothing_that_it_skips(folder, write, is_remote):
    kind, samples = write(folder, [40, 40], LARGE)
    loader = loader_of(kind(**as_remote(folder)) if is_remote else kind(folder))
    loader.seek(8)
    assert len(checked_epoch(loader, samples)) == 16
    assert 16 * LARGE < loader.stats().bytes_used <= loader.stats().bytes_read < 18 * LARGE


def test_a_full_shuffle_reads_the_next_steps_ahead(folder):
    samples = write_tars(folder, [40, 40], LARGE)
    dataset = WebDatasetRows(**as_remote(folder))
    planner = Planner(dataset, global_batch_size=8)
    [(_, lookahead)] = lookaheads_for(dataset, "", planner, 1, 0, 1)
    with mock.patch("planned_fetch.io.cache.BackgroundLoader.load", autospec=True) as load:
        dataset.prefetch(lookahead, 0)
    items = load.call_args.args[1]
    assert len(items) == 10
    for item in items:
        dataset._reader.cache.get(item)
    before = dataset.io_counter.total()
    dataset.prefetch(lookahead, 3)
    indices = planner.plan(3).keys.indices()
    assert dataset.read(indices) == [samples[index] for index in indices]
    assert dataset.io_counter.total().requests == before.requests


@each_format
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_compressed_shard_is_decoded_once_an_epoch(folder, tmp_path, write, is_shared):
    kind, samples = write(folder, [10] * 24, 1000, is_compressed=True)
    cache_bytes = 12 * 10 * (4608 if write is tars else 1020)
    dataset = kind(folder, cache_bytes=cache_bytes, cache_dir=tmp_path / "cache" if is_shared else None)
    # Each step takes a whole block, so a worker that got further ahead would evict what the other has yet to read.
    workers = {"num_workers": 2, "prefetch_factor": 1} if is_shared else {}
    loader = loader_of(dataset, BlockShuffle(window_blocks=2), 10, persistent_workers=False, **workers)
    checked_epoch(loader, samples)
    assert 0.8 * stored_bytes(folder) < loader.stats().bytes_read < 1.15 * stored_bytes(folder)


def test_compressed_shards_that_overflow_the_cache_are_right_and_advised_of(folder):
    samples = write_tars(folder, [10] * 8, suffix=".tgz", mode="w:gz")
    samples += [{"__key__": "00000", "bin": samples[0]["bin"], "cls": b"0"}]
    write_tars(folder / "plain", [1])
    with pytest.warns(UserWarning, match="decoded many times.*BlockShuffle"):
        checked_epoch(loader_of(WebDatasetRows(folder, cache_bytes=150_000)), samples)


def test_small_remote_samples_in_a_full_shuffle_are_advised_of_blocks(folder):
    samples = write_tars(folder, [10] * 8)
    with pytest.warns(UserWarning, match=r"a request for each .*BlockShuffle\(window_blocks=1\)"):
        checked_epoch(loader_of(WebDatasetRows(**as_remote(folder), cache_bytes=150_000)), samples)


@pytest.mark.parametrize("kept_in", ["cache_dir", "manifest"])
def test_an_index_is_built_once(folder, tmp_path, kept_in):
    samples = write_tars(folder, [20, 20], LARGE)
    options = {**as_remote(folder), "cache_bytes": 30 * LARGE}
    options |= {"cache_dir": tmp_path / "cache"} if kept_in == "cache_dir" else {"manifest": tmp_path / "manifest"}
    first = WebDatasetRows(**options)
    assert first.io_counter.total().bytes_read > stored_bytes(folder) - 20_000
    # More than the cache holds passes through it.
    checked_epoch(loader_of(first, False), samples)
    again = WebDatasetRows(**options)
    assert again.io_counter.total().bytes_read < 5000
    assert (again.identity, again[:]) == (first.identity, samples)


@each_format
@pytest.mark.read_ahead_may_fail
@pytest.mark.parametrize(("is_remote", "is_compressed"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("change", ["cut", "rewritten", "removed"])
def test_a_shard_that_changes_is_an_error(folder, write, is_remote, is_compressed, change):
    kind, _ = write(folder, [8, 8], LARGE, is_compressed)
    dataset, path = kind(**as_remote(folder)) if is_remote else kind(folder), shard_paths(folder)[1]
    data = bytearray(path.read_bytes())
    data[30_000] ^= 1
    path.unlink() if change == "removed" else path.write_bytes(data[:-9000] if change == "cut" else data)
    with loader_of(dataset) as loader, pytest.raises(FetchError, match=f"{path.name} (has changed|was removed)"):
        list(loader)


@each_format
def test_a_chmod_and_a_copy_change_nothing(folder, tmp_path, write):
    kind, samples = write(folder, [4, 4], LARGE)
    dataset = kind(folder)
    os.chmod(shard_paths(folder)[0], 0o400)
    assert dataset[:] == samples
    assert kind(shutil.copytree(folder, tmp_path / "copy")).identity == dataset.identity


@each_format
def test_growth_by_further_shards(folder, tmp_path, write):
    kind, _ = write(tmp_path / "before", [8, 8])
    _, samples = write(folder, [8, 8, 8])
    write(tmp_path / "other", [8, 7, 9])
    with loader_of(kind(tmp_path / "before")) as loader:
        seen = [int(sample["cls"]) for sample in next(iter(loader))]
        state = loader.state_dict()
    with pytest.raises(CheckpointMismatch):
        loader_of(kind(folder)).load_state_dict(state)
    for changed in (kind(tmp_path / "other"), kind(folder, columns="cls")):
        with pytest.raises(ValueError, match="does not provably begin"):
            loader_of(changed, on_mismatch="amend").load_state_dict(state)
    grown = loader_of(kind(folder), on_mismatch="amend")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        grown.load_state_dict(state)
    assert set(seen).isdisjoint(checked_epoch(grown, samples))
    assert sorted(checked_epoch(grown, samples)) == list(range(24))


@each_format
def test_columns_transforms_and_the_adapter(folder, write):
    kind, samples = write(folder, [3, 3])
    dataset = kind(folder, columns=["cls", "bin"], column_transforms={"bin": len}, adapter=lambda s: list(s.items()))
    assert dataset[4] == [("cls", samples[4]["cls"]), ("bin", 100)]
    for options in ({"columns": ["cls", "jpg"]}, {"column_transforms": {"jpg": len}}):
        with pytest.raises(ValueError, match="'jpg', which is not among"):
            kind(folder, **options)


@each_format
def test_a_delta_table_is_refused(folder, write):
    kind, _ = write(folder, [1])
    (folder / "index.json").unlink(missing_ok=True)
    (folder / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta Lake"):
        kind(folder)
