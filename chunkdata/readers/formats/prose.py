"""Text files whose documents span lines: prose, and documents with a separator line between."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints
from chunkdata.readers.content import Wrapping
from chunkdata.readers.delimited import NEWLINE, DelimitedFormat, Scanner, decode_utf8
from chunkdata.readers.format import Format, count_ranges, part_range
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.readers.records import RawRecords
from chunkdata.storage.files import File
from chunkdata.tally import Tally

# How corpora spell the end of a document, whichever tokenizer reads them later.
END_MARKS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eos|>", "<｜end▁of▁sentence｜>"),
    *("</s>", "<eos>", "<EOS>", "[EOS]"),
)
END_MARK = b"(?:%s)" % "|".join(map(re.escape, END_MARKS)).encode()
SEPARATOR_LINE = re.compile(rb"^[ \t]*%s[ \t\r]*$\n?" % END_MARK, re.MULTILINE)
_SEPARATOR = re.compile(rb"\n[ \t]*%s[ \t\r]*\n" % END_MARK)
_NO_DOCUMENT = re.compile(rb"\s*(?:%s\s*)?" % END_MARK)


class Passage(str):
    """A part of a long text. Only the first gets a BOS, and only the last an EOS."""

    opens = closes = False


def _text_of(record: bytes) -> str:
    return decode_utf8(record).removeprefix("\ufeff").replace("\r\n", "\n")


@dataclass(frozen=True)
class _PassageDecoder(Decoder):
    opens: bool
    closes: bool

    def decode(self, record: bytes, tally: Tally) -> Any:
        if self.opens and self.closes:
            return _text_of(record)
        passage = Passage(_text_of(record))
        passage.opens, passage.closes = self.opens, self.closes
        return passage


@dataclass(frozen=True)
class ProseFormat(Format):
    """One document, in passages that end at the first line's end after each point of a grid.

    So they follow from the text alone, and not from the size of chunks or pieces.
    """

    name = "text"

    wrapping: Wrapping
    limits: Limits

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return count_ranges(file.size, chunk_bytes) if self.wrapping.is_plain else 1

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        if self.wrapping.is_plain:
            yield from self._range(file, *part_range(file.size, part, parts), needs.passage_bytes)
        elif part == 0:
            yield from self._from_start(file, needs.passage_bytes)

    def _range(self, file: File, low: int, high: int, grid: int) -> Iterator[Piece]:
        start, stop = (edge + -edge % grid for edge in (low, high))
        scanner = Scanner(file, file.read, NEWLINE, self.limits, max(0, start - 1))
        if start == stop or (start and not scanner.skip_partial_record(start + grid, stop)):
            yield Piece.empty(min(stop, file.size) - min(start, file.size))
            return
        for target in range(start + grid, stop + 1, grid):
            piece = self._piece(file, scanner, target, None)
            piece.extent, piece.last = min(target, file.size) - (target - grid), target == stop
            yield piece

    def _from_start(self, file: File, grid: int) -> Iterator[Piece]:
        with self.wrapping.open(file) as content:
            scanner, line = Scanner.of_content(file, content, NEWLINE, self.limits), 1
            while not scanner.finished:
                piece = self._piece(file, scanner, (scanner.offset // grid + 1) * grid, line)
                line += sum(record.count(b"\n") for record in piece.records)
                yield content.account(piece, scanner.finished)

    def _piece(self, file: File, scanner: Scanner, target: int, line: int | None) -> Piece:
        offset, data = scanner.offset, scanner.take_until(target)
        decoder = _PassageDecoder(offset == 0, not scanner.has_more())
        is_blank = decoder.opens and not data.removeprefix(codecs.BOM_UTF8).strip()
        records = [data] if data and not is_blank else []
        unit, position = ("byte", offset) if line is None else ("line", line)
        sizes = np.full(len(records), len(data) + RECORD_OVERHEAD)
        return Piece(records, sizes, file.path, unit, np.full(len(records), position), decoder)


@dataclass(frozen=True)
class _SeparatedDecoder(Decoder):
    def decode(self, record: bytes, tally: Tally) -> Any:
        last_line = record.rfind(b"\n", 0, -1) + 1
        is_ended = SEPARATOR_LINE.match(record, last_line)
        return _text_of(record[:last_line] if is_ended else record).strip("\n")


@dataclass(frozen=True)
class SeparatedFormat(DelimitedFormat):
    """Documents that end at a line such as <|endoftext|>."""

    name = "text"

    @property
    def decoder(self) -> Decoder:
        return _SeparatedDecoder()

    @property
    def separator(self) -> re.Pattern[bytes]:
        return _SEPARATOR

    def cuts(self, data: bytes) -> Ints:
        ends = (match.end() for match in SEPARATOR_LINE.finditer(data))
        return np.array(sorted({0, *ends, len(data)}))

    def holds_text(self, records: RawRecords) -> NDArray[np.bool_]:
        return np.array([not _NO_DOCUMENT.fullmatch(each) for each in records.views()], bool)
