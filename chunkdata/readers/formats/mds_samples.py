"""The samples of MDS shards, whose layout LitData's share.

u32 size of each column that has no fixed size | the columns' bytes
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints
from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.readers.formats.json_values import JsonDecoder
from chunkdata.readers.pieces import Decoder
from chunkdata.readers.records import Picked, RawRecords, Records
from chunkdata.tally import Tally

Parse = Callable[[memoryview], Any]
# By the byte that stands for each in an array's header: its bits, plus 1 if signed or 2 if float.
_DTYPES = {
    bits + code: f"{kind}{bits}"
    for bits in (8, 16, 32, 64)
    for code, kind in enumerate(("uint", "int", "float"))
    if (bits, kind) != (8, "float")
}
PLAIN_PARSERS: dict[str, Parse] = {
    "bytes": bytes,
    "str": lambda data: str(data, "utf-8"),
    "int": lambda data: struct.unpack("<q", data)[0],
}
_PARSERS: dict[str, Parse] = {
    **PLAIN_PARSERS,
    "str_int": lambda data: int(bytes(data)),
    "str_float": lambda data: float(bytes(data)),
    "str_decimal": lambda data: Decimal(str(data, "utf-8")),
}
_UNPARSABLE = ValueError, LookupError, ArithmeticError, RecursionError, struct.error, BadSample


@dataclass(frozen=True)
class ColumnDecoder(Decoder):
    """Finds the columns of all samples at once, and parses them one column at a time."""

    names: tuple[str, ...]
    kinds: tuple[str, ...]
    fixed_sizes: tuple[int, ...]  # 0 where each sample gives its own
    json: JsonDecoder

    def parser(self, kind: str, parse_json: Parse) -> Parse | None:
        """None for a type that is not read."""
        if kind.partition(":")[0] == "ndarray":
            return _array_parser(*kind.split(":")[1:3])
        if kind in _DTYPES.values():
            return lambda data: np.frombuffer(data, kind)[0]
        return parse_json if kind == "json" else _PARSERS.get(kind)

    def assemble(self, columns: list[list[Any]]) -> list[Any]:
        return [dict(zip(self.names, row, strict=True)) for row in zip(*columns, strict=True)]

    def refuse_unknown_types(self, where: str) -> None:
        for name, kind in zip(self.names, self.kinds, strict=True):
            if self.parser(kind, bytes) is None:
                raise ChunkDataError(
                    f"{where}: the column {name!r} has the type {kind!r}, which is not read. Only "
                    "text, numbers, bytes, JSON and arrays are, and nothing is ever unpickled. "
                    "Write it as one of those, or give its own library's dataset to SequenceReader."
                )

    def decode(self, record: bytes, tally: Tally) -> Any:
        return self._decode(_joined([record]), tally)[0]

    def decode_clean(self, records: Records) -> list[Any] | None:
        raw = records.joined() if isinstance(records, Picked) else _joined([*records])
        repairs = Tally()
        try:
            samples = self._decode(raw, repairs)
        except BadSample:
            return None
        return None if repairs else samples

    def _decode(self, records: RawRecords, tally: Tally) -> list[Any]:
        data, columns = records.data.data, []
        spans = pairwise(self._edges(records).T.tolist())
        for name, kind, (starts, stops) in zip(self.names, self.kinds, spans, strict=True):
            parse = self.parser(kind, lambda text: self.json.decode(bytes(text), tally))
            assert parse is not None
            try:
                columns.append([parse(data[a:b]) for a, b in zip(starts, stops, strict=True)])
            except _UNPARSABLE as error:
                raise BadSample(
                    f"the column {name!r} holds no valid {kind} ({error}). Write the shard again."
                ) from error
        return self.assemble(columns)

    def _edges(self, records: RawRecords) -> Ints:
        """For each sample, where each column starts and where the last one stops."""
        varying = np.flatnonzero(np.array(self.fixed_sizes) == 0)
        starts, header = records.cuts[:-1], np.arange(4 * len(varying))
        sizes = np.tile([len(header), *self.fixed_sizes], (len(starts), 1))
        if (np.diff(records.cuts) >= len(header)).all():
            sizes[:, 1 + varying] = records.data[starts[:, None] + header].view("<u4")
        edges: Ints = starts[:, None] + sizes.cumsum(axis=1)
        if (edges[:, -1] != records.cuts[1:]).any():
            raise BadSample("the sizes of its columns do not add up. Write the shard again.")
        return edges


def _joined(records: list[bytes]) -> RawRecords:
    data = np.frombuffer(b"".join(records), np.uint8)
    return RawRecords(data, np.cumsum([0, *map(len, records)]))


def _array_parser(dtype: str = "", shape: str = "") -> Parse | None:
    """What the column's type leaves open stands before each array."""
    fixed = [int(length) for length in shape.split(",") if length.isdigit()]

    def parse(data: memoryview) -> NDArray[Any]:
        own_dtype, at = (dtype, 0) if dtype else (_DTYPES[data[0]], 1)
        own_shape: Any = fixed
        if not fixed:
            dimensions, width = divmod(data[at], 4)
            own_shape = struct.unpack_from(f"<{dimensions}{'BHIQ'[width]}", data, at + 1)
            at += 1 + (dimensions << width)
        return np.frombuffer(data[at:], own_dtype).reshape(own_shape).copy()

    return parse if dtype in ("", *_DTYPES.values()) else None
