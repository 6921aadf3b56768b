"""Scans a dataset's files, and tells later whether one has changed since.

A `Format` says how its files are found and what is read of each. `scan_dataset` gives a `Record` for each file. With a
`cache_dir`, each file's scan is kept there.
"""

import base64
import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import attrs
import numpy as np
import numpy.typing as npt

from planned_fetch.datasets.source import IOCounter
from planned_fetch.io.disk_cache import DiskCache, Entry, bytes_of, key_of
from planned_fetch.io.files import ByteRange, Files, Version
from planned_fetch.io.progress import mapped
from planned_fetch.util import lazy

# JSON's types. A file's own values may also be bytes, at the top level.
Values: TypeAlias = Mapping[str, Any]
Arrays: TypeAlias = Mapping[str, npt.NDArray[Any]]

_MIN_MAPPED_BYTES = 2**16
# What is hashed of a file that has no ETag. A stored format, since it is part of identities.
_PROBE_COUNT, _PROBE_BYTES, _PROBED_WHOLE_BYTES = 4, 2**11, 2**16


class Probe(NamedTuple):
    """A hash of a file's size and of some stretches of it, which stands for the content where there is no ETag."""

    # Each an offset and a length, in order.
    stretches: Sequence[Sequence[int]]
    digest: str

    @classmethod
    def of(cls, files: Files, path: str, size: int, stretches: Sequence[Sequence[int]], tail: bytes = b"") -> "Probe":
        """Read and hash the stretches, and then `tail`, which is the file's end if the caller has that already."""
        pieces = [size.to_bytes(8, "little"), *files.read([ByteRange(path, *each) for each in stretches]), tail]
        ending = [(size - len(tail), len(tail))] if tail else []
        return cls([*stretches, *ending], hashlib.sha256(b"".join(pieces)).hexdigest())


class Contents(NamedTuple):
    """What a format has read of one file."""

    values: Values
    arrays: Arrays = {}  # noqa: RUF012
    # Instead of the usual one.
    probe: Probe | None = None


@attrs.frozen
class Format:
    """How one kind of dataset is opened. Nothing in it depends on a dataset's other arguments."""

    name: str
    # Raise it when `find` or `scan` give something else, so that earlier manifests and cache entries are not used.
    version: int
    # From the entries of `paths` to the files in order, and the values of the dataset as a whole.
    find: Callable[[Files, list[str]], tuple[list[str], Values]]
    scan: Callable[[Files, str, Version], Contents]
    # How many files on a disk are scanned at once.
    local_threads: int = 1
    # Whether a file with an ETag is probed too, so that it has the fingerprint of its copy on a disk.
    fingerprint_by_content: bool = False


@runtime_checkable
class Scanners(Protocol):
    """Other machines that scan files, which is what a dataset's `executor=` takes."""

    @property
    def count(self) -> int: ...
    def remote(self, function: Callable[..., Contents]) -> Callable[..., Contents]: ...


class LazyArrays(Protocol):
    """A file's arrays in a manifest or a cache."""

    @property
    def loaded(self) -> Arrays: ...


@attrs.define(eq=False)
class Record:
    """A file as it was when it was scanned. It holds nothing open, so that it survives a fork and a pickle."""

    files: Files = attrs.field(repr=False)
    path: str
    version: Version
    values: Values = attrs.field(repr=False)
    # None if an ETag stands for the content.
    probe: Probe | None = attrs.field(repr=False)
    _arrays: Arrays | LazyArrays = attrs.field(repr=False)
    # The manifest that this was read from.
    manifest: str | None = None
    # The last version that was found to have the same content. A chmod or another machine's mount makes a new one.
    _checked: Version | None = attrs.field(default=None, init=False, repr=False)

    @property
    def size(self) -> int:
        return self.version.size

    @property
    def arrays(self) -> Arrays:
        """The arrays of the scan. Those in a manifest or a cache are read at their first use in each process."""
        return self._arrays if isinstance(self._arrays, Mapping) else self._arrays.loaded

    @property
    def fingerprint(self) -> str:
        """What stands for the file in an identity. A stored format."""
        if self.probe is None:
            return hashlib.sha256(f"{self.size} {self.version.etag}".encode()).hexdigest()
        return self.probe.digest

    @property
    def cache_key(self) -> str:
        """Text that, unlike the fingerprint, differs between any two files with other bytes."""
        if self._is_probed_whole:
            return self.fingerprint
        # With the path, since an ETag need not be a hash, and some mounts make up their inodes and times.
        return f"{self.fingerprint} {self.version} {self.path}"

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check the version after a read, since a request cannot depend on it. On a disk, that is cheap before too."""
        if not self.files.is_remote:
            self.require_unchanged()
        try:
            yield
        except (ValueError, FileNotFoundError):
            # A change is the true cause of any damage.
            self.require_unchanged()
            raise
        self.require_unchanged()

    def require_unchanged(self) -> None:
        """Compare versions, and read from the file only if they differ in a way that need not mean other content."""
        try:
            was, now = self._checked or self.version, self.files.version(self.path)
        except FileNotFoundError:
            raise FileNotFoundError(f"{self.path} was removed or moved after {self._event}. {self._remedy}.") from None
        if now == was:
            return
        if self.probe is None or was.etag is not None:
            raise self.changed(
                f"replaced: it had {was.size} bytes and the ETag {was.etag}, and now {now.size} and {now.etag}"
            )
        if now.size != was.size:
            what = "truncated or rewritten" if now.size < was.size else "rewritten"
            raise self.changed(f"{what}: it had {was.size} bytes, and now has {now.size}")
        if Probe.of(self.files, self.path, now.size, self.probe.stretches).digest != self.probe.digest:
            raise self.changed("rewritten: it has the same size, but other content")
        if now.modified != was.modified and not self._is_probed_whole:
            raise self.changed(f"written to: its modification time was {was.modified}, and is now {now.modified}")
        self._checked = now

    def changed(self, change: str) -> ValueError:
        """Build the error for a file that is no longer this one. `change` follows "It was"."""
        return ValueError(f"{self.path} has changed since {self._event}. It was {change}. {self._remedy}.")

    @property
    def _is_probed_whole(self) -> bool:
        return self.probe is not None and sum(length for _, length in self.probe.stretches) == self.size

    @property
    def _event(self) -> str:
        return f"the manifest {self.manifest} was written" if self.manifest else "the dataset was opened"

    @property
    def _remedy(self) -> str:
        return f"Restore it, or {'write the manifest' if self.manifest else 'open the dataset'} again"


@attrs.frozen(eq=False)
class Opened:
    """What opening a dataset found."""

    files: Files
    io_counter: IOCounter
    values: Values
    records: Sequence[Record]


def scan_dataset(
    kind: Format,
    files: Files,
    entries: list[str],
    io_counter: IOCounter,
    cache: DiskCache | None,
    executor: Scanners | None,
) -> Opened:
    """Find the files that the entries of `paths` stand for, and scan them, here or on the executor's machines."""
    found, values = kind.find(files, entries)
    scan: _Scan = _scan
    threads = files.parallelism if files.is_remote else kind.local_threads
    if executor is not None:
        scan, threads = executor.remote(_scan_elsewhere), executor.count
    record = functools.partial(_record, kind, files, cache, scan)
    return Opened(files, io_counter, values, mapped(record, found, "Opening: {} files", threads))


_Scan: TypeAlias = Callable[[Format, Files, str, Version], Contents]


def _record(kind: Format, files: Files, cache: DiskCache | None, scan: _Scan, path: str) -> Record:
    """Scan a file, unless the cache has its scan. The version comes first, so a write meanwhile is seen as a change."""
    version = files.version(path)
    if cache is not None:
        return _CachedScan(kind, files, cache, path, version).record(scan)
    contents = scan(kind, files, path, version)
    return Record(files, path, version, contents.values, contents.probe, contents.arrays)


def _scan(kind: Format, files: Files, path: str, version: Version) -> Contents:
    contents, size = kind.scan(files, path, version), version.size
    if contents.probe is not None or (version.etag is not None and not kind.fingerprint_by_content):
        return contents
    stretches = [(0, size)]
    if size > _PROBED_WHOLE_BYTES:
        last = _PROBE_COUNT - 1
        stretches = [((size - _PROBE_BYTES) * number // last, _PROBE_BYTES) for number in range(_PROBE_COUNT)]
    return contents._replace(probe=Probe.of(files, path, size, stretches))


def _scan_elsewhere(kind: Format, files: Files, path: str, version: Version) -> Contents:
    """Scan on another machine, where the path may lead to another file. Its inode may differ, but nothing else."""
    if (here := files.version(path))[:3] != version[:3]:
        raise ValueError(
            f"{path} is another file on a machine that indexes it: it is {here} there, and {version} here. "
            "Put the files on a shared file system, or copy them with their times, as `cp -p` does."
        )
    return _scan(kind, files, path, here)


class _CachedScan:
    """A file's scan as two cache entries, so that opening reads only the small one. A pickled copy has no arrays."""

    def __init__(self, kind: Format, files: Files, cache: DiskCache, path: str, version: Version) -> None:
        self._kind, self._files, self._cache, self._path, self._version = kind, files, cache, path, version
        self._key = key_of("scan", kind.name, kind.version, path, version)
        self._arrays_key = key_of(self._key, "arrays")
        self._probe: Probe | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "loaded"}

    def record(self, scan: _Scan) -> Record:
        if (entry := self._cache.get(self._key)) is None:
            with self._cache.file_lock(self._key):
                entry = self._cache.get(self._key) or self._scan_and_store(scan)
        plain, texts, has_arrays = json.loads(entry["json"].tobytes())
        values, self._probe = from_json(plain, list(map(base64.b64decode, texts)))
        return Record(self._files, self._path, self._version, values, self._probe, self if has_arrays else {})

    @lazy
    def loaded(self) -> Arrays:
        """The arrays, mapped so that processes share them. If they have left the cache, the file is scanned again."""
        if (arrays := self._cache.get(self._arrays_key)) is None:
            with self._cache.file_lock(self._arrays_key):
                if (arrays := self._cache.get(self._arrays_key)) is None:
                    # A changed file would give another index.
                    with Record(self._files, self._path, self._version, {}, self._probe, {}).unchanged():
                        arrays = dict(_scan(self._kind, self._files, self._path, self._version).arrays)
                    self._cache.put(self._arrays_key, arrays)
        # A process may have only so many mappings.
        return arrays if bytes_of(arrays) >= _MIN_MAPPED_BYTES else {name: own.copy() for name, own in arrays.items()}

    def _scan_and_store(self, scan: _Scan) -> Entry:
        contents = scan(self._kind, self._files, self._path, self._version)
        if contents.arrays:
            self._cache.put(self._arrays_key, dict(contents.arrays))
            if self._arrays_key not in self._cache:
                self.loaded = contents.arrays
        blobs: dict[bytes, int] = {}
        text = json.dumps([as_json(contents.values, contents.probe, blobs), blob_texts(blobs), bool(contents.arrays)])
        self._cache.put(self._key, entry := {"json": np.frombuffer(text.encode(), np.uint8)})
        return entry


def as_json(values: Values, probe: Probe | None, blobs: dict[bytes, int]) -> dict[str, Any]:
    """Return these as JSON. Bytes are numbered in `blobs`, so that those which many files share are stored once."""
    numbers = {name: blobs.setdefault(value, len(blobs)) for name, value in values.items() if isinstance(value, bytes)}
    others = {name: value for name, value in values.items() if name not in numbers}
    return {"values": others, "blobs": numbers, "probe": probe}


def blob_texts(blobs: Mapping[bytes, int]) -> list[str]:
    return [base64.b64encode(blob).decode() for blob in blobs]


def from_json(plain: Values, blobs: Sequence[bytes]) -> tuple[Values, Probe | None]:
    values = plain["values"] | {name: blobs[number] for name, number in plain["blobs"].items()}
    return values, Probe(*plain["probe"]) if plain["probe"] else None
