"""Messages and tools as people save them, brought into the one shape that renderers take."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from chunkdata.errors import BadSample

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "ipython": "tool",
}
_CALL_ROLES = ("function_call", "tool_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
# Where some formats put what a message says, in place of its content.
_UNREAD_KEYS = ("refusal", "function_calls", "audio", "parts", "text")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url")


def unexpected(what: str, wanted: str, found: Any) -> BadSample:
    return BadSample(
        f"{what} must be {wanted}, not {repr(found)[:80]}. "
        "Choose another field with columns=, or mend the row with a transform."
    )


def parsed(value: Any, what: str) -> Any:
    """Tables often hold nested values as JSON text, and pandas holds lists as arrays."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except ValueError as error:
        raise unexpected(what, f"valid JSON ({error})", value) from None


def read_messages(value: Any) -> list[Message]:
    """OpenAI's or ShareGPT's messages. Those that are not to be trained get `"weight": 0`."""
    if type(value) is not list:
        value = parsed(value, "the conversation")
        if not isinstance(value, list | tuple):
            raise unexpected("the conversation", "a list of messages", value)
    messages: list[Message] = []
    for raw in value:
        # Nearly all messages are just a role and a text.
        if type(raw) is dict and len(raw) == 2:
            role, content = raw.get("role") or raw.get("from"), raw.get("content", raw.get("value"))
            if type(content) is type(role) is str and role in _ROLES and role not in _CALL_ROLES:
                messages.append({"role": _ROLES[role], "content": content})
                continue
        _append(messages, raw, value)
    return messages


def is_messages(value: Any) -> bool:
    if isinstance(value, list | tuple | np.ndarray):
        return len(value) > 0 and isinstance(value[0], Mapping)
    return type(value) is not str and isinstance(value, Mapping)


def read_turns(value: Any, role: str) -> list[Message]:
    """Messages from a list of them, from one, or from a bare text of this role."""
    if isinstance(value, str | int | float):
        return [{"role": role, "content": read_text(value, f"the {role}'s text")}]
    return read_messages([value] if isinstance(value, Mapping) else value)


def read_text(value: Any, what: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int | float) and value == value:  # pandas writes NaN for a missing text
        return str(value)
    raise unexpected(what, "text", value)


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = parsed(value, "tools")
    tools = [tools] if isinstance(tools, Mapping) else tools or []
    if not isinstance(tools, list | tuple):
        raise unexpected("tools", "a list of function schemas", tools)
    schemas = []
    for raw in tools:
        tool = parsed(raw, "a tool")
        if not isinstance(tool, dict):
            raise unexpected("a tool", "a function schema", tool)
        if not isinstance(value, str) and not isinstance(raw, str) and _has_schema_nulls(tool):
            tool = _without_nulls(tool)
        if "name" in tool and tool.get("type", "function") == "function":
            tool = {"type": "function", "function": {k: tool[k] for k in tool if k != "type"}}
        schemas.append(tool)
    return schemas or None


def _append(messages: list[Message], raw: Any, siblings: Any) -> None:
    if not isinstance(raw, Mapping):
        raise unexpected("a message", "an object with role and content", raw)
    given = {key: value for key, value in raw.items() if value is not None}
    name = given.get("role", given.get("from"))
    role = _ROLES.get(name := name.lower()) if isinstance(name, str) else None
    if role is None:
        raise BadSample(
            f"a message with the keys {list(given)} has the unknown role {name!r}. "
            "Rename it to system, user, assistant or tool with a transform.",
            "unknown_role",
        )
    if not {"content", "value", "tool_calls", "function_call", *_REASONING_KEYS} & raw.keys():
        raise unexpected("a message", "an object with role and content", raw)
    content = given.get("content", given.get("value", ""))
    reasoning = [given[key] for key in _REASONING_KEYS if given.get(key)][:1]
    calls = _listed(given.get("tool_calls") or given.get("function_call") or [])
    is_empty = isinstance(content, str) and not content and not calls
    if is_empty and (unread := [key for key in _UNREAD_KEYS if given.get(key)]):
        raise BadSample(
            f"a message has no content, but something under {unread[0]!r}, which would be lost. "
            "Move it to content or tool_calls with a transform."
        )
    if name in _CALL_ROLES and not calls:
        content, calls = "", _listed(content)
    elif isinstance(content, list | tuple | np.ndarray) and (role != "tool" or _typed(content)):
        content = _read_parts(content, reasoning, calls)
    elif not isinstance(content, str):
        if role != "tool" and not isinstance(content, int | float):
            raise unexpected("a message's content", "text or a list of typed parts", content)
        content = json.dumps(content, ensure_ascii=False, default=str)
    if (reasoning or calls) and role != "assistant":
        raise unexpected("the role of a message with reasoning or tool calls", "assistant", name)

    message: Message = {"role": role, "content": content}
    if reasoning:
        if not all(isinstance(part, str) for part in reasoning):
            raise unexpected("reasoning", "text", reasoning[0])
        message["reasoning_content"] = "".join(reasoning)
    if calls:
        padded = _went_through_arrow(siblings)
        message["tool_calls"] = [_read_call(call, padded) for call in calls]
    message |= {key: given[key] for key in ("name", "tool_call_id") if given.get(key)}
    if role == "assistant" and not _is_trained(given):
        message["weight"] = 0
    last = messages[-1] if messages else {}
    alike = last.get("role") == role and last.get("weight") == message.get("weight")
    if name in _CALL_ROLES and calls and alike and not reasoning and not content:
        # ShareGPT has no other way to put text and calls, or several calls, in one turn.
        last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
    else:
        messages.append(message)


def _listed(calls: Any) -> list[Any]:
    """Always a new list, with calls that were JSON text still text."""
    value = parsed(calls, "a tool call")
    return list(value) if isinstance(value, list | tuple) else [calls]


def _typed(parts: Any) -> bool:
    """Tells typed parts from a tool's result that happens to be a list."""
    kinds = _TEXT_PARTS + _MEDIA_PARTS
    return len(parts) > 0 and all(isinstance(p, Mapping) and p.get("type") in kinds for p in parts)


def _read_parts(parts: Any, reasoning: list[Any], calls: list[Any]) -> str | list[Any]:
    """The content of typed parts. Their reasoning and calls are appended to the lists."""
    kept = []
    for raw in parts:
        part = {"type": "text", "text": raw} if isinstance(raw, str) else raw
        if not isinstance(part, Mapping):
            raise unexpected("a part of a message", "an object with a type", part)
        kind = part.get("type")
        values = (part.get(key) for key in ("text", "value", "content", str(kind)))
        value = next((each for each in values if each is not None), None)
        if kind in _TEXT_PARTS and isinstance(value, str):
            kept.append({"type": "text", "text": value})
        elif kind in _REASONING_KEYS:
            reasoning.append(value)
        elif kind in (*_CALL_ROLES, "tool_use"):
            calls.append(part if value is None else value)
        elif kind in _MEDIA_PARTS:
            kept.append(_without_nulls(dict(part)))
        else:
            raise unexpected("a part of a message", "text, reasoning, a tool call or media", raw)
    if any(part["type"] != "text" for part in kept):
        return kept
    return "".join(part["text"] for part in kept)


def _read_call(raw: Any, padded: bool) -> dict[str, Any]:
    call = parsed(raw, "a tool call")
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise unexpected("a tool call", "an object with name and arguments", raw)
    given: Any = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), {})
    if not given and any(value and isinstance(value, Mapping) for value in function.values()):
        raise unexpected("a tool call", "an object with name and arguments", raw)
    arguments = parsed(given, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise unexpected("a tool call's arguments", "an object", given)
    if padded and not isinstance(given, str) and not isinstance(raw, str):
        arguments = _without_nulls(arguments)
    result = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return result | {"id": call["id"]} if call.get("id") else result


def _is_trained(message: Mapping[str, Any]) -> bool:
    weight = next((message[key] for key in _WEIGHT_KEYS if key in message), 1)
    if weight not in (0, 1):
        raise unexpected("a message's weight", "0 or 1, since labels cannot hold others", weight)
    return bool(weight)


def _went_through_arrow(messages: Any) -> bool:
    """Arrow gives each object the keys of all others. Only then is a null argument not meant."""
    return all(isinstance(each, Mapping) and "tool_calls" in each for each in messages)


def _has_schema_nulls(value: Any) -> bool:
    """Whether a JSON schema has a null where only Arrow would put one."""
    return isinstance(value, dict) and any(
        key not in ("default", "const") if item is None else _has_schema_nulls(item)
        for key, item in value.items()
    )


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | np.ndarray):
        return [_without_nulls(item) for item in value]
    return value
