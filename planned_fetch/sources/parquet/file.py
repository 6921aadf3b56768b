"""One Parquet file, as it was when the dataset was opened."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import attrs
import pyarrow as pa
import pyarrow.parquet as pq

from planned_fetch.planning.keys import Indices
from planned_fetch.sources.parquet import chunks, int96
from planned_fetch.sources.parquet.footer import Footer, read_footer, with_every_column

_REMEDY = "Restore it, or open the dataset again"


@attrs.frozen(kw_only=True)
class File:
    """Holds nothing open, so that it survives a fork and a pickle. Lasting faults are no plain `OSError`."""

    path: Path
    size: int
    modified_ns: int
    fingerprint: str
    # Cheaper, for the checks around each read.
    footer_fingerprint: str
    group_lengths: tuple[int, ...]
    # For each column, its stored size in each row group.
    column_bytes: Mapping[str, Indices] = attrs.field(eq=False)
    int96_columns: frozenset[str]
    int96_unit: str

    @property
    def version(self) -> str:
        """Unlike the fingerprint, it also changes with a write that falls between the probes."""
        is_exhaustive = self.fingerprint == self.footer_fingerprint
        return self.fingerprint if is_exhaustive else f"{self.fingerprint} {self.modified_ns}"

    def read(self, group: int, columns: Sequence[str]) -> pa.Table:
        """Those of `columns` that the file has, for all rows of a row group."""
        with self._reopened() as source:
            footer = self._unchanged_footer(source)
            try:
                with _blaming(f"Row group {group} of {self.path}"):
                    rows = _read_group(_reader(source, footer, self.int96_unit), group, columns)
                    timestamps = sorted(self.int96_columns.intersection(columns))
                    coarse = _read_group(_reader(source, footer, "ms"), group, timestamps) if timestamps else rows
            finally:
                # A writer may have begun meanwhile, which would also be the true cause of any error.
                self._unchanged_footer(source)
        if rows.num_columns and len(rows) != self.group_lengths[group]:
            raise ValueError(
                f"Row group {group} of {self.path} gave {len(rows)} rows, but its footer says "
                f"{self.group_lengths[group]}. The file is damaged: restore it, or leave it out."
            )
        for name in timestamps:
            self._require_in_range(name, int96.wrapped_year(rows[name], coarse[name]))
        return rows

    def _reopened(self) -> BinaryIO:
        try:
            return self.path.open("rb")
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.path} was removed or moved after the dataset was opened. {_REMEDY}."
            ) from None

    def _unchanged_footer(self, source: BinaryIO) -> Footer:
        status = os.fstat(source.fileno())
        if status.st_size != self.size:
            what = "truncated or rewritten" if status.st_size < self.size else "rewritten"
            change = f"{what}: it had {self.size} bytes, and now has {status.st_size}"
        elif (footer := read_footer(source, self.path)).fingerprint != self.footer_fingerprint:
            change = "rewritten: it has the same size, but other content"
        elif status.st_mtime_ns != self.modified_ns and not footer.is_exhaustive:
            change = f"written to: its modification time was {self.modified_ns} ns, and is now {status.st_mtime_ns}"
        else:
            return footer
        raise ValueError(f"{self.path} has changed since the dataset was opened. It was {change}. {_REMEDY}.")

    def _require_in_range(self, column: str, wrapped_year: int | None) -> None:
        if wrapped_year is not None:
            remedy = "Pass int96_unit='us'" if self.int96_unit == "ns" else "Leave the column out of columns="
            raise ValueError(
                f"The column {column!r} of {self.path} has an INT96 timestamp in the year {wrapped_year}, "
                f"which is out of range for timestamp[{self.int96_unit}]. {remedy}."
            )


def open_file(path: Path, int96_unit: str | None) -> tuple[File, pa.Schema]:
    """Decodes the footer only."""
    with path.open("rb") as source:
        status = os.fstat(source.fileno())
        footer = read_footer(source, path)
        with _blaming(f"The footer of {path}"):
            metadata = _parsed(footer.data)
            unit = int96_unit or int96.natural_unit(metadata)
            reader = _reader(source, footer, unit)
            # Some writers leave the file's own count of rows at 0.
            lengths = tuple(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
            schema, int96_columns = reader.schema_arrow, int96.columns_in(reader)
            column_bytes = chunks.column_bytes(reader)
            fingerprint = with_every_column(footer, source, metadata)
    if min(lengths, default=0) < 0:
        raise ValueError(f"The footer of {path} gives a row group {min(lengths)} rows. It is damaged: restore it.")
    file = File(
        path=path,
        size=status.st_size,
        modified_ns=status.st_mtime_ns,
        fingerprint=fingerprint,
        footer_fingerprint=footer.fingerprint,
        group_lengths=lengths,
        column_bytes=column_bytes,
        int96_columns=int96_columns,
        int96_unit=unit,
    )
    return file, schema


@functools.lru_cache(maxsize=4)
def _parsed(footer: bytes) -> pq.FileMetaData:
    """A file of many row groups has a long footer, which each of them needs."""
    return pq.read_metadata(pa.BufferReader(footer))


def _reader(source: BinaryIO, footer: Footer, int96_unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        source,
        metadata=_parsed(footer.data),
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
        pre_buffer=False,
    )


def _read_group(reader: pq.ParquetFile, group: int, columns: Sequence[str]) -> pa.Table:
    """In this thread alone: the loader decides how many cores are used."""
    try:
        return reader.read_row_group(group, columns, use_threads=False)
    except pa.ArrowNotImplementedError:
        # A nested column with more than 2 GiB of text or bytes can only be read in pieces.
        sizes = reader.metadata.row_group(group)
        batch_size = max(1, sizes.num_rows // max(16, sizes.total_byte_size // 2**28))
        return pa.Table.from_batches(reader.iter_batches(batch_size, [group], columns, use_threads=False))


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    """pyarrow reports bad content as an `OSError` with no errno. The loader would retry that in vain."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) is not None:
            raise
        raise ValueError(
            f"{what} cannot be read: {str(error).strip():.300} (pyarrow {pa.__version__}). The file is damaged, "
            "or uses a feature that this pyarrow lacks. Restore it, upgrade pyarrow or leave it out."
        ) from error
