"""Splitting a preference pair into its prompt and two answers."""

import os
import re
from typing import Any

from chunkdata.chat.shapes.messages import Message, Unread, read_turns, unquoted
from chunkdata.chat.shapes.sample import Sample
from chunkdata.chat.shapes.values import unexpected
from chunkdata.errors import BadSample

_SPEAKERS = {"Human": "user", "Assistant": "assistant"}
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def add_pair(sample: Sample, unread: Unread, *sides: Any) -> None:
    """Set `chosen` and `rejected` to what follows the prompt, wherever the row keeps that."""
    sample.format = "preference"
    prompt = sample.conversation()
    system = prompt[:1] if prompt and prompt[0]["role"] == "system" else []
    asked = prompt[len(system) :]
    sides = tuple(unquoted(side, "a side of this pair", "assistant") for side in sides)
    if not asked and all(isinstance(side, str) for side in sides):
        transcripts = tuple(map(_read_transcript, sides))
        if not all(transcripts):
            _split_texts(sample, *sides)
            return
        sides = transcripts
    chosen, rejected = (read_turns(side, "assistant", unread) for side in sides)
    if not chosen or not rejected:
        raise unexpected("each side of a pair", "an answer", [])
    # The assistant may open a conversation, and a system message may come before that.
    repeats = bool(asked) and asked[0] in chosen[:3] and len(chosen) > len(asked)
    greets = repeats and chosen[0] == rejected[0] and asked[-1] in chosen
    if chosen[0]["role"] != "assistant" or not asked or greets:
        # The sides are whole conversations, of which a prompt beside them is usually a copy.
        if sample.prompt is not None or not asked or asked[0] in chosen[:2] or greets:
            prompt = system if chosen[0]["role"] != "system" else []
        limit = min(len(chosen), len(rejected)) - 1
        shared = next((n for n in range(limit) if chosen[n] != rejected[n]), limit)
        sample.messages, sample.prompt = prompt + chosen[:shared], None
        chosen, rejected = chosen[shared:], rejected[shared:]
    elif asked[-1]["role"] == "assistant":
        if asked[-1] not in (chosen[0], rejected[0]):
            raise BadSample(
                "this pair's prompt ends with an answer of its own. Name the field that holds only "
                'the prompt, as in columns={"prompt": "my_question"}.'
            )
        sample.messages = prompt[:-1]
    if not chosen[0]["role"] == rejected[0]["role"] == "assistant":
        raise BadSample(
            "the two sides of this pair do not share their prompt: they must first differ at an "
            "assistant message. Mend or drop the row with a transform."
        )
    sample.chosen, sample.rejected = chosen, rejected


def add_rejected(sample: Sample, unread: Unread, rejected: Any) -> None:
    """For a row whose own answer is the chosen one."""
    whole = sample.conversation()
    side = read_turns(unquoted(rejected, "the rejected side", "assistant"), "assistant", unread)
    # A whole conversation may leave out the system message that the row gives once.
    lead = whole[:1] if whole[0]["role"] == "system" and side[0]["role"] != "system" else []
    is_whole = side[0]["role"] != "assistant" or (len(side) > 1 and side[0] in whole[:2])
    sample.messages = sample.prompt = sample.response = None
    add_pair(sample, unread, whole, (lead if is_whole else whole[:-1]) + side)


def _split_texts(sample: Sample, chosen: str, rejected: str) -> None:
    """The prompt of two bare texts is the whole words that both begin with."""
    shared = os.path.commonprefix([chosen + " ", rejected + " "])  # noqa: RUF071 (not paths)
    words = re.match(r"(?s).*\S(?=\s)", shared)
    if not words or sample.messages:
        raise BadSample(
            'this pair has no prompt. Name its field, as in columns={"prompt": "my_question"}.',
            "missing_field",
        )
    sample.text, sample.messages = words[0], None
    sample.chosen = [{"role": "assistant", "content": chosen[words.end() :]}]
    sample.rejected = [{"role": "assistant", "content": rejected[words.end() :]}]


def _read_transcript(text: str) -> list[Message] | None:
    """A dialogue written as "Human: ...\\n\\nAssistant: ...", or None for any other text."""
    before, *parts = _SPEAKER.split(text)
    if before or len(parts) < 4:
        return None
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _SPEAKERS[speaker], "content": said} for speaker, said in turns]
