"""From samples to plain data, and the one kind that all samples of an output must have.

The reader of `optimize` output takes the same steps backwards.
"""

import io
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from chunkdata.errors import BadSample
from chunkdata.readers.formats.optimized import MIXED, NESTED_TUPLE, NESTED_VALUE, Kind

NULL = Kind("null")
_BOOL, _INT, _FLOAT, _STR, _BYTES = map(Kind, ("bool", "int", "float", "str", "bytes"))
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_LARGEST_SAMPLE = 2**31 - 1
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_pack = msgspec.msgpack.encode


class Item(NamedTuple):
    """What a file holds, and never splits: one stored sample, or a run of tokenized documents."""

    kind: Kind
    value: Any
    size: int
    tokens: int = 0


def store(sample: Any) -> Item:
    """A copy of the sample as plain data, since a function may reuse its buffers."""
    try:
        item = Item(*_store(sample))
    except UnicodeEncodeError as error:
        raise BadSample(f"text with a lone surrogate is not valid UTF-8 ({error}).") from error
    except OverflowError as error:
        raise BadSample("a whole number is too large for int64. Store it as text.") from error
    if item.size > _LARGEST_SAMPLE:
        raise BadSample(f"a sample of {item.size} bytes is too large for Arrow. Split it.")
    return item


def _store(value: Any) -> tuple[Kind, Any, int]:
    if isinstance(value, str):
        text = value.encode()
        return _STR, text, len(text) + 4
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return Kind("scalar", _dtype_name(value.dtype)), value.item(), value.itemsize
    if isinstance(value, bool):
        return _BOOL, value, 1
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise OverflowError
        return _INT, int(value), 8
    if isinstance(value, float):
        return _FLOAT, float(value), 8
    if value is None:
        return NULL, None, 4
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return _store_array(value)
    if isinstance(value, Mapping):
        if value and all(isinstance(key, str) for key in value):
            return _store_fields("dict", value)
        data = _pack(_nest(value))
        return Kind("dict", MIXED), data, len(data) + 4
    if isinstance(value, list):
        return _store_list(value)
    if isinstance(value, tuple):
        return _store_fields("tuple", {str(number): item for number, item in enumerate(value)})
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        return _BYTES, data, len(data) + 4
    if (pil := sys.modules.get("PIL.Image")) and isinstance(value, pil.Image):
        data = _image_file(value)
        return Kind("image"), data, len(data) + 4
    raise BadSample(
        f"a {type(value).__name__} cannot be stored. Use numbers, text, bytes, None, arrays, "
        "tensors, PIL images, and lists, tuples and dicts of these."
    )


def _store_fields(name: str, items: Mapping[str, Any]) -> tuple[Kind, Any, int]:
    kinds, values, total = {}, {}, 0
    for key, item in items.items():
        kinds[key], values[key], size = _store(item)
        total += size
    return Kind(name, fields=kinds), values or True, total


def _store_list(items: list[Any]) -> tuple[Kind, Any, int]:
    types = set(map(type, items)) - {type(None)}
    if len(types) > 1 or not types <= _PLAIN:
        data = _pack([_nest(item) for item in items])
        return Kind("list", MIXED), data, len(data) + 4
    dtype = types.pop().__name__ if types else ""
    # Packed until the file is written, as Python's numbers are several times larger.
    data = _pack(items)
    if dtype == "int" and max(filter(None, items), default=0) >= 2**63:
        raise OverflowError
    return Kind("list", dtype), data, 4 + (8 * len(items) if dtype == "int" else len(data))


def _nest(value: Any) -> Any:
    """A value inside a mixed list, where each item carries its own type."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, list):
        return [_nest(item) for item in value]
    if isinstance(value, Mapping):
        return {_nest_key(key): _nest(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return msgspec.msgpack.Ext(NESTED_TUPLE, _pack([_nest(item) for item in value]))
    kind, stored, _ = _store(value)
    if kind == _STR:
        return stored.decode()
    return msgspec.msgpack.Ext(NESTED_VALUE, _pack((kind, stored)))


def _nest_key(key: Any) -> Any:
    if type(key) not in _PLAIN:
        raise BadSample(f"a {type(key).__name__} cannot be stored as a key. Use text or a number.")
    return key


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # slow to compute


def _store_array(array: Any) -> tuple[Kind, Any, int]:
    if isinstance(array, torch.Tensor):
        if array.layout != torch.strided or array.is_quantized or array.is_nested:
            raise BadSample("only plain, dense tensors can be stored. Convert this one first.")
        kind = Kind("tensor", str(array.dtype).removeprefix("torch."), array.ndim)
        try:
            data = array.numpy(force=True).tobytes()
        except TypeError:  # NumPy lacks the dtype
            dense = array.detach().cpu().clone(memory_format=torch.contiguous_format)
            data = dense.reshape(-1).view(torch.uint8).numpy().tobytes()
    elif array.dtype.kind in "biufc" and not isinstance(array, np.ma.MaskedArray):
        kind = Kind("ndarray", _dtype_name(array.dtype), array.ndim)
        data = (array if array.dtype.isnative else array.astype(kind.dtype)).tobytes()
    else:
        raise BadSample(
            f"only plain arrays of numbers can be stored, not this {type(array).__name__} of "
            f"{array.dtype}. Convert it, such as with tolist()."
        )
    return kind, (tuple(array.shape), data), len(data) + 4 + 8 * array.ndim


def _image_file(image: Any) -> bytes:
    """The image's own file if it is unchanged, and otherwise a lossless encoding."""
    try:
        return _original(image) or _lossless(image)
    except (OSError, ValueError) as error:
        raise BadSample(f"this {image.mode} image cannot be read or stored ({error}).") from error


def _original(image: Any) -> bytes | None:
    opened, decoded = getattr(image, "fp", None), not getattr(image, "tile", None)
    try:
        if opened is not None and not opened.closed:
            position = opened.tell()
            opened.seek(0)
            data: bytes = opened.read()
            opened.seek(position)
        else:
            with open(getattr(image, "filename", ""), "rb") as opened:
                data = opened.read()
        original = sys.modules["PIL.Image"].open(io.BytesIO(data))
    except OSError:  # It was drawn in memory, or its file is gone.
        return None
    if (original.size, original.mode, 0) != (image.size, image.mode, image.tell()):
        return None
    # Only decoded pixels can have been changed in place.
    same = not decoded or (
        original.tobytes() == image.tobytes() and original.getpalette() == image.getpalette()
    )
    return data if same else None


def _lossless(image: Any) -> bytes:
    buffer = io.BytesIO()
    if image.mode in _PNG_MODES:
        image.save(buffer, "PNG", compress_level=1)
    else:
        image.save(buffer, "TIFF", compression="tiff_adobe_deflate")
    return buffer.getvalue()


class CommonKind(msgspec.Struct):
    """The kind of all samples so far, and the number of the last input that had a say in it."""

    kind: Kind = msgspec.field(default_factory=lambda: NULL)
    number: int = msgspec.field(default=0, name="source")

    def include(self, kind: Kind, number: int) -> None:
        if kind != self.kind:
            merged = _merge(self.kind, kind, "sample", self.number)
            if merged != self.kind:
                self.kind, self.number = merged, number


def _merge(old: Kind, new: Kind, path: str, number: int) -> Kind:
    """The kind that covers both. Only None and empty lists leave anything open."""
    if old == new or new == NULL:
        return old
    if old == NULL:
        return new
    if old.name == new.name == "list" and not (old.dtype and new.dtype):
        return old if old.dtype else new
    if old.name == new.name and old.fields and old.fields.keys() == new.fields.keys():
        label = repr if old.name == "dict" else str
        fields = {
            key: _merge(kind, new.fields[key], f"{path}[{label(key)}]", number)
            for key, kind in old.fields.items()
        }
        return Kind(old.name, fields=fields)
    raise BadSample(
        f"{path} is {new}, but {old} for input {number}. Give all samples the same keys and "
        "types, with None for what is absent."
    )
