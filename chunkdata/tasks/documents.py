"""From pretraining samples, as text or as ids, to one flat array of documents."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.common.arrays import Ints, join_arrays
from chunkdata.errors import BadSample
from chunkdata.readers.spans import TokenSpan
from chunkdata.tasks.protocol import BlockContext
from chunkdata.tokenizing.tokenizer import Tokenizer

IDS_FIELD = "input_ids"
_ID_LIMIT = 2**31

Ids = NDArray[Any]


class Documents(NamedTuple):
    ids: Ids  # uint16 where that is known to be enough, else int32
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

    def encode(
        self, samples: list[Any], context: BlockContext, tail: Ids | None = None
    ) -> Documents:
        """`tail` follows the last document, so that rows can be cut from the ids with no copy."""
        contents: dict[int, Any] = {}
        for index, sample in enumerate(samples):
            try:
                contents[index] = self._content(sample)
            except BadSample as error:
                context.reject(index, error)
        texts = [index for index, content in contents.items() if isinstance(content, str)]
        given_ids = len(texts) < len(contents)
        if self.tokenizer and texts:
            ids: Ids
            ids, offsets = self.tokenizer.encode(
                [contents[index] for index in texts], context.tally, control=self.control
            )
            if ids.max(initial=0) < 2**16:
                ids = ids.astype(np.uint16)  # Every later copy is half the size.
            rows = (ids[start:stop] for start, stop in pairwise(offsets.tolist()))
            contents.update(zip(texts, rows, strict=True))
        present = {index: ids for index, ids in contents.items() if len(ids)}
        if len(present) < len(contents):
            context.tally.left_out["empty_document"] += len(contents) - len(present)

        documents = self._join(present, tail)
        if given_ids and len(self._wrong_ids(documents.ids[: documents.offsets[-1]])):
            documents = self._join(self._without_wrong_ids(present, context), tail)
        if documents.ids.dtype != np.uint16:
            documents = documents._replace(ids=documents.ids.astype(np.int32, copy=False))
        return self._split_spans(documents, present) if given_ids else documents

    def _content(self, sample: Any) -> str | Ids:
        if type(sample) is TokenSpan:
            return sample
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

    def _join(self, contents: dict[int, Ids], tail: Ids | None) -> Documents:
        """One copy, which adds BOS and EOS to the whole documents that do not have them."""
        bos_id, eos_id = self.bos_id, self.eos_id if self.add_eos else None
        bos, eos = narrowest([bos_id or 0]), narrowest([eos_id or 0])
        parts, offsets = [narrowest([])], [0]
        for ids in contents.values():
            whole = type(ids) is not TokenSpan
            opened = whole and bos_id is not None and ids.item(0) != bos_id
            closed = whole and eos_id is not None and ids.item(-1) != eos_id
            if opened:
                parts.append(bos)
            parts.append(ids)
            if closed:
                parts.append(eos)
            offsets.append(offsets[-1] + opened + len(ids) + closed)
        if tail is not None:
            parts.append(tail)
        joined = join_arrays(parts, np.result_type(*{part.dtype for part in parts}))
        return Documents(joined, np.array(offsets), np.array(list(contents), np.int64))

    @property
    def _limit(self) -> int:
        return (self.tokenizer and self.tokenizer.vocabulary_size) or _ID_LIMIT

    def _wrong_ids(self, ids: Ids) -> Ids:
        cannot_be_wrong = ids.dtype == np.uint16 and self._limit >= 2**16
        if cannot_be_wrong or 0 <= ids.min(initial=0) <= ids.max(initial=0) < self._limit:
            return ids[:0]
        wrong: Ids = ids[(ids < 0) | (ids >= self._limit)]
        return wrong

    def _without_wrong_ids(self, contents: dict[int, Ids], context: BlockContext) -> dict[int, Ids]:
        kept = {}
        for index, ids in contents.items():
            if len(wrong := self._wrong_ids(ids)):
                cause = f"the token id {wrong[0]} is not between 0 and {self._limit - 1}."
                context.reject(index, BadSample(f"{cause} Check dtype and tokenizer."))
            else:
                kept[index] = ids
        return kept

    def _split_spans(self, documents: Documents, contents: dict[int, Ids]) -> Documents:
        ids, offsets, samples = documents
        is_span = np.array([type(contents[index]) is TokenSpan for index in samples.tolist()], bool)
        if self.eos_id is None or not is_span.any():
            return documents
        ends = np.flatnonzero(ids[: offsets[-1]] == self.eos_id)
        ends = ends[is_span[np.searchsorted(offsets, ends, "right") - 1]] + 1
        cuts = np.union1d(offsets, ends)
        return Documents(ids, cuts, samples[np.searchsorted(offsets, cuts[:-1], "right") - 1])


def narrowest(ids: list[int]) -> Ids:
    """So that joining these to 16-bit tokens widens those only if it must."""
    return np.array(ids, np.uint16 if max(ids, default=0) < 2**16 else np.int32)
