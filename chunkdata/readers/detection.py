"""Choosing a file's format, by its first bytes as well as its name."""

import codecs
from dataclasses import replace

from chunkdata.errors import ChunkDataError
from chunkdata.readers import impostors
from chunkdata.readers.content import Head, Wrapping, is_compressed
from chunkdata.readers.format import Format, damaged
from chunkdata.readers.formats.csv import CsvFormat
from chunkdata.readers.formats.json import is_json_lines, looks_like_json
from chunkdata.readers.formats.raw import MediaDecoder, RawFormat
from chunkdata.readers.formats.registry import FORMATS, format_by_magic, format_by_name
from chunkdata.readers.options import FormatOptions
from chunkdata.storage.files import File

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
