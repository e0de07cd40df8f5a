"""Compressed files, read in order and in bounded memory however far they expand."""

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Callable
from typing import Any

import zstandard

from chunkdata.errors import CorruptFile
from chunkdata.reporting import printable

ReadNext = Callable[[int], bytes]

SUFFIXES = frozenset({".gz", ".gzip", ".tgz", ".zst", ".zstd", ".bz2", ".xz"})
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(re.escape(_ZSTD_MAGIC) + b"|" + _ZSTD_SKIPPABLE.pattern),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_LARGEST_WINDOW = 1 << 31
_INPUT_BYTES = 128 << 10
_LARGEST_STEP = 8 << 20
_BUFFER_BYTES = 3 * _INPUT_BYTES


def codec_of(head: bytes) -> str | None:
    return next((codec for codec, magic in _MAGIC.items() if magic.match(head)), None)


class Decompressed:
    """What `read_stored` gives, decompressed. `read(n)` is short only at the end."""

    def __init__(self, path: str, read_stored: ReadNext, codec: str | None) -> None:
        self._path = path
        # Not a method of this object: zstandard's reader hides that cycle from the collector.
        self._stored = _CountedInput(read_stored)
        self._codec = codec
        self._decoder: Any = None
        self._read: ReadNext = self._stored.read
        if codec == "zstd":
            self._decoder = _ZstdFrames(self._read)
            zstd = zstandard.ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
            frames = zstd.stream_reader(self._decoder, _INPUT_BYTES, read_across_frames=True)
            self._read = frames.read
        elif codec:
            self._decoder = _Members(self._read, codec)
            self._read = self._decoder.read

    @property
    def consumed(self) -> int:
        """Stored bytes read so far."""
        return self._stored.consumed

    @property
    def held(self) -> int:
        """The decoder's own memory, which counts towards the shuffle cache's budget."""
        return self._decoder.window + _BUFFER_BYTES if self._decoder else 0

    def read(self, size: int) -> bytes:
        whole = io.BytesIO()  # Joining the parts would hold a long record twice.
        try:
            while size > 0 and (data := self._read(min(size, _LARGEST_STEP))):
                if len(data) == size and not whole.tell():
                    return data
                size -= whole.write(data)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise CorruptFile(
                f"{printable(self._path)}, near byte {self.consumed}: the "
                f"{self._codec or 'file'} stream is cut or corrupt ({error}). Download or write "
                "the file again."
            ) from error
        return whole.getvalue()


class _CountedInput:
    def __init__(self, read: ReadNext) -> None:
        self._read = read
        self.consumed = 0

    def read(self, size: int) -> bytes:
        data = self._read(size)
        self.consumed += len(data)
        return data


class _Members:
    """gzip, bz2 and xz, each of which may be several members one after another.

    `BZ2File` and `LZMAFile` will not do: they take a later member that starts with damage for the
    end of the file. Nor do they tell the window, which counts against the cache. gzip costs
    two lines more here, and counts its input alike in every version of Python.
    """

    def __init__(self, read: ReadNext, codec: str) -> None:
        self._read = read
        self._codec = codec
        self._member: Any = None
        self._input = b""
        self.window = 0

    def read(self, size: int) -> bytes:
        while True:
            if self._member is None and not self._start_member():
                return b""
            given = self._input
            data: bytes = self._member.decompress(given, size)
            # zlib hands back the input that it has not used; the others keep it.
            self._input = getattr(self._member, "unconsumed_tail", b"")
            if self._member.eof:
                self._input, self._member = self._member.unused_data, None
            elif not data and not self._input:
                self._input = self._read(_INPUT_BYTES)
                if not self._input:
                    raise EOFError("it ends before its end marker")
            if data:
                return data

    def _start_member(self) -> bool:
        # Zeros may pad a member.
        while not (start := self._input.lstrip(b"\0")):
            self._input = self._read(_INPUT_BYTES)
            if not self._input:
                return False
        self._input = start
        if self._codec == "gzip":
            self._member, window = zlib.decompressobj(zlib.MAX_WBITS | 16), 32 << 10
        elif self._codec == "bz2":
            self._member, window = bz2.BZ2Decompressor(), 4 << 20
        else:
            self._member = lzma.LZMADecompressor(lzma.FORMAT_XZ, _LARGEST_WINDOW)
            window = _xz_dictionary_bytes(start)
        self.window = max(self.window, window)
        return True


def _xz_dictionary_bytes(start: bytes) -> int:
    """From the LZMA2 filter's entry (id 0x21, one property byte) in the first block's header."""
    match = re.search(rb"\x21\x01([\x00-\x28])", start[14:64])
    return (2 | match[1][0] & 1) << (match[1][0] // 2 + 11) if match else 0


class _ZstdFrames:
    """Passes input on, and follows its headers.

    zstandard's reader ends silently on a cut file, and its `decompressobj`, which knows the end,
    has no limit on its output. `compression.zstd` has both, but does not tell the window, and took
    twice as long on a file with a frame for each record.
    """

    def __init__(self, read: ReadNext) -> None:
        self._read = read
        self._skip = 0  # input before the next header
        self._partial = b""  # the start of a header
        self._in_frame = False
        self._checksum_bytes = 0
        self.window = 0

    def read(self, size: int) -> bytes:
        data = self._read(size)
        if not data and (self._in_frame or self._skip or self._partial):
            raise EOFError("it ends inside a frame")
        buffer, position = self._partial + data, self._skip
        while step := self._pass_header(buffer[position : position + 18]):
            position += step
        self._partial, self._skip = buffer[position:], max(0, position - len(buffer))
        return data

    def _pass_header(self, header: bytes) -> int:
        """The distance to the next header, or 0 if this one is not complete yet."""
        if self._in_frame:
            if len(header) < 3:
                return 0
            block = int.from_bytes(header[:3], "little")
            self._in_frame = not block & 1
            repeats_one_byte = block >> 1 & 3 == 1
            checksum = 0 if self._in_frame else self._checksum_bytes
            return 3 + (1 if repeats_one_byte else block >> 3) + checksum
        if len(header) < 8:
            return 0
        if _ZSTD_SKIPPABLE.match(header):
            return 8 + int.from_bytes(header[4:8], "little")
        if not header.startswith(_ZSTD_MAGIC):
            raise EOFError("other data follows a frame")
        size = zstandard.frame_header_size(header)
        if len(header) < size:
            return 0
        frame = zstandard.get_frame_parameters(header)
        self._in_frame, self._checksum_bytes = True, 4 * frame.has_checksum
        self.window = max(self.window, min(frame.window_size, frame.content_size))
        return size
