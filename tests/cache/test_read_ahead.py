"""Reading by the plan: how much is read, when, and that it changes no sample."""

import itertools
import re
import warnings
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist
from torch.utils.data import ConcatDataset, Subset

from planned_fetch import (
    BlockShuffle,
    FetchError,
    Mixture,
    PaimonRows,
    ParquetRows,
    ParquetWindows,
    PlannedSampleLoader,
    Planner,
    SampleKey,
)
from planned_fetch.formats.parquet.storage import ParquetFiles
from planned_fetch.tables.rows import table_of
from tests.cache.tables import (
    ROW_BYTES,
    assert_rows,
    bytes_in,
    finish_reading_ahead,
    passes,
    read_ahead_threads,
    read_steps,
    write_numbers,
)
from tests.datasets import FORK, FORK_THREADS, FORKSERVER, INLINE, THREADS, worker_processes
from tests.paimon_tables import episodes, write_table
from tests.ranks import on_ranks
from tests.sources.comparing import assert_same
from tests.sources.test_rows import TYPED

pytestmark = pytest.mark.filterwarnings("ignore:This order uses", "ignore:Each of the")

BLOCKS, BLOCK_LENGTH, WINDOW = 120, 512, 4
BUDGET = BLOCKS * BLOCK_LENGTH * ROW_BYTES // 10
SHUFFLES = [False, True, BlockShuffle(window_blocks=WINDOW)]


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return write_numbers(tmp_path_factory.mktemp("numbers") / "rows.parquet", BLOCKS, BLOCK_LENGTH)


def open_rows(path, shuffle, cache_dir=None, cache_bytes=BUDGET, batch_size=64):
    dataset = ParquetRows(path, cache_bytes=cache_bytes, cache_dir=cache_dir)
    return dataset, Planner(dataset, global_batch_size=batch_size, seed=3, shuffle=shuffle)


@pytest.mark.parametrize(("shuffle", "most_passes"), list(zip(SHUFFLES, [1.05, 15, 1.15], strict=True)))
@pytest.mark.parametrize("is_shared", [False, True])
def test_an_epoch_of_a_table_ten_times_the_cache(numbers, tmp_path, shuffle, most_passes, is_shared):
    dataset, planner = open_rows(numbers, shuffle, tmp_path if is_shared else None)
    cache, sizes = table_of(dataset).blocks.cache, []
    stats = read_steps(dataset, planner, planner.steps(0), lambda: sizes.append(cache.held_bytes))
    assert 1 <= passes(stats, dataset) <= most_passes
    assert max(*sizes, bytes_in(tmp_path)) <= BUDGET
    assert stats.bytes_used == pytest.approx(table_of(dataset).block_sizes().stored_bytes.sum(), rel=0.001)


def read_in_step(rank, path, shuffle, cache_dir):
    warnings.simplefilter("ignore")
    dataset, planner = open_rows(path, shuffle, cache_dir, batch_size=256)
    settings = {"rank": rank, "world_size": 2, "num_workers": 2, "multiprocessing_context": "fork"}
    return passes(read_steps(dataset, planner, planner.steps(0), dist.barrier, prefetch_factor=2, **settings), dataset)


# Under BlockShuffle it takes 1.1 to 1.2 passes, depending on how the four workers are scheduled.
@pytest.mark.parametrize(("shuffle", "most_passes"), [(SHUFFLES[2], 1.25), (True, 15)])
def test_two_ranks_of_two_workers_read_as_one(numbers, tmp_path, shuffle, most_passes):
    assert 0.95 <= sum(on_ranks(2, read_in_step, numbers, shuffle, tmp_path)) <= most_passes
    assert bytes_in(tmp_path) <= BUDGET


def test_a_machine_takes_out_the_rows_of_its_own_ranks(numbers, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    found = []
    for rank in (2, 3):
        dataset, planner = open_rows(numbers, True, tmp_path)
        # Two of eight ranks have room for the rows of 240 steps.
        stats = read_steps(dataset, planner, range(150), finish_reading_ahead, rank=rank, world_size=8)
        found.append(passes(stats, dataset))
    # One pass, and what fits of the next.
    assert 1 <= found[0] < 1.5
    assert found[1] < 0.05


def test_row_subsets_shrink_when_an_amendment_enlarges_the_batch(numbers):
    dataset, planner = open_rows(numbers, True, batch_size=16)
    planner = planner.amend(5, global_batch_size=512)
    # A pass before the amendment, and three for a fifth of the table after it.
    assert passes(read_steps(dataset, planner, range(5 + 24)), dataset) <= 4.5


def test_a_resume_reads_only_the_window_for_its_first_batch(numbers):
    dataset, planner = open_rows(numbers, SHUFFLES[2], cache_bytes=4 * BUDGET)
    middle = planner.steps_per_epoch // 2 + 3
    read_steps(dataset, planner, range(middle, middle + 1), finish_reading_ahead)
    assert WINDOW <= dataset.io_counter.total().requests <= WINDOW + 1


@pytest.mark.parametrize("shuffle", [False, SHUFFLES[2]])
def test_only_the_first_step_waits_for_a_block(numbers, shuffle):
    dataset, planner = open_rows(numbers, shuffle)
    stats = read_steps(dataset, planner, range(200), finish_reading_ahead)
    assert stats.samples - 64 <= stats.cache_hits <= stats.samples


def test_a_table_that_fits_is_read_once_and_then_joined(numbers):
    dataset, planner = open_rows(numbers, True, cache_bytes=20 * BUDGET)
    assert read_steps(dataset, planner, range(50), finish_reading_ahead).requests == BLOCKS
    assert dataset.is_in_memory()


@pytest.mark.read_ahead_may_fail
def test_a_fault_ahead_is_raised_by_the_step_that_needs_the_block(numbers):
    dataset, planner = open_rows(numbers, False)
    decode = ParquetFiles.decode

    def decode_all_but_one(self, block, columns):
        if block == 2:
            raise ValueError("The third block is damaged.")
        return decode(self, block, columns)

    with mock.patch.object(ParquetFiles, "decode", decode_all_but_one), pytest.raises(FetchError) as raised:
        read_steps(dataset, planner, range(100), finish_reading_ahead)
    assert raised.value.step == 2 * BLOCK_LENGTH // 64
    assert "third block" in str(raised.value.__cause__)


def test_closing_ends_the_threads(numbers):
    dataset, planner = open_rows(numbers, True)
    read_steps(dataset, planner, range(1))
    assert read_ahead_threads() == []


def test_keys_off_the_plan_and_seeks_give_the_right_rows(numbers):
    dataset, planner = open_rows(numbers, True)
    with PlannedSampleLoader(dataset, planner) as loader:
        for step in (0, 500, 499, 2000, 1):
            loader.seek(step)
            assert_rows(next(iter(loader)), planner.plan(step).keys.indices())
            samples = loader.fetch_samples([SampleKey(7), SampleKey(60_000)])
            assert [int(sample["id"]) for sample in samples.values()] == [7, 60_000]


def test_killed_workers_change_no_batch(numbers, tmp_path):
    dataset, planner = open_rows(numbers, True, tmp_path)
    before, steps = set(worker_processes()), itertools.count()

    def kill_now_and_then():
        if next(steps) % 60 == 1:
            next(worker for worker in worker_processes() if worker not in before).kill()

    assert read_steps(dataset, planner, range(170), kill_now_and_then, num_workers=2).restarts == 3


def assert_as_without_a_plan(dataset, unplanned, shuffle, execution):
    planner = Planner(dataset, global_batch_size=8, seed=1, shuffle=shuffle)
    with PlannedSampleLoader(dataset, planner, collate_fn=list, **execution) as loader:
        for samples in itertools.chain(loader, itertools.islice(loader, 3)):
            assert_same(samples, unplanned.__getitems__(loader.last_plan.keys.indices()))


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("execution", [INLINE, THREADS, FORK_THREADS])
def test_windows_are_the_same_through_a_small_cache(tmp_path, shuffle, execution):
    rows = episodes([30, 1, 55, 20] * 4)
    pq.write_table(rows.take(np.roll(np.arange(len(rows)), 40)), path := tmp_path / "a.parquet", row_group_size=25)
    settings = {
        "frame_offsets": {"action": range(4), "reward": [-9, 0], "task": [-9, 0]},
        "boundary": "pad",
        "pad_values": {"reward": -1},
    }
    dataset = ParquetWindows(path, cache_bytes=11_000, cache_dir=tmp_path / "cache" if execution else None, **settings)
    assert_as_without_a_plan(dataset, ParquetWindows(path, **settings), shuffle, execution)


@pytest.mark.parametrize("execution", [INLINE, FORK, FORKSERVER])
def test_every_type_is_the_same_in_row_subsets(tmp_path, execution):
    rows = pa.concat_tables([TYPED.take([row] * 10 + [row + 1] * 10) for row in (0, 2, 4)] * 3)
    table = write_table(tmp_path, rows, commits=9)
    dataset = PaimonRows(table, cache_bytes=15_000, cache_dir=tmp_path / "cache")
    assert_as_without_a_plan(dataset, PaimonRows(table), True, execution)


def test_tables_inside_other_datasets_follow_the_plan_too(numbers):
    tables = [ParquetRows(numbers, cache_bytes=BUDGET) for _ in range(2)]
    dataset = ConcatDataset([Subset(tables[0], range(0, 60_000, 2)), Subset(tables[1], range(5000))])
    with PlannedSampleLoader(dataset, Planner(dataset, global_batch_size=64)) as loader:
        for batch in itertools.islice(loader, 40):
            indices = loader.last_plan.keys.indices()
            assert_rows(batch, np.where(indices < 30_000, 2 * indices, indices - 30_000))
    assert tables[0].io_counter.total().requests <= 1.5 * BLOCKS
    assert tables[1].io_counter.total().requests == 10


def advice_for(path, shuffle, cache_dir=None, cache_bytes=BUDGET, **settings):
    dataset, planner = open_rows(path, shuffle, cache_dir, cache_bytes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        read_steps(dataset, planner, range(1), **settings)
    return " ".join(str(each.message) for each in caught if each.category is UserWarning)


@pytest.mark.parametrize("shuffle", [True, BlockShuffle(window_blocks=40)])
def test_each_remedy_in_the_advice_silences_it(numbers, shuffle):
    advice = advice_for(numbers, shuffle)
    window, cache_bytes = map(int, re.search(r"BlockShuffle\(window_blocks=(\d+)\).* to ([\d_]+)", advice).groups())
    assert window >= WINDOW
    assert advice_for(numbers, BlockShuffle(window_blocks=window)) == ""
    assert advice_for(numbers, shuffle, cache_bytes=cache_bytes) == ""


def advised_epoch(dataset, after_each=lambda: None, **settings):
    planner = Planner(dataset, global_batch_size=256, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        stats = read_steps(dataset, planner, planner.steps(0), after_each)
    return " ".join(str(each.message) for each in caught), stats.bytes_read / stats.bytes_used


def test_the_advice_counts_the_blocks_of_a_length_group(numbers):
    def epoch(group, cache_bytes):
        lengths = np.random.default_rng(0).integers(1, 1000, BLOCKS * BLOCK_LENGTH)
        dataset = ParquetRows(numbers, cache_bytes=cache_bytes)
        return advised_epoch(dataset, shuffle=SHUFFLES[2], lengths=lengths, group_by_length=group)

    group, cache_bytes = map(int, re.search(r"group_by_length=(\d+).* to ([\d_]+)", epoch(50, BUDGET)[0]).groups())
    for advice, read in epoch(group, BUDGET), epoch(50, cache_bytes):
        assert advice == ""
        assert read <= 1.3


@pytest.mark.parametrize("shuffle", SHUFFLES[1:])
def test_the_tables_of_a_mixture_keep_to_one_bound(tmp_path, shuffle):
    lengths = {"a": 128, "b": 256, "c": 384}
    paths = {name: write_numbers(tmp_path / f"{name}.parquet", 20, length) for name, length in lengths.items()}

    def epoch(cache_bytes):
        tables = {name: ParquetRows(path, cache_dir=tmp_path, cache_bytes=cache_bytes) for name, path in paths.items()}
        caches, held = [table_of(table).blocks.cache for table in tables.values()], []
        found = advised_epoch(
            Mixture(tables, lengths), lambda: held.append(sum(cache.held_bytes for cache in caches)), shuffle=shuffle
        )
        assert max(held) <= cache_bytes
        return found

    # Each would fit alone.
    advice, read = epoch(24 * 384 * ROW_BYTES)
    assert read <= (4 if shuffle is True else 1.15)
    assert ("its share of cache_bytes" in advice) == (shuffle is True)
    assert epoch(30 * sum(lengths.values()) * ROW_BYTES)[0] == ""


def test_workers_without_a_shared_cache_are_advised_of_one(numbers, tmp_path):
    assert "Give the dataset a cache_dir=" in advice_for(numbers, False, num_workers=2)
    assert advice_for(numbers, False, tmp_path, num_workers=2) == ""
    assert advice_for(numbers, False) == ""


def test_block_sizes_need_no_read(numbers):
    dataset = ParquetRows(numbers, columns="vector")
    stored, decoded = table_of(dataset).block_sizes()
    groups = map(pq.read_metadata(numbers).row_group, range(BLOCKS))
    assert stored.tolist() == [group.column(1).total_compressed_size for group in groups]
    assert decoded.tolist() == [BLOCK_LENGTH * (ROW_BYTES - 8)] * BLOCKS
    assert dataset.io_counter.total().requests == 0


def test_the_advice_holds_for_text_that_compresses_well(tmp_path):
    rows = pa.table({"text": [f"{row:08d}" * 12 for row in range(20_000)]})
    pq.write_table(rows, path := tmp_path / "a.parquet", row_group_size=500)

    def first_epoch(shuffle, cache_bytes):
        dataset, planner = open_rows(path, shuffle, cache_bytes=cache_bytes)
        with warnings.catch_warnings(record=True) as caught, PlannedSampleLoader(dataset, planner) as loader:
            warnings.simplefilter("always", UserWarning)
            assert sorted(text for batch in loader for text in batch["text"]) == rows["text"].to_pylist()
            return " ".join(str(each.message) for each in caught), passes(loader.stats(), dataset)

    advice, _ = first_epoch(True, 400_000)
    window, cache_bytes = map(int, re.search(r"window_blocks=(\d+)\).* to ([\d_]+)", advice).groups())
    assert cache_bytes >= rows.nbytes
    assert first_epoch(True, cache_bytes)[1] <= 1.15
    assert first_epoch(BlockShuffle(window_blocks=window), 400_000)[1] <= 1.3


@pytest.mark.read_ahead_may_fail
def test_a_failure_to_look_ahead_is_warned_of_once(numbers, caplog):
    dataset, planner = open_rows(numbers, False)
    with mock.patch("planned_fetch.tables.prefetch.budget_at", side_effect=RuntimeError("No budget.")):
        read_steps(dataset, planner, range(5))
    assert ["No budget." in record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == [True]
