"""Files in a remote store: what listing found out, reading them in ranges, and the disk cache."""

import hashlib
import io
import os
import re
import threading
import uuid
import zlib
from collections import Counter, deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from chunkdata.errors import check_bytes, warn
from chunkdata.reporting import printable
from chunkdata.storage.concurrency import per_process
from chunkdata.storage.files import File, StorageError
from chunkdata.storage.stores import Entry, Refused, Store, Unavailable

# Downloaded ranges on a local disk, shared by the processes of a node.
#
# An entry is one range of one version of an object, followed by its checksum. Readers take no lock.
# Writers take turns: each counts its bytes in the ledger, writes to the same scratch name and
# renames it. So a killed writer leaves only too high a count and a file that the next one replaces.

DEFAULT_CACHE_BYTES = "10GB"

_ENTRY_NAME = re.compile(r"[0-9a-f]{40}\.range")
_DISK_BLOCK = 4096
# Evicting looks at every entry, so it makes room for many writes at once.
_FILLED_AFTER_EVICTION = 0.9


class DiskCache:
    def __init__(self, folder: str | os.PathLike[str], limit: int | str) -> None:
        self._limit = check_bytes("disk_cache_bytes", limit)
        self._folder = Path(folder).expanduser().absolute() / "chunkdata-ranges"
        self._warned = False
        try:
            with self._ledger():
                pass
        except OSError as error:
            raise StorageError(
                f"The disk cache {self._folder} cannot be used: {error.strerror}. "
                "Give disk_cache a local folder that you may write to."
            ) from error

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        data = content[:-4]
        return data if data and content[-4:] == _checksum(data) else None

    def put(self, key: str, data: bytes) -> None:
        needed = _on_disk(len(data) + 4)
        if needed > self._limit:
            return
        try:
            with self._ledger() as ledger:
                count = os.pread(ledger, 20, 0)
                used = int(count) if count.isdigit() else self._limit
                if used + needed > self._limit:
                    used = self._evict(int(self._limit * _FILLED_AFTER_EVICTION) - needed)
                os.pwrite(ledger, b"%020d" % (used + needed), 0)
                with open(self._folder / "incoming", "wb") as stream:
                    stream.writelines([data, _checksum(data)])
                os.replace(stream.name, self._path(key))
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(
                    f"The disk cache {printable(str(self._folder))} cannot be written: "
                    f"{error.strerror}. Reading goes on without it. Free some space, or lower "
                    "disk_cache_bytes."
                )

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.blake2b(key.encode(), digest_size=20).hexdigest()}.range"

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        import fcntl  # Windows has none, and can use the rest of the package.

        self._folder.mkdir(parents=True, exist_ok=True)
        ledger = os.open(self._folder / "ledger", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            # Closing would not release the lock if a process was forked meanwhile.
            fcntl.flock(ledger, fcntl.LOCK_UN)
            os.close(ledger)

    def _evict(self, target: int) -> int:
        """Remove the entries unused for longest. Returns the bytes that remain."""
        paths = [path for path in self._folder.iterdir() if _ENTRY_NAME.fullmatch(path.name)]
        entries = sorted(((path.stat(), path) for path in paths), key=lambda e: e[0].st_mtime_ns)
        used = sum(_on_disk(status.st_size) for status, _ in entries)
        for status, path in entries:
            if used <= target:
                break
            path.unlink()
            used -= _on_disk(status.st_size)
        return used


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


# Files in a remote store: what listing has found out about them, and reading them in ranges.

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
        self._entries: dict[str, Entry | None] = {}
        self._names: dict[str, set[str]] = {}  # only of folders that are known in full
        self._walked: set[str] = set()  # folders that are known at every depth

    def __reduce__(self) -> tuple[Any, ...]:
        # Each pickled file would otherwise carry the whole listing.
        return RemoteTree, (self.store, self.downloads)

    def look_up(self, keys: Collection[str]) -> list[str]:
        """List the folders that hold many of the keys. Gives those still to `ask` for."""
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
        return [key for key in keys if not self._knows(key)]

    def ask(self, key: str) -> None:
        try:
            self.file(key)
        except Refused as error:  # The key may still be a folder that can be listed.
            self._entries[key], self.refusals[key] = None, error

    def expect(self, paths: Collection[str]) -> None:
        paths = [path for path in paths if not self._entries.get(path)]
        folder = _folder_of(os.path.commonprefix(paths))  # noqa: RUF071 - cut at a slash
        if len(paths) >= _WORTH_LISTING and not self._is_walked(folder):
            entries = self.store.survey(folder, len(paths))
            if entries is not None:
                self._remember(folder, entries)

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
        if (
            folder not in self._names
            and not self._entries.get(folder[:-1])
            and self._is_open(folder)
        ):
            entries, folders = self.store.scan(folder, recursive=False)
            self._entries.update((entry.key, entry) for entry in entries)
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

    def _remember(self, folder: str, entries: list[Entry]) -> None:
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
            raise StorageError(
                f"{self.path}: the server sent {len(data)} bytes for the range {start} to {stop}. "
                "Check that no proxy in between changes replies."
            )
        return data

    def sibling(self, name: str) -> File | None:
        if not self.key:  # A signed URL opens one file only.
            return None
        try:
            return self.tree.file(_folder_of(self.key) + name)
        except Refused:
            warn(
                f"The server does not say whether {printable(name)} is beside "
                f"{printable(self.path)} (status 403), so it is taken to be absent. If it exists, "
                "check its permissions."
            )
            return None


class RangeStream(io.RawIOBase):
    """Reads ahead only while reading is sequential, so a look at a header costs one request."""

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
