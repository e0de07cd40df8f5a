"""Each file as one sample: its path and its bytes. Also what a failed download leaves instead."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.readers.files import Format, Limits
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.reporting import Tally
from chunkdata.storage.files import File

_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/|/annex/objects/\S+\s*\Z")
_WEB_PAGE = re.compile(rb"\s*(<!doctype html|<html|(<\?xml[^>]*>\s*)?<error>)", re.IGNORECASE)


def refuse_pointer(file: File, head: bytes) -> None:
    if file.size < 1024 and _POINTER.match(head):
        raise ChunkDataError(
            f"{file.path} is a Git LFS or git-annex pointer, not the data. Fetch the data with "
            "`git lfs pull` or `git annex get`."
        )


def is_web_page(start: bytes) -> bool:
    return bool(_WEB_PAGE.match(start))


@dataclass(frozen=True)
class MediaDecoder(Decoder):
    """Crawled images often include a few error pages, which `on_error="skip"` can pass over."""

    def decode(self, record: Any, tally: Tally) -> Any:
        if is_web_page(record["bytes"]):
            raise BadSample("this is an HTML or XML page, as a failed download leaves. Replace it.")
        return record


@dataclass(frozen=True)
class RawFormat(Format):
    name = "raw"

    limits: Limits
    decoder: Decoder | None

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return 1

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        self.limits.check_record(file.size, file.path)
        data = file.read(0, file.size)
        refuse_pointer(file, data)
        size = np.array([file.size + len(file.name) + 4 * RECORD_OVERHEAD])
        sample = {"path": file.path, "bytes": data}
        position = np.zeros(1, np.int64)
        yield Piece([sample], size, file.path, "", position, self.decoder, file.size, last=True)
