"""From pretraining samples, as text or as ids, to one flat array of documents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.common.arrays import Ints, join_arrays, keep_runs
from chunkdata.errors import BadSample
from chunkdata.readers.ids import IdRuns, TokenSpan
from chunkdata.tasks.protocol import BlockContext
from chunkdata.tokenizing.tokenizer import Tokenizer

IDS_FIELD = "input_ids"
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
        runs = self._framed(runs)
        return self._split_spans(runs) if runs.is_span.any() else Documents(*runs[:3])

    def _runs(self, samples: Sequence[Any], context: BlockContext) -> _Runs:
        if isinstance(samples, IdRuns):
            is_span = np.full(len(samples), samples.are_spans)
            return _Runs(samples.ids, samples.offsets, np.arange(len(samples)), is_span, True)
        contents: dict[int, Any] = {}
        for index, sample in enumerate(samples):
            try:
                contents[index] = self._content(sample)
            except BadSample as error:
                context.reject(index, error)
        owners = np.array(list(contents), np.int64)
        texts = {index: text for index, text in contents.items() if isinstance(text, str)}
        if self.tokenizer and texts:
            encoded = self.tokenizer.encode([*texts.values()], context.tally, control=self.control)
            if len(texts) == len(contents):
                return _Runs(*encoded, owners, np.zeros(len(owners), bool), False)
            contents.update(zip(texts, map(encoded.row, range(len(texts))), strict=True))
        parts = list(contents.values())
        ids = join_arrays(parts, np.result_type(np.uint16, *{part.dtype for part in parts}))
        is_span = np.array([type(part) is TokenSpan for part in parts], bool)
        return _Runs(ids, np.cumsum([0, *map(len, parts)]), owners, is_span, True)

    def _content(self, sample: Any) -> str | Ids:
        if type(sample) is dict or isinstance(sample, Mapping):
            sample = self._field(sample)
        if isinstance(sample, str):
            if self.tokenizer is None:
                raise BadSample("this is text, and Pretrain has no tokenizer. Give it one.")
            return sample
        if isinstance(sample, torch.Tensor):
            sample = sample.numpy(force=True)
        if isinstance(sample, list | tuple) and set(map(type, sample)) <= {int, np.int32, np.int64}:
            sample = np.array(sample, None if sample else np.int64)
        if isinstance(sample, np.ndarray) and sample.ndim == 1 and sample.dtype.kind in "iu":
            return sample
        raise BadSample(
            f"expected text or a flat list of token ids, but found {repr(sample)[:60]}. "
            "Choose another text_field, or map the sample with a transform."
        )

    def _field(self, sample: Mapping[str, Any]) -> Any:
        text = sample.get(self.text_field)
        if text is None:
            text = {str(name).lower(): each for name, each in sample.items()}.get(self.text_field)
        if text is not None and (self.tokenizer or not isinstance(text, str)):
            return text
        found = sample.get(IDS_FIELD)
        if found is None and text is None:
            state = "is null" if self.text_field in sample else "is missing"
            raise BadSample(
                f"the field {self.text_field!r} {state}; the row has {list(sample)}. "
                "Name the field that holds the text with text_field=, or use SFT or Preference "
                "for conversations.",
                "missing_field",
            )
        return text if found is None else found

    def _without_wrong_ids(self, runs: _Runs, context: BlockContext) -> _Runs:
        ids, limit = runs.ids, (self.tokenizer and self.tokenizer.vocabulary_size) or _ID_LIMIT
        cannot_be_wrong = ids.dtype == np.uint16 and limit >= 2**16
        if cannot_be_wrong or 0 <= ids.min(initial=0) <= ids.max(initial=0) < limit:
            return runs
        places = np.flatnonzero((ids < 0) | (ids >= limit))
        faulty, firsts = np.unique(_run_at(runs.offsets, places), return_index=True)
        for index, wrong in zip(runs.samples[faulty].tolist(), ids[places[firsts]], strict=True):
            cause = f"the token id {int(wrong)} is not between 0 and {limit - 1}."
            context.reject(index, BadSample(f"{cause} Check dtype and tokenizer."))
        return runs.only(~np.isin(np.arange(len(runs.samples)), faulty))

    def _framed(self, runs: _Runs) -> _Runs:
        """In the narrowest type, with BOS and EOS on the whole documents that do not have them."""
        ids, offsets, whole = runs.ids, runs.offsets, ~runs.is_span
        bos_id, eos_id = self.bos_id, self.eos_id if self.add_eos else None
        largest = max(0 if ids.dtype == np.uint16 else ids.max(initial=0), bos_id or 0, eos_id or 0)
        ids = ids.astype(narrowest(largest), copy=False)
        opened = whole & (bos_id is not None) & (ids[offsets[:-1]] != (bos_id or 0))
        closed = whole & (eos_id is not None) & (ids[offsets[1:] - 1] != (eos_id or 0))
        if not opened.any() and not closed.any():
            return runs._replace(ids=ids)
        offsets = offsets + np.append(0, np.cumsum(opened) + np.cumsum(closed))
        framed, is_own = np.empty(offsets[-1], ids.dtype), np.ones(offsets[-1], bool)
        for places, token in ((offsets[:-1][opened], bos_id), (offsets[1:][closed] - 1, eos_id)):
            framed[places], is_own[places] = token or 0, False
        framed[is_own] = ids
        return runs._replace(ids=framed, offsets=offsets)

    def _split_spans(self, runs: _Runs) -> Documents:
        ids, offsets, samples, is_span, _ = runs
        if self.eos_id is None:
            return Documents(ids, offsets, samples)
        ends = np.flatnonzero(ids == self.eos_id)
        cuts = np.union1d(offsets, ends[is_span[_run_at(offsets, ends)]] + 1)
        return Documents(ids, cuts, samples[_run_at(offsets, cuts[:-1])])


def _run_at(offsets: Ints, places: Ints) -> Ints:
    return np.searchsorted(offsets, places, "right") - 1


def narrowest(largest: int) -> type[np.integer[Any]]:
    """With 16 bits, every later copy is half the size."""
    return np.uint16 if largest < 2**16 else np.int32
