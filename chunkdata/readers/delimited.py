"""Text files whose records end at a separator, split by byte range with no scan.

The boundary for offset x is the end of the first separator that begins at or after x - 1. A chunk
holds the bytes between the boundaries for its two ends, so neighbours agree without meeting:

    offsets      0         10        20        30
    file         aaaa\\nbbbbbbb\\ncc\\nddddddddddddddd\\n
    chunks       |0-----------|1--------------------|     chunk 2 is empty
"""

import codecs
import io
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints
from chunkdata.errors import BadSample
from chunkdata.readers.content import Content, Head, Wrapping
from chunkdata.readers.format import Format, count_ranges, part_range
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import SLACK_BYTES, FormatOptions, Limits
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.readers.records import RawRecords
from chunkdata.storage.files import File

NEWLINE = re.compile(rb"\n")
_LARGEST_READ = 8 << 20

# For a long line at this place, what sees its bytes as they arrive, and may refuse it.
Watch = Callable[[str], Callable[[bytes], None]]

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class DelimitedFormat(Format):
    """By default a record is a line, and blank ones are passed over."""

    is_text = True

    wrapping: Wrapping
    limits: Limits

    @classmethod
    def from_head(cls, head: Head, options: FormatOptions) -> Format:
        return cls(wrapping=head.wrapping, limits=options.limits)

    @property
    @abstractmethod
    def decoder(self) -> Decoder: ...

    @property
    def separator(self) -> re.Pattern[bytes]:
        return NEWLINE

    @property
    def watch(self) -> Watch | None:
        return None

    @property
    def splittable(self) -> bool:
        return self.wrapping.is_plain

    @property
    def tells_of_gaps(self) -> bool:
        """Whether a piece says that blank lines lay among its records."""
        return False

    def cuts(self, data: bytes) -> Ints:
        """Where the records of `data` begin, and its length. They keep every byte."""
        return np.concatenate([[0], _newlines(memoryview(data)[:-1]) + 1, [len(data)]])

    def counted(self, record: bytes) -> bytes:
        """What counts towards the limit on a record."""
        return record.removesuffix(b"\n").removesuffix(b"\r")

    def holds_text(self, records: RawRecords) -> NDArray[np.bool_]:
        return _not_blank(records)

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return count_ranges(file.size, chunk_bytes) if self.splittable else 1

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        if self.splittable:
            yield from self._range(file, *part_range(file.size, part, parts), needs.piece_bytes)
        elif part == 0:
            yield from self._from_start(file, needs.piece_bytes)

    def _range(self, file: File, start: int, stop: int, piece_bytes: int) -> Iterator[Piece]:
        offset = max(0, start - 1)
        scanner = Scanner(file, file.read, self.separator, self.limits, offset, self.watch)
        count = max(1, round((stop - start) / piece_bytes))
        for number in range(count):
            low, high = (start + end for end in part_range(stop - start, number, count))
            if number == 0 and start > 0 and not scanner.skip_partial_record(high, stop):
                yield Piece.empty(stop - start)
                return
            offset = scanner.offset
            piece = self._piece(file, scanner.take_until(high), offset, None)
            piece.extent, piece.last = high - low, high == stop
            yield piece

    def _from_start(self, file: File, piece_bytes: int) -> Iterator[Piece]:
        with self.wrapping.open(file) as content:
            scanner = Scanner.of_content(file, content, self.separator, self.limits, self.watch)
            line = 1
            while not scanner.finished:
                offset = scanner.offset
                data = scanner.take_until(offset + piece_bytes)
                piece = self._piece(file, data, offset, line)
                # Counting takes a pass over the data, which lines with no blanks can do without.
                whole_lines = self.separator is NEWLINE and len(data) == _bytes_in(piece)
                line += len(piece.records) if whole_lines else data.count(b"\n")
                del data
                yield content.account(piece, scanner.finished)

    def _piece(self, file: File, data: bytes, offset: int, line: int | None) -> Piece:
        if offset == 0 and data.startswith(codecs.BOM_UTF8):
            data, offset = data[3:], 3
        cuts = self.cuts(data) if data and not data.isspace() else np.zeros(1, np.int64)
        records = RawRecords(np.frombuffer(data, np.uint8)[: cuts[-1]], cuts)
        starts, sizes = cuts[:-1], np.diff(cuts)
        if line is None:
            unit, positions = "byte", offset + starts
        elif self.separator is NEWLINE:
            unit, positions = "line", line + np.arange(len(starts))
        else:
            unit, positions = "line", line + np.searchsorted(_newlines(data), starts)
        for long in np.flatnonzero(sizes > self.limits.record_bytes):
            size = len(self.counted(data[cuts[long] : cuts[long + 1]]))
            self.limits.check_record(size, f"{file.path}, {unit} {positions[long]}")
        kept = self.holds_text(records)
        if not kept.all():
            records, sizes, positions = records.only(kept), sizes[kept], positions[kept]
        sizes += RECORD_OVERHEAD
        piece = Piece(records, sizes, file.path, unit, positions, self.decoder)
        if self.tells_of_gaps and len(records) < len(kept):
            # Blank lines at the end of the file move no other line.
            piece.has_gaps = offset + len(data) < file.size or not kept[: len(records)].all()
        return piece


def _newlines(data: bytes | memoryview) -> Ints:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))


def _not_blank(records: RawRecords) -> NDArray[np.bool_]:
    data, starts = records.data, records.cuts[:-1]
    if (begin_with_text := data[starts] > ord(" ")).all():
        return begin_with_text
    is_text = (data != ord(" ")) & ((data < ord("\t")) | (data > ord("\r")))
    return np.logical_or.reduceat(is_text, starts)


def _bytes_in(piece: Piece) -> int:
    return int(piece.sizes.sum()) - RECORD_OVERHEAD * len(piece.records)


class Scanner:
    """Reads forwards, and hands out bytes up to boundaries."""

    def __init__(
        self,
        file: File,
        read: Callable[[int, int], bytes],
        separator: re.Pattern[bytes],
        limits: Limits,
        offset: int,
        watch: Watch | None = None,
    ) -> None:
        self._file = file
        self._read = read
        self._separator = separator
        self._limits = limits
        self._watch = watch
        self._buffer = b""
        self._at_end = False
        self._blank_bytes = 0
        self._separator_at = -1  # where the last one passed begins
        self.offset = offset

    @classmethod
    def of_content(
        cls,
        file: File,
        content: Content,
        separator: re.Pattern[bytes],
        limits: Limits,
        watch: Watch | None = None,
    ) -> "Scanner":
        return cls(file, lambda low, high: content.read(high - low), separator, limits, 0, watch)

    @property
    def finished(self) -> bool:
        return self._at_end and not self._buffer

    def has_more(self) -> bool:
        self._load(self.offset + 1)
        return not self.finished

    def skip_partial_record(self, read_to: int, stop: int) -> bool:
        """Move to the first boundary. False if it belongs to a later chunk."""
        self._load(read_to)
        while (newline := self._buffer.find(b"\n")) < 0:
            self.offset, self._buffer = self.offset + len(self._buffer), b""
            if self._at_end or self.offset >= stop - 1:
                return False
            self._load(min(stop, self.offset + (1 << 20)))
        if self.offset + newline >= stop - 1:
            return False
        self._cut(0)
        return self._separator_at < stop - 1

    def take_until(self, target: int) -> bytes:
        if target - 1 <= self._separator_at:
            return b""
        if target <= self.offset:
            # Within the last separator, whose final newline may begin the next one too.
            self._buffer, self.offset = b"\n" + self._buffer, self.offset - 1
            return self._cut(0)[1:]
        self._load(target)
        data = self._cut(target - 1 - self.offset)
        # Endless blank lines count as one long record.
        self._blank_bytes = self._blank_bytes + len(data) if data.isspace() else 0
        self._limits.check_record(self._blank_bytes, f"{self._file.path}, near byte {self.offset}")
        return data

    def take_lines(self, size: int) -> bytes:
        """The whole lines in about `size` bytes. A longer one comes alone, so it needs no copy."""
        self._load(self.offset + size)
        return self.take_until(self.offset + max(1, self._buffer.rfind(b"\n") + 1))

    def _cut(self, index: int) -> bytes:
        """All bytes up to the end of the next separator from `index` on."""
        match = self._separator.search(self._buffer, index)
        if match or self._at_end:
            start, end = match.span() if match else (len(self._buffer),) * 2
            data, self._buffer = self._buffer[:end], self._buffer[end:]
        else:
            start, data = self._read_on(index)
        self._separator_at = self.offset + start
        self.offset += len(data)
        return data

    def _read_on(self, index: int) -> tuple[int, bytes]:
        """Where that separator begins, and those bytes. They grow in place, as they may be huge."""
        whole, more, resume, match = io.BytesIO(self._buffer), self._buffer, -1, None
        line = more.rfind(b"\n") + 1
        watch = self._watch and self._watch(f"{self._file.path}, byte {self.offset + line}")
        where, size = f"{self._file.path}, near byte {self.offset + index}", whole.seek(0, 2)
        while not match and not self._at_end:
            self._limits.check_record(size - index - SLACK_BYTES, where)
            if watch:
                watch(more[more.rfind(b"\n") + 1 :])
            # A separator that the new bytes complete begins at the last newline or later.
            if (newline := more.rfind(b"\n")) >= 0 and size - len(more) + newline >= index:
                resume = size - len(more) + newline
            more = self._fetch(self.offset + size, min(max(size - index, 4096), _LARGEST_READ))
            whole.write(more)
            with whole.getbuffer() as view:
                match = self._separator.search(view, size if resume < 0 else resume)
            size += len(more)
        start, end = match.span() if match else (size, size)
        self._buffer = more[len(more) - (size - end) :]
        whole.truncate(end)
        return start, whole.getvalue()

    def _load(self, target: int) -> None:
        end = self.offset + len(self._buffer)
        if target > end and not self._at_end:
            self._buffer += self._fetch(end, target - end)

    def _fetch(self, start: int, size: int) -> bytes:
        # A little more than asked usually reaches the next separator in the same request.
        size += max(1024, size // 32)
        data = self._read(start, start + size)
        self._at_end = len(data) < size
        return data


def replace_surrogates(text: str) -> tuple[str, int]:
    """With U+FFFD for each lone surrogate, and their number."""
    return _SURROGATE.subn("\ufffd", text)


def decode_utf8(record: bytes) -> str:
    try:
        return record.decode()
    except UnicodeDecodeError as error:
        raise BadSample(
            f"byte {error.start} of the record (0x{record[error.start]:02x}) is not UTF-8. "
            'Name the encoding of the file, as in encoding="cp1252".'
        ) from error
