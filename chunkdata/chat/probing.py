"""What a template does, learned by rendering stand-ins with it."""

import re
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from chunkdata.chat.skeleton import (
    PROBE,
    SLOT,
    THINK_CLOSE,
    THINK_OPEN,
    Dialect,
    Extras,
    Shape,
    bracket,
    collapse,
    join,
    slots_of,
    stand_in,
)
from chunkdata.chat.template import Template, refusal
from chunkdata.chat.turns import TAG, Places, Stops, find_stops
from chunkdata.errors import BadSample

_DIALECTS = [Dialect(*choices) for choices in product((False, True), repeat=3)]
_SYSTEM, _USER, _ANSWER, _RESULT = (
    (role, ("", ""), Extras(None, True, 0, ()) if role == "tool" else None)
    for role in ("system", "user", "assistant", "tool")
)
_CALL = ("assistant", ("",), Extras(None, False, None, (0,)))
# A template has printed a Python object where it expected a string.
_MISPRINTS = ("'type': 'text'", '"type": "text"', "[1.5, True]}")


class Sketch(NamedTuple):
    dialect: Dialect
    values: list[Any]
    output: str
    places: Places


def sketch(
    template: Template, shape: Shape, config: dict[str, Any], generation_prompt: bool = False
) -> Sketch:
    """Renders stand-ins, in the first dialect in which the template loses nothing."""
    slots = slots_of(shape)
    values = [stand_in(number, slot) for number, slot in enumerate(slots)]
    has_calls = any(slot.kind == "arguments" for slot in slots)
    losses, failures = [], []
    for dialect in _DIALECTS:
        if (dialect.arguments_as_text or dialect.null_content) and not has_calls:
            continue
        try:
            output = template.render(*join(shape, values, dialect), config, generation_prompt)
            places = Places(collapse(output)[0], slots)
        except BadSample as error:
            failures.append(error)
            continue
        misprints = _MISPRINTS if dialect.typed_parts else _MISPRINTS[2:]
        if lost := find_loss(shape, places, ("content", "function", "arguments", "tool")):
            losses.append(refusal(f"would lose {lost}"))
        elif any(misprint in output for misprint in misprints):
            failures.append(refusal("prints a message as a Python object"))
        else:
            return Sketch(dialect, values, output, places)
    raise (failures + losses if failures and not has_calls else losses + failures)[0]


def find_loss(shape: Shape, places: Places, kinds: tuple[str, ...]) -> str | None:
    for number, (kind, message, _) in enumerate(places.slots):
        if kind in kinds and number not in places.ends:
            if kind == "tool":
                return "the tool definitions"
            what = "the content" if kind == "content" else "a tool call"
            return f"{what} of message {message + 1} ({shape.messages[message][0]})"
    return None


def turn_markers(template: Template) -> set[str]:
    """The tags that frame plain turns. Reasoning tags belong to the data, and are not among them."""
    markers = set()
    for messages in ((_USER, _ANSWER, _USER), (_SYSTEM, _USER, _ANSWER)):
        with suppress(BadSample):
            markers.update(re.findall(TAG, sketch(template, Shape(messages, 0), {}).places.text))
    return markers - {THINK_OPEN, THINK_CLOSE}


def copies_long_content(template: Template) -> bool:
    """False if the template cuts long messages, which a short stand-in would not show."""
    shape = Shape((_USER, _ANSWER), 0)
    try:
        dialect = sketch(template, shape, {}).dialect
        values = [bracket(number, PROBE * 4000) for number in range(2)]
        output = template.render(*join(shape, values, dialect), {}, False)
    except BadSample:
        return False
    return all(value in output for value in values)


class Grammar:
    """How a template opens and closes turns under one `generation_config`."""

    def __init__(self, template: Template, config: dict[str, Any], marker: re.Pattern[str]) -> None:
        self._template, self._config, self._marker = template, config, marker
        asked, prompted = self._after(0, _USER), self._after(0, _USER, generation_prompt=True)
        self.header = prompted.removeprefix(asked)
        last, followed = self._after(1, _USER, _ANSWER), self._after(1, _USER, _ANSWER, _USER)
        first = marker.search(last)
        self._shared = bool(first and followed.startswith(last[: first.end()]))
        self._answer_stops = find_stops(last, followed, marker, self._shared)
        self._call_stops: Stops | None = None
        self.closers = {*marker.findall(asked)[:1], *self._answer_stops[: 1 + self._shared]}
        self.closers.discard(None)

    def stops(self, has_calls: bool) -> Stops:
        if not has_calls:
            return self._answer_stops
        if self._call_stops is None:
            last, followed = self._after(2, _USER, _CALL), self._after(2, _USER, _CALL, _RESULT)
            self._call_stops = find_stops(last, followed, self._marker, self._shared)
        return self._call_stops

    def _after(self, slot: int, *messages: Any, generation_prompt: bool = False) -> str:
        """The text from the end of a slot to the next one."""
        shape = Shape(messages, 0)
        places = sketch(self._template, shape, self._config, generation_prompt).places
        return SLOT.split(places.text[places.ends[slot] :])[0]
