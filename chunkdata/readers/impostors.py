"""What lies where data should: a pointer, an error page, or an archive that is not read."""

import pickletools
import re
from io import BytesIO, StringIO

from chunkdata.errors import ChunkDataError, CorruptFile
from chunkdata.storage.files import File

_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/|/annex/objects/\S+\s*\Z")
_WEB_PAGE = re.compile(rb"\s*(<!doctype html|<html|(<\?xml[^>]*>\s*)?<error>)", re.IGNORECASE)
_PICKLE = rb"\x80[\x02-\x05]"
_UNSUPPORTED = {
    rb"PK\x03\x04": "a zip archive (as .xlsx, .npz and .pt files are). Unpack or export it",
    rb"\xd0\xcf\x11\xe0": "an Office document. Export it as CSV or text",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "a 7z, rar or lz4 archive. Unpack it",
    _PICKLE: "a pickle, and unpickling can run any code. Export its content",
}
_WEB_ARCHIVE = re.compile(rb"(\xef\xbb\xbf)?\s*WARC/\d+\.\d+\r?\n|filedesc://")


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
        raise CorruptFile(
            f"{file.path} is an HTML or XML page, as a failed download leaves. Download it again "
            'from its raw link, signed in if need be. To read pages as text, pass format="text".'
        )


def refuse_unsupported(file: File, start: bytes) -> None:
    for magic, advice in _UNSUPPORTED.items():
        if re.match(magic, start):
            raise ChunkDataError(f'{file.path} is {advice}, or pass format="raw" for its bytes.')


def refuse_web_archive(file: File, start: bytes) -> None:
    if _WEB_ARCHIVE.match(start):
        raise ChunkDataError(
            f"{file.path} is a web archive (WARC, WET or WAT), whose headers would be read as "
            "text. Extract its documents to JSONL first, as with warcio or datatrove."
        )


def only_starts_like_pickle(file: File, start: bytes) -> bool:
    """As the token ids 640, 896, 1152 and 1408 do. Listing a pickle's opcodes runs none."""
    if not re.match(_PICKLE, start):
        return False
    opcodes = BytesIO(start)
    try:
        pickletools.dis(opcodes, StringIO())
    except (ValueError, IndexError):
        goes_on = opcodes.tell() == len(start) < file.size
        return not (goes_on and file.read(file.size - 1, file.size) == b".")
    return False
