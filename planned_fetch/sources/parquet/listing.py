"""Which files the `paths` argument means. Their order is a stored format."""

import functools
import glob
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

SUFFIXES = (".parquet", ".parq", ".pq")
MAGICS = (b"PAR1", b"PARE")
WILDCARD = re.compile(r"[*?\[]")
_URL = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
# Their folders keep files of rows that were since deleted or replaced.
TABLE_FORMATS = {
    "_delta_log": "Delta Lake",
    ".hoodie": "Hudi",
    "metadata/*.metadata.json": "Iceberg",
    "snapshot/snapshot-*": "Paimon",
}


def list_files(entries: list[str]) -> tuple[Path, list[Path]]:
    """The folder below which names may be partitions, and the files that are not empty, in order."""
    roots, found = zip(*map(_expanded, entries), strict=True)
    files: dict[Path, Path] = {}
    real_folder = functools.cache(Path.resolve)
    for file in itertools.chain.from_iterable(found):
        # Only the folder is resolved: a download cache may link several names to one stored copy.
        if (place := real_folder(file.parent) / file.name) in files:
            also = "" if files[place] == file else f" (once as {files[place]})"
            raise refusal_of_repeat(file, also)
        files[place] = file
    filled = [file for file in files.values() if file.stat().st_size]
    if not filled:
        raise refusal_of_empty_files(entries)
    return Path(os.path.commonpath(roots)), filled


def entries_of(paths: Any) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        entries = [paths]
    elif isinstance(paths, set | frozenset | bytes) or not isinstance(paths, Iterable):
        # The order of a set differs between processes, and with it the rows' would.
        raise TypeError(f"paths must be a file, a folder, a glob or a list of them, not {type(paths).__name__}.")
    else:
        entries = list(paths)
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise TypeError(f"paths must hold strings or Path objects, not {type(entry).__name__}.")
    if not entries or "" in entries:
        raise ValueError("paths is empty, or holds an empty string. Give a file, a folder or a glob.")
    return [os.fsdecode(entry) for entry in entries]


def _expanded(entry: str) -> tuple[Path, list[Path]]:
    """The folder that an entry starts from, and its files."""
    if url := _URL.match(entry):
        raise ValueError(
            f"paths has a {url[1]}:// URL, but only local files and s3:// URLs are read. Mount or copy it."
        )
    # Absolute, since a worker or the trainer may change its directory.
    path = Path(entry).expanduser().absolute()
    if path.is_file():
        return path.parent, [path]
    if path.is_dir():
        root, files = path, list(_in_folder(path))
    elif WILDCARD.search(entry):
        root, files = _matches(Path(entry).expanduser())
    else:
        raise FileNotFoundError(f"There is no file or folder at {path}.")
    if not files:
        raise refusal_of_no_files(path, "path")
    return root, sorted(files, key=place_in_order)


def place_in_order(file: Path | str) -> tuple[str, str]:
    """macOS stores an accent apart from its letter, which must not reorder a copy."""
    return unicodedata.normalize("NFC", str(file)), str(file)


def refusal_of_repeat(file: Path | str, also: str = "") -> ValueError:
    return ValueError(f"paths names {file} twice{also}, so an epoch would hold its rows twice. Give it once.")


def refusal_of_empty_files(entries: list[str]) -> ValueError:
    return ValueError(f"Every file of {entries!r:.200} is empty (0 bytes), so none is a Parquet file.")


def refusal_of_no_files(entry: Path | str, kind: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"There is no Parquet file in {entry}. Names that begin with '.' or '_' are passed over: "
        f"give such a file by its own {kind}."
    )


def refusal_of_table(folder: Path | str, table_format: str) -> ValueError:
    remedy = "Open it with PaimonRows" if table_format == "Paimon" else "Export it, or list its current files"
    return ValueError(
        f"{folder} is a table of {table_format}, whose files may hold rows that were deleted or replaced. {remedy}."
    )


def _matches(pattern: Path) -> tuple[Path, list[Path]]:
    fixed = Path(*itertools.takewhile(lambda part: not WILDCARD.search(part), pattern.parts))
    root = fixed.absolute()
    files: set[Path] = set()
    only_child_of = functools.cache(_only_child_to_read)
    for match in glob.iglob(str(pattern.relative_to(fixed)), root_dir=root, recursive=True):
        if any(map(is_hidden, Path(match).parts)):
            continue
        above = itertools.pairwise(itertools.accumulate(Path(match).parts, Path.joinpath, initial=root))
        if any(only_child_of(folder) not in (None, child) for folder, child in above):
            continue
        if (path := root / match).is_dir():
            files.update(_in_folder(path))
        elif _is_parquet(path):
            files.add(path)
    return root, list(files)


def _in_folder(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        raise ValueError(f"The link {folder} leads to a folder that holds it. Remove it, or list the files.")
    only_child = _only_child_to_read(folder)
    for path in [only_child] if only_child else folder.iterdir():
        if is_hidden(path.name):
            continue
        if path.is_dir():
            yield from _in_folder(path, above | {real})
        elif _is_parquet(path):
            yield path


def _only_child_to_read(folder: Path) -> Path | None:
    """A LeRobot dataset keeps tables of another kind beside data/. The folder of a table format is refused."""
    for marker, name in TABLE_FORMATS.items():
        if any(folder.glob(marker)):
            raise refusal_of_table(folder, name)
    is_lerobot = (folder / "meta" / "info.json").is_file() and (folder / "data").is_dir()
    return folder / "data" if is_lerobot else None


def is_hidden(name: str) -> bool:
    """As for Hadoop and Spark, a partition's name may begin with an underscore."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _is_parquet(path: Path) -> bool:
    """By name, so that a damaged file is an error, or else by content, since Hive writes no suffix."""
    if path.suffix.lower() in SUFFIXES:
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) in MAGICS
