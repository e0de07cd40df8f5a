"""What all buckets and web servers share. obstore signs and sends the requests."""

import functools
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

from chunkdata.errors import require
from chunkdata.reporting import printable
from chunkdata.storage.buckets.clients import SMALL_UPLOAD_BYTES, Use, with_defaults
from chunkdata.storage.buckets.faults import (
    Missing,
    NoRanges,
    OddKey,
    Request,
    cause_of,
    from_obstore,
)
from chunkdata.storage.buckets.helper import run_obstore
from chunkdata.storage.codecs import codec_of
from chunkdata.storage.files import StorageError, changed
from chunkdata.storage.memo import per_process
from chunkdata.storage.retries import Retries
from chunkdata.storage.stores import ObjectInfo, Refused, Store

Method = TypeVar("Method", bound=Callable[..., Any])
# Some markers of folders hold a word, such as "placeholder".
_MOST_MARKER_BYTES = 64
# Readers know these encodings by their first bytes, except in bare tokens and in an index.
_KNOWN_ENCODINGS = {"gzip", "x-gzip", "zstd"}
_OTHER_ENCODINGS = {"br", "deflate", "compress"}
_NEVER_UNPACKED = (".bin", ".idx", ".npy", "/index.json", "/chunkdata.json")
_MAGIC_BYTES = 16


def retried(method: Method) -> Method:
    @functools.wraps(method)
    def call(bucket: "Bucket", *arguments: Any, **options: Any) -> Any:
        # `call` is what pickles under the method's name.
        job = functools.partial(_call_wrapped, call, bucket, *arguments, **options)
        return bucket.retries.run(lambda: run_obstore(job, bucket.rival_variables()))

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
        self._endpoint = options.get("endpoint", "")
        try:
            self._given = self._respell(options)
        except (TypeError, ValueError) as error:
            raise self._unopened("", error) from None

    def identity(self, key: str) -> str:
        return f"{self.url(key)} {self._endpoint}"

    def rival_variables(self) -> Collection[str]:
        """The environment variables that obstore would prefer to the options."""
        return ()

    def stat(self, key: str) -> ObjectInfo | None:
        entry = self._head(key)
        return None if entry and not entry.size and self._has_keys_below(key) else entry

    def _has_keys_below(self, key: str) -> bool:
        try:
            return any(self.scan(f"{key}/", recursive=False))
        except Refused as error:  # Reading may be allowed where listing is not.
            return isinstance(error, OddKey)

    @retried
    def _head(self, key: str) -> ObjectInfo | None:
        with suppress(Missing):
            use = Use.STORED_BYTES if self._unpacks else Use.ANY
            with suppress(NoRanges), self._asking(key, use=use) as client:
                reply = client.get(key, options={"head": True})
                marks = {name.lower(): value.lower() for name, value in reply.attributes.items()}
                return None if marks.get("hdi_isfolder") == "true" else self._entry(key, reply.meta)
            return self._range(key, {"range": (0, 1)})[0]
        return None

    @retried
    def scan(self, folder: str, recursive: bool) -> tuple[list[ObjectInfo], list[str]]:
        with self._asking(folder, "listed") as client:
            if recursive:
                objects, folders = client.list(folder or None).collect(), []
            else:
                level = client.list_with_delimiter(folder or None)
                objects, folders = level["objects"], list(level["common_prefixes"])
        entries = [self._entry(meta["path"], meta) for meta in objects]
        return _without_markers(entries, folder, folders, self._head), folders

    @retried
    def read(self, entry: ObjectInfo, start: int, stop: int) -> bytes:
        found, data = self._range(entry.key, {"range": (start, stop), **self._only(entry)})
        if found != entry:  # Not every server honours the condition.
            raise changed(self.url(entry.key))
        return data

    def _range(self, key: str, options: dict[str, Any]) -> tuple[ObjectInfo, bytes]:
        """Of the bytes as they are stored."""

        def fetch(use: Use) -> tuple[ObjectInfo, bytes]:
            with self._asking(key, use=use) as client:
                reply = client.get(self._locate(key)[1], options=options)
                encoding = reply.attributes.get("Content-Encoding", "")
                entry, data = self._entry(key, reply.meta), bytes(reply.bytes())
            _check_encoding(self.url(key), encoding, b"" if options["range"][0] else data)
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

    def _entry(self, key: str, meta: Mapping[str, Any]) -> ObjectInfo:
        # Azure quotes an ETag in a reply, but not in a listing.
        return ObjectInfo(key, meta["size"], (meta["e_tag"] or "").strip('"'))

    def _only(self, entry: ObjectInfo) -> dict[str, str]:
        return {"if_match": f'"{entry.version}"'} if entry.version else {}

    def _respell(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options on one level. A service gives each one spelling."""
        given = dict(options)
        return given | dict(given.pop("config", {}))

    def _settings(self) -> dict[str, Any]:
        """The options, and what the service's own tools would add. This may be slow."""
        return dict(self._given)

    def _locate(self, key: str) -> tuple[str, str]:
        """The root of the client to ask, and the path to ask it for."""
        return self.root, key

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
            return self._connect(obstore.store, root, with_defaults(root, settings, use))

        try:
            client = per_process((self.token, root, use), connect)
        except (errors.BaseError, TypeError, ValueError) as error:
            raise self._unopened(key, error) from None
        try:
            if key.startswith("/"):  # obstore would drop the slash
                raise errors.InvalidPathError("its key starts with a slash")
            yield client
        except (errors.BaseError, OSError, ValueError) as error:
            raise from_obstore(error, self._request(key, action)) from None

    def _request(self, key: str, action: str) -> Request:
        return Request(self.url(key.rstrip("/")), key.rstrip("/"), action)

    def _unopened(self, key: str, error: Exception) -> StorageError:
        return StorageError(
            f"{self.url(key)} cannot be opened: {cause_of(error)}. Check the URL, and that "
            "storage_options holds only settings of obstore."
        )


def _without_markers(
    entries: list[ObjectInfo],
    folder: str,
    subfolders: Collection[str],
    head: Callable[[str], ObjectInfo | None],
) -> list[ObjectInfo]:
    """A listing without the objects with which consoles and mounts mark a folder.

    A marker's key is the folder's, with or without a slash at its end, which obstore drops. `head`
    asks for exactly one key, where that is in doubt.
    """
    parents = {key[: slash.start()] for key, _, _ in entries for slash in re.finditer("/", key)}
    parents.update(subfolders, [folder[:-1]])
    # A tool writes the same into all of its markers, which gives away those of empty folders.
    marks = {entry.version for entry in entries if entry.key in parents and entry.size}

    def file_at(entry: ObjectInfo) -> ObjectInfo | None:
        name = entry.key.rpartition("/")[2]
        if entry.key == folder[:-1] or name.endswith("_$folder$"):
            return None
        if entry.key in parents:
            found = head(entry.key) if entry.size else None
            return found if found and found.size else None
        is_slight = (
            "." not in name and not name.startswith("_") and entry.size <= _MOST_MARKER_BYTES
        )
        return head(entry.key) if is_slight or (entry.version and entry.version in marks) else entry

    return list(dict.fromkeys(filter(None, map(file_at, entries))))


def _check_encoding(url: str, header: str, head: bytes) -> None:
    """An object is read as stored, so refuse what a reader would take for other content.

    `head` starts the object, or is empty.
    """
    encodings = set(re.findall(r"[\w-]+", header.lower()))
    is_known = encodings & _KNOWN_ENCODINGS
    if encodings & _OTHER_ENCODINGS or (is_known and url.lower().endswith(_NEVER_UNPACKED)):
        cause = "so its content cannot be read by ranges"
    elif is_known and (codec := _inner_codec(head)):
        cause = f"on top of its own compression with {codec}"
    else:
        return
    raise StorageError(
        f"{url} is stored with Content-Encoding: {header}, {cause}. Upload it again without that "
        "encoding."
    )


def _inner_codec(head: bytes) -> str | None:
    """`gcloud storage cp -Z` also packs files that are compressed already."""
    with suppress(zlib.error):  # The reader reports damage.
        return codec_of(zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, _MAGIC_BYTES))
    return None
