"""Buckets and web servers through obstore, which signs and sends the requests."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar, cast
from urllib.parse import unquote, urlsplit

from chunkdata.errors import require
from chunkdata.reporting import printable
from chunkdata.storage.concurrency import fork_safe, per_process
from chunkdata.storage.files import StorageError, changed
from chunkdata.storage.stores import Entry, PassingFault, Refused, Retries, Store, brief, may_pass

Method = TypeVar("Method", bound=Callable[..., Any])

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
# obstore's own limit, 30 s for a whole request, fails large reads on a slow link. Silence is a
# better sign of a stall.
_TIMEOUTS = {"timeout": "1h", "read_timeout": "30s"}
# These go on from the byte that a cut reply had reached. Longer waits are left to `Retries`, whose
# requests are signed afresh.
_CLIENT_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=30)}
_BROKEN = re.compile(r"HTTP error|(Connection\w*|Timeout|Streaming|IncompleteRead)Error:")
_UNREACHED = re.compile(r"ConnectError|EndpointConnectionError")
_LASTING = re.compile(r"InvalidCertificate|builder error|following redirect")
_ENDPOINT_VARIABLES = ("AZURE_STORAGE_ENDPOINT", "GOOGLE_BASE_URL")


class OddKey(Refused):
    """obstore neither asks for nor lists a key with "//" or a control character."""


def _retried(method: Method) -> Method:
    @functools.wraps(method)
    def call(bucket: Store, *arguments: Any, **options: Any) -> Any:
        # `call` is what pickles under the method's name.
        job = functools.partial(_call_wrapped, call, bucket, *arguments, **options)
        return bucket.retries.run(functools.partial(fork_safe, job))

    return cast(Method, call)


def _call_wrapped(wrapper: Any, *arguments: Any, **options: Any) -> Any:
    return wrapper.__wrapped__(*arguments, **options)


class Bucket(Store):
    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        config = options.get("retry_config") or {}
        super().__init__(root, config)
        if "max_retries" in config:  # obstore then makes all of them
            self.retries = Retries({"max_retries": 0})
        self._options = dict(options)

    def identity(self, key: str) -> str:
        return f"{self.url(key)} {self._options.get('endpoint', '')}"

    @_retried
    def stat(self, key: str) -> Entry | None:
        with self._asking(key) as client, suppress(FileNotFoundError):
            return self._entry(key, client.head(key))
        return None

    @_retried
    def scan(self, folder: str, recursive: bool) -> tuple[list[Entry], list[str]]:
        with self._asking(folder, "listed") as client:
            if recursive:
                objects, folders = client.list(folder or None).collect(), []
            else:
                level = client.list_with_delimiter(folder or None)
                objects, folders = level["objects"], list(level["common_prefixes"])
        entries = [self._entry(meta["path"], meta) for meta in objects]
        return self._without_markers(entries, {folder[:-1], *folders}), folders

    def _without_markers(self, entries: list[Entry], folders: set[str]) -> list[Entry]:
        """Consoles and mounts mark a folder with an empty object, and obstore drops its slash."""
        folders = folders | {
            key[: slash.start()] for key, _, _ in entries for slash in re.finditer("/", key)
        }

        def is_marker(key: str) -> bool:
            name = key.rpartition("/")[2]
            if key in folders or name.endswith("_$folder$"):
                return True
            return "." not in name and not name.startswith("_") and self.stat(key) is None

        return [entry for entry in entries if entry.size or not is_marker(entry.key)]

    @_retried
    def read(self, entry: Entry, start: int, stop: int) -> bytes:
        with self._asking(entry.key) as client:
            reply = client.get(entry.key, options={"range": (start, stop), **self._only(entry)})
            # Not every server honours the condition.
            if self._entry(entry.key, reply.meta) != entry:
                raise changed(self.url(entry.key))
            return bytes(reply.bytes())

    @_retried
    def get(self, key: str) -> bytes | None:
        with self._asking(key) as client, suppress(FileNotFoundError):
            return bytes(client.get(key).bytes())
        return None

    @_retried
    def put(self, key: str, content: bytes) -> None:
        with self._asking(key, "written") as client:
            client.put(key, content)

    @_retried
    def delete(self, key: str) -> None:
        with self._asking(key, "deleted") as client, suppress(FileNotFoundError):
            client.delete(key)

    def _entry(self, key: str, meta: Mapping[str, Any]) -> Entry:
        # Azure quotes an ETag in a reply, but not in a listing.
        return Entry(key, meta["size"], (meta["e_tag"] or "").strip('"'))

    def _only(self, entry: Entry) -> dict[str, str]:
        return {"if_match": f'"{entry.version}"'} if entry.version else {}

    def _settings(self) -> dict[str, Any]:
        settings = dict(self._options)
        return settings | dict(settings.pop("config", {}))

    def _connect(self, stores: Any, settings: dict[str, Any]) -> Any:
        return stores.from_url(self.root, **settings)

    @contextmanager
    def _asking(self, key: str, action: str = "read") -> Iterator[Any]:
        """The client, with its errors turned into ours."""
        obstore = require("obstore", "cloud", printable(self.url(key)))
        errors = obstore.exceptions
        try:
            client = per_process(
                self.token,
                lambda: self._connect(obstore.store, _with_defaults(self.root, self._settings())),
            )
        except (errors.BaseError, TypeError, ValueError) as error:
            raise StorageError(
                f"{self.url(key)} cannot be opened: {_cause(error)}. Check the URL, and that "
                "storage_options holds only settings of obstore."
            ) from None
        try:
            if key.startswith("/"):  # obstore would drop the slash
                raise errors.InvalidPathError("its key starts with a slash")
            yield client
        except errors.PreconditionError:
            raise changed(self.url(key)) from None
        except (errors.BaseError, OSError, ValueError) as error:
            cause = _cause(error)
            if isinstance(error, errors.InvalidPathError) or "Could not parse path" in cause:
                raise OddKey(f"{self.url(key)} cannot be {action}: {cause}. Rename it.") from None
            match = re.search(r"status code: (\d+)", str(error))
            status = 403 if isinstance(error, errors.PermissionDeniedError) else match and match[1]
            raise self._failure(key, action, cause, int(status or 0)) from None

    def _failure(self, key: str, action: str, cause: str, status: int) -> Exception:
        """The clients have no classes for most faults, so this goes by their words."""
        key = key.rstrip("/")
        message = f"{self.url(key)} cannot be {action}: {cause}"
        # The names in a URL say nothing about the fault.
        words = re.sub(r"\S*" + re.escape(key) + r"\S*", "", cause) if key else cause
        remedy = next(text for sign, text in _REMEDIES.items() if re.search(sign, words))
        if may_pass(status) or (
            not status and _BROKEN.search(cause) and not _LASTING.search(cause)
        ):
            if "/token" in words:  # With no credentials, obstore asks for the machine's role.
                return PassingFault(f"{message}. {remedy[:-1]}", reached=bool(status))
            return PassingFault(message, reached=not _UNREACHED.search(cause))
        return (Refused if status == 403 else StorageError)(f"{message}. {remedy}")


def _with_defaults(root: str, settings: dict[str, Any]) -> dict[str, Any]:
    endpoints = [root, settings.get("endpoint"), settings.get("base_url")]
    endpoints += map(os.environ.get, _ENDPOINT_VARIABLES)
    plain = any(str(endpoint).startswith("http://") for endpoint in endpoints)
    defaults = {**_TIMEOUTS, "allow_http": settings.pop("allow_http", plain)}
    settings["client_options"] = {**defaults, **settings.get("client_options", {})}
    if "max_retries" not in (settings.get("retry_config") or {}):
        settings["retry_config"] = dict(_CLIENT_RETRIES)
    return settings


def _cause(error: Exception) -> str:
    """obstore follows a summary with a long dump, which alone says why a connection failed."""
    summary, _, dump = str(error).partition("Debug source:")
    reasons = re.findall(
        r'message: "(.*?)"|(InvalidCertificate|dns error|TimedOut|ConnectError)', dump
    )
    return brief(": ".join([summary.strip(), *dict.fromkeys(map("".join, reasons))]))


def split_web_url(url: str) -> tuple[str, str]:
    """The root and the key. A URL that obstore could not put together again is a root alone."""
    parts = urlsplit(url)
    if parts.query or "//" in parts.path or "%2f" in parts.path.lower():
        return url, ""
    return f"{parts.scheme}://{parts.netloc}", unquote(parts.path).strip("/")


class Site(Bucket):
    """A web server that answers range requests."""

    can_list = False

    def url(self, key: str) -> str:
        parts = urlsplit(self.root)
        path = f"/{key}" if key else unquote(parts.path)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"

    def identity(self, key: str) -> str:
        return f"{self.root} {key}"

    @_retried
    def stat(self, key: str) -> Entry | None:
        # A signed URL allows GET only, and this also shows whether ranges work.
        with self._asking(key) as client, suppress(FileNotFoundError):
            try:
                return self._entry(key, client.get(key, options={"range": (0, 1)}).meta)
            except Exception as error:  # obstore has no class for these
                unsatisfiable = "416 Range" in str(error) or "Range request" in str(error)
                if not unsatisfiable or (meta := client.head(key))["size"]:
                    raise
                return self._entry(key, meta)
        return None

    def scan(self, folder: str, recursive: bool) -> tuple[list[Entry], list[str]]:
        raise StorageError(
            f"No file is at {self.url(folder[:-1])}. Check the URL. A web server cannot be listed, "
            "so give the URL of each file rather than a folder or glob."
        )

    def _entry(self, key: str, meta: Mapping[str, Any]) -> Entry:
        modified = int(meta["last_modified"].timestamp())  # 0 where the server does not say
        return Entry(key, meta["size"], meta["e_tag"] or (str(modified) if modified else ""))

    def _only(self, entry: Entry) -> dict[str, str]:
        # If-Match never matches a weak ETag, so only the reply's version is compared.
        return {}

    def _connect(self, stores: Any, settings: dict[str, Any]) -> Any:
        if headers := settings.pop("headers", None):
            settings["client_options"]["default_headers"] = dict(headers)
        # `from_url` would take some hosts for buckets, and look for credentials.
        return stores.HTTPStore(self.root, **settings)
