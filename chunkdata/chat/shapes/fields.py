"""From the names in a row to the fields that they stand for."""

from collections.abc import Mapping
from typing import Any

from chunkdata.chat.shapes.tokenized import MASK_NAMES
from chunkdata.errors import BadSample

# Logged requests have these beside their messages.
REQUEST_OPTIONS = ("tool_choice", "response_format")
# For each field, the names that it goes by. Where a row has several, the first counts.
_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "problem", "query"),
    "input": ("input", "context"),
    "response": ("response", "completion", "output", "solution"),
    "answer": ("answer", "ground_truth"),
    "reasoning": ("reasoning", "reasoning_content", "thinking", "rationale", "complex_cot"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chosen": ("chosen_messages", "chosen", "chosen_response"),
    "rejected": ("rejected_messages", "rejected", "rejected_response"),
    "generation_config": ("generation_config", "chat_template_kwargs"),
    "labels": ("labels",),
    "label": ("label",),
    "text": ("text",),
    **{name: (name,) for name in ("input_ids", "token_types", "attention_mask", "seq_lengths")},
    **{name: (name,) for name in (*MASK_NAMES, *REQUEST_OPTIONS)},
}
# A row may hold the same sample in several forms. Naming a field switches its rivals off.
_PAIR = ("chosen", "rejected")
_RIVALS = {
    "input_ids": ("messages", "prompt", "input", "text"),
    "messages": ("input_ids", "prompt", "input", "text"),
    "prompt": ("input_ids", "messages", "text"),
    "text": ("input_ids", "messages", "prompt", "input", "response", *_PAIR),
    "response": ("input_ids", *_PAIR),
}
# In the other fields, an empty cell of a table means that the row has no such field.
_MAY_BE_BLANK = frozenset({"prompt", "response", "text", "labels", *_PAIR})
_MOST_PLANS = 1024

Plan = list[tuple[str, str]]  # (a row's key, its field), the preferred keys first


class FieldFinder:
    """`columns` maps fields to the data's own names for them."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        for field, name in columns.items():
            if field not in _NAMES or not isinstance(name, str):
                raise ValueError(
                    'columns maps a field to its name in the data, as in {"prompt": "my_column"}, '
                    f"but has {field!r}: {name!r}. The fields are {', '.join(_NAMES)}."
                )
        passed_over = {rival for field in columns for rival in _RIVALS.get(field, ())}
        taken = {name.lower() for name in columns.values()}
        self.names = [(name, field) for field, name in columns.items()] + [
            (name, field)
            for field, names in _NAMES.items()
            if field not in columns and field not in passed_over
            for name in names
            if name not in taken
        ]
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def find(self, row: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """For each field that the row has, its value, and the row's name for it."""
        keys = tuple(row)
        fields: dict[str, Any] = {}
        names: dict[str, str] = {}
        for key, field in self._plans.get(keys) or self._plan(keys):
            value = row[key]
            if value is None or (type(value) is str and not value and field not in _MAY_BE_BLANK):
                continue
            first = fields.get(field)
            if first is None or (type(first) is str and not first):
                fields[field], names[field] = value, key
            elif field in ("prompt", "input") and differ(first, value):
                raise would_be_lost(key, names[field])
        return fields, names

    def _plan(self, keys: tuple[Any, ...]) -> Plan:
        lowered = {str(key).lower(): key for key in keys}
        plan = [
            (name if name in keys else lowered[name.lower()], field)
            for name, field in self.names
            if name.lower() in lowered
        ]
        if len(self._plans) < _MOST_PLANS:
            self._plans[keys] = plan
        return plan


def differ(first: Any, second: Any) -> bool:
    """Whether these are two texts, and neither is made from the other."""
    if not isinstance(first, str) or not isinstance(second, str):
        return False
    return first.strip() not in second and second.strip() not in first


def would_be_lost(name: str, beside: str) -> BadSample:
    return BadSample(
        f"this row's {name!r} would be lost, since it is unclear how it goes with {beside!r}. Name "
        'the fields to use, as in columns={"prompt": "my_task", "input": "my_question"}, or join '
        "them in a transform.",
        "ambiguous_fields",
    )
