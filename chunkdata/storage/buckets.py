"""S3, Google Cloud Storage and Azure through obstore, which signs and retries the requests."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from chunkdata.common.checks import require
from chunkdata.errors import ChunkDataError
from chunkdata.storage.files import changed
from chunkdata.storage.forks import fork_safe
from chunkdata.storage.settings import client_settings
from chunkdata.storage.stores import Entry, Refused, Store, brief, per_process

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
    "": "Check the network and the endpoint. retry_config in storage_options sets the retries.",
}


class Bucket(Store):
    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        super().__init__(root)
        self._options = dict(options)

    def identity(self, key: str) -> str:
        return f"{self.url(key)} {self._options.get('endpoint', '')}"

    @fork_safe
    def stat(self, key: str) -> Entry | None:
        with self._asking(key) as client, suppress(FileNotFoundError):
            return self._entry(key, client.head(key))
        return None

    @fork_safe
    def scan(self, folder: str, recursive: bool) -> tuple[list[Entry], list[str]]:
        with self._asking(folder, "listed") as client:
            if recursive:
                objects, folders = client.list(folder or None).collect(), []
            else:
                level = client.list_with_delimiter(folder or None)
                objects, folders = level["objects"], list(level["common_prefixes"])
        entries = [self._entry(meta["path"], meta) for meta in objects]
        return self._without_markers(entries, {folder, *folders}), folders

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

    @fork_safe
    def read(self, entry: Entry, start: int, stop: int) -> bytes:
        with self._asking(entry.key) as client:
            reply = client.get(entry.key, options={"range": (start, stop), **self._only(entry)})
            # Not every server honours the condition.
            if self._entry(entry.key, reply.meta) != entry:
                raise changed(self.url(entry.key))
            return bytes(reply.bytes())

    @fork_safe
    def get(self, key: str) -> bytes | None:
        with self._asking(key) as client, suppress(FileNotFoundError):
            return bytes(client.get(key).bytes())
        return None

    @fork_safe
    def put(self, key: str, content: bytes) -> None:
        with self._asking(key, "written") as client:
            client.put(key, content)

    @fork_safe
    def delete(self, key: str) -> None:
        with self._asking(key, "deleted") as client, suppress(FileNotFoundError):
            client.delete(key)

    def _entry(self, key: str, meta: Mapping[str, Any]) -> Entry:
        # Azure quotes an ETag in a reply, but not in a listing.
        return Entry(key, meta["size"], (meta["e_tag"] or "").strip('"'))

    def _only(self, entry: Entry) -> dict[str, str]:
        return {"if_match": f'"{entry.version}"'} if entry.version else {}

    def _connect(self, stores: Any) -> Any:
        return stores.from_url(self.root, **client_settings(self.root, self._options, os.environ))

    @contextmanager
    def _asking(self, key: str, action: str = "read") -> Iterator[Any]:
        """The client, with its errors turned into ours."""
        obstore = require("obstore", "cloud", self.url(key))
        errors = obstore.exceptions
        try:
            client = per_process(self.token, lambda: self._connect(obstore.store))
        except (errors.BaseError, TypeError, ValueError) as error:
            raise ChunkDataError(
                f"{self.url(key)} cannot be opened: {_cause(error)}. Check the URL, and that "
                "storage_options holds only settings of obstore."
            ) from None
        try:
            yield client
        except errors.PreconditionError:
            raise changed(self.url(key)) from None
        except (errors.BaseError, OSError, ValueError) as error:
            cause = _cause(error)
            # The names in a URL say nothing about the fault.
            words = re.sub(r"\S*" + re.escape(key) + r"\S*", "", cause) if key else cause
            remedy = next(text for sign, text in _REMEDIES.items() if re.search(sign, words))
            kind = Refused if isinstance(error, errors.PermissionDeniedError) else ChunkDataError
            raise kind(f"{self.url(key)} cannot be {action}: {cause}. {remedy}") from None


def _cause(error: Exception) -> str:
    """obstore follows a summary with a long dump, which alone says why a connection failed."""
    summary, _, dump = str(error).partition("Debug source:")
    reasons = re.findall(r'message: "(.*?)"|(InvalidCertificate|dns error|TimedOut)', dump)
    return brief(": ".join([summary.strip(), *dict.fromkeys(map("".join, reasons))]))
