"""Messages as people save them, brought into the one shape that renderers take.

Each key is taken out of a message as it is understood. What remains goes to `Unread`.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from chunkdata.chat.shapes.tools import list_calls, read_call, untagged_calls
from chunkdata.chat.shapes.training import DETAIL_KEYS, TRAINING_KEYS, verdict_of, weight_of
from chunkdata.chat.shapes.values import (
    maybe_parsed,
    parsed,
    present,
    printed_by_python,
    read_text,
    take,
    unexpected,
    without_nulls,
)
from chunkdata.errors import BadSample

Message = dict[str, Any]
Roles = tuple[str, ...]
PlainChat = tuple[Roles, list[str]]
Unread = dict[str, list[Any]]  # the keys of messages that were not used, with their values


def _by_name(**names: tuple[str, ...]) -> dict[str, str]:
    return {name: meaning for meaning, group in names.items() for name in group}


_CALL_ROLES = ("function_call", "tool_call")
_ROLES = _by_name(
    system=("system",),
    developer=("developer",),
    user=("user", "human", "prompter"),
    assistant=("assistant", "gpt", "chatgpt", "model", "bot", *_CALL_ROLES),
    tool=(
        *("tool", "observation", "function", "function_response", "tool_response", "ipython"),
        "environment",
    ),
)
_SPEAKING_ROLES = {name: role for name, role in _ROLES.items() if name not in _CALL_ROLES}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALL_KEYS = ("tool_calls", "function_call", "function_calls")
_SAYING_KEYS = frozenset({"content", "value", "parts", *_CALL_KEYS, *_REASONING_KEYS})
# Where some formats put what a message says, in place of its content.
_LOST_KEYS = ("refusal", "audio", "text")
# One object for a question and its answer.
_ASKING_KEYS = ("human", "user", "input", "question", "query", "prompt", "instruction")
_ANSWERING_KEYS = ("assistant", "gpt", "bot", "output", "answer", "response")
_KEYS = _SAYING_KEYS.union(
    ("role", "from", "name", "tool_call_id", "tools", "system"),
    *(TRAINING_KEYS, DETAIL_KEYS, _ASKING_KEYS, _ANSWERING_KEYS),
)
_SPELLINGS = {key.replace("_", ""): key for key in _KEYS}  # for "Role" and "toolCalls"
IMAGE_TYPES = ("image", "image_url", "input_image")
# A part is known by its type. Bedrock's and Gemini's have none, and are known by their key.
_PARTS = _by_name(
    text=("text", "input_text", "output_text"),
    json=("json",),
    reasoning=(*_REASONING_KEYS, "reasoningContent"),
    call=(*_CALL_ROLES, "tool_use", "toolUse", "functionCall"),
    result=("tool_result", "toolResult", "functionResponse", "function_response"),
    media=(
        *IMAGE_TYPES,
        *("audio", "input_audio", "video", "video_url"),
        *("document", "file", "input_file", "inlineData", "inline_data", "fileData", "file_data"),
    ),
    unread=("redacted_thinking", "cachePoint"),
)
_OPENS_OBJECT = re.compile(r"\s*(\[\s*)?\{")
# LLaMA-Factory's form of a call: reasoning first.
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_PRINTED_ROLE = re.compile(rf"'(role|from)': '({'|'.join(_ROLES)})'")


def read_messages(value: Any, unread: Unread) -> list[Message]:
    """An assistant's message has a "weight" if that is not 1. With 0, it is not trained."""
    if type(value) is not list:
        value = parsed(value, "the conversation")
        if not isinstance(value, list | tuple):
            raise unexpected("the conversation", "a list of messages", value)
    messages: list[Message] = []
    for raw in value:
        # Nearly all messages are just a role and a text.
        if type(raw) is dict and len(raw) == 2:
            role, content = raw.get("role"), raw.get("content")
            if role is None:
                role, content = raw.get("from"), raw.get("value")
            if type(content) is type(role) is str and role in _SPEAKING_ROLES:
                messages.append({"role": _SPEAKING_ROLES[role], "content": content})
                continue
        for each in _with_roles(raw):
            _append(messages, each, value, unread)
    return messages


def is_trained(message: Message) -> bool:
    """For a message of the assistant."""
    return message.get("weight") != 0


def read_plain(value: Any) -> PlainChat | None:
    """The roles and texts of `read_messages(value)`, if it holds no more and no text is blank."""
    if type(value) is not list or not value or type(value[0]) is not dict:
        return None
    role_key, text_key = ("from", "value") if "from" in value[0] else ("role", "content")
    roles, texts = [], []
    try:
        for raw in value:
            if type(raw) is not dict or len(raw) != 2:
                return None
            text = raw[text_key]
            if type(text) is not str or not text or text.isspace():
                return None
            roles.append(_SPEAKING_ROLES[raw[role_key]])
            texts.append(text)
    except (KeyError, TypeError):
        return None
    return tuple(roles), texts


def read_turns(value: Any, role: str, unread: Unread) -> list[Message]:
    """Messages from a list of them, from one, or from a bare text of this role."""
    if isinstance(value, str | int | float):
        return [{"role": role, "content": read_text(value, f"the {role}'s text")}]
    return read_messages([value] if isinstance(value, Mapping) else value, unread)


def is_messages(value: Any) -> bool:
    if value is None or type(value) is str:
        return False
    if isinstance(value, list | tuple | np.ndarray):
        return len(value) > 0 and isinstance(value[0], Mapping)
    return isinstance(value, Mapping)


def unquoted(value: Any, what: str, last_role: str | None = None) -> Any:
    """The messages that a text spells in JSON. Any other value stays as it is, other JSON too."""
    if not isinstance(value, str) or not _OPENS_OBJECT.match(value):
        return value
    found = maybe_parsed(value)
    if isinstance(found, str):
        says = "'content': " in value or "'value': " in value
        if says and value.rstrip().endswith(("]", "}")) and _PRINTED_ROLE.search(value):
            raise printed_by_python(what)
        return value
    found = found if isinstance(found, list) else [found]
    roles = [
        _ROLES.get(str(each.get("role") or each.get("from")).lower())
        if isinstance(each, dict) and not _SAYING_KEYS.isdisjoint(each)
        else None
        for each in found
    ]
    return found if all(roles) and last_role in (None, roles[-1]) else value


def _with_roles(raw: Any) -> list[Mapping[str, Any]]:
    """The messages that one entry of a conversation stands for."""
    raw = maybe_parsed(raw) if isinstance(raw, str) else raw
    if isinstance(raw, list | tuple | np.ndarray) and len(raw) == 2:
        return [{"role": "user", "content": raw[0]}, {"role": "assistant", "content": raw[1]}]
    if not isinstance(raw, Mapping):
        raise unexpected("a message", "an object with role and content", raw)
    if not _KEYS.issuperset(raw):
        raw = dict(raw)
        for key in present(raw):
            own = _SPELLINGS.get(str(key).lower().replace("_", ""))
            if own and raw.get(own) is None:
                raw[own] = raw.pop(key)
    if raw.get("role") or raw.get("from"):
        return [raw]
    given = present(raw)
    if "parts" in given:
        return [given | {"role": "user"}]
    if given.get("type") == "function_call":
        return [{"role": "function_call", "content": given | {"id": given.get("call_id")}}]
    if given.get("type") == "function_call_output":
        result = {"content": given.get("output"), "tool_call_id": given.get("call_id")}
        return [{"role": "tool", **result}]
    turns = []
    for role, keys in (("user", _ASKING_KEYS), ("assistant", _ANSWERING_KEYS)):
        said = [given.pop(key) for key in keys if key in given]
        if len(said) > 1:
            raise unexpected("a turn", "one question and one answer", raw)
        turns += [{"role": role, "content": text} for text in said]
    if not turns:
        return [raw]
    system = [{"role": "system", "content": text} for text in [given.pop("system", "")] if text]
    return [*system, *turns[:-1], given | turns[-1]]


@dataclass
class _Said:
    """What a message holds beside its content."""

    reasoning: list[Any]
    calls: list[Any]
    results: list[Message] = field(default_factory=list)
    trained: set[bool] = field(default_factory=set)  # what its parts say of themselves


def _append(messages: list[Message], raw: Mapping[str, Any], siblings: Any, unread: Unread) -> None:
    given = present(raw)
    name = given.get("role", given.get("from"))
    name = name.lower() if isinstance(name, str) else name
    if not isinstance(name, str) or name not in _ROLES:
        raise BadSample(
            f"a message with the keys {list(given)} has the unknown role {name!r}. "
            "Rename it to system, user, assistant or tool with a transform.",
            "unknown_role",
        )
    if _SAYING_KEYS.isdisjoint(raw):
        raise unexpected("a message", "an object with role and content", raw)
    role = _ROLES[name]
    take(given, "role", "from")
    content, said = _read_content(given, name, unread)
    if (said.reasoning or said.calls) and role != "assistant":
        raise unexpected("the role of a message with reasoning or tool calls", "assistant", name)
    if said.results and role == "assistant":
        raise unexpected("the role of a message with a tool's result", "user or tool", name)

    message: Message = {"role": role, "content": content}
    if said.reasoning:
        if not all(isinstance(part, str) for part in said.reasoning):
            raise unexpected("reasoning", "text", said.reasoning[0])
        message["reasoning_content"] = "".join(said.reasoning)
    if said.calls:
        # Arrow gives each object the keys of all others. Only then is a null argument not meant.
        padded = all(isinstance(each, Mapping) and "tool_calls" in each for each in siblings)
        message["tool_calls"] = [read_call(call, padded) for call in said.calls]
    for key in ("name", "tool_call_id"):
        if value := given.pop(key, None):
            message[key] = value
    if role == "assistant" and (weight := weight_of(given, content, said.trained)) != 1:
        message["weight"] = weight
    for key, value in given.items():
        unread.setdefault(key, []).append(value)

    for result in said.results:
        _append(messages, result, siblings, unread)
    last = messages[-1] if messages else {}
    alike = last.get("role") == role and last.get("weight") == message.get("weight")
    if name in _CALL_ROLES and said.calls and alike and not said.reasoning and not content:
        # ShareGPT has no other way to put text and calls, or several calls, in one turn.
        last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
    elif content or not said.results:
        messages.append(message)


def _read_content(given: dict[str, Any], name: str, unread: Unread) -> tuple[Any, _Said]:
    """Takes what a message says out of `given`. `name` is what it calls its role."""
    key = "content" if "content" in given else "value"
    content = given.pop(key, "")
    if isinstance(content, str) and not content and given.get("parts"):
        key, content = "parts", parsed(given.pop("parts"), "a message's parts")
    what = "a message's 'function_calls'" if given.get("function_calls") else "a tool call"
    calls = list_calls(take(given, *_CALL_KEYS) or [], what)
    said = _Said([text] if (text := take(given, *_REASONING_KEYS)) else [], calls)
    is_empty = isinstance(content, str) and not content and not calls
    if is_empty and (lost := [key for key in _LOST_KEYS if given.get(key)]):
        raise BadSample(
            f"a message has no content, but something under {lost[0]!r}, which would be lost. "
            "Move it to content or tool_calls with a transform."
        )
    is_parts, is_result = isinstance(content, list | tuple), _ROLES[name] == "tool"
    if name in _CALL_ROLES and not calls:
        if isinstance(content, str) and (thought := _THOUGHT.match(content)):
            said.reasoning += [thought[1].strip()] if thought[1].strip() else []
            content = content[thought.end() :]
        content, said.calls = "", untagged_calls(content)
    elif is_parts and (not is_result or key == "parts" or _typed(content)):
        content = _read_parts(content, said, unread)
    elif not isinstance(content, str):
        if not is_result and not isinstance(content, int | float):
            raise unexpected("a message's content", "text or a list of typed parts", content)
        content = json.dumps(content, ensure_ascii=False, default=str)
    return content, said


def _typed(parts: Any) -> bool:
    """Tells typed parts from a tool's result that happens to be a list."""
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in parts]
    # A search may well find things of the type "file" or "document".
    known = (_PARTS.get(str(kind)) for kind in kinds if kind not in ("file", "document"))
    return sum(sort in ("text", "media", "result") for sort in known) == len(parts) > 0


def _read_parts(parts: Any, said: _Said, unread: Unread) -> str | list[Any]:
    """The content. All else that the parts hold is added to `said`."""
    kept = []
    for raw in parts:
        if not isinstance(raw, str | Mapping):
            raise unexpected("a part of a message", "an object with a type", raw)
        part = {"text": raw} if isinstance(raw, str) else present(raw)
        if len(part) < len(raw) and not isinstance(raw, str):  # so Arrow has padded it
            part = without_nulls(part)
        kind = str(part.get("type") or next((key for key in part if key in _PARTS), None))
        sort = "reasoning" if part.get("thought") is True else _PARTS.get(kind)
        value = next((part[key] for key in ("text", "value", "content", kind) if key in part), None)
        if sort == "json":
            sort, value = "text", json.dumps(value, ensure_ascii=False, default=str)
        if sort == "text" and isinstance(value, str):
            kept.append({"type": "text", "text": value})
        elif sort == "media":
            kept.append({"type": kind} | without_nulls(part))
        elif sort == "reasoning":
            inner = value.get("reasoningText") if isinstance(value, dict) else None
            said.reasoning.append(inner.get("text") if isinstance(inner, dict) else value)
        elif sort == "call":
            said.calls.append(part if value is None else value)
        elif sort == "result" and isinstance(body := part.get(kind, part), Mapping):
            said.results.append(_result(present(body)))
        elif sort == "unread":
            unread.setdefault(kind, []).append(part)
            continue
        else:
            raise unexpected("a part of a message", "text, reasoning, a tool call or media", raw)
        said.trained.add(verdict_of(part))
    if any(part["type"] != "text" for part in kept):
        return kept
    return "".join(part["text"] for part in kept)


def _result(body: dict[str, Any]) -> Message:
    """A tool's result as the message of its own that templates expect."""
    body.pop("type", None)
    identifier = take(body, "tool_use_id", "toolUseId", "tool_call_id", "id")
    content = body.pop("content" if "content" in body else "response", "")
    key = "parts" if is_messages(content) and isinstance(content, list) else "content"
    return body | {"role": "tool", key: content, "tool_call_id": identifier}
