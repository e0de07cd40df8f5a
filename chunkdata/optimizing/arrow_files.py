"""From stored samples to an Arrow file."""

import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from chunkdata.errors import require
from chunkdata.optimizing.storing import Item
from chunkdata.readers.folders.manifest import OutputFile
from chunkdata.readers.formats.stored_values import ARRAY_KINDS, MIXED, Kind

_SMALLEST_BATCH, _LARGEST_BATCH, _WANTED_BATCHES = 16_000, 500_000, 32


def arrow_file(stem: str, items: list[Item], kind: Kind) -> tuple[OutputFile, bytes]:
    """An Arrow IPC file, in record batches small enough for many to share the shuffle cache."""
    pa = require("pyarrow", "arrow", "Writing samples")
    schema, total = kind.schema(pa), sum(item.size for item in items)
    limit = min(max(total // _WANTED_BATCHES, _SMALLEST_BATCH), _LARGEST_BATCH)
    sink, spans = pa.BufferOutputStream(), []
    with pa.ipc.new_file(sink, schema) as writer:
        for values in _batched(items, limit):
            column = _column(pa, kind, values)
            columns = column.flatten() if kind.has_columns else [column]
            batch = pa.RecordBatch.from_arrays(columns, schema=schema)
            writer.write_batch(batch)
            size = pa.ipc.get_record_batch_size(batch)
            spans.append((sink.tell() - size, size, len(values)))
    data = sink.getvalue().to_pybytes()
    batches = [(at, size, rows, zlib.crc32(data[at : at + size])) for at, size, rows in spans]
    return OutputFile(f"{stem}.arrow", len(data), len(items), kind, batches), data


def _batched(items: list[Item], limit: int) -> Iterator[list[Any]]:
    """A batch holds the samples that end within the same stretch of `limit` bytes."""
    stretches = np.cumsum([item.size for item in items]) // limit
    cuts = np.flatnonzero(np.diff(stretches)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(items)]):
        yield [item.value for item in items[start:stop]]


def _column(pa: Any, kind: Kind, values: list[Any]) -> Any:
    if not kind.fields and kind.name not in ARRAY_KINDS:
        if kind.name == "list" and kind.dtype != MIXED:
            values = [packed and msgspec.msgpack.decode(packed) for packed in values]
        return pa.array(values, kind.arrow_type(pa))
    absent = [value is None for value in values]
    mask = pa.array(absent) if any(absent) else None
    if kind.fields:
        children = {
            key: _column(pa, child, [value and value[key] for value in values])
            for key, child in kind.fields.items()
        }
    else:
        shapes, data = zip(*(value or ((), b"") for value in values), strict=True)
        items = np.frombuffer(b"".join(data), kind.carrier)
        edges = pa.array(np.cumsum([0, *map(len, data)]) // items.itemsize, pa.int32())
        if kind.ndim == 1:
            return pa.ListArray.from_arrays(edges, pa.array(items), mask=mask)
        children = {
            "shape": pa.array(shapes, pa.list_(pa.int64())),
            "values": pa.ListArray.from_arrays(edges, pa.array(items)),
        }
    return pa.StructArray.from_arrays(list(children.values()), list(children), mask=mask)
