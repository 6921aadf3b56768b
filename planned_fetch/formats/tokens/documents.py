"""Finds where the documents of token files are: by Megatron's index, by their end tokens, or by OLMo's list."""

import csv
import gzip
import io
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from planned_fetch.datasets.lengths import MAX_SAMPLE_LENGTH
from planned_fetch.formats.tokens.files import TokenFile
from planned_fetch.formats.tokens.mapped import MappedFiles
from planned_fetch.formats.tokens.megatron import HEADER
from planned_fetch.io.files import ByteRange
from planned_fetch.io.scan import Record
from planned_fetch.tables.ranges import Ranges
from planned_fetch.util import Indices

_CHUNK_DOCUMENTS = 2**18
_REQUEST_BYTES, _CHUNK_REQUESTS = 2**22, 8


class MappedIndexes:
    """Looks single documents up in the indexes of local Megatron files, so that nothing is kept for each."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self._indexes = [file.partner for file in files if file.partner]
        self._mapped, self._itemsize = MappedFiles(self._indexes), files[0].dtype.itemsize
        self._sizes = np.array([file.record.size for file in files])
        headers = [file.header for file in files if file.header]
        self._layouts = np.array([(each.sequences, each.pointers_offset, each.documents_offset) for each in headers])

    def ranges(self, numbers: Indices, documents: Indices) -> Ranges:
        """Return where these documents of the files with these numbers are."""
        sequences, pointers_at, documents_at = self._layouts[numbers].T
        sizes = self._sizes[numbers]
        bounds = self._read(numbers, documents_at + 8 * documents, 16, "<i8").reshape(-1, 2).T
        first, last = bounds
        self._require((first >= 0) & (first <= last) & (last <= sequences), numbers, documents)
        pointers = self._read(np.tile(numbers, 2), (pointers_at + 8 * bounds).ravel(), 8, "<i8").reshape(2, -1)
        starts, stops = np.where(bounds == sequences, sizes, pointers)
        lengths = self._read(numbers, HEADER.size + 4 * first, 4 * (last - first), "<i4")
        totals = np.append(0, lengths.cumsum(dtype=np.int64))[np.append(0, (last - first).cumsum())]
        is_inside = (starts >= 0) & (starts <= stops) & (stops <= sizes) & (starts % self._itemsize == 0)
        self._require(is_inside & (stops - starts == np.diff(totals) * self._itemsize), numbers, documents)
        return Ranges(numbers, starts, stops - starts)

    def _read(self, numbers: Indices, offsets: Indices, sizes: Indices | int, dtype: str) -> Indices:
        return np.frombuffer(self._mapped.read(numbers, offsets, sizes), dtype)

    def _require(self, are_valid: npt.NDArray[np.bool_], numbers: Indices, documents: Indices) -> None:
        if not are_valid.all():
            at = are_valid.argmin()
            raise _damaged(self._indexes[numbers[at]], f"the entries of document {documents[at]} do not agree")


def require_documents(file: TokenFile, eos_id: int | None) -> None:
    """Raise unless there is a way to tell the file's documents apart."""
    if file.header and file.partner and not file.partner.values["documents_cover_all"]:
        raise _damaged(file.partner, "its documents leave out some of its sequences")
    if file.partner is None and eos_id is None:
        raise ValueError(
            f"{file.path} has no partner that says where its documents are (Megatron's .idx or OLMo's .csv.gz). "
            "Restore that, or pass eos_id=, the token that ends each."
        )


def document_lengths(file: TokenFile, eos_id: int | None) -> Iterator[Indices]:
    """Yield the lengths of all of a file's documents, some at a time. Together they are all of its tokens."""
    if file.header:
        chunks = _ends_by_index(file)
    elif eos_id is not None:
        chunks = _ends_by_token(file, eos_id)
    else:
        chunks = _ends_by_list(file)
    start = 0
    for ends in filter(len, chunks):
        lengths, start = np.diff(ends, prepend=start), ends[-1]
        if lengths.max() > MAX_SAMPLE_LENGTH:
            raise ValueError(f"{file.path} has a document of {lengths.max()} tokens, over 2**31 - 1. Check eos_id.")
        yield lengths


def _ends_by_index(file: TokenFile) -> Iterator[Indices]:
    index, header, itemsize = file.partner, file.header, file.dtype.itemsize
    assert index is not None
    assert header is not None
    for start in range(0, header.documents, _CHUNK_DOCUMENTS):
        count = min(_CHUNK_DOCUMENTS, header.documents - start)
        [data] = _read(index, [(header.documents_offset + 8 * start, 8 * (count + 1))])
        bounds = np.frombuffer(data, "<i8")
        first, last = int(bounds[0]), int(bounds[-1])
        if first < 0 or last > header.sequences or (bounds[1:] < bounds[:-1]).any():
            raise _damaged(index, "its documents are out of order")
        # With one more pointer, which is where the last of these sequences ends.
        wanted = [
            (HEADER.size + 4 * first, 4 * (last - first)),
            (header.pointers_offset + 8 * first, 8 * (last - first + 1)),
        ]
        lengths, pointers = map(np.frombuffer, _read(index, wanted), ("<i4", "<i8"))
        if last == header.sequences:
            pointers = np.append(pointers[:-1], file.record.size)
        is_wrong = (np.diff(pointers) != lengths * np.int64(itemsize)) | (lengths < 0)
        if is_wrong.any() or (first == 0 and pointers[0] != 0):
            raise _damaged(index, f"the pointer and the length of sequence {first + is_wrong.argmax()} do not agree")
        yield pointers[bounds[1:] - first] // itemsize


def _ends_by_token(file: TokenFile, eos_id: int) -> Iterator[Indices]:
    """Scan the file. Its own end also ends a document, so that further files change none."""
    size, position = file.record.size, 0
    offsets = range(file.offset, size, _REQUEST_BYTES)
    for start in range(0, len(offsets), _CHUNK_REQUESTS):
        wanted = [(offset, min(_REQUEST_BYTES, size - offset)) for offset in offsets[start : start + _CHUNK_REQUESTS]]
        for data in _read(file.record, wanted):
            tokens = np.frombuffer(data, file.dtype)
            ends = np.flatnonzero(tokens == eos_id) + position + (not file.is_eos_first)
            position += len(tokens)
            yield ends[(ends > 0) & (ends < file.count)]
    yield np.array([file.count])


def _ends_by_list(file: TokenFile) -> Iterator[Indices]:
    """Read OLMo's list, each line of which begins with a document's start and end."""
    assert file.partner
    [data] = _read(file.partner, [(0, file.partner.size)])
    try:
        with gzip.open(io.BytesIO(data), "rt", encoding="utf-8-sig", errors="replace", newline="") as lines:
            pairs = ((int(start), int(end)) for start, end, *_ in filter(None, csv.reader(lines)))
            starts, ends = np.fromiter(pairs, np.dtype((np.int64, 2))).T
    except (OSError, EOFError, zlib.error, csv.Error, ValueError, OverflowError) as error:
        raise _damaged(file.partner, f"{error!s:.200}") from None
    if not np.array_equal(np.append(starts, file.count), np.append(0, ends)) or (ends < starts).any():
        raise ValueError(
            f"The documents in {file.partner.path} are not the {file.count} tokens of {file.path}, one after another. "
            "Check dtype, or pass eos_id= to find them in the tokens."
        )
    yield ends


def _read(record: Record, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    with record.unchanged():
        return record.files.read([ByteRange(record.path, *each) for each in ranges])


def _damaged(partner: Record, cause: str) -> ValueError:
    return ValueError(f"{partner.path} is damaged: {cause}. Restore it, or tokenize the text again.")
