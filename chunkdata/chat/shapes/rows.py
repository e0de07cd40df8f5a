"""Recognising the shape of a row, by the fields that it has."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from chunkdata.chat.shapes.fields import REQUEST_OPTIONS, FieldFinder, differ, would_be_lost
from chunkdata.chat.shapes.messages import (
    Message,
    is_messages,
    parsed,
    read_messages,
    read_text,
    read_tools,
    read_turns,
    unexpected,
)
from chunkdata.chat.shapes.pairs import add_pair
from chunkdata.chat.shapes.sample import Sample
from chunkdata.chat.shapes.tokenized import read_tokenized
from chunkdata.errors import BadSample

# In these, a label that is false marks a bad answer. Elsewhere it may be a class.
_KTO_SHAPES = ("prompt_completion", "messages", "sharegpt")


def as_sample(row: Any, *, columns: Mapping[str, str] | None = None) -> Sample:
    """Recognise a row's shape. `columns` maps fields to the row's own names for them."""
    return Shapes(columns).read(row)


class Shapes:
    """Reads many rows as `as_sample` does."""

    def __init__(self, columns: Mapping[str, str] | None = None) -> None:
        self.columns = dict(columns or {})
        self._finder = FieldFinder(self.columns)

    @property
    def column_names(self) -> frozenset[str]:
        return frozenset(name for name, _ in self._finder.names)

    def read(self, row: Any) -> Sample:
        if type(row) is not dict:
            if isinstance(row, Sample):
                return _checked(row)
            row = _as_mapping(row)
        fields, names = self._finder.find(row)
        sample = _recognise(fields, names, "response" in self.columns)
        if sample is None:
            present = [key for key in row if row[key] is not None]
            raise BadSample(
                f"a row with the fields {present} has no known shape"
                f"{f' under columns={self.columns}' if self.columns else ''}. Name its fields, as "
                'in columns={"prompt": "my_question", "response": "my_answer"}.',
                "unknown_shape",
            )
        if fields.get("label") is False and sample.format in _KTO_SHAPES:
            raise BadSample(
                "label is false, which marks this answer as one not to imitate. "
                "Drop such rows, or their label, in a transform.",
                "undesirable",
            )
        if "tools" in fields:
            sample.tools = read_tools(fields["tools"])
        if not fields.keys().isdisjoint(("generation_config", *REQUEST_OPTIONS)):
            sample.generation_config = _read_config(fields)
        sample.answer, sample.labels = fields.get("answer"), fields.get("labels")
        return sample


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


def _checked(sample: Sample) -> Sample:
    """A sample that the user has made may hold messages, tools and ids in any shape."""
    sample = dataclasses.replace(sample, tools=read_tools(sample.tools))
    for field in ("text", "prompt", "response", "reasoning"):
        setattr(sample, field, read_text(getattr(sample, field), field))
    for field in ("chosen", "rejected"):
        if (side := getattr(sample, field)) is not None:
            setattr(sample, field, read_turns(side, "assistant"))
    if sample.messages is not None:
        sample.messages = read_messages(sample.messages)
    if sample.input_ids is not None:
        arrays = {name: getattr(sample, name) for name in ("input_ids", "loss_mask", "token_types")}
        read = read_tokenized({name: a for name, a in arrays.items() if a is not None})
        sample = dataclasses.replace(sample, **{name: getattr(read, name) for name in arrays})
    return sample


def _recognise(
    fields: dict[str, Any], names: dict[str, str], wants_response: bool
) -> Sample | None:
    if "input_ids" in fields:
        tokenized = read_tokenized(fields)
        if tokenized.loss_mask is not None or not fields.keys() & {"messages", "prompt"}:
            return tokenized
    if "messages" in fields:
        sample = _read_conversation(fields, "messages")
        if "response" in fields and "prompt" in fields:
            # Usually a copy. If not, the messages may be the history before this prompt.
            said = (message["content"] for message in sample.messages or ())
            if all(differ(fields["prompt"], text) for text in said if text):
                raise would_be_lost(names["prompt"], names["messages"])
    elif "prompt" in fields and is_messages(fields["prompt"]):
        sample = _read_conversation(fields, "prompt")
    elif "prompt" in fields or (
        "input" in fields and ("response" in fields or "text" not in fields)
    ):
        sample = _read_prompt(fields, names)
    elif "chosen" in fields and "rejected" in fields:
        sample = Sample(messages=[])
    elif "text" in fields:
        if differ(fields["text"], fields.get("response")):
            raise would_be_lost(names["response"], names["text"])
        return Sample(text=read_text(fields["text"], "text"), format="text")
    else:
        return None
    messages = sample.messages
    if "system" in fields and not (messages and messages[0]["role"] in ("system", "developer")):
        system = {"role": "system", "content": read_text(fields["system"], "system")}
        sample.messages = [system, *(messages or ())]
    if "chosen" in fields and "rejected" in fields:
        add_pair(sample, fields["chosen"], fields["rejected"])
    elif sample.prompt is not None or not messages or messages[-1]["role"] != "assistant":
        _add_response(sample, fields, wants_response)
    elif "response" in fields and (wants_response or "messages" not in fields):
        raise would_be_lost(names["response"], names.get("messages") or names["prompt"])
    return sample


def _read_conversation(fields: dict[str, Any], field: str) -> Sample:
    raw = fields[field]
    if field == "prompt":
        return Sample(messages=read_turns(raw, "user"), format="prompt_completion")
    messages = read_messages(raw := parsed(raw, "the conversation"))
    return Sample(messages=messages, format="sharegpt" if raw and "from" in raw[0] else "messages")


def _read_prompt(fields: dict[str, Any], names: dict[str, str]) -> Sample:
    name = names.get("prompt", "").lower()
    prompt = read_text(fields.get("prompt"), "the prompt")
    if "input" in fields:
        extra = read_text(fields["input"], repr(names["input"])) or ""
        # A field called "prompt" is often made from the others.
        if name != "prompt" or extra not in (prompt or ""):
            prompt = f"{prompt}\n\n{extra}" if prompt else extra
    if name == "instruction":
        shape = "alpaca"
    elif name in ("question", "problem"):
        shape = "question_answer"
    elif names.get("response", "").lower() == "completion":
        shape = "prompt_completion"
    else:
        shape = "prompt_response"
    history = _read_history(fields["history"]) if "history" in fields else None
    return Sample(prompt=prompt, messages=history, format=shape)


def _read_history(value: Any) -> list[Message]:
    history = parsed(value, "history")
    if not isinstance(history, list | tuple) or is_messages(history):
        return read_messages(history)
    messages = []
    for pair in history:
        if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
            raise unexpected("history", "a list of [prompt, response] pairs", value)
        messages += [
            {"role": "user", "content": pair[0]},
            {"role": "assistant", "content": pair[1]},
        ]
    return read_messages(messages)


def _add_response(sample: Sample, fields: dict[str, Any], is_named: bool) -> None:
    response = fields.get("response")
    if response is None and not is_named and isinstance(fields.get("answer"), str | int | float):
        response = fields["answer"]
    sample.reasoning = read_text(fields.get("reasoning"), "reasoning")
    if sample.format == "prompt_completion":
        # The row says which part is the target.
        for message in sample.messages or ():
            if message["role"] == "assistant" and response is not None:
                message["weight"] = 0
    if is_messages(response):
        sample.messages = sample.conversation() + read_turns(response, "assistant")
        sample.prompt = None
        if sample.reasoning and sample.messages[-1]["role"] == "assistant":
            sample.messages[-1].setdefault("reasoning_content", sample.reasoning)
    else:
        sample.response = read_text(response, "the response")
        if sample.reasoning:
            sample.format = "reasoning"


def _read_config(fields: dict[str, Any]) -> dict[str, Any] | None:
    config = parsed(fields.get("generation_config"), "generation_config") or {}
    if not isinstance(config, Mapping):
        raise unexpected("generation_config", "an object", config)
    return {**config, **{name: fields[name] for name in REQUEST_OPTIONS if name in fields}} or None
