"""Recognising the shape of a row, by the fields that it has."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from chunkdata.chat.shapes.fields import (
    REFERENCE_FIELDS,
    REQUEST_OPTIONS,
    REWARD_ANSWER,
    WEIGHT_FIELDS,
    Columns,
    FieldFinder,
    Fields,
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
from chunkdata.chat.shapes.sample import MASK_NAMES, Sample, read_tokenized
from chunkdata.chat.shapes.tools import read_tools, restore_integers
from chunkdata.chat.shapes.values import (
    maybe_parsed,
    parsed,
    read_flag,
    read_text,
    read_weight,
    texts_in,
    unexpected,
)
from chunkdata.errors import BadSample, Doubtful

# In these, a label that is false marks a bad answer. Elsewhere it may be a class.
_KTO_SHAPES = ("prompt_completion", "messages", "sharegpt")
_VERDICTS = ("kto_tag", "label")
_SYSTEM_BLOCKS = re.compile(r'\s*(\{\s*"parts":|\[\s*\{\s*("text":|"type":\s*"text"))')
_PLACEHOLDER = re.compile(r"<\|?(image|img|video|audio)[\w ]{0,12}\|?>", re.IGNORECASE)


def as_sample(row: Any, *, columns: Columns | None = None) -> Sample:
    """Recognise a row's shape. `columns` maps fields to the row's own names for them."""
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
        carried = {*carried} - {*_VERDICTS * takes_verdicts}
        self.finder = FieldFinder(self.columns, carried, takes_images)

    def read(self, row: Any) -> tuple[Sample, Fields]:
        """The sample, and the fields that did not go into it."""
        if type(row) is not dict:
            if isinstance(row, Sample):
                return _checked(row)
            row = _as_mapping(row)
        fields = self.finder.find(row)
        for field, read in _SHAPES:
            if field in fields and (sample := read(fields)):
                break
        else:
            present = [key for key in row if row[key] is not None]
            raise BadSample(
                f"a row with the fields {present} has no known shape"
                f"{f' under columns={self.columns}' if self.columns else ''}. Name its fields, as "
                'in columns={"prompt": "my_question", "response": "my_answer"}.',
                "unknown_shape",
            )
        if sample.text is None and sample.input_ids is None and fields:
            _complete(sample, fields, "response" in self.finder.named)
        sample.answer, sample.labels = fields.pop("answer", None), fields.pop("labels", None)
        if fields or fields.unread:
            if self._takes_verdicts:
                _add_verdict(sample, fields)
            _refuse_marked(sample, fields)
            _refuse_media(sample, fields)
            _add_documents(sample, fields, self.columns.get("documents", "") is not None)
            _add_extras(sample, fields)
        return sample, fields


def _as_mapping(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    if isinstance(row, str):
        return {"text": row}
    if isinstance(row, list | tuple) and row and isinstance(row[0], Mapping):
        return {"messages": row}
    if isinstance(row, list | tuple | np.ndarray | torch.Tensor):
        return {"input_ids": row}
    raise BadSample(
        f"expected a row of named fields, but found {repr(row)[:60]}. Map it with a transform.",
        "unknown_shape",
    )


def _checked(sample: Sample) -> tuple[Sample, Fields]:
    """A sample that the user has made may hold messages, tools and ids in any shape."""
    sample, rest = dataclasses.replace(sample, tools=read_tools(sample.tools)), Fields()
    for field in ("text", "prompt", "response", "reasoning"):
        setattr(sample, field, read_text(getattr(sample, field), field))
    for field in ("chosen", "rejected"):
        if (side := getattr(sample, field)) is not None:
            setattr(sample, field, read_turns(side, "assistant", rest.unread))
    if sample.messages is not None:
        sample.messages = read_messages(sample.messages, rest.unread)
    if sample.input_ids is not None:
        arrays = {name: getattr(sample, name) for name in ("input_ids", "loss_mask", "token_types")}
        read, *_ = read_tokenized({name: a for name, a in arrays.items() if a is not None})
        sample = dataclasses.replace(sample, **{name: getattr(read, name) for name in arrays})
    _refuse_media(sample, rest)
    _add_message_tools(sample, rest)
    return sample, rest


def _tokenized(fields: Fields) -> Sample | None:
    has_labels = isinstance(fields.get("labels"), list | tuple | np.ndarray | torch.Tensor)
    is_masked = has_labels or not fields.keys().isdisjoint(MASK_NAMES)
    if not is_masked and fields.keys() & {"messages", "prompt"}:
        return None
    ids = fields["input_ids"]
    sample, fields.real, fields.starts = read_tokenized(fields)
    fields.stored = len(ids)
    return sample


def _messages(fields: Fields) -> Sample:
    raw = fields.pop("messages")
    raw = raw if type(raw) is list else parsed(raw, "the conversation")
    messages = read_messages(raw, fields.unread)
    # A prompt beside them is usually a copy. If not, they may be the history before that prompt.
    if "response" in fields and "prompt" in fields:
        said = (message["content"] for message in messages)
        if all(differ(fields["prompt"], text) for text in said if text):
            raise would_be_lost(fields.names["prompt"], fields.names["messages"])
    is_sharegpt = raw and isinstance(raw[0], (dict, Mapping)) and "from" in raw[0]
    return Sample(messages=messages, format="sharegpt" if is_sharegpt else "messages")


def _prompt(fields: Fields) -> Sample:
    name = fields.names.get("prompt", "").lower()
    asked = unquoted(fields.pop("prompt" if name else "input"), "the prompt")
    if is_messages(asked):
        return Sample(messages=read_turns(asked, "user", fields.unread), format="prompt_completion")
    prompt = read_text(asked, "the prompt" if name else repr(fields.names["input"]))
    if "input" in fields:
        extra = read_text(fields.pop("input"), repr(fields.names["input"])) or ""
        # A field called "prompt" is often made from the others.
        if name != "prompt" or extra not in (prompt or ""):
            prompt = f"{prompt}\n\n{extra}" if prompt else extra
    if name == "instruction":
        shape = "alpaca"
    elif name in ("question", "problem"):
        shape = "question_answer"
    elif fields.names.get("response", "").lower() == "completion":
        shape = "prompt_completion"
    else:
        shape = "prompt_response"
    history = read_messages(fields.pop("history"), fields.unread) if "history" in fields else None
    return Sample(prompt=prompt, messages=history, format=shape)


def _request(fields: Fields) -> Sample | None:
    """OpenAI's pairs have a whole request as their input."""
    request = maybe_parsed(fields["input"]) if "chosen" in fields else None
    if not isinstance(request, Mapping) or not is_messages(request.get("messages")):
        return None
    del fields["input"]
    fields.unread["tools"] = [request.get("tools")]
    return Sample(messages=read_messages(request["messages"], fields.unread))


def _input(fields: Fields) -> Sample | None:
    return _prompt(fields) if "response" in fields or "text" not in fields else None


def _sides(fields: Fields) -> Sample | None:
    return Sample(messages=[]) if "rejected" in fields else None


def _text(fields: Fields) -> Sample:
    if differ(fields["text"], fields.get("response")):
        raise would_be_lost(fields.names["response"], fields.names["text"])
    return Sample(text=read_text(fields.pop("text"), "text"), format="text")


def _contents(fields: Fields) -> Sample | None:
    if not is_messages(maybe_parsed(fields["contents"])):
        return None
    fields.names["messages"] = fields.names["contents"]
    return Sample(messages=read_messages(fields.pop("contents"), fields.unread), format="messages")


# A row has the first of these shapes whose field it has, and whose reader does not pass.
_SHAPES: tuple[tuple[str, Callable[[Fields], Sample | None]], ...] = (
    ("input_ids", _tokenized),
    ("messages", _messages),
    ("prompt", _prompt),
    ("input", _request),
    ("input", _input),
    ("chosen", _sides),
    ("text", _text),
    ("contents", _contents),
)


def _complete(sample: Sample, fields: Fields, wants_response: bool) -> None:
    """Adds what comes before the messages or the prompt, and the answers that come after."""
    messages, names = sample.messages, fields.names
    if "system" in fields and not (messages and messages[0]["role"] in ("system", "developer")):
        sample.messages = _read_system(fields) + (messages or [])
    if "chosen" in fields and "rejected" in fields:
        add_pair(sample, fields.unread, fields.pop("chosen"), fields.pop("rejected"))
        return
    if sample.prompt is not None or not messages or messages[-1]["role"] != "assistant":
        _add_response(sample, fields, wants_response)
    elif "response" in fields and (wants_response or "messages" not in names):
        beside = names.get("messages") or names.get("prompt") or names["input"]
        raise would_be_lost(names["response"], beside)
    if "rejected" in fields and sample.is_answered and _is_side(fields["rejected"]):
        add_rejected(sample, fields.unread, fields.pop("rejected"))


def _is_side(value: Any) -> bool:
    """A column called "rejected" may also be a flag."""
    return is_messages(value) or (
        isinstance(value, str) and value != "" and read_flag(value) is None
    )


def _read_system(fields: Fields) -> list[Message]:
    value = unquoted(fields.pop("system"), "system", "system")
    if isinstance(value, str) and _SYSTEM_BLOCKS.match(value):
        value = maybe_parsed(value)
    if not is_messages(value):
        return [{"role": "system", "content": read_text(value, "system")}]
    items = [value] if isinstance(value, Mapping) else list(value)
    if not items[0].keys() & {"role", "parts"}:
        items = [{"parts": items}]
    return read_messages([{**item, "role": "system"} for item in items], fields.unread)


def _add_response(sample: Sample, fields: Fields, is_named: bool) -> None:
    given = fields.pop("response", None)
    # An answer that is kept for a reward is there to grade against, and not to imitate.
    may_answer = given is None and not is_named and fields.names.get("answer") != REWARD_ANSWER
    if may_answer and isinstance(fields.get("answer"), str | int | float):
        given, fields.names["response"] = fields["answer"], fields.names["answer"]
    sample.reasoning = read_text(fields.pop("reasoning", None), "reasoning")
    if sample.format == "prompt_completion":
        # The row says which part is the target.
        for message in sample.messages or ():
            if message["role"] == "assistant" and given is not None:
                message["weight"] = 0
    response = unquoted(given, "the response", "assistant")
    if is_messages(response):
        asked, turns = sample.conversation(), read_turns(response, "assistant", fields.unread)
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


def _add_verdict(sample: Sample, fields: Fields) -> None:
    """Beside a kto_tag, or beside a pair, a label means something else."""
    given = {field: fields.pop(field) for field in _VERDICTS if field in fields}
    if given and not sample.chosen:
        field = next(iter(given))
        sample.desirable = read_flag(given[field])
        if sample.desirable is None:
            raise unexpected(fields.names[field], "true or false", given[field])


def _refuse_marked(sample: Sample, fields: Fields) -> None:
    """Refuses an answer that its row marks as bad."""
    for field in ("kto_tag", *WEIGHT_FIELDS, "label"):
        if field not in fields or (flag := read_flag(fields[field])) is None:
            continue
        is_kto = sample.format in _KTO_SHAPES and (fields[field] is False or sample.is_answered)
        if flag:
            del fields[field]
        elif field != "label" or is_kto:
            raise Doubtful(
                f"{fields.names[field]} is {str(fields[field]).lower()}, which marks this answer "
                "as one not to imitate. Drop such rows in a transform, or use Unpaired for KTO. "
                f'If it means something else, pass columns={{"{field}": None}}.',
                "undesirable",
            )


def _refuse_media(sample: Sample, fields: Fields) -> None:
    """Refuses a row whose text stands in for media that lie beside it."""
    keys = [key for key in fields.unread if key.rstrip("s") in ("image", "video", "audio")]
    names = [key for key in keys if any(fields.unread[key])]
    media = fields.get("media")
    media = maybe_parsed(media) if isinstance(media, str) else media
    if isinstance(media, list | tuple | np.ndarray) and all(each is None for each in media):
        del fields["media"]
    elif media is not None:
        said = [sample.text, sample.conversation(), sample.chosen]
        names += [fields.names["media"]] * any(map(_PLACEHOLDER.search, texts_in(said)))
    if names:
        raise Doubtful(
            f"this row has media in {names[0]!r}, and would be trained without them. Drop such "
            "rows in a transform, or give the media as parts of messages: images to a task that "
            "has the model's processor, and others to a renderer= that handles them.",
            "media",
        )


def _add_documents(sample: Sample, fields: Fields, are_wanted: bool) -> None:
    """A context is the input of a prompt. Where no prompt has taken it, it is a document."""
    documents, name = fields.pop("documents", None), fields.names.get("input", "")
    if name == fields.names.get("documents"):
        documents = fields.pop("input", None)
    elif name.lower() == "context" and not are_wanted:
        fields.pop("input", None)
    sample.documents = maybe_parsed(documents)


def _add_extras(sample: Sample, fields: Fields) -> None:
    sample.tools = read_tools(fields.pop("tools", None))
    _add_message_tools(sample, fields)
    for messages in (sample.messages, sample.chosen, sample.rejected) if sample.tools else ():
        restore_integers(messages or [], sample.tools or [])
    config = parsed(fields.pop("generation_config", None), "generation_config") or {}
    if not isinstance(config, Mapping):
        raise unexpected("generation_config", "an object", config)
    options = {name: fields.pop(name) for name in REQUEST_OPTIONS if name in fields}
    sample.generation_config = {**config, **options} or None
    if sample.rejected and "margin" in fields:
        with suppress(TypeError, ValueError, OverflowError):  # What stays is doubtful.
            if math.isfinite(float(fields["margin"])):
                sample.margin = float(fields.pop("margin"))
    if sample.rejected and not fields.keys().isdisjoint(REFERENCE_FIELDS):
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            chosen, rejected = (float(fields[field]) for field in REFERENCE_FIELDS)
            if math.isfinite(chosen + rejected) and max(chosen, rejected) <= 0:
                sample.reference_logps = chosen, rejected
                del fields["ref_chosen_logps"], fields["ref_rejected_logps"]
    for field in WEIGHT_FIELDS:
        if field in fields and (weight := read_weight(fields[field])):
            sample.weight = weight * (sample.weight or 1)
            del fields[field]


def _add_message_tools(sample: Sample, fields: Fields) -> None:
    """Some formats define the tools on the system message. Templates take them beside it."""
    for value in fields.unread.pop("tools", []) + fields.unread.pop("functions", []):
        known = sample.tools or []
        more = [tool for tool in read_tools(value or None) or () if tool not in known]
        sample.tools = known + more or None
