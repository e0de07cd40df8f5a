"""From pretraining samples, as text or as ids, to one flat array of documents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.arrays import IGNORE_INDEX, Ints, distinct, join_arrays, keep_runs
from chunkdata.chat.shapes.sample import BOUND_NAMES, MASK_NAMES, read_bounds
from chunkdata.chat.shapes.values import read_flag, scalar
from chunkdata.errors import BadSample
from chunkdata.readers.ids import IdRuns, TokenSpan
from chunkdata.tasks.protocol import BlockContext
from chunkdata.tokenizing.tokenizer import Tokenizer

IDS_FIELD = "input_ids"
# These bound a row's documents, or ask for what Pretrain cannot do.
FURTHER_FIELDS = frozenset({*BOUND_NAMES, *MASK_NAMES, "labels", "weight"})
_ID_LIMIT = 2**31

Ids = NDArray[Any]


class Documents(NamedTuple):
    ids: Ids  # uint16 where that is enough, else int32
    offsets: Ints  # one more than there are documents
    samples: Ints  # the sample that each document came from


class _Runs(NamedTuple):
    """A run of ids for each usable sample, as in `Documents`."""

    ids: Ids
    offsets: Ints
    samples: Ints
    is_span: NDArray[np.bool_]
    given_ids: bool  # if not, all come from the tokenizer and need no check

    def only(self, kept: NDArray[np.bool_]) -> "_Runs":
        ids, offsets = keep_runs(self.ids, self.offsets, kept)
        return _Runs(ids, offsets, self.samples[kept], self.is_span[kept], self.given_ids)


@dataclass(frozen=True)
class DocumentEncoder:
    tokenizer: Tokenizer | None
    text_field: str
    bos_id: int | None  # added to each document, if not None
    eos_id: int | None  # where documents end in a token stream
    add_eos: bool
    control: bool

    def encode(self, samples: Sequence[Any], context: BlockContext) -> Documents:
        runs = self._runs(samples, context)
        if runs.given_ids:
            runs = self._without_wrong_ids(runs, context)
        present = np.diff(runs.offsets) > 0
        if not present.all():
            context.tally.left_out["empty_document"] += int((~present).sum())
            runs = runs.only(present)
        eos_id = self.eos_id if self.add_eos else None
        ids, offsets = framed(runs.ids, runs.offsets, self.bos_id, eos_id, ~runs.is_span)
        runs = runs._replace(ids=ids, offsets=offsets)
        return self._split_spans(runs) if runs.is_span.any() else Documents(*runs[:3])

    def _runs(self, samples: Sequence[Any], context: BlockContext) -> _Runs:
        if isinstance(samples, IdRuns):
            is_span = np.full(len(samples), samples.are_spans)
            return _Runs(samples.ids, samples.offsets, np.arange(len(samples)), is_span, True)
        if self.tokenizer and (plain := _plain_texts(samples, self.text_field)):
            encoded = self.tokenizer.encode(plain, context.tally, control=self.control)
            return _Runs(*encoded, np.arange(len(plain)), np.zeros(len(plain), bool), False)
        parts: list[Any] = []
        owned_by: list[int] = []
        for index, sample in enumerate(samples):
            try:
                contents = self._contents(sample, index, context)
            except BadSample as error:
                context.reject(index, error)
            else:
                parts += contents
                owned_by += [index] * len(contents)
        owners = np.array(owned_by, np.int64)
        texts = {number: text for number, text in enumerate(parts) if isinstance(text, str)}
        if self.tokenizer and texts:
            encoded = self.tokenizer.encode([*texts.values()], context.tally, control=self.control)
            if len(texts) == len(parts):
                return _Runs(*encoded, owners, np.zeros(len(owners), bool), False)
            for row, number in enumerate(texts):
                parts[number] = encoded.row(row)
        ids = join_arrays(parts, np.result_type(np.uint16, *{part.dtype for part in parts}))
        is_span = np.array([type(part) is TokenSpan for part in parts], bool)
        return _Runs(ids, np.cumsum([0, *map(len, parts)]), owners, is_span, True)

    def _contents(self, sample: Any, index: int, context: BlockContext) -> list[Any]:
        """A sample's text, or the ids of each document in it."""
        if type(sample) is not dict and not isinstance(sample, Mapping):
            return [self._content(sample)]
        content = self._content(sample[field_of(sample, self.text_field, bool(self.tokenizer))])
        if not isinstance(content, str):
            sample = {str(name).lower(): value for name, value in sample.items()}
        if FURTHER_FIELDS.isdisjoint(sample):
            return [content]
        fields = {name: scalar(sample[name]) for name in FURTHER_FIELDS.intersection(sample)}
        fields = {name: value for name, value in fields.items() if value is not None}
        real, starts = (None, []) if isinstance(content, str) else read_bounds(fields, len(content))
        for name, value in sorted(fields.items()):
            if _leaves_out(name, value, content, real, starts):
                context.tally.note(
                    f"ignored_{name}",
                    f"{context.origin(index)}: the field {name!r} leaves tokens untrained, but "
                    "Pretrain trains them all. Use SFT, or drop the row or field in a transform.",
                )
        return [content] if isinstance(content, str) else np.split(content[real], starts)

    def _content(self, value: Any) -> str | Ids:
        if isinstance(value, str):
            if self.tokenizer is None:
                raise BadSample("this is text, and Pretrain has no tokenizer. Give it one.")
            return value
        if isinstance(value, torch.Tensor):
            value = value.numpy(force=True)
        if isinstance(value, list | tuple) and set(map(type, value)) <= {int, np.int32, np.int64}:
            value = np.array(value, None if value else np.int64)
        if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu":
            return value
        raise BadSample(
            f"expected text or a flat list of token ids, but found {repr(value)[:60]}. "
            "Choose another text_field, or decode or map the sample in a transform."
        )

    def _without_wrong_ids(self, runs: _Runs, context: BlockContext) -> _Runs:
        ids, limit = runs.ids, (self.tokenizer and self.tokenizer.vocabulary_size) or _ID_LIMIT
        cannot_be_wrong = ids.dtype == np.uint16 and limit >= 2**16
        if cannot_be_wrong or 0 <= ids.min(initial=0) <= ids.max(initial=0) < limit:
            return runs
        places = np.flatnonzero((ids < 0) | (ids >= limit))
        faulty, firsts = np.unique(runs.samples[_run_at(runs.offsets, places)], return_index=True)
        for index, wrong in zip(faulty.tolist(), ids[places[firsts]], strict=True):
            cause = f"the token id {int(wrong)} is not between 0 and {limit - 1}."
            context.reject(index, BadSample(f"{cause} Check dtype and tokenizer."))
        return runs.only(~np.isin(runs.samples, faulty))

    def _split_spans(self, runs: _Runs) -> Documents:
        ids, offsets, samples, is_span, _ = runs
        if self.eos_id is None:
            return Documents(ids, offsets, samples)
        ends = np.flatnonzero(ids == self.eos_id)
        cuts = distinct(np.append(offsets, ends[is_span[_run_at(offsets, ends)]] + 1))
        return Documents(ids, cuts, samples[_run_at(offsets, cuts[:-1])])


def _plain_texts(samples: Sequence[Any], text_field: str) -> list[Any] | None:
    """The usual block, without a call for each sample: dicts with a text and nothing to check."""
    if set(map(type, samples)) != {dict} or not all(map(FURTHER_FIELDS.isdisjoint, samples)):
        return None
    texts = [sample.get(text_field) for sample in samples]
    return texts if set(map(type, texts)) == {str} else None


def field_of(row: Mapping[str, Any], text_field: str, reads_text: bool) -> str:
    """The name under which a row has its text or its ids."""
    name = text_field
    if type(row.get(name)) is str and reads_text:
        return name
    if row.get(name) is None:
        name = {str(key).lower(): key for key in row}.get(name, name)
    text = scalar(row.get(name))
    if text is not None and (reads_text or not isinstance(text, str)):
        return name
    if isinstance(ids := scalar(row.get(IDS_FIELD)), str):
        raise BadSample(
            f"{IDS_FIELD} is the text {ids[:40]!r}, and not a list of ids. Save the table as JSONL "
            "or Parquet, or apply json.loads in a transform."
        )
    if ids is not None:
        return IDS_FIELD
    if text is None:
        state = "is null" if text_field in row else "is missing"
        raise BadSample(
            f"the field {text_field!r} {state}; the row has {list(row)}. "
            "Name the field that holds the text with text_field=, or use SFT or Preference "
            "for conversations.",
            "missing_field",
        )
    return name


def _leaves_out(name: str, value: Any, content: str | Ids, real: Any, starts: list[int]) -> bool:
    """Whether this field of a row asks that some of its tokens not be trained."""
    if name == "weight":
        return read_flag(value) is False
    is_list = isinstance(value, list | tuple | np.ndarray | torch.Tensor)
    if isinstance(content, str) or not is_list or len(value) != len(content):
        return False
    marks = np.array(value.tolist() if isinstance(value, torch.Tensor) else value, object)
    untrained = marks[real] == (IGNORE_INDEX if name == "labels" else 0)
    untrained[:1] = untrained[starts] = False  # The first token of a document is never a target.
    return bool(untrained.any())


def framed(
    ids: Ids, offsets: Ints, bos_id: int | None, eos_id: int | None, whole: Any = True
) -> tuple[Ids, Ints]:
    """In the narrowest type, with BOS and EOS on the `whole` documents that do not have them."""
    largest = max(0 if ids.dtype == np.uint16 else ids.max(initial=0), bos_id or 0, eos_id or 0)
    ids = ids.astype(narrowest(largest), copy=False)
    if not len(ids):
        return ids, offsets
    whole = whole & (np.diff(offsets) > 0)
    opened = whole & (bos_id is not None) & (ids.take(offsets[:-1], mode="clip") != (bos_id or 0))
    closed = whole & (eos_id is not None) & (ids[offsets[1:] - 1] != (eos_id or 0))
    if not opened.any() and not closed.any():
        return ids, offsets
    offsets = offsets + np.append(0, np.cumsum(opened) + np.cumsum(closed))
    result, is_own = np.empty(offsets[-1], ids.dtype), np.ones(offsets[-1], bool)
    for places, token in ((offsets[:-1][opened], bos_id), (offsets[1:][closed] - 1, eos_id)):
        result[places], is_own[places] = token or 0, False
    result[is_own] = ids
    return result, offsets


def _run_at(offsets: Ints, places: Ints) -> Ints:
    return np.searchsorted(offsets, places, "right") - 1


def narrowest(largest: int) -> type[np.integer[Any]]:
    """With 16 bits, every later copy is half the size."""
    return np.uint16 if largest < 2**16 else np.int32
