"""Reading a file from its start, decompressed and as UTF-8."""

import codecs
import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkdata.errors import ChunkDataError, CorruptFile
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.storage.codecs import SUFFIXES as CODEC_SUFFIXES
from chunkdata.storage.codecs import Decompressed, ReadNext, codec_of
from chunkdata.storage.files import File

_HEAD_BYTES = 8 << 10
_TEXT_STEP = 256 << 10
# Of a remote file. Local ones are charged too, since the order must not depend on the place.
_READ_AHEAD_BYTES = 1 << 20


@dataclass(frozen=True)
class Wrapping:
    """How a file's content is stored."""

    codec: str | None = None
    encoding: str = "utf-8"
    cr_lines: bool = False  # lines end in a bare carriage return

    @property
    def is_plain(self) -> bool:
        return self == Wrapping()

    def open(self, file: File) -> "OpenContent":
        return OpenContent(file, self)


def is_compressed(name: str) -> bool:
    return os.path.splitext(name.lower())[1] in CODEC_SUFFIXES


class Head:
    """The start of a file, which grows in few requests as far as detection needs it."""

    def __init__(self, file: File, wrapping: Wrapping | None = None) -> None:
        self.file = file
        self.stored = file.read(0, _HEAD_BYTES)
        self.wrapping = wrapping or Wrapping(codec_of(self.stored))

    def content(self, size: int) -> bytes:
        position = 0

        def read(most: int) -> bytes:
            nonlocal position
            if position == len(self.stored) < self.file.size:
                self.stored += self.file.read(position, 3 * position)
            data = self.stored[position : position + most]
            position += len(data)
            return data

        return Content(self.file, read, self.wrapping).read(size)

    def text(self, size: int) -> bytes:
        return self.content(size).removeprefix(codecs.BOM_UTF8)

    def refuse_codec(self, format_name: str) -> None:
        if codec := self.wrapping.codec:
            raise ChunkDataError(
                f"{self.file.path} is compressed as a whole with {codec}, and a file of its format "
                f"({format_name}) is read by ranges. Decompress it."
            )


class Content:
    """What a file holds within its wrapping. `read(n)` is short only at the end.

    No TextIOWrapper: pieces are cut by UTF-8 bytes, and their bounds decide the order of a run.
    """

    def __init__(self, file: File, read_stored: ReadNext, wrapping: Wrapping) -> None:
        self._file = file
        self._encoding = wrapping.encoding
        self._bytes = Decompressed(file.path, read_stored, wrapping.codec)
        self._text: Any = None
        if wrapping.encoding != "utf-8" or wrapping.cr_lines:
            self._text = codecs.getincrementaldecoder(wrapping.encoding)()
        if wrapping.cr_lines:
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
        """Pieces of the records that are read from it, each given with its size and position."""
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


class OpenContent(Content):
    """No `contextmanager`: in Python 3.10 it ties a generator that is closed early into a cycle."""

    def __init__(self, file: File, wrapping: Wrapping) -> None:
        self._stored = file.open()
        super().__init__(file, self._stored.read, wrapping)

    def __enter__(self) -> Content:
        return self

    def __exit__(self, *_: object) -> None:
        self._stored.close()
