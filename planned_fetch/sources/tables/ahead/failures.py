"""Saying that reading ahead has failed, which otherwise shows only as slowness."""

import logging

logger = logging.getLogger("planned_fetch")


class FailureLog:
    """Warns of the first failure. The others are for debugging, since one cause may fail every step."""

    def __init__(self) -> None:
        self._has_warned = False

    def add(self, error: Exception) -> None:
        level, self._has_warned = logging.DEBUG if self._has_warned else logging.WARNING, True
        logger.log(
            level,
            "Reading ahead failed, so those rows are read when a step needs them: %.300r",
            error,
            exc_info=error if logger.isEnabledFor(logging.DEBUG) else None,
        )
