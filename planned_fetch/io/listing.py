"""Finds the files that the entries of a dataset's `paths` stand for.

`Listing` finds the files of each folder, glob or brace pattern, without listing folders that cannot hold a match, and
`find_files` chooses a format's among them. Which files are found, and their order, is a stored format.
"""

import functools
import itertools
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import attrs
from pyarrow.fs import FileType

from planned_fetch.io.files import Files, PathInfo, RemoteFiles, joined
from planned_fetch.util import warn

_WILDCARD = re.compile(r"[*?\[]")
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}")
_MAX_BRACE_NAMES = 10**6
_COMPRESSED = re.compile(r"\.(?P<tar>t)?(gz|gzip|zstd?|bz2?|xz|lz4)$", re.IGNORECASE)
# Their folders keep files of rows that were since deleted or replaced. Each has a name, and maybe a name within that.
TABLE_FORMATS = {
    "Delta Lake": ("_delta_log", None),
    "Hudi": (".hoodie", None),
    "Iceberg": ("metadata", "*.metadata.json"),
    "Paimon": ("snapshot", "snapshot-*"),
}
# As in train-00000.parquet, mnist_train.parquet, train/ and split=train/.
SPLIT = re.compile(r"(?<![a-z0-9])(train|training|validation|valid|val|dev|test|testing|eval)(?=[-_./])", re.I)
# With more subfolders than this, one deep listing takes fewer requests than one for each.
_MANY_FOLDERS = 8


def find_files(
    files: Files,
    entries: Sequence[str],
    what: str,
    accepts: Callable[[str], bool],
    otherwise: Callable[[str], bool] = lambda path: False,
) -> list[str]:
    """Return the files that are named, and those of folders and globs that `accepts` takes. `what` is their kind.

    An entry of which it takes none gives those that `otherwise` takes.
    """
    listing = Listing(files)
    paths: list[str] = []
    for found in listing.find(entries, lambda folder: None):
        listing.look_up([joined(folder, name) for folder in found.folders for name, _ in TABLE_FORMATS.values()])
        for folder in found.folders:
            require_no_table(listing, folder)
        own = [file.path for file in found.files if found.is_file or accepts(file.path)]
        others = [file.path for file in found.files if otherwise(file.path)] if not found.is_file else []
        search = Search(found.path, found.root, own or others)
        if not search.paths:
            raise nothing_found(files, what, found.path)
        # A number or a split in its name makes a file more likely data than a description of the data.
        likely = {path: bool(re.search(r"\d", name_of(path)) or SPLIT.search(name_of(path))) for path in others}
        if own and (left := [path for path in others if likely[path]]):
            warn(f"{found.path} has files that are left out: {search.some(left)}. To read them, add them to paths.")
        if not own and any(likely.values()) and (odd := [path for path in others if not likely[path]]):
            warn(
                f"{found.path} has files that may only describe the data, but are read as samples too: "
                f"{search.some(odd)}. Give a glob without them, or a list of the files."
            )
        _warn_of_copies(search)
        warn_of_splits(search)
        paths += search.paths
    require_no_repeat(files, paths)
    return paths


@attrs.frozen
class Search:
    """The files that one folder or glob in `paths` has found."""

    entry: str
    # The folder that the search began in.
    root: str
    paths: Sequence[str]

    def relative(self, path: str) -> str:
        return path.removeprefix(joined(self.root, ""))

    def some(self, paths: Sequence[str]) -> str:
        """Name the first few of these paths, for a message."""
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        return ", ".join(map(self.relative, paths[:3])) + more


def warn_of_splits(search: Search, filtered: Collection[str] = ()) -> None:
    """Warn if a search has found several splits. Partitions of the columns in `filtered` were chosen on purpose."""
    kinds = set()
    for path in search.paths:
        names = [name for name in search.relative(path).split("/") if name.partition("=")[0] not in filtered]
        kinds.add(frozenset(SPLIT.findall("/".join(names))))
    if len(kinds - {frozenset()}) > 1:
        splits = sorted(frozenset().union(*kinds))
        warn(
            f"{search.entry} has the splits {', '.join(splits)}, and all are read as one dataset. "
            f"Give a glob for one split, such as **/*{splits[-1]}*, or one entry of paths for each."
        )


def _warn_of_copies(search: Search) -> None:
    """Warn if a search has found a file both plain and compressed, as `unzstd` and `gunzip -k` leave it."""
    by_stem = defaultdict(list)
    for path in search.paths:
        by_stem[_COMPRESSED.sub(lambda suffix: ".tar" if suffix["tar"] else "", path)].append(path)
    if copies := [path for paths in by_stem.values() if len(paths) > 1 for path in paths]:
        warn(
            f"{search.entry} has files that differ only in their compression: {search.some(copies)}. All are read, so "
            "an epoch may hold their samples twice. Give a glob for one kind."
        )


def nothing_found(files: Files, what: str, entry: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"There is no {what} file in {entry}. Names that begin with '.' or '_' are passed over: "
        f"give such a file by its own {'URL' if files.is_remote else 'path'}."
    )


def resolved(files: Files, entries: Sequence[str]) -> list[str]:
    """Return the entries without a last slash. Local ones are absolute, since a process may change its directory."""
    if files.is_remote:
        return [entry if entry.endswith("://") else entry.rstrip("/") or "/" for entry in entries]
    return [str(Path(entry).expanduser().absolute()) for entry in entries]


def is_below(paths: Sequence[str], entries: Sequence[str]) -> list[bool]:
    """Return for each path whether it lies below the folder that holds one of these resolved entries."""
    starts = {*entries, *(parent_of(re.split(r"[*?\[{]", entry)[0] + "x") for entry in entries)}

    @functools.cache
    def holds(folder: str) -> bool:
        return folder in starts or (
            name_of(folder) != ".." and parent_of(folder) != folder and holds(parent_of(folder))
        )

    return [holds(parent_of(path)) for path in paths]


class Found(NamedTuple):
    """The files that one entry of `paths` stands for."""

    # The entry itself, as an absolute path if it is local.
    path: str
    # The folder that the search began in.
    root: str
    files: list[PathInfo]
    # Whether the entry names its one file, and so is no search.
    is_file: bool = False
    # The folders that were entered or matched, and hold a match.
    folders: Sequence[str] = ()
    # What would have been matched or entered, but for a name that begins with '.' or '_'.
    hidden: Sequence[PathInfo] = ()


class Listing:
    """Searches the folders of one storage, and lists each at most once."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self._children: dict[str, list[PathInfo]] = {}
        self._known: dict[str, PathInfo] = {}

    def find(self, entries: Sequence[str], only_child: Callable[[str], str | None]) -> list[Found]:
        """Find each entry's files. `only_child` may name the one subfolder to enter in a folder."""
        if not self.files.is_remote:
            entries = [str(Path(entry).expanduser()) for entry in entries]
        paths, found = resolved(self.files, entries), []
        for entry, path, info in zip(entries, paths, self.files.infos(paths, is_first=True), strict=True):
            if info.type == FileType.File:
                found.append(Found(path, parent_of(path), [info], is_file=True))
            elif info.type == FileType.Directory:
                found.append(self._search(path, path, (), only_child))
            elif wildcard := _WILDCARD.search(entry):
                # Counted from the end, since a bracket in the working directory's name is no wildcard.
                pattern = entry[entry.rfind("/", 0, wildcard.start()) + 1 :].rstrip("/")
                root = parent_of(f"{path.removesuffix(pattern)}x")
                search = self._search(path, root, tuple(pattern.split("/")), only_child)
                # Braces may be part of a name, so they are a pattern only if nothing has them.
                is_pattern = not search.files and _BRACES.search(entry)
                found += self.find(_expanded(entry), only_child) if is_pattern else [search]
            elif _BRACES.search(entry):
                found += self.find(_expanded(entry), only_child)
            else:
                raise FileNotFoundError(
                    f"There is no {'object' if self.files.is_remote else 'file'} or folder at {path}."
                )
        return found

    def children(self, folders: Iterable[str]) -> dict[str, list[PathInfo]]:
        """Return what is directly in each folder."""
        folders = list(folders)
        missing = [folder for folder in dict.fromkeys(folders) if folder not in self._children]
        for folder, entries in zip(missing, self.files.listings(missing), strict=True):
            self._remember(folder, entries)
        return {folder: self._children[folder] for folder in folders}

    def look_up(self, paths: Sequence[str]) -> list[PathInfo]:
        """Return what is at each path, from its folder's listing if there has been one."""
        missing = [path for path in paths if path not in self._known and parent_of(path) not in self._children]
        self._known.update(zip(missing, self.files.infos(missing), strict=True))
        return [self._known.get(path) or PathInfo(path, FileType.NotFound) for path in paths]

    def _is_listed(self, folder: str) -> bool:
        return folder in self._children

    def _search(self, path: str, root: str, pattern: tuple[str, ...], only_child: Callable[[str], str | None]) -> Found:
        """Walk down one level at a time. A folder that matches is taken whole.

        Each folder of a level has the positions in `pattern` that its children may match next.
        """
        end = len(pattern)
        files, hidden, matched = [], [], [] if pattern else [root]
        level = {root: _with_empty_matches(pattern, {0})}
        while level:
            candidates = self._candidates(level, pattern)
            below: dict[str, set[int]] = {}
            for folder, positions in level.items():
                wanted, subfolders = only_child(folder) if self._is_listed(folder) else None, {}
                for entry in candidates[folder]:
                    name = entry.path.rpartition("/")[2]
                    if wanted not in (None, name) or not (after := _advanced(pattern, positions, name)):
                        continue
                    if is_hidden(name):
                        hidden += [entry] if end in after or entry.type == FileType.Directory else []
                    elif entry.type == FileType.Directory:
                        self._require_no_loop(entry.path, root)
                        subfolders[entry.path] = {end} if end in after else _with_empty_matches(pattern, after)
                        matched += [entry.path] if end in after else []
                    elif end in after:
                        files.append(entry)
                is_whole = any(pattern[position : position + 1] in ((), ("**",)) for position in positions)
                if is_whole and len(subfolders) > _MANY_FOLDERS and not all(map(self._is_listed, subfolders)):
                    self._list_deeply(folder)
                below |= subfolders
            level = below
        folders = folders_above([*(joined(folder, "x") for folder in matched), *(file.path for file in files)], root)
        return Found(path, root, sorted(files, key=lambda file: _sort_key(file.path)), False, folders, hidden)

    def _candidates(self, level: dict[str, set[int]], pattern: tuple[str, ...]) -> dict[str, list[PathInfo]]:
        """Return the children worth matching. Where the pattern spells a name out, the folder is not listed."""
        spelled = {}
        for folder, positions in level.items():
            first = min(positions)
            if len(positions) == 1 and first < len(pattern) and not _WILDCARD.search(pattern[first]):
                spelled[folder] = joined(folder, pattern[first])
        candidates = self.children(folder for folder in level if folder not in spelled)
        for folder, entry in zip(spelled, self.look_up(list(spelled.values())), strict=True):
            candidates[folder] = [] if entry.type == FileType.NotFound else [entry]
            if entry.size == 0 and self.files.is_remote:
                # Some tools mark a folder with an empty object of its name.
                candidates[folder].append(PathInfo(entry.path, FileType.Directory))
        return candidates

    def _list_deeply(self, top: str) -> None:
        if isinstance(self.files, RemoteFiles):
            by_folder = defaultdict(list)
            for entry in self.files.deep_listings([top])[0]:
                by_folder[parent_of(entry.path)].append(entry)
            for folder, entries in by_folder.items():
                self._remember(folder, entries)

    def _remember(self, folder: str, entries: list[PathInfo]) -> None:
        self._children[folder] = entries
        # An object and a folder may have one name, and then the folder counts.
        self._known.update((entry.path, entry) for entry in sorted(entries, key=lambda e: e.type == FileType.Directory))

    def _require_no_loop(self, folder: str, root: str) -> None:
        if self.files.is_remote or not os.path.islink(folder):
            return
        if os.path.realpath(folder) in map(os.path.realpath, folders_above([folder], root)):
            raise ValueError(f"The link {folder} leads to a folder that holds it. Remove it, or list the files.")


def require_no_table(listing: Listing, folder: str) -> None:
    for table_format, (name, inner) in TABLE_FORMATS.items():
        [marker] = listing.look_up([joined(folder, name)])
        if marker.type == FileType.NotFound:
            continue
        if inner is None or any(
            fnmatchcase(name_of(e.path), inner) for e in listing.children([marker.path])[marker.path]
        ):
            remedy = "Open it with PaimonRows" if table_format == "Paimon" else "Export it, or list its current files"
            raise ValueError(
                f"{folder} is a table of {table_format}, whose files may hold rows that were deleted or replaced. "
                f"{remedy}."
            )


def require_no_repeat(files: Files, paths: Sequence[str]) -> None:
    seen: dict[tuple[str, str], str] = {}
    real_folder = functools.cache(lambda folder: folder if files.is_remote else os.path.realpath(folder))
    for path in paths:
        # Only the folder is resolved: a download cache may link several names to one stored copy.
        if (real := (real_folder(parent_of(path)), name_of(path))) in seen:
            also = "" if seen[real] == path else f" (once as {seen[real]})"
            raise ValueError(f"paths names {path} twice{also}, so an epoch would hold its samples twice. Give it once.")
        seen[real] = path


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def is_hidden(name: str) -> bool:
    """Return whether a search skips this name. As in Hadoop and Spark, a partition may begin with an underscore."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def parent_of(path: str) -> str:
    """Return the folder of a path or a URL. The top one is "/", "" or a scheme such as "memory://"."""
    head, slash, _ = path.rpartition("/")
    return head + slash if not head or head.endswith((":/", "://")) else head


def folders_above(paths: Iterable[str], root: str) -> list[str]:
    """Return the folders from `root` down that hold these paths."""
    folders: set[str] = set()
    for path in paths:
        while path != root and (path := parent_of(path)) not in folders:
            folders.add(path)
    return sorted(folders)


def _expanded(entry: str) -> list[str]:
    """Return what a brace pattern such as `{train,test}-{000..099}.tar` stands for, in a shell's order."""
    parts = _BRACES.split(entry)
    choices = [_brace_choices(part, entry) if number % 2 else [part] for number, part in enumerate(parts)]
    _require_few(math.prod(map(len, choices)), entry)
    return list(map("".join, itertools.product(*choices)))


def _brace_choices(text: str, entry: str) -> list[str]:
    if "," in text:
        return text.split(",")
    ends = text.split("..")
    first, last = map(int, ends)
    _require_few(abs(last - first) + 1, entry)
    width = max(map(len, ends)) if any(end.startswith("0") and end != "0" for end in ends) else 1
    step = 1 if first <= last else -1
    return [f"{number:0{width}}" for number in range(first, last + step, step)]


def _require_few(count: int, entry: str) -> None:
    if count > _MAX_BRACE_NAMES:
        raise ValueError(f"{entry} stands for more than {_MAX_BRACE_NAMES:,} names. Give a folder or a glob.")


def _advanced(pattern: tuple[str, ...], positions: set[int], name: str) -> set[int]:
    """Return the positions in the pattern after a name. The last one means a match."""
    after = set()
    for position in positions:
        if position == len(pattern) or pattern[position] == "**":
            after.add(position)
        elif fnmatchcase(name, pattern[position]):
            after.add(position + 1)
    return after


def _with_empty_matches(pattern: tuple[str, ...], positions: set[int]) -> set[int]:
    """Add the position after each `**`, which also matches no folder at all."""
    positions = set(positions)
    for position, part in enumerate(pattern):
        if part == "**" and position in positions:
            positions.add(position + 1)
    return positions


def _sort_key(path: str) -> tuple[str, str]:
    """Sort with accents composed. macOS stores an accent apart from its letter, which must not reorder a copy."""
    return unicodedata.normalize("NFC", path), path
