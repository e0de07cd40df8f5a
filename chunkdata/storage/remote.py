"""Files in a remote store: what listing has found out about them, and their downloads."""

import io
import os
import re
import threading
import uuid
from collections import Counter, deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from chunkdata.errors import warn
from chunkdata.reporting import printable
from chunkdata.storage.cache import DiskCache
from chunkdata.storage.files import File, StorageError
from chunkdata.storage.memo import per_process
from chunkdata.storage.retries import Unavailable
from chunkdata.storage.stores import ObjectInfo, Refused, Store

# From this many files named in one folder on, listing it is cheaper than asking for each.
_WORTH_LISTING = 8
_FIRST_BYTES = 64 << 10
_RANGE_BYTES = 512 << 10
_RANGES_AHEAD = 2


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
        self._entries: dict[str, ObjectInfo | None] = {}
        self._names: dict[str, set[str]] = {}  # only of folders that are known in full
        self._walked: set[str] = set()  # folders that are known at every depth
        self._subfolders: set[str] = set()  # the keys of those that a listing has named

    def __reduce__(self) -> tuple[Any, ...]:
        # Each pickled file would otherwise carry the whole listing.
        return RemoteTree, (self.store, self.downloads)

    def look_up(self, keys: Collection[str]) -> list[str]:
        """List the folders that hold many of the keys. Gives those still to `ask` for."""
        self._survey("", 1)
        self.expect([key.partition("*")[0] for key in keys])
        keys = [key for key in keys if "*" not in key]
        for folder, count in Counter(map(_folder_of, keys)).items():
            try:
                if count >= _WORTH_LISTING and self.store.can_list:
                    self.names(folder)
            except Unavailable:
                raise
            except StorageError:
                pass  # Reading may be allowed where listing is not.
        self._entries |= self.store.stat_together([key for key in keys if not self._knows(key)])
        return [key for key in keys if not self._knows(key)]

    def ask(self, key: str) -> None:
        try:
            self.file(key)
        except Refused as error:  # The key may still be a folder that can be listed.
            self._entries[key], self.refusals[key] = None, error

    def expect(self, paths: Collection[str]) -> None:
        paths = [path for path in paths if not self._entries.get(path)]
        folder = _folder_of(os.path.commonprefix(paths))  # noqa: RUF071 - cut at a slash
        if len(paths) >= _WORTH_LISTING:
            self._survey(folder, len(paths))

    def _survey(self, folder: str, most_requests: int) -> None:
        if not self._is_walked(folder):
            entries = self.store.survey(folder, most_requests)
            if entries is not None:
                self._remember(folder, entries)

    def is_also_folder(self, path: str) -> bool:
        """In a bucket, a file and a folder may have one name. This goes by earlier listings."""
        return path in self._subfolders or bool(self._names.get(f"{path}/"))

    def file(self, path: str, named: bool = True) -> File | None:
        if not self._knows(path):
            with self.downloads.slot():
                self._entries[path] = self.store.stat(path)
        if (entry := self._entries.get(path)) is None:
            return None
        url, identity = self.store.url(path), self.store.identity(path)
        return _RemoteFile(url, entry.size, entry.version, named, identity, tree=self, key=path)

    def _knows(self, key: str) -> bool:
        is_root = not key and self.store.can_list
        is_listed = key in self._entries or _folder_of(key) in self._names
        return is_root or is_listed or self._is_walked(key)

    def _is_walked(self, path: str) -> bool:
        ends = [0, *(slash.end() for slash in re.finditer("/", path))]
        return any(path[:end] in self._walked for end in ends)

    def _is_open(self, folder: str) -> bool:
        """Whether a listing of it could tell anything new."""
        above, name = _split(folder[:-1])
        is_absent = folder and above in self._names and name not in self._names[above]
        return not is_absent and not self._is_walked(folder)

    def names(self, folder: str) -> Collection[str]:
        is_file = self._entries.get(folder[:-1]) and not self.is_also_folder(folder[:-1])
        if folder not in self._names and not is_file and self._is_open(folder):
            entries, folders = self.store.scan(folder, recursive=False)
            self._entries.update((entry.key, entry) for entry in entries)
            self._subfolders.update(folders)
            keys = [*folders, *(entry.key for entry in entries)]
            self._names[folder] = {key[len(folder) :] for key in keys}
        return self._names.get(folder, ())

    def walk(self, folder: str) -> Iterator[str]:
        if self._is_open(folder):
            self._remember(folder, self.store.scan(folder, recursive=True)[0])
        for name in self._names.get(folder, ()):
            if not name.startswith("."):
                if self._entries.get(folder + name):
                    yield name
                if f"{folder}{name}/" in self._names:
                    yield from (f"{name}/{path}" for path in self.walk(f"{folder}{name}/"))

    def _remember(self, folder: str, entries: list[ObjectInfo]) -> None:
        self._walked.add(folder)
        for entry in entries:
            self._entries[entry.key] = entry
            above = f"{entry.key}/"
            while len(above) > len(folder):
                above, name = _split(above[:-1])
                self._names.setdefault(above, set()).add(name)


def _split(key: str) -> tuple[str, str]:
    """Its folder and its name. Unlike in `posixpath`, each slash counts: names may be empty."""
    folder, slash, name = key.rpartition("/")
    return folder + slash, name


def _folder_of(key: str) -> str:
    return _split(key)[0]


@dataclass(frozen=True, kw_only=True)
class _RemoteFile(File):
    tree: RemoteTree = field(compare=False, repr=False)
    key: str = field(compare=False, repr=False)

    @property
    def is_local(self) -> bool:
        return False

    def open(self) -> BinaryIO:
        return io.BufferedReader(_ReadAhead(self))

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
        entry = ObjectInfo(self.key, self.size, self.version)
        with self.tree.downloads.slot():
            data = self.tree.store.read(entry, int(start), int(stop))
        if len(data) != stop - start:
            raise StorageError(
                f"{self.path}: the server sent {len(data)} bytes for the range {start} to {stop}. "
                "Check that no proxy in between changes replies."
            )
        return data

    def sibling(self, name: str) -> File | None:
        if not self.key:  # A signed URL opens one file only.
            return None
        try:
            return self.tree.file(_folder_of(self.key) + self.tree.store.spell(name, self.key))
        except Refused:
            warn(
                f"The server does not say whether {printable(name)} is beside "
                f"{printable(self.path)} (status 403), so it is taken to be absent. If it exists, "
                "check its permissions."
            )
            return None

    def names_beside(self) -> Collection[str] | None:
        if not self.key or not self.tree.store.can_list:
            return None
        try:
            return [*self.tree.names(_folder_of(self.key))]
        except Unavailable:
            raise
        except StorageError:
            return None  # Reading may be allowed where listing is not.


class _ReadAhead(io.RawIOBase):
    """A file object of ranged reads. Only sequential ones run ahead, so a header is one request."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0
        self._start, self._data = 0, b""  # the range at hand
        self._ahead: deque[Future[bytes]] = deque()  # the ranges that follow it
        self._requested = 0  # where those end

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"{self._file.path!r} has no byte {position}.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        while not 0 <= self._position - self._start < len(self._data):
            self._advance(len(buffer))
        skipped = self._position - self._start
        part = memoryview(self._data)[skipped : skipped + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _advance(self, wanted: int) -> None:
        end, sequential = self._start + len(self._data), bool(self._data)
        self._data = b""  # so that a read after a failure starts afresh
        if sequential and end <= self._position <= self._requested:
            while len(self._ahead) <= _RANGES_AHEAD and self._requested < self._file.size:
                self._ahead.append(self._fetch(self._requested))
                self._requested += _RANGE_BYTES
            self._start, self._data = end, self._ahead.popleft().result()
        else:
            self._ahead.clear()
            self._start = self._position
            self._requested = self._start + min(max(wanted, _FIRST_BYTES), _RANGE_BYTES)
            self._data = self._file.read(self._start, self._requested)

    def _fetch(self, start: int) -> "Future[bytes]":
        future: Future[bytes] = Future()
        file = self._file

        def fetch() -> None:
            try:
                future.set_result(file.read(start, start + _RANGE_BYTES))
            except BaseException as error:  # the reader raises it, if it gets this far
                future.set_exception(error)

        # A daemon, so that a stalled request cannot block the exit.
        threading.Thread(target=fetch, name="chunkdata-ahead", daemon=True).start()
        return future

    def close(self) -> None:
        self._data = b""
        self._ahead.clear()
        super().close()
