"""From the errors of obstore and boto3 to ours.

obstore has classes for the statuses 401, 403, 404 and 412. Any other status, a lost connection and
an error from a credential provider are all a `GenericError` that holds only text. So this module,
and no other, reads its words. A fault whose words it does not know is reported, and not retried.
"""

import re
from typing import NamedTuple

from chunkdata.errors import describe_failure
from chunkdata.storage.files import StorageError, changed
from chunkdata.storage.retries import PassingFault, may_pass
from chunkdata.storage.stores import Refused, brief

_STATUS = re.compile(r"status code: (\d+)")
_BROKEN = re.compile(r"HTTP error|(Connection\w*|Timeout|Transport|Streaming|IncompleteRead)Error:")
_UNREACHED = re.compile(r"ConnectError|EndpointConnectionError")
_LASTING = re.compile(r"InvalidCertificate|builder error|following redirect")
_NO_RANGES = re.compile(r"non-partial response|Range request not|(Length|ETag) Header missing")

# The first that fits the status or the server's words. It decides only the advice.
_REMEDIES = {
    r"(?i)expired": "Renew the credentials, or give a credential_provider that renews them.",
    r"\b40[13] |/token|credential": (
        "Check the credentials and their permissions. For a public bucket, pass "
        'storage_options={"skip_signature": True}.'
    ),
    r"(?i)redirect|region": 'Give the bucket\'s region, as in storage_options={"region": ...}.',
    r"\b404 |not found": "Check that it exists.",
    r"(?i)range": "The server must answer range requests. If it cannot, download the file.",
    "InvalidCertificate": "To trust it, give root_certificate in storage_options' client_options.",
    "": "Check the network and the endpoint.",
}


class OddKey(Refused):
    """obstore neither asks for nor lists a key with "//" or a control character."""


class Missing(StorageError):
    """Status 404."""


class PastTheEnd(StorageError):
    """Status 416."""


class NoRanges(StorageError):
    """The server sent a whole object, or did not say how long it is."""


class Request(NamedTuple):
    url: str
    key: str
    action: str  # such as "read" or "listed"

    def failed(self, cause: str) -> str:
        return f"{self.url} cannot be {self.action}: {cause}"


def from_obstore(error: Exception, request: Request) -> Exception:
    from obstore import exceptions

    if isinstance(error, exceptions.PreconditionError):
        return changed(request.url)
    cause = cause_of(error)
    if isinstance(error, exceptions.InvalidPathError) or "Could not parse path" in cause:
        return OddKey(f"{request.failed(cause)}. Rename it.")
    statuses = {
        exceptions.UnauthenticatedError: 401,
        exceptions.PermissionDeniedError: 403,
        FileNotFoundError: 404,
    }
    if status := statuses.get(type(error)):
        return _answered(request, cause, status)
    if match := _STATUS.search(str(error)):
        return _answered(request, cause, int(match[1]))
    if _BROKEN.search(cause) and not _LASTING.search(cause):
        return _passing(request, cause, 0, reached=not _UNREACHED.search(cause))
    if _NO_RANGES.search(cause):
        return NoRanges(
            f"{request.failed(cause)}. The server must answer range requests. If the file is "
            "stored with Content-Encoding: gzip, remove that from its metadata. Or else download "
            "the file."
        )
    return _lasting(request, cause, 0)


def from_boto3(error: Exception, request: Request) -> Exception:
    from botocore import exceptions

    cause = brief(describe_failure(error))
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return _answered(request, cause, status)
    broken = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
    if isinstance(error, broken) and not isinstance(error, exceptions.SSLError):
        reached = not isinstance(error, exceptions.EndpointConnectionError)
        return _passing(request, cause, 0, reached)
    return _lasting(request, cause, 0)


def cause_of(error: Exception) -> str:
    """obstore follows a summary with a long dump, which alone says why a connection failed."""
    summary, _, dump = str(error).partition("Debug source:")
    reasons = re.findall(
        r'message: "(.*?)"|(InvalidCertificate|dns error|TimedOut|ConnectError)', dump
    )
    return brief(": ".join([summary.strip(), *dict.fromkeys(map("".join, reasons))]))


def _answered(request: Request, cause: str, status: int) -> Exception:
    if may_pass(status):
        return _passing(request, cause, status, reached=True)
    return _lasting(request, cause, status)


def _passing(request: Request, cause: str, status: int, reached: bool) -> PassingFault:
    # With no credentials, obstore asks for the machine's role.
    if "/token" in _words(request, cause):
        remedy = _remedy(request, cause, status).rstrip(".")
        return PassingFault(f"{request.failed(cause)}. {remedy}", reached=bool(status))
    return PassingFault(request.failed(cause), reached)


def _lasting(request: Request, cause: str, status: int) -> StorageError:
    kind = {403: Refused, 404: Missing, 416: PastTheEnd}.get(status, StorageError)
    return kind(f"{request.failed(cause)}. {_remedy(request, cause, status)}")


def _remedy(request: Request, cause: str, status: int) -> str:
    words = f"{status} {_words(request, cause)}"
    return next(text for sign, text in _REMEDIES.items() if re.search(sign, words))


def _words(request: Request, cause: str) -> str:
    """Without the object's URL, whose names say nothing about the fault."""
    return re.sub(rf"\S*{re.escape(request.key)}\S*", "", cause) if request.key else cause
