"""One schema for files that may each have their own."""

from collections.abc import Mapping
from pathlib import Path

import attrs
import pyarrow as pa

from planned_fetch.sources.tables.columns import is_list, with_leaves

_LEAVE_OUT = "Leave it out of columns= and where="
# Types in one family differ only in what they can hold: the widest holds the values of all.
_FAMILIES = (
    (pa.int8(), pa.int16(), pa.int32(), pa.int64()),
    (pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64()),
    (pa.float16(), pa.float32(), pa.float64()),
    (pa.string(), pa.large_string()),
    (pa.binary(), pa.large_binary()),
)
# Arrow cannot take rows from a view.
_INSTEAD_OF_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


@attrs.frozen
class MergedSchema:
    schema: pa.Schema
    # Why a column cannot be read. That matters only if it is asked for.
    refusals: Mapping[str, str]


def merged(schemas: Mapping[Path | str, pa.Schema], *, fill_missing: bool) -> MergedSchema:
    """The columns of all the files, in the order in which they first appear."""
    fields: dict[str, pa.Field] = {}
    origins: dict[str, Path | str] = {}
    refusals: dict[str, str] = {}
    for path, schema in schemas.items():
        for field in schema:
            name = field.name
            field = field.with_type(with_leaves(field.type, lambda leaf: _INSTEAD_OF_VIEWS.get(leaf.id, leaf)))
            known, origin = fields.setdefault(name, field), origins.setdefault(name, path)
            if len(schema.get_all_field_indices(name)) > 1:
                refusals[name] = f"{path} has more than one column named {name!r}. {_LEAVE_OUT}."
            try:
                fields[name] = _common_field(known, field)
            except TypeError:
                refusals[name] = (
                    f"The column {name!r} is {known.type} in {origin}, but {field.type} in {path}. "
                    f"{_LEAVE_OUT}, or rewrite the files with one type."
                )
    for path, schema in schemas.items():
        for name in fields.keys() - set(schema.names):
            fields[name] = fields[name].with_nullable(True)
            if not fill_missing:
                refusals[name] = (
                    f"The column {name!r} is in {origins[name]}, but not in {path}. "
                    f"{_LEAVE_OUT}, or pass fill_missing=True to read it as null there."
                )
    return MergedSchema(pa.schema(fields.values(), next(iter(schemas.values())).metadata), refusals)


def without_dictionary(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _common_field(one: pa.Field, other: pa.Field) -> pa.Field:
    return one.with_type(_common_type(one.type, other.type)).with_nullable(one.nullable or other.nullable)


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """A type that holds the values of both unchanged. A `TypeError` if we know none."""
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if pa.types.is_dictionary(one) or pa.types.is_dictionary(other):
        return _common_type(without_dictionary(one), without_dictionary(other))
    if is_list(one) and is_list(other):
        item = _common_field(one.value_field, other.value_field)
        return pa.list_(item) if pa.types.is_list(one) and pa.types.is_list(other) else pa.large_list(item)
    if pa.types.is_map(one) and pa.types.is_map(other):
        return pa.map_(_common_type(one.key_type, other.key_type), _common_type(one.item_type, other.item_type))
    if pa.types.is_struct(one) and pa.types.is_struct(other) and [f.name for f in one] == [f.name for f in other]:
        return pa.struct(map(_common_field, one, other))
    if pa.types.is_timestamp(one) and pa.types.is_timestamp(other) and one.tz == other.tz:
        # The cast to the finer unit is checked for overflow.
        return max(one, other, key=lambda kind: ("s", "ms", "us", "ns").index(kind.unit))
    for family in _FAMILIES:
        if one in family and other in family:
            return max(one, other, key=family.index)
    raise TypeError
