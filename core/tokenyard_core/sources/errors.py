"""Why a download failed, in a word that becomes a condition's reason."""

import contextlib
import errno
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from enum import StrEnum

from tokenyard_core.printable import printable

_MAX_MESSAGE_CHARS = 600
_UNSTATED_WAIT_S = 10.0


class Reason(StrEnum):
    DISK_FULL = "DiskFull"
    ACCESS_DENIED = "AccessDenied"
    NOT_FOUND = "NotFound"
    CORRUPT = "Corrupt"
    UNREACHABLE = "Unreachable"
    INVALID = "Invalid"


class FetchError(Exception):
    """Its text is one line, without the parts of a URL that can hold a secret."""

    def __init__(self, reason: Reason, message: str, retry_after_s: float | None = None) -> None:
        message = re.sub(r"(://[^\s?]*)\?\S*", r"\1", message)
        message = re.sub(r"://[^\s/]*@", "://", message)
        message = printable(message[:_MAX_MESSAGE_CHARS])
        super().__init__(f"{reason}: {message}")
        self.reason = reason
        self.retry_after_s = retry_after_s
        """How long a source that limits its rate has asked to be left alone."""


class NoSuchRevisionError(FetchError):
    def __init__(self, repository: str, revision: str | None) -> None:
        super().__init__(Reason.NOT_FOUND, f"{repository} has no revision {revision}")


def from_status(
    status: int, what: str, access_advice: str, headers: Mapping[str, str] | None = None
) -> FetchError:
    """`headers` are the reply's, and must ignore letter case."""
    if headers and (status == 429 or (status == 503 and "Retry-After" in headers)):
        wait_s = max(_asked_wait_s(headers), 1.0)
        message = f"{what} is rate-limited ({status}), and asks for a wait of {wait_s:.0f} s"
        return FetchError(Reason.UNREACHABLE, message, wait_s)
    if status in (401, 403):
        return FetchError(Reason.ACCESS_DENIED, f"{what} was refused ({status}): {access_advice}")
    if status in (404, 410):
        return FetchError(Reason.NOT_FOUND, f"{what} does not exist: check the source")
    passing = status >= 500 or status in (408, 429)
    reason = Reason.UNREACHABLE if passing else Reason.INVALID
    return FetchError(reason, f"{what} was answered with HTTP status {status}")


def _asked_wait_s(headers: Mapping[str, str]) -> float:
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", after):
        return float(after)
    with contextlib.suppress(ValueError, OverflowError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    # The Hub's own header, such as `"api";r=0;t=55`: none remain, for 55 seconds.
    reset = re.search(r"\br=0\s*;\s*t=([0-9]{1,9})", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else _UNSTATED_WAIT_S


def from_os_error(error: OSError) -> FetchError:
    message = f"{error.filename or 'the cache'}: {error.strerror or error}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return FetchError(Reason.DISK_FULL, f"{message}; free some space, or use a larger volume")
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return FetchError(Reason.ACCESS_DENIED, f"{message}; check its owner and its mount")
    return FetchError(Reason.NOT_FOUND if error.errno == errno.ENOENT else Reason.INVALID, message)
