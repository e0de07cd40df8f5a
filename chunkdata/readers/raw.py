"""Each file as one sample: its path and its bytes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from chunkdata.readers.files import Format
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import RECORD_OVERHEAD, Needs, Piece
from chunkdata.readers.sniffing import refuse_pointer
from chunkdata.storage.files import File


@dataclass(frozen=True)
class RawFormat(Format):
    limits: Limits

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return 1

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        self.limits.check_record(file.size, file.path)
        data = file.read(0, file.size)
        refuse_pointer(file, data)
        size = np.array([file.size + len(file.name) + 4 * RECORD_OVERHEAD])
        sample = {"path": file.path, "bytes": data}
        yield Piece([sample], size, file.path, "", np.zeros(1, np.int64), None, file.size, True)
