"""Manifests, through Parquet and through a small format with arrays."""

import datetime
import multiprocessing
import os
import pickle
import shutil
from unittest import mock

import attrs
import numpy as np
import pyarrow.fs
import pytest

from planned_fetch import ParquetRows, ParquetWindows
from planned_fetch.datasets.source import IOCounter
from planned_fetch.io import manifest as manifest_module
from planned_fetch.io.disk_cache import DiskCache
from planned_fetch.io.files import ByteRange, LocalFiles
from planned_fetch.io.listing import find_files
from planned_fetch.io.manifest import open_dataset
from planned_fetch.io.scan import Contents, Format
from tests.sources.parquet_files import plain, values_of, write


def find_texts(files, entries):
    return find_files(files, entries, "text", lambda path: path.endswith(".txt")), {"note": ["é", 1.5, None]}


def scan_text(files, path, version):
    [data] = files.read([ByteRange(path, 0, version.size)])
    spaces = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(" ")).astype("<i8")
    return Contents({"head": data[:2], "words": len(spaces) + 1}, {"spaces": spaces, "grid": np.eye(2, 3, dtype="u1")})


TEXT = Format("text", 1, find_texts, scan_text)


def described(opened):
    records = [
        (each.path, each.values, each.fingerprint, each.cache_key, {n: a.tolist() for n, a in each.arrays.items()})
        for each in opened.records
    ]
    return opened.values, records


@pytest.fixture
def texts(tmp_path):
    (folder := tmp_path / "texts").mkdir()
    for name, text in {"a": "one two", "b": "one", "c": "x y " * 20_000}.items():
        (folder / f"{name}.txt").write_text(text)
    return folder


@pytest.fixture
def tables(tmp_path):
    for number in range(3):
        columns = {"id": [2 * number, 2 * number + 1], "episode_index": [number] * 2, "frame_index": [0, 1]}
        write(tmp_path / f"robot/data/day={number}/x.parquet", columns, row_group_size=1)
    (tmp_path / "robot/meta").mkdir()
    (tmp_path / "robot/meta/info.json").write_text('{"fps": 10}')
    return tmp_path / "robot"


@pytest.mark.parametrize(
    ("kind", "options"), [(ParquetRows, {}), (ParquetWindows, {"delta_timestamps": {"id": [0, 0.1]}})]
)
def test_a_manifest_changes_no_sample_and_no_identity(tmp_path, tables, kind, options):
    expected = kind(tables, **options)
    for _ in ("written", "read"):
        dataset = pickle.loads(pickle.dumps(kind(tables, manifest=tmp_path / "new/m", **options)))
        assert (dataset.identity, dataset.files) == (expected.identity, expected.files)
        assert list(dataset.block_lengths) == list(expected.block_lengths)
        assert plain(dataset[:]) == plain(expected[:])
    assert os.listdir(tmp_path / "new") == ["m"]


def test_opening_from_a_manifest_touches_no_other_file(tmp_path, tables):
    expected = ParquetRows(tables, manifest=tmp_path / "m")
    shutil.rmtree(tables)
    dataset = ParquetRows(tables, manifest=tmp_path / "m")
    assert (len(dataset), dataset.identity) == (6, expected.identity)
    with pytest.raises(FileNotFoundError, match=r"x\.parquet was removed or moved after the manifest .*/m was written"):
        dataset[0]


def test_one_manifest_serves_any_arguments(tmp_path):
    moments = {"at": [datetime.datetime(2020, 1, 1)], "id": [1]}
    path = write(tmp_path / "x.parquet", moments, use_deprecated_int96_timestamps=True, store_schema=False)
    for options in ({"columns": "id"}, {"int96_unit": "us"}, {}, {"where": "id > 0"}):
        dataset, expected = ParquetRows(path, manifest=tmp_path / "m", **options), ParquetRows(path, **options)
        assert (dataset.identity, plain(dataset[:])) == (expected.identity, plain(expected[:]))


def test_a_changed_file_fails_alone_and_a_new_one_is_not_seen(tmp_path, tables):
    ParquetRows(tables, manifest=tmp_path / "m")
    columns = {"id": [3, 2], "episode_index": [1, 1], "frame_index": [0, 1]}
    for day in (1, 7):
        write(tables / f"data/day={day}/x.parquet", columns, row_group_size=1)
    dataset = ParquetRows(tables, manifest=tmp_path / "m")
    assert (len(dataset), dataset[0]["id"]) == (6, 0)
    with pytest.raises(
        ValueError, match=r"day=1/x\.parquet has changed since the manifest .* write the manifest again"
    ):
        dataset[2]


def test_a_copy_with_the_same_times_matches_and_a_write_between_the_probes_does_not(tmp_path, texts):
    open_dataset(TEXT, texts, None, 1, tmp_path / "m")
    shutil.copytree(texts.rename(tmp_path / "original"), texts)
    records = open_dataset(TEXT, texts, None, 1, tmp_path / "m").records
    for record in records:
        record.require_unchanged()
    with (texts / "c.txt").open("r+b") as file:
        file.seek(10_000)
        file.write(b"z")
    with pytest.raises(ValueError, match=r"c\.txt has changed .* written to"):
        records[2].require_unchanged()


def test_a_manifest_of_something_else_is_refused(tmp_path, tables, texts, monkeypatch):
    ParquetRows(tables, manifest=(path := tmp_path / "m"))
    with pytest.raises(ValueError, match=r"/m was written for other paths: it has .*robot, where paths has .*data"):
        ParquetRows(tables / "data", manifest=path)
    with pytest.raises(ValueError, match="it has 1 entries, where paths has 2"):
        ParquetRows([tables, texts], manifest=path)
    with pytest.raises(ValueError, match="is of parquet files, but this dataset reads text files"):
        open_dataset(TEXT, tables, None, 1, path)
    with pytest.raises(ValueError, match="written by another planned_fetch"):
        open_dataset(attrs.evolve(TEXT, name="parquet", version=0), tables, None, 1, path)
    monkeypatch.chdir(tmp_path)
    assert values_of(ParquetRows("./robot/", manifest="m")) == list(range(6))


@pytest.mark.parametrize("rewrite", [False, True])
def test_what_is_no_manifest_is_neither_read_nor_overwritten(texts, rewrite):
    with pytest.raises(ValueError, match=r"a\.txt is not a manifest"):
        open_dataset(TEXT, texts, None, 1, texts / "a.txt", rewrite=rewrite)
    assert (texts / "a.txt").read_text() == "one two"
    with pytest.raises(ValueError, match="is a folder"):
        open_dataset(TEXT, texts, None, 1, texts, rewrite=rewrite)
    with pytest.raises(TypeError, match="manifest must be a path"):
        open_dataset(TEXT, texts, None, 1, True, rewrite=rewrite)
    with pytest.raises(OSError, match="cannot be written"):
        open_dataset(TEXT, texts, None, 1, texts / "a.txt/m", rewrite=rewrite)


def test_any_changed_byte_and_any_cut_is_noticed(tmp_path, texts):
    open_dataset(TEXT, texts / "a.txt", None, 1, path := tmp_path / "m")
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for data in [*flipped, *(whole[:at] for at in range(len(whole))), whole + b"\n"]:
        path.unlink()
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"/m (is damaged|is not a manifest|has version)"):
            open_dataset(TEXT, texts / "a.txt", None, 1, path)


@pytest.mark.parametrize("name", ["secret.txt", "texts/../secret.txt"])
def test_no_name_leads_outside_the_paths(tmp_path, texts, name):
    (tmp_path / "secret.txt").write_text("no")
    stray = attrs.evolve(TEXT, find=lambda files, entries: ([f"{tmp_path}/{name}"], {}))
    open_dataset(stray, texts / "*.txt", None, 1, tmp_path / "m")
    with pytest.raises(ValueError, match=r"secret\.txt, which is outside paths"):
        open_dataset(TEXT, texts / "*.txt", None, 1, tmp_path / "m")


def test_the_arrays_of_a_large_manifest_are_read_and_checked_at_their_first_use(tmp_path, texts, monkeypatch):
    monkeypatch.setattr(manifest_module, "_FIRST_READ_BYTES", 64)
    expected = described(open_dataset(TEXT, texts, None, 1, path := tmp_path / "m"))
    opened = open_dataset(TEXT, texts, None, 1, path)
    assert described(opened) == expected
    pickled = pickle.dumps(opened)
    assert len(pickled) < 10_000
    assert described(pickle.loads(pickled)) == expected
    data = bytearray(path.read_bytes())
    data[-1000] ^= 1
    path.unlink()
    path.write_bytes(data)
    first, _, last = open_dataset(TEXT, texts, None, 1, path).records
    assert first.arrays["spaces"].tolist() == [3]
    with pytest.raises(ValueError, match="an index does not match its checksum"):
        last.arrays["spaces"]


def test_a_failed_write_leaves_the_earlier_manifest_and_nothing_else(tmp_path, texts):
    open_dataset(TEXT, texts, None, 1, path := tmp_path / "out/m")
    (texts / "d.txt").write_text("new")
    with mock.patch("os.fsync", side_effect=OSError("full")), pytest.raises(OSError, match="cannot be written"):
        open_dataset(TEXT, texts, None, 1, path, rewrite=True)
    assert os.listdir(path.parent) == ["m"]
    assert len(open_dataset(TEXT, texts, None, 1, path).records) == 3
    open_dataset(TEXT, texts, None, 1, path, rewrite=True)
    assert len(open_dataset(TEXT, texts, None, 1, path).records) == 4


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_of_ranks_that_start_together_one_scans(tmp_path, texts):
    context = multiprocessing.get_context("fork")
    scans, barrier = context.Value("i"), context.Barrier(3)

    def scan(*arguments):
        with scans.get_lock():
            scans.value += 1
        return scan_text(*arguments)

    def rank():
        barrier.wait()
        assert len(open_dataset(attrs.evolve(TEXT, scan=scan), texts, None, 1, tmp_path / "m").records) == 3

    ranks = [context.Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert ([process.exitcode for process in ranks], scans.value) == ([0, 0, 0], 3)


def test_the_cache_keeps_a_scan_until_its_file_changes(tmp_path, texts):
    kind, cache = attrs.evolve(TEXT, scan=mock.Mock(wraps=scan_text)), DiskCache(tmp_path / "cache", None)
    expected = described(open_dataset(TEXT, texts, None, 1))
    assert [described(open_dataset(kind, texts, None, 1, cache=cache)) for _ in range(2)] == [expected] * 2
    assert kind.scan.call_count == 3
    (texts / "a.txt").write_text("on etwo")
    assert open_dataset(kind, texts, None, 1, cache=cache).records[0].arrays["spaces"].tolist() == [2]
    assert kind.scan.call_count == 4


def test_a_cached_index_is_not_pickled_and_is_made_again_only_from_the_same_file(tmp_path, texts):
    expected = described(open_dataset(TEXT, texts, None, 1))
    opened = open_dataset(TEXT, texts, None, 1, cache=DiskCache(tmp_path / "cache", None))
    assert described(opened) == expected
    pickled = pickle.dumps(opened)
    assert len(pickled) < 10_000
    shutil.rmtree(tmp_path / "cache")
    assert described(pickle.loads(pickled)) == expected
    shutil.rmtree(tmp_path / "cache")
    (texts / "a.txt").write_text("on etwo")
    with pytest.raises(ValueError, match=r"a\.txt has changed"):
        described(pickle.loads(pickled))


@pytest.mark.parametrize("library", ["pyarrow", "fsspec"])
def test_a_manifest_lies_on_the_file_system_of_its_paths(tmp_path, texts, library):
    system = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    if library == "fsspec":
        system = pytest.importorskip("fsspec").filesystem("dir", path=str(tmp_path), target_protocol="file")
    written, read = (open_dataset(TEXT, "dir://texts", system, 2, "dir://texts/m") for _ in range(2))
    assert described(read) == described(written)
    assert [record.manifest for record in read.records] == ["dir://texts/m"] * 3
    assert sorted(os.listdir(texts)) == ["a.txt", "b.txt", "c.txt", "m"]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("s-{08..10}.txt", ["s-08", "s-09", "s-10"]),
        ("s-{10..9}.txt", ["s-10", "s-9"]),
        ("{t,s}-{09,10}.txt", ["t-09", "t-10", "s-09", "s-10"]),
        ("{t,s}-1*", ["t-10", "s-10"]),
        ("s-{0,}9.txt", ["s-09", "s-9"]),
        ("u{1,2}.txt", ["u{1,2}"]),
        ("u{1,2}*", ["u{1,2}"]),
    ],
)
def test_braces_mean_what_they_do_in_a_shell_unless_a_name_has_them(tmp_path, pattern, names):
    for name in ("s-08", "s-09", "s-10", "s-9", "t-09", "t-10", "u1", "u2", "u{1,2}"):
        (tmp_path / f"{name}.txt").touch()
    found, _ = find_texts(LocalFiles(IOCounter()), [f"{tmp_path}/{pattern}"])
    assert found == [f"{tmp_path}/{name}.txt" for name in names]


def test_doubtful_paths_of_any_format(tmp_path, texts):
    files = LocalFiles(IOCounter())
    with pytest.raises(FileNotFoundError, match=r"no file or folder at .*/d\.txt"):
        find_texts(files, [f"{texts}/{{a,d}}.txt"])
    with pytest.raises(ValueError, match="more than 1,000,000 names"):
        find_texts(files, [f"{texts}/{{0..9999}}{{0..9999}}"])
    with pytest.raises(ValueError, match="twice"):
        find_texts(files, [f"{texts}/{{a,a}}.txt"])
    with pytest.raises(FileNotFoundError, match="no text file in"):
        find_texts(files, [f"{texts}/*.csv"])
    for name in ("train", "val"):
        (texts / f"{name}.txt").touch()
    with pytest.warns(UserWarning, match="has the splits train, val"):
        find_texts(files, [str(texts)])
    (texts / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="table of Delta Lake"):
        find_texts(files, [str(tmp_path)])
