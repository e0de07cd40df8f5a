"""Choosing each file's format, by its first bytes as well as its name."""

import codecs
import copy
import json
import os
import pickletools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from io import BytesIO, StringIO
from typing import Any, BinaryIO, cast

from chunkdata.errors import ChunkDataError, CorruptFile
from chunkdata.readers.files import FORMATS, Format, Options, count_ranges, damaged
from chunkdata.readers.formats import csv
from chunkdata.readers.formats.arrow import ArrowFileFormat, ArrowStreamFormat, arrow
from chunkdata.readers.formats.json import JsonlFormat, JsonStreamFormat
from chunkdata.readers.formats.layouts import Layouts
from chunkdata.readers.formats.parquet import ParquetFormat
from chunkdata.readers.formats.prose import ProseFormat
from chunkdata.readers.formats.raw import MediaDecoder, RawFormat, is_web_page, refuse_pointer
from chunkdata.readers.formats.text import TextFormat
from chunkdata.readers.formats.tokens import token_format
from chunkdata.readers.formats.webdataset import WebDatasetFormat
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import Piece
from chunkdata.readers.streams import Head, Memo, Saved
from chunkdata.storage.codecs import SUFFIXES as CODEC_SUFFIXES
from chunkdata.storage.codecs import codec_of
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File

_SUFFIXES = {
    "jsonl": ".jsonl .ndjson .jsonlines .jl .ldjson",
    "json": ".json",
    "text": ".txt .text .md .markdown .rst",
    "csv": ".csv .tsv .tab",
    "parquet": ".parquet .pq .parq",
    "arrow": ".arrow .arrows .feather .ipc",
    "tokens": ".bin .npy .idx .ds",
    "webdataset": ".tar .tgz",
    "raw": ".jpg .jpeg .png .gif .webp .bmp .tif .tiff .avif .heic .svg .pdf "
    ".wav .flac .mp3 .ogg .opus .m4a .aac .mp4 .mkv .webm .mov .avi",
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_MAGIC = {
    "parquet": re.compile(rb"PAR1\x15"),
    "arrow": re.compile(rb"ARROW1\0\0|\xff{4}...\0.\0\0\0", re.DOTALL),
    "tokens": re.compile(rb"\x93NUMPY|LITPKDS\x01\0"),
    "webdataset": re.compile(rb".{257}ustar(\x0000|  \0)", re.DOTALL),
}
_PICKLE = rb"\x80[\x02-\x05]"
_UNSUPPORTED = {
    rb"PK\x03\x04": "a zip archive (as .xlsx, .npz and .pt files are). Unpack or export it",
    rb"\xd0\xcf\x11\xe0": "an Office document. Export it as CSV or text",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "a 7z, rar or lz4 archive. Unpack it",
    _PICKLE: "a pickle, and unpickling can run any code. Export its content",
}
_WEB_ARCHIVE = re.compile(rb"(\xef\xbb\xbf)?\s*WARC/\d+\.\d+\r?\n|filedesc://")
_JSON_OBJECT = re.compile(rb'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:')
# UTF-32's marks first, since one begins with UTF-16's.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}

# Of more files than this, one is opened for each kind of name.
FEW_FILES = 32
_SAMPLED_SUFFIXES = 8
_REMEMBERED_FILES = 1 << 16
_START_BYTES = 4 << 10
_LONG_START_BYTES = 1 << 20
_SMALL_FILE_BYTES = 2 << 20
# A chunk of a table costs a footer, and should hold a row group or more.
_TABLE_CHUNKS = 32
# Fingerprints name the options that differ from the released defaults.
_SPELLED = {None: "detected", "line": None}
_TEXTS = (None, "jsonl", "json", "text", "csv")


def split_name(name: str) -> tuple[str, bool]:
    """The suffix that tells the format, in lower case, and whether a codec's follows it."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix not in CODEC_SUFFIXES:
        return suffix, False
    return suffix if suffix in _FORMATS else os.path.splitext(stem)[1], True


def format_by_name(name: str) -> str | None:
    return _FORMATS.get(split_name(name)[0])


def _format_by_magic(start: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(start)), None)


def _refuse_web_page(file: File, start: bytes) -> None:
    if is_web_page(start):
        raise CorruptFile(
            f"{file.path} is an HTML or XML page, as a failed download leaves. Download it again "
            'from its raw link, signed in if need be. To read pages as text, pass format="text".'
        )


def _refuse_unsupported(file: File, start: bytes) -> None:
    for magic, advice in _UNSUPPORTED.items():
        if re.match(magic, start):
            raise ChunkDataError(f'{file.path} is {advice}, or pass format="raw" for its bytes.')


def _only_starts_like_pickle(file: File, start: bytes) -> bool:
    """As the token ids 640, 896, 1152 and 1408 do. Listing a pickle's opcodes runs none."""
    if not re.match(_PICKLE, start):
        return False
    stream = BytesIO(start)
    try:
        pickletools.dis(stream, StringIO())
    except (ValueError, IndexError):
        goes_on = stream.tell() == len(start) < file.size
        return not (goes_on and file.read(file.size - 1, file.size) == b".")
    return False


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


def _looks_like_json(start: bytes) -> bool:
    return bool(_JSON_OBJECT.match(start))


def _is_json_lines(start: bytes, named_lines: bool) -> bool:
    """Whether JSON has a record on each line, rather than being an array or spread over lines."""
    first, newline, rest = start.lstrip().partition(b"\n")
    first, rest = first.strip(), rest.lstrip()
    text = first.decode(errors="replace")
    try:
        whole = json.JSONDecoder().raw_decode(text)[1] == len(text)
        if not whole:
            return not first.startswith((b"{", b"["))
    except (ValueError, RecursionError):
        whole = False
    if first.startswith(b"["):
        if whole and rest:
            return True
        # One list of token ids is a record; one list of objects or strings is an array of them.
        return named_lines and bool(re.match(rb"\[ *\d", first))
    if whole or not newline or not first.startswith(b"{"):
        return True
    # Either the first line is faulty, or its object goes on below.
    return not first.endswith((b"{", b"[")) and rest[:1] in (b"{", b"")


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
        self._layouts = Layouts([file for file in files if self._may_be_text(file)])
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
        changed = ((name, value) for name, value in given if value != getattr(Options, name))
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
        return self._formats.get(file, lambda: detect(file, self._options))

    def name_for(self, file: File) -> str:
        return self.of(file).name

    def _prepare(self, file: File) -> None:
        if isinstance(form := self.of(file), ParquetFormat):
            form.count_parts(file, 1)  # reads the footer, while other threads read theirs

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        if self._few:
            return self.of(file).count_parts(file, chunk_bytes)
        kind = self._options.format or format_by_name(file.name)
        if kind == "parquet":
            return count_ranges(file.size, chunk_bytes * _TABLE_CHUNKS)
        whole = kind in ("csv", "arrow", "webdataset", "raw") or self._options.format == "json"
        whole |= kind in (None, "text") and self._options.document == "file"
        compressed = split_name(file.name)[1]
        return 1 if whole or compressed else count_ranges(file.size, chunk_bytes)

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


def detect(file: File, options: Options) -> Format:
    kind = options.format or format_by_name(file.name)
    if kind == "raw":
        return RawFormat(options.limits, None if options.format else MediaDecoder())
    head = Head(file)
    refuse_pointer(file, head.stored)
    if options.format != "text":
        _refuse_web_page(file, head.stored)
    compressed_name = split_name(file.name)[1]
    if not file.size and (compressed_name or kind in ("parquet", "arrow", "webdataset")):
        raise damaged(file.path, "it is empty")
    # Bare tokens can begin with any bytes, a codec's magic included.
    if kind == "tokens" and not compressed_name:
        return token_format(file, head.stored, options.dtype, options.limits)
    saved = Saved(codec_of(head.stored))
    start = head.content(saved, _START_BYTES)
    kind = options.format or _format_by_magic(start) or kind
    if kind or saved.codec or not _only_starts_like_pickle(file, start):
        _refuse_unsupported(file, start)
    if kind is None and options.dtype is not None:
        kind = "tokens"
    if kind in _TEXTS or (not options.format and _looks_like_json(start)):
        saved = replace(saved, encoding=_encoding_of(start, options.encoding))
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
        return token_format(file, head.stored, options.dtype, options.limits)
    return ArrowFileFormat(options.limits) if kind == "arrow" else ParquetFormat(options.limits)


def _text_format(
    file: File, head: Head, saved: Saved, kind: str | None, options: Options
) -> Format:
    def peek(size: int) -> bytes:
        return head.content(saved, size).removeprefix(codecs.BOM_UTF8)

    start, document = peek(_START_BYTES), options.document or "line"
    # The end of a long first line decides between an array and lines of lists, or CR and CRLF.
    if b"\n" not in start.strip() and (start.lstrip()[:1] in b"[" or b"\r" in start):
        start = peek(_LONG_START_BYTES)
    first, newline, _ = start.partition(b"\n")
    # Cells of CSV may hold newlines even where rows end in a bare CR.
    if b"\r" in (first.rstrip(b"\r") if newline else first) and (kind == "csv" or not newline):
        saved, start = replace(saved, cr_lines=True), start.replace(b"\r", b"\n")
    if not options.format:
        _refuse_web_page(file, start)
        if _WEB_ARCHIVE.match(start):
            raise ChunkDataError(
                f"{file.path} is a web archive (WARC, WET or WAT), whose headers would be read as "
                "text. Extract its documents to JSONL first, as with warcio or datatrove."
            )
        if kind in ("json", "jsonl") or _looks_like_json(start):
            kind = "jsonl" if _is_json_lines(start, kind == "jsonl") else "json"
        elif kind is None and (
            b"\0" in start or start[:1] == b"\x80" or (start and not file.named)
        ):
            raise ChunkDataError(
                f"{file.path} is in no known format. Leave it out with a glob, or pass format= "
                f"with one of {', '.join(FORMATS)}. For bare token ids, pass dtype=."
            )
        elif kind != "csv" and document == "line" and (mark := csv.likely_delimiter(start)):
            sample = head.content(saved, csv.SAMPLE_BYTES)
            if table := csv.text_table(sample, saved, options, mark):
                return table
    if kind == "jsonl":
        return JsonlFormat(saved=saved, limits=options.limits)
    if kind == "json":
        return JsonStreamFormat(saved, options.limits)
    if kind == "csv":
        tabs = split_name(file.name)[0] in (".tsv", ".tab")
        return csv.csv_format(head.content(saved, csv.SAMPLE_BYTES), saved, options, tabs)
    if document == "prose":
        return ProseFormat(saved, options.limits)
    return TextFormat(document, saved=saved, limits=options.limits)
