"""Named values as one short line of text: the `dataset` and `plan` strings of a checkpoint.

Everything here is a stored format.
"""

import datetime
import decimal
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

# Other values are stored as digests. That bounds the size, needs no escaping, and keeps paths out.
_READABLE = re.compile(r"[A-Za-z0-9_.,:+*()\[\]<>!=' #-]{0,28}")
_FIELD = re.compile(rf"([a-z0-9_]+)=({_READABLE.pattern})")


def digest(data: str | bytes) -> str:
    """A 64-bit stand-in for a bulky value."""
    raw = data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data
    return "#" + hashlib.sha256(raw).hexdigest()[:16]


def canonical(value: Any) -> str:
    """The same text for equal plain data, in every process. Other objects are a `TypeError`."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float):
        return json.dumps(value)
    if isinstance(value, str):
        return "'" + json.dumps(value)[1:-1].replace("'", "\\'") + "'"
    if isinstance(value, bytes | bytearray):
        return digest(bytes(value))
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time | datetime.timedelta | Description):
        return f"({value})"
    if isinstance(value, Mapping):
        return "(" + ",".join(sorted(f"{canonical(k)}:{canonical(v)}" for k, v in value.items())) + ")"
    if isinstance(value, set | frozenset):
        return "(" + ",".join(sorted(map(canonical, value))) + ")"
    if isinstance(value, list | tuple | range):
        return "[" + ",".join(map(canonical, value)) + "]"
    raise TypeError(f"An identity is made of strings, numbers, lists and dicts, not {type(value).__name__}.")


def canonical_integers(values: Any) -> str:
    """Short text for a sequence of integers, the same for a list, an array and a range."""
    if not isinstance(values, range):
        array = np.asarray(values, dtype="<i8")
        gaps = np.diff(array)
        if len(array) < 3:
            return ",".join(map(str, array.tolist()))
        if gaps[0] == 0 or (gaps != gaps[0]).any():
            return digest(array.tobytes())
        values = range(int(array[0]), int(array[-1]) + int(gaps[0]), int(gaps[0]))
    if len(values) < 3:
        return ",".join(map(str, values))
    return f"{values[0]}..{values[-1]}" + ("" if values.step == 1 else f"+{values.step}")


@attrs.frozen(repr=False)
class Description:
    """Fields written as `name=value;name=value`, sorted by name."""

    fields: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, **fields: str | int | None) -> "Description":
        return cls().including(**fields)

    @classmethod
    def parse(cls, text: str) -> "Description":
        """The inverse of `str()`. Anything else is a `ValueError`."""
        matches = [_FIELD.fullmatch(part) for part in text.split(";")]
        fields = {match[1]: match[2] for match in matches if match}
        if len(fields) != len(matches):
            raise ValueError(f"{text!r:.80} is not a list of name=value fields")
        return cls(tuple(sorted(fields.items())))

    def including(self, **fields: str | int | None) -> "Description":
        """With these fields too. None is left out, so a new setting at its default changes nothing."""
        texts = {name: str(value) for name, value in fields.items() if value is not None}
        short = {name: text if _READABLE.fullmatch(text) else digest(text) for name, text in texts.items()}
        return Description(tuple(sorted((dict(self.fields) | short).items())))

    def get(self, name: str) -> str | None:
        return dict(self.fields).get(name)

    def differences(self, other: "Description") -> dict[str, tuple[str | None, str | None]]:
        """For each field that differs, its value here and in `other`."""
        names = sorted({name for name, _ in set(self.fields) ^ set(other.fields)})
        return {name: (self.get(name), other.get(name)) for name in names}

    def __str__(self) -> str:
        return ";".join(f"{name}={value}" for name, value in self.fields)

    def __repr__(self) -> str:
        return f"<{self}>"
