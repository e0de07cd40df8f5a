"""What a row says that its sample does not hold, and which of that makes the row doubtful.

Every field is used, or is in a table here and makes its row doubtful, or is metadata that
`chunkdata check` lists.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from chunkdata.chat.shapes.meanings import LOGP_MEANINGS, Cells, is_prose, names_in
from chunkdata.chat.shapes.messages import Message, is_trained
from chunkdata.chat.shapes.sample import Sample, texts_of
from chunkdata.chat.shapes.training import TRAINING_KEYS
from chunkdata.chat.shapes.values import maybe_parsed, read_flag, texts_in

Doubt = tuple[str, str]  # the reason under which it is counted, and the cause with its remedy

_NEGATIVE = ("no", "bad", "-1", "-1.0", "rejected", "undesirable", "incorrect", "wrong")


def is_unsaid(value: Any, sample: Sample) -> bool:
    """Whether a value has text that the conversation lacks. Many rows just repeat their parts."""
    if sample.input_ids is not None:
        return False
    said = "\n".join(texts_of(sample))
    value = maybe_parsed(value)
    items = value if isinstance(value, list | tuple) else [value]
    # Of an object, the longest text: the others are ids, titles and roles.
    return any(_gist(item) not in said for item in items)


def _gist(item: Any) -> str:
    if isinstance(item, int | float | np.number):
        return str(item)
    return max(texts_in(item), key=len, default="").strip()


def _is_not_offered(choices: Any, sample: Sample) -> bool:
    """The right choice in the answer does not show the others."""
    asked = [message for message in sample.conversation() if message["role"] != "assistant"]
    return bool(asked or sample.text) and is_unsaid(
        choices, Sample(messages=asked, text=sample.text)
    )


def _is_unrendered(media: Any, sample: Sample) -> bool:
    contents = [message["content"] for message in sample.conversation()]
    return bool(contents or sample.text) and all(isinstance(each, str) for each in contents)


def _may_be_bad(label: Any, sample: Sample) -> bool:
    if not _is_negative(label) or not sample.is_answered or sample.chosen:
        return False
    # A label that the answer spells is a class.
    return str(sample.conversation()[-1]["content"]).strip(" .\n").lower() != str(label).lower()


def _is_negative(label: Any) -> bool:
    return read_flag(label) is False or str(label).strip().lower() in _NEGATIVE


_JOIN = "Join it to the prompt in a transform"
_DROP = "Drop bad answers in a transform"
# For each meaning that was not used: whether that may matter, what follows, and the remedy.
_UNUSED: dict[str, tuple[Callable[[Any, Sample], bool], str, str]] = {
    "input": (is_unsaid, "is not shown to the model", _JOIN),
    "history": (is_unsaid, "is not shown to the model", "Put it in the messages in a transform"),
    "system": (is_unsaid, "gives way to the messages' own", "Join the two in a transform"),
    "reasoning": (is_unsaid, "is not trained", "Move it to a message's reasoning_content"),
    "passage": (is_unsaid, "is not shown to the model", 'Name it as "input" in columns'),
    "choices": (_is_not_offered, "is not shown to the model", _JOIN),
    "media": (_is_unrendered, "is not shown to the model", "Drop the rows that need it"),
    "label": (_may_be_bad, "is false, but the answer is used", _DROP),
    "loss_mask": (_may_be_bad, "is false, but the answer is used", _DROP),
    "kto_tag": (lambda *_: True, "is neither true nor false", "Mend it in a transform"),
    "margin": (lambda _, row: bool(row.rejected), "is not a number", "Mend it in a transform"),
    "weight": (lambda *_: True, "is not a number from 0 up", "Mend it in a transform"),
    "token_weights": (lambda *_: True, "has no input_ids to weigh", "Store them beside it"),
    "signal": (lambda *_: True, "would not reach the batch", "Name it in the task's fields"),
    **dict.fromkeys(
        LOGP_MEANINGS,
        (
            lambda _, row: bool(row.rejected),
            "is not one of two log-probabilities",
            "Store a number of at most 0 for each side",
        ),
    ),
}
_THOUGHT_KEYS = ("thought", "thoughts", "reasoning_details", "thinking_blocks", "redacted_thinking")
_MESSAGE_KEYS = {
    **dict.fromkeys(
        ("refusal", "parts", "context", "documents", "attachments", "files", "tool_plan"),
        "is not shown to the model. Move it to content in a transform",
    ),
    **dict.fromkeys(
        _THOUGHT_KEYS,
        "is not trained. Move its text to reasoning_content in a transform",
    ),
    **dict.fromkeys(
        TRAINING_KEYS, "is not applied: only the assistant's messages have a weight, of at least 0"
    ),
}


def doubts(sample: Sample, rest: Cells, *, trains: bool, reasoning: bool) -> Iterator[Doubt]:
    """`trains` says whether the answers are to be trained, and `reasoning` whether that is too."""
    unwanted: tuple[str, ...] = () if trains and reasoning else ("reasoning", *_THOUGHT_KEYS)
    if not trains or is_prose(rest.names.get("signal", ""), rest.get("signal")):
        unwanted = ("signal", *unwanted)
    if sample.rejected and rest.names.get("reasoning", "").lower() == "rationale":
        unwanted = ("reasoning", *unwanted)  # Beside a pair, it is the judge's.
    for meaning, value in rest.items():
        if meaning in _UNUSED and meaning not in unwanted and _UNUSED[meaning][0](value, sample):
            _, consequence, remedy = _UNUSED[meaning]
            yield doubt(meaning, rest.names[meaning], f"{consequence}. {remedy}")
    for key, values in rest.unread.items():
        if key in unwanted:
            continue
        if key in _MESSAGE_KEYS and any(v and read_flag(v) is not False for v in values):
            yield f"ignored_message_{key}", f"a message's {key!r} {_MESSAGE_KEYS[key]}."
        elif key in ("label", "kto_tag") and any(map(_is_negative, values)):
            remedy = 'Give bad answers "weight": 0 in a transform'
            yield f"ignored_message_{key}", f"a message's {key!r} is false, but unread. {remedy}."


def doubt(meaning: str, name: str, consequence: str) -> Doubt:
    silence = f'or confirm that with columns={{"{meaning}": None}}'
    return f"ignored_{meaning}", f"the field {name!r} {consequence}, {silence}."


def untrained_target(sample: Sample, rest: Cells) -> Iterator[Doubt]:
    """For a bare text, beside which the row has what the model is probably meant to make of it."""
    for meaning, value in (("target", rest.get("target")), ("answer", sample.answer)):
        if value is not None and meaning in rest.names and is_unsaid(value, sample):
            name = rest.names[meaning]
            columns = f'{{"prompt": "{rest.names.get("text")}", "response": "{name}"}}'
            yield doubt(meaning, name, f"is not trained, only the text. Pass columns={columns}")


def blanks(messages: list[Message], *, answers: bool) -> Iterator[Doubt]:
    """For messages that say nothing: the user's, and with `answers` those that are trained."""
    blank = [each for each in messages if not (text := each["content"]) or _is_space(text)]
    if any(each["role"] == "user" for each in blank):
        yield "empty_prompt", "a prompt is empty. Mend or drop such rows in a transform."
    trained = (each for each in blank if "tool_calls" not in each and is_trained(each))
    if answers and any(each["role"] == "assistant" for each in trained):
        yield (
            "empty_answer",
            "an answer is empty, which teaches the model to say nothing. Drop such rows in a "
            "transform.",
        )


def _is_space(content: Any) -> bool:
    return isinstance(content, str) and content.isspace()


def ignored_names(row: Any, rest: Cells) -> list[str]:
    """All that holds a value in this row and was not used, with the keys of its messages."""
    used = {name for meaning, name in rest.names.items() if meaning not in rest}
    opened = {name.partition(".")[0] for name in rest.names.values() if "." in name}
    names = names_in(row, opened) if isinstance(row, Mapping) else []
    paths = [f"{name}." for name in used]
    return [name for name in names if not any(path.startswith(f"{name}.") for path in paths)] + [
        f"messages[].{key}" for key, values in rest.unread.items() if any(v != "" for v in values)
    ]
