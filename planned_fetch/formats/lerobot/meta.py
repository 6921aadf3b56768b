"""Reads a LeRobot folder's meta/, in version 3 or 2, and says which files hold each episode."""

import contextlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow.fs import FileType

from planned_fetch.formats.parquet.storage import PARQUET
from planned_fetch.io.files import ByteRange, Files, Version, joined
from planned_fetch.io.listing import Listing, find_files, require_no_table, resolved
from planned_fetch.io.progress import mapped
from planned_fetch.io.scan import Contents, Format, Values
from planned_fetch.media import mp4
from planned_fetch.util import integer, integer_in, number_in, size_text

INFO = "meta/info.json"
# LeRobot gives every depth map, and its statistics, in millimetres.
MM_PER_UNIT = {"m": 1000.0, "mm": 1.0, None: 1.0}
INDEX_FEATURES = ("timestamp", "frame_index", "episode_index", "index", "task_index")

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_MAX_FILE_BYTES = 2**30
# Plain text and fields such as {name} or {name:03d}. `str.format` would also follow attributes, and pad to any width.
_TEMPLATE = re.compile(r"([^{}]|\{[a-z_]+(:\d{0,2}d)?\})+")


@attrs.frozen(eq=False, repr=False)
class LeRobotMeta:
    """What a LeRobot dataset says of itself, under LeRobot's own names. It covers all episodes, chosen or not."""

    # All of meta/info.json.
    info: dict[str, Any]
    features: dict[str, dict[str, Any]]
    # For each feature, arrays such as "mean" and "std". None if the dataset has none.
    stats: dict[str, dict[str, npt.NDArray[Any]]] | None
    tasks: dict[int, str]
    episode_lengths: dict[int, int]

    @classmethod
    def of(cls, values: Values) -> "LeRobotMeta":
        info, episodes = values["info"], values["episodes"]
        features = {name: own | {"shape": tuple(own["shape"])} for name, own in info["features"].items()}
        stats = values["stats"] and {
            name: {kind: np.atleast_1d(value) for kind, value in own.items()} for name, own in values["stats"].items()
        }
        lengths = dict(zip(episodes["episode_index"], episodes["length"], strict=True))
        meta = cls(info, features, stats, dict(values["tasks"]), lengths)
        for name in set(meta.depth_keys).intersection(stats or ()):
            factor = MM_PER_UNIT[meta.details(name).get("depth_unit")]
            stats[name] = {kind: value if kind == "count" else value * factor for kind, value in stats[name].items()}
        return meta

    @property
    def fps(self) -> float:
        return self.info["fps"]  # type: ignore[no-any-return]

    @property
    def robot_type(self) -> str | None:
        return self.info.get("robot_type")

    @property
    def total_episodes(self) -> int:
        return len(self.episode_lengths)

    @property
    def total_frames(self) -> int:
        return sum(self.episode_lengths.values())

    @property
    def camera_keys(self) -> list[str]:
        return [name for name, feature in self.features.items() if feature["dtype"] in ("image", "video")]

    @property
    def video_keys(self) -> list[str]:
        return [name for name, feature in self.features.items() if feature["dtype"] == "video"]

    @property
    def image_keys(self) -> list[str]:
        return [name for name, feature in self.features.items() if feature["dtype"] == "image"]

    @property
    def depth_keys(self) -> list[str]:
        flags = ("is_depth_map", "video.is_depth_map")
        # Version 2 has no encoding for depth, so a video with the flag holds ordinary pictures.
        cameras = self.image_keys if _is_v2(self.info) else self.camera_keys
        return [name for name in cameras if any(map(self.details(name).get, flags))]

    def details(self, camera: str) -> dict[str, Any]:
        """Return how a camera was encoded, under whichever name the writer's version had for that."""
        return {**(self.features[camera].get("video_info") or {}), **(self.features[camera].get("info") or {})}

    def __repr__(self) -> str:
        return f"<LeRobotMeta: {self.total_episodes} episodes at {self.fps} fps, with {', '.join(self.features)}>"


@attrs.frozen
class Episode:
    """Where one episode is stored."""

    length: int
    data: str
    # For each camera, the file and the time in it at which the episode begins.
    videos: Mapping[str, tuple[str, float]]


def locate(values: Values, episodes: Collection[int] | None, columns: Collection[str] | None) -> dict[int, Episode]:
    """Return the chosen episodes in rising order, with the videos of the chosen columns. None chooses all."""
    root, info, table = values["root"], values["info"], values["episodes"]
    rows = {episode: row for row, episode in enumerate(table["episode_index"])}
    if unknown := sorted(set(episodes or ()) - rows.keys()):
        raise ValueError(f"episodes has {unknown[:5]}, which are not among the {len(rows)} episodes of {root}.")
    cameras = [name for name in _video_keys(info) if columns is None or name in columns]

    def fields(episode: int, prefix: str) -> dict[str, int]:
        if _is_v2(info):
            return {"episode_index": episode, "episode_chunk": episode // info["chunks_size"]}
        return {name: table[f"{prefix}/{name}"][rows[episode]] for name in ("chunk_index", "file_index")}

    def video(episode: int, camera: str) -> tuple[str, float]:
        path = _path(root, info["video_path"], video_key=camera, **fields(episode, f"videos/{camera}"))
        return path, 0.0 if _is_v2(info) else float(table[f"videos/{camera}/from_timestamp"][rows[episode]])

    with _naming(joined(root, INFO)):
        return {
            episode: Episode(
                table["length"][rows[episode]],
                _path(root, info["data_path"], **fields(episode, "data")),
                {camera: video(episode, camera) for camera in cameras},
            )
            for episode in sorted(rows if episodes is None else episodes)
        }


def find(
    files: Files, entries: list[str], episodes: Collection[int] | None = None, columns: Collection[str] | None = None
) -> tuple[list[str], Values]:
    """Read meta/, and return those of the episodes' files that exist. A download may have only some episodes."""
    [root] = resolved(files, entries)
    info = _read_info(files, root)
    values: dict[str, Any] = {"root": root, "info": info, **(_read_v2 if _is_v2(info) else _read_v3)(files, root, info)}
    numbers = values["episodes"]["episode_index"]
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"{joined(root, 'meta')} lists {'an episode twice' if numbers else 'no episode'}. Repair it.")
    located = locate(values, episodes, columns).values()
    paths = [each.data for each in located] + [path for each in located for path, _ in each.videos.values()]
    return [each.path for each in files.infos(list(dict.fromkeys(paths))) if each.type == FileType.File], values


def _scan(files: Files, path: str, version: Version) -> Contents:
    return (PARQUET.scan if path.lower().endswith(".parquet") else mp4.scan)(files, path, version)


LEROBOT = Format("lerobot", 1, find, _scan)


def _is_v2(info: Values) -> bool:
    return bool(info["codebase_version"].startswith("v2"))


def _video_keys(info: Values) -> list[str]:
    return [name for name, feature in info["features"].items() if feature["dtype"] == "video"]


def _path(root: str, template: str, **fields: Any) -> str:
    if not _TEMPLATE.fullmatch(template):
        raise ValueError(f"the template {template!r:.200} has other fields than {{name}} and {{name:03d}}")
    name = template.format(**fields)
    if {"", ".."}.intersection(re.split(r"[/\\]", name)) or "::" in name:
        raise ValueError(f"the template {template!r:.200} gives {name!r:.200}, which is outside the dataset's folder")
    return joined(root, name)


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Turn whatever unexpected content raises into an error that names the file."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, pa.ArrowException, OSError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{path} cannot be used: {cause:.500}. Restore it, or fetch the dataset again.") from error


def _read(files: Files, path: str, *, is_optional: bool = False) -> bytes:
    [found] = files.infos([path], is_first=True)
    if found.type != FileType.File:
        if is_optional:
            return b""
        raise FileNotFoundError(f"There is no {path}, which a LeRobot dataset has. Give the folder that holds meta/.")
    if (size := found.size or files.version(path).size) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size_text(size)}, and at most {size_text(_MAX_FILE_BYTES)} can be read.")
    return files.read([ByteRange(path, 0, size)])[0]


def _read_info(files: Files, root: str) -> Values:
    path = joined(root, INFO)
    try:
        data = _read(files, path)
    except FileNotFoundError:
        require_no_table(Listing(files), root)
        raise
    with _naming(path):
        info: dict[str, Any] = json.loads(data)
        version, storage = info["codebase_version"], info.get("storage_format")
    if version not in _VERSIONS or storage not in (None, "lerobot"):
        found = f"codebase_version {version!r:.40}" if version not in _VERSIONS else f"storage_format {storage!r:.40}"
        raise ValueError(
            f"{path} has the {found}, but only the versions {', '.join(_VERSIONS)} in Parquet and MP4 can be read. "
            "Convert the dataset with LeRobot."
        )
    with _naming(path):
        number_in(info["fps"], "fps", 1e-6, 1e6)
        if _is_v2(info):
            integer_in(info["chunks_size"], "chunks_size", 1)
        for name, feature in info["features"].items():
            if not (isinstance(feature["dtype"], str) and isinstance(feature["shape"], list)):
                raise ValueError(f"the feature {name!r} has no proper dtype and shape")
    return info


def _read_v3(files: Files, root: str, info: Values) -> dict[str, Any]:
    names = ["episode_index", "length", "data/chunk_index", "data/file_index"]
    for camera in _video_keys(info):
        names += [f"videos/{camera}/{name}" for name in ("chunk_index", "file_index", "from_timestamp")]

    def read_episodes(path: str) -> dict[str, list[Any]]:
        data = _read(files, path)
        with _naming(path):
            table = pq.ParquetFile(pa.BufferReader(data)).read(names, use_threads=False).to_pydict()
            # pandas turns integers into floats when it joins tables.
            return {name: list(map(float if name.endswith("timestamp") else int, table[name])) for name in names}

    paths = find_files(files, [joined(root, "meta/episodes")], "Parquet", lambda path: path.endswith(".parquet"))
    tables = mapped(read_episodes, paths, "Reading episodes: {} files", files.parallelism)
    data = _read(files, path := joined(root, "meta/tasks.parquet"))
    with _naming(path):
        tasks = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False).to_pydict()
        # The text is the index of a pandas table, which has no name in earlier datasets.
        texts = tasks["task"] if "task" in tasks or "__index_level_0__" not in tasks else tasks["__index_level_0__"]
        pairs = [[int(number), str(text)] for number, text in zip(tasks["task_index"], texts, strict=True)]
    episodes = {name: [value for table in tables for value in table[name]] for name in names}
    return {"episodes": episodes, "tasks": pairs, "stats": _read_stats(files, root)}


def _read_v2(files: Files, root: str, info: Values) -> dict[str, Any]:
    with _lines(files, joined(root, "meta/episodes.jsonl")) as lines:
        episodes = {name: [integer(line[name], name) for line in lines] for name in ("episode_index", "length")}
    with _lines(files, joined(root, "meta/tasks.jsonl")) as lines:
        tasks = [[integer(line["task_index"], "task_index"), str(line["task"])] for line in lines]
    with _lines(files, joined(root, "meta/episodes_stats.jsonl"), is_optional=True) as lines:
        by_feature = defaultdict(list)
        for line in lines:
            for name, own in line["stats"].items():
                by_feature[name].append(own)
        stats = {name: _pooled(own) for name, own in by_feature.items()}
    return {"episodes": episodes, "tasks": tasks, "stats": stats or _read_stats(files, root)}


@contextlib.contextmanager
def _lines(files: Files, path: str, *, is_optional: bool = False) -> Iterator[list[Any]]:
    """Give a file's JSON lines, and name the file in the errors of what is done with them."""
    data = _read(files, path, is_optional=is_optional)
    with _naming(path):
        yield [json.loads(line) for line in data.split(b"\n") if line.strip()]


def _read_stats(files: Files, root: str) -> Values | None:
    data = _read(files, path := joined(root, "meta/stats.json"), is_optional=True)
    with _naming(path):
        return {name: dict(own) for name, own in json.loads(data).items()} if data else None


def _pooled(episodes: Sequence[Values]) -> Values:
    """Return a feature's statistics over all episodes, from those of each."""
    low, high, means, stds = (np.array([own[kind] for own in episodes]) for kind in ("min", "max", "mean", "std"))
    counts = np.array([own["count"] for own in episodes]).ravel()
    mean = np.average(means, 0, counts)
    std = np.sqrt(np.average(stds**2 + (means - mean) ** 2, 0, counts))
    pooled = {"min": low.min(0), "max": high.max(0), "mean": mean, "std": std, "count": counts.sum(keepdims=True)}
    return {kind: value.tolist() for kind, value in pooled.items()}
