"""A filter on rows, with SQL's rules for nulls. Its `text` is part of an identity: a stored format."""

import datetime
import decimal
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, ClassVar

import attrs
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from planned_fetch.identity.description import canonical
from planned_fetch.sources.tables.names import column_name, joined_names
from planned_fetch.sources.tables.storage import Storage

COMPARISONS = {
    "=": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal",
}  # fmt: skip
_WILDCARDS = {"%": ".*", "_": "."}
_PATTERN = re.compile(r"(?:[^\\]|\\[%_\\])*")
# Python's parser of times drops such digits without a word.
_BELOW_A_MICROSECOND = re.compile(r"[.,]\d{6}0*[1-9]")


class Condition(ABC):
    # Whether `text` decides which rows of any block pass, so that it may be part of a cache key.
    is_named_by_text: ClassVar[bool] = True

    @property
    @abstractmethod
    def columns(self) -> frozenset[str]: ...

    @property
    @abstractmethod
    def text(self) -> str:
        """The same however the condition was spelled, spaced or ordered."""

    @abstractmethod
    def evaluate(self, rows: pa.Table) -> pa.ChunkedArray:
        """True, false or, where a null leaves it unknown, null."""

    def passes(self, rows: pa.Table) -> npt.NDArray[np.bool_]:
        return np.asarray(self.evaluate(rows).fill_null(False), dtype=bool)

    def passes_in(self, storage: Storage, block: int) -> npt.NDArray[np.bool_]:
        return self.passes(storage.decode(block, sorted(self.columns)))


@attrs.frozen
class _Test(Condition):
    column: str
    operator: str
    literals: pa.Array

    @property
    def columns(self) -> frozenset[str]:
        return frozenset([self.column])

    @property
    def text(self) -> str:
        name, values = joined_names([self.column]), self.literals.to_pylist()
        if self.operator == "null":
            return f"{name} is null"
        if self.operator == "in":
            return f"{name} in {canonical(set(values))}"
        return name + (" like " if self.operator == "like" else self.operator) + canonical(values[0])

    def evaluate(self, rows: pa.Table) -> pa.ChunkedArray:
        values = rows.column(self.column)
        if self.operator == "null":
            return values.is_null()
        values = values.cast(self.literals.type)
        if self.operator == "like":
            return _like(values, self.literals[0].as_py())
        if self.operator != "in":
            return pc.call_function(COMPARISONS[self.operator], [values, self.literals[0]])
        if pa.types.is_floating(values.type):
            # A set tells -0.0 from 0.0, and `=` does not.
            values = pc.add(values, pa.scalar(0.0, values.type))
        return pc.if_else(values.is_valid(), pc.is_in(values, self.literals), None)


@attrs.frozen
class Not(Condition):
    negated: Condition

    @property
    def columns(self) -> frozenset[str]:
        return self.negated.columns

    @property
    def text(self) -> str:
        return f"not {self.negated.text}"

    def evaluate(self, rows: pa.Table) -> pa.ChunkedArray:
        return pc.invert(self.negated.evaluate(rows))


@attrs.frozen
class _Junction(Condition):
    word: str
    terms: tuple[Condition, ...]

    @property
    def columns(self) -> frozenset[str]:
        return frozenset().union(*(term.columns for term in self.terms))

    @property
    def text(self) -> str:
        return "(" + f" {self.word} ".join(sorted(term.text for term in self.terms)) + ")"

    def evaluate(self, rows: pa.Table) -> pa.ChunkedArray:
        combine = pc.and_kleene if self.word == "and" else pc.or_kleene
        return reduce(combine, (term.evaluate(rows) for term in self.terms))


def junction(word: str, terms: Iterable[Condition]) -> Condition:
    """The terms joined by "and" or by "or"."""
    flat: list[Condition] = []
    for term in terms:
        flat += term.terms if isinstance(term, _Junction) and term.word == word else [term]
    return flat[0] if len(flat) == 1 else _Junction(word, tuple(flat))


def between(field: pa.Field, low: Any, high: Any, *, negated: bool) -> Condition:
    if negated:
        return junction("or", [compare(field, "<", [low]), compare(field, ">", [high])])
    return junction("and", [compare(field, ">=", [low]), compare(field, "<=", [high])])


def compare(field: pa.Field, operator: str, values: Sequence[Any] = ()) -> Condition:
    """A test of one column. `operator` is one of `COMPARISONS`, "in", "like" or "null"."""
    if operator == "null":
        return _Test(field.name, operator, pa.nulls(0))
    kind = _compared_as(field.type)
    if operator == "like" and kind not in (pa.string(), pa.large_string()):
        raise ValueError(f"where= matches a pattern against {field.name!r}, which is {field.type}, not text.")
    literals = [_literal(value, field, kind) for value in values]
    if operator == "like" and not _PATTERN.fullmatch(literals[0]):
        raise ValueError(
            f"where= matches {field.name!r} against the pattern {literals[0]:.60}, in which a backslash escapes "
            "neither %, _ nor a backslash. Write two for one that stands for itself."
        )
    return _Test(field.name, operator, pa.array(literals, kind))


def field_named(name: Any, schema: pa.Schema) -> pa.Field:
    return schema.field(column_name(name, "where", schema.names))


def _like(values: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    if "\\" not in pattern:
        return pc.match_like(values, pattern)
    # Arrow's shortcuts for a prefix, a suffix and a substring leave the escapes in the text that they look for.
    parts = (_WILDCARDS.get(part) or re.escape(part[-1]) for part in re.findall(r"\\?.", pattern, re.DOTALL))
    return pc.match_substring_regex(values, f"(?s)^{''.join(parts)}$")


def _compared_as(kind: pa.DataType) -> pa.DataType:
    """Wide enough for a bound that the column itself could not hold."""
    if pa.types.is_dictionary(kind):
        return _compared_as(kind.value_type)
    if pa.types.is_integer(kind) and kind != pa.uint64():
        return pa.int64()
    if pa.types.is_float16(kind):
        return pa.float32()
    return pa.decimal128(38, kind.scale) if pa.types.is_decimal128(kind) else kind


def _literal(value: Any, field: pa.Field, kind: pa.DataType) -> Any:
    """`value` as the column would hold it. Only floats are rounded, as they were when written."""
    if value is None:
        raise ValueError(f"where= compares {field.name!r} with NULL, which no row passes. Use IS NULL.")
    if isinstance(value, np.generic):
        value = value.item()
    try:
        wanted = _interpreted(value, kind)
        held = pa.scalar(wanted, kind).as_py()
        if pa.types.is_float16(field.type):
            with np.errstate(over="ignore"):
                held = float(np.float16(held))
        if pa.types.is_floating(kind):
            if not math.isnan(held) and math.isinf(held) == math.isinf(wanted):
                return held + 0.0
        elif held == wanted and isinstance(held, bool) == isinstance(wanted, bool):
            return held
    except (ArithmeticError, TypeError, ValueError, NotImplementedError):
        pass
    raise ValueError(
        f"where= compares {field.name!r} with {str(value)!r:.60}, which is not a value of its type, {field.type}."
    )


def _interpreted(value: Any, kind: pa.DataType) -> Any:
    """Numbers and text as the Python type of the column's values."""
    if isinstance(value, bool):
        return value
    if pa.types.is_floating(kind):
        return float(value)
    if pa.types.is_boolean(kind):
        return {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower(), value)
    if pa.types.is_decimal(kind):
        return decimal.Decimal(str(value))
    if not isinstance(value, str):
        return value
    if pa.types.is_integer(kind):
        return int(value)
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return value.encode()
    if pa.types.is_timestamp(kind):
        return pa.scalar(value).cast(kind).as_py()
    if pa.types.is_date(kind):
        return datetime.date.fromisoformat(value)
    if pa.types.is_time(kind) and not _BELOW_A_MICROSECOND.search(value):
        return datetime.time.fromisoformat(value)
    return value
