"""From the errors of huggingface_hub and of its HTTP library to ours."""

import re
import ssl
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from huggingface_hub import errors

from chunkdata.errors import describe_failure
from chunkdata.storage.files import StorageError
from chunkdata.storage.retries import PassingFault, RateLimited, may_pass
from chunkdata.storage.stores import brief

# Its releases use requests, httpx or httpx2, and derive this class from theirs.
_http = sys.modules[errors.HfHubHTTPError.__bases__[0].__module__]
if _http.__name__ == "requests.exceptions":
    _BROKEN, _UNREACHED = _http.RequestException, _http.ConnectionError
else:
    _BROKEN = _http.TransportError
    _UNREACHED = _http.ConnectError, _http.ConnectTimeout, _http.ProxyError


class NotFound(StorageError):
    """The repository answered that it has no such file or folder."""


@contextmanager
def asking(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # They have no common base.
        message = f"{subject} cannot be read: {brief(describe_failure(error))}"
        if (reply := getattr(error, "response", None)) is not None:
            if may_pass(reply.status_code):
                wait = _wait(reply)
                fault = RateLimited if wait and reply.status_code == 429 else PassingFault
                raise fault(message, wait=wait) from None
            lacks_more = isinstance(
                error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError
            )
            if reply.status_code == 404 and not lacks_more:
                raise NotFound(f"{message}. Check the name.") from None
        elif isinstance(error, _BROKEN) and not _is_untrusted(error):
            raise PassingFault(message, reached=not isinstance(error, _UNREACHED)) from None
        raise StorageError(
            f"{message}. Check the name and the network. A private or gated repository needs "
            "HF_TOKEN."
        ) from None


def _is_untrusted(error: BaseException | None) -> bool:
    """The libraries report a bad certificate as a failed connection, with the reason behind it."""
    seen = set()  # `download` raises a cause again, which may close a loop.
    while error and error not in seen and not isinstance(error, ssl.SSLCertVerificationError):
        seen.add(error)
        error = error.__cause__ or error.__context__
    return isinstance(error, ssl.SSLCertVerificationError)


def _wait(reply: Any) -> float:
    """The seconds until a used-up ration of calls is renewed."""
    limits = re.findall(r"\br=0\s*;\s*t=(\d+)", reply.headers.get("RateLimit", ""))
    after = reply.headers.get("Retry-After", "")
    if after.isdecimal():
        limits.append(after)
    elif date := parsedate_tz(after):
        limits.append(mktime_tz(date) - time.time())
    return max([0, *map(float, limits)])
