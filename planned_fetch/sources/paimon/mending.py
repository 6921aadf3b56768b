"""Changes to pypaimon's readers of files, where they would fail or give other values than Paimon's own."""

import weakref
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pypaimon.read.reader.data_file_batch_reader import DataFileBatchReader
from pypaimon.read.reader.iface.record_batch_reader import _polars_arrow_array
from pypaimon.schema.data_types import PyarrowFieldParser


def as_booleans(texts: "pa.Array | pa.ChunkedArray") -> "pa.Array | pa.ChunkedArray":
    """Paimon's cast, which knows more words than Arrow's. Raises `ArrowInvalid` for others."""
    words = pc.replace_substring_regex(pc.ascii_lower(texts), "^(t|y|yes)$", "true")
    return pc.replace_substring_regex(words, "^(f|n|no)$", "false").cast(pa.bool_())


def mended(read: Any) -> Any:
    """The reader of a split, with two changes to its readers of files."""
    supply = read.file_reader_supplier

    def file_reader(*arguments: Any, **keywords: Any) -> Any:
        # Through a proxy, since a cycle would keep the file's buffers until the collector runs.
        reader: Any = weakref.proxy(supplied := supply(*arguments, **keywords))

        def cast(array: pa.Array, old: Any, new: Any) -> pa.Array:
            to_booleans = array.type == pa.string() and PyarrowFieldParser.from_paimon_type(new) == pa.bool_()
            return (
                as_booleans(array) if to_booleans else DataFileBatchReader._align_array_by_id(reader, array, old, new)
            )

        def tuples() -> Iterator[tuple[Any, ...]] | None:
            """A merge's rows would come through polars, which deadlocks after a fork and drops nanoseconds."""
            if (batch := reader.read_arrow_batch()) is None:
                return None
            # The aggregates expect a map as polars would give it.
            return zip(*(_polars_arrow_array(column).to_pylist() for column in batch.columns), strict=True)

        reader._align_array_by_id, reader.tuple_iterator = cast, tuples
        return supplied

    read.file_reader_supplier = file_reader
    return read
