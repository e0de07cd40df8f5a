"""From a batch's references to its tensors, by calls of the processor that may run side by side."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.errors import BadSample, ChunkDataError, describe_failure
from chunkdata.images.processor import AS_BYTES, WORD, Output, Processor, blank
from chunkdata.images.reference import Placed, Reference
from chunkdata.readers.origins import reject
from chunkdata.tally import Tally

# The images of some conversations, which go through the processor together.
Call = list[list[Placed]]


class Processed(NamedTuple):
    """What one call gives."""

    output: Output
    starts: list[tuple[int, int]]  # of each image in the output's ids
    faults: dict[int, str]  # of those that were skipped, by their number


class Pixels(NamedTuple):
    tensors: dict[str, torch.Tensor]
    skipped: list[tuple[Placed, str]]  # each is blank in the tensors


class PixelWork:
    """For one batch. `segments` numbers the conversations of each row."""

    def __init__(
        self, processor: Processor, images: Sequence[Placed], segments: torch.Tensor, packed: bool
    ) -> None:
        self._processor, self._images, self._segments = processor, images, segments
        self.calls: list[Call] = []
        # For each image, its call and its number there.
        self._places = [(0, number) for number in range(len(images))]
        if processor.family or not images:
            # Both sides of a pair have the images of its prompt.
            firsts: dict[int, Placed] = {}
            for each in images:
                firsts.setdefault(id(each.image.stored), each)
            numbers = {key: number for number, key in enumerate(firsts)}
            self.calls = [[[each]] for each in firsts.values()]
            self._places = [(numbers[id(each.image.stored)], 0) for each in images]
        elif packed:  # Only the processor knows how it lays out several images.
            self.calls = [[[*own] for _, own in groupby(images, self._conversation)]]
        else:
            self.calls = [
                [[each for each in images if each.row == n] for n in range(len(segments))]
            ]

    def _conversation(self, placed: Placed) -> tuple[int, int]:
        return placed.row, int(self._segments[placed.row, placed.column])

    def bytes_of(self, call: Call) -> int:
        return self._processor.pixel_bytes(sum(len(a.image.ids) for own in call for a in own))

    def make(self, call: Call) -> Processed:
        faults: dict[int, str] = {}
        references = [each.image for own in call for each in own]
        opened = (_opened(image, number, faults) for number, image in enumerate(references))
        images = [[self._processor.shrunk(next(opened)) for _ in own] for own in call]
        try:
            options = {} if self._processor.shades is None else AS_BYTES
            output = self._processor.call([*map(self._text, call)], images, **options)
        except MemoryError:
            raise
        except Exception as error:
            raise ChunkDataError(
                f"{_named(references)}: the processor failed ({describe_failure(error)}). Mend or "
                "drop the row."
            ) from error
        if options:
            output.by_image["pixel_values"] = _off_the_heap(output.by_image["pixel_values"])
        starts = [
            (row, start)
            for row, own in enumerate(call)
            for start in self._find([each.image for each in own], output.ids[row])
        ]
        return Processed(output, starts, faults)

    def _text(self, images: list[Placed]) -> str:
        """Markers, with a word wherever the conversation has text."""
        gaps = [b.column > a.column + len(a.image.ids) for a, b in pairwise(images)]
        gaps += [True] * bool(images)
        return WORD + "".join(self._processor.marker + WORD * gap for gap in gaps)

    def _find(self, images: list[Reference], ids: torch.Tensor) -> list[int]:
        """Where each begins. Raises unless the processor has given them the tokens in the row."""
        found, starts, at = ids.numpy().astype("int32"), [], 0
        placeholder = self._processor.placeholder_id
        for image in images:
            at = found.tobytes().find(image.ids.tobytes(), at)
            if at < 0:
                break
            starts.append(at // found.itemsize)
            at += image.ids.nbytes
        real = int((found == placeholder).sum())
        counted = sum(int((image.ids == placeholder).sum()) for image in images)
        if len(starts) < len(images) or real != counted:
            raise ChunkDataError(
                f"{_named(images)}: the processor gives other tokens ({real} placeholders) than it "
                f"gave when the row was made ({counted}). They must follow from the images alone: "
                "switch off whatever is random in it, or drop the row."
            )
        return starts

    def all_at_once(self) -> Pixels:
        return self.join([*map(self.make, self.calls)])

    def join(self, done: list[Processed], pins: bool = False) -> Pixels:
        """It empties what it is given, so that no pixel is held twice for long."""
        if not done:
            return Pixels({}, [])
        if self._processor.shades is not None:
            _trim_heaps()
        tensors = self._by_token(done, pins)
        family = self._processor.family
        for name in list(done[0].output.by_image):
            parts = [each.output.by_image.pop(name) for each in done]
            order = [call for call, _ in self._places] if family else [0]
            shades = self._processor.shades if name == "pixel_values" else None
            tensors[name] = _joined(parts, order, family.axis if family else 0, shades, pins)
        pairs = zip(self._images, self._places, strict=True)
        skipped = [(a, fault) for a, (call, n) in pairs if (fault := done[call].faults.get(n))]
        return Pixels(tensors, skipped)

    def _by_token(self, done: list[Processed], pins: bool) -> dict[str, torch.Tensor]:
        """An image's tokens get its values, and the text after it those of the word after it."""
        tensors = {}
        for name, like in done[0].output.by_token.items():
            shape = *self._segments.shape, *like.shape[2:]
            tensors[name] = tensor = torch.zeros(shape, dtype=like.dtype, pin_memory=pins)
            for (row, column, image), (call, number) in zip(
                self._images, self._places, strict=True
            ):
                own_row, start = done[call].starts[number]
                values, size = done[call].output.by_token[name][own_row, start:], len(image.ids)
                length = int((self._segments[row, column:] == self._segments[row, column]).sum())
                tensor[row, column : column + length] = values[size]
                tensor[row, column : column + size] = values[:size]
        return tensors


def _opened(image: Reference, number: int, faults: dict[int, str]) -> object:
    try:
        return image.open()
    except BadSample as error:
        reject(error, image.origin, image.on_error, Tally())
        faults[number] = f"{image.origin}: {error}"
        return blank(image.size)


def _off_the_heap(tensor: torch.Tensor) -> torch.Tensor:
    """In pages that go back to the system once it is joined. A thread's heap would keep them."""
    array = tensor.numpy()
    copy = np.ndarray(array.shape, array.dtype, mmap.mmap(-1, array.nbytes))
    copy[...] = array
    return torch.from_numpy(copy)


def _trim_heaps() -> None:
    """glibc keeps what each thread has freed, which after a photograph is some 100 MB."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _named(images: list[Reference]) -> str:
    return "; ".join(f"{image.origin.with_line()}, {image.name}" for image in images[:8])


def _joined(
    parts: list[torch.Tensor], order: list[int], axis: int, shades: NDArray[Any] | None, pins: bool
) -> torch.Tensor:
    """In NumPy, since torch would start threads of its own from each of ours."""
    if len(order) == 1 and shades is None and not pins:
        return parts[0].contiguous()
    sizes = [parts[number].shape[axis] for number in order]
    shape = [*parts[0].shape[:axis], sum(sizes), *parts[0].shape[axis + 1 :]]
    dtype = (parts[0] if shades is None else torch.from_numpy(shades)).dtype
    whole = torch.empty(shape, dtype=dtype, pin_memory=pins)
    last = {number: place for place, number in enumerate(order)}
    for place, (number, into) in enumerate(
        zip(order, torch.split(whole, sizes, axis), strict=True)
    ):
        array, target = parts[number].numpy(), into.numpy()
        if shades is None:
            target[...] = array
        else:
            for plane in np.ndindex(array.shape[:-2]):
                shades[plane[-1]].take(array[plane], out=target[plane], mode="wrap")
        if last[number] == place:
            parts[number] = torch.empty(0)
    return whole
