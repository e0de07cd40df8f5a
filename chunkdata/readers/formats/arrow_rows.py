"""From Arrow's record batches to pieces of plain dicts, for Arrow, Parquet and tables in memory."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints, ListArray, offsets_of
from chunkdata.errors import BadSample, require
from chunkdata.readers.formats.json_values import JsonDecoder
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.storage.files import File
from chunkdata.tally import Tally

# What a value costs as a Python object, apart from its text.
_VALUE_BYTES = 40

# `datasets` stores a text that is itself JSON as it is, and writes all other values compactly.
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_SCALAR = re.compile(r"true|false|-?(0|[1-9]\d*)(\.0|\.\d{0,9}[1-9])?(e[+-]\d+)?")

_ColumnPath = tuple[str | None, ...]  # into a row: keys, and None for each item of a list
_ARRAY_BYTES = 160  # of the object


def arrow(module: str = "pyarrow") -> Any:
    return require(module, "arrow", "Reading Parquet and Arrow files")


def table_pieces(
    file: File,
    batches: Iterable[tuple[Any, float, int]],
    first_row: int,
    limits: Limits,
    needs: Needs,
) -> Iterator[Piece]:
    """Each batch comes with its extent and the memory behind it."""
    piece, row = None, first_row
    used, size = 0, needs.piece_bytes
    for batch, extent, held in batches:
        if not batch.num_rows:
            continue
        names = batch.schema.names
        dropped = needs.only_present(names)
        arrays = _as_arrays(batch, needs)
        counted = [
            batch.column(n) for n, name in enumerate(names) if name not in {*dropped, *arrays}
        ]
        decoder = json_columns(batch.schema, needs, limits)
        # Rows count as equals within a batch, which is near enough for the cache.
        size_of_all = sum(map(_python_bytes, counted)) + sum(each.size for each in arrays.values())
        row_bytes = size_of_all // batch.num_rows + RECORD_OVERHEAD
        own_bytes = row_bytes - RECORD_OVERHEAD - _VALUE_BYTES * len(counted)
        limits.check_record(own_bytes, f"{file.path}, near row {row}")
        step = -(-batch.num_rows // max(1, round(batch.num_rows * row_bytes / size)))
        for start in range(0, batch.num_rows, step):
            count = min(step, batch.num_rows - start)
            if piece and used + count * row_bytes // 2 > size:
                yield piece
                piece, used = None, 0
            if piece is None:
                records: list[Any] = []
                nothing = np.zeros(0, np.int64)
                piece = Piece(records, nothing, file.path, "row", nothing, decoder)
            records += plain_rows(batch.slice(start, count), needs)
            piece.sizes = np.append(piece.sizes, np.full(count, row_bytes))
            piece.positions = np.append(piece.positions, np.arange(row, row + count))
            piece.extent += extent * count / batch.num_rows
            piece.held = max(held, batch.num_rows * row_bytes)
            used, row = used + count * row_bytes, row + count
    if piece:
        piece.last = True
        yield piece


def plain_rows(batch: Any, needs: Needs) -> list[dict[str, Any]]:
    names, arrays = batch.schema.names, _as_arrays(batch, needs)
    spelled = dict(zip(names, needs.respell(names), strict=True))
    others = batch.rename_columns(needs.respell(names))
    if arrays:
        others = others.select([n for n, name in enumerate(names) if name not in arrays])
    rows: list[dict[str, Any]] = others.to_pylist()
    for name, column in arrays.items():
        for row, array in zip(rows, column.rows(), strict=True):
            row[spelled[name]] = array
    for name in needs.only_present(names):
        for row in rows:
            row[name] = True if row[name] else None
    return rows


@dataclass(frozen=True)
class _NumberLists:
    """A column of `[T]` or `[T, k]` numbers. Row i is `values[offsets[i] : offsets[i + 1]]`."""

    values: NDArray[Any]
    offsets: Ints
    is_null: list[bool]

    @property
    def size(self) -> int:
        return int(self.values.nbytes) + _ARRAY_BYTES * len(self.is_null)

    def rows(self) -> list[NDArray[Any] | None]:
        # A view would keep all of the file's record batch in memory.
        values = self.values.copy().view(ListArray)
        spans = zip(pairwise(self.offsets.tolist()), self.is_null, strict=True)
        return [None if is_null else values[low:high] for (low, high), is_null in spans]


def _number_lists(pa: Any, column: Any) -> _NumberLists | None:
    """None for any other column, also where inner lists are ragged or a number is null."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    kind, column = column.type, _stored(pa, column)
    levels, values = [], column
    while hasattr(values, "value_lengths") and not isinstance(values, pa.MapArray):
        levels.append(values.value_lengths().fill_null(0).to_numpy())
        values = _stored(pa, values.flatten())
        if values.null_count:
            return None
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if not levels or not any(check(values.type) for check in checks):
        return None
    lengths, *inner = levels
    if any(not len(each) or each.min() != each.max() for each in inner):
        return None
    shape = [int(lengths.sum()), *(int(each[0]) for each in inner)]
    if getattr(kind, "extension_name", "") == "arrow.fixed_shape_tensor":
        if kind.permutation not in (None, sorted(kind.permutation or ())) or not all(kind.shape):
            return None
        lengths = np.where(lengths, kind.shape[0], 0)
        shape = [-1, *kind.shape[1:]]
    flat = values.to_numpy(zero_copy_only=False)
    return _NumberLists(flat.reshape(shape), offsets_of(lengths), column.is_null().to_pylist())


def _stored(pa: Any, array: Any) -> Any:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _as_arrays(batch: Any, needs: Needs) -> dict[str, _NumberLists]:
    """The columns that stay arrays. A transform gets lists, on which + means something else."""
    if not needs.arrays or needs.is_transformed:
        return {}
    names = batch.schema.names
    pairs = enumerate(zip(names, needs.respell(names), strict=True))
    found = {
        name: _number_lists(arrow(), batch.column(n))
        for n, (name, own) in pairs
        if own in needs.arrays
    }
    return {name: lists for name, lists in found.items() if lists}


@dataclass(frozen=True)
class _JsonColumns(Decoder):
    """Parses the values of Arrow's JSON type, which `datasets` picks where rows differ in shape."""

    paths: tuple[_ColumnPath, ...]
    json: JsonDecoder
    has_bare_texts: bool

    def decode(self, record: dict[str, Any], tally: Tally) -> Any:
        for path in self.paths:
            try:
                record = self._parsed(record, path, tally)
            except BadSample as error:
                raise BadSample(f"in the column {path[0]!r}, {error}") from error
        return record

    def _parsed(self, value: Any, path: _ColumnPath, tally: Tally) -> Any:
        if isinstance(value, str):
            if not self.has_bare_texts or value.startswith('"'):
                return self.json.decode(value.encode(), tally)
            if not value.lstrip().startswith(("[", "{")):
                return (
                    self.json.decode(value.encode(), tally) if _SCALAR.fullmatch(value) else value
                )
            found = self.json.decode(value.encode(), tally)
            return value if _has_spaces(value) and not _is_chat(found) else found
        if isinstance(value, dict):
            return value | {path[0]: self._parsed(value[path[0]], path[1:], tally)}
        if isinstance(value, list):
            return [self._parsed(item, path[1:], tally) for item in value]
        if isinstance(value, tuple):  # a key and a value of a map
            return value[0], self._parsed(value[1], path, tally)
        return value


def _has_spaces(text: str) -> bool:
    return len(_STRING.sub("", f".{text}.").split()) > 1


def _is_chat(value: Any) -> bool:
    """Messages, or parts of one, which people also put in such a column with `json.dumps`."""
    first = value[0] if value and isinstance(value, list) else value
    keys = {"role", "from", "type"} if first is not value else {"role", "from"}
    return isinstance(first, dict) and not keys.isdisjoint(first)


def json_columns(schema: Any, needs: Needs, limits: Limits) -> Decoder | None:
    fields = zip(needs.respell(schema.names), schema, strict=True)
    paths = tuple((name, *path) for name, field in fields for path in _json_paths(field))
    by_datasets = b"huggingface" in (schema.metadata or {})
    return _JsonColumns(paths, JsonDecoder(limits.nesting), by_datasets) if paths else None


def _json_paths(field: Any) -> Iterator[_ColumnPath]:
    pa, kind = arrow(), field.type
    # Releases of pyarrow that lack the type leave its name in the metadata.
    noted = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    if getattr(kind, "extension_name", noted) == "arrow.json":
        yield ()
    elif pa.types.is_struct(kind):
        yield from ((child.name, *path) for child in kind for path in _json_paths(child))
    elif item := getattr(kind, "item_field", None) or getattr(kind, "value_field", None):
        yield from ((None, *path) for path in _json_paths(item))


def _python_bytes(array: Any) -> int:
    """From the values alone: `nbytes` differs between releases of pyarrow, and a run must not."""
    pa, compute = arrow(), arrow("pyarrow.compute")
    own = _VALUE_BYTES * len(array)
    if isinstance(array, pa.ExtensionArray):
        return _python_bytes(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return len(array) * _python_bytes(array.dictionary) // max(1, len(array.dictionary))
    if isinstance(array, pa.StructArray):
        return own + sum(map(_python_bytes, array.flatten()))
    if isinstance(array, pa.MapArray):
        return own + _python_bytes(array.values)
    if hasattr(array, "flatten"):
        return own + _python_bytes(array.flatten())
    if array.type in (pa.string_view(), pa.binary_view()):
        return own + int(array.nbytes)
    if array.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return own + int(compute.sum(compute.binary_length(array), min_count=0).as_py())
    if pa.types.is_fixed_size_binary(array.type):
        return own + int(array.type.byte_width) * len(array)
    return own
