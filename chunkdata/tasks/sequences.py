"""The base of tasks that train some tokens of whole sequences, which are packed or padded."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from chunkdata.arguments import check_int
from chunkdata.arrays import IGNORE_INDEX, Bools, Bytes, offsets_of, slices_of
from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import NO_VALUES, NOTHING, WEIGHTS, Carried, Values
from chunkdata.batch.images import IMAGES, image_payload, placed_by_row
from chunkdata.batch.segments import IGNORE, TYPE_SHIFT, Flags, Ids, Payload, Segments, has_target
from chunkdata.batch.tensors import LateBatches, cut_items, stack_items
from chunkdata.batch.weights import target_weights
from chunkdata.chat.renderer import TOKEN_TYPES
from chunkdata.errors import ChunkDataError
from chunkdata.images.reference import Reference
from chunkdata.images.rendering import Images, before_cut
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.packing import tight_fit
from chunkdata.tasks.protocol import Earlier
from chunkdata.tasks.rows import FILLED, Rows
from chunkdata.tasks.tokenizing import TokenizingTask


class Example(NamedTuple):
    """One sequence, tokenized and masked."""

    sample: int  # its index in the block
    ids: Ids
    flags: Flags
    part: int = 0  # tells those of one sample apart, at any `seq_len`
    values: Values = NO_VALUES  # may go on beyond the ids, if those are cut
    images: Images = ()

    @classmethod
    def of(cls, sample: int, ids: Ids, is_target: Bools | None = None) -> "Example":
        """By default all are targets. The first token never is."""
        return cls(sample, ids, flags_of(len(ids), is_target))

    def cut(self, length: int) -> "Example":
        """At this length, or before the image that stands there."""
        images, length = before_cut(self.images, length)
        return self._replace(ids=self.ids[:length], flags=self.flags[:length], images=images)

    def payload(self) -> Payload:
        return {**self.values.payload(len(self.ids)), **image_payload(self.images, len(self.ids))}

    def as_row(self, carried: Carried = NOTHING) -> dict[str, Any]:
        """The tokenized row from which SFT makes this example again."""
        if self.images:
            raise ChunkDataError(
                f"{self.images[0][1].origin}: this row has images, which a tokenized row cannot "
                "hold. Train on the data as it is: its pixels would be made late in any case."
            )
        row = {
            "input_ids": self.ids,
            "labels": np.where(self.flags & IGNORE, np.int32(IGNORE_INDEX), self.ids),
            "token_types": self.flags >> TYPE_SHIFT,
        }
        if carried.weighs:
            stored = self.values.payload(len(self.ids)).get(WEIGHTS)
            row[WEIGHTS] = target_weights(stored, (self.flags & IGNORE) == 0)
        return row | carried.stored(self.values.part(slice(len(self.ids))))


def flags_of(length: int, mask: Bools | None = None, types: Bytes | None = None) -> Flags:
    """With no `types`, the targets are taken to be the assistant's."""
    if mask is None:
        mask = np.ones(length, bool)
    if types is None:
        types = mask * np.uint8(TOKEN_TYPES["assistant"])
    flags = (types << TYPE_SHIFT | ~mask * np.uint8(IGNORE)).astype(np.uint8, copy=False)
    flags[:1] |= IGNORE
    return flags


@dataclass(eq=False, repr=False, kw_only=True)
class SequenceTask(TokenizingTask):
    """A subclass writes `encode`. Its batches are those of `SFT`."""

    masks_tokens = True

    pack: bool = True
    max_documents: int | None = None

    def __post_init__(self) -> None:
        if self.max_documents is not None:
            check_int("max_documents", self.max_documents)
        super().__post_init__()

    @abstractmethod
    def encode(self, samples: Sequence[Any], context: BlockContext) -> Iterable[Example]:
        """The examples of a block, in order. It rejects or counts each sample that gives none."""

    def fit(self, examples: Iterable[Example], context: BlockContext) -> list[Example]:
        """Cuts them to `seq_len`, and leaves out those with no target. It counts both."""
        kept = []
        for _, own in groupby(examples, attrgetter("sample")):
            whole = [each._replace(part=n) for n, each in enumerate(own) if has_target(each.flags)]
            fitted = [cut for each in whole if has_target((cut := each.cut(self.seq_len)).flags)]
            lost = sum(len(each.ids) for each in whole) - sum(len(each.ids) for each in fitted)
            if not fitted:
                context.tally.left_out["too_long" if whole else "no_target"] += 1
            elif lost:
                context.tally.changed.update(truncated=1, truncated_tokens=lost)
            kept += fitted
        return kept

    def _examples(self, samples: Sequence[Any], context: BlockContext) -> list[Example]:
        return self.fit(self.encode(samples, context), context)

    @property
    def is_packed(self) -> bool:
        return self.pack

    @property
    def layout(self) -> Hashable:
        return ("packed", self.seq_len, True) if self.pack else ("padded", self.seq_len)

    def build(self, samples: Sequence[Any], context: BlockContext) -> Rows:
        return self._rows(self._examples(samples, context), context)

    def rebuild(self, samples: Sequence[Any], context: BlockContext, earlier: Earlier) -> Rows:
        """By example, since those of one sample may lie in different rows."""
        done, left = set[tuple[int, int]](), [*range(len(samples))]
        unheeded = BlockContext.unheeded()

        def unseen(task: SequenceTask, context: BlockContext) -> list[Example]:
            found = task._examples([samples[index] for index in left], context.among(left))
            found = [each._replace(sample=left[each.sample]) for each in found]
            return [each for each in found if (each.sample, each.part) not in done]

        for seq_len, stride, delivered in earlier:
            task = self.at_length(seq_len, stride)
            examples = unseen(task, context.aside())
            rows = task._rows([e._replace(sample=n) for n, e in enumerate(examples)], unheeded)
            gone = {at.position for row in rows.columns["origins"][delivered(rows)] for at in row}
            done |= {(examples[n].sample, examples[n].part) for n in gone}
            whole = {examples[n].sample for n in gone}
            whole -= {each.sample for n, each in enumerate(examples) if n not in gone}
            left = [index for index in left if index not in whole]
        return self._rows(unseen(self, context), context)

    def _rows(self, examples: list[Example], context: BlockContext) -> Rows:
        owners = [example.sample for example in examples]
        ids = [example.ids for example in examples]
        flags = [example.flags for example in examples]
        lengths = list(map(len, ids))
        # A sample with several examples counts where its first one is.
        firsts = [before != owner for before, owner in pairwise([-1, *owners])]
        members = tight_fit(lengths, self.seq_len) if self.pack else [[n] for n in range(len(ids))]
        if most := self.max_documents:
            members = [row[at : at + most] for row in members for at in range(0, len(row), most)]
        payloads = [each.payload() for each in examples] if self.carried or self.processor else ()
        segments = Segments.of_sequences(members, ids, flags, payloads)
        used = [sum(map(lengths.__getitem__, row)) for row in members]
        targets: ArrayLike = 0
        if members:
            is_target = (segments.buffers[0].flags & IGNORE) == 0
            targets = np.add.reduceat(is_target, offsets_of(used)[:-1], dtype=np.int32)
        return Rows.of(
            context.origin_column([owners[number] for number in row] for row in members),
            segments,
            samples=[sum(map(firsts.__getitem__, row)) for row in members],
            tokens=used,
            targets=targets,
        )

    def images_in(self, rows: Rows) -> Iterable[Reference]:
        assert rows.segments is not None
        for buffer in set(rows.segments.buffers.tolist()):
            if (references := buffer.payload.get(IMAGES)) is not None:
                yield from references[references.nonzero()]

    def batches(self, rows: Rows, sizes: Sequence[int], batch_size: int) -> LateBatches:
        if self.pack:
            return self._late(rows, sizes, batch_size, self.seq_len)
        lengths = rows.counts[:, FILLED].tolist()
        widths = [self._width(lengths[span]) for span in slices_of(sizes)]
        return self._late(rows, sizes, batch_size, widths)

    def _late(
        self, rows: Rows, sizes: Sequence[int], batch_size: int, widths: int | Sequence[int]
    ) -> LateBatches:
        assert rows.segments is not None
        layout = rows.segments, sizes, batch_size, widths, self.pad_token_id
        return LateBatches(
            *layout, attention_mask=not self.pack, token_types=True, carried=self.carried
        )

    def items(self, rows: Rows) -> list[Any]:
        widths = self.seq_len if self.pack else rows.counts[:, FILLED].tolist()
        each = self._late(rows, [1] * len(rows), 1, widths)
        items: list[Any] = [cut_items(each.named_arrays(row))[0] for row in range(len(rows))]
        for row, item in enumerate(items) if self.processor else ():
            if images := each.images(row):
                item["images"] = [(column, image) for _, column, image in images]
        return items

    def stack(self, items: list[Any]) -> Batch:
        lengths = [len(item["input_ids"]) for item in items]
        width = max(lengths) if self.pack else self._width(lengths)
        if self.processor is None:
            return stack_items([self._pad_item(item, width) for item in items])
        items = [dict(item) for item in items]
        images = placed_by_row([item.pop("images", ()) for item in items])
        batch = stack_items([self._pad_item(item, width) for item in items])
        batch.images = images
        return batch

    def _pad_item(self, item: dict[str, torch.Tensor], width: int) -> dict[str, torch.Tensor]:
        if "images" in item:
            return item  # to be refused
        missing = width - len(item["input_ids"])
        tails = {
            name: tensor.new_zeros(missing, *tensor.shape[1:]) for name, tensor in item.items()
        }
        tails["input_ids"] += self.pad_token_id
        if "labels" in tails:
            tails["labels"] += IGNORE_INDEX
        tails["position_ids"] += torch.arange(missing)
        return {name: torch.cat([tensor, tails[name]]) for name, tensor in item.items()}
