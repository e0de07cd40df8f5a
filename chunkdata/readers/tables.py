"""Tables in memory: a `datasets.Dataset`, a pandas `DataFrame` or a pyarrow `Table`.

Only the slice that is being read becomes Python values. None of these libraries is imported here.
"""

import hashlib
import json
import sys
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

import msgspec
import numpy as np

from chunkdata.arguments import check_bytes
from chunkdata.hashing import digest
from chunkdata.readers.base import PieceReader
from chunkdata.readers.format import count_ranges, part_range
from chunkdata.readers.formats.arrow_rows import json_columns, plain_rows
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece

_LARGEST_CHUNK = 1_000_000
_FEWEST_CHUNKS = 256
# A sample gives the fingerprint and the weight of a row. It is all of a small table.
_SAMPLED_PLACES = 64
_SAMPLED_BYTES = 128 << 10  # at each place
_ROWS_PER_PLACE = 16  # at least

_Cells = dict[str, Any]
_KeyPath = tuple[Any, ...]  # of keys; lists add nothing to it
_EXACT = 2**53


class Table(Protocol):
    @property
    def shape(self) -> Any: ...


class _TableReader(PieceReader):
    """A chunk is a range of rows."""

    def __init__(self, table: Any, chunk_bytes: int | str | None, on_error: str) -> None:
        super().__init__(on_error)
        self._table, self._count = table, len(table)
        names = self._names()
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"The table has several columns named {repeated[0]!r}. Rename them.")
        self._hash, self._weights = self._sample(names)
        self._row_bytes = sum(self._weights.values()) + RECORD_OVERHEAD
        if chunk_bytes is None:
            chunk_bytes = min(self.size // _FEWEST_CHUNKS + 1, _LARGEST_CHUNK)
        chunks = count_ranges(self.size, check_bytes("chunk_bytes", chunk_bytes))
        self._chunks = max(1, min(self._count, chunks))

    @abstractmethod
    def _names(self) -> list[str]: ...

    @abstractmethod
    def _stored(
        self, start: int, stop: int, needs: Needs
    ) -> tuple[list[_Cells], Decoder | None]: ...

    def _records(self, start: int, stop: int, needs: Needs) -> tuple[list[_Cells], Decoder | None]:
        return self._stored(start, stop, needs)

    def _sample(self, names: list[str]) -> tuple[str, dict[str, int]]:
        """A hash of rows from all over the table, and each column's bytes in one of them."""
        hasher, rows = hashlib.blake2b(repr(names).encode(), digest_size=8), 0
        sizes = dict.fromkeys(names, 0)
        places = min(_SAMPLED_PLACES, count_ranges(self._count, _ROWS_PER_PLACE))
        for place in range(places):
            start, end = part_range(self._count, place, places)
            budget, step = _SAMPLED_BYTES, 1
            while start < end and budget > 0:
                found, _ = self._stored(start, min(start + step, end), Needs())
                for name in names:
                    data = _as_bytes([row.get(name) for row in found])
                    hasher.update(data)
                    sizes[name] += len(data)
                    budget -= len(data)
                start, rows, step = start + step, rows + len(found), 4 * step
        # Each value is an object of its own too.
        weights = {name: size // max(1, rows) + RECORD_OVERHEAD for name, size in sizes.items()}
        return hasher.hexdigest(), weights

    def __len__(self) -> int:
        return self._chunks

    @property
    def size(self) -> int:
        return self._count * self._row_bytes

    def fingerprint(self) -> str:
        return f"a table of {self._count} rows, {self._chunks} chunks, hash {self._hash}"

    def pieces(self, index: int, needs: Needs) -> Iterator[Piece]:
        first, end = part_range(self._count, index, self._chunks)
        weight = sum(map(self._weights.__getitem__, needs.among([*self._weights])))
        weight += RECORD_OVERHEAD
        step = max(1, needs.piece_bytes // weight)
        for start in range(first, end, step):
            stop = min(start + step, end)
            records, decoder = self._records(start, stop, needs)
            yield Piece(
                records,
                np.full(stop - start, weight),
                "the table in memory",
                "row",
                np.arange(start, stop),
                decoder,
                extent=(stop - start) * self._row_bytes,
                last=stop == end,
            )


class _ArrowReader(_TableReader):
    def _names(self) -> list[str]:
        return list(self._table[:0].schema.names)

    def _stored(self, start: int, stop: int, needs: Needs) -> tuple[list[_Cells], Decoder | None]:
        part = self._table[start:stop]
        part = part.select(needs.among(part.schema.names))
        return plain_rows(part, needs), json_columns(part.schema, needs, Limits())


class _DatasetReader(_ArrowReader):
    """A task reads the Arrow table. Any other consumer gets what indexing the dataset gives."""

    def __init__(self, dataset: Any, chunk_bytes: int | str | None, on_error: str) -> None:
        form = dataset.format
        columns = None if form["output_all_columns"] else form["columns"]
        self._has_transform = form["type"] == "custom"
        # These formats have no rows.
        tabular = form["type"] in ("arrow", "pandas", "polars")
        self._formatted = dataset.with_format(None, columns) if tabular else dataset
        super().__init__(dataset.with_format("arrow", columns), chunk_bytes, on_error)

    def _records(self, start: int, stop: int, needs: Needs) -> tuple[list[_Cells], Decoder | None]:
        if needs.columns is not None and not self._has_transform:
            return self._stored(start, stop, needs)
        if self._has_transform:  # It may pad or draw for all rows of a slice together.
            return [self._formatted[row] for row in range(start, stop)], None
        columns = self._formatted[start:stop]
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows], None


class _FrameReader(_TableReader):
    @cached_property
    def _integers(self) -> dict[str, set[_KeyPath]]:
        """By column. Each is looked through when it first shows a whole float."""
        return {}

    def _records(self, start: int, stop: int, needs: Needs) -> tuple[list[_Cells], Decoder | None]:
        rows, decoder = self._stored(start, stop, needs)
        for number, name in enumerate(needs.respell(self._names())):
            for row in rows if self._integers.get(name, True) else ():
                if not _has_whole_float(row.get(name)):
                    continue
                if name not in self._integers:
                    self._integers[name] = _integer_paths(self._table.iloc[:, number])
                floats = _declared_floats(row)
                row[name] = _with_integers(row[name], self._integers[name], floats)
        return rows, decoder

    def _names(self) -> list[str]:
        return list(map(str, self._table.columns))

    def _stored(self, start: int, stop: int, needs: Needs) -> tuple[list[_Cells], Decoder | None]:
        names, part = self._names(), self._table.iloc[start:stop]
        wanted = needs.among(names)
        rows: list[_Cells] = [{} for _ in range(stop - start)]
        spellings = needs.respell(names)
        for name, spelled, (_, column) in zip(names, spellings, part.items(), strict=True):
            if name in wanted:
                for row, value, missing in zip(rows, column.tolist(), column.isna(), strict=True):
                    if not missing:
                        row[spelled] = _without_arrays(value)
        return rows, None


def _without_arrays(value: Any) -> Any:
    """pandas reads the lists of Parquet and Arrow as arrays, at every depth."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.tolist()
    if isinstance(value, list | np.ndarray):
        return [_without_arrays(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value


def _as_bytes(values: list[Any]) -> bytes:
    """Equal in every process, which the repr of an arbitrary object is not."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    try:
        return msgspec.msgpack.encode(values, enc_hook=plain, order="deterministic")
    except (UnicodeEncodeError, OverflowError, TypeError):
        return digest(values, outline=True).encode()


def table_reader(data: object) -> type[_TableReader] | None:
    """The reader for `data`. None if it may be paths."""

    def is_a(module: str, name: str) -> bool:
        return isinstance(data, getattr(sys.modules.get(module), name, ()))

    if is_a("datasets", "Dataset"):
        return _DatasetReader
    if is_a("pandas", "DataFrame"):
        return _FrameReader
    if is_a("pyarrow", "Table") or is_a("pyarrow", "RecordBatch"):
        return _ArrowReader
    if isinstance(data, Mapping) and any(hasattr(each, "features") for each in data.values()):
        raise ValueError(
            f"This {type(data).__name__} holds the splits {list(data)}, which must not be mixed. "
            f"Choose one, as in data[{'train' if 'train' in data else next(iter(data))!r}]."
        )
    if is_a("datasets", "IterableDataset"):
        raise ValueError(
            "An IterableDataset can only be walked from its start. Give the paths of its files, "
            "such as hf://datasets/OWNER/NAME/data/, or wrap it in an IterableReader."
        )
    if hasattr(data, "columns") and hasattr(data, "shape"):
        raise ValueError(
            f"A {type(data).__module__}.{type(data).__name__} cannot be read. Convert it to a "
            "pyarrow Table or a pandas DataFrame."
        )
    return None


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < _EXACT


def _leaves(value: Any, path: _KeyPath = ()) -> Iterator[tuple[_KeyPath, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list | np.ndarray):
        for item in value:
            yield from _leaves(item, path)
    else:
        yield path, value


def _has_whole_float(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_whole_float, value.values() if isinstance(value, dict) else value))
    return _is_whole(value)


def _integer_paths(column: Iterable[Any]) -> set[_KeyPath]:
    """Where floats are all whole and have gaps, as pandas leaves integers among which is a null."""
    gaps, whole, other = set[_KeyPath](), set[_KeyPath](), set[_KeyPath]()
    for value in column:
        for path, leaf in _leaves(value):
            if _is_whole(leaf):
                whole.add(path)
            elif leaf is None or (isinstance(leaf, float) and leaf != leaf):
                gaps.add(path)
            elif isinstance(leaf, float | int):  # Beside real integers, a float is meant.
                other.add(path)
    # An object that is missing leaves a gap in each of its keys.
    return {path for path in whole - other if gaps & {path[:n] for n in range(len(path) + 1)}}


def _declared_floats(row: dict[str, Any]) -> set[Any]:
    """The parameters that the row's tools give the type "number"."""
    tools = row.get("tools") or row.get("functions")
    if isinstance(tools, str):
        with suppress(ValueError):
            tools = json.loads(tools)
    typed = ((path, leaf) for path, leaf in _leaves(tools) if path[-1:] == ("type",) and path[1:])
    return {path[-2] for path, leaf in typed if leaf == "number"}


def _with_integers(value: Any, paths: set[_KeyPath], floats: set[Any], path: _KeyPath = ()) -> Any:
    if isinstance(value, dict):
        return {key: _with_integers(v, paths, floats, (*path, key)) for key, v in value.items()}
    if isinstance(value, list):
        return [_with_integers(item, paths, floats, path) for item in value]
    is_integer = path in paths and _is_whole(value) and floats.isdisjoint(path[-1:])
    return int(value) if is_integer else value
