"""Reads samples that are byte ranges of files, in the way that suits the storage and the plan.

- A local file is read directly.
- A remote one is read in whole blocks if the plan uses them up while they are cached. The blocks are then the rows of
  a `Table`, which caches them and loads them ahead. So are compressed files, wherever they are.
- Otherwise each step's own ranges are fetched, a few steps ahead.

All three give the same bytes, so a wrong choice costs only time.
"""

import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from planned_fetch.datasets.description import Description
from planned_fetch.datasets.source import Source
from planned_fetch.io.cache import BackgroundLoader, Cache, open_cache
from planned_fetch.io.disk_cache import CacheItem, Entry, key_of
from planned_fetch.io.files import MAX_REQUEST_BYTES, ByteRange, RemoteFiles
from planned_fetch.io.scan import Opened, Record
from planned_fetch.planning.lookahead import Lookahead
from planned_fetch.tables.budget import USABLE_SHARE, bytes_in_use
from planned_fetch.tables.gather import Request, positions_among
from planned_fetch.tables.prefetch import FailureLog
from planned_fetch.tables.storage import Storage
from planned_fetch.tables.table import Table
from planned_fetch.tables.warmed import WarmedRows, Warming
from planned_fetch.util import Indices, distinct, lazy, size_text

_COLUMN = "bytes"
# A sample of this size is worth a request of its own, if that spares other processes from reading it too.
_LARGE_SAMPLE_BYTES = 2**15
# Below this size, a request's own headers are a good part of what it moves.
_TINY_SAMPLE_BYTES = 2**12
# Within a block, a request reads across a field of this size that is not selected.
_MAX_GAP_BYTES = 2**13
_SAMPLES_AHEAD, _MAX_BYTES_AHEAD, _MAX_STEPS_AHEAD = 1024, 2**28, 64
_THREADS = 8
_MAX_OPEN_FILES = 64
# Threads may still be reading this many earlier steps.
_RECENT_STEPS = 16
_SAMPLES_TO_JUDGE_BY = 256


class Ranges(NamedTuple):
    """Where some samples are. A sample's bytes are those of its ranges, joined."""

    # For each range, in the order of the samples: the number of its file, its offset and its length.
    files: Indices
    offsets: Indices
    lengths: Indices
    # How many ranges each sample has. None means one each.
    counts: Indices | None = None

    def bounds(self) -> Indices:
        """Return where each sample begins once all ranges are joined, and then where the last one ends."""
        bounds = np.append(0, self.lengths.cumsum(dtype=np.int64))
        return bounds if self.counts is None else bounds[np.append(0, self.counts.cumsum())]

    def runs(self) -> list[tuple[int, int, int]]:
        """Return the file, start and end of each run of ranges that follow each other without a gap."""
        if not len(self.files):
            return []
        ends = self.offsets + self.lengths
        breaks = np.flatnonzero((self.files[1:] != self.files[:-1]) | (self.offsets[1:] != ends[:-1]))
        firsts, lasts = np.append(0, breaks + 1), np.append(breaks, len(ends) - 1)
        return list(zip(self.files[firsts].tolist(), self.offsets[firsts].tolist(), ends[lasts].tolist(), strict=True))


class RangeReader:
    """Gives the bytes of samples by their indices. A `RangeSource` holds one, and hands it its hints.

    It is safe under threads, forks and pickling, and keeps nothing for each sample.
    """

    def __init__(
        self,
        opened: Opened,
        ranges_of: Callable[[Indices], Ranges],
        *,
        rule: Any,
        block_lengths: npt.ArrayLike,
        block_bytes: npt.ArrayLike,
        cache_bytes: int | None,
        cache_dir: str | os.PathLike[str] | None,
        decode_block: Callable[[Indices], pa.Array] | None = None,
        expansion: float = 1.0,
    ) -> None:
        """Make a reader of the files in `opened.records`.

        Args:
            opened: The files.
            ranges_of: Says where the samples with some indices are.
            rule: Plain values that, with the files, decide what `ranges_of` gives. They go into cache keys.
            block_lengths: The samples in each block.
            block_bytes: About how many stored bytes each block's samples have.
            cache_bytes: As for a table.
            cache_dir: As for a table.
            decode_block: If files are compressed, gives the bytes of the samples with a whole block's indices.
            expansion: How many times larger the blocks then are than they are stored.
        """
        self.cache = open_cache(cache_bytes, cache_dir)
        self._opened, self._ranges_of, self._is_compressed = opened, ranges_of, decode_block is not None
        key = key_of(rule, [record.cache_key for record in opened.records])
        self._blocks = _Blocks(opened, key, block_lengths, block_bytes, decode_block or self.read_block, expansion)
        self.is_remote = opened.files.is_remote
        self.is_direct = not (self.is_remote or self._is_compressed)
        self._hints, self._warmed = _Hints(self.cache), WarmedRows(self.cache, functools.partial(str, key))

    def read(self, indices: Indices) -> list[bytes]:
        """Return the bytes of each sample. A file that has changed raises `ValueError`."""
        if self.is_direct:
            return self._read_exactly(indices)
        if self._warmed and (cells := self._warmed.cells(_requests_for(indices))):
            self._opened.io_counter.add(bytes_used=sum(map(len, cells[_COLUMN])), cache_hits=len(indices))
            return list(cells[_COLUMN])
        if self._is_compressed or self._hints.reads_blocks or self._are_blocks_cached(indices):
            return list(self._table.gather(_requests_for(indices), len(indices))[_COLUMN])
        for step in reversed(self._hints.recent.copy()):
            if (positions := positions_among(step.indices, indices)) is not None:
                was_loaded = self.cache.is_loaded(step.item.key)
                try:
                    samples: list[bytes] = self.cache.get(step.item)[_COLUMN].take(positions).to_pylist()
                except (ValueError, FileNotFoundError):
                    # The fault may be in the file of another of the step's samples.
                    break
                self._opened.io_counter.add(bytes_used=sum(map(len, samples)), cache_hits=was_loaded * len(samples))
                return samples
        return self._read_exactly(indices)

    def read_block(self, indices: Indices) -> pa.Array:
        """Read the samples of one block in few, large requests, past the cache."""
        return self._read_joined(indices, _MAX_GAP_BYTES)

    def scan_block(self, block: int) -> list[bytes]:
        """Return the bytes of each of a block's samples, past the cache."""
        samples: list[bytes] = self._blocks.decode(block, [_COLUMN]).column(0).to_pylist()
        return samples

    def prefetch(self, lookahead: Lookahead, step: int) -> None:
        if self.is_direct:
            return
        if self._warmed:
            self._warmed.defer(functools.partial(self._prefetch, lookahead, step))
        else:
            self._prefetch(lookahead, step)

    def _prefetch(self, lookahead: Lookahead, step: int) -> None:
        if (hints := self._hints).process != os.getpid():
            hints = self._hints = _Hints(self.cache)
        try:
            with hints.lock:
                if lookahead is not hints.lookahead:
                    hints.reads_blocks = self._prefers_blocks(lookahead, step)
                    hints.lookahead, hints.steps = lookahead, {}
                if not hints.reads_blocks:
                    self._load_steps(hints, lookahead, step)
        except Exception as error:
            # If the step needs what failed, its own read raises the error.
            hints.log_failure(error)
        if hints.reads_blocks:
            self._table.prefetch(lookahead, step, _requests_for)

    def stop_prefetch(self) -> None:
        self._warmed.defer(None)
        hints, self._hints = self._hints, _Hints(self.cache)
        if hints.process == os.getpid():
            hints.loader.stop()
        if "_table" in vars(self):
            self._table.stop_prefetch()

    def warming(self, indices: Indices) -> Warming:
        """Return what the disk cache needs for these samples, which are in the order of their use."""
        if self._is_compressed:
            return self._table.warming(indices, _requests_for)

        def item_of(own: Indices) -> CacheItem:
            return CacheItem(key_of(self._blocks.key, own), lambda: {_COLUMN: self._read_joined(own, None)})

        warming = Warming(self._warmed)
        warming.add_groups(
            _COLUMN, indices, self._blocks.starts, lambda own: np.diff(self._ranges_of(own).bounds()), item_of
        )
        return warming.closed()

    def cache_need(self, lookahead: Lookahead) -> tuple[str, float] | None:
        if self.is_direct or (directory := self.cache.directory) is None:
            return None
        if self._prefers_blocks(lookahead, 0):
            return directory, bytes_in_use(self._table.blocks, lookahead)
        return directory, self._steps_ahead(lookahead) * self._step_bytes(lookahead)

    def advice(self, lookahead: Lookahead) -> str | None:
        if self.is_direct:
            return None
        if self._prefers_blocks(lookahead, 0):
            return self._table.advice(lookahead, _requests_for)
        if self._blocks.total_bytes <= self._room(lookahead):
            return None
        said, sample_bytes = [], self._blocks.sample_bytes
        if sample_bytes < _LARGE_SAMPLE_BYTES:
            window = max(int(self._room(lookahead) / self._blocks.mean_bytes) - 1, 1)
            said.append(
                f"This order takes a request for each remote sample of about {size_text(sample_bytes)}. For large "
                f"requests, plan with shuffle=BlockShuffle(window_blocks={window}) or a smaller window."
            )
        if not self._reads_ahead(lookahead):
            said.append(
                f"Each of the {lookahead.process_count} workers will fetch remote samples only when a batch needs "
                "them. Give the dataset a cache_dir=, so that they are fetched ahead and together."
            )
        return " ".join(said) or None

    # Exact ranges.

    def _read_exactly(self, indices: Indices) -> list[bytes]:
        ranges = self._ranges_of(indices)
        wanted = ranges.files.tolist(), ranges.offsets.tolist(), ranges.lengths.tolist()
        pieces = None if self._opened.files.is_remote else _read_from_disk(self._opened, *wanted)
        if pieces is None:
            pieces = read_ranges(self._opened, list(zip(*wanted, strict=True)))
        self._opened.io_counter.add(bytes_used=sum(wanted[2]))
        if ranges.counts is None:
            return pieces
        bounds = itertools.accumulate(ranges.counts.tolist(), initial=0)
        return [b"".join(pieces[first:end]) for first, end in itertools.pairwise(bounds)]

    def _read_joined(self, indices: Indices, max_gap_bytes: int | None) -> pa.Array:
        ranges = self._ranges_of(indices)
        wanted = [
            (file, offset, min(end - offset, MAX_REQUEST_BYTES))
            for file, start, end in ranges.runs()
            for offset in range(start, end, MAX_REQUEST_BYTES)
        ]
        return _binary_array(b"".join(read_ranges(self._opened, wanted, max_gap_bytes)), ranges)

    def _load_steps(self, hints: "_Hints", lookahead: Lookahead, step: int) -> None:
        """Queue this step and the next ones of its epoch, and let go of those that are past."""
        if not self._reads_ahead(lookahead):
            return
        ahead, epoch = self._steps_ahead(lookahead), lookahead.between_amendments(step).epoch_around(step)
        wanted = range(step, min(step + ahead + 1, epoch.stop))
        if step not in hints.steps or wanted[-1] not in hints.steps:
            # Twice as many, since planning many steps costs little more than planning one.
            hints.steps = self._planned(lookahead, range(step, min(wanted.stop + ahead, epoch.stop)))
        if len(hints.recent) == _RECENT_STEPS:
            self.cache.discard(hints.recent[0].item.key)
        hints.recent.append(hints.steps[step])
        items = [hints.steps[number].item for number in wanted if len(hints.steps[number].indices)]
        self.cache.prefer([item.key for item in items])
        hints.loader.load(items)

    def _planned(self, lookahead: Lookahead, steps: range) -> dict[int, "_Step"]:
        indices, numbers = lookahead.reads(steps)
        planned = {}
        for step, own in zip(steps, np.split(indices, numbers.searchsorted(steps[1:])), strict=True):
            own = distinct(own)
            planned[step] = _Step(own, CacheItem(key_of(self._blocks.key, own), functools.partial(self._load, own)))
        return planned

    def _load(self, indices: Indices) -> Entry:
        return {_COLUMN: self._read_joined(indices, 0) if len(indices) else pa.array([], pa.large_binary())}

    def _reads_ahead(self, lookahead: Lookahead) -> bool:
        """A worker cannot know which steps will be its own, so it reads ahead only if all gain by it."""
        return self.cache.is_shared or lookahead.process_count == 1

    def _steps_ahead(self, lookahead: Lookahead) -> int:
        wanted = max(_SAMPLES_AHEAD // lookahead.share_size, 2 * lookahead.process_count)
        affordable = min(self._room(lookahead) / 2, _MAX_BYTES_AHEAD) / self._step_bytes(lookahead)
        return int(min(wanted, affordable, _MAX_STEPS_AHEAD))

    def _step_bytes(self, lookahead: Lookahead) -> float:
        """Estimate the bytes of a step, for all the ranks that share the cache."""
        ranks = lookahead.ranks_on_this_machine if self.cache.is_shared else 1
        return max(ranks * lookahead.share_size * self._blocks.sample_bytes, 1)

    # Whole blocks.

    @lazy
    def _table(self) -> Table:
        """The blocks as a table. It is made at first use, since it has an object for each block."""
        return Table(self._blocks, [_COLUMN], None, None, cache=self.cache)

    def _are_blocks_cached(self, indices: Indices) -> bool:
        if not self.cache.is_shared or self._hints.recent:
            return False
        blocks = self._table.blocks
        return all(self.cache.is_loaded(blocks.key_of(each)) for each in distinct(blocks.numbers_of(indices)).tolist())

    def _prefers_blocks(self, lookahead: Lookahead, step: int) -> bool:
        """Return whether to read whole blocks for this plan. Each cache then reads all of every block."""
        blocks, is_shared = self._blocks, self.cache.is_shared
        if self._is_compressed:
            return True
        readers = lookahead.ranks_on_this_machine if is_shared else 1 / lookahead.process_count
        if lookahead.world_size > readers and blocks.sample_bytes >= _LARGE_SAMPLE_BYTES:
            return False
        all_fit = blocks.total_bytes <= self._room(lookahead)
        if lookahead.window_blocks is not None:
            return all_fit or (lookahead.window_blocks + 1) * blocks.mean_bytes <= self._room(lookahead)
        if not lookahead.is_shuffled and self._is_in_order(lookahead, step):
            return True
        # They are then fetched once for all epochs.
        return all_fit and (is_shared or blocks.sample_bytes < _TINY_SAMPLE_BYTES)

    def _is_in_order(self, lookahead: Lookahead, step: int) -> bool:
        """Return whether the next steps keep to few blocks. A planner that does not shuffle may follow a sampler."""
        steps = range(step, step + -(-_SAMPLES_TO_JUDGE_BY // lookahead.share_size))
        indices, _ = lookahead.of_all_ranks().reads(steps)
        touched = len(distinct(self._blocks.starts.searchsorted(indices, "right")))
        return touched <= 2 + 2 * len(indices) * self._blocks.sample_bytes / self._blocks.mean_bytes

    def _room(self, lookahead: Lookahead) -> float:
        return USABLE_SHARE * lookahead.cache_share * self.cache.bound_bytes


class RangeSource(Source):
    """A source whose samples come from a `RangeReader`, or that has none and reads local files itself."""

    _reader: RangeReader | None = None

    def prefetch(self, lookahead: Lookahead, step: int) -> None:
        if self._reader:
            self._reader.prefetch(lookahead, step)

    def stop_prefetch(self) -> None:
        if self._reader:
            self._reader.stop_prefetch()

    def cache_need(self, lookahead: Lookahead) -> tuple[str, float] | None:
        return self._reader.cache_need(lookahead) if self._reader else None

    def advice(self, lookahead: Lookahead) -> str | None:
        return self._reader.advice(lookahead) if self._reader else None


def reader_of(source: RangeSource) -> RangeReader | None:
    return source._reader  # noqa: SLF001


class _Step(NamedTuple):
    """The ascending indices that one step reads, and the cache item that has their bytes."""

    indices: Indices
    item: CacheItem


class _Hints:
    """What one process has made of its hints. A pickled copy has had none."""

    def __init__(self, cache: Cache) -> None:
        self.process, self.lock, self._cache = os.getpid(), threading.Lock(), cache
        self.log_failure = FailureLog()
        self.loader = BackgroundLoader(cache, _THREADS, self.log_failure)
        self.lookahead: Lookahead | None = None
        self.reads_blocks = False
        # The steps that are planned, and those that were last hinted.
        self.steps: dict[int, _Step] = {}
        self.recent: deque[_Step] = deque(maxlen=_RECENT_STEPS)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hints, (self._cache,)


class _Blocks(Storage):
    """The samples as a table, whose one column has their bytes."""

    identity = Description()
    schema = pa.schema({_COLUMN: pa.large_binary()})
    # So that one epoch reads the files once, however few blocks they have.
    loads_across_epochs = False

    def __init__(
        self,
        opened: Opened,
        key: str,
        lengths: npt.ArrayLike,
        sizes: npt.ArrayLike,
        read: Callable[[Indices], pa.Array],
        expansion: float,
    ) -> None:
        self.io_counter, self.key, self.expansion = opened.io_counter, key, expansion
        self.is_remote, self.fork_safe = opened.files.is_remote, opened.files.fork_safe
        self.block_lengths = np.asarray(lengths, np.int64).tolist()
        self.starts = np.cumsum([0, *self.block_lengths], dtype=np.int64)
        self._sizes, self._read = np.asarray(sizes, np.int64), read
        self.total_bytes = max(int(self._sizes.sum()), 1)
        self.mean_bytes = self.total_bytes / max(len(self._sizes), 1)
        self.sample_bytes = self.total_bytes / max(int(self.starts[-1]), 1)

    def require_readable(self, columns: Sequence[str]) -> None:
        pass

    def decode(self, block: int, columns: Sequence[str]) -> pa.Table:
        return pa.table([self._read(np.arange(*self.starts[block : block + 2]))], self.schema)

    def block_key(self, block: int) -> str:
        return key_of(self.key, *self.starts[block : block + 2].tolist())

    def block_bytes(self, block: int, columns: Sequence[str]) -> int:
        return int(self._sizes[block])


def read_ranges(opened: Opened, wanted: Sequence[tuple[int, int, int]], max_gap_bytes: int | None = 0) -> list[bytes]:
    """Read ranges, each a file's number, an offset and a length. Raise if one of those files has changed."""
    records = [opened.records[number] for number in {each[0] for each in wanted}]
    ranges = [ByteRange(opened.records[number].path, offset, length) for number, offset, length in wanted]
    try:
        pieces = opened.files.read(ranges, max_gap_bytes)
    except (ValueError, FileNotFoundError):
        # A change is the true cause of any damage.
        _require_unchanged(opened, records)
        raise
    _require_unchanged(opened, records)
    return pieces


def _read_from_disk(opened: Opened, files: list[int], offsets: list[int], lengths: list[int]) -> list[bytes] | None:
    """Read local ranges with no Python for each. None if any fails, so that `read_ranges` says why."""
    pieces: list[bytes] = []
    for start in range(0, len(files), _MAX_OPEN_FILES):
        part = slice(start, start + _MAX_OPEN_FILES)
        descriptors: dict[int, int] = {}
        try:
            for number in set(files[part]):
                descriptors[number] = os.open(opened.records[number].path, os.O_RDONLY)
            pieces += map(os.pread, map(descriptors.__getitem__, files[part]), lengths[part], offsets[part])
        except OSError:
            return None
        finally:
            for descriptor in descriptors.values():
                os.close(descriptor)
    if (size := sum(map(len, pieces))) != sum(lengths):
        return None
    opened.io_counter.add(bytes_read=size)
    for number in set(files):
        opened.records[number].require_unchanged()
    return pieces


def cut(data: pa.Buffer, ranges: Ranges) -> pa.Array:
    """Return the bytes of some samples of one file, from all of that file's."""
    pieces = [data[start:end] for _, start, end in ranges.runs()]
    return _binary_array(pieces[0] if len(pieces) == 1 else b"".join(pieces), ranges)


def _require_unchanged(opened: Opened, records: Sequence[Record]) -> None:
    if isinstance(opened.files, RemoteFiles):
        # Asked for all at once. Only a file that is in doubt is then asked again, to say what has happened.
        versions = opened.files.versions([record.path for record in records])
        records = [record for record, now in zip(records, versions, strict=True) if now != record.version]
    for record in records:
        record.require_unchanged()


def _binary_array(joined: Any, ranges: Ranges) -> pa.Array:
    bounds = ranges.bounds()
    assert bounds[-1] == len(joined)
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(joined)])


def _requests_for(indices: Indices) -> list[Request]:
    return [([_COLUMN], indices)]
