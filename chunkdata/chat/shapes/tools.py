"""Tools and their calls as people save them, brought into the one shape that renderers take."""

import re
from collections.abc import Mapping
from typing import Any

from chunkdata.chat.shapes.values import parsed, unexpected, without_nulls

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_WRAPPERS = ("toolSpec", "functionDeclarations", "function_declarations")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema")
# LLaMA-Factory may put each call between tags.
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)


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
        if not tool.keys().isdisjoint(_WRAPPERS):
            wrapper = next(key for key in _WRAPPERS if key in tool)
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
    if not isinstance(value, dict):
        return False
    for key, item in value.items():
        if item is None and key not in ("default", "const"):
            return True
        if isinstance(item, dict) and _has_schema_nulls(item):
            return True
    return False


def list_calls(calls: Any, what: str = "a tool call") -> list[Any]:
    """Always a new list, with calls that were JSON text still text."""
    value = parsed(calls, what)
    return list(value) if isinstance(value, list | tuple) else [calls]


def untagged_calls(value: Any) -> list[Any]:
    is_tagged = isinstance(value, str) and value and not _TAGGED_CALL.sub("", value)
    parts = _TAGGED_CALL.findall(value) if is_tagged else [value]
    return [call for part in parts for call in list_calls(part)]


def restore_integers(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    """An argument that its tool declares an integer is one, though a table has made it a float."""
    functions = [each for tool in tools if isinstance(each := tool.get("function"), dict)]
    for function in (call["function"] for each in messages for call in each.get("tool_calls", ())):
        for declared in (each for each in functions if each.get("name") == function["name"]):
            function["arguments"] = _as_declared(function["arguments"], declared.get("parameters"))


def _as_declared(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict) and isinstance(known := schema.get("properties"), dict):
        return {key: _as_declared(item, known.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_declared(item, schema.get("items")) for item in value]
    if isinstance(value, float) and value.is_integer():
        kinds = str([schema.get(key) for key in ("type", "anyOf", "oneOf")]).lower()
        return int(value) if re.search("'int(eger)?'", kinds) and "'number'" not in kinds else value
    return value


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
