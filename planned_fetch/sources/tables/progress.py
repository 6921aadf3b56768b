"""Saying how far the opening of a dataset has come, once that has taken long."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

_logger = logging.getLogger("planned_fetch")
_INTERVAL_S = 10.0


def with_progress(
    items: Iterable[Item], what: str, total: int, size: Callable[[Item], int] = lambda _: 1
) -> Iterator[Item]:
    """`what` has a place for how many are done out of `total`. Warnings, since those show with no set-up."""
    started = reported = time.monotonic()
    done = 0
    for item in items:
        done += size(item)
        if (now := time.monotonic()) - reported >= _INTERVAL_S and 0 < done < total:
            left_s = (now - started) * (total - done) / done
            _logger.warning("%s, about %.0f s to go.", what.format(f"{done:,} of {total:,}"), left_s)
            reported = now
        yield item
