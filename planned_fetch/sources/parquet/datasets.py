"""The public datasets: Parquet files, read as rows or as windows."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from planned_fetch.sources.parquet.filters import condition_from
from planned_fetch.sources.parquet.listing import Paths
from planned_fetch.sources.parquet.storage import ParquetFiles
from planned_fetch.sources.tables.rows import Rows
from planned_fetch.sources.tables.table import DEFAULT_CACHE_BYTES
from planned_fetch.sources.tables.transforms import Transform
from planned_fetch.sources.tables.window_settings import window_settings
from planned_fetch.sources.tables.windows import Windows


class ParquetRows(Rows):
    """The rows of Parquet files, each a dict. Numeric columns are tensors.

    Args:
        paths: A file, a folder, a glob, or a list of them, which is read in its own order. Local, or s3:// URLs.
        columns: The columns to read; by default all, with those of Hive partitions last.
        where: A filter, as SQL text or a pyarrow expression.
        filesystem: For s3:// paths, a `pyarrow.fs.S3FileSystem`. By default, the one that the AWS settings describe.
        fill_missing: Whether a column that only some files have is null in the others, and not an error.
        int96_unit: "ns" or "us", for INT96 timestamps. By default "us" in Spark's files, else "ns".
        column_transforms: For some columns, a function of the value that the sample would hold.
        adapter: A function of the whole sample, called last.
        cache_bytes: The most that is kept of decoded row groups: in `cache_dir`, or else in each process.
        cache_dir: A folder for decoded row groups and window indexes, which a machine's processes share.
    """

    files: tuple[Path | str, ...]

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
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        storage = ParquetFiles(paths, filesystem, fill_missing=fill_missing, int96_unit=int96_unit)
        self.files = storage.paths
        super().__init__(
            storage,
            columns=columns,
            where=condition_from(where, storage),
            column_transforms=column_transforms,
            adapter=adapter,
            cache_bytes=cache_bytes,
            cache_dir=cache_dir,
        )


class ParquetWindows(Windows):
    """Windows of consecutive frames in Parquet files, such as the episodes of a LeRobot dataset.

    The arguments are those of `ParquetRows`, and for the windows those of `PaimonWindows`. An episode may
    lie in several files, in any order. A row's id is its position among all the files' rows, before `where`.
    """

    files: tuple[Path | str, ...]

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
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        storage = ParquetFiles(
            paths, filesystem, fill_missing=fill_missing, int96_unit=int96_unit, sortable=[group_key]
        )
        self.files = storage.paths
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
            where=condition_from(where, storage),
            column_transforms=column_transforms,
            adapter=adapter,
            cache_bytes=cache_bytes,
            cache_dir=cache_dir,
        )
