"""A preference pair as tokens: two sides that begin with the same prompt ids."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from chunkdata.chat.renderer import Rendered, Span
from chunkdata.chat.shapes.messages import Message
from chunkdata.chat.shapes.sample import Sample
from chunkdata.errors import BadSample
from chunkdata.tasks.chat import Ids, shared_length
from chunkdata.tasks.packing import IGNORE, START, Flags

# An answer's first characters may merge with the last tokens of the header before it.
_MERGED_TOKENS = 2


class Side(NamedTuple):
    """A prompt and one answer."""

    ids: Ids
    flags: Flags
    # What the template writes after the last stop token. It is in no row.
    ending: tuple[int, ...] = ()

    def cut(self, length: int) -> "Side":
        return self if length >= len(self.ids) else Side(self.ids[:length], self.flags[:length])


class Pair(NamedTuple):
    chosen: Side
    rejected: Side
    prompt_len: int

    @property
    def length(self) -> int:
        return len(self.chosen.ids) + len(self.rejected.ids)


def _side(ids: Ids, targets: Sequence[tuple[int, int]]) -> Side:
    flags = np.full(len(ids), IGNORE, np.uint8)
    for start, stop in targets:
        flags[start:stop] = 0
    flags[:1] = START | IGNORE
    return Side(ids, flags)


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
    start = min(spans[0].start for spans in answers)
    prompt_len = min(start, shared_length(chosen.ids, rejected.ids))
    if start - prompt_len > _MERGED_TOKENS:
        raise BadSample(
            "the chat template renders this pair's prompt differently for its two answers, as some "
            "do if only one has reasoning. Make the answers alike in that, or drop the row.",
            "different_prompts",
        )

    def side(ids: Ids, spans: list[Span], messages: list[Message]) -> Side:
        # Both sides are scored from the same position, and nothing follows the last stop token.
        spans = [spans[0]._replace(start=prompt_len), *spans[1:]]
        targets = [(s.start, s.stop) for s in spans if "weight" not in messages[s.message - first]]
        stop = spans[-1].stop
        return _side(ids[:stop], targets)._replace(ending=tuple(ids[stop:].tolist()))

    return Pair(
        side(chosen.ids, answers[0], sample.chosen or []),
        side(rejected.ids, answers[1], sample.rejected or []),
        prompt_len,
    )


def as_item(pair: Pair) -> dict[str, Any]:
    arrays = {
        "prompt_ids": pair.chosen.ids[: pair.prompt_len],
        "chosen_ids": pair.chosen.ids,
        "rejected_ids": pair.rejected.ids,
        "chosen_mask": pair.chosen.flags == 0,
        "rejected_mask": pair.rejected.flags == 0,
    }
    tensors = {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays.items()}
    return {**tensors, "prompt_len": pair.prompt_len}


def from_item(item: dict[str, Any]) -> Pair:
    def side(name: str) -> Side:
        ids, flags, _ = _side(item[f"{name}_ids"].numpy(), [])
        flags[item[f"{name}_mask"].numpy() != 0] = 0
        return Side(ids, flags)

    return Pair(side("chosen"), side("rejected"), item["prompt_len"])
