"""The public datasets over Parquet files, and their filters by pyarrow expression."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from planned_fetch.datasets.description import Description, digest
from planned_fetch.formats.parquet import lerobot
from planned_fetch.formats.parquet.storage import PARQUET, ParquetFiles
from planned_fetch.io.client import DEFAULT_CONCURRENT_REQUESTS
from planned_fetch.io.filesystems import Paths
from planned_fetch.io.listing import warn_of_splits
from planned_fetch.io.manifest import open_dataset
from planned_fetch.tables import growth
from planned_fetch.tables.rows import Rows, Transform
from planned_fetch.tables.storage import Storage
from planned_fetch.tables.where import Condition, parse_where
from planned_fetch.tables.window_settings import window_settings
from planned_fetch.tables.windows import Windows

_POSITION = "__planned_fetch_position__"


class _ParquetDataset:
    """The part that `ParquetRows` and `ParquetWindows` share: their files and their filter."""

    files: tuple[Path | str, ...]

    def _keep(self, storage: ParquetFiles, where: Any) -> Condition | None:
        """Keep the files and the filter, and warn of splits and episodes that were probably not meant."""
        self.files, self._files = storage.paths, storage
        condition = _condition_from(where, storage)
        self._where, self._filtered = where, condition.columns if condition else frozenset()
        for search in storage.searches:
            warn_of_splits(search, self._filtered)
        searched = {path for search in storage.searches for path in search.paths}
        for info in storage.infos:
            if any(str(file.path) in searched for file in info.files):
                lerobot.warn_of_other_episodes(info, self._filtered)
        return condition

    def _earlier_files(self, earlier: Description, columns: Iterable[str]) -> tuple[ParquetFiles, Condition | None]:
        old = self._files.earlier_files(earlier, [*columns, *self._filtered])
        return old, _condition_from(self._where, old)


class ParquetRows(_ParquetDataset, Rows):
    """The rows of Parquet files, each a dict. Numeric columns are tensors.

    Args:
        paths: A file, a folder, a glob, or a list of them, which is read in its own order. Local, or URLs.
        columns: The columns to read; by default all, with those of Hive partitions last.
        where: A filter, as SQL text or a pyarrow expression.
        filesystem: A file system of pyarrow or fsspec that has the paths. By default, the one for the URLs' scheme.
        fill_missing: Whether a column that only some files have is null in the others, and not an error.
        int96_unit: "ns" or "us", for INT96 timestamps. By default "us" in Spark's files, else "ns".
        column_transforms: For some columns, a function of the value that the sample would hold.
        adapter: A function of the whole sample, called last.
        cache_bytes: The most that is kept of decoded row groups: in `cache_dir`, or else in each process.
            By default the bound last given for `cache_dir`, else 1 GiB.
        cache_dir: A folder for decoded row groups and window indexes, which a machine's processes share.
        max_concurrent_requests: The most requests that each process sends to remote storage at once.
        manifest: A file that holds what opening found, so that nothing is listed and no footer is read. It is written
            if it does not exist.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: str | Sequence[str] | None = None,
        where: Any = None,
        filesystem: Any = None,
        fill_missing: bool = False,
        int96_unit: str | None = None,
        column_transforms: Mapping[str, Transform] | None = None,
        adapter: Transform | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_concurrent_requests: int = DEFAULT_CONCURRENT_REQUESTS,
        manifest: str | os.PathLike[str] | None = None,
    ) -> None:
        opened = open_dataset(PARQUET, paths, filesystem, max_concurrent_requests, manifest)
        storage = ParquetFiles(opened, fill_missing=fill_missing, int96_unit=int96_unit)
        if columns is None:
            lerobot.warn_of_omissions(storage.infos, storage.schema.names)
        super().__init__(
            storage,
            columns=columns,
            where=self._keep(storage, where),
            column_transforms=column_transforms,
            adapter=adapter,
            cache_bytes=cache_bytes,
            cache_dir=cache_dir,
        )

    def require_extends(self, earlier: Description) -> None:
        """Raise unless the samples of the dataset with that identity are provably this one's first."""
        growth.require_same_settings(earlier, self.identity)
        old, where = self._earlier_files(earlier, self._columns)
        growth.require_same_rows(earlier, old, self._columns, where)


class ParquetWindows(_ParquetDataset, Windows):
    """Windows of consecutive frames in Parquet files, such as the episodes of a LeRobot dataset.

    The arguments not listed here are those of `ParquetRows`, and for the windows those of `PaimonWindows`. An episode
    may lie in several files, in any order. A row's id is its position among all the files' rows, before `where`.

    Args:
        paths: A file, a folder, a glob, or a list of them. Local, or URLs. Of a LeRobot folder, `data/` is read.
        columns: The columns to read; by default all but the two keys.
        group_key: The column that tells episodes apart. No window crosses two.
        order_key: An integer column that rises by exactly one within a group.
        frame_offsets: For some columns, their frames relative to the anchor. The others have `[0]`.
        fps: The frames a second, for `delta_timestamps`. A LeRobot folder declares its own, which this must match.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        columns: str | Sequence[str] | None = None,
        where: Any = None,
        filesystem: Any = None,
        fill_missing: bool = False,
        int96_unit: str | None = None,
        group_key: str = "episode_index",
        order_key: str = "frame_index",
        frame_offsets: Mapping[str, Iterable[int]] | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        fps: float | None = None,
        tolerance_s: float | None = None,
        window_size: int | None = None,
        anchor_columns: str | Sequence[str] | None = None,
        stride: int = 1,
        anchor_row_ids: Iterable[int] | None = None,
        boundary: str | None = None,
        tail: str | None = None,
        pad_values: Mapping[str, Any] | None = None,
        column_transforms: Mapping[str, Transform] | None = None,
        adapter: Transform | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_concurrent_requests: int = DEFAULT_CONCURRENT_REQUESTS,
        manifest: str | os.PathLike[str] | None = None,
    ) -> None:
        opened = open_dataset(PARQUET, paths, filesystem, max_concurrent_requests, manifest)
        storage = ParquetFiles(opened, fill_missing=fill_missing, int96_unit=int96_unit, sortable=[group_key])
        if delta_timestamps is not None:
            fps = lerobot.frame_rate(storage.infos, fps)
        if columns is None:
            lerobot.warn_of_omissions(storage.infos, storage.schema.names)
        settings = window_settings(
            storage.schema,
            columns=columns,
            group_key=group_key,
            order_key=order_key,
            window_size=window_size,
            anchor_columns=anchor_columns,
            frame_offsets=frame_offsets,
            delta_timestamps=delta_timestamps,
            fps=fps,
            tolerance_s=tolerance_s,
            stride=stride,
            anchor_row_ids=anchor_row_ids,
            boundary=boundary,
            tail=tail,
            pad_values=pad_values,
        )
        super().__init__(
            storage,
            settings,
            where=self._keep(storage, where),
            column_transforms=column_transforms,
            adapter=adapter,
            cache_bytes=cache_bytes,
            cache_dir=cache_dir,
        )

    def require_extends(self, earlier: Description) -> None:
        """Raise unless the samples of the dataset with that identity are provably this one's first."""
        growth.require_same_settings(earlier, self.identity)
        settings = self._settings
        old, where = self._earlier_files(earlier, [settings.group_key, settings.order_key, *settings.offsets])
        growth.require_same_windows(earlier, old, settings, where, self._index)


def _condition_from(where: Any, storage: Storage) -> Condition | None:
    if where is None:
        return None
    if isinstance(where, str):
        return parse_where(where, storage.schema)
    if not isinstance(where, pc.Expression):
        raise TypeError(f"where must be a string or a pyarrow expression, not {type(where).__name__}.")
    columns = _columns_of(where, storage.schema)
    storage.require_readable(columns)
    blocks = [block for block, length in enumerate(storage.block_lengths) if length]
    masks = {block: np.packbits(_passing(where, storage.decode(block, columns))).tobytes() for block in blocks}
    return _Expression(where, frozenset(columns), masks)


@attrs.frozen(eq=False)
class _Expression(Condition):
    """A pyarrow expression with the rows that pass it. It is valid only for the storage that it was made for."""

    # Two expressions that let the same positions pass in two tables have one text.
    is_named_by_text: ClassVar[bool] = False

    expression: pc.Expression
    _columns: frozenset[str]
    # A bit for each row, by block.
    _masks: Mapping[int, bytes]

    @property
    def columns(self) -> frozenset[str]:
        return self._columns

    @property
    def text(self) -> str:
        """Hash the rows that pass, since pyarrow abridges an expression's own text. A stored format."""
        return "rows" + digest(hashlib.sha256(b"".join(self._masks.values())).digest())

    def evaluate(self, rows: pa.Table) -> pa.ChunkedArray:
        return pa.chunked_array([_passing(self.expression, rows)])

    def passes_in(self, storage: Storage, block: int) -> npt.NDArray[np.bool_]:
        return np.unpackbits(np.frombuffer(self._masks[block], np.uint8), count=storage.block_lengths[block]).view(bool)


def _passing(expression: pc.Expression, rows: pa.Table) -> Any:
    numbered = rows.append_column(_POSITION, pa.array(np.arange(len(rows))))
    passing = np.zeros(len(rows), bool)
    passing[numbered.filter(expression).column(_POSITION).to_numpy()] = True
    return passing


def _columns_of(expression: pc.Expression, schema: pa.Schema) -> list[str]:
    """Find the columns that an expression uses, by trying it without each. pyarrow has no way to list them."""
    if "FieldPath(" in str(expression):
        raise ValueError(f"where={expression} gives a column by its position. Give its name.")
    empty = pa.Table.from_batches([], schema)
    # Trying a whole wide table without each of its columns would take quadratic time.
    text = str(expression)
    mentioned = empty.select([number for number, name in enumerate(schema.names) if name in text])
    if mentioned.num_columns and not _filter_error(expression, mentioned):
        empty = mentioned
    elif error := _filter_error(expression, empty):
        raise ValueError(f"where={expression} does not fit the columns {schema.names}: {error!s:.200}") from error
    return [name for name in empty.column_names if _filter_error(expression, empty.drop_columns(name))] or schema.names[
        :1
    ]


def _filter_error(expression: pc.Expression, rows: pa.Table) -> Exception | None:
    try:
        rows.filter(expression)
    except (ValueError, TypeError, NotImplementedError) as error:
        return error
    return None
