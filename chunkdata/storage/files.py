"""A file as it was when listed, and reading it from a local disk."""

import io
import os
import stat
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from chunkdata.errors import ChunkDataError
from chunkdata.reporting import printable

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]


class StorageError(ChunkDataError):
    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


@dataclass(frozen=True)
class File:
    """A file as it was when listed. Reading it after a change is an error, never a mixed read."""

    path: str
    size: int
    version: str
    # False for a file that a folder or glob brought along, which may be clutter.
    named: bool = True
    # Of a remote file. `path` leaves out a URL's query, which may be a secret but may also be all
    # that tells two files apart.
    identity: str = field(default="", repr=False)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_local(self) -> bool:
        return True

    def open(self) -> BinaryIO:
        """For reading much of it in order. It can seek."""
        try:
            return io.BufferedReader(_CheckedFile(self))
        except OSError as error:
            raise unreadable(self.path, error) from error

    def read(self, start: int, stop: int) -> bytes:
        """The bytes from `start` to `stop`, or to the end of the file."""
        size = max(0, min(stop, self.size) - start)
        if not hasattr(os, "pread"):
            with self.open() as opened:
                opened.seek(start)
                return opened.read(size)
        # Each system call gives up the GIL, and `open` makes twice as many.
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                data = os.pread(descriptor, size, start)
                while len(data) < size and (
                    more := os.pread(descriptor, size - len(data), start + len(data))
                ):
                    data += more
                version = _version(os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise unreadable(self.path, error) from error
        if version != self.version:
            raise changed(self.path)
        return data

    def sibling(self, name: str) -> "File | None":
        """The file of that name in the same folder, if there is one."""
        path = os.path.join(os.path.dirname(self.path), name)
        return local_file(path, named=True) if os.path.isfile(path) else None

    def names_beside(self) -> Collection[str] | None:
        """All in its folder. None if that cannot be listed."""
        try:
            return os.listdir(os.path.dirname(self.path))
        except PermissionError:
            return None


class _CheckedFile(io.FileIO):
    """Looks at the version after each read, since a file can be rewritten while it is open."""

    def __init__(self, file: File) -> None:
        super().__init__(file.path)
        self._file = file
        self._check()

    def readinto(self, buffer: Any) -> int | None:
        try:
            count = super().readinto(buffer)
        except OSError as error:
            raise unreadable(self._file.path, error) from error
        self._check()
        return count

    def readall(self) -> bytes:
        data = super().readall()
        self._check()
        return data

    def _check(self) -> None:
        if _version(os.fstat(self.fileno())) != self._file.version:
            self.close()
            raise changed(self._file.path)


def local_file(path: str, named: bool) -> File:
    try:
        status = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from error
    if not stat.S_ISREG(status.st_mode):
        raise StorageError(
            f"{path} is a pipe, socket or device, not a regular file, so it has no size and cannot "
            "be read twice. Save its content to a file, or read it in a custom reader."
        )
    return File(path, status.st_size, _version(status), named)


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def unreadable(path: str, error: OSError) -> StorageError:
    return StorageError(
        f"{path} cannot be read: {error.strerror}. Check that it exists and that you may read it."
    )


def changed(path: str) -> StorageError:
    return StorageError(
        f"{path} has changed since it was listed. "
        "Leave the data as it is while a job reads it, or build the reader again."
    )
