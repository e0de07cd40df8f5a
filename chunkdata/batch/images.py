"""Images on their way through rows: as a payload, as places in a batch, and last as its pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.batch.batch import Batch
from chunkdata.batch.segments import NO_PAYLOAD, Payload
from chunkdata.errors import warn
from chunkdata.images.pixels import Pixels, PixelWork
from chunkdata.images.processor import Handle, Processor
from chunkdata.images.reference import Placed
from chunkdata.images.rendering import Images

# The payload that has each image's reference at its first token. No column can have this name.
IMAGES = "\0images"


def image_payload(images: Images, length: int) -> Payload:
    if not images:
        return NO_PAYLOAD
    references = np.zeros(length, object)
    for start, image in images:
        references[start] = image
    return {IMAGES: references}


def placed_in(references: NDArray[Any], width: int) -> list[Placed]:
    """From a batch's payload, whose rows have this width."""
    return [Placed(*divmod(at, width), references[at]) for at in references.nonzero()[0].tolist()]


def placed_by_row(rows: Sequence[Images]) -> list[Placed]:
    return [Placed(row, *each) for row, images in enumerate(rows) for each in images]


def work_for(batch: Batch, processor: Processor) -> PixelWork:
    return PixelWork(processor, batch.images, batch["segment_ids"], "attention_mask" not in batch)


def with_pixels(batch: Batch, processor: Processor, pixels: Pixels) -> Batch:
    """A copy, since whoever made the batch may keep it for long."""
    batch = batch.map(torch.clone if pixels.skipped else lambda tensor: tensor)
    batch.update(pixels.tensors)
    batch.image_keys, batch.handle = tuple(pixels.tensors), Handle.of(processor)
    for (row, column, _), _ in pixels.skipped:
        batch.train_nothing_of(row, column)
    batch.skipped = [*{each.image.origin: fault for each, fault in pixels.skipped}.values()]
    if batch.images and not (processor.family and processor.family.is_plain):
        if "attention_mask" in batch:
            batch.pop("position_ids", None)  # The model counts its own, around the images.
            mask = batch["attention_mask"]  # It cannot do that for a filler row with no token.
            batch["attention_mask"] = mask | ~mask.any(1, keepdim=True)
        else:
            # Only `for_model` makes this batch right. Given this too, a model cannot but fail.
            batch["inputs_embeds"] = torch.empty(0)
    return batch


def finished(batch: Batch, processor: Processor | None) -> Batch:
    """With its pixels, which are made here and now."""
    if processor is None:
        return batch
    batch = with_pixels(batch, processor, work_for(batch, processor).all_at_once())
    for fault in batch.skipped:
        warn(f"Training nothing of a conversation: {fault}")
    return batch
