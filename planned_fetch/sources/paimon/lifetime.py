"""Keeping a snapshot's files, and saying what has become of them."""

import re
import zlib
from typing import Any

from planned_fetch.sources.paimon import library
from planned_fetch.sources.paimon.blocks import deletion_record, is_payload
from planned_fetch.sources.paimon.pinning import Pin, tags_of

# Arrow reports damage as an OSError too, as it does a failed request.
_DAMAGE = re.compile(r"thrift|decompress|corrupt|magic|footer|postscript|deserializ", re.IGNORECASE)


def tag_snapshot(pin: Pin, name: str) -> None:
    if not isinstance(name, str) or not name.strip() or "/" in name:
        raise ValueError(f"A tag needs a name that is not blank and has no slash, not {name!r:.40}.")
    tags = pin.table.tag_manager()
    if tags.get(name) is None:
        if (fate := _fate_of(pin)) and not _is_tagged(pin):
            raise ValueError(f"It is too late to tag {pin.name}: {fate}. Open the table again, and tag that.")
        # Another rank may get there first.
        tags.create_tag(pin.snapshot, name, ignore_if_exists=True)
    if not _is_same(tagged := tags.get(name), pin.snapshot):
        raise ValueError(
            f"The tag {name!r} is on another snapshot ({tagged.id}, uuid {tagged.uuid}) than {pin.name} "
            f"(uuid {pin.snapshot.uuid}). Choose another name, or delete that tag."
        )


def gone(pin: Pin, error: BaseException) -> FileNotFoundError:
    fate = _fate_of(pin) or "the snapshot still exists, so the file was removed by other means"
    if pin.tag is not None:
        tagged = pin.table.tag_manager().get(pin.tag)
        if not _is_same(tagged, pin.snapshot):
            fate += f", and its tag {pin.tag!r} was " + (f"moved to snapshot {tagged.id}" if tagged else "deleted")
    return FileNotFoundError(
        f"A file of {pin.name} is gone ({error}): {fate}. Restore the file, or open a snapshot that exists "
        "and keep it with dataset.tag_snapshot(name)."
    )


def explained(pin: Pin, block: Any, error: Exception) -> Exception | None:
    """Why a block could not be decoded. None if another try may succeed."""
    if isinstance(error, FileNotFoundError):
        return gone(pin, error)
    if isinstance(error, MemoryError | ImportError | PermissionError | ConnectionError):
        return None
    file_io = pin.table.file_io
    for file in block.files:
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
    paths = [file.physical_path() for file in block.files]
    return ValueError(
        f"A block of {pin.name} cannot be decoded: {error!r:.300}. A file is corrupt, or holds what pypaimon "
        f"cannot read. Restore or rewrite {paths!s:.600}."
    )


def require_same_sizes(file_io: Any, block: Any) -> None:
    """Another file with as many rows would decode. BLOBs and videos are checked as they are read."""
    is_remote = not library.is_local(file_io)
    for file in block.files:
        # It saves a request: a remote footer is sought by the manifest's size, and is not found in another file.
        is_checked_anyway = is_payload(file) or (is_remote and file.file_name.endswith(".parquet"))
        if not is_checked_anyway and file_io.get_file_size(file.physical_path()) != file.file_size:
            raise ValueError(f"{file.file_name} has changed size")


def require_intact_deletions(file_io: Any, block: Any) -> None:
    """pypaimon skips the checksum, and a changed bit would delete another row."""
    for place in filter(None, block.data_deletion_files or ()):
        record = file_io.read_file_range(*deletion_record(place))
        end = 4 + int.from_bytes(record[:4], "big")
        if record[end : end + 4] != zlib.crc32(record[4:end]).to_bytes(4, "big"):
            raise ValueError(f"the deletion vector in {place.dv_index_path} does not match its checksum")


def _fate_of(pin: Pin) -> str | None:
    """None while the snapshot is in the table's history."""
    if not pin.table.file_io.exists(pin.table.table_path):
        return "the table was moved or dropped"
    snapshots = pin.table.snapshot_manager()
    now = snapshots.get_snapshot_by_id(pin.snapshot.id)
    if now is not None:
        return None if _is_same(now, pin.snapshot) else "a rollback removed it, and another snapshot has its id"
    latest = snapshots.get_latest_snapshot()
    return "it has expired" if latest is not None and latest.id > pin.snapshot.id else "a rollback removed it"


def _is_tagged(pin: Pin) -> bool:
    return any(_is_same(tagged, pin.snapshot) for tagged in tags_of(pin.table).values())


def _is_same(found: Any, snapshot: Any) -> bool:
    return found is not None and (found.id, found.delta_manifest_list) == (snapshot.id, snapshot.delta_manifest_list)
