"""A progress bar on stderr, if that is a terminal."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

_Item = TypeVar("_Item")


def tracked(items: Sequence[_Item], description: str, *, is_quick: bool = True) -> Iterable[_Item]:
    """The bar of slow items is drawn after each, with no thread: they may fork, or be timed."""
    console = Console(stderr=True)
    return track(
        items, description, console=console, transient=True, auto_refresh=is_quick, disable=not console.is_terminal
    )
