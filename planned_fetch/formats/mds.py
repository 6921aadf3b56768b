"""Mosaic's MDS shards: the dataset's index, each shard's offsets, and the columns' encodings."""

import functools
import json
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from pyarrow.fs import FileType

from planned_fetch.datasets.description import canonical, digest
from planned_fetch.formats.mds_encodings import decoder_of
from planned_fetch.formats.shards import Shard, ShardRows
from planned_fetch.io.client import DEFAULT_CONCURRENT_REQUESTS
from planned_fetch.io.disk_cache import CacheItem, key_of
from planned_fetch.io.files import ByteRange, Files, joined
from planned_fetch.io.filesystems import Paths
from planned_fetch.io.listing import find_files, folders_above, name_of, parent_of, require_no_repeat, resolved
from planned_fetch.io.manifest import Location
from planned_fetch.io.progress import mapped
from planned_fetch.io.scan import Contents, Format, Opened, Values
from planned_fetch.media import images as image_decoders
from planned_fetch.media.crops import CenterCropDecoder, RandomCropDecoder
from planned_fetch.tables.ranges import Ranges, read_ranges
from planned_fetch.tables.rows import Transform
from planned_fetch.util import Indices, size_text

MAX_SAMPLE_BYTES = 2**30

_INDEX = "index.json"
_MAX_INDEX_BYTES = 2**30
_COMPRESSIONS = {"br": "brotli", "bz2": "bz2", "gz": "gzip", "snappy": "snappy", "zstd": "zstd"}
# Most shards' own copy of the settings is within this much of the offsets, and then both take one request.
_SETTINGS_GUESS_BYTES = 2**10
_SCHEMA_KEYS = ("column_names", "column_encodings", "column_sizes")


class MdsRows(ShardRows):
    """The samples of a dataset that Mosaic's `MDSWriter` wrote, each a dict with the values that its own reader gives.

    Args:
        paths: A folder that has an `index.json`, that file, a glob or a brace pattern of those, or a list of them.
            Local, or URLs.
        columns: The columns to read; by default all.
        images: "pil" gives JPEG and PNG columns as Pillow images, and "bytes" as they are stored. A column whose
            transform is one of this package's image decoders gets the bytes in either case.
        fill_missing: Whether a column that is asked for is None in a shard that lacks it, and not an error.
        filesystem: A file system of pyarrow or fsspec that has the paths. By default, the one for the URLs' scheme.
        manifest: A file that keeps what opening found. It is written if it does not exist.
        column_transforms: For some columns, a function of the value that the sample would hold.
        adapter: A function of the whole sample, called last.
        cache_bytes: The most that is kept of remote or compressed shards: in `cache_dir`, or else in each process.
            By default the bound last given for `cache_dir`, else 1 GiB.
        cache_dir: A folder for that, which a machine's processes share.
        max_concurrent_requests: The most requests that each process sends to remote storage at once.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: str | Sequence[str] | None = None,
        images: str = "pil",
        fill_missing: bool = False,
        filesystem: Any = None,
        manifest: Location | None = None,
        column_transforms: Mapping[str, Transform] | None = None,
        adapter: Transform | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_concurrent_requests: int = DEFAULT_CONCURRENT_REQUESTS,
    ) -> None:
        if images not in ("pil", "bytes"):
            raise ValueError(f'images must be "pil" or "bytes", not {images!r:.40}.')
        self._images = images
        # Each process fills these as it reads.
        self._layouts: dict[tuple[int, tuple[str, ...] | None], _Layout] = {}
        self._offsets_items: dict[int, CacheItem] = {}
        super().__init__(
            MDS,
            paths,
            columns=columns,
            fill_missing=fill_missing,
            filesystem=filesystem,
            manifest=manifest,
            column_transforms=column_transforms,
            adapter=adapter,
            cache_bytes=cache_bytes,
            cache_dir=cache_dir,
            max_concurrent_requests=max_concurrent_requests,
        )
        # Now, so that a column which cannot be read is refused on opening.
        for shard in {self._schema_numbers[shard.record.path]: shard for shard in self._shards}.values():
            self._layout_of(shard, self._columns)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_layouts": {}, "_offsets_items": {}}

    def _shards_of(self, opened: Opened) -> list[Shard]:
        self._schemas, self._schema_numbers, shards = opened.values["schemas"], {}, []
        for record, listed in zip(opened.records, opened.values["shards"], strict=True):
            if record.size != listed["stored_bytes"]:
                raise _mismatch(record.path, f"it has {record.size} bytes, and not {listed['stored_bytes']}")
            self._schema_numbers[record.path] = listed["schema"]
            content = digest(canonical([record.fingerprint, self._schemas[listed["schema"]], listed["hashes"]]))
            shards.append(Shard(record, listed["count"], listed["compression"], listed["bytes"], content))
        return shards

    def _column_names(self) -> list[str]:
        used = sorted({self._schema_numbers[shard.record.path] for shard in self._shards})
        return list(dict.fromkeys(name for number in used for name in self._schemas[number][0]))

    def _ranges_of(self, indices: Indices, decoded: pa.Buffer | None = None) -> Ranges:
        if self._opened.files.is_remote and decoded is None:
            items = map(self._offsets_item, set(self._located(indices)[0].tolist()))
            if len(missing := [item for item in items if item.key not in self._reader.cache]) > 1:
                mapped(self._reader.cache.get, missing, "Reading offsets: {} shards", self._opened.files.parallelism)
        return super()._ranges_of(indices, decoded)

    def _offsets_in(self, number: int, decoded: pa.Buffer | None) -> npt.NDArray[np.uint32]:
        if decoded is not None:
            return self._offsets(self._shards[number], lambda length: bytes(memoryview(decoded)[:length]))
        offsets: npt.NDArray[np.uint32] = self._reader.cache.get(self._offsets_item(number))["offsets"]
        return offsets

    def _offsets_item(self, number: int) -> CacheItem:
        """Return the cache item with the offsets of a shard that is not compressed. They are read at its first use."""
        if number not in self._offsets_items:
            shard = self._shards[number]

            def head(length: int) -> bytes:
                return read_ranges(self._opened, [(number, 0, min(length, shard.size))])[0]

            key = key_of("offsets", shard.record.cache_key, shard.content, shard.count)
            self._offsets_items[number] = CacheItem(key, lambda: {"offsets": self._offsets(shard, head)})
        return self._offsets_items[number]

    def _offsets(self, shard: Shard, head: Callable[[int], bytes]) -> npt.NDArray[np.uint32]:
        """Read where each sample begins, and the end. Raise unless the shard's header agrees with the index."""
        path, table_end = shard.record.path, 4 * (shard.count + 2)
        data = head(table_end + _SETTINGS_GUESS_BYTES)
        if (count := int.from_bytes(data[:4], "little")) != shard.count or len(data) < table_end:
            raise _mismatch(path, f"it has {count} samples, and not {shard.count}")
        offsets = np.frombuffer(data, "<u4", count + 1, 4).copy()
        sizes = np.diff(offsets.astype(np.int64))
        if offsets[0] < table_end or offsets[-1] != shard.size or sizes.min() < 0:
            raise _mismatch(path, "its offsets are out of order, or do not end with the file")
        if sizes.max() > MAX_SAMPLE_BYTES:
            raise ValueError(f"Sample {sizes.argmax()} of {path} is over {size_text(MAX_SAMPLE_BYTES)}. Split it.")
        text = (data if offsets[0] <= len(data) else head(int(offsets[0])))[table_end : offsets[0]]
        try:
            own = list(map(json.loads(text).get, _SCHEMA_KEYS))
        except (ValueError, AttributeError):
            raise _mismatch(path, "its own copy of the settings is damaged") from None
        if own != (listed := self._schemas[self._schema_numbers[path]]):
            raise _mismatch(path, f"its columns are {own[:2]!r:.200}, and not {listed[:2]!r:.200}")
        return offsets

    def _parse(self, shard: Shard, row: int, data: bytes, columns: Sequence[str] | None) -> dict[str, Any]:
        layout = self._layout_of(shard, columns)
        sample, start = {}, layout.lengths.size
        lengths = layout.lengths.unpack_from(data) if len(data) >= start else ()
        if start + layout.fixed_bytes + sum(lengths) != len(data):
            raise ValueError(f"{self._name_of(shard, row)} is damaged: its lengths do not add up. Restore the shard.")
        variable = iter(lengths)
        for name, size, decode in layout.columns:
            end = start + (size or next(variable))
            if decode is not None:
                try:
                    sample[name] = decode(data[start:end])
                except (ValueError, LookupError, ArithmeticError, OSError, RecursionError, struct.error) as error:
                    raise ValueError(
                        f"{self._name_of(shard, row)} has a value of {name!r} that cannot be decoded: {error!r:.200}"
                    ) from error
            start = end
        return sample

    def _layout_of(self, shard: Shard, columns: Sequence[str] | None) -> "_Layout":
        key = self._schema_numbers[shard.record.path], None if columns is None else tuple(columns)
        if key not in self._layouts:
            names, encodings, sizes = self._schemas[key[0]]
            decoders = [
                self._decoder_of(shard, name, encoding) if columns is None or name in columns else None
                for name, encoding in zip(names, encodings, strict=True)
            ]
            lengths = struct.Struct(f"<{sum(not size for size in sizes)}I")
            self._layouts[key] = _Layout(lengths, sum(filter(None, sizes)), [*zip(names, sizes, decoders, strict=True)])
        return self._layouts[key]

    def _decoder_of(self, shard: Shard, name: str, encoding: str) -> Callable[[bytes], Any]:
        keeps_bytes = self._images == "bytes" or _is_image_decoder(self._transforms.by_column.get(name))
        if (decoder := decoder_of(encoding, keeps_bytes)) is not None:
            return decoder
        cause = (
            "pickled, and reading it would run code from the file"
            if encoding == "pkl"
            else f"of the unknown encoding {encoding!r}"
        )
        raise ValueError(f"The column {name!r} of {shard.record.path} is {cause}. Leave it out of columns=.")


class _Layout(NamedTuple):
    """How a sample is stored: the lengths of the columns that vary, and then each column's value."""

    lengths: struct.Struct
    fixed_bytes: int
    # Each column's name, its size if that is fixed, and its decoder if it is selected.
    columns: list[tuple[str, int | None, Callable[[bytes], Any] | None]]


def _is_image_decoder(transform: Any) -> bool:
    while isinstance(transform, functools.partial):
        transform = transform.func
    return transform is image_decoders.decode_image or isinstance(transform, RandomCropDecoder | CenterCropDecoder)


def _mismatch(path: str, cause: str) -> ValueError:
    return ValueError(
        f"{path} is not the shard that its {_INDEX} describes: {cause}. It is cut short or damaged, or the index is "
        "stale. Restore both."
    )


# Opening.


def _find(files: Files, entries: list[str]) -> tuple[list[str], Values]:
    """Return the shards' files, with what the indexes say of each. A shard that is there decompressed is read so."""
    listed = [shard for index in _index_paths(files, entries) for shard in _read_index(files, index)]
    raw_paths = [shard["raw"]["path"] for shard in listed if shard["zip"]]
    decompressed = {info.path for info in files.infos(raw_paths) if info.type == FileType.File}
    schemas: dict[str, int] = {}
    paths, shards = [], []
    for shard in listed:
        is_raw = not shard["zip"] or shard["raw"]["path"] in decompressed
        stored = shard["raw"] if is_raw else shard["zip"]
        paths.append(stored["path"])
        shards.append(
            {
                "count": shard["count"],
                "compression": None if is_raw else shard["compression"],
                "bytes": shard["raw"]["bytes"],
                "stored_bytes": stored["bytes"],
                "hashes": digest(canonical(shard["raw"]["hashes"])),
                "schema": schemas.setdefault(json.dumps(shard["schema"]), len(schemas)),
            }
        )
    require_no_repeat(files, paths)
    return paths, {"shards": shards, "schemas": list(map(json.loads, schemas))}


def _index_paths(files: Files, entries: list[str]) -> list[str]:
    paths = []
    for entry, info in zip(entries, files.infos(resolved(files, entries), is_first=True), strict=True):
        own = joined(info.path, _INDEX)
        if info.type != FileType.File and files.infos([own])[0].type == FileType.File:
            paths.append(own)
            continue
        found = find_files(files, [entry], f"MDS {_INDEX}", lambda path: name_of(path) == _INDEX)
        if info.type == FileType.Directory:
            raise ValueError(
                f"{info.path} has no {_INDEX} of its own, but folders in it do, such as {parent_of(found[0])}. Give "
                f"the one that you mean, or a glob such as {joined(info.path, '*')} for all."
            )
        # A merged index has the shards of those below it.
        folders = set(map(parent_of, found))
        paths += [path for path in found if folders.isdisjoint(folders_above([parent_of(path)], ""))]
    return paths


def _read_index(files: Files, path: str) -> list[dict[str, Any]]:
    size = files.version(path).size
    if not path.lower().endswith(".json") or size > _MAX_INDEX_BYTES:
        raise ValueError(f"{path} is not an MDS index. Give the folder that has the {_INDEX}.")
    try:
        index = json.loads(files.read([ByteRange(path, 0, size)])[0])
        _require_version(index)
        return [_checked_shard(shard, parent_of(path)) for shard in index["shards"]]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} cannot be read as an MDS index: {cause}. Restore it, or write it again.") from error


def _require_version(part: Mapping[str, Any]) -> None:
    if part["version"] != 2:
        raise ValueError(f"it has version {part['version']!r:.40}, and only version 2 is known")


def _checked_shard(shard: Mapping[str, Any], folder: str) -> dict[str, Any]:
    _require_version(shard)
    if shard["format"] != "mds":
        raise ValueError(f"it has shards of the format {shard['format']!r:.40}, and only 'mds' is read")
    names, encodings, sizes = schema = [shard[key] for key in _SCHEMA_KEYS]
    if not (
        len(set(names)) == len(names) == len(encodings) == len(sizes)
        and all(isinstance(text, str) for text in names + encodings)
        and all(_is_count(size) for size in sizes if size is not None)
    ):
        raise ValueError(f"the columns {schema!r:.200} are not valid")
    raw, compression = _checked_file(shard["raw_data"], folder), None
    if not _is_count(shard["samples"]) or 4 * shard["samples"] > raw["bytes"]:
        raise ValueError(f"{raw['path']} cannot have {shard['samples']!r:.40} samples")
    if shard["compression"] and not (compression := _COMPRESSIONS.get(shard["compression"].partition(":")[0])):
        raise ValueError(f"the compression {shard['compression']!r:.40} is not among {list(_COMPRESSIONS)}")
    zipped = _checked_file(shard["zip_data"], folder) if compression and shard["zip_data"] else None
    return {"count": shard["samples"], "schema": schema, "compression": compression, "raw": raw, "zip": zipped}


def _checked_file(file: Mapping[str, Any], folder: str) -> dict[str, Any]:
    name = file["basename"]
    parts = [part for part in name.replace("\\", "/").split("/") if part != "."]
    if not parts or {"", ".."} & set(parts) or "::" in name or "\0" in name:
        raise ValueError(f"the name {name!r:.200} leads outside the dataset's folder")
    if not _is_count(file["bytes"]):
        raise ValueError(f"{name} cannot have {file['bytes']!r:.40} bytes")
    return {"path": joined(folder, "/".join(parts)), "bytes": file["bytes"], "hashes": file.get("hashes")}


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**32


MDS = Format("mds", 1, _find, lambda files, path, version: Contents({}))
