"""Reads one Parquet file on any storage: its footer, its fingerprint and its row groups.

Each read checks that the file is still the one that was opened. INT96 timestamps, which Spark, Hive and Impala write,
are checked too, since they span more years than Arrow's nanoseconds.
"""

import contextlib
import hashlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from planned_fetch.formats.parquet import stored_types
from planned_fetch.io.files import ByteRange, Files, Version
from planned_fetch.io.scan import Contents, Probe, Record
from planned_fetch.tables.convert import is_list
from planned_fetch.util import Indices

_MAGIC = b"PAR1"
_TRAILER_BYTES = 8
# Most footers are within this much of the end, and then take one request.
_FOOTER_GUESS_BYTES = 2**14
# Rows can change order without changing the footer, so a few stretches of data are hashed with it. A stored format.
_PROBE_COUNT = 4
_PROBE_BYTES = 2**14
_COLUMN_PROBE_BYTES = 2**11
# A process keeps at least this much of the footers that it last used, as stored, and at most about twice as much.
_KEPT_FOOTER_BYTES = 2**25
_KEPT_FOOTERS = 8

_T = TypeVar("_T")

_NOT_DAMAGE = MemoryError, ConnectionError, PermissionError, FileNotFoundError

_PER_MILLISECOND = {"ns": 10**6, "us": 10**3}


def scan(files: Files, path: str, version: Version) -> Contents:
    """Read a file's footer and fingerprint. The values are a stored format, since manifests hold them."""
    footer = _read_footer(files, path, version.size)
    extent = ByteRange(path, version.size - len(footer), len(footer))
    with _naming_damage(f"The footer of {path}"):
        metadata = stored_types.metadata_of(footer)
        unit = _default_int96_unit(metadata)
        # Given the metadata, it reads nothing from its source.
        reader = _reader_of(pa.BufferReader(footer), metadata, unit)
        # Some writers leave the file's own count of rows at 0.
        lengths = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        column_bytes, int96_columns = _column_bytes(reader), _int96_columns(reader)
        values = {
            "group_lengths": lengths,
            "columns": list(column_bytes),
            "column_bytes": np.array(list(column_bytes.values()), "<i8").tobytes(),
            "int96_columns": sorted(int96_columns),
            "int96_unit": unit,
            "schema": reader.schema_arrow.serialize().to_pybytes(),
            "footer_bytes": len(footer),
            "footer_hash": hashlib.sha256(footer).hexdigest(),
        }
        if int96_columns:
            other = _reader_of(pa.BufferReader(footer), metadata, "ns" if unit == "us" else "us")
            values["schema_in_other_unit"] = other.schema_arrow.serialize().to_pybytes()
    if min(lengths, default=0) < 0:
        raise ValueError(f"The footer of {path} gives a row group {min(lengths)} rows. It is damaged: restore it.")
    if version.etag is not None:
        values["fingerprint"] = hashlib.sha256(f"{version.size} {version.etag} ".encode() + footer).hexdigest()
        return Contents(values)
    probe = Probe.of(files, path, version.size, _probed_stretches(extent), footer)
    values["fingerprint"] = _with_every_column(files, extent, probe.digest, metadata)
    return Contents(values, probe=probe)


def file_of(record: Record, int96_unit: str | None) -> tuple["File", bytes]:
    """Return the file that `scan` has read, and its Arrow schema as IPC."""
    values = record.values
    unit, lengths, names = int96_unit or values["int96_unit"], values["group_lengths"], values["columns"]
    sizes = np.frombuffer(values["column_bytes"], "<i8").reshape(len(names), len(lengths))
    file = File(
        # The values would be pickled for each worker.
        record=attrs.evolve(record, values={}),
        path=record.path if record.files.is_remote else Path(record.path),
        layout=Layout(tuple(lengths), dict(zip(names, sizes, strict=True)), frozenset(values["int96_columns"]), unit),
        fingerprint=values["fingerprint"],
        footer=ByteRange(record.path, record.size - values["footer_bytes"], values["footer_bytes"]),
        footer_hash=values["footer_hash"],
    )
    is_other = values["int96_columns"] and unit != values["int96_unit"]
    return file, values["schema_in_other_unit" if is_other else "schema"]


@attrs.frozen(eq=False)
class Layout:
    """The facts from a footer that are kept for as long as the dataset lives."""

    group_lengths: tuple[int, ...]
    # For each column, its stored size in each row group.
    column_bytes: Mapping[str, Indices]
    int96_columns: frozenset[str]
    int96_unit: str

    def stored_bytes(self, group: int, columns: Sequence[str]) -> int:
        return sum(int(self.column_bytes[name][group]) for name in columns if name in self.column_bytes)


@attrs.define(kw_only=True, eq=False)
class File:
    """A file as it was when the dataset was opened. It holds nothing open, so that it survives a fork and a pickle."""

    record: Record
    path: Path | str
    layout: Layout
    # What stands for the file in an identity. A stored format.
    fingerprint: str
    _footer: ByteRange
    _footer_hash: str

    @property
    def files(self) -> Files:
        return self.record.files

    def read(self, group: int, columns: Sequence[str]) -> pa.Table:
        """Read those of `columns` that the file has, for all rows of a row group."""
        layout = self.layout
        timestamps = sorted(layout.int96_columns.intersection(columns))
        with self.record.unchanged(), _naming_damage(f"Row group {group} of {self.path}"):
            metadata = _footers.get(self._footer_hash) or self._read_metadata()
            _footers.keep(self._footer_hash, metadata, self._footer.length)
            with self.files.open(self._footer.path, self._footer.end) as source:
                rows = self._read_as(_reader_of(source, metadata, layout.int96_unit), group, columns)
                coarse = self._read_as(_reader_of(source, metadata, "ms"), group, timestamps) if timestamps else rows
        if rows.num_columns and len(rows) != layout.group_lengths[group]:
            raise ValueError(
                f"Row group {group} of {self.path} gave {len(rows)} rows, but its footer says "
                f"{layout.group_lengths[group]}. The file is damaged: restore it, or leave it out."
            )
        for name in timestamps:
            self._require_in_range(name, _wrapped_year(rows[name], coarse[name]))
        return rows

    def _read_as(self, reader: pq.ParquetFile, group: int, columns: Sequence[str]) -> pa.Table:
        with self.files.holding(ranges_of(reader, self._footer.path, [group], columns)):
            return _read_group(reader, group, columns)

    def _read_metadata(self) -> pq.FileMetaData:
        """Read the footer again in each process, since those of a whole table can be gigabytes."""
        [footer] = self.files.read([self._footer])
        if hashlib.sha256(footer).hexdigest() != self._footer_hash:
            raise self.record.changed("replaced: it has another footer")
        return stored_types.metadata_of(footer)

    def _require_in_range(self, column: str, wrapped_year: int | None) -> None:
        if wrapped_year is not None:
            remedy = "Pass int96_unit='us'" if self.layout.int96_unit == "ns" else "Leave the column out of columns="
            raise ValueError(
                f"The column {column!r} of {self.path} has an INT96 timestamp in the year {wrapped_year}, "
                f"which is out of range for timestamp[{self.layout.int96_unit}]. {remedy}."
            )


class FooterCache(Generic[_T]):
    """Parsed footers in two generations, of which the older is dropped whole. With no lock, a fork cannot hang it."""

    def __init__(self) -> None:
        self._new: dict[Hashable, _T] = {}
        self._old: dict[Hashable, _T] = {}
        self._new_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return FooterCache, ()

    def get(self, key: Hashable) -> _T | None:
        return self._new.get(key) or self._old.get(key)

    def keep(self, key: Hashable, footer: _T, stored_bytes: int) -> None:
        if self._new.get(key) is not footer:
            if self._new_bytes >= _KEPT_FOOTER_BYTES and len(self._new) >= _KEPT_FOOTERS:
                self._old, self._new, self._new_bytes = self._new, {}, 0
            self._new[key] = footer
            self._new_bytes += stored_bytes


_footers: FooterCache[pq.FileMetaData] = FooterCache()


def _read_footer(files: Files, path: str, size: int) -> bytes:
    """Read the footer with the length and the magic bytes that follow it."""
    guess = min(size, _FOOTER_GUESS_BYTES)
    [tail] = files.read([ByteRange(path, size - guess, guess)])
    length = _TRAILER_BYTES + int.from_bytes(tail[-_TRAILER_BYTES:-4], "little")
    if not tail.endswith(_MAGIC) or size - length < len(_MAGIC):
        [head] = files.read([ByteRange(path, 0, min(size, 32))])
        raise ValueError(f"{path} {_why_no_footer(head, tail)}.")
    if length <= guess:
        return tail[-length:]
    return files.read([ByteRange(path, size - length, length - guess)])[0] + tail


def _why_no_footer(head: bytes, trailer: bytes) -> str:
    if trailer.endswith(b"PARE"):
        return "is encrypted, which is not supported. Decrypt it first"
    if head.startswith(_MAGIC):
        return "has no whole Parquet footer: it is truncated, or still being written. Restore it, or leave it out"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the Parquet file itself. Fetch that with `git lfs pull`"
    return f"is not a Parquet file: it begins with {head[:8]!r}, not {_MAGIC!r}. Leave it out of paths"


def _is_probed_whole(footer: ByteRange) -> bool:
    return footer.offset <= _PROBE_COUNT * _PROBE_BYTES


def _probed_stretches(footer: ByteRange) -> list[tuple[int, int]]:
    """Return the stretches of data that are hashed with the footer. A stored format."""
    if _is_probed_whole(footer):
        return [(0, footer.offset)]
    last = _PROBE_COUNT - 1
    return [((footer.offset - _PROBE_BYTES) * number // last, _PROBE_BYTES) for number in range(_PROBE_COUNT)]


def _with_every_column(files: Files, footer: ByteRange, probe_hash: str, metadata: pq.FileMetaData) -> str:
    """Extend the hash, since a narrow column, such as labels, lies between its probes. A stored format."""
    if _is_probed_whole(footer) or not metadata.num_row_groups:
        return probe_hash
    probes, size, last = [], footer.end, metadata.num_row_groups - 1
    for number in sorted({last * step // (_PROBE_COUNT - 1) for step in range(_PROBE_COUNT)}):
        group = metadata.row_group(number)
        for chunk in map(group.column, range(group.num_columns)):
            first, length = chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size
            for offset in (first + (length - _COLUMN_PROBE_BYTES) // 2, first + length - _COLUMN_PROBE_BYTES):
                start = min(max(offset, 0), size)
                probes.append(ByteRange(footer.path, start, min(_COLUMN_PROBE_BYTES, size - start)))
    return hashlib.sha256(b"".join([probe_hash.encode(), *files.read(probes)])).hexdigest()


def _reader_of(source: Any, metadata: pq.FileMetaData, int96_unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        metadata=metadata,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
        pre_buffer=False,
    )


def _read_group(reader: pq.ParquetFile, group: int, columns: Sequence[str]) -> pa.Table:
    """Decode a row group in this thread alone, since the loader decides how many cores are used."""
    try:
        return reader.read_row_group(group, columns, use_threads=False)
    except pa.ArrowNotImplementedError:
        # A nested column with more than 2 GiB of text or bytes can only be read in pieces.
        sizes = reader.metadata.row_group(group)
        batch_size = max(1, sizes.num_rows // max(16, sizes.total_byte_size // 2**28))
        return pa.Table.from_batches(reader.iter_batches(batch_size, [group], columns, use_threads=False))


@contextlib.contextmanager
def _naming_damage(what: str) -> Iterator[None]:
    """Turn pyarrow's errors for bad content, which may be an `OSError`, into a `ValueError` with a remedy."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, _NOT_DAMAGE) or getattr(error, "errno", None) is not None:
            raise
        if isinstance(error, pa.ArrowNotImplementedError):
            advice = "It uses a feature that this pyarrow lacks. Upgrade pyarrow, or leave the column or the file out"
        elif "Length spanned by list offsets" in str(error):
            advice = (
                "If DuckDB wrote the file, a fixed-size ARRAY column has a NULL, which pyarrow cannot read. Write it "
                "as a list (FLOAT[] for FLOAT[3]), or leave it out of columns=. Otherwise the file is damaged"
            )
        else:
            advice = (
                "The file is damaged, or uses a feature that this pyarrow lacks. "
                "Restore it, upgrade pyarrow or leave it out"
            )
        raise ValueError(
            f"{what} cannot be read: {str(error).strip():.300} (pyarrow {pa.__version__}). {advice}."
        ) from error


def _column_bytes(reader: pq.ParquetFile) -> dict[str, list[int]]:
    """Return each column's stored size in each row group."""
    names, metadata = _columns_of_leaves(reader), reader.metadata
    sizes = {name: [0] * metadata.num_row_groups for name in names}
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        for leaf, name in enumerate(names):
            sizes[name][number] += group.column(leaf).total_compressed_size
    return sizes


def ranges_of(reader: pq.ParquetFile, path: str, groups: Iterable[int], columns: Collection[str]) -> list[ByteRange]:
    """Return the byte ranges that hold these columns of these row groups."""
    columns = frozenset(columns)
    leaves = [leaf for leaf, name in enumerate(_columns_of_leaves(reader)) if name in columns]
    chunks = [group.column(leaf) for group in map(reader.metadata.row_group, groups) for leaf in leaves]
    return [ByteRange(path, _start_of(chunk), chunk.total_compressed_size) for chunk in chunks]


def _columns_of_leaves(reader: pq.ParquetFile) -> list[str]:
    # Not from a chunk's dotted path, since a name may have dots of its own.
    return [path[0] for path in reader.reader.column_paths]


def _start_of(chunk: pq.ColumnChunkMetaData) -> int:
    """Return where a column chunk begins. Some writers give a dictionary that is not there the offset 0."""
    return int(min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset))


def _default_int96_unit(metadata: pq.FileMetaData) -> str:
    """Choose microseconds for Spark, which has no finer unit and whose tables often hold the year 9999."""
    is_spark = any(key.startswith(b"org.apache.spark.") for key in metadata.metadata or ())
    return "us" if is_spark else "ns"


def _int96_columns(reader: pq.ParquetFile) -> frozenset[str]:
    """Return the columns that hold INT96 values, at any depth."""
    leaves = zip(_columns_of_leaves(reader), reader.schema, strict=True)
    return frozenset(name for name, leaf in leaves if leaf.physical_type == "INT96")


def _wrapped_year(fine: pa.ChunkedArray, milliseconds: pa.ChunkedArray) -> int | None:
    """Return the year of a value that overflowed its unit, which pyarrow allows silently. Milliseconds never do."""
    for one, other in zip(
        _timestamp_leaves(fine.combine_chunks()), _timestamp_leaves(milliseconds.combine_chunks()), strict=True
    ):
        if one.type.unit != other.type.unit:
            ticks, coarse = (leaf.drop_null().cast(pa.int64()).to_numpy() for leaf in (one, other))
            for wrapped in coarse[np.abs(ticks // _PER_MILLISECOND[one.type.unit] - coarse) > 1]:
                return 1970 + int(wrapped.astype("datetime64[ms]").astype("datetime64[Y]").astype(int))
    return None


def _timestamp_leaves(array: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_timestamp(array.type):
        yield array
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _timestamp_leaves(child)
    elif is_list(array.type) or pa.types.is_map(array.type):
        yield from _timestamp_leaves(array.values)
