"""LitData's samples, whose columns are the leaves of nested dicts and lists."""

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.errors import ChunkDataError
from chunkdata.readers.formats.json_values import JsonDecoder
from chunkdata.readers.formats.mds_samples import PLAIN_PARSERS, ColumnDecoder, Parse
from chunkdata.readers.options import Limits

# By the number that stands for each in a column's type or an array's header.
_DTYPES = {
    "numpy": "i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16 ?",
    "tensor": "f4 f4 f8 f8 c8 c8 c16 c16 f2 f2 - u1 i1 i2 i2 i4 i4 i8 i8 ? u2",
}
_NUMBERED = {
    (library, number): np.dtype(code)
    for library, codes in _DTYPES.items()
    for number, code in enumerate(codes.split())
    if code != "-"
}
BARE_ARRAYS = {f"no_header_{library}:{n}": dtype for (library, n), dtype in _NUMBERED.items()}
_CONTAINERS = {"dict": dict, "OrderedDict": dict, "list": list, "tuple": tuple}


def _shaped_array(data: memoryview, library: str, order: str) -> NDArray[Any]:
    number, dimensions = struct.unpack_from(f"{order}II", data)
    shape = struct.unpack_from(f"{order}{dimensions}I", data, 8)
    values = np.frombuffer(data[8 + 4 * dimensions :], _NUMBERED[library, number])
    return values.reshape(shape).copy()


_PARSERS: dict[str, Parse] = {
    **PLAIN_PARSERS,
    "text": PLAIN_PARSERS["str"],
    "bool": lambda data: data[0] != 0,
    "float": lambda data: struct.unpack("<d", data)[0],
    "numpy": lambda data: _shaped_array(data, "numpy", "<"),
    "tensor": lambda data: torch.from_numpy(_shaped_array(data, "tensor", ">")),
}


class _TaggedJson:
    """LitData's binary form of JSON: a byte that tells the type, and then the value."""

    def __init__(self, data: memoryview, parse_json: Parse) -> None:
        self._data, self._parse_json, self._at = data, parse_json, 0

    def value(self) -> Any:
        match tag := self._one("B"):
            case 0:
                return self._parse_json(self._take(self._one("I")))
            case 1:
                return [self._text() for _ in range(self._one("I"))]
            case 2 | 3 | 4:
                return list(self._unpack(f"{self._one('I')}{'qd?'[tag - 2]}"))
            case 5:
                return {self._text(): self.value() for _ in range(self._one("I"))}
            case 6:  # dicts with the same keys
                count, width = self._unpack("II")
                keys = [self._text() for _ in range(max(1, width))]
                return [{key: self.value() for key in keys} for _ in range(count)]
            case 7 | 17:
                return self._text()
            case 8 | 9 | 10 | 18 | 19 | 20:
                return self._one("qd?"[(tag - 8) % 10])
            case 11 | 16:
                return None
        return self._parse_json(self._data)

    def _take(self, size: int) -> memoryview:
        self._at += size
        if self._at > len(self._data):
            raise ValueError("it ends early")
        return self._data[self._at - size : self._at]

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _one(self, code: str) -> Any:
        return self._unpack(code)[0]

    def _text(self) -> str:
        return str(self._take(self._one("I")), "utf-8")


class _Branch(NamedTuple):
    """A dict, list or tuple of a sample. None stands for a leaf."""

    container: type
    keys: tuple[Any, ...]
    children: tuple["_Branch | None", ...]


def _tree(spec: dict[str, Any], path: str) -> _Branch | None:
    if spec["type"] is None:
        return None
    container = _CONTAINERS.get(spec["type"].rpartition(".")[2])
    if container is None:
        raise ChunkDataError(
            f"{path}: samples hold a {spec['type']}, which is not read. Write dicts or tuples."
        )
    children = tuple(_tree(child, path) for child in spec["children_spec"])
    keys = json.loads(spec["context"]) if container is dict else range(len(children))
    return _Branch(container, tuple(keys), children)


def _leaf_names(node: _Branch | None, prefix: str = "") -> Iterator[str]:
    if node is None:
        yield prefix.removeprefix(".") or "sample"
    else:
        for key, child in zip(node.keys, node.children, strict=True):
            yield from _leaf_names(child, f"{prefix}.{key}")


@dataclass(frozen=True)
class LeafDecoder(ColumnDecoder):
    tree: _Branch | None

    @classmethod
    def of(cls, spec: str, kinds: tuple[str, ...], path: str, limits: Limits) -> "LeafDecoder":
        tree = _tree(json.loads(spec)[1], path)
        names = tuple(_leaf_names(tree))
        return cls(names, kinds, (0,) * len(kinds), JsonDecoder.within(limits), tree)

    def parser(self, kind: str, parse_json: Parse) -> Parse | None:
        if kind == "json":
            return lambda data: _TaggedJson(data, parse_json).value()
        if (dtype := BARE_ARRAYS.get(kind)) is None:
            return _PARSERS.get(kind)
        if "tensor" in kind:
            return lambda data: torch.from_numpy(np.frombuffer(data, dtype).copy())
        return lambda data: np.frombuffer(data, dtype).copy()

    def assemble(self, columns: list[list[Any]]) -> list[Any]:
        leaves = iter(columns)

        def values(node: _Branch | None) -> list[Any]:
            if node is None:
                return next(leaves)
            children = [values(child) for child in node.children]
            rows = zip(*children, strict=True) if children else repeat((), len(columns[0]))
            if node.container is dict:
                return [dict(zip(node.keys, row, strict=True)) for row in rows]
            return list(map(node.container, rows))

        return values(self.tree)
