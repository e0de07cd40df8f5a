"""The file format that users subclass, and its adapter to the protocol of ours."""

import io
import numbers
import os
import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from chunkdata.errors import BadSample, ChunkDataError, CorruptFile, describe_failure
from chunkdata.readers.content import Content, Head, Wrapping, is_compressed
from chunkdata.readers.format import Format, damaged
from chunkdata.readers.impostors import refuse_pointer
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import Limits
from chunkdata.readers.origins import Origin
from chunkdata.readers.pieces import Decoder, Piece
from chunkdata.readers.records import Records
from chunkdata.readers.user_code import settings_of
from chunkdata.storage.files import File
from chunkdata.tally import Tally
from chunkdata.workers import dumps

_BUFFER_BYTES = 64 << 10
_VALUE_BYTES = 48  # an object, and the reference to it


class FileFormat(ABC):
    """A kind of file, for `format=`. Only `records` is required.

    Its public attributes are its settings, and a resume is refused if one has changed. Its
    methods run in several threads at once.

    Attributes:
        suffixes: The endings of the files to read in a folder or glob, without that of a codec.
            If empty, any.
    """

    suffixes: Sequence[str] = ()

    @abstractmethod
    def records(self, file: BinaryIO) -> Iterable[Any]:
        """Yields a file's records, the same each time: bytes, text, numbers, arrays, or lists and
        dicts of those. `file` is decompressed, and cannot seek. Raises `BadSample` at damage.
        """

    def decode(self, record: Any) -> Any:
        """Makes a sample of a record, after the shuffle. Raises `BadSample` for a bad one."""
        return record


class CustomFormat(Format):
    """A user's format under the protocol of ours. Each file is one chunk."""

    name = "custom"

    def __init__(self, user: FileFormat, limits: Limits) -> None:
        self._user, self._limits, self._decoder = user, limits, _UserDecoder(user)
        self.title = type(user).__name__
        given = (user.suffixes,) if isinstance(user.suffixes, str) else user.suffixes
        self.endings = tuple(suffix.lower() for suffix in given)
        # Which files are read is in the fingerprint already.
        self._settings = settings_of(user, FileFormat, without=["suffixes"])

    def __repr__(self) -> str:
        return f"{self.title}({self._settings})"

    def takes(self, file: File) -> bool:
        name = file.name.lower()
        names = (name, os.path.splitext(name)[0]) if is_compressed(file.name) else (name,)
        return not self.endings or any(each.endswith(self.endings) for each in names)

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return 1

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        if part:
            return
        head = Head(file)
        refuse_pointer(file, head.stored)
        if is_compressed(file.name) and not file.size:
            raise damaged(file.path, "it is empty")
        # The name decides, since a binary format may begin with any bytes, a codec's included.
        wrapping = head.wrapping if is_compressed(file.name) else Wrapping()
        with wrapping.open(file) as content:
            records = self._records(_RawContent(file.path, content, self._limits))
            yield from content.gather(records, "record", self._decoder, needs.piece_bytes)

    def _records(self, raw: "_RawContent") -> Iterator[tuple[Any, int, int]]:
        try:
            records = self._user.records(io.BufferedReader(raw, _BUFFER_BYTES))
            if records is None or isinstance(records, str | bytes | Mapping):
                raise _Unfit(f"it returned {type(records).__name__}. Yield the records.")
            for record in records:
                origin, size = raw.origin, _size_of(record)
                self._limits.check_record(size, str(origin))
                yield (origin, record), size + 3 * _VALUE_BYTES, origin.position
                raw.begin_record()
        except BadSample as error:
            raise CorruptFile(f"{raw.origin}: {error}") from error
        except _Unfit as error:
            raise ChunkDataError(f"{raw.origin}: {self.title}.records failed: {error}") from None
        except ChunkDataError:
            raise
        except Exception as error:
            raise ChunkDataError(
                f"{raw.origin}: {self.title}.records failed with {describe_failure(error)}"
                f"{_advice(error)}"
            ) from error


class _Unfit(Exception):
    """What a user's `records` gave cannot be a record."""


def _advice(error: Exception) -> str:
    """For the usual mistakes: taking the file for text, for a path, or for one that can seek.

    Only their words tell them from other errors of their classes, for which this would mislead.
    """
    if isinstance(error, io.UnsupportedOperation) and "seekable" in str(error):
        return " If you must seek, and the file fits in memory, use io.BytesIO(file.read())."
    if re.search(r"bytes.*\bstr(ings?)?\b|\bstr(ings?)?\b.*bytes", str(error)):
        return ". The file is open already, and gives bytes. For text, wrap it in io.TextIOWrapper."
    return ""


def _size_of(value: Any) -> int:
    """A run's order depends on it, so it is not `getsizeof`, which varies with Python."""
    if isinstance(value, bytes | bytearray | str):
        return len(value)
    if value is None or isinstance(value, numbers.Number):
        return 0
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return sum(map(_size_of, value)) + _VALUE_BYTES * len(value)
    if isinstance(size := getattr(value, "nbytes", None), int):
        return size
    raise _Unfit(
        f"the shuffle cache cannot tell the size of a {type(value).__name__}. Yield bytes, text, "
        "numbers, arrays, or lists and dicts of those, and make other objects in decode()."
    )


class _RawContent(io.RawIOBase):
    """A file's content as a file object, which stops a record that never ends."""

    def __init__(self, path: str, content: Content, limits: Limits) -> None:
        self.name, self._content, self._limits = path, content, limits
        self.origin = Origin(path, "record", 0)  # of the record that is being read
        self._position = self._record_start = 0

    def begin_record(self) -> None:
        self.origin = Origin(self.name, "record", self.origin.position + 1)
        self._record_start = self._position

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        taken = self._position - self._record_start - _BUFFER_BYTES
        self._limits.check_record(taken, str(self.origin))
        data = self._content.read(min(len(buffer), 16 * _BUFFER_BYTES))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _UserDecoder(Decoder):
    def __init__(self, user: FileFormat) -> None:
        self._user = user

    def decode(self, record: tuple[Origin, Any], tally: Tally) -> Any:
        origin, content = record
        try:
            return self._user.decode(content)
        except BadSample:
            raise
        except Exception as error:
            raise ChunkDataError(
                f"{origin}: {type(self._user).__name__}.decode failed with "
                f"{describe_failure(error)}. For a bad record, raise BadSample."
            ) from error

    def decode_clean(self, records: Records) -> None:
        """No trial run, since a user's `decode` may edit its record in place."""

    def __getstate__(self) -> bytes:
        try:
            return dumps(self._user)
        except Exception as error:  # pickling raises whatever the objects do
            raise ChunkDataError(
                f"To reach worker processes, the format {type(self._user).__name__} must pickle: "
                f"{error}. Define it at the top level of a module, or use num_workers=0."
            ) from error

    def __setstate__(self, state: bytes) -> None:
        self._user = pickle.loads(state)
