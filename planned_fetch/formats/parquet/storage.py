"""Presents Parquet files as one table, with a block for each row group and a column for each Hive partition key."""

import copy
import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from planned_fetch.datasets.description import Description, canonical, digest
from planned_fetch.formats.parquet.file import File, file_of, scan
from planned_fetch.formats.parquet.lerobot import Info
from planned_fetch.formats.parquet.listing import lerobot_infos, parquet_paths, warn_of_copies
from planned_fetch.formats.parquet.schemas import fitted, merged, without_dictionary
from planned_fetch.io.disk_cache import key_of
from planned_fetch.io.files import Files
from planned_fetch.io.listing import Search, parent_of
from planned_fetch.io.scan import Format, Opened, Values
from planned_fetch.tables.growth import refusal
from planned_fetch.tables.storage import Storage
from planned_fetch.util import flag, warn

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,18}")


def _find(files: Files, entries: list[str]) -> tuple[list[str], Values]:
    """List the files. A search is kept as the positions of its first file and after its last."""
    root, paths, searches = parquet_paths(files, entries)
    positions = {path: position for position, path in enumerate(paths)}
    spans = [[s.entry, s.root, positions[s.paths[0]], positions[s.paths[-1]] + 1] for s in searches if s.paths]
    return paths, {"root": str(root), "searches": spans, "infos": lerobot_infos(files, paths)}


PARQUET = Format("parquet", 1, _find, scan)


class ParquetFiles(Storage):
    """The storage of a Parquet dataset. Its files are listed once, on opening, so later ones are not seen."""

    def __init__(
        self,
        opened: Opened,
        *,
        fill_missing: bool,
        int96_unit: str | None,
        sortable: Sequence[str] = (),
    ) -> None:
        """Join the files. The columns in `sortable` lose their dictionary encoding, which Arrow cannot sort by."""
        if int96_unit not in (None, "ns", "us"):
            raise ValueError(f"int96_unit must be 'ns', 'us' or None, not {int96_unit!r:.40}.")
        self.io_counter = opened.io_counter
        self.is_remote, self.fork_safe = opened.files.is_remote, opened.files.fork_safe
        paths = [record.path for record in opened.records]
        self.searches = [Search(entry, root, paths[start:end]) for entry, root, start, end in opened.values["searches"]]
        found = [file_of(record, int96_unit) for record in opened.records]
        # A file without rows often has no true types either, so it has a say only if all are so.
        found = [(file, schema) for file, schema in found if any(file.layout.group_lengths)] or found[:1]
        self._root, self._sortable, self._int96_unit = Path(opened.values["root"]), sortable, int96_unit
        self._fill_missing = flag(fill_missing, "fill_missing")
        # Most files have the same schema, which is then kept and pickled once.
        parsed = functools.cache(lambda schema: pa.ipc.read_schema(pa.py_buffer(schema)))
        self._join([(file, parsed(schema)) for file, schema in found])
        self.infos = _infos(opened.values["infos"], self.files)
        contents = {str(file.path): (file.fingerprint, *self._partitions[file.path].items()) for file in self.files}
        warn_of_copies(self.searches, contents)
        for name, path in self._lost_indexes.items():
            warn(
                f"The pandas index {name!r} is left out, since {path} does not hold its values. "
                "To read it, write the files with to_parquet(index=True)."
            )

    def _join(self, opened: Sequence[tuple[File, pa.Schema]]) -> None:
        """Derive the schema, the blocks and the identity from these files."""
        self._opened = opened
        self.files = [file for file, _ in opened]
        self._partitions: dict[Path | str, dict[str, pa.Scalar]] = {}
        schemas = {}
        partitions = _partition_values(self._root, self.paths)
        for (file, schema), values in zip(opened, partitions, strict=True):
            own = self._partitions[file.path] = {name: values[name] for name in values if name not in schema.names}
            fields = [(name, value.type) for name, value in own.items()]
            schemas[file.path] = pa.schema([*schema, *fields], schema.metadata) if own else schema
        lengths = {file.path: sum(file.layout.group_lengths) for file in self.files}
        merger = merged(schemas, lengths, fill_missing=self._fill_missing)
        typed = (f.with_type(without_dictionary(f.type)) if f.name in self._sortable else f for f in merger.schema)
        self.schema = pa.schema(typed, merger.schema.metadata)
        self._refusals, self._ranges, self._lost_indexes = merger.refusals, merger.ranges, merger.lost_indexes
        # Under fill_missing, a column that some file stores has always been part of the identity.
        self.index_columns = frozenset(
            name
            for name in self._ranges.get(self.files[0].path, ())
            if not (self._fill_missing and any(name in schema.names for schema in schemas.values()))
        )
        self._types = key_of(self.schema.remove_metadata().serialize().to_pybytes())

        self._blocks = [(file, group) for file in self.files for group in range(len(file.layout.group_lengths))]
        self.block_lengths = [file.layout.group_lengths[group] for file, group in self._blocks]
        # The position of each block's first row in its file.
        self._first_rows = [
            first for file in self.files for first in [0, *itertools.accumulate(file.layout.group_lengths)][:-1]
        ]
        self.identity = _describe(self.files, self._partitions).including(int96=self._int96_unit)

    @property
    def paths(self) -> tuple[Path | str, ...]:
        return tuple(file.path for file in self.files)

    def require_readable(self, columns: Sequence[str]) -> None:
        for name in columns:
            if name in self._refusals:
                raise ValueError(self._refusals[name])

    def decode(self, block: int, columns: Sequence[str]) -> pa.Table:
        file, group = self._blocks[block]
        stored = file.read(group, columns)
        fields = list(map(self.schema.field, columns))
        arrays = [self._column(field, block, stored) for field in fields]
        fields = [field.with_type(array.type) for field, array in zip(fields, arrays, strict=True)]
        return pa.Table.from_arrays(arrays, schema=pa.schema(fields, self.schema.metadata))

    def block_key(self, block: int) -> str:
        file, group = self._blocks[block]
        partition, indexes = _plain(self._partitions[file.path]), self._ranges.get(file.path, ())
        return key_of(file.record.cache_key, group, partition, file.layout.int96_unit, self._types, *indexes)

    def block_bytes(self, block: int, columns: Sequence[str]) -> int:
        file, group = self._blocks[block]
        return file.layout.stored_bytes(group, columns)

    def earlier_files(self, earlier: Description, columns: Collection[str]) -> "ParquetFiles":
        """Return the files of an earlier identity. Raise unless they come first, and `columns` are read alike."""
        count = (earlier.get("files") or "").partition("#")[0]
        if not count.isdigit() or not 0 < int(count) <= len(self.files):
            raise refusal(f"it had {count or 'no'} Parquet files, and this one has {len(self.files)}")
        old = copy.copy(self)
        old._join(self._opened[: int(count)])  # noqa: SLF001
        if old.identity.get("files") != earlier.get("files"):
            raise refusal(
                f"its {count} files are not the first {count} here. One was changed or removed, or a new one sorts "
                "before it. List the earlier files first in paths"
            )
        types = {field.name: field.type for field in old.schema}
        for name in columns:
            was, now = types.get(name), self.schema.field(name).type
            if was is None or was != now:
                raise refusal(f"new files make the column {name!r} {now}, which was {was or 'missing'} before")
        return old

    def _column(self, field: pa.Field, block: int, stored: pa.Table) -> "pa.Array | pa.ChunkedArray":
        file, length = self._blocks[block][0], self.block_lengths[block]
        if field.name in self._partitions[file.path]:
            values = pa.repeat(self._partitions[file.path][field.name], length)
        elif stored.schema.get_field_index(field.name) >= 0:
            values = stored.column(field.name)
        elif field.name in self._ranges.get(file.path, ()):
            own = self._ranges[file.path][field.name][self._first_rows[block] :]
            values = pa.array(own.start + own.step * np.arange(length, dtype=np.int64))
        else:
            values = pa.nulls(length)
        if values.type == field.type:
            return values
        try:
            return fitted(values, field.type)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise ValueError(
                f"The column {field.name!r} is {values.type} in {file.path}, and cannot be read as the "
                f"{field.type} that all the files need: {error}. Rewrite the files with one type."
            ) from error


def _infos(found: Sequence[Values], files: Sequence[File]) -> list[Info]:
    """Give each LeRobot folder's meta/info.json its files."""
    by_folder: dict[str, list[File]] = {}
    for file in files:
        by_folder.setdefault(parent_of(str(file.path)), []).append(file)
    owns = ([file for folder in info["folders"] for file in by_folder.get(folder, ())] for info in found)
    return [Info(info["path"], info["declared"], own) for info, own in zip(found, owns, strict=True) if own]


def _describe(files: Sequence[File], partitions: Mapping[Path | str, Mapping[str, pa.Scalar]]) -> Description:
    """Build the files' identity, a stored format. Names count only through the order and the partition values."""
    contents = [[file.fingerprint, _plain(partitions[file.path])] for file in files]
    return Description.of(files=f"{len(files)}{digest(canonical(contents))}")


def _plain(partition: Mapping[str, pa.Scalar]) -> dict[str, Any]:
    return {name: value.as_py() for name, value in partition.items()}


def _partition_values(root: Path, files: Sequence[Path | str]) -> list[dict[str, pa.Scalar]]:
    """Return for each file the values in folder names such as `year=2024`, between `root` and the file."""
    texts = [_partition_texts(Path(file).relative_to(root)) if "=" in str(file) else {} for file in files]
    names = {name for own in texts for name in own}
    scalars = {name: _partition_scalars({own[name] for own in texts if name in own}) for name in names}
    return [{name: scalars[name][text] for name, text in own.items()} for own in texts]


def _partition_texts(file: Path) -> dict[str, str]:
    texts: dict[str, str] = {}
    for folder in file.parent.parts:
        name, equals, text = (unquote(part) for part in folder.partition("="))
        if name and equals and texts.setdefault(name, text) != text:
            raise ValueError(f"The path {file} gives {name!r} two values, {texts[name]!r} and {text!r}. Rename one.")
    return texts


def _partition_scalars(texts: set[str]) -> dict[str, pa.Scalar]:
    """Read a key's values as integers if all are, unless two such as 1 and 01 would become equal. Else as text."""
    present = texts - {_NULL}
    numbers = {text: int(text) for text in present if _INTEGER.fullmatch(text)}
    if not present or len(set(numbers.values())) < len(present):
        return {text: pa.scalar(text if text in present else None, pa.string()) for text in texts}
    kind = pa.int32() if max(map(abs, numbers.values())) < 2**31 else pa.int64()
    return {text: pa.scalar(numbers.get(text), kind) for text in texts}
