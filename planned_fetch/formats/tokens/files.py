"""Finds token files and their partners, and reads from their headers where the tokens are and of what dtype.

Which files are found, and their order, is a stored format.
"""

import io
import math
import re
import struct
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from pyarrow.fs import FileType

from planned_fetch.formats.tokens import megatron
from planned_fetch.formats.tokens.writer import PROGRESS
from planned_fetch.io.files import ByteRange, Files, Version
from planned_fetch.io.listing import Found, Listing, Search, nothing_found, require_no_repeat, resolved, warn_of_splits
from planned_fetch.io.scan import Contents, Format, Record, Values

# For the suffix of a file of tokens, that of the partner which says where its documents are.
_PARTNER_SUFFIXES = {".bin": ".idx", ".npy": ".csv.gz"}
# Megatron keeps the order of a run's samples beside the tokens.
_MEGATRON_CACHE = re.compile(r".*(_indexmap_.*|-(document|sample|shuffle|dataset|dataset_sample)_index)\.npy")
# The shards of `planned-fetch tokenize`, with their folder.
_TOKENIZED = re.compile(r"(.*/|)shard-\d{6,}\.bin")

_HEAD_BYTES = 2**12
_LLM_C_HEADER_BYTES = 1024
# By magic number and version.
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
# Given a dtype, these would be read as tokens without any error.
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    b"\x1f\x8b\x08\x00": "compressed with gzip. Decompress it",
    b"\x1f\x8b\x08\x08": "compressed with gzip. Decompress it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Decompress it",
    b"PK\x03\x04": "a zip archive, as np.savez and torch.save write. Save its tokens with np.save",
    b"PAR1": "a Parquet file. Read it with ParquetRows, or give its text to `planned-fetch tokenize`",
    b"ARROW1": "an Arrow file. Save its tokens with np.save",
    b"\x89HDF": "an HDF5 file. Save its tokens with np.save",
    megatron.MAGIC: "Megatron's index. Name it .idx, beside its .bin",
}


@attrs.frozen(eq=False)
class TokenFile:
    """A file that has `count` tokens from the byte `offset` on."""

    record: Record
    dtype: np.dtype[Any]
    offset: int
    count: int
    # Megatron's `.idx` or OLMo's `.csv.gz`.
    partner: Record | None = None
    # Of that `.idx`.
    header: megatron.Header | None = None

    @property
    def path(self) -> str:
        return self.record.path

    @property
    def is_eos_first(self) -> bool:
        """Whether the end token stands before each document, as llm.c writes it, and not after."""
        return bool(self.record.values["format"] == "llm.c")


def token_files(records: Sequence[Record], dtype: Any) -> list[TokenFile]:
    """Pair each file with its partner, check them against each other and `dtype`, and leave out the empty ones."""
    by_path = {record.path: record for record in records}
    files = [
        _token_file(record, by_path.get(_partner_of(record.path)), dtype)
        for record in records
        if "format" in record.values
    ]
    for file in files:
        if file.dtype != files[0].dtype:
            raise ValueError(
                f"The files have different dtypes: {files[0].path} has {files[0].dtype}, and {file.path} has "
                f"{file.dtype}. They are probably from different tokenizers. Open a dataset for each, and mix them."
            )
    if not any(file.count for file in files):
        raise ValueError(f"{some_of(files)} has no tokens.")
    return [file for file in files if file.count or (file.header and file.header.documents)]


def some_of(files: Sequence[TokenFile]) -> str:
    """Name the files as the subject of a message."""
    return files[0].path + (f" with {len(files) - 1} more" if len(files) > 1 else "")


def checked_dtype(dtype: Any) -> np.dtype[Any] | None:
    """Return the argument as an integer dtype. It may be NumPy's, torch's, or a name."""
    if dtype is None:
        return None
    try:
        found: np.dtype[Any] = np.dtype(str(dtype)[6:] if str(dtype).startswith("torch.") else dtype)
    except TypeError:
        raise TypeError(f"dtype must be an integer type such as 'uint16' or 'uint32', not {dtype!r:.40}.") from None
    if found.kind not in "iu":
        raise ValueError(f"dtype must be an integer type such as 'uint16' or 'uint32', not {found}.")
    return found


def _token_file(record: Record, partner: Record | None, given: np.dtype[Any] | None) -> TokenFile:
    path, values, header = record.path, record.values, None
    stated, offset, expected, authority = values.get("dtype"), values.get("offset", 0), values.get("size"), "its header"
    if partner is not None and "header" in partner.values:
        header = megatron.Header(*partner.values["header"])
        stated, offset, expected, authority = header.dtype, 0, partner.values["data_size"], partner.path
    if stated is None and given is None:
        missing = f"If it is Megatron's, its partner {_partner_of(path)} is missing. " if path.endswith(".bin") else ""
        raise ValueError(
            f"{path} has no header that says its dtype, and a wrong guess would give wrong tokens. {missing}Pass "
            "dtype= as it was written: usually 'uint16' for a vocabulary of up to 65,536, and else 'uint32'."
        )
    dtype = np.dtype(stated or given)
    if given is not None and given != dtype:
        raise ValueError(f"dtype is {given}, but {path} has {dtype}, as {authority} says. Leave dtype= out.")
    if expected not in (None, record.size):
        is_short = record.size < expected
        cause = "truncated, or still being written" if is_short else "from another run, or was appended to"
        raise ValueError(
            f"{path} is {'shorter' if is_short else 'longer'} than {authority} says: it has {record.size} bytes, not "
            f"{expected}. It is {cause}. Restore it, or leave it out."
        )
    count, rest = divmod(record.size - offset, dtype.itemsize)
    if rest:
        raise ValueError(
            f"{path} has {record.size} bytes, which is no multiple of the {dtype.itemsize} bytes of a {dtype}. It is "
            "truncated, or has another dtype."
        )
    return TokenFile(record, dtype, offset, count, partner, header)


# Finding the files.


def _find(files: Files, entries: list[str]) -> tuple[list[str], Values]:
    """Return the files of tokens in order, and then their partners."""
    listing = Listing(files)
    results = listing.find(_with_suffixes(files, entries), lambda folder: None)
    chosen = [[file.path for file in found.files] if found.is_file else _matches(files, found) for found in results]
    require_no_repeat(files, named := [path for own in chosen for path in own])
    # Either file of a pair stands for both. With `named`, a list that has both is read in the order of its `.bin`s.
    all_named = set(named)
    chosen = [
        [_data_of(path) for path in own if _data_of(path) == path or _data_of(path) not in all_named] for own in chosen
    ]
    paths = [path for own in chosen for path in own]
    _require_finished(files, listing, paths)
    for info in listing.look_up([path for path in paths if path not in all_named]):
        if info.type != FileType.File:
            raise FileNotFoundError(
                f"{_partner_of(info.path)} has no partner: {info.path}, with its tokens, is missing."
            )
    wanted = list(filter(None, map(_partner_of, paths)))
    partners = [info.path for info in listing.look_up(wanted) if info.type == FileType.File]
    present = set(partners)
    for found, own in zip(results, chosen, strict=True):
        if not found.is_file:
            _require_one_kind(found, own, present)
            warn_of_splits(Search(found.path, found.root, own))
    return paths + partners, {}


def _require_finished(files: Files, listing: Listing, paths: Sequence[str]) -> None:
    """Refuse the shards of a `tokenize` run that has not ended, however they are named. More of them are to come."""
    folders = {match[1] for path in paths if (match := _TOKENIZED.fullmatch(path))}
    for info in listing.look_up([folder + PROGRESS for folder in sorted(folders)]):
        if info.type == FileType.File:
            [text] = files.read([ByteRange(info.path, 0, files.version(info.path).size)])
            if not re.search(rb'"is_finished":\s*true', text):
                raise ValueError(
                    f"{info.path} says that `planned-fetch tokenize` has not finished, so tokens are missing. Wait for "
                    "it, or run the same command again."
                )


def _with_suffixes(files: Files, entries: Sequence[str]) -> list[str]:
    """Add `.bin` or `.idx` to each entry that names a pair as Megatron does, without a suffix."""
    paths = dict(zip(entries, resolved(files, entries), strict=True))
    unknown = [entry for entry in entries if not entry.endswith((".bin", ".idx", ".npy", "/")) and "*" not in entry]
    completed: dict[str, str] = {}
    for suffix in ("", ".bin", ".idx"):
        infos = files.infos([paths[entry] + suffix for entry in unknown], is_first=True)
        completed |= {e: e + suffix for e, info in zip(unknown, infos, strict=True) if info.type != FileType.NotFound}
        unknown = [entry for entry in unknown if entry not in completed]
    return [completed.get(entry, entry) for entry in entries]


def _matches(files: Files, found: Found) -> list[str]:
    """Choose among a search's files by suffix. A glob may spell another out, as in `*.ds`."""
    spelled = re.search(r"[*?\]][^/]*(\.\w+)$", found.path)
    suffixes = (".bin", ".idx", ".npy", *(spelled.groups() if spelled else ()))
    paths = [file.path for file in found.files if file.path.endswith(suffixes)]
    if not (paths := [path for path in paths if not _MEGATRON_CACHE.fullmatch(path)]):
        raise nothing_found(files, ".bin or .npy", found.path)
    return paths


def _require_one_kind(found: Found, paths: Sequence[str], partners: set[str]) -> None:
    """Refuse a search that has found something beside its tokens, or has lost a part of them."""
    bins = [path for path in paths if path.endswith(".bin")]
    if bins and (arrays := [path for path in paths if path.endswith(".npy")]):
        raise ValueError(
            f"{found.path} has both {bins[0]} and {arrays[0]}, and one kind may not be tokens. Give a glob that ends "
            "in .bin or in .npy, or a list of both."
        )
    if 0 < len(alone := [path for path in bins if _partner_of(path) not in partners]) < len(bins):
        raise FileNotFoundError(
            f"{alone[0]} has no partner: {_partner_of(alone[0])} is missing, though other files there have theirs. "
            "Restore it, or finish the run that was writing it."
        )


def _partner_of(path: str) -> str:
    """Return the path that a file's partner would have, or "" if it can have none."""
    suffix = _PARTNER_SUFFIXES.get(path[-4:])
    return path[:-4] + suffix if suffix else ""


def _data_of(path: str) -> str:
    for own, partner in _PARTNER_SUFFIXES.items():
        if path.endswith(partner):
            return path.removesuffix(partner) + own
    return path


# Reading the headers.


def _scan(files: Files, path: str, version: Version) -> Contents:
    if path.endswith(".csv.gz"):
        return Contents({})
    [head] = files.read([ByteRange(path, 0, min(version.size, _HEAD_BYTES))])
    if path.endswith(".idx"):
        return Contents(_index_values(files, path, head, version.size))
    return Contents(_header_values(path, head))


def _index_values(files: Files, path: str, head: bytes, size: int) -> dict[str, Any]:
    header = megatron.Header.parse(path, head, size)
    # The last length, the last pointer with the first entry of the documents, and their last entry.
    offsets = header.pointers_offset - 4, header.documents_offset - 8, header.documents_offset + 8 * header.documents
    pieces = files.read([ByteRange(path, *each) for each in zip(offsets, (4, 16, 8), strict=True)])
    length, pointer, first, last = struct.unpack("<iqqq", b"".join(pieces))
    return {
        "header": list(attrs.astuple(header)),
        "data_size": pointer + length * np.dtype(header.dtype).itemsize if header.sequences else 0,
        "documents_cover_all": (first, last) == (0, header.sequences),
    }


def _header_values(path: str, head: bytes) -> dict[str, Any]:
    """Return a file's format and, if it has a header, its dtype, where its tokens begin and what its size must be."""
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy_values(path, head)
    magic, version, count = struct.unpack("<iiI", head[:12].ljust(12, b"\0"))
    if dtype := _LLM_C_DTYPES.get((magic, version)):
        size = _LLM_C_HEADER_BYTES + count * np.dtype(dtype).itemsize
        return {"format": "llm.c", "dtype": dtype, "offset": _LLM_C_HEADER_BYTES, "size": size}
    # All of llm.c's magic numbers are dates, and its headers are mostly zeros.
    if 20240000 <= magic < 21000000 and head[256:_LLM_C_HEADER_BYTES] == bytes(_LLM_C_HEADER_BYTES - 256):
        raise ValueError(
            f"{path} has an unknown header: it is like llm.c's, but has the magic number {magic} and the version "
            f"{version}. Those of token files are {' and '.join(map(str, _LLM_C_DTYPES))}. Leave it out of paths."
        )
    for start, what in _OTHER_FILES.items():
        if head.startswith(start):
            raise ValueError(f"{path} is not a file of tokens: by its header, it is {what}.")
    return {"format": "bare"}


def _npy_values(path: str, head: bytes) -> dict[str, Any]:
    file = io.BytesIO(head)
    try:
        version = np.lib.format.read_magic(file)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"its version is {version}")
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
    # NumPy lets its parser's errors through.
    except Exception as error:
        raise ValueError(f"{path} has an unknown or damaged .npy header ({error!s:.200}). Restore it.") from None
    if dtype.kind not in "iu":
        raise ValueError(f"{path} holds {dtype}, but tokens are integers. Save them as such, or leave it out.")
    if is_fortran and len(shape) > 1:
        raise ValueError(f"{path} is in Fortran order, so its rows are not whole. Save np.ascontiguousarray() of it.")
    size = file.tell() + math.prod(shape) * dtype.itemsize
    return {"format": "npy", "dtype": dtype.str, "offset": file.tell(), "size": size}


TOKENS = Format("tokens", 1, _find, _scan, fingerprint_by_content=True)
