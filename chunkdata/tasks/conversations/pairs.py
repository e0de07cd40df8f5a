"""A chosen and a rejected answer as ids: from their renders, and to items and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from chunkdata.batch.fields import NO_VALUES, Values
from chunkdata.batch.segments import IGNORE, Flags, Ids
from chunkdata.chat.renderer import Rendered, Span
from chunkdata.chat.shapes.messages import Message, is_trained
from chunkdata.chat.shapes.sample import Sample
from chunkdata.errors import BadSample
from chunkdata.images.rendering import Images, before_cut
from chunkdata.tasks.conversations.task import shared_length

# An answer's first characters may merge with the last tokens of the header before it.
_MERGED_TOKENS = 2


class Side(NamedTuple):
    """A prompt and one answer."""

    ids: Ids
    flags: Flags
    # What the template writes after the last stop token. It is in no row.
    ending: tuple[int, ...] = ()
    images: Images = ()

    def cut(self, length: int) -> "Side":
        if length >= len(self.ids):
            return self
        images, length = before_cut(self.images, length)
        return Side(self.ids[:length], self.flags[:length], (), images)


class Pair(NamedTuple):
    chosen: Side
    rejected: Side
    prompt_len: int
    margin: float = 0.0
    reference_logps: tuple[float, float] | None = None
    values: Values = NO_VALUES

    @property
    def length(self) -> int:
        return len(self.chosen.ids) + len(self.rejected.ids)


def are_equal(one: Side, other: Side) -> bool:
    return len(one.ids) == len(other.ids) and np.array_equal(one.ids, other.ids)


def _side(
    ids: Ids, targets: Sequence[tuple[int, int]], ending: tuple[int, ...] = (), images: Images = ()
) -> Side:
    # As bytes, since NumPy would give up the GIL for each side.
    flags = bytearray([IGNORE]) * len(ids)
    for start, stop in targets:
        flags[start:stop] = bytes(len(flags[start:stop]))
    if flags:
        flags[0] = IGNORE
    return Side(ids, np.frombuffer(flags, np.uint8), ending, images)


def text_pair(chosen: Ids, rejected: Ids) -> Pair:
    start = max(1, min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1))
    return Pair(
        _side(chosen, [(start, len(chosen))]), _side(rejected, [(start, len(rejected))]), start
    )


def rendered_pair(
    sample: Sample, chosen: Rendered | BadSample, rejected: Rendered | BadSample
) -> Pair:
    if isinstance(chosen, BadSample):
        raise chosen
    if isinstance(rejected, BadSample):
        raise rejected
    first = len(sample.conversation())
    answers = [[s for s in each.spans if s.message >= first] for each in (chosen, rejected)]
    if not all(answers):
        raise BadSample("a side of this pair has no assistant message. Mend or drop the row.")
    start = min(answers[0][0].start, answers[1][0].start)
    prompt_len = shared_length(chosen.ids[:start], rejected.ids[:start])
    if start - prompt_len > _MERGED_TOKENS:
        raise BadSample(
            "the chat template renders this pair's prompt differently for its two answers, as some "
            "do if only one has reasoning. Make the answers alike in that, or drop the row.",
            "different_prompts",
        )

    def side(rendered: Rendered, spans: list[Span], messages: list[Message]) -> Side:
        # Both sides are scored from the same position, and nothing follows the last stop token.
        targets = [
            (start if number else prompt_len, stop)
            for number, (message, start, stop) in enumerate(spans)
            if is_trained(messages[message - first])
        ]
        ids, images, end = rendered.ids, rendered.images, spans[-1].stop
        if images:
            images, end = before_cut(images, end)
        return _side(ids[:end], targets, tuple(ids[end:].tolist()), images)

    return Pair(
        side(chosen, answers[0], sample.chosen or []),
        side(rejected, answers[1], sample.rejected or []),
        prompt_len,
    )


def pair_as_item(pair: Pair) -> dict[str, Any]:
    arrays = {
        "prompt_ids": pair.chosen.ids[: pair.prompt_len],
        "chosen_ids": pair.chosen.ids,
        "rejected_ids": pair.rejected.ids,
        "chosen_mask": pair.chosen.flags == 0,
        "rejected_mask": pair.rejected.flags == 0,
    }
    tensors = {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays.items()}
    endings = {"chosen_ending": pair.chosen.ending, "rejected_ending": pair.rejected.ending}
    item = {**tensors, "prompt_len": pair.prompt_len, "margin": pair.margin, **endings}
    if pair.chosen.images or pair.rejected.images:
        item |= {"chosen_images": pair.chosen.images, "rejected_images": pair.rejected.images}
    if pair.reference_logps:
        item["reference_logps"] = pair.reference_logps
    if pair.values:
        item["fields"] = {name: torch.tensor(each) for name, each in pair.values.of_sample.items()}
    return item


def pair_from_item(item: dict[str, Any]) -> Pair:
    def side(name: str) -> Side:
        ids, flags = _side(item[f"{name}_ids"].numpy(), [])[:2]
        flags[item[f"{name}_mask"].numpy() != 0] = 0
        return Side(
            ids, flags, tuple(item.get(f"{name}_ending", ())), item.get(f"{name}_images", ())
        )

    values = Values(of_sample={name: each.numpy() for name, each in item.get("fields", {}).items()})
    stored = item.get("margin", 0.0), item.get("reference_logps"), values
    return Pair(side("chosen"), side("rejected"), item["prompt_len"], *stored)
