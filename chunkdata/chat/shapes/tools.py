"""Tool definitions and calls in any vendor's spelling, brought into OpenAI's."""

from collections.abc import Mapping
from typing import Any

from chunkdata.chat.shapes.values import parsed, unexpected, without_nulls

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_WRAPPERS = ("toolSpec", "functionDeclarations", "function_declarations")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema")


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = parsed(value, "tools")
    tools = [tools] if isinstance(tools, Mapping) else tools or []
    if not isinstance(tools, list | tuple):
        raise unexpected("tools", "a list of function schemas", tools)
    schemas: list[dict[str, Any]] = []
    for raw in tools:
        tool = parsed(raw, "a tool")
        if not isinstance(tool, dict):
            raise unexpected("a tool", "a function schema", tool)
        if not isinstance(value, str) and not isinstance(raw, str) and _has_schema_nulls(tool):
            tool = without_nulls(tool)
        if wrapper := next((key for key in _WRAPPERS if key in tool), None):
            schemas += read_tools(tool[wrapper]) or ()
        elif "name" in tool and tool.get("type", "function") == "function":
            schemas.append({"type": "function", "function": _function(tool)})
        else:
            schemas.append(tool)
    return schemas or None


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    function = {key: value for key, value in tool.items() if key != "type"}
    for key in _SCHEMA_KEYS:
        if isinstance(function.get(key), dict) and "parameters" not in function:
            schema = function.pop(key)
            function["parameters"] = schema.get("json", schema)
    return function


def _has_schema_nulls(value: Any) -> bool:
    """Whether a JSON schema has a null where only Arrow would put one."""
    return isinstance(value, dict) and any(
        key not in ("default", "const") if item is None else _has_schema_nulls(item)
        for key, item in value.items()
    )


def list_calls(calls: Any, what: str = "a tool call") -> list[Any]:
    """Always a new list, with calls that were JSON text still text."""
    value = parsed(calls, what)
    return list(value) if isinstance(value, list | tuple) else [calls]


def read_call(raw: Any, padded: bool) -> dict[str, Any]:
    """`padded` says that Arrow has given the arguments the keys of all other calls."""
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
        arguments = without_nulls(arguments)
    result = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    identifier = call.get("id") or call.get("toolUseId")
    return result | {"id": identifier} if identifier else result
