"""The base class of datasets whose samples are byte ranges of shards, such as tar files.

A format says which files there are, where each sample is in its file, and what a sample's bytes mean. The order of the
samples, the blocks and the identity are stored formats.
"""

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt
import pyarrow as pa
from torch.utils.data import Dataset

from planned_fetch.collate import WholeDict, WholeList
from planned_fetch.datasets.array_cache import ArrayCache
from planned_fetch.datasets.description import Description, canonical, digest
from planned_fetch.io.disk_cache import DiskCache
from planned_fetch.io.filesystems import Paths
from planned_fetch.io.manifest import Location, open_dataset
from planned_fetch.io.progress import with_progress
from planned_fetch.io.scan import Format, Opened, Record, Scanners
from planned_fetch.io.streams import decompressed, require_decodable
from planned_fetch.tables import growth
from planned_fetch.tables.ranges import RangeReader, Ranges, RangeSource, cut
from planned_fetch.tables.rows import Transform, Transforms
from planned_fetch.tables.storage import joined_names, selected_columns
from planned_fetch.util import MAX_INT64, Indices, flag, lazy

# A shard that is not compressed has a block for each this many bytes. A stored format.
BLOCK_BYTES = 2**24


@attrs.frozen(eq=False)
class Shard:
    """One file that has samples."""

    record: Record
    count: int
    # A name that `io.streams` knows, and the size of the decoded bytes, in which offsets are counted.
    compression: str | None
    size: int
    # What stands for the file in the identity.
    content: str

    @property
    def block_lengths(self) -> Indices:
        """Equal parts of the samples. They follow from the size and the count, so that no index is needed."""
        blocks = 1 if self.compression else min(-(-self.size // BLOCK_BYTES), self.count)
        return np.diff(np.arange(blocks + 1) * self.count // blocks)


class ShardRows(RangeSource, Dataset[Any]):
    """A dataset with a dict for each sample of some shards, in the order of the files.

    A subclass defines `_parse`. By default, its format's scan gives the values `count`, `compression` and `size`, and
    the array `starts`, with one more entry for the last sample's end.

    Attributes:
        files: The shards that have samples.
    """

    identity: Description
    _reader: RangeReader

    def __init__(
        self,
        kind: Format,
        paths: Paths,
        *,
        columns: str | Sequence[str] | None,
        fill_missing: bool,
        filesystem: Any,
        manifest: Location | None,
        column_transforms: Mapping[str, Transform] | None,
        adapter: Transform | None,
        cache_bytes: int | None,
        cache_dir: str | os.PathLike[str] | None,
        max_concurrent_requests: int,
        executor: Scanners | None = None,
    ) -> None:
        self._kind, self._fill_missing = kind.name, flag(fill_missing, "fill_missing")
        cache = _index_cache(cache_dir)
        opened = open_dataset(kind, paths, filesystem, max_concurrent_requests, manifest, cache, executor=executor)
        self._shards = shards = [shard for shard in self._shards_of(opened) if shard.count]
        if not shards:
            raise ValueError(f"There is no sample in {paths!s:.200}. Check that these are the dataset's shards.")
        self._opened = attrs.evolve(opened, records=[shard.record for shard in shards])
        self._starts = np.cumsum([0, *(shard.count for shard in shards)], dtype=np.int64)
        self._choose_columns(columns, column_transforms, adapter)

        self.files = tuple(shard.record.path if opened.files.is_remote else Path(shard.record.path) for shard in shards)
        self.io_counter, self.fork_safe = opened.io_counter, opened.files.fork_safe
        self.identity, self.array_cache = self._identity_of(shards), ArrayCache.of(cache_dir)
        lengths = [shard.block_lengths for shard in shards]
        self.block_lengths = np.concatenate(lengths)
        compressed = [shard for shard in shards if shard.compression]
        for shard in compressed:
            require_decodable(shard.record.path, shard.size)
        sizes = [self._stored_bytes(shard) / shard.count * own for shard, own in zip(shards, lengths, strict=True)]
        self._reader = RangeReader(
            self._opened,
            self._ranges_of,
            rule=(kind.name, kind.version, self._columns),
            block_lengths=self.block_lengths,
            block_bytes=np.ceil(np.concatenate(sizes)),
            cache_bytes=cache_bytes,
            cache_dir=cache_dir,
            decode_block=self._decode_block if compressed else None,
            expansion=sum(shard.size for shard in shards) / sum(shard.record.size for shard in shards),
        )

    # What a format defines.

    @abstractmethod
    def _parse(self, shard: Shard, row: int, data: bytes, columns: Sequence[str] | None) -> dict[str, Any]:
        """Turn one sample's bytes into a dict. It may leave out what is not among `columns`."""

    def _shards_of(self, opened: Opened) -> list[Shard]:
        return [
            Shard(
                record,
                record.values["count"],
                record.values["compression"],
                record.values["size"],
                record.values.get("content") or record.fingerprint,
            )
            for record in opened.records
        ]

    def _column_names(self) -> Sequence[str] | None:
        """Return the columns that samples may have, or None if that is not known before they are read."""
        return None

    def _offsets_in(self, number: int, decoded: pa.Buffer | None) -> npt.NDArray[np.integer[Any]]:
        """Return where each sample of a shard begins, and then the end. `decoded` is all of a compressed one."""
        return self._shards[number].record.arrays["starts"]

    def _ranges_of(self, indices: Indices, decoded: pa.Buffer | None = None) -> Ranges:
        """Return what to read for these samples. By default that is each one whole."""
        numbers, rows = self._located(indices)
        offsets = {number: self._offsets_in(number, decoded) for number in set(numbers.tolist())}
        if len(offsets) == 1:
            [own] = offsets.values()
            starts, ends = own[rows].astype(np.int64), own[rows + 1].astype(np.int64)
        else:
            # One by one, since a shuffled batch has only a few samples of each shard.
            arrays = list(map(offsets.__getitem__, numbers.tolist()))
            starts, ends = (np.fromiter(map(np.ndarray.item, arrays, at.tolist()), np.int64) for at in (rows, rows + 1))
        return Ranges(numbers, starts, ends - starts)

    def _stored_bytes(self, shard: Shard) -> float:
        """Estimate how much of a shard is read for the selected columns."""
        return shard.record.size

    def _name_of(self, shard: Shard, row: int) -> str:
        """Name a sample at the start of a message."""
        return f"Sample {row} of {shard.record.path}"

    # The source.

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: Indices) -> list[Any]:
        return self._samples(indices, self._reader.read(indices), self._columns, self._required)

    def decode(self, sample: Any) -> Any:
        return self._transforms(sample)

    @lazy
    def decoded_keys(self) -> tuple[str, ...] | None:
        return tuple(self._transforms.by_column) if self._transforms.adapter is None else None

    def read_numbers(self, column: str) -> npt.NDArray[Any]:
        """Read one column of every sample, selected or not, for a planner's lengths or costs. All shards are read."""
        pieces, start, blocks = [], 0, len(self.block_lengths)
        for block in with_progress(range(blocks), "Reading a column: {} blocks", blocks):
            data = self._reader.scan_block(block)
            samples = self._samples(np.arange(start, start + len(data)), data, [column], [column])
            for index, sample in enumerate(samples, start):
                if isinstance(value := sample[column], bool) or not isinstance(value, int | float | np.number):
                    raise TypeError(f"A column of numbers is needed, but {column!r} is {value!r:.40} at index {index}.")
            pieces.append(np.array([sample[column] for sample in samples]))
            start += len(data)
        return np.concatenate(pieces)

    def require_extends(self, earlier: Description) -> None:
        """Raise unless the shards of the dataset with that identity are this one's first."""
        growth.require_same_settings(earlier, self.identity)
        count = (earlier.get("files") or "").partition("#")[0]
        if not count.isdigit() or self._identity_of(self._shards[: int(count)]) != earlier:
            raise growth.refusal(
                f"its {count} files are not the first {count} here. One was changed or removed, or a new one sorts "
                "before it. List the earlier files first in paths"
            )

    def _choose_columns(self, columns: Any, column_transforms: Any, adapter: Transform | None) -> None:
        if (known := self._column_names()) is None:
            # Any name may be right. One that is wrong fails at the first sample.
            given = [columns] if isinstance(columns, str) else columns if columns is not None else column_transforms
            known = list(given) if isinstance(given, Sequence | Mapping) else []
        self._columns = None if columns is None else selected_columns(columns, known)
        self._transforms = Transforms.checked(self._columns or known, column_transforms, adapter)
        self._required = self._columns or list(self._transforms.by_column)

    def _identity_of(self, shards: Sequence[Shard]) -> Description:
        """Build the identity. The files' names count only through their order."""
        contents = digest(canonical([[shard.content, shard.count] for shard in shards]))
        return Description.of(
            kind=self._kind,
            files=f"{len(shards)}{contents}",
            columns=None if self._columns is None else joined_names(self._columns),
            length=sum(shard.count for shard in shards),
        )

    def _samples(
        self, indices: Indices, data: Sequence[bytes], columns: Sequence[str] | None, required: Sequence[str]
    ) -> list[dict[str, Any]]:
        numbers, rows = self._located(indices)
        samples, shards, parse = [], self._shards, self._parse
        for number, row, own in zip(numbers.tolist(), rows.tolist(), data, strict=True):
            sample = parse(shards[number], row, own, columns)
            for name in required:
                if name not in sample:
                    if not self._fill_missing:
                        raise ValueError(
                            f"{self._name_of(shards[number], row)} has no {name!r}. Check the name, or pass "
                            "fill_missing=True to get None for it."
                        )
                    sample[name] = None
            samples.append(sample if columns is None else {name: sample[name] for name in columns})
        return samples

    def _located(self, indices: Indices) -> tuple[Indices, Indices]:
        """Return the number of each sample's shard, and its row there."""
        numbers = self._starts.searchsorted(indices, "right") - 1
        return numbers, indices - self._starts[numbers]

    def _decode_block(self, indices: Indices) -> pa.Array:
        shard = self._shards[self._located(indices[:1])[0][0]]
        if shard.compression is None:
            return self._reader.read_block(indices)
        record = shard.record
        with record.unchanged():
            decoded = decompressed(record.files, record.path, record.size, shard.compression, shard.size)
        return cut(decoded, self._ranges_of(indices, decoded))


def whole(value: Any) -> Any:
    """Mark a list or a dict from JSON, so that collating keeps it as one value."""
    if type(value) is list:
        return WholeList(value)
    return WholeDict(value) if type(value) is dict else value


def _index_cache(cache_dir: str | os.PathLike[str] | None) -> DiskCache | None:
    """Return a cache of its own for the indexes, with no bound: the blocks of one epoch would evict them all."""
    return None if cache_dir is None else DiskCache(DiskCache(cache_dir, None).path / "indexes", MAX_INT64)
