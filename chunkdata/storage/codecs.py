"""Compressed files as streams, in bounded memory."""

import gzip
import io
import zlib
from typing import Any, BinaryIO

import zstandard

from chunkdata.errors import ChunkDataError
from chunkdata.storage.files import File

SUFFIXES = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}


def codec_of(head: bytes) -> str | None:
    return next((codec for magic, codec in _MAGIC.items() if head.startswith(magic)), None)


class Decompressed:
    """Reads a compressed file from its start. `read(n)` is short only at the end."""

    def __init__(self, file: File, codec: str) -> None:
        self._file = file
        self._codec = codec
        self._raw = file.open()
        self._stream: io.BufferedIOBase
        # The decoder's own memory, which counts towards the shuffle cache's budget.
        self.held = 128 << 10
        if codec == "gzip":
            self._stream = gzip.GzipFile(fileobj=self._raw)
        else:
            self._stream = io.BufferedReader(_ZstdFrames(self._raw))
            self.held = 2 << 20

    @property
    def consumed(self) -> int:
        """Compressed bytes read so far."""
        return self._raw.tell()

    def read(self, size: int) -> bytes:
        try:
            return self._stream.read(size)
        except (EOFError, OSError, zlib.error, zstandard.ZstdError) as error:
            raise ChunkDataError(
                f"{self._file.path}, near byte {self.consumed}: the {self._codec} stream is cut "
                f"or corrupt ({error}). Download or write the file again."
            ) from error

    def close(self) -> None:
        self._raw.close()


class _ZstdFrames(io.RawIOBase):
    """zstandard's own stream reader ends silently on a cut file; this one raises."""

    def __init__(self, raw: BinaryIO) -> None:
        self._raw = raw
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame: Any = None
        self._input = b""
        self._output = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            data, self._input = self._input or self._raw.read(32 << 10), b""
            if not data:
                if self._frame is not None:
                    raise EOFError("it ends inside a frame")
                return 0
            self._frame = self._frame or self._decompressor.decompressobj()
            self._output = memoryview(self._frame.decompress(data))
            if self._frame.eof:
                self._input, self._frame = self._frame.unused_data, None
        size = min(len(buffer), len(self._output))
        buffer[:size], self._output = self._output[:size], self._output[size:]
        return size
