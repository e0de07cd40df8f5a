"""Files in a remote store, and what listing has found out about it."""

import io
import posixpath
import threading
import uuid
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from chunkdata.errors import ChunkDataError, warn
from chunkdata.storage.cache import DiskCache
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File
from chunkdata.storage.stores import Entry, Refused, Store, per_process
from chunkdata.storage.streams import RangeStream

# From this many files named in one folder on, listing it is cheaper than asking for each.
_WORTH_LISTING = 8


@dataclass(frozen=True)
class Downloads:
    """The limit and the cache that all files of one listing share."""

    limit: int | None = None
    cache: DiskCache | None = None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def slot(self) -> AbstractContextManager[Any]:
        if (limit := self.limit) is None:
            return nullcontext()
        return per_process(self.token, lambda: threading.Semaphore(limit))


class RemoteTree:
    """Asks a store nothing that an earlier listing has answered."""

    def __init__(self, store: Store, downloads: Downloads) -> None:
        self.store, self.downloads = store, downloads
        self.refusals: dict[str, Refused] = {}  # of keys given to `look_up`
        self._entries: dict[str, Entry | None] = {}
        self._names: dict[str, set[str]] = {}  # only of folders that are known in full

    def __reduce__(self) -> tuple[Any, ...]:
        # Each pickled file would otherwise carry the whole listing.
        return RemoteTree, (self.store, self.downloads)

    def look_up(self, keys: Iterable[str]) -> None:
        """Prepare for `file(key)` of many keys, with few requests."""
        keys = list(keys)
        for folder, count in Counter(map(posixpath.dirname, keys)).items():
            if count >= _WORTH_LISTING and self.store.can_list:
                with suppress(ChunkDataError):  # Reading may be allowed where listing is not.
                    self.names(folder)
        overlapped(self._try, [key for key in keys if not self._knows(key)])

    def _try(self, key: str) -> None:
        try:
            self.file(key)
        except Refused as error:  # The key may still be a folder that can be listed.
            self._entries[key], self.refusals[key] = None, error

    def file(self, path: str, named: bool = True) -> File | None:
        if not self._knows(path):
            with self.downloads.slot():
                self._entries[path] = self.store.stat(path)
        if (entry := self._entries.get(path)) is None:
            return None
        url, identity = self.store.url(path), self.store.identity(path)
        return RemoteFile(url, entry.size, entry.version, named, identity, tree=self, key=path)

    def _knows(self, key: str) -> bool:
        is_root = not key and self.store.can_list
        return is_root or key in self._entries or posixpath.dirname(key) in self._names

    def names(self, folder: str) -> Collection[str]:
        if folder not in self._names and not self._entries.get(folder):
            entries, folders = self.store.scan(folder, recursive=False)
            self._entries.update((entry.key, entry) for entry in entries)
            keys = [*folders, *(entry.key for entry in entries)]
            self._names[folder] = set(map(posixpath.basename, keys))
        return self._names.get(folder, ())

    def walk(self, folder: str) -> list[str]:
        entries, _ = self.store.scan(folder, recursive=True)
        for entry in entries:
            self._entries[entry.key] = entry
            key = entry.key
            while len(key) > len(folder):
                key, name = posixpath.split(key)
                self._names.setdefault(key, set()).add(name)
        inside = (entry.key[len(folder) :].lstrip("/") for entry in entries)
        return [path for path in inside if "/." not in f"/{path}"]

    def join(self, folder: str, name: str) -> str:
        return posixpath.join(folder, name)


@dataclass(frozen=True, kw_only=True)
class RemoteFile(File):
    tree: RemoteTree = field(compare=False, repr=False)
    key: str = field(compare=False, repr=False)

    @property
    def is_local(self) -> bool:
        return False

    def open(self) -> BinaryIO:
        return io.BufferedReader(RangeStream(self))

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        cache = self.tree.downloads.cache
        if cache is None or not self.version:
            return self._download(start, stop)
        name = f"{self.identity} {self.version} {self.size} {start} {stop}"
        if (data := cache.get(name)) is None:
            data = self._download(start, stop)
            cache.put(name, data)
        return data

    def _download(self, start: int, stop: int) -> bytes:
        entry = Entry(self.key, self.size, self.version)
        with self.tree.downloads.slot():
            data = self.tree.store.read(entry, int(start), int(stop))
        if len(data) != stop - start:
            raise ChunkDataError(
                f"{self.path}: the server sent {len(data)} bytes for the range {start} to {stop}. "
                "Check that no proxy in between changes replies."
            )
        return data

    def sibling(self, name: str) -> File | None:
        if not self.key:  # A signed URL opens one file only.
            return None
        try:
            return self.tree.file(posixpath.join(posixpath.dirname(self.key), name))
        except Refused:
            warn(
                f"The server does not say whether {name} is beside {self.path} (status 403), so it "
                "is taken to be absent. If it exists, check its permissions."
            )
            return None
