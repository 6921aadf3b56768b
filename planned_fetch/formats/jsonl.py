"""A dataset over files of JSON lines, which one scan of each file indexes.

Which files are read, and which lines are samples, is a stored format.
"""

import codecs
import contextlib
import hashlib
import io
import json
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from planned_fetch.collate import allocate_private, collate
from planned_fetch.formats.shards import Shard, ShardRows, whole
from planned_fetch.io.client import DEFAULT_CONCURRENT_REQUESTS
from planned_fetch.io.files import Files, Version
from planned_fetch.io.filesystems import Paths
from planned_fetch.io.listing import find_files
from planned_fetch.io.scan import Contents, Format, Scanners, Values
from planned_fetch.io.streams import compression_of, open_stream
from planned_fetch.tables.rows import Transform
from planned_fetch.util import Indices, size_text

# With the blank lines after it, which are read with it.
MAX_LINE_BYTES = 2**28

_COMPRESSED = r"\.(gz|gzip|zst|zstd|bz2|xz|lz4)"
_NAME = re.compile(rf"\.(jsonl|ndjson|jsonlines)({_COMPRESSED})?$|\.json{_COMPRESSED}$", re.IGNORECASE)
_CHUNK_BYTES = 2**20
# The version of the rule for lines. It is hashed into identities.
_RULE = b"lines 1\n"
# By byte-order mark: the encoding, and the dtype of its code units. Windows PowerShell writes UTF-16.
_ENCODINGS = {codecs.BOM_UTF16_LE: ("utf-16-le", "<u2"), codecs.BOM_UTF16_BE: ("utf-16-be", ">u2")}
_UTF8 = ("utf-8", "u1")
_LF, _CR, _SPACE = 10, 13, 32
# JSON's white space, and the byte-order mark, which joining files leaves in the middle too.
_BLANK = " \t\r\n\ufeff"

# It gives what json.loads does, several times as fast.
_decode_object = msgspec.json.Decoder(dict).decode
_REFUSALS = (msgspec.DecodeError, ValueError, RecursionError)


class JsonlRows(ShardRows):
    """The lines of JSON lines files, each a dict. The files may be compressed with gzip or zstd.

    Args:
        paths: A file, a folder, a glob, a brace pattern, or a list of them, read in its own order. Local, or URLs.
        columns: The keys to keep; by default all that a line has.
        filesystem: A file system of pyarrow or fsspec that has the paths. By default, the one for the URLs' scheme.
        fill_missing: Whether a key of `columns` that a line lacks is None, and not an error.
        column_transforms: For some keys, a function of the value that the sample would hold.
        adapter: A function of the whole sample, called last.
        cache_bytes: The most that is kept of compressed or remote files: in `cache_dir`, or else in each process.
            By default the bound last given for `cache_dir`, else 1 GiB.
        cache_dir: A folder for the files' indexes and blocks, which a machine's processes share.
        max_concurrent_requests: The most requests that each process sends to remote storage at once.
        manifest: A file that holds the files' indexes, so that nothing is listed or scanned. It is written if it does
            not exist.
        executor: An `integrations.ray.RayWorkers`, whose machines then index the files.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: str | Sequence[str] | None = None,
        filesystem: Any = None,
        fill_missing: bool = False,
        column_transforms: Mapping[str, Transform] | None = None,
        adapter: Transform | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_concurrent_requests: int = DEFAULT_CONCURRENT_REQUESTS,
        manifest: str | os.PathLike[str] | None = None,
        executor: Scanners | None = None,
    ) -> None:
        super().__init__(
            JSONL,
            paths,
            columns=columns,
            fill_missing=fill_missing,
            filesystem=filesystem,
            manifest=manifest,
            executor=executor,
            column_transforms=column_transforms,
            adapter=adapter,
            cache_bytes=cache_bytes,
            cache_dir=cache_dir,
            max_concurrent_requests=max_concurrent_requests,
        )

    def read_batch(self, indices: Indices) -> dict[str, Any] | None:
        data, decoded = self._reader.read(indices), self._transforms.by_column
        try:
            samples = list(map(_decode_object, data))
            names = self._columns or {**samples[0], **decoded}
            columns = {name: list(map(operator.itemgetter(name), samples)) for name in names}
        except (*_REFUSALS, KeyError):
            # An unusual line, or one that lacks a key.
            samples = self._samples(indices, data, self._columns, self._required)
            if not all(samples[0].keys() <= sample.keys() for sample in samples):
                return None  # The loader's collating then says which key is missing.
            columns = {name: [sample[name] for sample in samples] for name in samples[0]}
        return {name: list(map(whole, own)) if name in decoded else _collated(own) for name, own in columns.items()}

    def _parse(self, shard: Shard, row: int, data: bytes, columns: Sequence[str] | None) -> dict[str, Any]:
        try:
            sample: dict[str, Any] = _decode_object(data)
        except _REFUSALS:
            sample = self._parse_unusual(shard, row, data)
        for name, value in sample.items():
            if type(value) in (list, dict):
                sample[name] = whole(value)
        return sample

    def _parse_unusual(self, shard: Shard, row: int, data: bytes) -> dict[str, Any]:
        """Parse what msgspec refuses: a byte-order mark, UTF-16, NaN, half a surrogate pair, or a malformed line."""
        try:
            sample = json.loads(line := data.decode(shard.record.values["encoding"]).lstrip("\ufeff").rstrip(_BLANK))
        except UnicodeDecodeError as error:
            cause = (
                f"is not {error.encoding.upper()}: it has {data[error.start : error.end]!r} at byte {error.start + 1}"
            )
        except json.JSONDecodeError as error:
            near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
            cause = f"is not JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}, near {near!r}"
        except (ValueError, RecursionError) as error:
            cause = "is nested too deeply" if isinstance(error, RecursionError) else f"cannot be read: {error}"
        else:
            if isinstance(sample, dict):
                return sample
            cause = f"is not a JSON object: it is {line!r:.40}"
        raise ValueError(
            f'{self._name_of(shard, row)} {cause}. Correct the line, or give the loader on_error="replace".'
        )

    def _name_of(self, shard: Shard, row: int) -> str:
        rows, blanks = shard.record.arrays["blanks"]
        before = int(np.append(0, blanks)[rows.searchsorted(row, "right")])
        return f"Line {row + before + 1} of {shard.record.path}"


def _collated(values: list[Any]) -> Any:
    """Collate one key's values. Those of one plain type, as most are, take no look at each."""
    kinds = set(map(type, values))
    if kinds in ({str}, {list}, {dict}):
        return values
    if kinds in ({int}, {float}):
        with contextlib.suppress(OverflowError):
            batch = allocate_private((len(values),), torch.int64 if int in kinds else torch.float64)
            batch.numpy()[:] = values
            return batch
    return collate(list(map(whole, values)), keep_irregular=True)


def _find(files: Files, entries: list[str]) -> tuple[list[str], Values]:
    """Take a plain .json only where nothing else is found, since beside other files it is usually their metadata."""
    paths = find_files(
        files, entries, "JSON lines", lambda path: bool(_NAME.search(path)), lambda path: path.lower().endswith(".json")
    )
    return paths, {}


def _scan(files: Files, path: str, version: Version) -> Contents:
    """Find where each line that is not blank begins, and hash the decoded bytes.

    The array `blanks` has the rows that follow blank lines, and for each how many blank lines the file has up to there.
    """
    compression = compression_of(files, path, version.size)
    with open_stream(files, path, version.size, compression) as stream:
        lines = _Lines(stream, path)
        starts, blanks = [], []
        count = blank_count = last_start = last_number = 0
        for own_starts, numbers in lines:
            spans = np.diff(own_starts, append=lines.end, prepend=last_start)
            if spans[position := int(spans.argmax())] > MAX_LINE_BYTES:
                raise _too_long(path, int(numbers[position - 1]) if position else last_number)
            if len(numbers):
                rows = np.arange(count, count + len(numbers))
                follows_blank = np.diff(numbers - rows, prepend=blank_count) > 0
                blanks.append(np.stack([rows, numbers - rows])[:, follows_blank])
                starts.append(own_starts.astype(_offset_dtype(lines.end)))
                count, last_start, last_number = count + len(numbers), int(own_starts[-1]), int(numbers[-1])
                blank_count = last_number + 1 - count
    lines.require_no_document(count)
    values = {"count": count, "compression": compression, "size": lines.end, "encoding": lines.encoding}
    arrays = {
        "starts": np.concatenate([*starts, np.array([lines.end], _offset_dtype(lines.end))]),
        "blanks": np.concatenate([np.empty((2, 0), "<i8"), *blanks], axis=1),
    }
    return Contents(values | {"content": lines.hash.hexdigest()}, arrays)


JSONL = Format("jsonl", 1, _find, _scan, local_threads=min(os.cpu_count() or 1, 16))


class _Lines:
    """Yields, a chunk at a time, the offsets of a stream's lines that are not blank, and their numbers from 0."""

    def __init__(self, stream: io.BufferedReader, path: str) -> None:
        self._stream, self._path = stream, path
        self._head = stream.read(_CHUNK_BYTES)
        self.encoding, dtype = _ENCODINGS.get(self._head[:2], _UTF8)
        self._dtype = np.dtype(dtype)
        self._mark = self._units("\ufeff".encode(self.encoding))[0]
        units = self._units(self._head)
        # Old Macs end a line with CR alone. The chunk's last CR may have its LF in the next.
        self._line_end = _CR if _LF not in units and _CR in units[:-1] else _LF
        self._first = self._last = ""
        self.hash = hashlib.sha256(_RULE)
        # Where the last line that was yielded or passed over ends.
        self.end = 0
        if self._head.startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.")
        if 0 in (start := units[:128]) and _LF not in start[: int((start == 0).argmax())]:
            raise ValueError(
                f"{path} is not JSON lines: it begins with {self._head[:12]!r}, which is not text in UTF-8. "
                "Leave it out of paths, or save it as UTF-8."
            )

    def __iter__(self) -> Iterator[tuple[Indices, Indices]]:
        chunk, number = self._head, 0
        # The line that has not ended yet.
        pending: list[bytes] = []
        while chunk or pending:
            self.hash.update(chunk)
            ends = (np.flatnonzero(self._units(chunk) == self._line_end) + 1) * self._dtype.itemsize
            if len(ends) or not chunk:
                before = sum(map(len, pending))
                data = b"".join([*pending, chunk])
                ends = ends + before if chunk else np.array([before])
                starts = np.append(0, ends[:-1])
                kept = np.flatnonzero(~self._are_blank(data, starts, ends))
                if len(kept):
                    self._first = self._first or self._text(data[starts[kept[0]] : ends[kept[0]]])
                    self._last = self._text(data[starts[kept[-1]] : ends[kept[-1]]])
                offset, self.end = self.end, self.end + int(ends[-1])
                yield offset + starts[kept], number + kept
                pending, number = list(filter(None, [data[ends[-1] :]])), number + len(ends)
            else:
                pending.append(chunk)
                if sum(map(len, pending)) > MAX_LINE_BYTES:
                    raise _too_long(self._path, number)
            chunk = self._stream.read(_CHUNK_BYTES)

    def require_no_document(self, count: int) -> None:
        """Raise if the stream was one JSON value, whose lines would each fail, or pass for samples."""
        is_array = self._first.startswith("[") and self._last.endswith("]") and (count == 1 or self._first[-1] != "]")
        if is_array or (self._first, self._last) == ("{", "}"):
            raise ValueError(
                f"{self._path} is one JSON {'array' if is_array else 'object over several lines'}, not one object a "
                f"line. Convert it, as with `jq -c '{'.[]' if is_array else '.'}'`, or leave it out of paths."
            )

    def _are_blank(self, data: bytes, starts: Indices, ends: Indices) -> Any:
        if len(data) < self._dtype.itemsize:
            return np.array([False])
        firsts = self._units(data)[starts // self._dtype.itemsize]
        blank = firsts == self._line_end
        for position in np.flatnonzero(~blank & ((firsts <= _SPACE) | (firsts == self._mark))).tolist():
            blank[position] = not self._text(data[starts[position] : ends[position]])
        return blank

    def _units(self, data: bytes) -> Any:
        return np.frombuffer(data, self._dtype, len(data) // self._dtype.itemsize)

    def _text(self, line: bytes) -> str:
        return line.decode(self.encoding, "replace").strip(_BLANK)


def _offset_dtype(size: int) -> str:
    return "<u4" if size < 2**32 else "<i8"


def _too_long(path: str, number: int) -> ValueError:
    return ValueError(
        f"Line {number + 1} of {path}, with the blank lines after it, has more than {size_text(MAX_LINE_BYTES)}. "
        "Write one JSON object a line, and split what is longer."
    )
