"""The Arrow files of `optimize`: the types of their samples, and the way back from their columns.

Samples come back with their types, and nothing is unpickled. Between a sample and its Arrow columns
a value is *stored*: plain data, which its `Kind` says how to restore.

    sample    {"x": torch.tensor([1, 2], dtype=torch.uint8), "y": "cat"}
    kind      dict of x: 1-D uint8 tensor, y: str
    stored    x: ([2], b"\\x01\\x02"), y: "cat"
    columns   x: list<uint8>, y: string
"""

import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import torch

from chunkdata.arrays import Ints
from chunkdata.errors import BadSample, require
from chunkdata.readers.format import Format, count_ranges, damaged, part_range
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.storage.files import File
from chunkdata.tally import Tally

ARRAY_KINDS = ("ndarray", "tensor")
# A list of unlike or nested items, or a dict whose keys cannot name columns, is MessagePack.
MIXED = "mixed"
# Its extension types: a kind with a stored value, and a tuple's items.
NESTED_VALUE, NESTED_TUPLE = 0, 1
_ARROW_DTYPES = {
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64"),
}
_ARROW_TYPES = {
    "null": "null",
    "bool": "bool",
    "int": "int64",
    "float": "float64",
    "str": "string",
    "bytes": "binary",
    "image": "binary",
    "tuple": "bool",  # the empty one
}


class Kind(msgspec.Struct, omit_defaults=True):
    """A value's type. Any value may also be None."""

    # null, bool, int, float, str, bytes, image, scalar, ndarray, tensor, list, tuple or dict
    name: str
    dtype: str = ""  # of a NumPy scalar, an array, or a list's items (none if it is empty)
    ndim: int = 0
    fields: "dict[str, Kind]" = {}

    def __str__(self) -> str:
        if self.has_columns:
            return f"a dict with the keys {list(self.fields)}"
        if self.name == "tuple":
            return f"a tuple of {len(self.fields)}"
        if self.name in ARRAY_KINDS:
            return f"a {self.ndim}-D {self.dtype} {self.name}"
        if self.name == "scalar":
            return f"numpy.{self.dtype}"
        if self.name == "dict":
            return "a dict that is empty or has keys other than text"
        if self.name == "list":
            return f"a list of {self.dtype} items" if self.dtype else "a list"
        return self.name

    @property
    def has_columns(self) -> bool:
        """Whether a sample of this kind has a column for each key, and not one for itself."""
        return self.name == "dict" and bool(self.fields)

    @property
    def carrier(self) -> str:
        """The dtype of an array's column. Those that Arrow lacks, like bfloat16, go as bytes."""
        return self.dtype if self.dtype in _ARROW_DTYPES else "uint8"

    def schema(self, pa: Any) -> Any:
        column = self.arrow_type(pa)
        return pa.schema(list(column) if self.has_columns else [("value", column)])

    def arrow_type(self, pa: Any) -> Any:
        if self.fields:
            return pa.struct([(key, field.arrow_type(pa)) for key, field in self.fields.items()])
        if self.name in ARRAY_KINDS:
            values = pa.list_(pa.type_for_alias(self.carrier))
            shaped = pa.struct([("shape", pa.list_(pa.int64())), ("values", values)])
            return values if self.ndim == 1 else shaped
        if self.dtype == MIXED:
            return pa.binary()
        if self.name == "list":
            return pa.list_(Kind(self.dtype or "null").arrow_type(pa))
        if self.name == "scalar":
            return pa.type_for_alias("float32" if self.dtype == "float16" else self.dtype)
        return pa.type_for_alias(_ARROW_TYPES[self.name])


def _stored_values(kind: Kind, array: Any) -> list[Any]:
    """The stored values of an Arrow array."""
    values: list[Any]
    if kind.fields:
        columns = [_stored_values(field, array.field(key)) for key, field in kind.fields.items()]
        values = list(zip(*columns, strict=True))
    elif kind.name in ARRAY_KINDS:
        flat = array if kind.ndim == 1 else array.field("values")
        items, edges = flat.values.to_numpy(), flat.offsets.to_pylist()
        data = [items[start:stop].data for start, stop in pairwise(edges)]
        shapes = [(-1,)] * len(data) if kind.ndim == 1 else array.field("shape").to_pylist()
        values = list(zip(shapes, data, strict=True))
    else:
        return list(array.to_pylist())
    if array.null_count:
        for index in np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False)):
            values[index] = None
    return values


def restore(kind: Kind, stored: Any) -> Any:
    if stored is None:
        return None
    if kind.fields:
        values = map(restore, kind.fields.values(), stored)
        return dict(zip(kind.fields, values, strict=True)) if kind.name == "dict" else tuple(values)
    if kind.name == "tuple":
        return ()
    if kind.dtype == MIXED:
        return msgspec.msgpack.decode(stored, ext_hook=_restore_nested)
    if kind.name == "scalar":
        return np.dtype(kind.dtype).type(stored)
    if kind.name in ARRAY_KINDS:
        return _restore_array(kind, *stored)
    if kind.name == "image":
        return _restore_image(stored)
    return stored


def _restore_image(data: bytes) -> Any:
    images = require("PIL.Image", "images", "Reading images")
    try:
        image = images.open(io.BytesIO(data))
        image.load()
    except (OSError, SyntaxError, images.DecompressionBombError) as error:
        raise BadSample(
            f"an image cannot be decoded ({error}). It was stored as its file was; mend that file."
        ) from error
    return image


def _restore_array(kind: Kind, shape: list[int], data: bytes) -> Any:
    if kind.name == "ndarray":
        return np.frombuffer(bytearray(data), kind.dtype).reshape(shape)
    dtype = getattr(torch, kind.dtype)
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(shape)


def _restore_nested(code: int, data: memoryview) -> Any:
    if code == NESTED_TUPLE:
        return tuple(msgspec.msgpack.decode(data, ext_hook=_restore_nested))
    return restore(*msgspec.msgpack.decode(data, type=tuple[Kind, Any]))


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
            stored = _stored_values(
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
