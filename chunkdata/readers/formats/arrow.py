"""Arrow IPC, and the way from record batches to pieces of plain dicts, which Parquet shares.

Files (Feather) split by record batch. Streams, as `datasets` saves them, do not split.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkdata.errors import BadSample, require
from chunkdata.readers.files import Format, Limits, count_ranges, damaged, part_range
from chunkdata.readers.formats.json import JsonDecoder
from chunkdata.readers.formats.number_lists import NumberLists, number_lists
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.readers.streams import Stream, StreamedFormat
from chunkdata.reporting import Tally
from chunkdata.storage.files import File

_READ_BYTES = 64 << 20

# What a value costs as a Python object, apart from its text.
_VALUE_BYTES = 40

# `datasets` stores a text that is itself JSON as it is, and writes all other values compactly.
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_SCALAR = re.compile(r"true|false|-?(0|[1-9]\d*)(\.0|\.\d{0,9}[1-9])?(e[+-]\d+)?")

_Path = tuple[str | None, ...]  # into a row: keys, and None for each item of a list


@dataclass(frozen=True)
class ArrowFileFormat(Format):
    name = "arrow"

    limits: Limits

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        with ArrowErrors(file):
            batches: int = _open_file(file).num_record_batches
        return max(1, min(batches, count_ranges(file.size, chunk_bytes)))

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        with ArrowErrors(file):
            reader = _open_file(file)
            first, end = part_range(reader.num_record_batches, part, parts)
            extent = file.size / max(1, reader.num_record_batches)
            batches = (
                _selected(reader.get_batch(each), extent, needs) for each in range(first, end)
            )
            for piece in table_pieces(file, batches, 0, self.limits, needs):
                # The footer does not say how many rows come before a batch.
                piece.unit = f"from record batch {first} on, row" if first else "row"
                yield piece


class ArrowStreamFormat(StreamedFormat):
    name = "arrow"

    def read(self, file: File, stream: Stream, needs: Needs) -> Iterator[Piece]:
        with ArrowErrors(file):
            batches = _stream_batches(file, stream, needs)
            yield from table_pieces(file, batches, 0, self.limits, needs)


def _stream_batches(file: File, stream: Stream, needs: Needs) -> Iterator[tuple[Any, float, int]]:
    source = _Forward(stream)
    for batch in arrow("pyarrow.ipc").open_stream(source, options=_options()):
        cost = stream.account(Piece.empty(), last=False)
        batch, extent, held = _selected(batch, cost.extent, needs)
        yield batch, extent, held + cost.held
    if source.ran_out:
        raise damaged(file.path, "the Arrow stream has no end marker")
    if stream.read(1):
        raise damaged(file.path, "more follows the end of the Arrow stream")


def _options() -> Any:
    return arrow("pyarrow.ipc").IpcReadOptions(use_threads=False)


def _open_file(file: File) -> Any:
    return arrow("pyarrow.ipc").open_file(RangeFile(file), options=_options())


def _selected(batch: Any, extent: float, needs: Needs) -> tuple[Any, float, int]:
    chosen = batch.select(needs.among(batch.schema.names))
    # Unlike Parquet's, these buffers are used as they lie in the file, offsets and all.
    chosen.validate(full=True)
    return chosen, extent, int(extent)


class _Forward:
    closed = False
    ran_out = False

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def read(self, size: int) -> bytes:
        # In steps, since a corrupt header may ask for any size.
        parts = []
        while size and not self.ran_out:
            parts.append(self._stream.read(min(size, _READ_BYTES)))
            self.ran_out = len(parts[-1]) < min(size, _READ_BYTES)
            size -= len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        pass


def arrow(module: str = "pyarrow") -> Any:
    return require(module, "arrow", "Reading Parquet and Arrow files")


class ArrowErrors:
    """No `contextmanager`: in Python 3.10 it ties a generator that is closed early into a cycle."""

    def __init__(self, file: File) -> None:
        # Not imported on leaving, which a generator also does when it is closed at exit.
        self._file, self._kinds = file, (arrow().ArrowException, OSError, ValueError, OverflowError)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Arrow's MemoryError is one of its exceptions too, but says nothing of the file.
        if isinstance(error, self._kinds) and not isinstance(error, MemoryError):
            raise damaged(self._file.path, str(error).strip().rstrip(".")) from error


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


def _as_arrays(batch: Any, needs: Needs) -> dict[str, NumberLists]:
    """The columns that stay arrays. A transform gets lists, on which + means something else."""
    if not needs.arrays or needs.is_transformed:
        return {}
    names = batch.schema.names
    pairs = enumerate(zip(names, needs.respell(names), strict=True))
    found = {
        name: number_lists(arrow(), batch.column(n))
        for n, (name, own) in pairs
        if own in needs.arrays
    }
    return {name: lists for name, lists in found.items() if lists}


@dataclass(frozen=True)
class _JsonColumns(Decoder):
    """Parses the values of Arrow's JSON type, which `datasets` picks where rows differ in shape."""

    paths: tuple[_Path, ...]
    json: JsonDecoder
    has_bare_texts: bool

    def decode(self, record: dict[str, Any], tally: Tally) -> Any:
        for path in self.paths:
            try:
                record = self._parsed(record, path, tally)
            except BadSample as error:
                raise BadSample(f"in the column {path[0]!r}, {error}") from error
        return record

    def _parsed(self, value: Any, path: _Path, tally: Tally) -> Any:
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


def _json_paths(field: Any) -> Iterator[_Path]:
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


class RangeFile:
    """A file for pyarrow, in which ranges that lie close together cost one request."""

    closed = False

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0
        self._loaded: list[tuple[int, memoryview]] = []

    def load(self, ranges: Iterable[tuple[int, int]], gap: int = 0) -> None:
        """Read these ranges ahead, in place of those before."""
        merged: list[list[int]] = []
        for start, stop in sorted(ranges):
            if merged and start <= merged[-1][1] + gap:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        self._loaded = [(start, memoryview(self._file.read(start, stop))) for start, stop in merged]

    def read(self, size: int) -> bytes | memoryview:
        start = self._position
        self._position = stop = min(start + size, self._file.size)
        for base, data in self._loaded:
            if base <= start and stop <= base + len(data):
                return data[start - base : stop - base]
        return self._file.read(start, stop)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._loaded = []
