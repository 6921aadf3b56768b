"""Parquet files on a local or mounted disk."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import attrs
import pyarrow as pa

from planned_fetch.sources.cache.keys import stamp_of
from planned_fetch.sources.meter import Meter
from planned_fetch.sources.parquet.file import File, layout_of, parsed
from planned_fetch.sources.parquet.footer import Footer, read_footer, with_every_column
from planned_fetch.sources.parquet.listing import list_files
from planned_fetch.sources.tables.progress import mapped


@attrs.frozen(kw_only=True)
class _LocalFile(File):
    path: Path
    modified_ns: int
    # Cheaper than `fingerprint`, for the checks around each read.
    footer_fingerprint: str

    @contextlib.contextmanager
    def _unchanged(self, group: int, columns: Sequence[str], meter: Meter) -> Iterator[tuple[io.IOBase, bytes]]:
        try:
            source = self.path.open("rb")
        except FileNotFoundError:
            raise self._gone() from None
        with source:
            footer = self._unchanged_footer(source)
            meter.add(bytes_read=self.layout.stored_bytes(group, columns), requests=1)
            try:
                yield source, footer.data
            finally:
                # A writer may have begun meanwhile, which would also be the true cause of any error.
                self._unchanged_footer(source)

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
        raise self._changed(change)


def open_files(entries: list[str], int96_unit: str | None) -> tuple[Path, list[tuple[File, pa.Schema]]]:
    """The folder below which names may be partitions, and the files in order."""
    root, paths = list_files(entries)
    return root, mapped(functools.partial(_open_file, int96_unit), paths, "Reading footers: {} files", threads=1)


def _open_file(int96_unit: str | None, path: Path) -> tuple[File, pa.Schema]:
    with path.open("rb") as source:
        status = os.fstat(source.fileno())
        footer = read_footer(source, path)
        layout, schema = layout_of(source, footer.data, path, int96_unit)
        fingerprint = with_every_column(footer, source, parsed(footer.data))
    file = _LocalFile(
        path=path,
        size=status.st_size,
        fingerprint=fingerprint,
        # With the path, since some mounts make up their inodes and times.
        version=fingerprint if footer.is_exhaustive else f"{fingerprint} {stamp_of(status)} {path}",
        layout=layout,
        modified_ns=status.st_mtime_ns,
        footer_fingerprint=footer.fingerprint,
    )
    return file, schema
