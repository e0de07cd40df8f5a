"""Each file as one sample: its path and its bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkdata.errors import BadSample
from chunkdata.readers.format import Format
from chunkdata.readers.impostors import is_web_page, refuse_pointer
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import FormatOptions, Limits
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.storage.files import File
from chunkdata.tally import Tally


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
    suffixes = (
        *(".jpg", ".jpeg", ".png", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic"),
        *(".svg", ".pdf", ".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac"),
        *(".mp4", ".mkv", ".webm", ".mov", ".avi"),
    )

    limits: Limits
    decoder: Decoder | None

    @classmethod
    def guess_parts(cls, file: File, chunk_bytes: int, options: FormatOptions) -> int:
        return 1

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
