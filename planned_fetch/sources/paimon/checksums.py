"""The page checksums that Flink and Spark write into Parquet data files, and pypaimon does not look at."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from planned_fetch.sources.paimon import library

# pypaimon writes through Arrow, which stores none, so its files are spared a second reading.
_WRITER_WITHOUT_CHECKSUMS = "parquet-cpp"


def require_intact_pages(table: Any, block: Any, columns: Sequence[str]) -> None:
    """For local files only, since it reads the columns once more."""
    if (local_path := library.local_paths(table.file_io)) is None:
        return
    wanted_ids = {field.id for field in table.fields if field.name in columns}
    for file in block.files:
        if not file.file_name.endswith(".parquet"):
            continue
        with pq.ParquetFile(local_path(file.physical_path()), page_checksum_verification=True) as reader:
            if (reader.metadata.created_by or "").startswith(_WRITER_WITHOUT_CHECKSUMS):
                continue
            written = table.schema_manager.get_schema(file.schema_id).fields
            unwanted = {field.name for field in written if field.id not in wanted_ids}
            # What the schema does not name are the keys and sequence numbers that a merge goes by.
            _read_through(reader, [name for name in reader.schema_arrow.names if name not in unwanted])


def _read_through(reader: pq.ParquetFile, names: list[str]) -> None:
    try:
        for _ in reader.iter_batches(columns=names, use_threads=False):
            pass
    except (OSError, pa.ArrowException) as error:
        # Any other fault is for pypaimon's reader to meet, which may well get past it.
        if "checksum" in str(error).lower():
            raise ValueError(f"a page does not match its checksum ({error})") from error
