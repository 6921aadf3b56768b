"""What a failed request means. Arrow reports them all as a plain `OSError`, so only the text tells them apart."""

import contextlib
import re
from collections.abc import Iterator

_CODE = re.compile(r"AWS Error ([A-Z_]+(?: \(HTTP status \d+\))?)")
_MISSING = re.compile(r"NO_SUCH_(KEY|BUCKET)|RESOURCE_NOT_FOUND|status 404")
# 408 and 429 ask for another try.
_REFUSED = re.compile(r"ACCESS|SIGNATURE|TOKEN|AUTHENTICATION|CLIENT|status (?!408|429)[34]")


def is_past_the_end(error: OSError) -> bool:
    return "status 416" in _code_of(error)


def lasting_fault(path: str, error: OSError) -> OSError | None:
    """None if another try may succeed. A server's own words are left out, since they may quote the credentials."""
    code = _code_of(error)
    if isinstance(error, FileNotFoundError) or _MISSING.search(code):
        return FileNotFoundError(f"There is no {'bucket for' if 'BUCKET' in code else 'object at'} {path}")
    if isinstance(error, PermissionError) or _REFUSED.search(code):
        return _refusal(path, code)
    return None


@contextlib.contextmanager
def naming_refusals(path: str) -> Iterator[None]:
    """For the requests of another library, which may wrap their errors in its own."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            if _REFUSED.search(code := _code_of(cause)) and not _MISSING.search(code):
                raise _refusal(path, code) from None
            cause = cause.__cause__ or cause.__context__
        raise


def _refusal(path: str, code: str) -> PermissionError:
    return PermissionError(
        f"The server refused to read {path} ({code or 'permission denied'}). Check that the credentials are "
        "right, have not expired and may read it, and that the region and the endpoint are the bucket's."
    )


def _code_of(error: BaseException) -> str:
    found = _CODE.search(str(error))
    return found[1] if found else ""
