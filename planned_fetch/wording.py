"""How messages put what several parts of the package have to say."""

import contextlib
from collections.abc import Iterator

_BYTE_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")


@contextlib.contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Goes around imports. If a library is missing, or is too old to have a name, the error says what to install."""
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


def size_text(size_bytes: float) -> str:
    power = min(max(int(size_bytes).bit_length() - 1, 0) // 10, len(_BYTE_UNITS) - 1)
    return f"{size_bytes / 1024**power:.4g} {_BYTE_UNITS[power]}"


def error_text(error: BaseException) -> str:
    """In one line, without the traceback that a worker's error carries."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
