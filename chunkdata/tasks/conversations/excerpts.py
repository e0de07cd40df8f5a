"""Which of a conversation's messages make an example: up to a turn, or the newest that fit."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

from chunkdata.chat.controls import THINK_CLOSE, THINK_OPEN
from chunkdata.chat.renderer import Rendered
from chunkdata.chat.shapes.messages import Message, is_trained

T = TypeVar("T")
_SYSTEM_ROLES = ("system", "developer")


class Excerpt(NamedTuple):
    """The messages of a sample that make one example."""

    messages: list[Message]
    is_last: bool = True  # whether it holds the sample's last answer
    whole_length: int = 0  # in tokens, if its oldest exchanges are gone already


def trained_turns(messages: list[Message]) -> list[int]:
    return [
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant" and is_trained(message)
    ]


def first_messages(count: int, messages: list[Message]) -> Excerpt:
    later = (messages[number]["role"] for number in range(count, len(messages)))
    return Excerpt(messages[:count], "assistant" not in later)


def turns_that_may_fit(
    messages: list[Message], whole: Rendered, seq_len: int, drops_oldest: bool
) -> tuple[list[Excerpt], int]:
    """An excerpt for each trained turn, but for those that surely do not fit, and their tokens.

    Rendering each turn with all before it would take quadratic time. The whole shows how long a
    turn's history is at least, since templates only shorten a turn as it ages.
    """
    spans, starts = whole.spans, _exchange_starts(messages)
    ending = len(whole.ids) - spans[-1].stop
    excerpts, lost, is_full = [], 0, False
    for turn, start, stop in (span for span in spans if is_trained(messages[span.message])):
        first = 0
        too_old = bisect_left(spans, start - seq_len, key=lambda span: span.start)
        if drops_oldest and too_old:
            at = bisect_right(starts, spans[too_old - 1].message)
            first = starts[at] if at < len(starts) else len(messages)
        if is_full or first > turn:
            lost += stop + ending
            continue
        part, is_last, _ = first_messages(turn + 1, messages)
        excerpts.append(Excerpt(_starting_at(first, part), is_last, stop + ending if first else 0))
        # One turn past the limit is kept, so that the task sees why the sample does not fit.
        is_full = start > seq_len and not drops_oldest
    return excerpts, lost


def newest_that_fit(
    messages: list[Message], attempt: Callable[[list[Message]], T | None]
) -> T | None:
    """The attempt that succeeds with the fewest of the oldest exchanges dropped."""
    starts = _exchange_starts(messages)
    result = cache(lambda start: attempt(_starting_at(start, messages)))
    found = bisect_left(starts, True, key=lambda start: result(start) is not None)
    return result(starts[found]) if found < len(starts) else None


def _exchange_starts(messages: list[Message]) -> list[int]:
    """Where a user speaks after someone else has. What stands before that can be dropped."""
    spoken = [(n, m["role"]) for n, m in enumerate(messages) if m["role"] not in _SYSTEM_ROLES]
    return [n for (_, before), (n, role) in pairwise(spoken) if role == "user" != before]


def _starting_at(start: int, messages: list[Message]) -> list[Message]:
    return [each for each in messages[:start] if each["role"] in _SYSTEM_ROLES] + messages[start:]


def with_other_reasoning(messages: list[Message]) -> list[Message]:
    """The same, but each reasoning is one character with which it neither began nor ended."""

    def other(text: str) -> str:
        core = text.strip()
        return text.replace(core, min({"x", "y", "z"} - {core[0], core[-1]}), 1) if core else text

    def changes(message: Message) -> Message:
        changed = {}
        if "reasoning_content" in message:
            changed["reasoning_content"] = other(message["reasoning_content"])
        if isinstance(message["content"], str) and THINK_CLOSE in message["content"]:
            before, close, answer = message["content"].rpartition(THINK_CLOSE)
            thought = before.split(THINK_OPEN, 1)[-1]
            changed["content"] = before.removesuffix(thought) + other(thought) + close + answer
        return changed

    return [each | changes(each) if each["role"] == "assistant" else each for each in messages]
