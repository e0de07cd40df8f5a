"""Choosing each file's format, by content as well as name."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import replace
from io import BytesIO
from typing import Any, BinaryIO, cast

from chunkdata.errors import ChunkDataError
from chunkdata.readers import csv, sniffing
from chunkdata.readers.arrow import ArrowFileFormat, ArrowStreamFormat
from chunkdata.readers.files import Format, count_ranges, damaged
from chunkdata.readers.json_stream import JsonStreamFormat
from chunkdata.readers.jsonl import JsonlFormat
from chunkdata.readers.memo import Memo
from chunkdata.readers.options import FORMATS, Options
from chunkdata.readers.parquet import ParquetFormat
from chunkdata.readers.pieces import Needs, Piece
from chunkdata.readers.raw import MediaDecoder, RawFormat
from chunkdata.readers.streams import Head, Saved
from chunkdata.readers.tables import arrow
from chunkdata.readers.text import TextFormat
from chunkdata.readers.tokens import token_format
from chunkdata.readers.webdataset import WebDatasetFormat
from chunkdata.storage.codecs import codec_of
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File

# Of more files than this, one is opened for each kind of name.
FEW_FILES = 32
_SAMPLED_SUFFIXES = 8
_REMEMBERED_FILES = 1 << 16
_START_BYTES = 4 << 10
_LONG_START_BYTES = 1 << 20
_SMALL_FILE_BYTES = 2 << 20
# A chunk of a table costs a footer, and should hold a row group or more.
_TABLE_CHUNKS = 32
_TEXTS = (None, "jsonl", "json", "text", "csv")


class DetectedFormat(Format):
    """Stands for the format of each of a reader's files, which it finds out once.

    Every rank builds the reader on its own. So only a few files are looked at then, and the
    chunks of many follow from names and sizes. If a file turns out not to split as its name
    suggested, its first chunk is all of it and the others are empty.
    """

    def __init__(self, files: Sequence[File], options: Options) -> None:
        self._options = options
        self._formats: Memo[Format] = Memo(_REMEMBERED_FILES)
        self._few = len(files) <= FEW_FILES
        if not self._few:
            # One file of each kind shows most mistakes before training starts.
            kinds = {sniffing.split_name(file.name): file for file in reversed(files)}
            files = list(kinds.values())[-_SAMPLED_SUFFIXES:]
        overlapped(self._prepare, [file for file in files if not file.is_local])
        for file in files:
            self._prepare(file)

    def __repr__(self) -> str:
        # Limits do not change what a position means.
        given = vars(self._options).items()
        changed = ((name, value) for name, value in given if value != getattr(Options, name))
        return repr({name: value for name, value in changed if not name.startswith("max_")})

    def of(self, file: File) -> Format:
        return self._formats.get(file, lambda: detect(file, self._options))

    def _prepare(self, file: File) -> None:
        if isinstance(form := self.of(file), ParquetFormat):
            form.count_parts(file, 1)  # reads the footer, while other threads read theirs

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        if self._few:
            return self.of(file).count_parts(file, chunk_bytes)
        kind = self._options.format or sniffing.format_by_name(file.name)
        if kind == "parquet":
            return count_ranges(file.size, chunk_bytes * _TABLE_CHUNKS)
        whole = kind in ("csv", "arrow", "webdataset", "raw") or self._options.format == "json"
        whole |= kind in (None, "text") and self._options.document == "file"
        compressed = sniffing.split_name(file.name)[1]
        return 1 if whole or compressed else count_ranges(file.size, chunk_bytes)

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        fetched = parts == 1 and file.size <= _SMALL_FILE_BYTES
        file = cast(File, _Fetched(file)) if fetched else file
        for piece in self.of(file).pieces(file, part, parts, needs):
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


def detect(file: File, options: Options) -> Format:
    kind = options.format or sniffing.format_by_name(file.name)
    if kind == "raw":
        return RawFormat(options.limits, None if options.format else MediaDecoder())
    head = Head(file)
    sniffing.refuse_pointer(file, head.stored)
    if options.format != "text":
        sniffing.refuse_web_page(file, head.stored)
    compressed_name = sniffing.split_name(file.name)[1]
    if not file.size and (compressed_name or kind in ("parquet", "arrow", "webdataset")):
        raise damaged(file.path, "it is empty")
    # Bare tokens can begin with any bytes, a codec's magic included.
    if kind == "tokens" and not compressed_name:
        return token_format(file, head.stored, options.dtype)
    saved = Saved(codec_of(head.stored))
    start = head.content(saved, _START_BYTES)
    kind = options.format or sniffing.format_by_magic(start) or kind
    sniffing.refuse_unsupported(file, start)
    if kind is None and options.dtype is not None:
        kind = "tokens"
    if kind in _TEXTS or (not options.format and sniffing.looks_like_json(start)):
        saved = replace(saved, encoding=sniffing.encoding_of(start, options.encoding))
        return _text_format(file, head, saved, kind, options)
    if kind == "webdataset":
        return WebDatasetFormat(saved, options.limits)
    if kind != "tokens":
        arrow()
    if kind == "arrow" and not start.startswith(b"ARROW1"):
        return ArrowStreamFormat(saved, options.limits)
    if saved.codec:
        raise ChunkDataError(
            f"{file.path} is compressed as a whole with {saved.codec}, and a file of its format "
            f"({kind}) is read by ranges. Decompress it."
        )
    if kind == "tokens":
        return token_format(file, head.stored, options.dtype)
    return ArrowFileFormat(options.limits) if kind == "arrow" else ParquetFormat(options.limits)


def _text_format(
    file: File, head: Head, saved: Saved, kind: str | None, options: Options
) -> Format:
    def peek(size: int) -> bytes:
        return head.content(saved, size).removeprefix(codecs.BOM_UTF8)

    start = peek(_START_BYTES)
    # The end of a long first line decides between an array and lines of lists, or CR and CRLF.
    if b"\n" not in start.strip() and (start.lstrip()[:1] in b"[" or b"\r" in start):
        start = peek(_LONG_START_BYTES)
    first, newline, _ = start.partition(b"\n")
    # Cells of CSV may hold newlines even where rows end in a bare CR.
    if b"\r" in (first.rstrip(b"\r") if newline else first) and (kind == "csv" or not newline):
        saved, start = replace(saved, cr_lines=True), start.replace(b"\r", b"\n")
    if not options.format:
        sniffing.refuse_web_page(file, start)
        if kind in ("json", "jsonl") or sniffing.looks_like_json(start):
            kind = "jsonl" if sniffing.is_json_lines(start, kind == "jsonl") else "json"
        elif kind is None and (b"\0" in start or (start and not file.named)):
            raise ChunkDataError(
                f"{file.path} is in no known format. Leave it out with a glob, or pass format= "
                f"with one of {', '.join(FORMATS)}."
            )
    if kind == "jsonl":
        return JsonlFormat(saved=saved, limits=options.limits)
    if kind == "json":
        return JsonStreamFormat(saved, options.limits)
    if kind == "csv":
        tabs = sniffing.split_name(file.name)[0] in (".tsv", ".tab")
        return csv.csv_format(head.content(saved, csv.SAMPLE_BYTES), saved, options, tabs)
    return TextFormat(options.document, saved=saved, limits=options.limits)
