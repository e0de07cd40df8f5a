"""A skeleton, rendered with stand-ins for its values. That shows where a template puts each."""

import re
from bisect import bisect_left
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from chunkdata.chat.controls import THINK_CLOSE, THINK_OPEN
from chunkdata.chat.jinja.images import Extents
from chunkdata.chat.jinja.marks import PROBE, SLOT_MARK, bracket, collapse
from chunkdata.chat.jinja.skeleton import SPOKEN, Dialect, Extras, Skeleton, Slot, join, slots_of
from chunkdata.chat.jinja.template import Rejection, Template, refusal
from chunkdata.errors import BadSample

# What looks like a token, for templates whose markers the tokenizer does not know.
TAG = r"<[^<>\s~]+>|\[/?[A-Z_]+\]"
CALL_ID = re.compile(r"73904\d{4}")  # the stand-in for one
_TOOL_DETAILS = ("Looks it up", "lookup_key")
_DIALECTS = [Dialect(*choices) for choices in product((False, True), repeat=3)]
# Messages, for skeletons of our own.
_SYSTEM, QUESTION, ANSWER, RESULT = (
    (role, ("", ""), Extras(None, True, 0, ()) if role == "tool" else None)
    for role in ("system", "user", "assistant", "tool")
)
CALL = ("assistant", ("",), Extras(None, False, None, (0,)))
_REASONED = ("assistant", ("", ""), Extras(("", ""), False, None, ()))
# A template has printed a Python object where it expected a string.
_MISPRINTS = ("'limits': [", "'type': 'text'", '"type": "text"')


class Places:
    """A collapsed output, and where its slots are."""

    def __init__(self, text: str, slots: list[Slot]) -> None:
        self.text, self.slots = text, slots
        self.found = [(int(match[1]), *match.span()) for match in SLOT_MARK.finditer(text)]
        self.ends = {number: end for number, _, end in self.found}
        # For each message, from the first to the last of its own words.
        self.extents: Extents = {}
        self._spoken: list[tuple[int, int]] = []
        for number, start, end in self.found:
            kind, message, _ = slots[number]
            if kind in SPOKEN:
                self.extents[message] = (self.extents.get(message, (start,))[0], end)
                self._spoken.append((start, message))

    def text_after(self, at: int) -> str:
        """Up to the next slot."""
        match = SLOT_MARK.search(self.text, at)
        return self.text[at : match.start() if match else None]

    def speakers(self, start: int, stop: int) -> set[int]:
        """The messages that have words in this part of the text."""
        first, last = (bisect_left(self._spoken, (at,)) for at in (start, stop))
        return {message for _, message in self._spoken[first:last]}


class Sketch(NamedTuple):
    dialect: Dialect
    values: list[Any]
    output: str
    places: Places


def stand_in(number: int, slot: Slot) -> Any:
    text = bracket(number)
    if slot.kind == "id":
        return f"73904{slot.same_as:04}"  # some templates insist on nine characters
    if slot.kind == "arguments":
        return {"query": text, "limits": [1.5, True]}
    if slot.kind == "tool":
        description, key = _TOOL_DETAILS
        properties = {key: {"type": "string", "description": "é", "minLength": 1}}
        parameters = {"type": "object", "properties": properties, "required": [key]}
        function = {"name": text, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}
    return text


def sketch(
    template: Template, skeleton: Skeleton, config: dict[str, Any], generation_prompt: bool = False
) -> Sketch:
    """Renders stand-ins, in the first dialect in which the template loses nothing."""
    slots = slots_of(skeleton)
    values = [stand_in(number, slot) for number, slot in enumerate(slots)]
    has_calls = any(slot.kind == "arguments" for slot in slots)
    required = [n for n, slot in enumerate(slots) if slot.kind not in ("reasoning", "name", "id")]
    # The fault with the lowest rank explains the matter best.
    faults: list[tuple[int, BadSample]] = []
    for dialect in _DIALECTS:
        if (dialect.arguments_as_text or dialect.null_content) and not has_calls:
            continue
        try:
            output = template.render(*join(skeleton, values, dialect), config, generation_prompt)
        except BadSample as error:
            on_purpose = isinstance(error, Rejection) and not faults
            faults.append((0 if on_purpose else 2 * len(slots), error))
            continue
        places = Places(collapse(output)[0], slots)
        lost = find_loss(skeleton, places, required)
        if not lost and any(output.count(detail) < skeleton.tools for detail in _TOOL_DETAILS):
            lost = "the tools' descriptions or parameters"
        if lost:
            faults.append((len(slots) - len(places.ends), refusal(f"would lose {lost}")))
        elif any(text in output for text in _MISPRINTS[: 1 + 2 * dialect.typed_parts]):
            faults.append((2 * len(slots), refusal("prints a message as a Python object")))
        else:
            return Sketch(dialect, values, output, places)
    raise min(faults, key=lambda fault: fault[0])[1]


def find_loss(skeleton: Skeleton, places: Places, required: list[int]) -> str | None:
    """Names the first of the required values that is missing."""
    for number in required:
        if number not in places.ends:
            kind, message, _ = places.slots[number]
            if kind == "tool":
                return "the tool definitions"
            what = f"the {kind}" if kind in SPOKEN else "a tool call"
            return f"{what} of message {message + 1} ({skeleton.messages[message][0]})"
    return None


def turn_markers(template: Template) -> set[str]:
    """The tags that frame plain turns, without reasoning tags, which belong to the data."""
    markers = set()
    for messages in ((QUESTION, ANSWER, QUESTION), (_SYSTEM, QUESTION, ANSWER)):
        with suppress(BadSample):
            markers.update(re.findall(TAG, sketch(template, Skeleton(messages, 0), {}).places.text))
    return markers - {THINK_OPEN, THINK_CLOSE}


def stand_ins_suffice(template: Template) -> bool:
    """False if the template tests for something that every stand-in holds, or acts on length."""
    if any(text in PROBE for text in template.literals.tested):
        return False
    plain, reasoned = (QUESTION, ANSWER), (QUESTION, _REASONED)
    for messages in (plain, reasoned, (_SYSTEM, *plain), (QUESTION, CALL, RESULT, ANSWER)):
        skeleton = Skeleton(messages, 0)
        with suppress(BadSample):  # rows like this one will be refused
            dialect, values, _, places = sketch(template, skeleton, {})
            for number, slot in enumerate(places.slots):
                if slot.kind in SPOKEN:
                    values[number] = bracket(number, PROBE * 4000)
            output = template.render(*join(skeleton, values, dialect), {}, False)
            if collapse(output)[0] != places.text:
                return False
    return True
