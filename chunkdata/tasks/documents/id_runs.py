"""Runs of ids on their way to documents, and the BOS and EOS that are put around them."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from chunkdata.arrays import Bools, Ints, keep_runs, offsets_of
from chunkdata.batch.fields import WEIGHTS, Values
from chunkdata.batch.segments import Ids, Payload, joined_payload


class SampleRuns(NamedTuple):
    """A run of ids for each usable sample."""

    ids: Ids
    offsets: Ints
    samples: Ints
    opens: Bools  # a document, so that it gets the BOS
    closes: Bools
    is_span: Bools  # each EOS in it ends a document
    widths: Ints | None = None  # as in `Stored`. None if all ids come from the tokenizer.
    ignored: Bools | None = None
    values: Sequence[Values] = ()  # of each, if any has fields or weights

    @classmethod
    def of_texts(cls, encoded: tuple[Ids, Ints], samples: Ints) -> "SampleRuns":
        is_whole = np.ones(len(samples), bool)
        return cls(*encoded, samples, is_whole, is_whole, ~is_whole)

    def only(self, kept: Bools) -> "SampleRuns":
        ids, offsets = keep_runs(self.ids, self.offsets, kept)
        widths = None if self.widths is None else self.widths[kept]
        ignored = None if self.ignored is None else keep_runs(self.ignored, self.offsets, kept)[0]
        kinds = self.opens[kept], self.closes[kept], self.is_span[kept]
        values = [*compress(self.values, kept)]
        return SampleRuns(ids, offsets, self.samples[kept], *kinds, widths, ignored, values)


def ignored_in_frames(runs: SampleRuns, ids: Ids, offsets: Ints) -> Bools | None:
    """The mask of the runs, for the ids that `framed` made. An added EOS is as the token before."""
    if runs.ignored is None or len(ids) == len(runs.ids):
        return runs.ignored
    firsts, lasts = runs.offsets[:-1], runs.offsets[1:] - 1
    copies = np.ones(len(runs.ids), np.int64)
    has_bos = ids[offsets[:-1]] != runs.ids[firsts]
    copies[firsts] += has_bos
    copies[lasts] += np.diff(offsets) - np.diff(runs.offsets) - has_bos
    return runs.ignored.repeat(copies)


def payload_in_frames(runs: SampleRuns, ids: Ids, offsets: Ints) -> Payload:
    """Their values likewise. An added token has zeros, but the sample's values and a weight."""
    has_bos = ids[offsets[:-1]] != runs.ids[runs.offsets[:-1]]
    lengths, payloads = np.diff(offsets).tolist(), []
    for values, length, start in zip(runs.values, lengths, has_bos.tolist(), strict=True):
        payloads.append(payload := values.payload(length, start))
        if (weights := values.of_tokens.get(WEIGHTS)) is not None:
            payload[WEIGHTS][start + len(weights) :] = weights[-1]
    return joined_payload(payloads, [slice(0, length) for length in lengths])


def framed(
    ids: Ids,
    offsets: Ints,
    bos_id: int | None,
    eos_id: int | None,
    opens: Bools | bool = True,
    closes: Bools | bool = True,
) -> tuple[Ids, Ints]:
    """In the narrowest type, with BOS and EOS on the runs that open or close and lack them."""
    largest = max(0 if ids.dtype == np.uint16 else ids.max(initial=0), bos_id or 0, eos_id or 0)
    ids = ids.astype(narrowest(largest), copy=False)
    if not len(ids):
        return ids, offsets
    has_ids, firsts = np.diff(offsets) > 0, ids.take(offsets[:-1], mode="clip")
    opened = has_ids & opens & (bos_id is not None) & (firsts != (bos_id or 0))
    closed = has_ids & closes & (eos_id is not None) & (ids[offsets[1:] - 1] != (eos_id or 0))
    if not opened.any() and not closed.any():
        return ids, offsets
    bos, eos = (np.array(each or 0, ids.dtype).tobytes() for each in (bos_id, eos_id))
    view, ends = np.ascontiguousarray(ids).data, offsets.tolist()
    # A mask over all tokens would cost more than a part for each document.
    parts: list[Any] = [b""] * (3 * len(opened))
    parts[0::3] = map((b"", bos).__getitem__, opened.tolist())
    parts[1::3] = map(view.__getitem__, map(slice, ends, ends[1:]))
    parts[2::3] = map((b"", eos).__getitem__, closed.tolist())
    added = offsets_of(opened.astype(np.int64) + closed)
    return np.frombuffer(bytearray().join(parts), ids.dtype), offsets + added


def run_at(offsets: Ints, places: Ints) -> Ints:
    return np.searchsorted(offsets, places, "right") - 1


def narrowest(largest: int) -> type[np.integer[Any]]:
    """With 16 bits, blocks that wait take half the memory."""
    return np.uint16 if largest < 2**16 else np.int32
