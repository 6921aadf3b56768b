"""The text of `where=`: a small part of SQL, in which whatever is unclear is an error."""

import decimal
import re
from typing import Any, NoReturn

import pyarrow as pa

from planned_fetch.sources.tables.filters.conditions import (
    COMPARISONS,
    Condition,
    Not,
    between,
    compare,
    field_named,
    junction,
)

# The last choice takes any stray character, so that the parser meets it and objects.
_TOKEN = re.compile(r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]+`|[<>!]=|<>|[^\s'"`<>!=(),]+|\S""")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_CONSTANTS = {"TRUE": True, "FALSE": False, "NULL": None}


def parse_where(text: str, schema: pa.Schema) -> Condition | None:
    """None for blank text."""
    return _Parser(text, schema).whole() if text.strip() else None


class _Parser:
    def __init__(self, text: str, schema: pa.Schema) -> None:
        self._text = text
        self._schema = schema
        self._tokens: list[str] = [*_TOKEN.findall(text), ""]
        self._position = 0

    def whole(self) -> Condition:
        condition = self._either()
        if self._next:
            self._fail("AND, OR or the end")
        return condition

    def _either(self) -> Condition:
        terms = [self._both()]
        while self._accept("OR"):
            terms.append(self._both())
        return junction("or", terms)

    def _both(self) -> Condition:
        terms = [self._term()]
        while self._accept("AND"):
            terms.append(self._term())
        return junction("and", terms)

    def _term(self) -> Condition:
        if self._accept("NOT"):
            return Not(self._term())
        if self._accept("("):
            condition = self._either()
            self._expect(")")
            return condition
        if not self._next:
            self._fail("a column")
        return self._test(field_named(self._take().strip("`"), self._schema))

    def _test(self, field: pa.Field) -> Condition:
        if self._next in COMPARISONS or self._next == "<>":
            return compare(field, self._take().replace("<>", "!="), [self._value()])
        is_null_test = self._accept("IS")
        negated = self._accept("NOT")
        if is_null_test:
            self._expect("NULL")
            test = compare(field, "null")
        elif self._accept("IN"):
            test = compare(field, "in", self._values())
        elif self._accept("LIKE"):
            test = compare(field, "like", [self._value()])
        elif self._accept("BETWEEN"):
            low = self._value()
            self._expect("AND")
            return between(field, low, self._value(), negated=negated)
        else:
            self._fail("IN, LIKE or BETWEEN" if negated else "a comparison, IS, IN, LIKE or BETWEEN")
        return Not(test) if negated else test

    def _values(self) -> list[Any]:
        self._expect("(")
        values = []
        while not self._accept(")"):
            values.append(self._value())
            if self._next != ")":
                self._expect(",")
        return values

    def _value(self) -> Any:
        token = self._next
        if len(token) > 1 and token[0] in "'\"":
            return self._take()[1:-1].replace(token[0] * 2, token[0])
        if _NUMBER.fullmatch(token):
            self._take()
            return int(token) if token.lstrip("+-").isdigit() else decimal.Decimal(token)
        if token.upper() not in _CONSTANTS:
            self._fail("a number, TRUE, FALSE or quoted text")
        return _CONSTANTS[self._take().upper()]

    @property
    def _next(self) -> str:
        return self._tokens[self._position]

    def _take(self) -> str:
        self._position += 1
        return self._tokens[self._position - 1]

    def _accept(self, word: str) -> bool:
        found = self._next.upper() == word
        self._position += found
        return found

    def _expect(self, word: str) -> None:
        if not self._accept(word):
            self._fail(repr(word))

    def _fail(self, expected: str) -> NoReturn:
        found = repr(self._next) if self._next else "its end"
        raise ValueError(f"where={self._text!r:.200} has {found} where it needs {expected}.")
