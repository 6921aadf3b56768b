"""Finding a loader's state in whatever was saved around it."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from planned_fetch.checkpoint.state import KEY_IN_TRAINER, KEYS, Checkpoint, CheckpointMismatch
from planned_fetch.cli.containers import MAX_CONTAINERS, content_of
from planned_fetch.cli.output import Refusal

_MAX_DEPTH = 32
_CONTAINERS = (dict, list, tuple)

_Place = tuple[Any, ...]


@attrs.frozen
class Saved:
    checkpoint: Checkpoint
    # The keys that lead to it, joined by dots.
    key: str

    @classmethod
    def read(cls, path: Path, key: str | None) -> "Saved":
        try:
            key, state = _chosen(list(_candidates(content_of(path))), key)
            checkpoint = Checkpoint.from_state(state)
            # Parsed here, so that a damaged one is refused with the file's name.
            _ = checkpoint.history
        except CheckpointMismatch as error:
            raise Refusal(f"{path}: {error}") from None
        except ValueError as error:
            raise Refusal(f"{path} {error}") from None
        return cls(checkpoint, key)


def _candidates(content: Any) -> Iterator[tuple[_Place, dict[str, Any]]]:
    """Every dict that has most of a state's keys, with only those. A pickle's containers may hold themselves."""
    waiting: list[tuple[_Place, Any]] = [((), content)]
    seen = set()
    while waiting:
        place, value = waiting.pop()
        if id(value) in seen or not isinstance(value, _CONTAINERS):
            continue
        seen.add(id(value))
        if len(place) > _MAX_DEPTH:
            raise ValueError(f"is nested more than {_MAX_DEPTH} levels deep.")
        if len(seen) + len(waiting) > MAX_CONTAINERS:
            raise ValueError("has over 2**20 lists and dicts. Save the loader's state in a file of its own.")
        if isinstance(value, dict) and len(own := {name: value[name] for name in KEYS if name in value}) > 3:
            yield place, own
        members = value.items() if isinstance(value, dict) else enumerate(value)
        inner = (((*place, name), member) for name, member in members if isinstance(member, _CONTAINERS))
        waiting.extend(itertools.islice(inner, MAX_CONTAINERS + 1))


def _chosen(candidates: list[tuple[_Place, dict[str, Any]]], key: str | None) -> tuple[str, dict[str, Any]]:
    # A trainer's own settings may have these names too, but hardly all six.
    candidates = [each for each in candidates if len(each[1]) == len(KEYS)] or [
        each for each in candidates if any("=" in own for own in each[1].values() if isinstance(own, str))
    ]
    if not candidates:
        raise ValueError(f"holds no loader's state, which is a dict with the keys {', '.join(KEYS)}.")
    if key is None:
        # Lightning keeps another state too, which may be ahead of the model.
        candidates = [each for each in candidates if KEY_IN_TRAINER in each[0]] or candidates
    states = sorted(((_dotted(place), state) for place, state in candidates), key=lambda each: each[0])
    listing = ", ".join(repr(name) for name, _ in states[:8])
    if not (matching := [each for each in states if key in (None, each[0])]):
        raise ValueError(f"has no state under the key {key!r}, but under {listing}.")
    if len(matching) > 1 and len({Checkpoint.from_state(state) for _, state in matching}) > 1:
        raise ValueError(f"holds {len(matching)} states, under {listing}. Choose one with --key.")
    return matching[0]


def _dotted(place: _Place) -> str:
    return ".".join(str(name) if isinstance(name, str | int) else "?" for name in place)
