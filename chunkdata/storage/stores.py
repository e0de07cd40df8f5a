"""What every remote back end offers, and the objects that each process must make for itself."""

import os
import re
import threading
import uuid
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

from chunkdata.errors import ChunkDataError

T = TypeVar("T")

_MOST_PER_PROCESS = 256


class Refused(ChunkDataError):
    """Status 403. S3 also says this of a missing key, to those who may not list its folder."""


class Entry(NamedTuple):
    key: str
    size: int
    version: str  # empty if the server offers nothing that tells versions apart


class Store(ABC):
    """A bucket, repository or web site. It holds settings and no client, so it pickles."""

    can_list = True

    def __init__(self, root: str) -> None:
        self.root = root
        # Equal in all copies of this store, so that those in one process share a client.
        self.token = uuid.uuid4().hex

    def url(self, key: str) -> str:
        """For messages, so it holds no secret."""
        return f"{self.root}/{key}"

    def identity(self, key: str) -> str:
        """Differs between any two objects."""
        return self.url(key)

    @abstractmethod
    def stat(self, key: str) -> Entry | None: ...

    @abstractmethod
    def scan(self, folder: str, recursive: bool) -> tuple[list[Entry], list[str]]:
        """The files in a folder and, unless `recursive`, the keys of its subfolders."""

    @abstractmethod
    def read(self, entry: Entry, start: int, stop: int) -> bytes:
        """A range, not empty, of exactly that version."""


def brief(message: str) -> str:
    """A client's message on one line, without the passwords and query strings of its URLs."""
    message = re.sub(r"(https?://)(?:[^\s/@]*@)?([^\s?]*)\S*", r"\1\2", message)
    return " ".join(message.split())[:600].rstrip(".")


class _ProcessObjects:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.objects: OrderedDict[Hashable, Any] = OrderedDict()


# A forked child leaves its parent's objects alone: even freeing one may wait for a lost thread.
_by_process: dict[int, _ProcessObjects] = {}


def per_process(key: Hashable, make: Callable[[], T]) -> T:
    """This process's object for that key. Those unused for longest are dropped."""
    mine = _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), _ProcessObjects())
    with mine.lock:
        if key not in mine.objects:
            mine.objects[key] = make()
            if len(mine.objects) > _MOST_PER_PROCESS:
                mine.objects.popitem(last=False)
        mine.objects.move_to_end(key)
        return cast(T, mine.objects[key])
