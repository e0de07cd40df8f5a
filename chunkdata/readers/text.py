"""Plain text, with a document per line, paragraph or file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from chunkdata.errors import BadSample, check_choice
from chunkdata.readers.delimited import NEWLINE, DelimitedFormat
from chunkdata.readers.files import FileReader
from chunkdata.readers.pieces import Decoder
from chunkdata.storage.files import File, Paths, list_files
from chunkdata.tally import Tally

_SEPARATORS = {
    "line": NEWLINE,
    "paragraph": re.compile(rb"\n[ \t\r]*\n"),
    "file": re.compile(rb"\A(?!)"),
}
_PARAGRAPH_END = re.compile(rb"(?:\A|\n)(?:[ \t\r]*\n)+")
_BLANK_TAIL = re.compile(r"\n[ \t\r]*(?:\n|\Z)")


def decode_utf8(record: bytes) -> str:
    try:
        return record.decode()
    except UnicodeDecodeError as error:
        raise BadSample(
            f"byte {error.start} of the record (0x{record[error.start]:02x}) is not UTF-8. "
            "Convert the file to UTF-8."
        ) from error


@dataclass(frozen=True)
class TextDecoder(Decoder):
    document: str

    def decode_clean(self, records: list[bytes]) -> list[Any]:
        return [self._tidy(record.decode()) for record in records]

    def decode(self, record: bytes, tally: Tally) -> Any:
        return self._tidy(decode_utf8(record))

    def _tidy(self, text: str) -> str:
        text = text.replace("\r\n", "\n")
        if self.document == "paragraph":
            return _BLANK_TAIL.split(text, maxsplit=1)[0]
        return text.removesuffix("\n") if self.document == "line" else text


@dataclass(frozen=True)
class TextFormat(DelimitedFormat):
    document: str = "line"

    def __post_init__(self) -> None:
        check_choice("document", self.document, _SEPARATORS)

    @property
    def decoder(self) -> Decoder:
        return TextDecoder(self.document)

    @property
    def separator(self) -> re.Pattern[bytes]:
        return _SEPARATORS[self.document]

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return 1 if self.document == "file" else super().count_parts(file, chunk_bytes)

    def split(self, data: bytes) -> list[bytes]:
        if self.document == "line":
            return super().split(data)
        ends = _PARAGRAPH_END.finditer(data) if self.document == "paragraph" else ()
        cuts = [0, *(match.end() for match in ends), len(data)]
        return [data[start:stop] for start, stop in pairwise(cuts) if stop > start]


class TextReader(FileReader):
    """Text files as strings, one for each "line", "paragraph" or "file"."""

    def __init__(
        self,
        paths: Paths,
        *,
        document: str = "line",
        chunk_bytes: int | str | None = None,
        on_error: str = "raise",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        form = TextFormat(document)
        files = list_files(paths, storage_options)
        super().__init__([(file, form) for file in files], chunk_bytes, on_error)
