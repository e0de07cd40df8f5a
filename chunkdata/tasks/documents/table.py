"""A block's documents, as places in arrays of ids."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from chunkdata.arrays import Bools, Ints, offsets_of
from chunkdata.batch.segments import NO_PAYLOAD, Ids, Payload
from chunkdata.readers.ids import are_spans
from chunkdata.readers.origins import Origin
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.packing import Packing


class Documents(NamedTuple):
    arrays: list[Ids]  # of ids. There are several only where tokens stay as they were read.
    starts: Ints  # of each document, counted over the arrays end to end
    offsets: Ints  # as if the documents lay end to end
    samples: Ints  # the sample that each came from
    ignored: Bools | None = None  # for each id of the one array, whether it is no target
    # For each, whether it is a text's start and its end, which get the BOS and the EOS.
    edges: tuple[Bools, Bools] | None = None
    begins: Bools | None = None  # whether each counts as a sample, or is the rest of one
    payload: Payload = NO_PAYLOAD  # for each id of the one array

    def only(self, kept: Bools) -> "Documents":
        begins = None if self.begins is None else self.begins[kept]
        offsets, samples = offsets_of(np.diff(self.offsets)[kept]), self.samples[kept]
        own = self._replace(starts=self.starts[kept], offsets=offsets, samples=samples)
        return own._replace(edges=None, begins=begins)


def named_apart(
    documents: Documents, samples: Sequence[Any], context: BlockContext
) -> tuple[Documents, BlockContext]:
    """A run of a token file may hold several documents. Each gets its first token as its origin."""
    owners, offsets = documents.samples, documents.offsets
    shifts = (offsets[:-1] - offsets[owners.searchsorted(owners)]) * are_spans(samples)[owners]
    if not shifts.any():
        return documents, context

    def origin(index: int) -> Origin:
        source, unit, position = context.origin(int(owners[index]))
        return Origin(source, unit, position + int(shifts[index]) * (unit == "token"))

    return documents._replace(samples=np.arange(len(owners))), replace(context, origin=origin)


def without_rows(documents: Documents, packing: Packing, gone: Ints) -> tuple[Documents, Ints]:
    """The stretches that the other rows train, as documents, and the one that each is from."""
    is_left = np.ones(len(packing.bounds) - 1, bool)
    is_left[gone] = False
    lows, highs = packing.starts + packing.overlaps, packing.starts + packing.lengths
    left = np.flatnonzero(is_left.repeat(np.diff(packing.bounds)) & (lows < highs))
    left = left[np.lexsort((lows[left], packing.documents[left]))]
    owners, lows, highs = packing.documents[left], lows[left], highs[left]
    is_edge = np.ones(len(left) + 1, bool)
    is_edge[1:-1] = (owners[1:] != owners[:-1]) | (lows[1:] != highs[:-1])
    owners, lows, highs = owners[is_edge[:-1]], lows[is_edge[:-1]], highs[is_edge[1:]]
    starts, samples = documents.starts[owners] + lows, documents.samples[owners]
    begins = (lows == 0) & (True if documents.begins is None else documents.begins[owners])
    offsets = offsets_of(highs - lows)
    rest = documents._replace(starts=starts, offsets=offsets, samples=samples, begins=begins)
    return rest, owners
