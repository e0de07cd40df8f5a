"""What every remote back end offers."""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from chunkdata.storage.files import StorageError
from chunkdata.storage.retries import Retries


class ObjectInfo(NamedTuple):
    """What a listing says of one object."""

    key: str
    size: int
    version: str  # empty if the server offers nothing that tells versions apart


class Store(ABC):
    """A bucket, repository or web site. It holds settings and no client, so it pickles.

    A folder is given as the start of its keys: "" or "data/".
    """

    can_list = True

    def __init__(self, root: str, retry_config: Mapping[str, Any]) -> None:
        self.root = root
        self.retries = Retries(retry_config)
        # Equal in all copies of this store, so that those in one process share a client.
        self.token = uuid.uuid4().hex

    def url(self, key: str) -> str:
        """For messages, so it holds no secret."""
        return f"{self.root}/{key}"

    def identity(self, key: str) -> str:
        """Differs between any two objects."""
        return self.url(key)

    def spell(self, name: str, like: str) -> str:
        """A name as part of a key, written in the manner of the key `like`."""
        return name

    @abstractmethod
    def stat(self, key: str) -> ObjectInfo | None:
        """None for a folder, or for nothing."""

    def stat_together(self, keys: Sequence[str]) -> dict[str, ObjectInfo | None]:
        """Empty unless one request can ask for many keys."""
        return {}

    @abstractmethod
    def scan(self, folder: str, recursive: bool) -> tuple[list[ObjectInfo], list[str]]:
        """The files in a folder and, unless `recursive`, the keys of its subfolders."""

    def survey(self, folder: str, most_requests: int) -> list[ObjectInfo] | None:
        """All files below a folder, where requests are rationed and that few of them will do."""
        return None

    @abstractmethod
    def read(self, entry: ObjectInfo, start: int, stop: int) -> bytes:
        """A range, not empty, of exactly that version."""


class Refused(StorageError):
    """Status 403. S3 also says this of a missing key, to those who may not list its folder."""


def brief(message: str) -> str:
    """A client's message on one line, without the passwords and query strings of its URLs."""
    message = re.sub(r"(https?://)(?:[^\s/@]*@)?([^\s?]*)\S*", r"\1\2", message)
    return " ".join(message.split())[:600].rstrip(".")
