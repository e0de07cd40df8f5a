"""From pretraining samples, as text or as ids, to one flat array of documents."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.errors import BadSample
from chunkdata.readers.spans import TokenSpan
from chunkdata.seeding import Ints
from chunkdata.tasks.protocol import BlockContext
from chunkdata.tokenizing.backends import Encoded
from chunkdata.tokenizing.tokenizer import Tokenizer

IDS_FIELD = "input_ids"


class Documents(NamedTuple):
    ids: NDArray[np.int32]
    offsets: Ints  # one more than there are documents
    samples: Ints  # the sample that each document came from


@dataclass(frozen=True)
class DocumentEncoder:
    tokenizer: Tokenizer | None
    text_field: str
    bos_id: int | None  # added to each document, if not None
    eos_id: int | None  # where documents end in a token stream
    add_eos: bool
    control: bool

    def encode(self, samples: list[Any], context: BlockContext) -> Documents:
        contents, indices = [], []
        for index, sample in enumerate(samples):
            try:
                contents.append(self._content(sample))
                indices.append(index)
            except BadSample as error:
                context.reject(index, error)
        ids, offsets = self._flatten(contents, indices, context)
        is_span = np.array([type(content) is TokenSpan for content in contents], bool)
        present = np.diff(offsets) > 0
        if not present.all():
            context.tally.left_out["empty_document"] += int((~present).sum())
        documents = Documents(
            ids, np.append(offsets[:-1][present], len(ids)), np.array(indices, np.int64)[present]
        )
        documents = self._frame(documents, ~is_span[present])
        return self._split_spans(documents, is_span[present])

    def _content(self, sample: Any) -> str | NDArray[Any]:
        if type(sample) is TokenSpan:
            return sample
        if isinstance(sample, dict | Mapping):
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
        if text is not None and (self.tokenizer or not isinstance(text, str)):
            return text
        found = sample.get(IDS_FIELD)
        if found is None and text is None:
            state = "is null" if self.text_field in sample else "is missing"
            raise BadSample(
                f"the field {self.text_field!r} {state}; the row has {list(sample)}. "
                "Name the field that holds the text with text_field=.",
                "missing_field",
            )
        return text if found is None else found

    def _flatten(self, contents: list[Any], indices: list[int], context: BlockContext) -> Encoded:
        texts = [number for number, content in enumerate(contents) if isinstance(content, str)]
        if self.tokenizer and texts:
            encoded = self.tokenizer.encode(
                [contents[number] for number in texts], context.tally, control=self.control
            )
            if len(texts) == len(contents):
                return encoded
            for row, number in enumerate(texts):
                contents[number] = encoded.row(row)
        if not contents:
            return Encoded.join([])
        ids = np.concatenate(contents).view(np.ndarray)
        limit = (self.tokenizer and self.tokenizer.vocabulary_size) or 2**31
        if len(ids) and not 0 <= ids.min() <= ids.max() < limit:
            for number, content in enumerate(contents):
                if len(wrong := content[(content < 0) | (content >= limit)]):
                    cause = f"the token id {wrong[0]} is not between 0 and {limit - 1}."
                    context.reject(
                        indices[number], BadSample(f"{cause} Check dtype and tokenizer.")
                    )
                    contents[number] = None
            indices[:] = [i for i, kept in zip(indices, contents, strict=True) if kept is not None]
            contents[:] = [kept for kept in contents if kept is not None]
            return self._flatten(contents, indices, context)
        return Encoded(ids.astype(np.int32, copy=False), np.cumsum([0, *map(len, contents)]))

    def _frame(self, documents: Documents, whole: NDArray[np.bool_]) -> Documents:
        """Add BOS and EOS to the whole documents that do not have them."""
        ids, offsets, samples = documents
        if self.add_eos and self.eos_id is not None:
            lacking = whole & (ids[offsets[1:] - 1] != self.eos_id)
            ids, offsets = _insert(ids, offsets, lacking, offsets[1:], self.eos_id)
        if self.bos_id is not None:
            lacking = whole & (ids[offsets[:-1]] != self.bos_id)
            ids, offsets = _insert(ids, offsets, lacking, offsets[:-1], self.bos_id)
        return Documents(ids, offsets, samples)

    def _split_spans(self, documents: Documents, is_span: NDArray[np.bool_]) -> Documents:
        ids, offsets, samples = documents
        if self.eos_id is None or not is_span.any():
            return documents
        ends = np.flatnonzero(ids == self.eos_id)
        ends = ends[is_span[np.searchsorted(offsets, ends, "right") - 1]] + 1
        cuts = np.union1d(offsets, ends)
        return Documents(ids, cuts, samples[np.searchsorted(offsets, cuts[:-1], "right") - 1])


def _insert(
    ids: NDArray[np.int32], offsets: Ints, chosen: NDArray[np.bool_], places: Ints, token: int
) -> Encoded:
    if not chosen.any():
        return Encoded(ids, offsets)
    return Encoded(np.insert(ids, places[chosen], token), offsets + np.append(0, chosen.cumsum()))
