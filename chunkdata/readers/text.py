"""Plain text, with a document per line, paragraph or file."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkdata.common.arrays import Ints
from chunkdata.common.tally import Tally
from chunkdata.errors import BadSample
from chunkdata.readers.delimited import NEWLINE, DelimitedFormat
from chunkdata.readers.pieces import Decoder

_SEPARATORS = {
    "line": NEWLINE,
    "paragraph": re.compile(rb"\n[ \t\r]*\n"),
    "file": re.compile(rb"\n(?!)"),
}
_PARAGRAPH_END = re.compile(rb"(?:\A|\n)(?:[ \t\r]*\n)+")
_BLANK_TAIL = re.compile(r"\n[ \t\r]*(?:\n|\Z)")
_SURROGATE = re.compile("[\ud800-\udfff]")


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

    document: str = "line"

    @property
    def decoder(self) -> Decoder:
        return TextDecoder(self.document)

    @property
    def separator(self) -> re.Pattern[bytes]:
        return _SEPARATORS[self.document]

    @property
    def splittable(self) -> bool:
        return self.document != "file" and self.saved.is_plain

    def cuts(self, data: bytes) -> Ints:
        if self.document == "line":
            return super().cuts(data)
        ends = _PARAGRAPH_END.finditer(data) if self.document == "paragraph" else ()
        return np.array(sorted({0, *(match.end() for match in ends), len(data)}))
