"""Listing files, and reading ranges of them."""

import glob
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

from chunkdata.errors import ChunkDataError

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]


@dataclass(frozen=True)
class File:
    """A file as it was when listed. Reading it after a change is an error, never a mixed read."""

    path: str
    size: int
    version: str
    # False for a file that a folder or glob brought along, which may be clutter.
    named: bool = True

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_local(self) -> bool:
        return True

    def open(self) -> BinaryIO:
        """A seekable stream, for reading much of the file in order."""
        try:
            stream = open(self.path, "rb")  # noqa: SIM115 - the caller closes it
        except OSError as error:
            raise _unreadable(self.path, error) from error
        if _version(os.fstat(stream.fileno())) != self.version:
            stream.close()
            raise ChunkDataError(
                f"{self.path} has changed since it was listed. "
                "Leave the data as it is while a job reads it, or build the reader again."
            )
        return stream

    def read(self, start: int, stop: int) -> bytes:
        """The bytes from `start` to `stop`, or to the end of the file."""
        with self.open() as stream:
            stream.seek(start)
            return stream.read(max(0, min(stop, self.size) - start))

    def sibling(self, name: str) -> "File | None":
        """The file of that name in the same folder, if there is one."""
        path = os.path.join(os.path.dirname(self.path), name)
        return _stat(path, named=True) if os.path.isfile(path) else None


def list_files(paths: Paths, storage_options: Mapping[str, Any] | None = None) -> list[File]:
    """The files of each path in turn: itself, or a folder's or glob's in sorted order."""
    patterns = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not patterns:
        raise ChunkDataError("The list of paths is empty. Give at least one file, folder or glob.")
    files = [file for pattern in patterns for file in _expand(os.fspath(pattern))]
    seen: set[str] = set()
    for file in files:
        if file.path in seen:
            raise ChunkDataError(
                f"{file.path} is listed twice, so its samples would repeat. List it once."
            )
        seen.add(file.path)
    return files


def _expand(pattern: str) -> list[File]:
    path = os.path.abspath(os.path.expanduser(pattern))
    if os.path.isfile(path):
        return [_stat(path, named=True)]
    matches = [path] if os.path.isdir(path) else glob.glob(path, recursive=True)
    found = {file for match in matches for file in _walk(match)}
    if not found:
        raise ChunkDataError(
            f"No file is at or matches {pattern} (looked for {path}). Check the path or the glob."
        )
    return [_stat(file, named=False) for file in sorted(found)]


def _walk(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    try:
        names = [name for name in os.listdir(path) if not name.startswith(".")]
    except OSError as error:
        raise _unreadable(path, error) from error
    return [file for name in names for file in _walk(os.path.join(path, name))]


def _stat(path: str, named: bool) -> File:
    try:
        status = os.stat(path)
    except OSError as error:
        raise _unreadable(path, error) from error
    return File(path, status.st_size, _version(status), named)


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def _unreadable(path: str, error: OSError) -> ChunkDataError:
    return ChunkDataError(
        f"{path} cannot be read: {error.strerror}. Check that it exists and that you may read it."
    )
