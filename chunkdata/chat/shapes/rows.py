"""Recognising the shape of a row, by what its fields mean."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from chunkdata.chat.shapes import extras
from chunkdata.chat.shapes.meanings import (
    REWARD_ANSWER,
    Cells,
    Columns,
    MeaningFinder,
    differ,
    would_be_lost,
)
from chunkdata.chat.shapes.messages import (
    Message,
    is_messages,
    read_messages,
    read_turns,
    unquoted,
)
from chunkdata.chat.shapes.pairs import add_pair, add_rejected
from chunkdata.chat.shapes.sample import Sample
from chunkdata.chat.shapes.tokenized import ARRAY_TYPES, MASK_NAMES, arrays_of, read_tokenized
from chunkdata.chat.shapes.tools import read_tools
from chunkdata.chat.shapes.values import (
    maybe_parsed,
    parsed,
    read_flag,
    read_text,
)
from chunkdata.errors import BadSample

_SYSTEM_BLOCKS = re.compile(r'\s*(\{\s*"parts":|\[\s*\{\s*("text":|"type":\s*"text"))')


def as_sample(row: Any, *, columns: Columns | None = None) -> Sample:
    """Recognise a row's shape. `columns` maps meanings to the row's own fields."""
    sample, rest = Shapes(columns).read(row)
    if rest.starts:
        raise packed_already()
    return sample


def packed_already() -> BadSample:
    return BadSample(
        "this row is packed already, so it holds several samples. SFT and Pretrain take it apart; "
        "for anything else, save one sample a row."
    )


class Shapes:
    """Reads many rows as `as_sample` does.

    `carried` names a task's `fields`. `takes_verdicts` says that bad answers are wanted too.
    """

    def __init__(
        self,
        columns: Columns | None = None,
        carried: Collection[str] = (),
        takes_verdicts: bool = False,
        takes_images: bool = False,
    ) -> None:
        self.columns, self._takes_verdicts = dict(columns or {}), takes_verdicts
        if takes_verdicts:
            carried = set(carried).difference(extras.VERDICT_MEANINGS)
        self.finder = MeaningFinder(self.columns, carried, takes_images)

    def read(self, row: Any) -> tuple[Sample, Cells]:
        """The sample, and the cells that did not go into it."""
        if type(row) is not dict:
            if isinstance(row, Sample):
                return _checked(row)
            row = _as_mapping(row)
        cells = self.finder.find(row)
        for meaning, read in _SHAPES:
            if meaning in cells and (sample := read(cells)):
                break
        else:
            present = [key for key in row if row[key] is not None]
            raise BadSample(
                f"a row with the fields {present} has no known shape"
                f"{f' under columns={self.columns}' if self.columns else ''}. Name its fields, as "
                'in columns={"prompt": "my_question", "response": "my_answer"}.',
                "unknown_shape",
            )
        if sample.text is None and sample.input_ids is None and cells:
            _complete(sample, cells, "response" in self.finder.named)
        sample.answer, sample.labels = cells.pop("answer", None), cells.pop("labels", None)
        if cells or cells.unread:
            if self._takes_verdicts:
                extras.add_verdict(sample, cells)
            extras.refuse_marked(sample, cells)
            extras.refuse_media(sample, cells)
            extras.add_documents(sample, cells, self.columns.get("documents", "") is not None)
            extras.add_tools(sample, cells)
            extras.add_config(sample, cells)
            extras.add_numbers(sample, cells)
        return sample, cells


def _as_mapping(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    if isinstance(row, str):
        return {"text": row}
    if isinstance(row, list | tuple) and row and isinstance(row[0], Mapping):
        return {"messages": row}
    if isinstance(row, ARRAY_TYPES):
        return {"input_ids": row}
    raise BadSample(
        f"expected a row of named fields, but found {repr(row)[:60]}. Map it with a transform.",
        "unknown_shape",
    )


def _checked(sample: Sample) -> tuple[Sample, Cells]:
    """A sample that the user has made may hold messages, tools and ids in any shape."""
    sample, rest = dataclasses.replace(sample, tools=read_tools(sample.tools)), Cells()
    for meaning in ("text", "prompt", "response", "reasoning"):
        setattr(sample, meaning, read_text(getattr(sample, meaning), meaning))
    for meaning in ("chosen", "rejected"):
        if (side := getattr(sample, meaning)) is not None:
            setattr(sample, meaning, read_turns(side, "assistant", rest.unread))
    if sample.messages is not None:
        sample.messages = read_messages(sample.messages, rest.unread)
    if sample.input_ids is not None:
        read, *_ = read_tokenized(arrays_of(sample))
        sample = dataclasses.replace(sample, **arrays_of(read))
    extras.refuse_media(sample, rest)
    extras.add_message_tools(sample, rest)
    return sample, rest


def _tokenized(cells: Cells) -> Sample | None:
    is_masked = isinstance(cells.get("labels"), ARRAY_TYPES) or not cells.keys().isdisjoint(
        MASK_NAMES
    )
    if not is_masked and cells.keys() & {"messages", "prompt"}:
        return None
    ids = cells["input_ids"]
    sample, cells.real, cells.starts = read_tokenized(cells)
    cells.stored = len(ids)
    return sample


def _messages(cells: Cells) -> Sample:
    raw = cells.pop("messages")
    raw = raw if type(raw) is list else parsed(raw, "the conversation")
    messages = read_messages(raw, cells.unread)
    # A prompt beside them is usually a copy. If not, they may be the history before that prompt.
    if "response" in cells and "prompt" in cells:
        said = (message["content"] for message in messages)
        if all(differ(cells["prompt"], text) for text in said if text):
            raise would_be_lost(cells.names["prompt"], cells.names["messages"])
    is_sharegpt = raw and isinstance(raw[0], (dict, Mapping)) and "from" in raw[0]
    return Sample(messages=messages, format="sharegpt" if is_sharegpt else "messages")


def _prompt(cells: Cells) -> Sample:
    name = cells.names.get("prompt", "").lower()
    asked = unquoted(cells.pop("prompt" if name else "input"), "the prompt")
    if is_messages(asked):
        return Sample(messages=read_turns(asked, "user", cells.unread), format="prompt_completion")
    prompt = read_text(asked, "the prompt" if name else repr(cells.names["input"]))
    if "input" in cells:
        extra = read_text(cells.pop("input"), repr(cells.names["input"])) or ""
        # A field called "prompt" is often made from the others.
        if name != "prompt" or extra not in (prompt or ""):
            prompt = f"{prompt}\n\n{extra}" if prompt else extra
    if name == "instruction":
        shape = "alpaca"
    elif name in ("question", "problem"):
        shape = "question_answer"
    elif cells.names.get("response", "").lower() == "completion":
        shape = "prompt_completion"
    else:
        shape = "prompt_response"
    history = read_messages(cells.pop("history"), cells.unread) if "history" in cells else None
    return Sample(prompt=prompt, messages=history, format=shape)


def _request(cells: Cells) -> Sample | None:
    """OpenAI's pairs have a whole request as their input."""
    request = maybe_parsed(cells["input"]) if "chosen" in cells else None
    if not isinstance(request, Mapping) or not is_messages(request.get("messages")):
        return None
    del cells["input"]
    cells.unread["tools"] = [request.get("tools")]
    return Sample(messages=read_messages(request["messages"], cells.unread))


def _input(cells: Cells) -> Sample | None:
    return _prompt(cells) if "response" in cells or "text" not in cells else None


def _sides(cells: Cells) -> Sample | None:
    return Sample(messages=[]) if "rejected" in cells else None


def _text(cells: Cells) -> Sample:
    if differ(cells["text"], cells.get("response")):
        raise would_be_lost(cells.names["response"], cells.names["text"])
    return Sample(text=read_text(cells.pop("text"), "text"), format="text")


def _contents(cells: Cells) -> Sample | None:
    if not is_messages(maybe_parsed(cells["contents"])):
        return None
    cells.names["messages"] = cells.names["contents"]
    return Sample(messages=read_messages(cells.pop("contents"), cells.unread), format="messages")


# A row has the first of these shapes whose meaning it has, and whose reader does not pass.
_SHAPES: tuple[tuple[str, Callable[[Cells], Sample | None]], ...] = (
    ("input_ids", _tokenized),
    ("messages", _messages),
    ("prompt", _prompt),
    ("input", _request),
    ("input", _input),
    ("chosen", _sides),
    ("text", _text),
    ("contents", _contents),
)


def _complete(sample: Sample, cells: Cells, wants_response: bool) -> None:
    """Adds what comes before the messages or the prompt, and the answers that come after."""
    messages, names = sample.messages, cells.names
    if "system" in cells and not (messages and messages[0]["role"] in ("system", "developer")):
        sample.messages = _read_system(cells) + (messages or [])
    if "chosen" in cells and "rejected" in cells:
        add_pair(sample, cells.unread, cells.pop("chosen"), cells.pop("rejected"))
        return
    if sample.prompt is not None or not messages or messages[-1]["role"] != "assistant":
        _add_response(sample, cells, wants_response)
    elif "response" in cells and (wants_response or "messages" not in names):
        beside = names.get("messages") or names.get("prompt") or names["input"]
        raise would_be_lost(names["response"], beside)
    if "rejected" in cells and sample.is_answered and _is_side(cells["rejected"]):
        add_rejected(sample, cells.unread, cells.pop("rejected"))


def _is_side(value: Any) -> bool:
    """A column called "rejected" may also be a flag."""
    return is_messages(value) or (
        isinstance(value, str) and value != "" and read_flag(value) is None
    )


def _read_system(cells: Cells) -> list[Message]:
    value = unquoted(cells.pop("system"), "system", "system")
    if isinstance(value, str) and _SYSTEM_BLOCKS.match(value):
        value = maybe_parsed(value)
    if not is_messages(value):
        return [{"role": "system", "content": read_text(value, "system")}]
    items = [value] if isinstance(value, Mapping) else list(value)
    if not items[0].keys() & {"role", "parts"}:
        items = [{"parts": items}]
    return read_messages([{**item, "role": "system"} for item in items], cells.unread)


def _add_response(sample: Sample, cells: Cells, is_named: bool) -> None:
    given = cells.pop("response", None)
    # An answer that is kept for a reward is there to grade against, and not to imitate.
    may_answer = given is None and not is_named and cells.names.get("answer") != REWARD_ANSWER
    if may_answer and isinstance(cells.get("answer"), str | int | float):
        given, cells.names["response"] = cells["answer"], cells.names["answer"]
    sample.reasoning = read_text(cells.pop("reasoning", None), "reasoning")
    if sample.format == "prompt_completion":
        # The row says which part is the target.
        for message in sample.messages or ():
            if message["role"] == "assistant" and given is not None:
                message["weight"] = 0
    response = unquoted(given, "the response", "assistant")
    if is_messages(response):
        asked, turns = sample.conversation(), read_turns(response, "assistant", cells.unread)
        repeats = turns[0]["role"] != "assistant" and bool(asked) and asked[-1] in turns[:-1]
        # A text that spells some other conversation is an answer like any other.
        if repeats or turns[0]["role"] == "assistant" or response is given:
            after = turns[turns.index(asked[-1]) + 1 :] if repeats else turns
            sample.messages, sample.prompt = asked + after, None
            if sample.reasoning and after[-1]["role"] == "assistant":
                after[-1].setdefault("reasoning_content", sample.reasoning)
            return
    sample.response = read_text(given, "the response")
    if sample.reasoning:
        sample.format = "reasoning"
