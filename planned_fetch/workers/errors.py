"""The error that a user sees when a sample could not be had."""

from planned_fetch.planning.keys import SampleKey


class FetchError(RuntimeError):
    """A sample could not be had. The loader has not moved, so its checkpoint still points at `step`.

    `key` is None when no one sample is to blame, and `step` is None for keys fetched outside the plan.
    """

    def __init__(self, message: str, key: SampleKey | None = None, step: int | None = None) -> None:
        super().__init__(message)
        self.key = key
        self.step = step
