"""What a file's name and first bytes say about it."""

import codecs
import json
import os
import re

from chunkdata.errors import ChunkDataError
from chunkdata.storage import codecs as compression
from chunkdata.storage.files import File

_SUFFIXES = {
    "jsonl": ".jsonl .ndjson .jsonlines .jl .ldjson",
    "json": ".json",
    "text": ".txt .text .md .markdown .rst",
    "csv": ".csv .tsv .tab",
    "parquet": ".parquet .pq .parq",
    "arrow": ".arrow .arrows .feather .ipc",
    "tokens": ".bin .npy .idx",
    "webdataset": ".tar .tgz",
    "raw": ".jpg .jpeg .png .gif .webp .bmp .tif .tiff .avif .heic .svg .pdf "
    ".wav .flac .mp3 .ogg .opus .m4a .aac .mp4 .mkv .webm .mov .avi",
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_MAGIC = {
    "parquet": re.compile(rb"PAR1\x15"),
    "arrow": re.compile(rb"ARROW1\0\0|\xff{4}...\0.\0\0\0", re.DOTALL),
    "tokens": re.compile(rb"\x93NUMPY"),
    "webdataset": re.compile(rb".{257}ustar(\x0000|  \0)", re.DOTALL),
}
_UNSUPPORTED = {
    rb"PK\x03\x04": "a zip archive (as .xlsx, .npz and .pt files are). Unpack or export it",
    rb"\xd0\xcf\x11\xe0": "an Office document. Export it as CSV or text",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "a 7z, rar or lz4 archive. Unpack it",
    rb"\x80[\x02-\x05]": "a pickle, and unpickling can run any code. Export its content",
}
_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/|/annex/objects/\S+\s*\Z")
_WEB_PAGE = re.compile(rb"\s*(<!doctype html|<html|(<\?xml[^>]*>\s*)?<error>)", re.IGNORECASE)
_JSON_OBJECT = re.compile(rb'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:')
# UTF-32's marks first, since one begins with UTF-16's.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def split_name(name: str) -> tuple[str, bool]:
    """The suffix that tells the format, in lower case, and whether a codec's follows it."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix not in compression.SUFFIXES:
        return suffix, False
    return suffix if suffix in _FORMATS else os.path.splitext(stem)[1], True


def format_by_name(name: str) -> str | None:
    return _FORMATS.get(split_name(name)[0])


def format_by_magic(start: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(start)), None)


def refuse_pointer(file: File, head: bytes) -> None:
    if file.size < 1024 and _POINTER.match(head):
        raise ChunkDataError(
            f"{file.path} is a Git LFS or git-annex pointer, not the data. Fetch the data with "
            "`git lfs pull` or `git annex get`."
        )


def is_web_page(start: bytes) -> bool:
    return bool(_WEB_PAGE.match(start))


def refuse_web_page(file: File, start: bytes) -> None:
    if is_web_page(start):
        raise ChunkDataError(
            f"{file.path} is an HTML or XML page, as a failed download leaves. Download it again "
            'from its raw link, signed in if need be. To read pages as text, pass format="text".'
        )


def refuse_unsupported(file: File, start: bytes) -> None:
    for magic, advice in _UNSUPPORTED.items():
        if re.match(magic, start):
            raise ChunkDataError(f'{file.path} is {advice}, or pass format="raw" for its bytes.')


def encoding_of(start: bytes, given: str | None) -> str:
    """A byte-order mark outranks the option, which may be meant for other files of the folder."""
    if marked := next((name for bom, name in _BOMS.items() if start.startswith(bom)), None):
        return marked
    if given:
        return given
    even, odd = (start[first:512:2].count(0) for first in (0, 1))
    if max(even, odd) > len(start[:512]) // 4 and min(even, odd) * 8 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def looks_like_json(start: bytes) -> bool:
    return bool(_JSON_OBJECT.match(start))


def is_json_lines(start: bytes, named_lines: bool) -> bool:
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
