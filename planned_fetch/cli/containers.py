"""The plain data in a JSON file, a `torch.save` file or a checkpoint folder. Nothing in them is ever run."""

import io
import json
import pickle
import warnings
import zipfile
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import Any

from planned_fetch.checkpoint.state import KEYS

# Of JSON, of a torch file without its tensors, and of a distributed checkpoint's metadata.
MAX_BYTES = 2**26
MAX_CONTAINERS = 2**20
_MAX_JSON_VALUES = 2**22
_MAX_DISTRIBUTED_VALUES = 1024
_ZIP_MAGIC = b"PK\x03\x04"
_PICKLE_MAGIC = b"\x80"


def content_of(path: Path) -> Any:
    """Of a distributed checkpoint, only the values of loaders' states. A `ValueError` goes on from the path."""
    if not path.is_dir():
        return _file(path)
    if (trainer_state := path / "trainer_state.json").is_file():
        return _file(trainer_state)
    if registered := sorted(path.glob("custom_checkpoint_*.pkl")):
        return {file.stem: _file(file) for file in registered}
    for metadata in path / ".metadata", path / "__0.metadata":
        if metadata.is_file():
            return _distributed(metadata)
    raise ValueError("is a folder without .metadata, trainer_state.json or custom_checkpoint_0.pkl. Name a file in it.")


def _file(path: Path) -> Any:
    with path.open("rb") as file:
        head = file.read(len(_ZIP_MAGIC))
        if head == _ZIP_MAGIC:
            return _torch_file(path)
        if head.startswith(_PICKLE_MAGIC):
            raise ValueError("is a bare pickle, which is never loaded. Save the state with json or torch.save.")
        return _json(_within_limit(head + file.read(MAX_BYTES)))


def _json(data: bytes) -> Any:
    # Counted first, since parsing so many would take long.
    if data.count(b"{") + data.count(b"[") > MAX_CONTAINERS or data.count(b",") > _MAX_JSON_VALUES:
        raise ValueError("has over 2**20 brackets or 2**22 commas. Save the loader's state in a file of its own.")

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs) and all(name in found for name in KEYS):
            raise ValueError("a state has one of its keys twice")
        return found

    try:
        return json.loads(data, object_pairs_hook=unambiguous)
    except RecursionError:
        raise ValueError("is nested too deeply to be read.") from None
    except ValueError as error:
        raise ValueError(f"is neither valid JSON nor a torch.save file: {error}.") from None


def _within_limit(data: bytes) -> bytes:
    if len(data) > MAX_BYTES:
        raise ValueError(f"is over the limit of {MAX_BYTES >> 20} MiB. Save the loader's state in a file of its own.")
    return data


class _Inert:
    """Stands for any class or function that a pickle names, and for whatever that would have made."""

    state: Any = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertDict:
    """`weights_only` sets items only on the dict types that it knows."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


# The pickle module's faster class allocates as much as a damaged index asks for.
class _InertUnpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert


def _require_whole(source: Path | io.BytesIO) -> None:
    """torch does not look at the checksum, so it would read a damaged step as another step."""
    try:
        with zipfile.ZipFile(source) as archive:
            pickles = [each for each in archive.infolist() if each.filename.endswith("/data.pkl")]
            is_too_large = sum(each.file_size for each in pickles) > MAX_BYTES
            for each in pickles:
                # torch can be told to write 0 for it.
                if each.CRC and not is_too_large:
                    archive.read(each)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
        raise ValueError("begins as a torch.save file does, but is cut short or damaged.") from None
    if not pickles:
        raise ValueError("is a zip file, but not one that torch.save wrote.")
    if is_too_large:
        raise ValueError(f"is over the limit of {MAX_BYTES >> 20} MiB without its tensors.")


def _torch_file(source: Path | io.BytesIO) -> Any:
    _require_whole(source)
    import torch

    def rewound() -> Any:
        return source if isinstance(source, Path) else io.BytesIO(source.getvalue())

    try:
        # Beside the state there may be NumPy's generator or a config object, which weights_only would stop at.
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(rewound())
        stand_ins: Any = [(_InertDict if name.lower().endswith("dict") else _Inert, name) for name in foreign]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Mapped, the tensors are never read.
            return torch.load(rewound(), map_location="cpu", weights_only=True, mmap=isinstance(source, Path))
    except Exception as error:
        # torch's own message begins with advice to switch the protection off.
        cause = error.__context__ if isinstance(error, pickle.UnpicklingError) and error.__context__ else error
        raise ValueError(f"cannot be loaded with weights_only=True: {type(cause).__name__}: {cause!s:.200}") from None


def _distributed(metadata: Path) -> dict[str, dict[str, Any]]:
    """torch's own reader is no use here: it unpickles the metadata, and every value, without restriction."""
    with metadata.open("rb") as file:
        data = _within_limit(file.read(MAX_BYTES + 1))
    groups: dict[str, dict[str, tuple[str, int, int]]] = {}
    try:
        for index, place in _InertUnpickler(io.BytesIO(data)).load().state["storage_data"].items():
            group, _, name = index.state["fqn"].rpartition(".")
            if name in KEYS:
                where = place.state
                groups.setdefault(group, {})[name] = where["relative_path"], where["offset"], where["length"]
    except Exception as error:
        raise ValueError(f"has a damaged {metadata.name}: {type(error).__name__}: {error!s:.200}") from None
    # An optimizer has a "step" for every parameter.
    groups = {group: places for group, places in groups.items() if len(places) == len(KEYS)}
    if len(groups) * len(KEYS) > _MAX_DISTRIBUTED_VALUES:
        raise ValueError(f"has {len(groups)} loader states, which is over the limit.")
    return {
        group: {name: _distributed_value(metadata.parent, *place) for name, place in places.items()}
        for group, places in groups.items()
    }


def _distributed_value(folder: Path, name: Any, offset: Any, length: Any) -> Any:
    is_in_folder = isinstance(name, str) and Path(name).name == name
    if not (is_in_folder and type(offset) is type(length) is int and 0 <= offset < 2**63 and 0 <= length <= MAX_BYTES):
        raise ValueError("has damaged metadata: it puts a value in a place that cannot be.")
    with (folder / name).open("rb") as file:
        file.seek(offset)
        data = file.read(length)
    if len(data) < length or not data.startswith(_ZIP_MAGIC):
        raise ValueError(f"has a file, {name}, that is cut short, damaged or compressed.")
    return _torch_file(io.BytesIO(data))
