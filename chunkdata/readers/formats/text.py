"""Plain text, with a line, a paragraph or the file as a sample."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.readers.content import Head
from chunkdata.readers.delimited import NEWLINE, DelimitedFormat, decode_utf8
from chunkdata.readers.format import Format
from chunkdata.readers.formats.prose import ProseFormat
from chunkdata.readers.options import FormatOptions
from chunkdata.readers.pieces import Decoder
from chunkdata.storage.files import File
from chunkdata.tally import Tally

_SEPARATORS = {
    "line": NEWLINE,
    "paragraph": re.compile(rb"\n[ \t\r]*\n"),
    "file": re.compile(rb"\n(?!)"),
}
_PARAGRAPH_END = re.compile(rb"(?:\A|\n)(?:[ \t\r]*\n)+")
_BLANK_TAIL = re.compile(r"\n[ \t\r]*(?:\n|\Z)")


@dataclass(frozen=True)
class TextDecoder(Decoder):
    document: str

    def decode(self, record: bytes, tally: Tally) -> Any:
        return self._tidy(decode_utf8(record))

    def _tidy(self, text: str) -> str:
        # Files that were joined with `cat` have byte-order marks in the middle too.
        text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        if self.document == "paragraph":
            return _BLANK_TAIL.split(text, maxsplit=1)[0]
        return text.removesuffix("\n") if self.document == "line" else text


@dataclass(frozen=True)
class TextFormat(DelimitedFormat):
    name = "text"
    suffixes = (".txt", ".text", ".md", ".markdown", ".rst")

    document: str = "line"

    @classmethod
    def from_head(cls, head: Head, options: FormatOptions) -> Format:
        if options.document == "prose":
            return ProseFormat(head.wrapping, options.limits)
        return cls(options.document or "line", wrapping=head.wrapping, limits=options.limits)

    @classmethod
    def guess_parts(cls, file: File, chunk_bytes: int, options: FormatOptions) -> int:
        return 1 if options.document == "file" else super().guess_parts(file, chunk_bytes, options)

    @property
    def decoder(self) -> Decoder:
        return TextDecoder(self.document)

    @property
    def separator(self) -> re.Pattern[bytes]:
        return _SEPARATORS[self.document]

    @property
    def splittable(self) -> bool:
        return self.document != "file" and self.wrapping.is_plain

    @property
    def tells_of_gaps(self) -> bool:
        return self.document == "line"

    def cuts(self, data: bytes) -> Ints:
        if self.document == "line":
            return super().cuts(data)
        ends = _PARAGRAPH_END.finditer(data) if self.document == "paragraph" else ()
        return np.array(sorted({0, *(match.end() for match in ends), len(data)}))

    def counted(self, record: bytes) -> bytes:
        if self.document == "paragraph":
            record = _PARAGRAPH_END.split(record, maxsplit=1)[0]
        return record if self.document == "file" else super().counted(record)
