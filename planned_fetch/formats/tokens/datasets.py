"""The public datasets over token files. Both see the files as one stream of tokens, and read stretches of it."""

import itertools
import os
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import Dataset

from planned_fetch.datasets.array_cache import ArrayCache
from planned_fetch.datasets.description import Description, digest
from planned_fetch.datasets.lengths import MAX_SAMPLE_LENGTH
from planned_fetch.formats.tokens.documents import MappedIndexes, document_lengths, require_documents
from planned_fetch.formats.tokens.files import TOKENS, TokenFile, checked_dtype, some_of, token_files
from planned_fetch.formats.tokens.mapped import MappedFiles
from planned_fetch.io.client import DEFAULT_CONCURRENT_REQUESTS
from planned_fetch.io.filesystems import Paths
from planned_fetch.io.manifest import Location, open_dataset
from planned_fetch.io.progress import with_progress
from planned_fetch.io.scan import Opened, Record
from planned_fetch.tables.growth import refusal, require_same_settings
from planned_fetch.tables.ranges import RangeReader, Ranges, RangeSource
from planned_fetch.util import Indices, concatenated_ranges, integer_in, lazy, warn

# A stored format, as is how each dataset makes its blocks of this.
_BLOCK_TOKENS = 2**23


class _TokenSource(RangeSource, Dataset[Any]):
    """What `TokenWindows` and `TokenDocuments` share: their files, how those are read, and how they grow."""

    identity: Description

    def __init__(self, opened: Opened, dtype: np.dtype[Any] | None, eos_id: int | None) -> None:
        self._files = files = token_files(opened.records, dtype)
        self._opened = attrs.evolve(opened, records=[file.record for file in files])
        self._is_remote = opened.files.is_remote
        self.io_counter, self.fork_safe = opened.io_counter, opened.files.fork_safe
        self.files = tuple(file.path if self._is_remote else Path(file.path) for file in files)
        self.dtype = files[0].dtype
        largest = np.iinfo(self.dtype).max
        self.eos_id = None if eos_id is None else integer_in(eos_id, f"eos_id for {self.dtype} tokens", 0, largest)
        # Where each file begins in the stream, and then the stream's end.
        self._bounds: Indices = np.cumsum([0, *(file.count for file in files)])
        self.token_count = int(self._bounds[-1])
        # What turns a position in the stream, in bytes, into one in each file.
        self._shifts: Indices = np.array([file.offset for file in files]) - self._bounds[:-1] * self.dtype.itemsize

    def _complete(self, fields: Description, cache_bytes: int | None, cache_dir: Location | None) -> None:
        """Make the identity and the reader, once the subclass knows its samples."""
        files = self._describe_files(len(self._files))
        self.identity = fields.including(files=files, dtype=str(self.dtype), length=len(self))
        self._mapped = MappedFiles(self._opened.records)
        if cache_bytes is not None:
            integer_in(cache_bytes, "cache_bytes", 0)
        if self._is_remote:
            lengths, tokens = self._blocks()
            self._reader = RangeReader(
                self._opened,
                self._ranges_of,
                rule=[str(self.identity), *(file.partner.cache_key for file in self._files if file.partner)],
                block_lengths=lengths,
                block_bytes=tokens * self.dtype.itemsize,
                cache_bytes=cache_bytes,
                cache_dir=cache_dir,
            )

    @abstractmethod
    def _ranges_of(self, indices: Indices) -> Ranges:
        """Return the byte ranges that these samples are made of."""

    @abstractmethod
    def _blocks(self) -> tuple[Indices, Indices]:
        """Return the samples in each block, and about how many tokens they have."""

    @abstractmethod
    def _fingerprint_of(self, file: TokenFile) -> str:
        """Return what stands for a file in the identity. A stored format."""

    @property
    def block_lengths(self) -> Indices:
        """The lengths of the runs of consecutive indices that are stored together."""
        return self._blocks()[0]

    def require_extends(self, earlier: Description) -> None:
        """Raise unless the files of the dataset with that identity are this one's first."""
        require_same_settings(earlier, self.identity)
        count = (earlier.get("files") or "").partition("#")[0]
        if not count.isdigit() or self._describe_files(int(count)) != earlier.get("files"):
            raise refusal(
                f"its {count} files are not the first {count} here. One was changed or removed, or a new one sorts "
                "before it. List the earlier files first in paths"
            )

    def _describe_files(self, count: int) -> str:
        return f"{count}{digest(' '.join(map(self._fingerprint_of, self._files[:count])))}"

    def _ranges_between(self, starts: Indices, stops: Indices) -> Ranges:
        """Return the byte ranges of these stretches of the stream. A stretch has one in each file that it touches."""
        ends, itemsize = self._bounds[1:], self.dtype.itemsize
        numbers, last, counts = ends[:-1].searchsorted(starts, "right"), ends.searchsorted(stops), None
        if (last > numbers).any():
            counts = np.maximum(last - numbers, 0) + 1
            numbers = concatenated_ranges(numbers, counts)
            starts = np.maximum(starts.repeat(counts), self._bounds[numbers])
            stops = np.minimum(stops.repeat(counts), ends[numbers])
        return Ranges(numbers, starts * itemsize + self._shifts[numbers], (stops - starts) * itemsize, counts)

    def _stored(self, indices: Indices) -> tuple[npt.NDArray[Any], Ranges]:
        """Read these samples' tokens, as one flat array of the files' dtype. Also return where they were."""
        ranges = self._ranges_of(indices)
        if self._reader:
            data = memoryview(b"".join(self._reader.read(indices)))
        else:
            data = self._mapped.read(ranges.files, ranges.offsets, ranges.lengths)
            self._opened.io_counter.add(bytes_read=len(data), bytes_used=len(data))
        return np.frombuffer(data, self.dtype), ranges


class TokenWindows(_TokenSource):
    """The tokens of files as one stream, cut every `sequence_length` tokens.

    A sample has `input_ids`, and as `targets` the token that follows each. Both are int64 tensors of that length.
    Windows cross the ends of documents and of files, and the tokens after the last whole one are left out.

    Args:
        paths: A file, a folder, a glob, or a list of them, which is read in its own order. Local, or URLs. Megatron's
            pair is named by its `.bin`, its `.idx`, or their common prefix.
        sequence_length: The tokens in a sample.
        dtype: That of the tokens, such as `"uint16"`, for files that have no header or index to say it.
        eos_id: The token that ends a document. With it, a sample also has `position_ids`, which restart at 0 in each.
        filesystem: A file system of pyarrow or fsspec that has the paths. By default, the one for the URLs' scheme.
        manifest: A file that keeps what opening found. It is read if it exists, and else written.
        cache_bytes: The most that is kept of remote files: in `cache_dir`, or else in each process.
        cache_dir: A folder for what is fetched of remote files, which a machine's processes share.
        max_concurrent_requests: The most requests that each process sends to remote storage at once.

    Attributes:
        files: The files of tokens, in order.
        dtype: The files' NumPy dtype.
        token_count: The tokens in all files.
    """

    def __init__(
        self,
        paths: Paths,
        sequence_length: int,
        *,
        dtype: Any = None,
        eos_id: int | None = None,
        filesystem: Any = None,
        manifest: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_concurrent_requests: int = DEFAULT_CONCURRENT_REQUESTS,
    ) -> None:
        self.sequence_length = integer_in(sequence_length, "sequence_length", 1, MAX_SAMPLE_LENGTH)
        dtype = checked_dtype(dtype)
        super().__init__(open_dataset(TOKENS, paths, filesystem, max_concurrent_requests, manifest), dtype, eos_id)
        if self.token_count <= self.sequence_length:
            raise ValueError(
                f"{some_of(self._files)} has {self.token_count} tokens, fewer than one window, which takes "
                f"{self.sequence_length + 1} with its last target. Lower sequence_length, or give more files."
            )
        first = self._files[0]
        for file in self._files if self.eos_id is not None else ():
            if file.is_eos_first != first.is_eos_first:
                raise ValueError(
                    f"Of {first.path} and {file.path}, one is llm.c's, whose end token stands before each document, "
                    "and the other has it after. Open a dataset for each and mix them, or leave eos_id out."
                )
        fields = Description.of(kind="token-windows", sequence_length=self.sequence_length, eos_id=self.eos_id)
        self._complete(fields, cache_bytes, cache_dir)

    def __len__(self) -> int:
        return (self.token_count - 1) // self.sequence_length

    def read(self, indices: Indices) -> list[Any]:
        columns = self._columns_of(self._windows(indices))
        return [{name: torch.from_numpy(own[row]) for name, own in columns.items()} for row in range(len(indices))]

    def read_batch(self, indices: Indices) -> dict[str, Any]:
        return self._batch_of(self._windows(indices))

    def read_batches(self, indices: Indices) -> Callable[[slice], dict[str, Any]]:
        """Keep the tokens in the files' dtype until their batch is wanted, which makes them up to 16 times larger."""
        windows = self._windows(indices)
        return lambda rows: self._batch_of(windows[rows])

    def is_in_memory(self) -> bool:
        return not self._is_remote

    def _windows(self, indices: Indices) -> npt.NDArray[Any]:
        return self._stored(indices)[0].reshape(len(indices), self.sequence_length + 1)

    def _batch_of(self, windows: npt.NDArray[Any]) -> dict[str, Any]:
        return {name: torch.from_numpy(column) for name, column in self._columns_of(windows).items()}

    def _columns_of(self, windows: npt.NDArray[Any]) -> dict[str, Indices]:
        inputs, targets = windows[:, :-1], windows[:, 1:]
        columns = {"input_ids": inputs.astype(np.int64), "targets": targets.astype(np.int64)}
        if self.eos_id is not None:
            are_first = np.ones(inputs.shape, bool)
            are_first[:, 1:] = (inputs[:, 1:] if self._files[0].is_eos_first else inputs[:, :-1]) == self.eos_id
            lengths = np.diff(np.flatnonzero(are_first), append=are_first.size)
            columns["position_ids"] = concatenated_ranges(0 * lengths, lengths).reshape(inputs.shape)
        return columns

    def _ranges_of(self, indices: Indices) -> Ranges:
        starts = indices * self.sequence_length
        return self._ranges_between(starts, starts + (self.sequence_length + 1))

    def _blocks(self) -> tuple[Indices, Indices]:
        """Make a block of the windows that begin in each `_BLOCK_TOKENS` of a file."""
        # File by file, so that there is no temporary array for each of what may be millions of blocks.
        bounds = itertools.pairwise(self._bounds.tolist())
        firsts = np.concatenate([-(-np.arange(*own, _BLOCK_TOKENS) // self.sequence_length) for own in bounds])
        lengths = np.diff(np.minimum(firsts, len(self), out=firsts), append=len(self))
        lengths = lengths[lengths > 0]
        return lengths, lengths * (self.sequence_length + 1)

    def _fingerprint_of(self, file: TokenFile) -> str:
        return file.record.fingerprint


class TokenDocuments(_TokenSource):
    """The documents of token files, each a dict with its tokens as `input_ids`, an int64 tensor.

    To fill rows with whole documents, plan `Packed(documents, documents.lengths, capacity)`. The arguments and
    attributes that are not listed here are those of `TokenWindows`.

    Args:
        paths: A file, a folder, a glob, or a list of them. Local, or URLs.
        eos_id: The token that ends a document, for files without Megatron's `.idx`. They are scanned for it on opening.
            Without it, they need OLMo's `.csv.gz`.
        cache_dir: A folder that a machine's processes and later runs share. It keeps the documents' lengths, their
            packings, and what is fetched of remote files.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        dtype: Any = None,
        eos_id: int | None = None,
        filesystem: Any = None,
        manifest: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_concurrent_requests: int = DEFAULT_CONCURRENT_REQUESTS,
    ) -> None:
        self.array_cache = ArrayCache.of(cache_dir)
        dtype = checked_dtype(dtype)
        super().__init__(open_dataset(TOKENS, paths, filesystem, max_concurrent_requests, manifest), dtype, eos_id)
        for file in self._files:
            require_documents(file, self.eos_id)
        counts = [file.header.documents for file in self._files if file.header]
        has_indexes = len(counts) == len(self._files)
        self._indexes = MappedIndexes(self._files) if has_indexes and not self._is_remote else None
        # The number of each file's first document, and then the number of documents.
        self._firsts: Indices = np.cumsum([0, *(counts if has_indexes else self._arrays["counts"])])
        if self.eos_id is not None and not counts and len(self) == len(self._files):
            warn(f"The token {self.eos_id} divides nothing in {some_of(self._files)}. Check eos_id and dtype.")
        self._complete(Description.of(kind="token-documents"), cache_bytes, cache_dir)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what a copy can map, or has no need of. What it would have to fetch or scan for goes with it."""
        is_left_out = self.array_cache is not None or self._indexes is not None
        return {name: value for name, value in vars(self).items() if name != "_arrays" or not is_left_out}

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def lengths(self) -> npt.NDArray[np.int32]:
        """The tokens in each document, as a read-only array. It is read from all indexes at its first use."""
        return self._arrays["lengths"]

    def read(self, indices: Indices) -> list[Any]:
        stored, ranges = self._stored(indices)
        tokens, bounds = stored.astype(np.int64), (ranges.bounds() // self.dtype.itemsize).tolist()
        return [{"input_ids": torch.from_numpy(tokens[start:stop])} for start, stop in itertools.pairwise(bounds)]

    def _blocks(self) -> tuple[Indices, Indices]:
        """Divide each file's documents into equal runs, one for each `_BLOCK_TOKENS` of it. That reads no index."""
        counts = np.maximum(-(-np.diff(self._bounds) // _BLOCK_TOKENS), 1)
        size, rest = (each.repeat(counts) for each in np.divmod(np.diff(self._firsts), counts))
        lengths = size + (concatenated_ranges(0 * counts, counts) < rest)
        return lengths[lengths > 0], (np.diff(self._bounds) // counts).repeat(counts)[lengths > 0]

    def _ranges_of(self, indices: Indices) -> Ranges:
        if self._indexes is None:
            stops = self._arrays["ends"][indices]
            return self._ranges_between(stops - self.lengths[indices], stops)
        numbers = self._firsts.searchsorted(indices, "right") - 1
        return self._indexes.ranges(numbers, indices - self._firsts[numbers])

    def _fingerprint_of(self, file: TokenFile) -> str:
        partner = self._partner_in_use(file)
        return f"{file.record.fingerprint}+{partner.fingerprint if partner else self.eos_id}"

    def _partner_in_use(self, file: TokenFile) -> Record | None:
        return file.partner if file.header or self.eos_id is None else None

    @lazy
    def _arrays(self) -> dict[str, npt.NDArray[Any]]:
        """The result of `_find_documents`, mapped if there is a cache."""
        if self.array_cache is None:
            arrays = {name: np.concatenate(pieces) for name, pieces in self._find_documents().items()}
            # So that Packed need not copy them.
            arrays["lengths"].flags.writeable = False
            return arrays
        records = [record for file in self._files for record in (file.record, self._partner_in_use(file)) if record]
        key = ["documents", str(self.dtype), str(self.eos_id), *(record.cache_key for record in records)]
        return self.array_cache.arrays(repr([*key, self._is_remote]), self._find_documents)

    def _find_documents(self) -> dict[str, list[npt.NDArray[Any]]]:
        """Return the `counts` of the files' documents and their `lengths`, each in pieces.

        Unless a document can be looked up in a mapped index, also return their `ends` in the stream.
        """
        counts, lengths, ends, end = [], [], [], 0
        with_ends = self._is_remote or not all(file.header for file in self._files)
        for file in with_progress(self._files, "Finding documents: {} files", len(self._files)):
            own = [piece.astype(np.int32) for piece in document_lengths(file, self.eos_id)]
            counts.append(sum(map(len, own)))
            lengths += own
        for piece in lengths if with_ends else ():
            ends.append(piece.cumsum(dtype=np.int64) + end)
            end = ends[-1][-1]
        return {"counts": [np.array(counts)], "lengths": lengths} | ({"ends": ends} if with_ends else {})
