"""How large a table's cells are, as stored and as decoded."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np
import pyarrow as pa

from planned_fetch.planning.keys import Indices
from planned_fetch.sources.tables.blocks import Blocks
from planned_fetch.sources.tables.columns import Column
from planned_fetch.sources.tables.compaction import shares_values
from planned_fetch.sources.tables.shelf import Request, excerpt

_OFFSET_BYTES = 8
_PAYLOADS_TO_MEASURE = 256
_ROUNDS_TO_MEASURE_EXCERPTS = 4


class BlockSizes(NamedTuple):
    """The bytes of the selected columns in each stored block that has a row. BLOBs count only as their places."""

    stored_bytes: Indices
    decoded_bytes: Indices


@attrs.frozen
class CellSizes:
    """The mean bytes of each column's decoded cells, and of the payloads that some of them stand for."""

    cells: Mapping[str, float]
    payloads: Mapping[str, float] = attrs.Factory(dict)
    # Where a cell takes more in an excerpt than in its block, since fewer share each value of a dictionary.
    excerpted: Mapping[str, float] = attrs.Factory(dict)

    @property
    def row_bytes(self) -> float:
        return sum(self.cells.values())

    def in_excerpt(self, name: str) -> float:
        return self.excerpted.get(name, self.cells[name])

    def bytes_of(self, requests: Sequence[Request]) -> float:
        return sum(rows.size * self.in_excerpt(name) for names, rows in requests for name in names)

    def payload_bytes_of(self, requests: Sequence[Request]) -> float:
        return sum(rows.size * self.payloads.get(name, 0) for names, rows in requests for name in names)


def stored_row_bytes(blocks: Blocks, columns: Sequence[str]) -> float:
    storage = blocks.storage
    stored = sum(storage.block_bytes(part.block, columns) for part in blocks.parts)
    return stored / max(sum(storage.block_lengths[part.block] for part in blocks.parts), 1)


def guessed_sizes(blocks: Blocks) -> CellSizes:
    """From metadata alone. Cells of no fixed width are taken to be as large as they are stored."""
    widths = {name: _width(blocks.storage.schema.field(name).type) for name in blocks.columns}
    return CellSizes(
        {name: width or stored_row_bytes(blocks, [name]) + _OFFSET_BYTES for name, width in widths.items()}
    )


def has_fixed_sizes(blocks: Blocks) -> bool:
    return all(_width(blocks.storage.schema.field(name).type) for name in blocks.columns)


def block_sizes(blocks: Blocks) -> BlockSizes:
    stored = [blocks.storage.block_bytes(part.block, blocks.columns) for part in blocks.parts]
    decoded = np.ceil(np.diff(blocks.starts) * guessed_sizes(blocks).row_bytes)
    return BlockSizes(np.array(stored, np.int64), decoded.astype(np.int64))


def measured_sizes(blocks: Blocks, number: int, payload_columns: Sequence[str]) -> CellSizes:
    """From one decoded block, with an allowance if the others are stored larger than it is."""
    storage, part, entry = blocks.storage, blocks.parts[number], blocks.cache.get(blocks.parcel(number))
    cells = {name: column.nbytes / part.length for name, column in entry.items()}
    if varying := [name for name in cells if not _width(storage.schema.field(name).type)]:
        stored_here = storage.block_bytes(part.block, varying) / storage.block_lengths[part.block]
        allowance = max(stored_row_bytes(blocks, varying) / stored_here, 1) if stored_here else 1
        cells |= {name: cells[name] * allowance for name in varying}
    payloads = {}
    for name in payload_columns:
        present = entry[name].drop_null()
        some = present.take(np.arange(0, len(present), len(present) // _PAYLOADS_TO_MEASURE + 1)).to_pylist()
        if total := sum(storage.blob_bytes(some)):
            payloads[name] = total / len(some)
    return CellSizes(cells, payloads, _excerpted_sizes(blocks, entry, cells))


def _excerpted_sizes(blocks: Blocks, entry: Mapping[str, Column], cells: Mapping[str, float]) -> dict[str, float]:
    """The larger the cells, the fewer a span has of a block, which makes them larger again."""
    sharing = {name: column for name, column in entry.items() if shares_values(blocks.storage.schema.field(name).type)}
    sizes: dict[str, float] = {}
    for _ in range(_ROUNDS_TO_MEASURE_EXCERPTS):
        share = blocks.cache.budget_bytes / max(blocks.row_count * sum({**cells, **sizes}.values()), 1)
        for name, column in sharing.items() if share < 1 else ():
            rows = np.random.default_rng(0).choice(len(column), max(int(share * len(column)), 1), replace=False)
            sizes[name] = max(excerpt(column, rows).nbytes / len(rows), cells[name])
    return sizes


def _width(kind: pa.DataType) -> int:
    """0 if the type does not fix it."""
    if isinstance(kind, pa.BaseExtensionType):
        return _width(kind.storage_type)
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size) * _width(kind.value_type)
    is_fixed = pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or pa.types.is_fixed_size_binary(kind)
    return max(int(kind.bit_width) // 8, 1) if is_fixed and not pa.types.is_null(kind) else 0
