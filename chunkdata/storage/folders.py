"""A folder to write to, on a disk or in a bucket. A file appears whole or not at all."""

import errno
import os
import pathlib
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from chunkdata.storage.buckets.bucket import Bucket
from chunkdata.storage.files import Path, StorageError, unreadable
from chunkdata.storage.urls import is_url, open_store, resolve, single_slashes, split_url


def open_folder(path: Path, storage_options: Mapping[str, Any] | None = None) -> "Folder":
    location = resolve(path)
    if not is_url(location):
        return Folder(location)
    if location.startswith(("hf:", "http")):
        raise StorageError(f"{location} is read-only. Use a local folder, s3://, gs:// or az://.")
    root, prefix = split_url(single_slashes(location))
    bucket = open_store(root, storage_options)
    assert isinstance(bucket, Bucket)
    return _BucketFolder(bucket, prefix)


class Folder:
    """On a disk, unless it is a subclass. It pickles. Names are relative, and may hold slashes."""

    def __init__(self, path: str) -> None:
        self.path = path

    def path_of(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}"

    def put(self, name: str, data: bytes) -> None:
        target = pathlib.Path(self.path_of(name))
        # A dot file, which no listing takes for data if the writer is killed.
        scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(scratch, "wb") as opened:
                opened.write(data)
                opened.flush()
                os.fsync(opened.fileno())
            scratch.replace(target)
        except OSError as error:
            with suppress(OSError):
                scratch.unlink()
            raise StorageError(
                f"{target} cannot be written: {error.strerror}. "
                "Check the folder's permissions and free space."
            ) from error

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""
        try:
            return pathlib.Path(self.path_of(name)).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise unreadable(self.path_of(name), error) from error

    def list(self) -> dict[str, int]:
        """The size of each file at any depth, by sorted name. Empty if the folder is missing."""

        def refuse(error: OSError) -> None:
            if error.errno != errno.ENOENT:
                raise unreadable(error.filename, error) from error

        sizes = {}
        for folder, _, names in os.walk(self.path, onerror=refuse):
            for path in (pathlib.Path(folder, name) for name in names):
                with suppress(FileNotFoundError):  # another writer's scratch file, renamed by now
                    sizes[path.relative_to(self.path).as_posix()] = path.stat().st_size
        return dict(sorted(sizes.items()))

    def delete(self, name: str) -> None:
        pathlib.Path(self.path_of(name)).unlink(missing_ok=True)


class _BucketFolder(Folder):
    def __init__(self, bucket: Bucket, prefix: str) -> None:
        super().__init__(bucket.url(prefix))
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""

    def put(self, name: str, data: bytes) -> None:
        self._bucket.put(self._prefix + name, data)

    def read(self, name: str) -> bytes | None:
        return self._bucket.get(self._prefix + name)

    def list(self) -> dict[str, int]:
        entries, _ = self._bucket.scan(self._prefix, recursive=True)
        return {entry.key.removeprefix(self._prefix): entry.size for entry in sorted(entries)}

    def delete(self, name: str) -> None:
        self._bucket.delete(self._prefix + name)
