"""Downloaded ranges on a local disk, shared by the processes of a node.

An entry is one range of one version of an object, followed by its checksum. Readers take no lock.
Writers take turns: each counts its bytes in the ledger, writes to the same scratch name and
renames it. So a killed writer leaves only too high a count and a file that the next one replaces.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from chunkdata.arguments import check_bytes
from chunkdata.errors import warn
from chunkdata.reporting import printable
from chunkdata.storage.files import StorageError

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
                with open(self._folder / "incoming", "wb") as incoming:
                    incoming.writelines([data, _checksum(data)])
                os.replace(incoming.name, self._path(key))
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
