"""Files on a web server that answers range requests."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from chunkdata.errors import ChunkDataError
from chunkdata.storage.buckets import Bucket
from chunkdata.storage.forks import fork_safe
from chunkdata.storage.settings import client_settings
from chunkdata.storage.stores import Entry


def split_web_url(url: str) -> tuple[str, str]:
    """The root and the key. A URL that obstore could not put together again is a root alone."""
    parts = urlsplit(url)
    if parts.query or "//" in parts.path or "%2f" in parts.path.lower():
        return url, ""
    return f"{parts.scheme}://{parts.netloc}", unquote(parts.path).strip("/")


class Site(Bucket):
    can_list = False

    def url(self, key: str) -> str:
        parts = urlsplit(self.root)
        path = f"/{key}" if key else unquote(parts.path)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"

    def identity(self, key: str) -> str:
        return f"{self.root} {key}"

    @fork_safe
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
        raise ChunkDataError(
            f"No file is at {self.url(folder)}. Check the URL. A web server cannot be listed, so "
            "give the URL of each file rather than a folder or glob."
        )

    def _entry(self, key: str, meta: Mapping[str, Any]) -> Entry:
        modified = int(meta["last_modified"].timestamp())  # 0 where the server does not say
        return Entry(key, meta["size"], meta["e_tag"] or (str(modified) if modified else ""))

    def _only(self, entry: Entry) -> dict[str, str]:
        # If-Match never matches a weak ETag, so only the reply's version is compared.
        return {}

    def _connect(self, stores: Any) -> Any:
        settings = client_settings(self.root, self._options, os.environ)
        if headers := settings.pop("headers", None):
            settings["client_options"]["default_headers"] = dict(headers)
        # `from_url` would take some hosts for buckets, and look for credentials.
        return stores.HTTPStore(self.root, **settings)
