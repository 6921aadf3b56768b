"""WebDataset's tar shards, with random access through an index of their members.

The index says only where members are. Names and sizes come from the headers, which are read with the payloads, so an
index that does not fit gives an error and never another sample. The rule for samples is a stored format.
"""

import io
import itertools
import json
import math
import os
import re
import tokenize
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.fs import FileType

from planned_fetch.datasets.source import Source
from planned_fetch.formats.shards import Shard, ShardRows, whole
from planned_fetch.formats.tar import RECORD_BYTES, TarError, members, padded
from planned_fetch.io.client import DEFAULT_CONCURRENT_REQUESTS
from planned_fetch.io.files import ByteRange, Files, Version
from planned_fetch.io.filesystems import Paths
from planned_fetch.io.listing import find_files
from planned_fetch.io.manifest import Location
from planned_fetch.io.scan import Contents, Format, Scanners, Values
from planned_fetch.io.streams import compression_of, open_stream
from planned_fetch.media.images import decode_image
from planned_fetch.tables.ranges import Ranges
from planned_fetch.tables.rows import Transform
from planned_fetch.util import Indices, flag, lazy, size_text, warn

KEY = "__key__"
MAX_SAMPLE_BYTES = 2**30

_SUFFIX = re.compile(r"\.(tar(\.(gz|zstd?|bz2|xz|lz4))?|tgz|tzst|tbz2?|txz)$", re.IGNORECASE)
_METADATA = re.compile(r"__[^/]*__($|/)")
# Writers fill up their last write with zeros. More of them are a file whose space was reserved and never written.
_MAX_CLOSING_BYTES = 2**22
_DALI_HEADER = re.compile(rb"v1\.2 (\d+)")
# The last two come from a damaged header of a NumPy array.
_DECODING_ERRORS = (ValueError, EOFError, RecursionError, zlib.error, SyntaxError, tokenize.TokenError)


class WebDatasetRows(ShardRows):
    """The samples of WebDataset's tar shards. Each is a dict of `__key__` and its fields' bytes, by extension.

    Args:
        paths: A shard, a folder, a glob, a brace pattern, or a list of them. Local, or URLs.
        columns: The fields to read, and `__key__` if it is wanted. By default, all that each sample has.
        decode: Whether to decode images, text, JSON, class numbers and NumPy arrays, by their extensions. A field
            with a column transform is left to that.
        fill_missing: Whether a field that is asked for is None in a sample that lacks it, and not an error.
        filesystem: A file system of pyarrow or fsspec that has the paths. By default, the one for the URLs' scheme.
        manifest: A file that keeps the list of shards and their indexes. It is written if it does not exist.
        executor: An `integrations.ray.RayWorkers`, whose machines then index the shards.
        column_transforms: For some fields, a function of their bytes.
        adapter: A function of the whole sample, called last.
        cache_bytes: The most that is kept of remote or compressed shards: in `cache_dir`, or else in each process.
            By default the bound last given for `cache_dir`, else 1 GiB.
        cache_dir: A folder for that, and for the shards' indexes, which a machine's processes share.
        max_concurrent_requests: The most requests that each process sends to remote storage at once.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: str | Sequence[str] | None = None,
        decode: bool = False,
        fill_missing: bool = False,
        filesystem: Any = None,
        manifest: Location | None = None,
        executor: Scanners | None = None,
        column_transforms: Mapping[str, Transform] | None = None,
        adapter: Transform | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_concurrent_requests: int = DEFAULT_CONCURRENT_REQUESTS,
    ) -> None:
        self._decodes_fields = flag(decode, "decode")
        super().__init__(
            WEBDATASET,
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
        if scattered := [shard.record for shard in self._shards if "scattered" in shard.record.values]:
            warn(
                f"The members of the sample {scattered[0].values['scattered']!r} are apart in {scattered[0].path}, "
                f"so they are read as several samples, each with some of the fields. {len(scattered)} of the "
                f"{len(self._shards)} shards are like that. Write them again with `tar --sort=name`."
            )

    def decode(self, sample: Any) -> Any:
        for name, value in sample.items() if self._decodes_fields else ():
            if isinstance(value, bytes) and name not in self._transforms.by_column:
                try:
                    sample[name] = _decoded(name, value)
                except _DECODING_ERRORS as error:
                    owner = f" of {sample[KEY]!r}" if KEY in sample else ""
                    raise ValueError(f"The field {name!r}{owner} cannot be decoded: {error}") from error
        return super().decode(sample)

    @lazy
    def decoded_keys(self) -> tuple[str, ...] | None:
        return None if self._decodes_fields or self._transforms.adapter else tuple(self._transforms.by_column)

    # A field is bytes, and only the selected ones are read.
    read_numbers = Source.read_numbers

    def _column_names(self) -> list[str] | None:
        listed = [shard.record.values["fields"] for shard in self._shards]
        return None if None in listed else [KEY, *dict.fromkeys(name for names in listed for name in names)]

    def _stored_bytes(self, shard: Shard) -> float:
        sizes = shard.record.values["fields"]
        if self._columns is None or sizes is None or shard.compression:
            return shard.record.size
        return float(sum(sizes.get(name, 0) for name in self._columns) or min(sizes.values()))

    def _ranges_of(self, indices: Indices, decoded: pa.Buffer | None = None) -> Ranges:
        if self._columns is None:
            return super()._ranges_of(indices, decoded)
        numbers, rows = self._located(indices)
        members_of = {number: self._selected_members(number, self._columns) for number in set(numbers.tolist())}
        found = [members_of[number](row) for number, row in zip(numbers.tolist(), rows.tolist(), strict=True)]
        pairs, counts = np.array([pair for own in found for pair in own]), np.array(list(map(len, found)))
        return Ranges(numbers.repeat(counts), pairs[:, 0], pairs[:, 1] - pairs[:, 0], counts)

    def _selected_members(self, number: int, columns: Sequence[str]) -> Callable[[int], list[tuple[int, int]]]:
        """Return a function from a shard's row to the start and the end of each member that is read for it."""
        arrays, names = self._shards[number].record.arrays, self._shards[number].record.values["fields"]
        if names is None:
            return lambda row: [tuple(arrays["starts"][row : row + 2].tolist())]
        bounds, fields, firsts = arrays["bounds"], arrays["fields"], arrays["firsts"]
        is_selected = [name in columns for name in names]

        def selected(row: int) -> list[tuple[int, int]]:
            first, end = firsts[row : row + 2].tolist()
            pairs = list(itertools.pairwise(bounds[first : end + 1].tolist()))
            own = [pair for pair, field in zip(pairs, fields[first:end].tolist(), strict=True) if is_selected[field]]
            # The key is in every member's header.
            return own or [min(pairs, key=lambda pair: pair[1] - pair[0])]

        return selected

    def _parse(self, shard: Shard, row: int, data: bytes, columns: Sequence[str] | None) -> dict[str, Any]:
        try:
            return _sample_from(data)
        except TarError as error:
            if (index := shard.record.values["index"]) is not None:
                raise _stale(index, shard.record.path, f"in sample {row}, {error}") from None
            raise ValueError(f"{self._name_of(shard, row)} is damaged: {error}. Restore the shard.") from None


def _key_and_field(name: str | None) -> tuple[str, str] | None:
    """Split a member's name at the first dot of its last part. None for a member that belongs to no sample."""
    if name is None:
        return None
    start = name.rfind("/") + 1
    # A name that begins with a dot is hidden, as are the ._ files that macOS adds.
    if (dot := name.find(".", start)) <= start or (name.startswith("__") and _METADATA.match(name)):
        return None
    return name[:dot], name[dot + 1 :].lower()


def _sample_from(data: bytes) -> dict[str, Any]:
    """Parse whole members, which must be those of one sample."""
    sample: dict[str, Any] = {}
    end = 0
    for name, offset, size in members(lambda start, length: data[start : start + length], len(data)):
        end = offset + size
        if (parts := _key_and_field(name)) is not None:
            if sample.setdefault(KEY, parts[0]) != parts[0] or parts[1] in sample:
                raise TarError(f"{name!r} is not a further field of {sample[KEY]!r}")
            sample[parts[1]] = data[offset:end]
    if not sample or (len(data) - end >= RECORD_BYTES and data[padded(end) :].strip(b"\0")):
        raise TarError("there are zeros in place of a member")
    return sample


# Indexing.


def _find(files: Files, entries: list[str]) -> tuple[list[str], Values]:
    if any(entry.startswith("pipe:") for entry in entries):
        raise ValueError("paths has a pipe: command, which is not run. Give the URL or the path that it reads.")
    return find_files(files, entries, "tar", lambda path: _SUFFIX.search(path) is not None), {}


def _scan(files: Files, path: str, version: Version) -> Contents:
    """Index a shard, by Energon's or DALI's index if there is one, and else by visiting every header."""
    compression = compression_of(files, path, version.size)
    if compression is None and (found := _foreign_index(files, path, version.size)):
        return found
    with open_stream(files, path, version.size, compression) as stream:

        def read(offset: int, length: int) -> bytes:
            stream.seek(offset)
            return stream.read(length)

        try:
            values, arrays = _index_of(path, members(read, math.inf))
            _require_end(stream.read(_MAX_CLOSING_BYTES + 1))
        except TarError as error:
            raise ValueError(f"{path} cannot be read as a tar file: {error}. Restore it, or leave it out.") from None
        return Contents({**values, "compression": compression, "size": stream.tell(), "index": None}, arrays)


def _index_of(path: str, listed: Iterable[tuple[str | None, int, int]]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Group members into samples.

    Member m is from `bounds[m]` to `bounds[m + 1]`, with whatever was passed over before it. `fields[m]` numbers its
    field among the value `fields`, which has each field's total size. Sample s begins with member `firsts[s]`, at
    `starts[s]`. The value `scattered`, if there is one, is a key that comes again later with another field.
    """
    bounds, fields, firsts = array("q", [0]), array("q"), array("q")
    numbers: dict[str, int] = {}
    seen_by_key: dict[str, set[str]] = {}
    key, seen, scattered = None, {KEY}, {}
    for name, offset, size in listed:
        if (parts := _key_and_field(name)) is None:
            continue
        if parts[0] != key:
            key, seen = parts[0], {KEY}
            if key in seen_by_key and parts[1] not in seen_by_key[key]:
                scattered = {"scattered": key}
            seen_by_key[key] = seen
            firsts.append(len(fields))
        if (field := parts[1]) in seen:
            raise ValueError(f"{path} has the field {field!r} twice in the sample {key!r}. Write it again without one.")
        seen.add(field)
        fields.append(numbers.setdefault(field, len(numbers)))
        bounds.append(min(offset + padded(size), 2**62))
        if bounds[-1] - bounds[firsts[-1]] > MAX_SAMPLE_BYTES:
            raise _too_large(path, repr(name))
    firsts.append(len(fields))
    sizes = np.bincount(np.asarray(fields, np.int64), np.diff(bounds), len(numbers)).astype(np.int64).tolist()
    arrays = {
        "starts": np.asarray(bounds)[np.asarray(firsts)],
        "bounds": np.asarray(bounds),
        "fields": np.asarray(fields, np.min_scalar_type(len(numbers))),
        "firsts": np.asarray(firsts, np.min_scalar_type(len(fields))),
    }
    return {"count": len(firsts) - 1, "fields": dict(zip(numbers, sizes, strict=True)), **scattered}, arrays


def _require_end(rest: bytes) -> None:
    """Raise unless what follows the last member is only the zeros that close a tar file."""
    if rest.strip(b"\0"):
        raise TarError("more data follows the zeros that close it, as if it had a gap or several files were joined")
    if len(rest) > _MAX_CLOSING_BYTES:
        raise TarError("it ends in megabytes of zeros, as an unfinished download does")


def _foreign_index(files: Files, path: str, size: int) -> Contents | None:
    """Read Energon's X.tar.idx or DALI's X.idx. Raise if it is another shard's, or that of an earlier one."""
    for info in files.infos([f"{path}.idx", f"{_SUFFIX.sub('', path)}.idx"]):
        if info.type != FileType.File or not info.size or info.size > size:
            continue
        [data] = files.read([ByteRange(info.path, 0, info.size)])
        try:
            if _DALI_HEADER.match(data):
                if (listed := _dali_members(data)) is None:
                    continue
                values, arrays = _index_of(path, listed)
            elif info.path == f"{path}.idx" and not data.startswith(b"v1."):
                values, arrays = _energon_index(path, data, size)
            else:
                continue
            _require_fit(files, path, size, arrays["starts"])
        except TarError as error:
            raise _stale(info.path, path, str(error)) from None
        return Contents({**values, "compression": None, "size": size, "index": info.path}, arrays)
    return None


def _dali_members(data: bytes) -> Iterator[tuple[str, int, int]] | None:
    """Read lines that have an extension, an offset, a size and a name for each field. None if a name has a space."""
    words = data.decode("utf-8", "surrogateescape").split()[2:]
    offsets, sizes = words[1::4], words[2::4]
    # GNU tar lists an unusual character as an escape.
    if len(words) % 4 or b"\\" in data or not all(map(str.isdecimal, offsets + sizes)):
        return None
    return zip(words[3::4], map(int, offsets), map(int, sizes), strict=True)


def _energon_index(path: str, data: bytes, size: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read the samples' offsets and the end. It says nothing of fields."""
    if len(data) % 8 or (bounds := np.frombuffer(data, "<u8")).max() > size:
        raise TarError("it is cut short, or names offsets past the shard's end")
    bounds = bounds.astype(np.int64)
    bounds[0] = 0
    for row in np.flatnonzero(np.diff(bounds) > MAX_SAMPLE_BYTES)[:1]:
        raise _too_large(path, f"number {row}")
    return {"count": len(bounds) - 1, "fields": None}, {"starts": bounds}


def _require_fit(files: Files, path: str, size: int, starts: Indices) -> None:
    """Check a few samples of a foreign index, and the shard's end. Every later read checks its own sample."""
    count, end = len(starts) - 1, int(starts[-1])
    if (np.diff(starts) <= 0).any() or (starts % RECORD_BYTES).any() or end > size:
        raise TarError("its offsets are out of order, or past the shard's end")
    rows = sorted({row for row in (0, 1, count // 2, count - 1) if 0 <= row < count})
    ranges = [ByteRange(path, int(starts[row]), int(starts[row + 1] - starts[row])) for row in rows]
    *samples, rest = files.read([*ranges, ByteRange(path, end, min(size - end, _MAX_CLOSING_BYTES + 1))], 0)
    keys = [_sample_from(sample)[KEY] for sample in samples]
    if count > 1 and keys[0] == keys[1]:
        raise TarError(f"it cuts the sample {keys[0]!r} in two")
    if rest.strip(b"\0"):
        raise TarError("the shard has members after its last")
    if not b"".join([*samples[-1:], rest[:RECORD_BYTES]]).endswith(bytes(RECORD_BYTES)):
        raise TarError("the shard is cut short")


def _stale(index: str, path: str, cause: str) -> ValueError:
    return ValueError(
        f"The index {index} does not fit {path}: {cause}. If the shard is whole, the index is stale: delete it, or "
        "write it again. A manifest or a cache_dir has a copy of it, so delete that too."
    )


def _too_large(path: str, sample: str) -> ValueError:
    return ValueError(f"{path} has a sample of more than {size_text(MAX_SAMPLE_BYTES)}, at {sample}. Split that one.")


WEBDATASET = Format("webdataset", 1, _find, _scan, local_threads=min(os.cpu_count() or 1, 8))


# The decoders. None runs code from a file, so a pickle stays bytes.


def _decoded(field: str, data: bytes) -> Any:
    rest, _, extension = field.rpartition(".")
    if extension == "gz":
        inflater = zlib.decompressobj(wbits=31)
        plain = inflater.decompress(data, MAX_SAMPLE_BYTES)
        if not inflater.eof or inflater.unused_data:
            raise ValueError(f"it is not one whole gzip stream of at most {size_text(MAX_SAMPLE_BYTES)}")
        return _decoded(rest, plain)
    return _DECODERS[extension](data) if extension in _DECODERS else data


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm"], decode_image),
    **dict.fromkeys(["txt", "text", "transcript"], bytes.decode),
    **dict.fromkeys(["cls", "cls2", "index", "inx", "id"], int),
    **dict.fromkeys(["json", "jsn"], lambda data: whole(json.loads(data))),
    "npy": lambda data: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False),
}
