"""A conversation as a shape and its values, and the stand-ins that show where the values land.

    {"role": "assistant", "content": "<think>Easy.</think>\\n4"}

has the values "Easy." and "4". Its shape keeps whatever a template acts on: the role, emptiness,
and the strings that the template searches for. Whitespace at a text's ends is set aside, since it
would make nearly every shape a new one. Each value goes through the template between numbered
brackets, which `collapse` turns into a slot in the output.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from chunkdata.chat.controls import THINK_CLOSE, THINK_OPEN
from chunkdata.chat.encoding import any_of
from chunkdata.chat.jinja.template import ImagePart, Template
from chunkdata.chat.renderer import Conversation
from chunkdata.chat.shapes.messages import Roles
from chunkdata.errors import BadSample

SPOKEN = ("content", "reasoning")
# Plain ASCII without letters, so that no escape and no change of case touches them.
_STEM = "~73904"
_OPEN, _CLOSE, _SLOT, BREAK = (f"{_STEM}{digit}~" for digit in range(4))
_BRACKETS = re.compile(rf"(\d+)~(.*){_CLOSE}", re.DOTALL)
SLOT = re.compile(rf"{_SLOT}(\d+)~")
# In a form, an image is a constant: its marker and the texts around it, as JSON in hex.
_IMAGE = re.compile(rf"{_STEM}4~([0-9a-f]+)~")
ID = re.compile(r"73904\d{4}")  # the stand-in for a call's id
# Shows whether, and how, a template escapes or rewrites a value.
PROBE = "Ab \"c\" 'd' \\ \t \r\n \n\n\n  <é&> {e} [f], g: h/i_j-k."
_ESCAPERS: list[Callable[[Any], str]] = [
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
]
ESCAPES = {escape(PROBE): escape for escape in _ESCAPERS}
TOOL_DETAILS = ("Looks it up", "lookup_key")
JSON_STYLES: list[Callable[[Any], str]] = [
    json.JSONEncoder(ensure_ascii=False).encode,
    partial(json.dumps, ensure_ascii=False, indent=2),
    partial(json.dumps, ensure_ascii=False, indent=4),
    json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode,
]

# The constant texts before, between and after the values of one string.
Form = tuple[str, ...]
_BARE: Form = ("", "")
# Whitespace at the ends of a text: before value n under the key 2n, after it under 2n + 1.
Pads = dict[int, str]
_Finder = tuple[list[str], re.Pattern[str]]  # strings to look for, and what to cut a text at


class Extras(NamedTuple):
    """Ids are numbered by first appearance: a template can see only which of them are equal."""

    reasoning: Form | None
    has_name: bool
    answers_id: int | None
    call_ids: tuple[int | None, ...]


class Shape(NamedTuple):
    messages: tuple[tuple[str, Form, Extras | None], ...]
    tools: int


class Slot(NamedTuple):
    """`kind` is content, reasoning, name, id, function, arguments or tool."""

    kind: str
    message: int
    same_as: int = 0  # an id's number


class Dialect(NamedTuple):
    """The ways in which templates want the same message written."""

    typed_parts: bool = False
    arguments_as_text: bool = False
    null_content: bool = False


class Splitter:
    def __init__(self, template: Template, control: re.Pattern[str]) -> None:
        words, rewritten, tested = template.literals
        # PROBE shows what becomes of its single characters and of whitespace.
        unseen = {each for each in rewritten if each.strip() and each not in set(PROBE)}
        # A control token must never reach a shape, where it would count as the template's own.
        kept = {text for text in unseen | tested if not control.search(text)}
        self._others = self._finder(kept)
        self._assistant = self._finder(kept | {THINK_OPEN, THINK_CLOSE})
        image = _IMAGE.pattern.replace("(", "(?:")
        self._beside_images = [_STEM], re.compile(f"({image}|{any_of(kept).pattern})")
        self._control, self._words = control, words

    @staticmethod
    def _finder(literals: set[str]) -> _Finder:
        return sorted(literals), re.compile(f"({any_of(literals).pattern})")

    def leaves_whole(self, texts: list[str]) -> bool:
        """Whether none of these texts holds a string at which `split` would cut it."""
        joined = "".join(texts)
        for literal in self._assistant[0]:  # noqa: SIM110 (a generator takes twice as long)
            if literal in joined:
                return False
        return True

    def split(self, conversation: Conversation) -> tuple[Shape, list[Any], Pads]:
        values: list[Any] = []
        pads: Pads = {}
        messages = []
        ids: dict[str, int] = {}
        for message in conversation.messages:
            role, content = message["role"], message.get("content") or ""
            finder = self._assistant if role == "assistant" else self._others
            if not isinstance(content, str):
                content, finder = "".join(map(self._spelled, content)), self._beside_images
            form = self._form(content, values, pads, finder)
            is_bare = len(message) == 2 and "content" in message
            extras = None if is_bare else self._extras(message, values, pads, ids)
            messages.append((role, form, extras))
        values += conversation.tools or ()
        return Shape(tuple(messages), len(conversation.tools or ())), values, pads

    def _spelled(self, part: dict[str, Any]) -> str:
        if part["type"] == "text":
            self.protect(part["text"])  # which refuses text that could pass for an image
            return str(part["text"])
        # A row cannot hold a tuple, so this is none of its own parts.
        if part["type"] != "image" or not isinstance(part.get("written"), tuple):
            raise BadSample(
                "A message holds media. For images, give SFT, Preference or Prompts the model's "
                "processor in place of its tokenizer. Remove video and audio, or give a renderer= "
                "that handles them.",
                "media",
            )
        return f"{_STEM}4~{json.dumps(part['written']).encode().hex()}~"

    def _form(self, text: str, values: list[Any], pads: Pads, finder: _Finder) -> Form:
        literals, pattern = finder
        first = 2 * len(values)
        for literal in literals:
            if literal in text:
                parts = pattern.split(text)
                break
        else:  # nearly all texts
            core = text.strip()
            if not core:
                return (text,)
            if len(core) < len(text):
                before, _, after = text.partition(core)
                if before:
                    pads[first] = before
                if after:
                    pads[first + 1] = after
            values.append(core)
            return _BARE
        form = [""]
        for number, part in enumerate(parts):
            core = "" if number % 2 else part.strip()
            if core:
                before, _, after = part.partition(core)
                values.append(core)
                form[-1] += before
                form.append(after)
            else:
                form[-1] += part
        for end, edge in ((0, first), (-1, 2 * len(values) - 1)):
            if len(form) > 1 and form[end].isspace():
                pads[edge], form[end] = form[end], ""
        return tuple(form)

    def _extras(
        self, message: dict[str, Any], values: list[Any], pads: Pads, ids: dict[str, int]
    ) -> Extras:
        def number(identifier: Any) -> int | None:
            if identifier is None:
                return None
            values.append(identifier)
            return ids.setdefault(identifier, len(ids))

        reasoning = message.get("reasoning_content")
        form = None if reasoning is None else self._form(reasoning, values, pads, self._others)
        if "name" in message:
            values.append(message["name"])
        answers_id = number(message.get("tool_call_id"))
        call_ids = []
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if not isinstance(arguments, dict):
                raise BadSample(
                    f"The arguments of the call to {name!r} are no JSON object, so a chat template "
                    "would garble them. Mend the row."
                )
            values += name, arguments
            call_ids.append(number(call.get("id")))
        return Extras(form, "name" in message, answers_id, tuple(call_ids))

    def protect(self, value: Any) -> Any:
        """A copy with a BREAK inside whatever could otherwise be read as a control token."""
        if isinstance(value, str):
            if _STEM in value:
                raise BadSample(
                    f"The row holds {_STEM!r}, which the Jinja renderer reserves. Mend the row."
                )
            # Templates write keys as tags, so "|im_end|" is as dangerous as "<|im_end|>".
            as_tag = len(value) < 40 and value not in self._words
            if not self._control.search(f"<{value}></{value}>" if as_tag else value):
                return value
            broken = self._control.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
            return broken if broken != value else value[:1] + BREAK + value[1:]
        if isinstance(value, dict):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.protect(item) for item in value]
        return value


def plain_shape(roles: Roles) -> Shape:
    return Shape(tuple((role, _BARE, None) for role in roles), 0)


def padded(shape: Shape, pads: Pads) -> Shape:
    """The shape with this whitespace in its forms, where the template sees it."""
    count = 0  # of the values so far

    def pad(form: Form) -> Form:
        nonlocal count
        first, count = count, count + len(form) - 1
        if first == count:
            return form
        before, after = pads.get(2 * first, ""), pads.get(2 * count - 1, "")
        return (form[0] or before, *form[1:-1], form[-1] or after)

    messages = []
    for role, form, extras in shape.messages:
        form = pad(form)
        if extras:
            extras = extras._replace(reasoning=extras.reasoning and pad(extras.reasoning))
            count += extras.has_name + (extras.answers_id is not None)
            count += sum(2 + (call_id is not None) for call_id in extras.call_ids)
        messages.append((role, form, extras))
    return Shape(tuple(messages), shape.tools)


def slots_of(shape: Shape) -> list[Slot]:
    """What each of the values from `Splitter.split` is."""
    slots = []
    for index, (role, form, extras) in enumerate(shape.messages):
        for gap in range(1, len(form)):
            before, after = "".join(form[:gap]), "".join(form[gap:])
            inline = THINK_CLOSE in after and (THINK_OPEN in before or THINK_OPEN not in after)
            slots.append(Slot("reasoning" if inline and role == "assistant" else "content", index))
        if extras:
            slots += [Slot("reasoning", index)] * len((extras.reasoning or ())[1:])
            slots += [Slot("name", index)] * extras.has_name
            slots += [] if extras.answers_id is None else [Slot("id", index, extras.answers_id)]
            for call_id in extras.call_ids:
                slots += [Slot("function", index), Slot("arguments", index)]
                slots += [] if call_id is None else [Slot("id", index, call_id)]
    return slots + [Slot("tool", -1)] * shape.tools


def join(
    shape: Shape, values: list[Any], dialect: Dialect
) -> tuple[list[dict[str, Any]], list[Any] | None]:
    """The reverse of `Splitter.split`: messages and tools, as a template takes them."""
    rest = iter(values)
    messages = []
    for role, form, extras in shape.messages:
        text = _fill(form, rest)
        message: dict[str, Any] = {"role": role, "content": text}
        if any(map(_IMAGE.search, form)):
            message["content"] = _parts(text)
        elif dialect.typed_parts:
            message["content"] = [{"type": "text", "text": text}]
        if extras:
            message |= _join_extras(extras, rest, dialect)
            if extras.call_ids and not text and dialect.null_content:
                message["content"] = None
        messages.append(message)
    return messages, list(rest) or None


def _parts(text: str) -> list[dict[str, str]]:
    return [
        _image(piece) if number % 2 else {"type": "text", "text": piece}
        for number, piece in enumerate(_IMAGE.split(text))
        if piece
    ]


def _image(spelled: str) -> ImagePart:
    return ImagePart(*json.loads(bytes.fromhex(spelled)))


def with_images(
    extents: dict[int, tuple[int, int]], shape: Shape, text: str
) -> dict[int, tuple[int, int]]:
    """The messages' extents in a template's output, widened to take in their images."""
    extents, end = dict(extents), 0
    for message, (_, form, _) in enumerate(shape.messages):
        for image in map(_image, _IMAGE.findall("".join(form))):
            start = text.index(image.marker, end)
            end = start + len(image.marker)
            first, last = extents.get(message, (start, end))
            extents[message] = min(first, start), max(last, end)
    return extents


def _fill(form: Form, values: Iterator[Any]) -> str:
    return form[0] + "".join([next(values) + after for after in form[1:]])


def _join_extras(extras: Extras, values: Iterator[Any], dialect: Dialect) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if extras.reasoning is not None:
        names = ("reasoning_content", "thinking", "reasoning")
        fields = dict.fromkeys(names, _fill(extras.reasoning, values))
    if extras.has_name:
        fields["name"] = next(values)
    if extras.answers_id is not None:
        fields["tool_call_id"] = next(values)
    for call_id in extras.call_ids:
        name, arguments = next(values), next(values)
        if dialect.arguments_as_text:
            arguments = JSON_STYLES[0](arguments)
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        if call_id is not None:
            call["id"] = next(values)
        fields.setdefault("tool_calls", []).append(call)
    return fields


def bracket(number: int, text: str = PROBE) -> str:
    return f"{_OPEN}{number}~{text}{_CLOSE}"


def stand_in(number: int, slot: Slot) -> Any:
    text = bracket(number)
    if slot.kind == "id":
        return f"73904{slot.same_as:04}"  # some templates insist on nine characters
    if slot.kind == "arguments":
        return {"query": text, "limits": [1.5, True]}
    if slot.kind == "tool":
        description, key = TOOL_DETAILS
        properties = {key: {"type": "string", "description": "é", "minLength": 1}}
        parameters = {"type": "object", "properties": properties, "required": [key]}
        function = {"name": text, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}
    return text


def bracket_json(output: str, kind: str, write: Callable[[Any], str], label: str) -> str:
    """Puts the label between brackets wherever a stand-in of this kind was written whole."""
    before, _, after = write(stand_in(0, Slot(kind, -1))).partition(f"{_OPEN}0")
    pattern = rf"{re.escape(before + _OPEN)}(\d+){re.escape(after)}"
    return re.sub(pattern, lambda found: bracket(int(found[1]), label), output)


def collapse(output: str) -> tuple[str, list[str]]:
    """The output with a slot for each pair of brackets, and the texts that they held."""
    first, *parts = output.split(_OPEN)
    pieces, held = [first], []
    for part in parts:
        if match := _BRACKETS.match(part):
            pieces += _SLOT, match[1], "~", part[match.end() :]
            held.append(match[2])
    return "".join(pieces), held


def cuts_a_value(output: str) -> bool:
    """If so, the collapsed output lacks that value and the text after it."""
    return output.count(_OPEN) != output.count(_CLOSE)
