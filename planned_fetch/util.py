"""Small helpers that any module may use: argument checks, messages, caching and index arrays."""

import contextlib
import inspect
import math
import numbers
import operator
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt

MAX_INT64 = 2**63 - 1
_BYTE_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")
_T = TypeVar("_T")
Indices = npt.NDArray[np.int64]


def integer(value: Any, name: str) -> int:
    """`value` as a Python int. NumPy integers pass; floats and bools do not."""
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, not {type(value).__name__} {value!r:.40}.")


def integer_in(value: Any, name: str, low: int, high: int = MAX_INT64) -> int:
    """`value` as a Python int from `low` to `high`, both included."""
    number = integer(value, name)
    if number < low:
        bound = "must not be negative" if low == 0 else f"must be at least {low}"
        raise ValueError(f"{name} {bound}, but it is {number}.")
    if number > high:
        raise ValueError(f"{name} must be at most {high}, but it is {number}.")
    return number


def number_in(value: Any, name: str, low: float, high: float = math.inf) -> float:
    """`value` as a float from `low` to `high`, both included."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} {value!r:.40}.")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, but it is {value}.")
    return float(value)


def flag(value: Any, name: str) -> bool:
    """`value` as a bool. Truthiness is not enough: the string "false" is true."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r:.40}.")
    return bool(value)


def is_chosen(value: str, name: str, choice: str) -> bool:
    """Whether an option that is "raise" by default has its other value."""
    if value not in ("raise", choice):
        raise ValueError(f'{name} must be "raise" or "{choice}", not {value!r}.')
    return value == choice


def require_executor(value: Any, protocol: type) -> None:
    """Raise unless `executor=` is None, or an instance that has what its user needs of it."""
    if value is not None and (isinstance(value, type) or not isinstance(value, protocol)):
        raise TypeError(f"executor must be a RayWorkers(count) or None, not {value!r:.60}.")


def seed_from(value: Any) -> int:
    """`value` as a seed, which has 64 bits."""
    return integer_in(value, "seed", 0, 2**64 - 1)


@contextlib.contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import inside this block into an error that says which extra to install."""
    try:
        yield
    except ImportError as error:
        cause = error
        # One extra may take in another, whose advice would then be only half of it.
        while isinstance(cause.__cause__, ImportError):
            cause = cause.__cause__
        kind = ModuleNotFoundError if isinstance(error, ModuleNotFoundError) else ImportError
        message = f"{purpose} needs the extra `{extra}` ({cause}): pip install 'planned-fetch[{extra}]'"
        raise kind(message, name=error.name) from cause


def warn(message: str) -> None:
    """Give a `UserWarning` at the first line outside this package, however deep in it the caller is."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def permanent(error: OSError) -> OSError:
    """Mark an error, so that nothing tries again because of it, whatever its type and causes."""
    vars(error)["is_permanent"] = True
    return error


def is_permanent(error: BaseException) -> bool:
    """Whether `permanent` has marked the error."""
    return getattr(error, "is_permanent", False) is True


def size_text(size_bytes: float) -> str:
    """A number of bytes for a message, such as "1.5 MiB"."""
    power = min(max(int(size_bytes).bit_length() - 1, 0) // 10, len(_BYTE_UNITS) - 1)
    return f"{size_bytes / 1024**power:.4g} {_BYTE_UNITS[power]}"


def error_text(error: BaseException) -> str:
    """An error in one line, without the traceback that a worker's error carries."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


class lazy(Generic[_T]):
    """`functools.cached_property` as it is from Python 3.12 on, and on a slotted attrs class.

    Before that, all instances share a lock, which a worker would wait for forever if it was held at the fork.
    """

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


class LruCache:
    """The most recently used results of a pure computation. It has no lock, so threads and forks are safe.

    A pickled copy is empty, unless `is_pickled` says that the results cost more to compute than to send.
    """

    def __init__(self, limit: int, is_pickled: bool = False, results: dict[Hashable, Any] | None = None) -> None:
        self._limit, self._is_pickled = limit, is_pickled
        # The least recently used comes first. It is replaced and never changed, so no thread misses what it holds.
        self._results = results or {}

    def __reduce__(self) -> tuple[Any, ...]:
        return LruCache, (self._limit, self._is_pickled, self._results if self._is_pickled else None)

    def get(self, key: Hashable, compute: Callable[..., _T], *arguments: Any) -> _T:
        results = self._results
        result: _T | None = results.get(key)
        if result is None:
            result = compute(*arguments)
        elif next(reversed(results)) == key:
            return result
        updated = dict(self._results)
        updated.pop(key, None)
        if len(updated) >= self._limit:
            del updated[next(iter(updated))]
        self._results = updated | {key: result}
        return result


# A thread waits for one holder of a lock for this share of the timeout, and for all its holders for twice as long.
_SHARE_OF_TIMEOUT = 1 / 3

ShowWait = Callable[[], contextlib.AbstractContextManager[object]]


class _ThisThread(threading.local):
    """What `report_waits` was last told on each thread."""

    timeout_s: float | None = None
    show_wait: ShowWait | None = None


_this_thread = _ThisThread()


def report_waits(show_wait: ShowWait | None, timeout_s: float | None) -> None:
    """Have this thread's waits for a cache run inside `show_wait()`, and end sooner than `timeout_s`.

    That is how a loader tells such a wait from a stuck sample, without knowing the cache.
    """
    _this_thread.show_wait, _this_thread.timeout_s = show_wait, timeout_s


@contextlib.contextmanager
def waiting(limit_s: float) -> Iterator[float]:
    """Mark a wait for another thread or process. Yields `limit_s`, or less if this thread's loader has a timeout."""
    show_wait, timeout_s = _this_thread.show_wait, _this_thread.timeout_s
    with show_wait() if show_wait else contextlib.nullcontext():
        yield min(limit_s, _SHARE_OF_TIMEOUT * timeout_s) if timeout_s else limit_s


def concatenated_ranges(starts: Indices, counts: Indices) -> Indices:
    """`range(start, start + count)` for each pair, one after another."""
    offsets: Indices = np.repeat(starts - (counts.cumsum() - counts), counts)
    return offsets + np.arange(len(offsets))


def as_array(positions: range) -> Indices:
    """A range as an array."""
    # np.arange sizes its result in floats, which go wrong past 2**53.
    return np.arange(len(positions), dtype=np.int64) * positions.step + positions.start


def distinct(values: Indices) -> Indices:
    """Return a new, flat array of the values, ascending and each once. `np.unique` takes many times as long."""
    if values.ndim == 1 and (values[1:] > values[:-1]).all():
        return values.copy()
    ordered = np.sort(values, axis=None)
    is_new = np.ones(len(ordered), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_new]


class _CurrentSample(threading.local):
    """What `rng()` gives on each thread."""

    # The seed until rng() is first called: most samples never pay for a generator.
    randomness: int | np.random.Generator | None = None


current_sample = _CurrentSample()


def rng() -> np.random.Generator:
    """The generator of the sample being loaded, for use in a dataset, a transform or a `collate_fn`.

    Its stream depends only on the seed and the sample's key. Outside a loader, as in `dataset[0]`, it is a
    fresh, unseeded generator.
    """
    randomness = current_sample.randomness
    if isinstance(randomness, int):
        randomness = current_sample.randomness = np.random.Generator(np.random.PCG64(randomness))
    return np.random.default_rng() if randomness is None else randomness
