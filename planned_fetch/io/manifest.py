"""Opens a dataset: from its manifest if there is one, and else by scanning its files, which may write that manifest.

The manifest is a stored format, laid out in docs/format.md.
"""

import base64
import contextlib
import functools
import json
import os
import secrets
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from pyarrow.fs import FileSystem, FileType

from planned_fetch.datasets.array_cache import map_file
from planned_fetch.datasets.cache_folder import file_lock, writing_whole
from planned_fetch.datasets.source import IOCounter
from planned_fetch.io.disk_cache import DiskCache
from planned_fetch.io.files import ByteRange, Files, RemoteFiles, Version, joined
from planned_fetch.io.filesystems import URL, Paths, files_for
from planned_fetch.io.listing import is_below, parent_of, resolved
from planned_fetch.io.scan import (
    Arrays,
    Format,
    Opened,
    Record,
    Scanners,
    Values,
    as_json,
    blob_texts,
    from_json,
    scan_dataset,
)
from planned_fetch.util import integer_in, lazy, require_executor

Location: TypeAlias = str | os.PathLike[str]

_MAGIC, _VERSION = b"PFMANIF\n", 1
# The magic bytes, the version, the header's checksum and length, and the file's size.
_PREFIX = struct.Struct("<8sIIQQ")
_ALIGNMENT = 64
# One request reads this much. The arrays beyond it are read when their file is first used.
_FIRST_READ_BYTES = 2**25
# How long to wait for another process that is writing the manifest, before doing its work too.
_WRITE_TIMEOUT_S = 3600.0
_WRITE_AGAIN = "Write it again with `planned-fetch manifest`, or delete it"


def open_dataset(
    kind: Format,
    paths: Paths,
    filesystem: Any,
    max_concurrent_requests: int,
    manifest: Location | None = None,
    cache: DiskCache | None = None,
    *,
    rewrite: bool = False,
    executor: Scanners | None = None,
) -> Opened:
    """Find and scan the files, or read `manifest` if it exists. If it does not, or with `rewrite`, it is written."""
    parallelism, io_counter = integer_in(max_concurrent_requests, "max_concurrent_requests", 1), IOCounter()
    files, entries = files_for(paths, filesystem, parallelism, io_counter)
    require_executor(executor, Scanners)
    scanned = functools.partial(scan_dataset, kind, files, entries, io_counter, cache, executor)
    if manifest is None:
        return scanned()
    stored = _Manifest(*_storage_of(manifest, files, entries[0], filesystem, io_counter))
    purpose = {"format": kind.name, "format_version": kind.version, "paths": resolved(files, entries)}
    if (size := stored.size()) is None or rewrite:
        if size is not None:
            stored.require_manifest(size)
        with stored.lock(is_wanted=not rewrite):
            if rewrite or (size := stored.size()) is None:
                opened = scanned()
                stored.write(_encoded(purpose, opened))
                return opened
    return Opened(files, io_counter, *stored.read(size, purpose, files))


def _encoded(purpose: Values, opened: Opened) -> list[bytes | memoryview]:
    """Return the pieces of a manifest: the prefix, the header, and each file's arrays."""
    pieces: list[bytes | memoryview] = []
    blobs: dict[bytes, int] = {}
    files, end = [], 0
    for record in opened.records:
        start, checksum, layout = end, 0, []
        for name, array in record.arrays.items():
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            layout.append([name, array.dtype.str, array.shape, end - start, len(data)])
            for piece in (data, bytes(-len(data) % _ALIGNMENT)):
                pieces.append(piece)
                checksum, end = zlib.crc32(piece, checksum), end + len(piece)
        arrays = [start, end - start, checksum, layout] if layout else None
        own = as_json(record.values, record.probe, blobs)
        files.append({"path": record.path, "version": record.version, **own, "arrays": arrays})
    text = json.dumps({**purpose, "values": opened.values, "files": files, "blobs": blob_texts(blobs)})
    header = zlib.compress(text.encode())
    header += bytes(-(_PREFIX.size + len(header)) % _ALIGNMENT)
    prefix = _PREFIX.pack(_MAGIC, _VERSION, zlib.crc32(header), len(header), _PREFIX.size + len(header) + end)
    return [prefix, header, *pieces]


def _storage_of(manifest: Any, files: Files, entry: str, filesystem: Any, io_counter: IOCounter) -> tuple[Files, str]:
    """Return the manifest's storage and path. A URL with the scheme of `paths` is on their file system."""
    if not isinstance(manifest, str | os.PathLike):
        raise TypeError(f"manifest must be a path, a URL or None, not {type(manifest).__name__}.")
    if not (path := os.fsdecode(manifest)):
        raise ValueError("manifest is an empty string. Give the path or the URL of a file, or None.")
    own, theirs = URL.match(path), URL.match(entry)
    if own and theirs and own[0] == theirs[0]:
        return files, path
    is_shared = own and files.is_remote and (not theirs or own[1] == theirs[1])
    storage, entries = files_for(path, filesystem if is_shared else None, files.parallelism, io_counter)
    return storage, resolved(storage, entries)[0]


class _Manifest:
    """A manifest's file, which need not exist."""

    def __init__(self, files: Files, path: str) -> None:
        self.files, self.path = files, path

    def __reduce__(self) -> tuple[Any, ...]:
        return _Manifest, (self.files, self.path)

    def size(self) -> int | None:
        """Return the file's size, or None if there is none."""
        [info] = self.files.infos([self.path], is_first=True)
        if info.type == FileType.Directory:
            raise ValueError(f"The manifest {self.path} is a folder. Give the name of a file.")
        if info.type == FileType.NotFound and self.path.startswith(("http://", "https://")):
            raise FileNotFoundError(f"There is no manifest at {self.path}. Write it to a disk, and upload it.")
        return None if info.type == FileType.NotFound else info.size or self.files.version(self.path).size

    def require_manifest(self, size: int) -> None:
        """Raise if the file is something else than a manifest, whole or cut, so that it is never overwritten."""
        if not _MAGIC.startswith(self.files.read([ByteRange(self.path, 0, min(size, len(_MAGIC)))])[0]):
            raise self._no_manifest()

    def lock(self, is_wanted: bool) -> contextlib.AbstractContextManager[None]:
        """Return the lock with which the processes that share a disk leave the writing to one of them."""
        if self.files.is_remote:
            return contextlib.nullcontext()
        path = Path(self.path)
        # Now, and not after hours of scanning.
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(path.parent, os.W_OK):
                raise PermissionError(f"{path.parent} is read-only")
        return file_lock(path.with_name(f".{path.name}.lock"), _WRITE_TIMEOUT_S, lambda: is_wanted and path.exists())

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        """Publish the file whole, or not at all."""
        with self._writing():
            if isinstance(self.files, RemoteFiles):
                self.files.client.ask([(self.path, functools.partial(_upload, b"".join(pieces)))])
                return
            with writing_whole(self.path, _partial_name(self.path)) as file:
                file.writelines(pieces)

    def read(self, size: int, purpose: Values, files: Files) -> tuple[Values, list[Record]]:
        """Return the dataset's values and its records, for files on the storage `files`."""
        first = self.stretch(0, min(size, _FIRST_READ_BYTES))
        header, arrays_start = self._header(first, size)
        self._require_purpose(header, purpose)
        blobs, records = list(map(base64.b64decode, header["blobs"])), []
        for file in header["files"]:
            arrays: Arrays | _StoredArrays = {}
            if file["arrays"]:
                start, length, checksum, layout = file["arrays"]
                arrays = _StoredArrays(self, arrays_start + start, length, checksum, layout)
                if arrays.offset + length <= len(first):
                    arrays.loaded = arrays.parsed(first[arrays.offset : arrays.offset + length])
            version = Version(*file["version"])
            records.append(Record(files, file["path"], version, *from_json(file, blobs), arrays, self.path))
        return header["values"], records

    def stretch(self, offset: int, length: int) -> memoryview:
        if self.files.is_remote:
            return memoryview(self.files.read([ByteRange(self.path, offset, length)])[0])
        return self._mapping[offset : offset + length]

    def damaged(self, cause: str) -> ValueError:
        return ValueError(f"The manifest {self.path} is damaged: {cause}. {_WRITE_AGAIN}.")

    @lazy
    def _mapping(self) -> memoryview:
        """The whole file, which a machine's processes share and which outlasts its replacement."""
        return map_file(self.path).data

    def _header(self, first: memoryview, size: int) -> tuple[Values, int]:
        """Return the header, and where it ends."""
        if not _MAGIC.startswith(bytes(first[: len(_MAGIC)])):
            raise self._no_manifest()
        if len(first) < _PREFIX.size:
            raise self.damaged(f"it has only {size} bytes")
        _, version, checksum, length, whole = _PREFIX.unpack_from(first)
        if version != _VERSION:
            raise ValueError(
                f"The manifest {self.path} has version {version}, and this planned_fetch reads version {_VERSION}. "
                f"{_WRITE_AGAIN}."
            )
        if size != whole or (end := _PREFIX.size + length) > size:
            raise self.damaged(f"it has {size} bytes, but declares {whole} with a header of {length}")
        data = first[_PREFIX.size : end] if end <= len(first) else self.stretch(_PREFIX.size, length)
        if not length or zlib.crc32(data) != checksum:
            raise self.damaged("its header does not match its checksum")
        return json.loads(zlib.decompress(data)), end

    def _require_purpose(self, header: Values, purpose: Values) -> None:
        """Raise unless the manifest is of these paths in this format, and names no file elsewhere."""
        if header["format"] != purpose["format"]:
            raise ValueError(
                f"The manifest {self.path} is of {header['format']} files, but this dataset reads {purpose['format']} "
                "files. Give each dataset its own manifest."
            )
        if header["format_version"] != purpose["format_version"]:
            raise ValueError(f"The manifest {self.path} was written by another planned_fetch. {_WRITE_AGAIN}.")
        if (was := header["paths"]) != (now := purpose["paths"]):
            pairs = [(one, other) for one, other in zip(was, now, strict=False) if one != other]
            one, other = pairs[0] if pairs else (f"{len(was)} entries", len(now))
            raise ValueError(
                f"The manifest {self.path} was written for other paths: it has {one}, where paths has {other}. "
                "Give each dataset its own manifest, or write it again."
            )
        paths = [file["path"] for file in header["files"]]
        for path, is_inside in zip(paths, is_below(paths, now), strict=True):
            if not is_inside:
                raise self.damaged(f"it names {path}, which is outside paths")

    def _no_manifest(self) -> ValueError:
        return ValueError(f"{self.path} is not a manifest of planned_fetch. Give one, or a name that is not taken.")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            raise kind(f"The manifest {self.path} cannot be written. Choose another place. ({error})") from error


class _StoredArrays:
    """Where a manifest has one file's arrays. A pickled copy reads them again."""

    def __init__(self, manifest: _Manifest, offset: int, length: int, checksum: int, layout: Sequence[Any]) -> None:
        self.manifest, self.offset, self.length, self.checksum, self.layout = manifest, offset, length, checksum, layout

    def __reduce__(self) -> tuple[Any, ...]:
        return _StoredArrays, (self.manifest, self.offset, self.length, self.checksum, self.layout)

    @lazy
    def loaded(self) -> Arrays:
        return self.parsed(self.manifest.stretch(self.offset, self.length))

    def parsed(self, data: memoryview) -> Arrays:
        if len(data) != self.length or zlib.crc32(data) != self.checksum:
            raise self.manifest.damaged("an index does not match its checksum, or the manifest was replaced in use")
        # frombuffer refuses a dtype that holds objects.
        return {
            name: np.frombuffer(data[offset : offset + length], dtype).reshape(shape)
            for name, dtype, shape, offset, length in self.layout
        }


def _partial_name(path: str) -> str:
    """Return a name beside `path` that no listing takes for data."""
    return joined(parent_of(path), f".{path.rpartition('/')[2]}-{secrets.token_hex(8)}.partial")


def _upload(data: bytes, system: Any, location: str) -> None:
    """Write a remote file. An object store publishes it whole. Elsewhere it is renamed into place."""
    if isinstance(system, FileSystem):
        is_atomic = getattr(system, "base_fs", system).type_name in ("s3", "gcs")
        target = location if is_atomic else _partial_name(location)
        with system.open_output_stream(target, compression=None) as file:
            file.write(data)
    else:
        is_atomic = system.async_impl and getattr(system, "fs", system).async_impl
        target = location if is_atomic else _partial_name(location)
        system.pipe_file(target, data)
    if not is_atomic:
        system.move(target, location)
