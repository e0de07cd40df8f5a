"""Web servers. A key is a URL's path as it was written, since `%2B` and `+` may be two files."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from chunkdata.storage.buckets.bucket import Bucket, retried
from chunkdata.storage.buckets.clients import add_headers
from chunkdata.storage.buckets.faults import Missing, NoRanges, PastTheEnd
from chunkdata.storage.files import StorageError
from chunkdata.storage.stores import ObjectInfo

# obstore takes a path without escapes, and sends these as they are.
_BARE = "/!$&'()*+,;=:@[]^|"


def split_web_url(url: str) -> tuple[str, str]:
    """The root and the key. A URL that says nothing of the files beside it is a root alone."""
    parts = urlsplit(url)
    if parts.query or "//" in parts.path or "%2f" in parts.path.lower():
        return url, ""
    path = re.sub("%(?![0-9A-Fa-f]{2})", "%25", parts.path.strip("/"))  # a sign, not an escape
    return f"{parts.scheme}://{parts.netloc}", quote(path, _BARE + "%")


class Site(Bucket):
    """A web server that answers range requests."""

    can_list = False

    def url(self, key: str) -> str:
        parts = urlsplit(self.root)
        path = unquote(f"/{key}" if key else parts.path)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"

    def identity(self, key: str) -> str:
        return f"{self.root} {key}"

    def spell(self, name: str, like: str) -> str:
        return quote(name, "/" + "".join(sign for sign in _BARE if sign in like))

    @retried
    def stat(self, key: str) -> ObjectInfo | None:
        with suppress(Missing):
            try:
                # A signed URL allows GET only, and this also shows whether ranges work.
                return self._range(key, {"range": (0, 1)})[0]
            except (NoRanges, PastTheEnd):
                with self._asking(key) as client:
                    entry = self._entry(key, client.head(self._locate(key)[1]))
                if entry.size:
                    raise
                return entry  # An empty file has no range.
        return None

    def scan(self, folder: str, recursive: bool) -> tuple[list[ObjectInfo], list[str]]:
        raise StorageError(
            f"No file is at {self.url(folder[:-1])}. Check the URL. A web server cannot be listed, "
            "so give the URL of each file rather than a folder or glob."
        )

    def _locate(self, key: str) -> tuple[str, str]:
        """obstore sends a root unchanged, so that takes in each name that it would respell."""
        names = key.split("/")
        end = max((n for n, name in enumerate(names, 1) if _is_respelt(name)), default=0)
        return "/".join([self.root, *names[:end]]), unquote("/".join(names[end:]))

    def _entry(self, key: str, meta: Mapping[str, Any]) -> ObjectInfo:
        modified = int(meta["last_modified"].timestamp())  # 0 where the server does not say
        return ObjectInfo(key, meta["size"], meta["e_tag"] or (str(modified) if modified else ""))

    def _only(self, entry: ObjectInfo) -> dict[str, str]:
        # If-Match never matches a weak ETag, so only the reply's version is compared.
        return {}

    def _connect(self, stores: Any, root: str, settings: dict[str, Any]) -> Any:
        if headers := settings.pop("headers", None):
            add_headers(settings, headers)
        # `from_url` would take some hosts for buckets, and look for credentials.
        return stores.HTTPStore(root, **settings)


def _is_respelt(name: str) -> bool:
    plain = unquote(name)
    return quote(plain, _BARE) != name or not plain.isprintable()
