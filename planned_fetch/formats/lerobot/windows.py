"""The dataset of a LeRobot folder: Parquet windows, with a column for each video and one for the task."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import pyarrow as pa
import torch

from planned_fetch.datasets.description import canonical, digest
from planned_fetch.formats.lerobot.meta import (
    INDEX_FEATURES,
    INFO,
    LEROBOT,
    MM_PER_UNIT,
    Episode,
    LeRobotMeta,
    find,
    locate,
)
from planned_fetch.formats.parquet.storage import ParquetFiles
from planned_fetch.io.client import DEFAULT_CONCURRENT_REQUESTS
from planned_fetch.io.disk_cache import key_of
from planned_fetch.io.files import joined
from planned_fetch.io.manifest import open_dataset
from planned_fetch.io.scan import Opened, Record
from planned_fetch.media.images import decode_image
from planned_fetch.media.mp4 import Moment, Mp4Reader
from planned_fetch.media.video import require_pyav
from planned_fetch.tables.convert import Cells, one_by_one, samples_from, tensor_from
from planned_fetch.tables.rows import Transform
from planned_fetch.tables.storage import column_names
from planned_fetch.tables.where import parse_where
from planned_fetch.tables.window_settings import window_settings
from planned_fetch.tables.windows import Windows
from planned_fetch.util import Indices, flag, integer, integer_in, number_in, warn

_EPISODE, _FRAME, _TASK = "episode_index", "frame_index", "task"
# A cell of a video column.
_MOMENT = np.dtype([("video", "<u4"), ("seconds", "<f8")])
# LeRobot makes its tensors of Python's numbers, so every width becomes one of these.
_DTYPES = {"float": torch.float32, "int": torch.int64, "uint": torch.int64, "bool": torch.bool}
# What stands for an index that meta/info.json does not list.
_UNLISTED: dict[str, Any] = {"dtype": "", "shape": (1,)}
# How a depth video's 12-bit codes stand for metres, unless meta/info.json says otherwise.
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
_MAX_DEPTH_CODE, _MAX_DEPTH_MM = 4095, 65535


class LeRobotWindows(Windows):
    """The samples of a LeRobot dataset of version 3.0 or 2.1, as `LeRobotDataset` gives them.

    Args:
        root: The folder that holds meta/. Local, or a URL.
        episodes: The episodes to read, by default all. Their samples come in the order of their numbers.
        delta_timestamps: For some features, the times in seconds, relative to the sample's frame, to stack.
        image_transforms: A function of each camera's tensor. It is seeded for each sample, and skips depth maps.
        return_uint8: Whether images are uint8, which is quicker, and not float32 from 0 to 1.
        drop_n_first_frames: How many of each episode's first frames have no sample. Windows still reach them.
        drop_n_last_frames: The same for its last frames.
        columns: The features to read, by default all. The indices, `timestamp` and `task` are always read.
        tolerance_s: How far a time may be from the nearest frame's.
        filesystem: A file system of pyarrow or fsspec that has `root`. By default, the one for the URL's scheme.
        manifest: A file with what opening found. It is read if it exists, and else written.
        cache_bytes: The most that is kept of row groups and of remote videos: in `cache_dir`, or else in each process.
        cache_dir: A folder for those, which a machine's processes share.
        max_concurrent_requests: The most requests that each process sends to remote storage at once.

    Attributes:
        meta: The dataset's `fps`, `features`, `stats` and so on, for LeRobot's `make_policy` and processors.
        episodes: The numbers of the episodes that are read.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        episodes: Iterable[int] | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        image_transforms: Transform | None = None,
        return_uint8: bool = False,
        drop_n_first_frames: int = 0,
        drop_n_last_frames: int = 0,
        columns: str | Sequence[str] | None = None,
        tolerance_s: float = 1e-4,
        filesystem: Any = None,
        manifest: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_concurrent_requests: int = DEFAULT_CONCURRENT_REQUESTS,
    ) -> None:
        if not isinstance(root, str | os.PathLike):
            raise TypeError(f"root must be one folder, not {type(root).__name__}. Give several datasets to a Mixture.")
        if image_transforms is not None and not callable(image_transforms):
            raise TypeError(f"image_transforms must be callable, not {type(image_transforms).__name__}.")
        dropped = (
            integer_in(drop_n_first_frames, "drop_n_first_frames", 0, 2**40),
            integer_in(drop_n_last_frames, "drop_n_last_frames", 0, 2**40),
        )
        chosen, columns = _checked_episodes(episodes), [columns] if isinstance(columns, str) else columns
        # A manifest serves any choice, so it has every file.
        finding = find if manifest is not None else functools.partial(find, episodes=chosen, columns=columns)
        opened = open_dataset(attrs.evolve(LEROBOT, find=finding), root, filesystem, max_concurrent_requests, manifest)
        self.meta = meta = LeRobotMeta.of(opened.values)
        # Some writers have no frame_index, and the rows' index then gives their order.
        names = list(dict.fromkeys([*meta.features, *(name for name in INDEX_FEATURES if name != _FRAME)]))
        if columns is not None:
            wanted = {*column_names(columns, "columns", names), *INDEX_FEATURES}
            names = [name for name in names if name in wanted]
        located = locate(opened.values, chosen, names)
        self.episodes = list(located)
        storage = _LeRobotFiles(opened, meta, located, names, number_in(tolerance_s, "tolerance_s", 0))
        self._order_key = _FRAME if _FRAME in storage.schema.names else "index"
        settings = window_settings(
            storage.schema,
            columns=[*(name for name in names if name not in (_EPISODE, self._order_key, _TASK)), _TASK],
            group_key=_EPISODE,
            order_key=self._order_key,
            window_size=None,
            anchor_columns=None,
            frame_offsets=None,
            delta_timestamps={} if delta_timestamps is None else delta_timestamps,
            fps=meta.fps,
            tolerance_s=tolerance_s,
            stride=1,
            boundary="pad",
            tail=None,
            pad_values=None,
        )
        self._windowed = frozenset(delta_timestamps or ())
        is_uint8 = flag(return_uint8, "return_uint8")
        cameras = {
            name: _Camera(meta, name, storage.videos, name in self._windowed, is_uint8, image_transforms)
            for name in meta.camera_keys
            if name in names
        }
        is_all = sum(storage.block_lengths) == sum(episode.length for episode in located.values())
        super().__init__(
            storage,
            attrs.evolve(settings, dropped=dropped),
            where=None if is_all else parse_where(f"{_EPISODE} IN ({', '.join(map(str, located))})", storage.schema),
            column_transforms=cameras,
            adapter=None,
            cache_bytes=cache_bytes,
            cache_dir=cache_dir,
        )
        if storage.is_remote and cache_dir is not None:
            storage.videos.cache = self._table.blocks.cache
        self._require_listed_lengths(located)
        if not len(self):
            raise ValueError(f"No episode of {root} has more frames than the {sum(dropped)} to drop. Drop fewer.")

    def read(self, indices: Indices) -> list[Any]:
        return samples_from({name: one_by_one(cells) for name, cells in self._features(indices).items()})

    def read_batch(self, indices: Indices) -> dict[str, Any]:
        values = self._features(indices)
        return self._collated(values, values)

    def _features(self, indices: Indices) -> dict[str, Cells]:
        """Return each key's values in LeRobot's shapes and dtypes. A camera's are still a list of bytes a sample."""
        groups, orders, read = self._read(indices)
        values: dict[str, Cells] = {}
        for name in self._settings.offsets:
            cells, feature = read[name], self.meta.features.get(name, _UNLISTED)
            if name not in self._table_transforms.by_column:
                cells = _converted(cells, feature["dtype"])
            if isinstance(cells, torch.Tensor) and feature["shape"] == (1,) and cells.ndim == 3:
                cells = cells.squeeze(2)
            if name in self._windowed:
                values |= {name: cells, f"{name}_is_pad": read[f"{name}_is_pad"]}
            elif name in self._table_transforms.by_column:
                values[name] = cells
            else:
                values[name] = [window[0] for window in cells] if isinstance(cells, list) else cells.squeeze(1)
        episodes = np.array(self._group_keys(groups), np.int64)
        return values | {_EPISODE: tensor_from(episodes), self._order_key: tensor_from(orders)}

    def _require_listed_lengths(self, located: Mapping[int, Episode]) -> None:
        index = self._index
        found = dict(zip(index.keys.to_pylist(), (index.last_frames - index.first_frames + 1).tolist(), strict=True))
        for number, episode in located.items():
            if found.get(number, 0) != episode.length:
                raise ValueError(
                    f"meta/ lists {episode.length} frames of episode {number} in {episode.data}, but the data files "
                    f"hold {found.get(number, 0)}. One of them is stale: fetch the dataset again, or leave that "
                    "episode out of episodes=."
                )


class _LeRobotFiles(ParquetFiles):
    """The chosen episodes' Parquet files. A video is a BLOB column, whose value is the packets of a row's frame."""

    def __init__(
        self, opened: Opened, meta: LeRobotMeta, located: Mapping[int, Episode], names: list[str], tolerance_s: float
    ) -> None:
        self._folder, cameras = opened.values["root"], [name for name in meta.video_keys if name in names]
        data, videos = _records(opened, located, meta.fps, tolerance_s)
        values = {"root": self._folder, "searches": [], "infos": []}
        super().__init__(attrs.evolve(opened, records=data, values=values), fill_missing=False, int96_unit=None)
        if absent := sorted(set(names) - {*cameras, _TASK, *self.schema.names}):
            raise ValueError(
                f"{data[0].path} lacks the columns {absent}, which {joined(self._folder, INFO)} calls for. "
                "Repair the dataset, or leave them out of columns=."
            )
        if cameras:
            require_pyav()
        for name in cameras:
            _warn_of_overlap(located, name, meta.fps)
        self.videos, self.blob_columns = Mp4Reader(opened.files, videos, tolerance_s), frozenset(cameras)
        added = dict.fromkeys(cameras, pa.binary(_MOMENT.itemsize)) | {_TASK: pa.dictionary(pa.int32(), pa.string())}
        self.schema = pa.schema([*(field for field in self.schema if field.name not in added), *added.items()])
        self._tasks, self._episodes = meta.tasks, np.array(list(located), np.int64)
        numbers = {record.path: number for number, record in enumerate(videos)}
        places = {name: [episode.videos[name] for episode in located.values()] for name in cameras}
        # For each camera, the moment at which each episode begins.
        self._starts = {
            name: np.array([(numbers[path], seconds) for path, seconds in own], _MOMENT) for name, own in places.items()
        }
        starts = [own.tobytes() for own in self._starts.values()]
        self.identity = self.identity.including(
            tasks=digest(canonical(meta.tasks)),
            videos=f"{len(videos)}{digest(canonical([starts, [each.fingerprint for each in videos]]))}",
        )
        self._meta_key = key_of(self.identity, self._episodes, tolerance_s, *(each.cache_key for each in videos))

    def decode(self, block: int, columns: Sequence[str]) -> pa.Table:
        stored = [name for name in columns if name != _TASK and name not in self.blob_columns]
        if len(stored) == len(columns):
            return super().decode(block, columns)
        rows = super().decode(block, list(dict.fromkeys([*stored, _EPISODE, "timestamp", "task_index"])))
        added = {name: self._moments(name, rows) for name in self.blob_columns.intersection(columns)}
        added[_TASK] = self._task_texts(rows)
        return pa.table({name: added[name] if name in added else rows[name] for name in columns})

    def block_key(self, block: int) -> str:
        return key_of(super().block_key(block), self._meta_key)

    def warm(self) -> None:
        self.videos.warm()

    def blob_bytes(self, references: Sequence[bytes]) -> list[int]:
        return list(map(self.videos.stored_bytes, _moments_of(references)))

    def read_blobs(self, references: Sequence[bytes]) -> list[Any]:
        return self.videos.fetch(_moments_of(references))

    def _moments(self, camera: str, rows: pa.Table) -> pa.Array:
        # The rows of other episodes are filtered out afterwards, so any value will do for them.
        moments = self._starts[camera].take(self._episodes.searchsorted(_numbers(rows[_EPISODE])), mode="clip")
        # In float64, since float32 misses the tolerance in a long video.
        moments["seconds"] += _numbers(rows["timestamp"])
        return pa.Array.from_buffers(pa.binary(_MOMENT.itemsize), len(rows), [None, pa.py_buffer(moments.tobytes())])

    def _task_texts(self, rows: pa.Table) -> pa.Array:
        numbers, positions = np.unique(_numbers(rows["task_index"]), return_inverse=True)
        used = numbers[np.unique(positions[np.isin(_numbers(rows[_EPISODE]), self._episodes)])]
        if unknown := [number for number in used.tolist() if number not in self._tasks]:
            raise ValueError(
                f"Rows of {self._folder} have the task_index {unknown[0]}, which meta/tasks does not list. "
                "One of them is stale: fetch the dataset again."
            )
        texts = pa.array([self._tasks.get(number, "") for number in numbers.tolist()], pa.string())
        return pa.DictionaryArray.from_arrays(positions.astype(np.int32), texts)


@attrs.frozen(eq=False)
class _Camera:
    """Turns the bytes of a window's frames into a camera's tensor."""

    meta: LeRobotMeta
    name: str
    videos: Mp4Reader
    is_windowed: bool
    is_uint8: bool
    transform: Transform | None

    def __call__(self, window: list[Any]) -> Any:
        feature, is_depth = self.meta.features[self.name], self.name in self.meta.depth_keys
        if feature["dtype"] == "video":
            frames = self.videos.decode(window, is_depth)
        elif None in window:
            raise ValueError(f"A row has no image for {self.name!r}. Leave its episode out of episodes=.")
        else:
            frames = [decode_image(image, _mode_of(feature)).numpy() for image in window]
        # As in LeRobot, one offset gives an image a time axis, and a video none.
        has_time_axis = len(frames) > 1 or (self.is_windowed and feature["dtype"] == "image")
        pixels = np.stack(frames) if has_time_axis else frames[0]
        if is_depth:
            return self._millimetres(torch.from_numpy(pixels.astype(np.float32)))
        if pixels.dtype != np.uint8:
            pixels = pixels.astype(np.float32)
        elif not self.is_uint8:
            pixels = np.divide(pixels, np.float32(255), dtype=np.float32, order="C")
        images = torch.from_numpy(np.ascontiguousarray(pixels))
        return images if self.transform is None else self.transform(images)

    def _millimetres(self, stored: torch.Tensor) -> torch.Tensor:
        details = self.meta.details(self.name)
        if self.meta.features[self.name]["dtype"] == "image":
            return stored * MM_PER_UNIT[details.get("depth_unit")]
        low, high, shift, is_log = (
            default if (given := details.get(f"video.{name}")) is None else given
            for name, default in _DEPTH_DEFAULTS.items()
        )
        first, last = (math.log(low + shift), math.log(high + shift)) if is_log else (low, high)
        levels = stored * ((last - first) / _MAX_DEPTH_CODE) + first
        metres = (levels.exp() - shift if is_log else levels).clamp(low, high)
        return (metres * MM_PER_UNIT["m"]).round().clamp(0, _MAX_DEPTH_MM)


def _converted(cells: Any, listed: str) -> Any:
    """Give numbers LeRobot's dtype for the kind that meta/info.json lists, or for their own if that would lose some."""
    if isinstance(cells, list):
        return type(cells)(_converted(cell, listed) for cell in cells)
    if not isinstance(cells, torch.Tensor):
        return cells
    if cells.is_floating_point():
        return cells.to(torch.float32)
    dtype = _DTYPES.get(listed.rstrip("0123456789"), torch.bool)
    return cells.to(torch.int64 if dtype == torch.bool and cells.dtype != torch.bool else dtype)


def _checked_episodes(episodes: Any) -> frozenset[int] | None:
    if episodes is None:
        return None
    if isinstance(episodes, str | bytes) or not isinstance(episodes, Iterable):
        raise TypeError(f"episodes must be a list of episode numbers, not {episodes!r:.40}.")
    if not (numbers := frozenset(integer(episode, "An entry of episodes") for episode in episodes)):
        raise ValueError("episodes is empty. Give some episode numbers, or None for all.")
    return numbers


def _records(
    opened: Opened, located: Mapping[int, Episode], fps: float, tolerance_s: float
) -> tuple[list[Record], list[Record]]:
    """Return the episodes' data files and videos, in the order of their first use. Raise if one is missing or short."""
    found = {record.path: record for record in opened.records}
    for number, episode in located.items():
        for path in (episode.data, *(path for path, _ in episode.videos.values())):
            if path not in found:
                when = f" when {manifest} was written" if (manifest := _manifest_of(opened)) else ""
                raise FileNotFoundError(
                    f"Episode {number} needs {path}, which was not found{when}. Fetch it, or choose what is there "
                    "with episodes= and columns=."
                )
        for path, start_s in episode.videos.values():
            needed_s, last_s = start_s + (episode.length - 1) / fps, found[path].values["last_s"]
            if needed_s - last_s > max(tolerance_s, 0.5 / fps):
                raise ValueError(
                    f"Episode {number} needs frames up to {needed_s:.3f} s of {path}, whose last is at {last_s:.3f} s. "
                    "The timestamps do not match the video: restore it, or leave that episode out of episodes=."
                )
    data = dict.fromkeys(episode.data for episode in located.values())
    videos = dict.fromkeys(path for episode in located.values() for path, _ in episode.videos.values())
    return [found[path] for path in data], [found[path] for path in videos]


def _warn_of_overlap(located: Mapping[int, Episode], camera: str, fps: float) -> None:
    """Warn if two episodes take the same frames of a video. It is no error, since one may be cut from the other."""
    places = sorted((*episode.videos[camera], number) for number, episode in located.items())
    for (path, start_s, number), (next_path, next_s, other) in itertools.pairwise(places):
        if path == next_path and next_s < (end_s := start_s + located[number].length / fps) - 0.5 / fps:
            warn(
                f"Episode {other} begins at {next_s:.3f} s of {path}, but episode {number} lasts until {end_s:.3f} s "
                "there. Unless they share those frames, meta/episodes has a wrong from_timestamp, and samples get "
                "another episode's images. Repair it, or leave those episodes out of episodes=."
            )
            return


def _manifest_of(opened: Opened) -> str | None:
    return opened.records[0].manifest if opened.records else None


def _numbers(column: pa.ChunkedArray) -> Any:
    """Return a column of scalars, which some writers store as lists of one."""
    values = column.combine_chunks()
    return (values.flatten() if pa.types.is_nested(values.type) else values).to_numpy(zero_copy_only=False)


def _moments_of(references: Sequence[bytes]) -> list[Moment]:
    return [Moment(*cell) for cell in np.frombuffer(b"".join(references), _MOMENT).tolist()]


def _mode_of(feature: Mapping[str, Any]) -> str:
    """Return the mode with a camera's number of channels, which its shape has first or last."""
    shape = feature["shape"]
    channels = min(shape[0], shape[-1]) if len(shape) == 3 else 1
    return {1: "L", 4: "RGBA"}.get(channels, "RGB")
