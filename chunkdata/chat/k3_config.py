"""A row's `generation_config`, checked and turned into arguments for Kimi-K3's tokenizer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from chunkdata.chat.shapes.values import present
from chunkdata.errors import BadSample

_EFFORTS = ("low", "high", "max")
_THINKING_KEYS = ("thinking", "thinking_effort", "reasoning_effort")


class K3Config(NamedTuple):
    thinking: dict[str, Any]  # empty for the tokenizer's defaults
    # Groups of options that each add one system message, which governs one answer.
    directives: list[dict[str, Any]]
    image_prompts: list[str] | None

    @property
    def thinks(self) -> bool:
        return bool(self.thinking.get("thinking", True))


def read_config(config: Mapping[str, Any] | None, defaults: Mapping[str, Any]) -> K3Config:
    """Sampling settings such as `temperature` change no ids, and are passed over."""
    given = present(config or {})
    if given.keys() & _THINKING_KEYS:
        defaults = {key: value for key, value in defaults.items() if key not in _THINKING_KEYS}
    given = present(defaults) | given
    if given.pop("preserve_thinking", True) is not True:
        raise _bad("turns preserve_thinking off, but Kimi-K3 trains with earlier reasoning kept")
    for key in given:
        if key not in _THINKING_KEYS and ("think" in key or "reason" in key):
            raise _bad(f"has {key!r}, but Kimi-K3 knows only {', '.join(_THINKING_KEYS)}")
    prompts = given.get("image_prompts")
    if prompts is not None and not (
        isinstance(prompts, list) and all(isinstance(prompt, str) for prompt in prompts)
    ):
        raise _bad("has image_prompts that are not a list of strings")
    return K3Config(_thinking(given), _directives(given), prompts)


def _thinking(given: dict[str, Any]) -> dict[str, Any]:
    if not given.keys() & _THINKING_KEYS:
        # Not thinking_effort=None, which would remove the system message that serving adds.
        return {}
    thinking, effort = given.get("thinking", True), given.get("thinking_effort")
    if not isinstance(thinking, bool):
        raise _bad(f"has thinking={thinking!r}, which is neither true nor false")
    if thinking and effort not in _EFFORTS:
        raise _bad(
            f"has thinking on, so thinking_effort must be one of {', '.join(_EFFORTS)}, "
            f"not {effort!r}"
        )
    if not thinking and effort is not None:
        raise _bad(f"has thinking off, so thinking_effort must be null, not {effort!r}")
    expected = effort or "none"
    if (found := given.get("reasoning_effort", expected)) != expected:
        raise _bad(f"has reasoning_effort={found!r}, but its thinking settings mean {expected!r}")
    return {"thinking": thinking, "thinking_effort": effort}


def _directives(given: dict[str, Any]) -> list[dict[str, Any]]:
    directives = []
    if given.get("tool_choice", "auto") != "auto":
        directives.append({"tool_choice": given["tool_choice"]})
    response = {key: given[key] for key in given if key in ("response_format", "response_schema")}
    form = response.get("response_format", "text")
    fields = form if isinstance(form, Mapping) else {"type": form}
    has_schema = "response_schema" in response or fields.get("json_schema") is not None
    if has_schema != (fields.get("type") == "json_schema"):
        raise _bad('must have a schema if, and only if, its response_format is "json_schema"')
    if fields.get("type") != "text":
        directives.append(response)
    return directives


def _bad(cause: str) -> BadSample:
    return BadSample(f"generation_config {cause}. Correct it.", "bad_generation_config")
