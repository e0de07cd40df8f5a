"""Reading a file from its start, decompressed and as UTF-8, and remembering what it has shown."""

import codecs
import io
import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from chunkdata.errors import CorruptFile
from chunkdata.readers.files import Format, Limits
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.storage.codecs import Decompressed, Read
from chunkdata.storage.files import File

_HEAD_BYTES = 8 << 10
_TEXT_STEP = 256 << 10
# Of a remote file. Local ones are charged too, since the order must not depend on the place.
_READ_AHEAD_BYTES = 1 << 20

T = TypeVar("T")


@dataclass(frozen=True)
class Saved:
    """How a file's content is stored."""

    codec: str | None = None
    encoding: str = "utf-8"
    cr_lines: bool = False  # lines end in a bare carriage return

    @property
    def is_plain(self) -> bool:
        return self == Saved()

    def open(self, file: File) -> "OpenStream":
        return OpenStream(file, self)


@dataclass(frozen=True)
class StreamedFormat(Format):
    """A format that does not split: a file's first chunk is all of it."""

    saved: Saved
    limits: Limits

    @abstractmethod
    def read(self, file: File, stream: "Stream", needs: Needs) -> Iterator[Piece]: ...

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return 1

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        if part == 0:
            with self.saved.open(file) as stream:
                yield from self.read(file, stream, needs)


class Head:
    """The start of a file, which grows in few requests as far as detection needs it."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.stored = file.read(0, _HEAD_BYTES)

    def content(self, saved: Saved, size: int) -> bytes:
        position = 0

        def read(most: int) -> bytes:
            nonlocal position
            if position == len(self.stored) < self.file.size:
                self.stored += self.file.read(position, 3 * position)
            data = self.stored[position : position + most]
            position += len(data)
            return data

        return Stream(self.file, read, saved).read(size)


class Stream:
    """A file's content. `read(n)` is short only at the end.

    No TextIOWrapper: pieces are cut by UTF-8 bytes, and their bounds decide the order of a run.
    """

    def __init__(self, file: File, read_stored: Read, saved: Saved) -> None:
        self._file = file
        self._encoding = saved.encoding
        self._bytes = Decompressed(file.path, read_stored, saved.codec)
        self._text: Any = None
        if saved.encoding != "utf-8" or saved.cr_lines:
            self._text = codecs.getincrementaldecoder(saved.encoding)()
        if saved.cr_lines:
            self._text = io.IncrementalNewlineDecoder(self._text, translate=True)
        self._converted = bytearray()
        self._lines = 0
        self._counted = 0

    def read(self, size: int) -> bytes:
        if self._text is None:
            return self._bytes.read(size)
        while len(self._converted) < size and self._convert(min(size + 4, _TEXT_STEP)):
            pass
        data = bytes(self._converted[:size])
        del self._converted[:size]
        return data

    def _convert(self, size: int) -> bool:
        data = self._bytes.read(size)
        try:
            text = self._text.decode(data, not data)
        except UnicodeError as error:
            before = data[: getattr(error, "start", 0)].count(b"\n")
            raise CorruptFile(
                f"{self._file.path}, near line {self._lines + before + 1}: the text is not "
                f"{self._encoding} ({getattr(error, 'reason', error)}). Name its encoding with "
                "encoding=, or download the file again if it is cut."
            ) from error
        self._lines += text.count("\n")
        self._converted += text.encode()
        return bool(data)

    def account(self, piece: Piece, last: bool) -> Piece:
        """Charge the piece with the stored bytes that were read since the one before."""
        consumed = self._file.size if last else self._bytes.consumed
        piece.extent, self._counted = consumed - self._counted, consumed
        piece.last, piece.held = last, self._bytes.held + _READ_AHEAD_BYTES
        return piece

    def gather(
        self,
        records: Iterable[tuple[Any, int, int]],
        unit: str,
        decoder: Decoder,
        piece_bytes: int,
    ) -> Iterator[Piece]:
        """Pieces from this stream's records, each given with its size and position."""
        batch: list[tuple[Any, int, int]] = []

        def piece(last: bool) -> Piece:
            sizes = np.array([size + RECORD_OVERHEAD for _, size, _ in batch], np.int64)
            positions = np.array([position for _, _, position in batch], np.int64)
            found = [record for record, _, _ in batch]
            batch.clear()
            return self.account(
                Piece(found, sizes, self._file.path, unit, positions, decoder), last
            )

        used = 0
        for entry in records:
            batch.append(entry)
            used += entry[1] + RECORD_OVERHEAD
            if used >= piece_bytes:
                used = 0
                yield piece(last=False)
        yield piece(last=True)


class OpenStream(Stream):
    """No `contextmanager`: in Python 3.10 it ties a generator that is closed early into a cycle."""

    def __init__(self, file: File, saved: Saved) -> None:
        self._stored = file.open()
        super().__init__(file, self._stored.read, saved)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self._stored.close()


class Memo(Generic[T]):
    """A value for each of the latest files, computed once however many threads ask together.

    With `lru_cache`, each chunk that opens at the same time would fetch the same footer again.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._guard = threading.Lock()
        self._entries: dict[tuple[str, str], tuple[threading.Lock, list[T]]] = {}

    def get(self, file: File, compute: Callable[[], T]) -> T:
        if self._process != os.getpid():
            self._reset()  # A fork may have copied a lock that was held.
        key = file.identity or file.path, f"{file.size} {file.version}"
        with self._guard:
            lock, cell = self._entries[key] = self._entries.pop(key, (threading.Lock(), []))
            if len(self._entries) > self._most:
                del self._entries[next(iter(self._entries))]
        with lock:
            if not cell:
                cell.append(compute())
            return cell[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self._most,)
