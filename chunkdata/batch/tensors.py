"""From the segment table to tensors, which are made last and one batch at a time.

A batch's tensors are 16 times the size of its ids. Written as the batch is handed out, they go to
the CPU's cache and are written once. So the background prepares every index, for a whole round in
a few calls, and leaves the trainer's thread only a handful of copies.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.arrays import IGNORE_INDEX, Ints, objects, offsets_of
from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import NOTHING, WEIGHTS, Carried
from chunkdata.batch.images import IMAGES, placed_in
from chunkdata.batch.segments import (
    CONTEXT,
    CONTINUES,
    IGNORE,
    KIND,
    LENGTH,
    PADS,
    TYPE_SHIFT,
    Buffer,
    Flags,
    Runs,
    Segments,
    entries,
)
from chunkdata.batch.weights import UNWEIGHED, target_weights
from chunkdata.errors import ChunkDataError
from chunkdata.giving_way import small_calls
from chunkdata.images.reference import Placed

_NAMES = "input_ids", "labels", "position_ids", "segment_ids"
_NO_CACHE = torch.tensor(False)


@lru_cache(4096)
def _constant(number: int) -> torch.Tensor:
    """Making and freeing a tensor takes a twentieth of a batch's time."""
    return torch.from_numpy(np.array(number, np.int64))


class _NotForModel(torch.Tensor):
    """The `use_cache` of a batch with weights, which a model looks at before all else.

    `model(**batch)` would give no loss, and Lightning takes that for a step to skip.
    """

    def __bool__(self) -> bool:
        raise ChunkDataError(UNWEIGHED)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


def _refuse_plain_call(tensors: dict[str, torch.Tensor]) -> None:
    if WEIGHTS in tensors:
        tensors["use_cache"] = _NO_CACHE.clone().as_subclass(_NotForModel)


class LateBatches:
    """Batches of `sizes` rows each, filled up to `batch_size` rows of `widths` tokens.

    Each look-up makes its batch anew, in memory of its own.
    """

    def __init__(
        self,
        rows: Segments,
        sizes: Sequence[int],
        batch_size: int,
        widths: int | Sequence[int],
        pad_id: int,
        *,
        attention_mask: bool = False,
        token_types: bool = False,
        carried: Carried = NOTHING,
    ) -> None:
        self.pins = False
        self._carried = carried.in_batches or None
        self._has_mask, self._has_types = attention_mask, token_types
        self._names = _NAMES + ("attention_mask",) * attention_mask + ("token_types",) * token_types
        self._batch_size, each_width = batch_size, np.broadcast_to(widths, len(sizes))
        self._widths: list[int] = each_width.tolist()
        self.positions: Ints = each_width * batch_size  # of each batch
        self._counting = np.arange(max(self._widths, default=0)).data

        rows = rows.trimmed()
        dtypes = {buffer.ids.dtype for buffer in set(rows.buffers.tolist())}
        dtype = np.result_type(np.min_scalar_type(pad_id), *dtypes)
        pad = Buffer(np.full(len(self._counting), pad_id, dtype))
        row_widths = each_width.repeat(batch_size)
        with small_calls:
            rows = _padded(rows, np.asarray(sizes), batch_size, row_widths, pad)
            cuts = rows.bounds[::batch_size]
            self._runs = Runs(rows, cuts, dtype)
            self._index(rows, row_widths, cuts)

    def _index(self, rows: Segments, row_widths: Ints, cuts: Ints) -> None:
        """Where each segment lies in its batch and in its row."""
        table, kinds = rows.table, rows.table[:, KIND]
        places = offsets_of(table[:, LENGTH])
        in_batch = places[:-1] - places[cuts[:-1]].repeat(np.diff(cuts))
        openers = (kinds != CONTINUES).nonzero()[0]
        firsts = openers.searchsorted(rows.bounds)  # of each row, among those
        row_first = firsts[:-1].repeat(np.diff(firsts))
        starts = places[openers]
        self._starts, self._lengths = in_batch[openers], np.diff(starts, append=row_widths.sum())
        self._length_list: list[int] = self._lengths.tolist()
        self._numbers = (np.arange(1, len(starts) + 1) - row_first) * (kinds[openers] != PADS)
        self._cuts = firsts[:: self._batch_size].tolist()
        if not self._has_mask:
            self._bounds = np.insert(self._starts, self._cuts[1:], self.positions).astype(np.int32)
            self._longest: list[int] = np.maximum.reduceat(self._lengths, self._cuts[:-1]).tolist()
        # A segment's first token is never a target. Few entries have more such tokens.
        self._untrained = defaultdict[int, list[slice]](list)
        more = (table[:, CONTEXT] > (kinds != CONTINUES)).nonzero()[0]
        batches, lows = (cuts.searchsorted(more, "right") - 1).tolist(), in_batch[more].tolist()
        for batch, low, count in zip(batches, lows, table[more, CONTEXT].tolist(), strict=True):
            self._untrained[batch].append(slice(low, low + count))

    def __len__(self) -> int:
        return len(self._widths)

    def __getitem__(self, index: int) -> Batch:
        batch = self._batch(index)
        if self._runs.has_payload and (images := self.images(index)):
            batch.images = images
        return batch

    def images(self, index: int) -> list[Placed]:
        references = self._runs.payload(index, [IMAGES]).get(IMAGES)
        return [] if references is None else placed_in(references, self._widths[index])

    def _batch(self, index: int) -> Batch:
        tensors = self._tensors(index)
        if not self._has_mask:
            own = slice(self._cuts[index] + index, self._cuts[index + 1] + index + 1)
            bounds = torch.from_numpy(self._bounds[own].copy())
            bounds = bounds.pin_memory() if self.pins else bounds
            longest = _constant(self._longest[index])
            tensors |= _isolating(tensors["segment_ids"], bounds, longest, _NO_CACHE)
        _refuse_plain_call(tensors)
        return Batch.of_new(tensors)

    def _tensors(self, index: int) -> dict[str, torch.Tensor]:
        if self._carried is not None:
            arrays = self.named_arrays(index)
            made = map(torch.from_numpy, arrays.values())
            made = map(torch.Tensor.pin_memory, made) if self.pins else made
            return dict(zip(arrays, made, strict=True))
        if self.pins:
            shape = self._batch_size, self._widths[index]
            tensors = [torch.empty(shape, dtype=torch.int64, pin_memory=True) for _ in self._names]
            self._fill(index, [tensor.numpy() for tensor in tensors])
        else:
            tensors = [*map(torch.from_numpy, self._fill(index))]
        return dict(zip(self._names, tensors, strict=True))

    def named_arrays(self, index: int) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = dict(zip(self._names, self._fill(index), strict=True))
        if (carried := self._carried) is None:
            return arrays
        payload = self._runs.payload(index, carried.names | {WEIGHTS})
        if carried.weighs:
            # With labels, a model's own loss would train all targets alike, and nobody would know.
            is_target = arrays.pop("labels") != IGNORE_INDEX
            arrays[WEIGHTS] = target_weights(payload.get(WEIGHTS), is_target)
        return arrays | carried.arrays(payload, arrays["input_ids"].shape)

    def total_weight(self, index: int) -> float | None:
        """Of a batch's targets, without making its arrays. None if they have no weights."""
        if self._carried is None or not self._carried.weighs:
            return None
        is_target = np.ones(self.positions[index], bool)
        flags = self._runs.flags(index) if self._runs.has_flags else None
        self._mark_context(index, flags, is_target, False)
        stored = self._runs.payload(index, [WEIGHTS]).get(WEIGHTS)
        return float(target_weights(stored, is_target).sum(dtype=np.float64))

    def _fill(self, index: int, into: Sequence[Ints] = ()) -> list[Ints]:
        """The arrays of a batch: those given, or new ones."""
        shape = self._batch_size, self._widths[index]
        own = slice(self._cuts[index], self._cuts[index + 1])
        ids, labels = into[:2] or (np.empty(shape, np.int64), np.empty(shape, np.int64))
        ids[...] = self._runs.ids(index).reshape(shape)
        labels[...] = ids
        # Copying each segment's positions takes half as long as computing them.
        counted = map(self._counting.__getitem__, map(slice, self._length_list[own]))
        positions = np.ndarray(shape, np.int64, bytearray().join(counted))
        segments = self._numbers[own].repeat(self._lengths[own]).reshape(shape)
        flags = self._runs.flags(index) if self._runs.has_flags or self._has_types else None
        self._mark_context(index, flags, labels.reshape(-1), IGNORE_INDEX)
        arrays: list[Ints] = [ids, labels, positions, segments]
        if self._has_mask:
            arrays.append(np.minimum(segments, 1))
        if flags is not None and self._has_types:
            arrays.append((flags >> TYPE_SHIFT).astype(np.int64).reshape(shape))
        # NumPy cannot join or repeat into an array that is given.
        for given, array in zip(into[2:], arrays[2:], strict=False):
            given[...] = array
        return arrays

    def _mark_context(self, index: int, flags: Flags | None, flat: NDArray[Any], mark: int) -> None:
        """Write it at each position of the batch that is no target."""
        flat[self._starts[self._cuts[index] : self._cuts[index + 1]]] = mark
        for span in self._untrained.get(index, ()):
            flat[span] = mark
        if flags is not None:
            flat[(flags & IGNORE) != 0] = mark


def _isolating(
    segments: torch.Tensor, bounds: torch.Tensor, longest: torch.Tensor, false: torch.Tensor
) -> dict[str, torch.Tensor]:
    """What keeps packed documents apart in `model(**batch)`, where nobody has seen the model."""
    return {
        "use_cache": false,  # With a cache, transformers does not look for packed documents.
        "cu_seq_lens_q": bounds,  # Flash attention finds them by itself only in a single row.
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": segments,  # A hybrid would leak in silence. Given this, it raises an error.
    }


def _padded(rows: Segments, sizes: Ints, batch_size: int, widths: Ints, pad: Buffer) -> Segments:
    """With empty rows after each batch that is short, and an entry of padding where a row is."""
    bounds = rows.bounds
    if len(rows) < len(widths):
        is_real = (np.arange(batch_size) < sizes[:, None]).reshape(-1)
        bounds = bounds[offsets_of(is_real)]
    missing = widths - np.diff(offsets_of(rows.table[:, LENGTH])[bounds])
    short = missing.nonzero()[0]
    if not len(short):
        return rows
    padding, where = entries(0, missing[short], missing[short], PADS), bounds[short + 1]
    table, buffers = (
        np.insert(rows.table, where, padding, 0),
        np.insert(rows.buffers, where, objects([pad])),
    )
    return Segments(table, buffers, bounds + offsets_of(missing > 0))


def cut_items(arrays: dict[str, Ints]) -> list[dict[str, torch.Tensor]]:
    """Each tensor has a storage of its own, so that saving one does not save its neighbours."""
    columns = [map(torch.from_numpy, array) for array in arrays.values()]
    return [dict(zip(arrays, tensors, strict=True)) for tensors in zip(*columns, strict=True)]


def stack_items(items: list[dict[str, torch.Tensor]]) -> Batch:
    """With no lockstep, `num_items_in_batch` can count only this batch's targets."""
    if any("images" in item for item in items):
        raise ChunkDataError(
            "These rows have images. Pass the collate method of the task that has the processor."
        )
    batch = Batch({name: torch.stack([item[name] for item in items]) for name in items[0]})
    count = (batch[WEIGHTS] if WEIGHTS in batch else batch["labels"] != IGNORE_INDEX).sum().float()
    batch["num_items_in_batch"] = count.where(count > 0, 1)
    if "position_ids" in batch and "attention_mask" not in batch:
        found = batch.varlen_arguments()
        bounds, longest = found["cu_seq_lens_q"], torch.tensor(found["max_length_q"])
        false = _NO_CACHE.clone()  # A worker would move its memory.
        batch.update(_isolating(batch["segment_ids"], bounds, longest, false))
    _refuse_plain_call(batch)
    return batch
