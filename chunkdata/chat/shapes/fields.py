"""The fields that a row's names stand for, and what to tell the user of the other names."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from chunkdata.chat.shapes.messages import TRAINING_KEYS, Unread
from chunkdata.chat.shapes.sample import BOUND_NAMES, MASK_NAMES, Sample
from chunkdata.chat.shapes.values import maybe_parsed, read_flag, scalar, texts_in
from chunkdata.errors import BadSample
from chunkdata.readers.pieces import Needs

# Logged requests have these beside their messages.
REQUEST_OPTIONS = ("tool_choice", "response_format")
REWARD_ANSWER = "reward_model.ground_truth"  # as verl keeps it
# For each field, the names that it goes by. Where a row has several, the first counts.
# Saved positions in tables depend on what these columns weigh, so new names go in the next table.
_WEIGHED_NAMES = {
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
_FURTHER_NAMES = {
    "answer": (REWARD_ANSWER,),
    "system": ("systemInstruction", "system_instruction"),
    "tools": ("toolConfig.tools",),
    "chosen": ("preferred_output",),
    "rejected": ("non_preferred_output",),
    "contents": ("contents",),
    "documents": ("documents", "context", "contexts"),
    "passage": (
        *("passage", "passages", "paragraph", "paragraphs", "article", "document", "table"),
        *("docs", "retrieved_contexts"),
    ),
    "choices": (
        *("choices", "options", "answer_choices", "endings", "candidates", "opa", "a"),
        *(name + first for name in ("option", "choice") for first in ("_a", "a", "_1", "1")),
    ),
    "media": tuple(
        kind + ending
        for kind in ("image", "img", "video", "audio")
        for ending in ("s", "", "_url", "_urls", "_path", "_paths", "_file", "_files")
    ),
    "kto_tag": ("kto_tag", "desirable"),
    "margin": ("margin",),
    "weight": ("weight", "sample_weight", "loss_weight"),
    **{name: (name,) for name in BOUND_NAMES if name not in _WEIGHED_NAMES},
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

Columns = Mapping[str, str | None]
# A row's key, the path from there, the two as one name, and the field. Preferred names come first.
Plan = list[tuple[Any, list[str], str, str]]


class Fields(dict[str, Any]):
    """A row's values by field. Reading takes them out, so those that remain were not used."""

    __slots__ = ("names", "starts", "unread")

    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # the row's own name for each field that it had
        self.unread: Unread = {}
        self.starts: list[int] = []  # of each later sample, in a row that is packed


class FieldFinder:
    """`columns` maps fields to the data's own names for them, or to None to pass them over."""

    def __init__(self, columns: Columns) -> None:
        known = {**_WEIGHED_NAMES, **_FURTHER_NAMES}
        for field, name in columns.items():
            if field not in known or not isinstance(name, str | None):
                raise ValueError(
                    'columns maps a field to its name in the data, as in {"prompt": "my_column"}, '
                    f"but has {field!r}: {name!r}. The fields are {', '.join(known)}."
                )
        self.named = {field: name for field, name in columns.items() if name is not None}
        off = {*columns, *(rival for field in self.named for rival in _RIVALS.get(field, ()))}
        given = frozenset(each for name in self.named.values() for each in (name, _root(name)))
        taken = {name.lower() for name in given}
        weighed, further = (
            [
                (name, field)
                for field, names in table.items()
                for name in names
                if field not in off and name.lower() not in taken
            ]
            for table in (_WEIGHED_NAMES, _FURTHER_NAMES)
        )
        self._names = [*((name, field) for field, name in self.named.items()), *weighed, *further]
        self.needs = Needs(
            columns=given.union(name for name, _ in weighed),
            unweighed=frozenset(_root(name).lower() for name, _ in further),
            presence=frozenset(name for name, field in further if field == "media"),
            named=frozenset(map(_root, self.named.values())),
        )
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def find(self, row: Mapping[str, Any]) -> Fields:
        keys, fields = tuple(row), Fields()
        for key, path, name, field in self._plans.get(keys) or self._plan(keys):
            value = _follow(row[key], path) if path else row[key]
            if type(value) not in (str, list):
                value = scalar(value)
            if value is None or (type(value) is str and not value and field not in _MAY_BE_BLANK):
                continue
            first = fields.get(field)
            if first is None or (type(first) is str and not first):
                fields[field], fields.names[field] = value, name
            elif field in ("prompt", "input") and differ(first, value):
                raise would_be_lost(name, fields.names[field])
        return fields

    def _plan(self, keys: tuple[Any, ...]) -> Plan:
        plan, lowered = [], _lowered(keys)
        for name, field in self._names:
            if (place := _locate(name, lowered)) is not None:
                key, path = place
                plan.append((key, path, ".".join([str(key), *path]), field))
        if len(self._plans) < _MOST_PLANS:
            self._plans[keys] = plan
        return plan

    def misnamed(self, rows: Sequence[Any]) -> str | None:
        """What to tell a user whose `columns` has a name that none of these rows has."""
        if not self.named or not (rows := [row for row in rows if isinstance(row, Mapping)]):
            return None
        for field, name in self.named.items():
            if not any(_has(row, name) for row in rows):
                near = get_close_matches(name, names_in(rows[0], {_root(name)}), 1)
                remedy = f"Did you mean {near[0]!r}?" if near else "Check its spelling."
                return f"columns names {name!r} as the {field}, but these rows lack it. {remedy}"
        return None


def names_in(row: Mapping[str, Any], opened: set[str]) -> list[str]:
    """The names that hold a value, with the objects named in `opened` given as their paths."""
    names = []
    for key, value in row.items():
        if key in opened and isinstance(inner := maybe_parsed(value), Mapping):
            names += [f"{key}.{name}" for name in names_in(inner, set())]
        elif scalar(value) is not None and not (isinstance(value, str | list) and not value):
            names.append(str(key))
    return names


def _root(name: str) -> str:
    return name.partition(".")[0]


def _lowered(keys: Iterable[Any]) -> dict[str, Any]:
    """Each key under its name in lower case, and under its own."""
    return {str(key).lower(): key for key in keys} | {str(key): key for key in keys}


def _locate(name: str, keys: dict[str, Any]) -> tuple[Any, list[str]] | None:
    """A key of that very name, in any case; or else one from which the name is a dotted path."""
    for first, *path in ([name], name.split(".")):
        if (key := keys.get(first, keys.get(first.lower()))) is not None:
            return key, path
    return None


def _has(row: Mapping[str, Any], name: str) -> bool:
    place = _locate(name, _lowered(row))
    return place is not None and (not place[1] or _follow(row[place[0]], place[1]) is not None)


def _follow(value: Any, path: list[str]) -> Any:
    for step in path:
        value = maybe_parsed(value)
        if isinstance(value, list | tuple) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step) if isinstance(value, Mapping) else None
    return value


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


# What a row says that its sample does not hold, and which of that the user must be told.
#
# Every field is used, or is in a table here and gives a warning, or is metadata that
# `chunkdata check` lists.

Doubt = tuple[str, str]  # the reason under which it is counted, and the warning

_NEGATIVE = ("no", "bad", "-1", "-1.0", "rejected", "undesirable", "incorrect")


def is_unsaid(value: Any, sample: Sample) -> bool:
    """Whether a value has text that the conversation lacks. Many rows just repeat their parts."""
    if sample.text is not None or sample.input_ids is not None:
        return False
    said = "\n".join(texts_in([sample.conversation(), sample.chosen]))
    value = maybe_parsed(value)
    items = value if isinstance(value, list | tuple) else [value]
    # Of an object, the longest text: the others are ids, titles and roles.
    return any(_gist(item) not in said for item in items)


def _gist(item: Any) -> str:
    if isinstance(item, int | float | np.number):
        return str(item)
    return max(texts_in(item), key=len, default="").strip()


def _is_not_offered(choices: Any, sample: Sample) -> bool:
    """The right choice in the answer does not show the others."""
    asked = [message for message in sample.conversation() if message["role"] != "assistant"]
    return bool(asked) and is_unsaid(choices, Sample(messages=asked))


def _is_unrendered(media: Any, sample: Sample) -> bool:
    messages = sample.conversation()
    return bool(messages) and all(isinstance(message["content"], str) for message in messages)


def _may_be_bad(label: Any, sample: Sample) -> bool:
    return _is_negative(label) and sample.is_answered and not sample.chosen


def _is_negative(label: Any) -> bool:
    return read_flag(label) is False or str(label).strip().lower() in _NEGATIVE


_JOIN = "Join it to the prompt in a transform"
_DROP = "Drop bad answers in a transform"
# For a field that was not used: whether that may matter, what follows, and the remedy.
_FIELDS: dict[str, tuple[Callable[[Any, Sample], bool], str, str]] = {
    "input": (is_unsaid, "is not shown to the model", _JOIN),
    "history": (is_unsaid, "is not shown to the model", "Put it in the messages in a transform"),
    "system": (is_unsaid, "gives way to the messages' own", "Join the two in a transform"),
    "reasoning": (is_unsaid, "is not trained", "Move it to a message's reasoning_content"),
    "passage": (is_unsaid, "is not shown to the model", 'Name it as "input" in columns'),
    "choices": (_is_not_offered, "is not shown to the model", _JOIN),
    "media": (_is_unrendered, "is not shown to the model", "Drop the rows that need it"),
    "label": (_may_be_bad, "is false, but the answer is used", _DROP),
    "loss_mask": (_may_be_bad, "is false, but the answer is used", _DROP),
    "kto_tag": (lambda *_: True, "is neither true nor false", "Mend it in a transform"),
    "margin": (lambda _, row: bool(row.rejected), "is not a number", "Mend it in a transform"),
    "weight": (lambda *_: True, "is not applied", "Repeat or drop rows in a transform"),
}
_MESSAGE_KEYS = {
    **dict.fromkeys(
        ("refusal", "parts", "context", "documents", "attachments", "files", "tool_plan"),
        "is not shown to the model. Move it to content in a transform",
    ),
    **dict.fromkeys(
        ("thought", "thoughts", "reasoning_details", "thinking_blocks", "redacted_thinking"),
        "is not trained. Move its text to reasoning_content in a transform",
    ),
    **dict.fromkeys(
        TRAINING_KEYS, "is not applied: only the assistant's messages have a weight, of 0 or 1"
    ),
}


def doubts(sample: Sample, rest: Fields) -> Iterator[Doubt]:
    for field, value in rest.items():
        if field in _FIELDS and _FIELDS[field][0](value, sample):
            _, consequence, remedy = _FIELDS[field]
            yield doubt(field, rest.names[field], f"{consequence}. {remedy}")
    for key, values in rest.unread.items():
        if key in _MESSAGE_KEYS and any(v and read_flag(v) is not False for v in values):
            yield f"ignored_message_{key}", f"a message's {key!r} {_MESSAGE_KEYS[key]}."
        elif key in ("label", "kto_tag") and any(map(_is_negative, values)):
            remedy = 'Give bad answers "weight": 0 in a transform'
            yield f"ignored_message_{key}", f"a message's {key!r} is false, but unread. {remedy}."


def doubt(field: str, name: str, consequence: str) -> Doubt:
    silence = f'or confirm that with columns={{"{field}": None}}'
    return f"ignored_{field}", f"the field {name!r} {consequence}, {silence}."


def blanks(sample: Sample, *, answers: bool) -> Iterator[Doubt]:
    """For messages that say nothing: the user's, and with `answers` those that are trained."""
    messages = sample.conversation() + (sample.chosen or [])
    blank = [each for each in messages if not (text := each["content"]) or _is_space(text)]
    if any(each["role"] == "user" for each in blank):
        yield "empty_prompt", "a prompt is empty. Mend or drop such rows in a transform."
    trained = (each for each in blank if each.keys().isdisjoint(("tool_calls", "weight")))
    if answers and any(each["role"] == "assistant" for each in trained):
        yield (
            "empty_answer",
            "an answer is empty, which teaches the model to say nothing. Drop such rows in a "
            "transform.",
        )


def _is_space(content: Any) -> bool:
    return isinstance(content, str) and content.isspace()


def ignored_names(row: Any, rest: Fields) -> list[str]:
    """All that holds a value in this row and was not used, with the keys of its messages."""
    used = {name for field, name in rest.names.items() if field not in rest}
    opened = {name.partition(".")[0] for name in rest.names.values() if "." in name}
    names = names_in(row, opened) if isinstance(row, Mapping) else []
    paths = [f"{name}." for name in used]
    return [name for name in names if not any(path.startswith(f"{name}.") for path in paths)] + [
        f"messages[].{key}" for key, values in rest.unread.items() if any(v != "" for v in values)
    ]
