"""The Arrow files of `optimize`, whose record batches its manifest locates."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import require
from chunkdata.readers.format import Format, count_ranges, damaged, part_range
from chunkdata.readers.formats.stored_values import Kind, restore, stored_values
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.storage.files import File
from chunkdata.tally import Tally


@dataclass(frozen=True)
class StoredDecoder(Decoder):
    """For records that are stored samples as MessagePack, which is compact in the cache."""

    kind_json: bytes

    @cached_property
    def kind(self) -> Kind:
        return msgspec.json.decode(self.kind_json, type=Kind)

    def decode(self, record: bytes, tally: Tally) -> Any:
        return restore(self.kind, msgspec.msgpack.decode(record))


@dataclass(frozen=True)
class OptimizedFormat(Format):
    """A chunk is a range of record batches: one read for each."""

    name = "arrow"

    decoder: StoredDecoder = field(repr=False)
    batches: Ints = field(repr=False)
    check: str

    @classmethod
    def holding(cls, kind: Kind, listed: list[tuple[int, int, int, int]]) -> "OptimizedFormat":
        batches = np.array(listed, "<i8")
        decoder = StoredDecoder(msgspec.json.encode(kind))
        return cls(decoder, batches, f"{zlib.crc32(batches.tobytes()):08x}")

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return min(len(self.batches), count_ranges(file.size, chunk_bytes))

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        kind = self.decoder.kind
        first, end = part_range(len(self.batches), part, parts)
        row = int(self.batches[:first, 2].sum())
        for number in range(first, end):
            offset, size, rows, check = self.batches[number].tolist()
            data = file.read(offset, offset + size)
            if zlib.crc32(data) != check:
                raise damaged(file.path, f"rows {row} to {row + rows - 1} fail their checksum")
            pa = require("pyarrow", "arrow", "Reading the output of optimize")
            batch = pa.ipc.read_record_batch(pa.py_buffer(data), kind.schema(pa))
            stored = stored_values(
                kind, batch.to_struct_array() if kind.has_columns else batch.column(0)
            )
            records = list(map(msgspec.msgpack.encode, stored))
            yield Piece(
                records,
                np.fromiter(map(len, records), np.int64, rows) + RECORD_OVERHEAD,
                file.path,
                "row",
                row + np.arange(rows),
                self.decoder,
                extent=size * file.size / int(self.batches[:, 1].sum()),
                last=number == end - 1,
            )
            row += rows
