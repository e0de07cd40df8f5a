"""Fields: columns of numbers that travel with a row's tokens into the batch.

A task keeps `Carried.of(fields)` as its attribute `carried`, and uses it in these places:

    settings, needs    `carried.settings()` and `carried.needs(...)`
    build              `carried.read(row, tokens)`, and `values.payload(...)` for the row's Buffer
    batches            `LateBatches(..., carried=carried)`

Batches have one dtype and shape for a field, even on a rank that has only filler. What the user has
not declared of these is learned from a source's first rows, by a copy of the task whose `carried`
is `watching()`. So a task must look that attribute up each time that it builds.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.batch.segments import NO_PAYLOAD, Payload
from chunkdata.chat.shapes.values import scalar
from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.readers.needs import Needs

# Each target's weight in the loss. In a payload, 0 stands for 1: a token of no weight is no target.
WEIGHTS = "target_weights"
_BATCH_KEYS = frozenset(
    {"input_ids", "labels", "shift_labels", "position_ids", "segment_ids", "attention_mask"}
    | {"token_types", "use_cache", "num_items_in_batch", "source_ids", "completion_mask"}
    | {"side_ids", "pair_weight", "prompt_weight", "answer_weight", "is_desirable", "pixel_values"}
    | {WEIGHTS, "shift_ids", "shift_weights", "seq_idx"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
)
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_DTYPE_OF_KIND = {"b": "bool", "i": "int64", "u": "int64", "f": "float32"}
# A sample's value is repeated over its tokens, so a long one would outweigh its record many times.
MOST_SAMPLE_NUMBERS = 32
_MOST_TOKEN_NUMBERS = 1 << 20  # more than any vocabulary
_WORD = re.compile(r"\[[^\]]*\]|[^\s,\[]+|\[")
_NO_VALUE = re.compile(r"\s*(nan|null|none|na|n/a|<na>)?\s*", re.IGNORECASE)  # in a CSV's cell
_SHAPE = re.compile(r"\[ *([1-9][0-9]{0,5} *(, *[1-9][0-9]{0,5} *)*)?\]")


@dataclass(frozen=True)
class Field:
    """None stands for what is neither declared nor learned yet."""

    name: str
    per: str | None = None  # "token" or "sample"
    dtype: str | None = None
    shape: tuple[int, ...] | None = None  # of one token's or sample's value
    optional: bool = False

    @classmethod
    def declared(cls, name: Any, words: Any) -> "Field":
        if not isinstance(name, str) or not name:
            raise ValueError(f"fields must hold the names of columns, not {name!r}.")
        if name in _BATCH_KEYS:
            raise ValueError(
                f"fields names {name!r}, which batches use for their own. Leave it out, or copy "
                "the column to another name in a transform."
            )
        found: dict[str, Any] = {}
        for word in _WORD.findall(str(words or "")):
            value: Any = word
            if word in ("token", "sample"):
                key = "per"
            elif word in _DTYPES:
                key = "dtype"
            elif _SHAPE.fullmatch(word):
                key, value = "shape", tuple(json.loads(word))
            else:
                key, value = "optional", True
            if key in found or (key == "optional" and word != key):
                raise ValueError(
                    f'fields has {name!r}: {words!r}. Give at most one each of "token" or '
                    f'"sample"; {", ".join(_DTYPES)}; a shape such as [8]; and "optional".'
                )
            found[key] = value
        if math.prod(found.get("shape", ())) > _MOST_TOKEN_NUMBERS:
            raise ValueError(
                f"fields gives {name!r} over {_MOST_TOKEN_NUMBERS:,} numbers for each token. The "
                "shape is that of one token's value, so leave out the row's length."
            )
        return cls(name, **found)

    def read(self, value: Any, tokens: int | None) -> tuple[NDArray[Any], bool]:
        """A value's numbers, and whether they have an entry for each of the row's stored tokens."""
        array = self._numbers(value)
        is_per_token = self.per == "token" or (self.per is None and array.ndim > 0)
        if is_per_token and (not array.ndim or len(array) != tokens):
            raise self._not_per_token(array, tokens)
        shape = array.shape[is_per_token:]
        if not is_per_token and array.size > MOST_SAMPLE_NUMBERS:
            raise self._bad(
                f"has {array.size:,} numbers, and a sample's value, which is repeated over its "
                f"tokens, may have {MOST_SAMPLE_NUMBERS}. Store an index into a table of your own."
            )
        if self.shape not in (None, shape) and tokens != 0:
            raise self._bad(
                f"has values of the shape {list(shape)} here, and {list(self.shape or ())} in its "
                "declaration or the first rows. Pad them to one shape."
            )
        return self._converted(array), is_per_token

    def _numbers(self, value: Any) -> NDArray[Any]:
        array = np.asarray(None)
        with suppress(ValueError, TypeError, RecursionError):  # ragged, or text
            array = np.asarray(_unwrapped(value))
        if array.dtype.kind not in "biuf":
            raise self._bad(
                f"must be a number, or lists of numbers of equal lengths, not {value!r:.80}. Mend "
                "it in a transform, with 0 where a token has no value."
            )
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise self._bad("holds NaN or null, which would spoil a loss. Put 0 in its place.")
        return array

    def _converted(self, array: NDArray[Any]) -> NDArray[Any]:
        """A type that is narrower than the batch's stays so until then, which saves memory."""
        if self.dtype is None or np.can_cast(array.dtype, self.dtype):
            return array
        with np.errstate(all="ignore"):
            converted = array.astype(self.dtype)
        is_float = converted.dtype.kind == "f"
        lost = np.isinf(converted) & np.isfinite(array) if is_float else converted != array
        if lost.any():
            wider = "float32" if array.dtype.kind == "f" and not is_float else str(array.dtype)
            wider = wider if wider in _DTYPES else "float64"
            raise self._bad(
                f"has the value {array[lost].flat[0]}, which {self.dtype} cannot hold. Declare its "
                f'type, as in fields={{"{self.name}": "{wider}"}}.'
            )
        return converted

    def _not_per_token(self, array: NDArray[Any], tokens: int | None) -> BadSample:
        found = f"has {len(array)} entries" if array.ndim else "is one number"
        if tokens is None:
            cause = (
                f"{found}, and this row has no input_ids that they could go with. Store those, "
                "and beside messages or a prompt their labels too, so that the ids are trained"
            )
        else:
            cause = f"{found} for {tokens} input_ids. Make them equal"
        other = f'if it is one value for the whole row, pass fields={{"{self.name}": "sample"}}'
        return self._bad(f"{cause}; or, {other}.")

    def _bad(self, cause: str) -> BadSample:
        return BadSample(f"the field {self.name!r} {cause}", "bad_field")


def value_in(row: Mapping[Any, Any], name: str) -> Any:
    """Under that very name, or else in other letter case, as with all columns."""
    if name in row:
        return row[name]
    return next((row[key] for key in row if str(key).lower() == name.lower()), None)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:  # as pandas holds nested lists
        return value.tolist()
    if isinstance(value, str):  # as a CSV holds everything
        with suppress(ValueError):
            return json.loads(value.lower())
        return json.loads(value) if "[" in value else float(value)
    return float(value) if isinstance(value, Decimal) else value


class Values(NamedTuple):
    """The fields of one row."""

    of_tokens: Payload = NO_PAYLOAD
    of_sample: Payload = NO_PAYLOAD

    def __bool__(self) -> bool:
        return bool(self.of_tokens or self.of_sample)

    def part(self, index: Any) -> "Values":
        """For only these of the row's tokens."""
        return Values({name: each[index] for name, each in self.of_tokens.items()}, self.of_sample)

    def payload(self, length: int, start: int = 0) -> Payload:
        """For `length` tokens, among which the row's own begin at `start`. Others get zeros."""
        payload = {
            name: np.broadcast_to(value, (length, *value.shape))
            for name, value in self.of_sample.items()
        }
        for name, whole in self.of_tokens.items():
            payload[name] = own = whole[: length - start]
            if len(own) < length:
                payload[name] = np.zeros((length, *own.shape[1:]), own.dtype)
                payload[name][start : start + len(own)] = own
        return payload


NO_VALUES = Values()


class _Seen(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    tokens: int | None  # None for a sample's value


@dataclass(frozen=True)
class Carried:
    """What a task reads of its rows beside the tokens, and what its batches hold of that."""

    fields: tuple[Field, ...] = ()
    weighs: bool = False
    # Of batches that are shared with other sources, which may have more.
    shared: "Carried | None" = None
    seen: list[_Seen] | None = None

    @classmethod
    def of(cls, given: Any, weighs: bool = False) -> "Carried":
        """From a task's `fields=`: names, or a mapping from names to declarations."""
        given = [given] if isinstance(given, str) else given or ()
        if not isinstance(given, Iterable):
            raise ValueError(f'fields must be a list of columns, as ["advantage"], not {given!r}.')
        pairs = given.items() if isinstance(given, Mapping) else [(name, "") for name in given]
        fields = {Field.declared(name, words) for name, words in pairs}
        return cls(tuple(sorted(fields, key=lambda field: field.name)), weighs)

    def __bool__(self) -> bool:
        return bool(self.fields or self.weighs or self.shared)

    @property
    def names(self) -> frozenset[str]:
        return frozenset(field.name for field in self.fields)

    @property
    def in_batches(self) -> "Carried":
        return self.shared or self

    def settings(self) -> dict[str, Any]:
        """Not the declarations, so that a run can go on after an error that asked for one."""
        fields = {"fields": sorted(self.names)} if self.fields else {}
        return fields | ({"weighted": True} if self.weighs else {})

    def needs(self, needs: Needs) -> Needs:
        """A task's needs, with the columns of its fields."""
        columns = None if needs.columns is None else needs.columns | self.names
        return replace(needs, columns=columns, named=needs.named | self.names, arrays=self.names)

    def read(self, row: Any, tokens: int | None) -> Values:
        """`tokens` counts the row's input_ids as they are stored; None for a row of text."""
        of_tokens, of_sample = {}, {}
        for field in self.fields:
            value = value_in(row, field.name) if isinstance(row, Mapping) else None
            if scalar(value) is None or (isinstance(value, str) and _NO_VALUE.fullmatch(value)):
                if field.optional:
                    continue
                raise _missing(field.name, row)
            array, is_per_token = field.read(value, tokens)
            if tokens == 0:  # An empty list shows no type or shape.
                continue
            if self.seen is not None:
                dtype, shape = _DTYPE_OF_KIND[array.dtype.kind], array.shape[is_per_token:]
                self.seen.append(_Seen(field.name, dtype, shape, tokens if is_per_token else None))
            elif is_per_token:
                of_tokens[field.name] = array
            else:
                of_sample[field.name] = array
        return Values(of_tokens, of_sample)

    @property
    def is_settled(self) -> bool:
        return all(field.dtype and field.shape is not None for field in self.fields)

    def watching(self) -> "Carried":
        """A copy whose `read` gives no values, but takes note of them for `settled`."""
        return replace(self, seen=[])

    def has_seen(self, size: int) -> bool:
        """Whether it has seen all fields, and about so many bytes of them."""
        seen = self.seen or []
        numbers = sum((each.tokens or 1) * math.prod(each.shape) for each in seen)
        return 4 * numbers >= size and {each.name for each in seen} == self.names

    def settled(self, why_unseen: str) -> "Carried":
        """With the dtype and shape of each field, as it was declared or has been seen."""
        seen = self.seen or []
        fields = (
            _settled(field, [each for each in seen if each.name == field.name], why_unseen)
            for field in self.fields
        )
        return replace(self, fields=tuple(fields), seen=None)

    @classmethod
    def merged(cls, sources: Mapping[str, "Carried"]) -> "Carried":
        """For batches that these sources share. One that does not name a field has zeros there."""
        fields, owners = dict[str, Field](), dict[str, str]()
        for source, carried in sources.items():
            for field in carried.fields:
                first, owner = fields.get(field.name, field), owners.setdefault(field.name, source)
                if first.shape != field.shape:
                    raise ValueError(
                        f"The field {field.name!r} has values of the shape {first.shape} in the "
                        f"source {owner!r} and {field.shape} in {source!r}, which cannot share a "
                        'batch. Pad them to one shape, or pass batching_method="per_stream".'
                    )
                fields[field.name] = replace(field, dtype=_wider([first.dtype, field.dtype]))
        return cls(tuple(fields.values()), any(each.weighs for each in sources.values()))

    @property
    def bytes_per_token(self) -> int:
        sizes = (np.dtype(f.dtype).itemsize * math.prod(f.shape or ()) for f in self.fields)
        return sum(sizes) + 4 * self.weighs

    def stored(self, values: Values) -> dict[str, Any]:
        """The columns from which `read` gets these values again, of one type in all rows."""
        row: dict[str, Any] = dict.fromkeys(sorted(self.names))
        for field in self.fields:
            if field.name in values.of_tokens:
                row[field.name] = values.of_tokens[field.name].astype(field.dtype)
            elif field.name in values.of_sample:
                row[field.name] = values.of_sample[field.name].astype(field.dtype).tolist()
        return row

    def outline(self, payload: Payload) -> bytes:
        """For a check value. Only leading bits, since a transform may round otherwise elsewhere."""
        own = (payload[name] for name in sorted(self.names | {WEIGHTS}) if name in payload)
        return b"".join((each.astype("<f4").view("<u4") >> 16).tobytes() for each in own)

    def arrays(self, payload: Payload, shape: tuple[int, ...]) -> dict[str, NDArray[Any]]:
        """The fields of a batch whose tokens have this `shape`, from a payload of its own."""
        arrays = {}
        for field in self.in_batches.fields:
            if (found := payload.get(field.name)) is None:
                arrays[field.name] = np.zeros((*shape, *(field.shape or ())), field.dtype or "f4")
            else:
                found = found.astype(field.dtype or _DTYPE_OF_KIND[found.dtype.kind], copy=False)
                arrays[field.name] = found.reshape(*shape, *found.shape[1:])
        return arrays


NOTHING = Carried()


def _missing(name: str, row: Any) -> BadSample:
    names = [str(key) for key in row if key != name] if isinstance(row, Mapping) else []
    near = "".join(f" Did you mean {each!r}?" for each in get_close_matches(name, names, 1, 0.8))
    return BadSample(
        f"this row has no value for the field {name!r}.{near} Give it one; or, to get zeros where "
        f'it lacks, pass fields={{"{name}": "optional"}}.',
        "missing_field",
    )


def _wider(dtypes: Iterable[str | None]) -> str:
    known = {dtype for dtype in dtypes if dtype}
    floats = {dtype for dtype in known if dtype.startswith("float")}
    return str(np.result_type(*(floats | {"float32"} if floats and floats != known else known)))


def _settled(field: Field, seen: list[_Seen], why_unseen: str) -> Field:
    if not seen and not field.dtype:
        raise ChunkDataError(
            f"Batches need the type of the field {field.name!r}, but {why_unseen} If later rows "
            f'have it, declare it, as in fields={{"{field.name}": "float32"}}, or "int64 [8]" for '
            "8 numbers a token."
        )
    lengths = {each.tokens for each in seen}
    length = lengths.pop() if field.per is None and len(lengths) == 1 else None
    if length and length * math.prod(seen[0].shape) <= MOST_SAMPLE_NUMBERS:
        raise ChunkDataError(
            f"The first rows all have {length} input_ids, and as many entries in the field "
            f"{field.name!r}, which may be one for each token or a value of the whole row. "
            f'Say which: fields={{"{field.name}": "token"}} or "sample".'
        )
    shapes = [each.shape for each in seen] or [()]
    return replace(
        field,
        dtype=field.dtype or _wider(each.dtype for each in seen),
        shape=max(dict.fromkeys(shapes), key=shapes.count) if field.shape is None else field.shape,
    )
