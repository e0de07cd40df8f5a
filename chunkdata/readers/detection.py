"""Choosing each file's format, by its first bytes as well as its name."""

import codecs
import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from io import BytesIO
from typing import Any, BinaryIO, cast

from chunkdata.errors import ChunkDataError
from chunkdata.readers import impostors
from chunkdata.readers.content import Head, Wrapping, is_compressed
from chunkdata.readers.format import Format, damaged
from chunkdata.readers.formats.csv import CsvFormat
from chunkdata.readers.formats.json import is_json_lines, looks_like_json
from chunkdata.readers.formats.layouts import TextLayouts
from chunkdata.readers.formats.parquet import ParquetFormat
from chunkdata.readers.formats.raw import MediaDecoder, RawFormat
from chunkdata.readers.formats.registry import FORMATS, format_by_magic, format_by_name, split_name
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import FormatOptions
from chunkdata.readers.pieces import Piece
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File
from chunkdata.storage.memo import Memo

# Of more files than this, one is opened for each kind of name.
FEW_FILES = 32
_SAMPLED_SUFFIXES = 8
_REMEMBERED_FILES = 1 << 16
_SMALL_FILE_BYTES = 2 << 20
# Fingerprints name the options that differ from the released defaults.
_SPELLED = {None: "detected", "line": None}
_START_BYTES = 4 << 10
_LONG_START_BYTES = 1 << 20
# UTF-32's marks first, since one begins with UTF-16's.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class DetectedFormat(Format):
    """It detects the format of each file once.

    Every rank builds the reader on its own. So only a few files are looked at then, and the
    chunks of many follow from names and sizes. If a file turns out not to split as its name
    suggested, its first chunk is all of it and the others are empty.
    """

    def __init__(self, files: Sequence[File], options: FormatOptions) -> None:
        self._options = options
        self._formats: Memo[Format] = Memo(_REMEMBERED_FILES)
        self._few = len(files) <= FEW_FILES
        self._layouts = TextLayouts([file for file in files if self._may_be_text(file)])
        if not self._few:
            # One file of each kind shows most mistakes before training starts.
            kinds = {split_name(file.name): file for file in reversed(files)}
            files = list(kinds.values())[-_SAMPLED_SUFFIXES:]
        overlapped(self._prepare, [file for file in files if not file.is_local])
        for file in files:
            self._prepare(file)

    def __repr__(self) -> str:
        # Limits do not change what a position means.
        document = self._options.document
        given = (vars(self._options) | {"document": _SPELLED.get(document, document)}).items()
        changed = ((name, value) for name, value in given if value != getattr(FormatOptions, name))
        return repr({name: value for name, value in changed if not name.startswith("max_")})

    def _may_be_text(self, file: File) -> bool:
        kind = self._options.format or format_by_name(file.name)
        return kind == "text" or (kind is None and self._options.dtype is None)

    def as_released(self) -> "DetectedFormat":
        if self._options.document:
            return self
        released = copy.copy(self)
        released._options = replace(self._options, document="line")
        return released

    def for_each(self, files: Sequence[File]) -> list[Format]:
        """What stands for each. Only that of a text file says how its documents are found."""
        others = self.as_released()
        return [self if self._may_be_text(file) else others for file in files]

    def of(self, file: File) -> Format:
        return self._formats.of(file, lambda: detect(file, self._options))

    def _prepare(self, file: File) -> None:
        if isinstance(form := self.of(file), ParquetFormat):
            form.count_parts(file, 1)  # reads the footer, while other threads read theirs

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        if self._few:
            return self.of(file).count_parts(file, chunk_bytes)
        kind = self._options.format or format_by_name(file.name)
        return FORMATS[kind or "text"].guess_parts(file, chunk_bytes, self._options)

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        fetched = parts == 1 and file.size <= _SMALL_FILE_BYTES
        file = cast(File, _Fetched(file)) if fetched else file
        form = self.of(file)
        if needs.documents and self._options.document is None:
            form = self._layouts.format_of(file, self.of, may_ask=not needs.is_transformed)
        for piece in form.pieces(file, part, parts, needs):
            piece.held += file.size * fetched
            yield piece


class _Fetched:
    """Stands in for a small file, so that detecting and reading it take one request together."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._data = file.read(0, file.size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, start: int, stop: int) -> bytes:
        return self._data[start:stop]

    def open(self) -> BinaryIO:
        return BytesIO(self._data)


def detect(file: File, options: FormatOptions) -> Format:
    """The option `format` decides; else a format's magic, the look of JSON, and the name."""
    kind = options.format or format_by_name(file.name)
    if kind == "raw":  # Any bytes will do, so none are read.
        return RawFormat(options.limits, None if options.format else MediaDecoder())
    # Bare tokens can begin with any bytes, a codec's magic included.
    is_tokens = kind == "tokens" and not is_compressed(file.name)
    head = Head(file, Wrapping() if is_tokens else None)
    impostors.refuse_pointer(file, head.stored)
    if is_tokens:
        impostors.refuse_web_page(file, head.stored)
        return FORMATS["tokens"].from_head(head, options)
    if not file.size and (is_compressed(file.name) or (kind and FORMATS[kind].magic)):
        raise damaged(file.path, "it is empty")

    start = head.content(_START_BYTES)
    marked = format_by_magic(start)
    kind = options.format or marked or kind
    if marked is None or marked != kind:
        if options.format != "text":
            impostors.refuse_web_page(file, head.stored)
        if kind or head.wrapping.codec or not impostors.only_starts_like_pickle(file, start):
            impostors.refuse_unsupported(file, start)
    if kind is None and options.dtype is not None:
        kind = "tokens"

    is_open = not options.format and not marked
    if kind is None or FORMATS[kind].is_text or (is_open and looks_like_json(start)):
        head.wrapping = replace(head.wrapping, encoding=_encoding_of(start, options.encoding))
        start = _settle_line_ends(head, kind)
        if is_open:
            return _by_first_lines(head, start, kind, options)
    return FORMATS[kind or "text"].from_head(head, options)


def _encoding_of(start: bytes, given: str | None) -> str:
    """A byte-order mark outranks the option, which may be meant for other files of the folder."""
    if marked := next((name for bom, name in _BOMS.items() if start.startswith(bom)), None):
        return marked
    if given:
        return given
    even, odd = (start[first:512:2].count(0) for first in (0, 1))
    if max(even, odd) > len(start[:512]) // 4 and min(even, odd) * 8 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _settle_line_ends(head: Head, kind: str | None) -> bytes:
    """Notes in the head if lines end in a bare CR. Gives the first lines as they will be read."""
    start = head.text(_START_BYTES)
    # The end of a long first line decides between an array and lines of lists, or CR and CRLF.
    if b"\n" not in start.strip() and (start.lstrip()[:1] in b"[" or b"\r" in start):
        start = head.text(_LONG_START_BYTES)
    first, newline, _ = start.partition(b"\n")
    # Cells of CSV may hold newlines even where rows end in a bare CR.
    if b"\r" in (first.rstrip(b"\r") if newline else first) and (kind == "csv" or not newline):
        head.wrapping = replace(head.wrapping, cr_lines=True)
        return start.replace(b"\r", b"\n")
    return start


def _by_first_lines(head: Head, start: bytes, kind: str | None, options: FormatOptions) -> Format:
    """For text of which only the name, if anything, has told the `kind`."""
    file = head.file
    impostors.refuse_web_page(file, start)
    impostors.refuse_web_archive(file, start)
    if kind in ("json", "jsonl") or looks_like_json(start):
        kind = "jsonl" if is_json_lines(start, kind == "jsonl") else "json"
    elif kind is None and (b"\0" in start or start[:1] == b"\x80" or (start and not file.named)):
        raise ChunkDataError(
            f"{file.path} is in no known format. Leave it out with a glob, or pass format= "
            f"with one of {', '.join(FORMATS)}. For bare token ids, pass dtype=."
        )
    may_be_table = kind in (None, "text") and options.document in (None, "line")
    table = CsvFormat.if_table(head, start, options) if may_be_table else None
    return table or FORMATS[kind or "text"].from_head(head, options)
