"""A conversation as a skeleton and its values, and back.

    {"role": "assistant", "content": "<think>Easy.</think>\\n4"}

has the values "Easy." and "4". Its skeleton keeps whatever a template acts on: the role, emptiness,
and the strings that the template searches for. Whitespace at a text's ends is set aside as its
pads, since it would make nearly every skeleton a new one.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from chunkdata.chat.controls import THINK_CLOSE, THINK_OPEN
from chunkdata.chat.encoding import any_of
from chunkdata.chat.jinja.images import SPELLED_IMAGE, as_parts, has_image, spell_image
from chunkdata.chat.jinja.marks import BREAK, PROBE, STEM
from chunkdata.chat.jinja.template import Template
from chunkdata.chat.renderer import Conversation
from chunkdata.chat.shapes.messages import Roles
from chunkdata.errors import BadSample

SPOKEN = ("content", "reasoning")
# The constant texts before, between and after the values of one string.
Constants = tuple[str, ...]
_BARE: Constants = ("", "")
# Whitespace at the ends of a text: before value n under the key 2n, after it under 2n + 1.
Pads = dict[int, str]
_Finder = tuple[list[str], re.Pattern[str]]  # strings to look for, and what to cut a text at


class Extras(NamedTuple):
    """Ids are numbered by first appearance: a template can see only which of them are equal."""

    reasoning: Constants | None
    has_name: bool
    answers_id: int | None
    call_ids: tuple[int | None, ...]


class Skeleton(NamedTuple):
    """Each message's role, content and extras, and the number of tools."""

    messages: tuple[tuple[str, Constants, Extras | None], ...]
    tools: int

    @property
    def roles(self) -> list[str]:
        return [role for role, _, _ in self.messages]


class Slot(NamedTuple):
    """A value's place. `kind` is content, reasoning, name, id, function, arguments or tool."""

    kind: str
    message: int
    same_as: int = 0  # an id's number


class Dialect(NamedTuple):
    """The ways in which templates want the same message written."""

    typed_parts: bool = False
    arguments_as_text: bool = False
    null_content: bool = False


class Splitter:
    """Splits conversations by what one template searches for."""

    def __init__(self, template: Template, control: re.Pattern[str]) -> None:
        words, rewritten, tested = template.literals
        # PROBE shows what becomes of its single characters and of whitespace.
        unseen = {each for each in rewritten if each.strip() and each not in set(PROBE)}
        # A control token must never reach a skeleton, where it would count as the template's own.
        kept = {text for text in unseen | tested if not control.search(text)}
        self._others = self._finder(kept)
        self._assistant = self._finder(kept | {THINK_OPEN, THINK_CLOSE})
        self._beside_images = [STEM], re.compile(f"({SPELLED_IMAGE}|{any_of(kept).pattern})")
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

    def split(self, conversation: Conversation) -> tuple[Skeleton, list[Any], Pads]:
        values: list[Any] = []
        pads: Pads = {}
        messages = []
        ids: dict[str, int] = {}
        for message in conversation.messages:
            role, content = message["role"], message.get("content") or ""
            finder = self._assistant if role == "assistant" else self._others
            if not isinstance(content, str):
                content, finder = "".join(map(self._spelled, content)), self._beside_images
            constants = self._constants(content, values, pads, finder)
            is_bare = len(message) == 2 and "content" in message
            extras = None if is_bare else self._extras(message, values, pads, ids)
            messages.append((role, constants, extras))
        values += conversation.tools or ()
        return Skeleton(tuple(messages), len(conversation.tools or ())), values, pads

    def _spelled(self, part: dict[str, Any]) -> str:
        if part["type"] == "text":
            self.protect(part["text"])  # which refuses text that could pass for an image
            return str(part["text"])
        return spell_image(part)

    def _constants(self, text: str, values: list[Any], pads: Pads, finder: _Finder) -> Constants:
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
        constants = [""]
        for number, part in enumerate(parts):
            core = "" if number % 2 else part.strip()
            if core:
                before, _, after = part.partition(core)
                values.append(core)
                constants[-1] += before
                constants.append(after)
            else:
                constants[-1] += part
        for end, edge in ((0, first), (-1, 2 * len(values) - 1)):
            if len(constants) > 1 and constants[end].isspace():
                pads[edge], constants[end] = constants[end], ""
        return tuple(constants)

    def _extras(
        self, message: dict[str, Any], values: list[Any], pads: Pads, ids: dict[str, int]
    ) -> Extras:
        def number(identifier: Any) -> int | None:
            if identifier is None:
                return None
            values.append(identifier)
            return ids.setdefault(identifier, len(ids))

        reasoning = message.get("reasoning_content")
        constants = (
            None if reasoning is None else self._constants(reasoning, values, pads, self._others)
        )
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
        return Extras(constants, "name" in message, answers_id, tuple(call_ids))

    def protect(self, value: Any) -> Any:
        """A copy with a BREAK inside whatever could otherwise be read as a control token."""
        if isinstance(value, str):
            if STEM in value:
                raise BadSample(
                    f"The row holds {STEM!r}, which the Jinja renderer reserves. Mend the row."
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


def plain_skeleton(roles: Roles) -> Skeleton:
    return Skeleton(tuple((role, _BARE, None) for role in roles), 0)


def padded(skeleton: Skeleton, pads: Pads) -> Skeleton:
    """The skeleton with this whitespace in its constants, where the template sees it."""
    count = 0  # of the values so far

    def pad(constants: Constants) -> Constants:
        nonlocal count
        first, count = count, count + len(constants) - 1
        if first == count:
            return constants
        before, after = pads.get(2 * first, ""), pads.get(2 * count - 1, "")
        return (constants[0] or before, *constants[1:-1], constants[-1] or after)

    messages = []
    for role, constants, extras in skeleton.messages:
        constants = pad(constants)
        if extras:
            extras = extras._replace(reasoning=extras.reasoning and pad(extras.reasoning))
            count += extras.has_name + (extras.answers_id is not None)
            count += sum(2 + (call_id is not None) for call_id in extras.call_ids)
        messages.append((role, constants, extras))
    return Skeleton(tuple(messages), skeleton.tools)


def slots_of(skeleton: Skeleton) -> list[Slot]:
    """What each of the values from `Splitter.split` is."""
    slots = []
    for index, (role, constants, extras) in enumerate(skeleton.messages):
        for gap in range(1, len(constants)):
            before, after = "".join(constants[:gap]), "".join(constants[gap:])
            inline = THINK_CLOSE in after and (THINK_OPEN in before or THINK_OPEN not in after)
            slots.append(Slot("reasoning" if inline and role == "assistant" else "content", index))
        if extras:
            slots += [Slot("reasoning", index)] * len((extras.reasoning or ())[1:])
            slots += [Slot("name", index)] * extras.has_name
            slots += [] if extras.answers_id is None else [Slot("id", index, extras.answers_id)]
            for call_id in extras.call_ids:
                slots += [Slot("function", index), Slot("arguments", index)]
                slots += [] if call_id is None else [Slot("id", index, call_id)]
    return slots + [Slot("tool", -1)] * skeleton.tools


def join(
    skeleton: Skeleton, values: list[Any], dialect: Dialect
) -> tuple[list[dict[str, Any]], list[Any] | None]:
    """The reverse of `Splitter.split`: messages and tools, as a template takes them."""
    rest = iter(values)
    messages = []
    for role, constants, extras in skeleton.messages:
        text = _fill(constants, rest)
        message: dict[str, Any] = {"role": role, "content": text}
        if any(map(has_image, constants)):
            message["content"] = as_parts(text)
        elif dialect.typed_parts:
            message["content"] = [{"type": "text", "text": text}]
        if extras:
            message |= _join_extras(extras, rest, dialect)
            if extras.call_ids and not text and dialect.null_content:
                message["content"] = None
        messages.append(message)
    return messages, list(rest) or None


def _fill(constants: Constants, values: Iterator[Any]) -> str:
    return constants[0] + "".join([next(values) + after for after in constants[1:]])


def _join_extras(extras: Extras, values: Iterator[Any], dialect: Dialect) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if extras.reasoning is not None:
        names = ("reasoning_content", "thinking", "reasoning")
        keys = dict.fromkeys(names, _fill(extras.reasoning, values))
    if extras.has_name:
        keys["name"] = next(values)
    if extras.answers_id is not None:
        keys["tool_call_id"] = next(values)
    for call_id in extras.call_ids:
        name, arguments = next(values), next(values)
        if dialect.arguments_as_text:
            arguments = json.dumps(arguments, ensure_ascii=False)
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        if call_id is not None:
            call["id"] = next(values)
        keys.setdefault("tool_calls", []).append(call)
    return keys
