"""Buckets and web servers through obstore, which signs and sends the requests."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

from chunkdata.errors import require
from chunkdata.reporting import printable
from chunkdata.storage.clients import SMALL_UPLOAD_BYTES, Use, hidden, with_defaults
from chunkdata.storage.concurrency import fork_safe, per_process
from chunkdata.storage.encodings import check_encoding
from chunkdata.storage.files import StorageError, changed
from chunkdata.storage.markers import without_markers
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
_BROKEN = re.compile(r"HTTP error|(Connection\w*|Timeout|Transport|Streaming|IncompleteRead)Error:")
_UNREACHED = re.compile(r"ConnectError|EndpointConnectionError")
_LASTING = re.compile(r"InvalidCertificate|builder error|following redirect")
_NO_RANGES = re.compile(r"non-partial response|Range request not|(Length|ETag) Header missing")


class OddKey(Refused):
    """obstore neither asks for nor lists a key with "//" or a control character."""


class Missing(StorageError):
    """Status 404."""


class NoRanges(StorageError):
    """The server sent a whole object, or did not say how long it is."""


def retried(method: Method) -> Method:
    @functools.wraps(method)
    def call(bucket: Store, *arguments: Any, **options: Any) -> Any:
        # `call` is what pickles under the method's name.
        job = functools.partial(_call_wrapped, call, bucket, *arguments, **options)
        return bucket.retries.run(functools.partial(fork_safe, job))

    return cast(Method, call)


def _call_wrapped(wrapper: Any, *arguments: Any, **options: Any) -> Any:
    return wrapper.__wrapped__(*arguments, **options)


class Bucket(Store):
    # Whether the service is known to unpack an object with Content-Encoding: gzip, whole and
    # whatever the range, for a client that does not accept gzip.
    _unpacks = False

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        config = options.get("retry_config") or {}
        super().__init__(root, config)
        if "max_retries" in config:  # obstore then makes all of them
            self.retries = Retries({"max_retries": 0})
        self._options = dict(options)

    def identity(self, key: str) -> str:
        return f"{self.url(key)} {self._options.get('endpoint', '')}"

    def stat(self, key: str) -> Entry | None:
        entry = self._head(key)
        return None if entry and not entry.size and self._has_keys_below(key) else entry

    def _has_keys_below(self, key: str) -> bool:
        try:
            return any(self.scan(f"{key}/", recursive=False))
        except Refused as error:  # Reading may be allowed where listing is not.
            return isinstance(error, OddKey)

    @retried
    def _head(self, key: str) -> Entry | None:
        with suppress(Missing):
            use = Use.STORED_BYTES if self._unpacks else Use.ANY
            with suppress(NoRanges), self._asking(key, use=use) as client:
                reply = client.get(key, options={"head": True})
                marks = {name.lower(): value.lower() for name, value in reply.attributes.items()}
                return None if marks.get("hdi_isfolder") == "true" else self._entry(key, reply.meta)
            return self._range(key, {"range": (0, 1)})[0]
        return None

    @retried
    def scan(self, folder: str, recursive: bool) -> tuple[list[Entry], list[str]]:
        with self._asking(folder, "listed") as client:
            if recursive:
                objects, folders = client.list(folder or None).collect(), []
            else:
                level = client.list_with_delimiter(folder or None)
                objects, folders = level["objects"], list(level["common_prefixes"])
        entries = [self._entry(meta["path"], meta) for meta in objects]
        return without_markers(entries, folder, folders, self._head), folders

    @retried
    def read(self, entry: Entry, start: int, stop: int) -> bytes:
        found, data = self._range(entry.key, {"range": (start, stop), **self._only(entry)})
        if found != entry:  # Not every server honours the condition.
            raise changed(self.url(entry.key))
        return data

    def _range(self, key: str, options: dict[str, Any]) -> tuple[Entry, bytes]:
        """Of the bytes as they are stored."""

        def fetch(use: Use) -> tuple[Entry, bytes]:
            with self._asking(key, use=use) as client:
                reply = client.get(self._locate(key)[1], options=options)
                encoding = reply.attributes.get("Content-Encoding", "")
                entry, data = self._entry(key, reply.meta), bytes(reply.bytes())
            check_encoding(self.url(key), encoding, b"" if options["range"][0] else data)
            return entry, data

        # Google is also reached by https:// and s3://. But other servers would start to compress
        # if they were offered gzip for all files.
        packed: set[str] = per_process((self.token, "packed"), set)
        if not self._unpacks and key not in packed:
            with suppress(NoRanges):
                return fetch(Use.ANY)
        result = fetch(Use.STORED_BYTES)
        if not self._unpacks:
            packed.add(key)
        return result

    @retried
    def get(self, key: str) -> bytes | None:
        with self._asking(key) as client, suppress(FileNotFoundError):
            return bytes(client.get(key).bytes())
        return None

    @retried
    def put(self, key: str, content: bytes) -> None:
        use = Use.SMALL_UPLOAD if len(content) <= SMALL_UPLOAD_BYTES else Use.LARGE_UPLOAD
        with self._asking(key, "written", use) as client:
            client.put(key, content)

    @retried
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

    def _locate(self, key: str) -> tuple[str, str]:
        """The root of the client to ask, and the path to ask it for."""
        return self.root, key

    def _overruled(self, settings: dict[str, Any]) -> list[str]:
        """Patterns of the environment variables that must not be mixed with these settings."""
        return []

    def _connect(self, stores: Any, root: str, settings: dict[str, Any]) -> Any:
        return stores.from_url(root, **settings)

    @contextmanager
    def _asking(self, key: str, action: str = "read", use: Use = Use.ANY) -> Iterator[Any]:
        """The client, with its errors turned into ours."""
        obstore = require("obstore", "cloud", printable(self.url(key)))
        errors = obstore.exceptions
        root = self._locate(key)[0]

        def connect() -> Any:
            settings = per_process((self.token, "settings"), self._settings)
            with hidden("|".join(self._overruled(settings))):
                return self._connect(obstore.store, root, with_defaults(root, settings, use))

        try:
            client = per_process((self.token, root, use), connect)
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
            if isinstance(error, FileNotFoundError):
                raise self._failure(key, action, cause, 404) from None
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
        if not status and _NO_RANGES.search(cause):
            return NoRanges(
                f"{message}. The server must answer range requests. If the file is stored with "
                "Content-Encoding: gzip, remove that from its metadata. Or else download the file."
            )
        return {403: Refused, 404: Missing}.get(status, StorageError)(f"{message}. {remedy}")


def _cause(error: Exception) -> str:
    """obstore follows a summary with a long dump, which alone says why a connection failed."""
    summary, _, dump = str(error).partition("Debug source:")
    reasons = re.findall(
        r'message: "(.*?)"|(InvalidCertificate|dns error|TimedOut|ConnectError)', dump
    )
    return brief(": ".join([summary.strip(), *dict.fromkeys(map("".join, reasons))]))
