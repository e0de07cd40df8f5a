"""What a template does, learned by rendering stand-ins with it."""

import re
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from chunkdata.chat.jinja.skeleton import (
    PROBE,
    SPOKEN,
    THINK_CLOSE,
    THINK_OPEN,
    TOOL_DETAILS,
    Dialect,
    Extras,
    Shape,
    bracket,
    collapse,
    join,
    slots_of,
    stand_in,
)
from chunkdata.chat.jinja.template import Template, refusal
from chunkdata.chat.jinja.turns import TAG, Places, Stops
from chunkdata.errors import BadSample

_DIALECTS = [Dialect(*choices) for choices in product((False, True), repeat=3)]
_SYSTEM, _USER, _ANSWER, _RESULT = (
    (role, ("", ""), Extras(None, True, 0, ()) if role == "tool" else None)
    for role in ("system", "user", "assistant", "tool")
)
_CALL = ("assistant", ("",), Extras(None, False, None, (0,)))
_REASONED = ("assistant", ("", ""), Extras(("", ""), False, None, ()))
# A template has printed a Python object where it expected a string.
_MISPRINTS = ("'limits': [", "'type': 'text'", '"type": "text"')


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
    required = [n for n, slot in enumerate(slots) if slot.kind not in ("reasoning", "name", "id")]
    # The fault with the lowest rank explains the matter best.
    faults: list[tuple[int, BadSample]] = []
    for dialect in _DIALECTS:
        if (dialect.arguments_as_text or dialect.null_content) and not has_calls:
            continue
        try:
            output = template.render(*join(shape, values, dialect), config, generation_prompt)
        except BadSample as error:
            on_purpose = "(TemplateError:" in str(error) and not faults
            faults.append((0 if on_purpose else 2 * len(slots), error))
            continue
        places = Places(collapse(output)[0], slots)
        lost = find_loss(shape, places, required)
        if not lost and any(output.count(detail) < shape.tools for detail in TOOL_DETAILS):
            lost = "the tools' descriptions or parameters"
        if lost:
            faults.append((len(slots) - len(places.ends), refusal(f"would lose {lost}")))
        elif any(text in output for text in _MISPRINTS[: 1 + 2 * dialect.typed_parts]):
            faults.append((2 * len(slots), refusal("prints a message as a Python object")))
        else:
            return Sketch(dialect, values, output, places)
    raise min(faults, key=lambda fault: fault[0])[1]


def find_loss(shape: Shape, places: Places, required: list[int]) -> str | None:
    """Names the first of the required values that is missing."""
    for number in required:
        if number not in places.ends:
            kind, message, _ = places.slots[number]
            if kind == "tool":
                return "the tool definitions"
            what = f"the {kind}" if kind in SPOKEN else "a tool call"
            return f"{what} of message {message + 1} ({shape.messages[message][0]})"
    return None


def turn_markers(template: Template) -> set[str]:
    """The tags that frame plain turns, without reasoning tags, which belong to the data."""
    markers = set()
    for messages in ((_USER, _ANSWER, _USER), (_SYSTEM, _USER, _ANSWER)):
        with suppress(BadSample):
            markers.update(re.findall(TAG, sketch(template, Shape(messages, 0), {}).places.text))
    return markers - {THINK_OPEN, THINK_CLOSE}


def stand_ins_suffice(template: Template) -> bool:
    """False if the template tests for something that every stand-in holds, or acts on length."""
    if any(text in PROBE for text in template.literals.tested):
        return False
    plain, reasoned = (_USER, _ANSWER), (_USER, _REASONED)
    for messages in (plain, reasoned, (_SYSTEM, *plain), (_USER, _CALL, _RESULT, _ANSWER)):
        shape = Shape(messages, 0)
        with suppress(BadSample):  # rows like this one will be refused
            dialect, values, _, places = sketch(template, shape, {})
            for number, slot in enumerate(places.slots):
                if slot.kind in SPOKEN:
                    values[number] = bracket(number, PROBE * 4000)
            output = template.render(*join(shape, values, dialect), {}, False)
            if collapse(output)[0] != places.text:
                return False
    return True


class Grammar:
    """How a template opens and closes turns under one `generation_config`.

    The text after an answer shows its habit, as the last turn and as followed by another. Most
    templates close both alike, and the last marker that they share stops the turn. Some close them
    with different markers. Some close nothing, and the model stops by opening the next role's turn.
    """

    def __init__(self, template: Template, config: dict[str, Any], marker: re.Pattern[str]) -> None:
        self._template, self._config, self._marker = template, config, marker
        head, asked = self._gaps(_USER)
        self.header = self._gaps(_USER, generation_prompt=True)[-1].removeprefix(asked)
        _, between, last = self._gaps(_USER, _ANSWER)
        followed = self._gaps(_USER, _ANSWER, _USER)[2]
        self.closers = set(marker.findall(asked)[:1])
        self._dangling = self._find_dangling(head, between, last, followed)
        if not self.header and self._dangling in between:
            self.header = self._dangling
        first = marker.search(last.removesuffix(self._dangling))
        self._closes = bool(first)
        self._closes_alike = bool(first and followed.startswith(last[: first.end()]))
        self._answer_stops = self._find_stops(last, followed)
        self._call_stops: Stops | None = None
        if self._answer_stops.last:
            self.closers.add(self._answer_stops.followed)

    def stops(self, has_calls: bool) -> Stops:
        if not has_calls:
            return self._answer_stops
        if self._call_stops is None:
            last, followed = self._after(2, _USER, _CALL), self._after(2, _USER, _CALL, _RESULT)
            self._call_stops = self._find_stops(last, followed)
        return self._call_stops

    def _find_dangling(self, head: str, between: str, as_last: str, as_followed: str) -> str:
        """The end of `as_last` that already opens another turn, and so stops none."""
        bos, eos = (self._template.named_tokens.get(f"{name}_token") for name in ("bos", "eos"))
        markers = self._marker.findall(head)
        openers = set(markers[: 2 if markers[:1] == [bos] else 1])
        closers = self._marker.findall(between)[:1]
        if closers and as_last.strip() == as_followed.strip():  # look past a default system message
            openers.update(self._marker.findall(head.rpartition(closers[0])[2])[:1])
        for number, match in enumerate(self._marker.finditer(as_last)):
            opens_any = number > 0 and match[0] in openers and match[0] not in closers
            opens_answer = not self.header and match[0] in between and match[0] not in as_followed
            if (opens_any or opens_answer) and match[0] != eos:
                return as_last[match.start() :]
        return ""

    def _find_stops(self, as_last: str, as_followed: str) -> Stops:
        as_last = as_last.removesuffix(self._dangling)
        last, followed = (list(self._marker.finditer(text)) for text in (as_last, as_followed))
        alike = [match for match in followed if as_last.startswith(as_followed[: match.end()])]
        if len(alike) > 1 and as_last[alike[-1].end() :][:1].isalpha():
            alike.pop()  # a role's name follows it
        count = len(alike)
        if not self._closes and len(followed) > count:
            return Stops(None, followed[count][0], self._dangling)
        if not self._closes_alike and min(len(last), len(followed)) > count:
            return Stops(last[count][0], followed[count][0])
        if last:
            # With nothing in common, only the last turn has a stop, and earlier ones are refused.
            stop = (alike or last)[-1][0]
            return Stops(stop, stop)
        raise refusal("ends an assistant turn with no stop token, so a model cannot learn to stop")

    def _gaps(self, *messages: Any, generation_prompt: bool = False) -> list[str]:
        """The text before the first of these plain messages, and after each."""
        places = sketch(self._template, Shape(messages, 0), self._config, generation_prompt).places
        after = [places.text_after(places.ends[slot]) for slot in range(len(messages))]
        return [places.text_after(0), *after]

    def _after(self, slot: int, *messages: Any) -> str:
        """The text from the end of a slot to the next one."""
        places = sketch(self._template, Shape(messages, 0), self._config).places
        return places.text_after(places.ends[slot])
