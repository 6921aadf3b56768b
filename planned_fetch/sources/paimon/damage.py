"""Finding the damage that pypaimon would read past, and naming the damage that stops it."""

import re
from typing import Any

from planned_fetch.sources.paimon import library
from planned_fetch.sources.paimon.lifetime import gone
from planned_fetch.sources.paimon.pinning import Pin
from planned_fetch.sources.paimon.splits import deletion_record, is_payload

# Arrow reports damage as an OSError too, as it does a failed request.
_DAMAGE = re.compile(r"thrift|decompress|corrupt|magic|footer|postscript|deserializ", re.IGNORECASE)


def explained(pin: Pin, split: Any, error: Exception) -> Exception | None:
    """Why a split could not be decoded. None if another try may succeed."""
    if isinstance(error, FileNotFoundError):
        return gone(pin, error)
    if isinstance(error, MemoryError | ImportError | PermissionError | ConnectionError):
        return None
    file_io = pin.table.file_io
    for file in split.files:
        if not file_io.exists(path := file.physical_path()):
            return gone(pin, FileNotFoundError(path))
        if (size := file_io.get_file_size(path)) != file.file_size:
            return ValueError(
                f"{path} has {size} bytes, but {pin.name} has {file.file_size} in it. "
                "The file is truncated or was replaced: restore it."
            )
    is_local = library.is_local(file_io)
    if isinstance(error, OSError) and (error.errno or not (is_local or _DAMAGE.search(str(error)))):
        return None
    paths = [file.physical_path() for file in split.files]
    return ValueError(
        f"A block of {pin.name} cannot be decoded: {error!r:.300}. A file is corrupt, or holds what pypaimon "
        f"cannot read. Restore or rewrite {paths!s:.600}."
    )


def require_same_sizes(file_io: Any, split: Any) -> None:
    """Another file with as many rows would decode. BLOBs and videos are checked as they are read."""
    is_remote = not library.is_local(file_io)
    for file in split.files:
        # It saves a request: a remote footer is sought by the manifest's size, and is not found in another file.
        is_checked_anyway = is_payload(file) or (is_remote and file.file_name.endswith(".parquet"))
        if not is_checked_anyway and file_io.get_file_size(file.physical_path()) != file.file_size:
            raise ValueError(f"{file.file_name} has changed size")


def require_intact_deletions(file_io: Any, split: Any) -> None:
    """pypaimon skips the checksum, and a changed bit would delete another row."""
    for place in filter(None, split.data_deletion_files or ()):
        record = file_io.read_file_range(*deletion_record(place))
        end = 4 + int.from_bytes(record[:4], "big")
        if record[end : end + 4] != library.crc32(record[4:end]).to_bytes(4, "big"):
            raise ValueError(f"the deletion vector in {place.dv_index_path} does not match its checksum")
