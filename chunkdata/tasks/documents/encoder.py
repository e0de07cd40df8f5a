"""From pretraining samples, as text or as ids, to documents of ids."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from chunkdata.arrays import Bools, Ints, distinct, join_arrays, offsets_of, ranges_of
from chunkdata.batch.fields import NOTHING, Carried, Values
from chunkdata.batch.segments import NO_PAYLOAD, Ids
from chunkdata.errors import BadSample, Doubtful
from chunkdata.readers.formats.prose import END_MARKS, Passage
from chunkdata.readers.ids import PickedIds, TokenSpan
from chunkdata.readers.needs import OFFSETS
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.documents.framing import Framed, Framing
from chunkdata.tasks.documents.further_fields import (
    FURTHER_NAMES,
    MAY_BE_CARRIED,
    Stored,
    further_fields,
    goes_with_ids,
    read_values,
    refuse_doubtful,
    stored_documents,
)
from chunkdata.tasks.documents.id_runs import (
    SampleRuns,
    framed,
    ignored_in_frames,
    payload_in_frames,
    run_at,
)
from chunkdata.tasks.documents.stored_rows import judge_rows
from chunkdata.tasks.documents.table import Documents
from chunkdata.tasks.documents.text_field import IDS_FIELD, field_of
from chunkdata.tokenizing.tokenizer import Tokenizer

# As a header may spell them.
FURTHER_FIELDS = frozenset(
    each for name in FURTHER_NAMES for each in (name, name.upper(), name.title(), name.capitalize())
)
_ID_LIMIT = 2**31


@dataclass(frozen=True)
class DocumentEncoder:
    tokenizer: Tokenizer | None
    text_field: str
    bos_id: int | None  # added to each document, if not None
    eos_id: int | None  # where documents end in a token stream
    pad_id: int | None
    add_eos: bool
    control: bool | None  # None for the control tokens that frame a text
    heeded: frozenset[str]  # of FURTHER_NAMES and OFFSETS
    id_rows: str | None
    carried: Carried = NOTHING

    def encode(self, samples: Sequence[Any], context: BlockContext) -> Documents:
        samples = list(samples) if self.carried.fields else samples
        if isinstance(samples, PickedIds) and (found := self._in_place(samples)):
            return found
        return self._documents(
            self._runs(samples, context), isinstance(samples, PickedIds), context
        )

    def texts(self, samples: Sequence[Any], context: BlockContext) -> tuple[list[Framed], Ints]:
        """The documents, not yet tokenized, and the sample of each. Ids are a bad sample."""
        return _in_parts(self._texts, enumerate(samples), context)

    def encode_texts(self, texts: list[Framed], samples: Ints, context: BlockContext) -> Documents:
        return self._documents(self._joined_runs(texts, samples, context), False, context)

    def _texts(self, sample: Any) -> list[Any]:
        parts = [part for content in self._contents(sample) for part in self._parts(content)]
        if type(parts[0]) is Framed:
            return parts
        raise BadSample(
            "fim_rate cuts a text at its characters, but this sample is trained as token ids. "
            "Give only its text, or leave out fim_rate for this source.",
            "already_tokenized",
        )

    def _documents(self, runs: SampleRuns, indexed: bool, context: BlockContext) -> Documents:
        if runs.widths is not None:
            runs = self._reshaped(runs, runs.widths, indexed, context)
            runs = self._without_wrong_ids(runs, context)
        runs = _only(runs, np.diff(runs.offsets) > 0, "empty_document", context)
        if runs.ignored is not None and len(runs.ids):
            has_targets = np.logical_or.reduceat(~runs.ignored, runs.offsets[:-1])
            runs = _only(runs, has_targets, "no_target", context)
        eos_id = self.eos_id if self.add_eos else None
        ids, offsets = framed(runs.ids, runs.offsets, self.bos_id, eos_id, runs.opens, runs.closes)
        own: Ints | slice = slice(None)
        ignored = ignored_in_frames(runs, ids, offsets)
        payload = payload_in_frames(runs, ids, offsets) if runs.values else NO_PAYLOAD
        if runs.is_span.any() and self.eos_id is not None:
            ends = np.flatnonzero(ids == self.eos_id)
            own = run_at(offsets, ends)
            is_bos = runs.opens[own] & (ends == offsets[own])
            cuts = distinct(np.append(offsets, ends[runs.is_span[own] & ~is_bos] + 1))
            offsets, own = cuts, run_at(offsets, cuts[:-1])
        edges = runs.opens[own], runs.closes[own]
        return Documents(
            [ids], offsets[:-1], offsets, runs.samples[own], ignored, edges, None, payload
        )

    def _reshaped(
        self, runs: SampleRuns, widths: Ints, indexed: bool, context: BlockContext
    ) -> SampleRuns:
        """Without padding, and with the rows marked that are no single documents."""
        marks = self.eos_id, self.pad_id
        found = judge_rows(runs.ids, runs.offsets, widths, *marks, indexed, self.id_rows)
        if found is None:
            return runs
        is_span = runs.is_span | (found.is_packed & (found.is_cut | (not self._eos_ends_turns)))
        opens, closes = runs.opens & ~found.is_cut, runs.closes & ~found.is_cut
        runs = runs._replace(opens=opens, closes=closes, is_span=is_span)
        if padded := int((found.highs - found.lows < np.diff(runs.offsets)).sum()):
            context.tally.changed["stripped_padding"] += padded
            kept, offsets = ranges_of(found.lows, found.highs - found.lows)
            ignored = None if runs.ignored is None else runs.ignored[kept]
            spans = map(slice, found.lows - runs.offsets[:-1], found.highs - runs.offsets[:-1])
            values = [*map(Values.part, runs.values, spans)]
            runs = runs._replace(
                ids=runs.ids[kept], offsets=offsets, ignored=ignored, values=values
            )
        if found.is_unclear.any() and (self.add_eos or self.bos_id is not None):
            doubt = Doubtful(
                f"this row and those around it all have {widths[found.is_unclear][0]} ids and no "
                'EOS. If each is a whole document, which gets its EOS, pass id_rows="documents". '
                'If they were cut from a stream, or truncated, pass id_rows="cut".',
                "rows_of_one_length",
            )
            for index in runs.samples[found.is_unclear].tolist():
                context.reject(index, doubt)
            return runs.only(~found.is_unclear)
        return runs

    @cached_property
    def _eos_ends_turns(self) -> bool:
        """As <|im_end|> does, so that a conversation holds several."""
        tokens = self.tokenizer.control_tokens if self.tokenizer else {}
        return any(n == self.eos_id and each not in END_MARKS for each, n in tokens.items())

    @cached_property
    def _framing(self) -> Framing | None:
        return Framing(self.tokenizer) if self.tokenizer and self.control is None else None

    def _in_place(self, samples: PickedIds) -> Documents | None:
        """The documents of token streams, with no copy. None for any that need more than cutting.

        Rows keep their arrays alive, so those must hold no other block's records.
        """
        records, dtype = samples.records, samples.decoder.dtype
        if not samples.decoder.are_spans or not records.is_all or not dtype.isnative:
            return None
        arrays, width = [part.data.view(dtype) for part in records.parts], dtype.itemsize
        starts, stops = records.starts // width, records.stops // width
        if not (starts < stops).all() or not all(map(self._are_valid, arrays)):
            return None
        edges = [starts, np.array([sum(map(len, arrays))])]
        for part, ids, base in zip(records.parts, arrays, records.bases.tolist(), strict=False):
            if part.breaks is not None:
                edges.append((part.breaks + base) // width)
            elif self.eos_id is not None:
                edges.append((ids == self.eos_id).nonzero()[0] + (base // width + 1))
        cuts = distinct(np.concatenate(edges))
        firsts = cuts.searchsorted(starts)
        counts = cuts.searchsorted(stops) - firsts
        chosen, _ = ranges_of(firsts, counts)
        starts, owners = cuts[chosen], np.arange(len(counts)).repeat(counts)
        return Documents(arrays, starts, offsets_of(cuts[1:][chosen] - starts), owners)

    def _runs(self, samples: Sequence[Any], context: BlockContext) -> SampleRuns:
        if isinstance(samples, PickedIds):
            runs = samples.joined()
            is_span = np.full(len(samples), runs.are_spans)
            owners, widths = np.arange(len(samples)), np.diff(runs.offsets) * ~is_span
            return SampleRuns(runs.ids, runs.offsets, owners, ~is_span, ~is_span, is_span, widths)
        reads_only_texts = self.tokenizer and not self.carried.fields
        if reads_only_texts and (plain := _plain_texts(samples, self.text_field)):
            return self._text_runs(plain, np.arange(len(plain)), context)
        parts, owners = _in_parts(self._contents, enumerate(samples), context)
        if parts and all(isinstance(part, str) for part in parts):
            return self._text_runs(parts, owners, context)
        return self._any_runs(parts, owners, context)

    def _text_runs(self, texts: list[str], owners: Ints, context: BlockContext) -> SampleRuns:
        if Passage in set(map(type, texts)) or (self._framing and self._framing.is_in(texts)):
            return self._any_runs(texts, owners, context)
        assert self.tokenizer
        encoded = self.tokenizer.encode(texts, context.tally, control=bool(self.control))
        return SampleRuns.of_texts(encoded, owners)

    def _any_runs(self, contents: list[Any], owners: Ints, context: BlockContext) -> SampleRuns:
        numbered = zip(owners.tolist(), contents, strict=True)
        return self._joined_runs(*_in_parts(self._parts, numbered, context), context)

    def _joined_runs(self, parts: list[Any], owners: Ints, context: BlockContext) -> SampleRuns:
        texts = iter(self._encoded([each for each in parts if type(each) is Framed], context))
        stored = [
            each if isinstance(each, Stored) else Stored(next(texts), None, 0) for each in parts
        ]
        arrays = [each.ids for each in stored]
        ids = join_arrays(arrays, np.result_type(np.uint16, *{each.dtype for each in arrays}))
        is_span = np.array([isinstance(each, TokenSpan) for each in arrays], bool)
        # Texts and spans know whether they are the start and the end of a document.
        sources = [each.ids if isinstance(each, Stored) else each for each in parts]
        opens = np.array([getattr(each, "opens", True) for each in sources], bool)
        closes = np.array([getattr(each, "closes", True) for each in sources], bool)
        widths = np.array([each.width for each in stored], np.int64) * ~is_span
        ignored = None
        if any(each.ignored is not None for each in stored):
            masks = [np.zeros(len(own), bool) if mask is None else mask for own, mask, *_ in stored]
            ignored = join_arrays(masks, np.bool_)
        offsets = offsets_of([*map(len, arrays)])
        values = [each.values for each in parts] if self.carried else []
        values = values if any(values) else []
        return SampleRuns(ids, offsets, owners, opens, closes, is_span, widths, ignored, values)

    def _parts(self, content: Any) -> Sequence[Framed | Stored]:
        if type(content) is Stored or type(content) is Framed:
            return [content]
        if not isinstance(content, str):
            return [Stored(content, None, len(content))]
        return self._framed(content)

    def _framed(self, content: str) -> list[Framed]:
        if self._framing and self._framing.is_in([content]):
            return self._framing.documents(content)
        edges = (content.opens, content.closes) if type(content) is Passage else (True, True)
        return [Framed([(content[:], bool(self.control))], *edges)]

    def _encoded(self, texts: list[Framed], context: BlockContext) -> list[Ids]:
        """With the EOS of those that spell their end."""
        if not texts or not self.tokenizer:
            return []
        rows = {}
        for control in False, True:
            own = [text for each in texts for text, its in each.stretches if its is control]
            if own:
                encoded = self.tokenizer.encode(own, context.tally, control=control)
                rows[control] = map(encoded.row, range(len(own)))
        arrays = []
        for stretches, _, _, spells_end, _ in texts:
            ids = join_arrays([next(rows[control]) for _, control in stretches], np.int32)
            if spells_end and self.eos_id is not None and ids[-1:].tolist() != [self.eos_id]:
                ids = np.insert(ids, len(ids), self.eos_id)
            arrays.append(ids)
        return arrays

    def _contents(self, sample: Any) -> list[Any]:
        """A sample's text, or the ids of each document in it."""
        fields: dict[str, Any] = {}
        if type(sample) is not dict and not isinstance(sample, Mapping):
            content = self._content(sample)
        else:
            name = field_of(sample, self.text_field, bool(self.tokenizer))
            content = self._content(sample[name])
            if not FURTHER_FIELDS.isdisjoint(sample):
                fields = further_fields(sample, self._further_names - {name.lower()})
            has_both = isinstance(content, str) and sample.get(IDS_FIELD) is not None
            if has_both and goes_with_ids(sample, fields, self.carried):
                content = self._content(sample[IDS_FIELD])
        if not fields and not self.carried.fields:
            return [content]
        refuse_doubtful(fields, content)
        values = read_values(sample, fields, content, self.carried)
        if not isinstance(content, str):
            return stored_documents(content, fields, values)
        return (
            [each._replace(values=values) for each in self._framed(content)]
            if values
            else [content]
        )

    @cached_property
    def _further_names(self) -> frozenset[str]:
        return self.heeded - {
            OFFSETS,
            *MAY_BE_CARRIED.intersection(map(str.lower, self.carried.names)),
        }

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

    @property
    def _id_limit(self) -> int:
        return (self.tokenizer and self.tokenizer.vocabulary_size) or _ID_LIMIT

    def _are_valid(self, ids: Ids) -> bool:
        cannot_be_wrong = ids.dtype == np.uint16 and self._id_limit >= 2**16
        return cannot_be_wrong or 0 <= ids.min(initial=0) <= ids.max(initial=0) < self._id_limit

    def _without_wrong_ids(self, runs: SampleRuns, context: BlockContext) -> SampleRuns:
        ids, limit = runs.ids, self._id_limit
        if self._are_valid(ids):
            return runs
        places = np.flatnonzero((ids < 0) | (ids >= limit))
        faulty, firsts = np.unique(runs.samples[run_at(runs.offsets, places)], return_index=True)
        for index, wrong in zip(faulty.tolist(), ids[places[firsts]], strict=True):
            cause = f"the token id {int(wrong)} is not between 0 and {limit - 1}."
            context.reject(index, BadSample(f"{cause} Check dtype and tokenizer."))
        return runs.only(~np.isin(runs.samples, faulty))


def _in_parts(
    split: Callable[[Any], Sequence[Any]], values: Iterable[tuple[int, Any]], context: BlockContext
) -> tuple[list[Any], Ints]:
    """The parts of values that come with their sample's number, and that number for each part."""
    parts, owners = list[Any](), list[int]()
    for index, value in values:
        try:
            own = split(value)
        except BadSample as error:
            context.reject(index, error)
        else:
            parts += own
            owners += [index] * len(own)
    return parts, np.array(owners, np.int64)


def _plain_texts(samples: Sequence[Any], text_field: str) -> list[Any] | None:
    """The usual block, without a call for each sample: dicts with a text and nothing to check."""
    if set(map(type, samples)) != {dict} or not all(map(FURTHER_FIELDS.isdisjoint, samples)):
        return None
    texts = [sample.get(text_field) for sample in samples]
    return texts if set(map(type, texts)) == {str} else None


def _only(runs: SampleRuns, kept: Bools, reason: str, context: BlockContext) -> SampleRuns:
    if kept.all():
        return runs
    context.tally.left_out[reason] += int((~kept).sum())
    return runs.only(kept)
