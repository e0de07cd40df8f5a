"""From the sketch of a skeleton to the layout of its rows.

Most templates only copy a row's values, or write them as JSON. One layout then serves all rows.
Where a template does more, each row is rendered once, and its turns are found as in the sketch.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from chunkdata.chat.encoding import Encoder, Layout
from chunkdata.chat.jinja.cutting import Cuts, Outline
from chunkdata.chat.jinja.grammar import Grammar
from chunkdata.chat.jinja.images import with_images
from chunkdata.chat.jinja.marks import BREAK, OPEN, PROBE, bracket, collapse, cuts_a_value
from chunkdata.chat.jinja.skeleton import SPOKEN, Skeleton, Slot, Splitter, join
from chunkdata.chat.jinja.sketching import CALL_ID, Places, Sketch, find_loss, stand_in
from chunkdata.chat.jinja.template import refusal
from chunkdata.chat.jinja.turns import THINKING_MODES, Opening, Prompter, locate
from chunkdata.chat.renderer import Span

Convert = Callable[[Any], str]

_ESCAPES: list[Convert] = [
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
]
_JSON_STYLES: list[Convert] = [
    json.JSONEncoder(ensure_ascii=False).encode,
    partial(json.dumps, ensure_ascii=False, indent=2),
    partial(json.dumps, ensure_ascii=False, indent=4),
    json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode,
]
# By what a stand-in's brackets hold in the output: how the template writes that value.
_AS_TEXT = {escape(PROBE): escape for escape in _ESCAPES}
_AS_JSON = {f"JSON {number}": write for number, write in enumerate(_JSON_STYLES)}
_TOOL_KEYS, _FUNCTION_KEYS = ("type", "function"), ("name", "description", "parameters")


class Draft:
    """What holds for all rows of one skeleton. Raises BadSample if they cannot be masked."""

    def __init__(
        self, skeleton: Skeleton, sketch: Sketch, grammar: Grammar, encoder: Encoder, prompt: bool
    ) -> None:
        places = sketch.places
        self._skeleton, self._slots, self._dialect = skeleton, places.slots, sketch.dialect
        self._grammar, self._encoder, self._prompt = grammar, encoder, prompt
        self._stops = [
            grammar.stops(bool(extras and extras.call_ids))
            for role, _, extras in skeleton.messages
            if role == "assistant"
        ]
        self._openings, self._exact = self._find_openings(sketch.values, places)

        slots = list(enumerate(places.slots))
        lost = {slot for number, slot in slots if number not in places.ends}
        self.unrendered = _unrendered(skeleton, lost)
        self._lost_reasoning = frozenset(slot.message for slot in lost if slot.kind == "reasoning")
        self._rendered = [number for number in places.ends if places.slots[number].kind in SPOKEN]
        # The values that may be unlike their stand-ins.
        self._to_check = [(n, slot.kind) for n, slot in slots if slot.kind not in (*SPOKEN, "id")]
        # It takes a row's values, and then the results of the conversions.
        self._layout: Layout | None = None
        self._conversions: list[tuple[int, Convert]] = []

    @property
    def plain_layout(self) -> Layout | None:
        """The layout of all rows, if it takes their values as they are."""
        return None if self._conversions else self._layout

    def learn_layout(self, sketch: Sketch) -> None:
        """For all rows, if the sketch shows that the template only copies or converts values."""
        values, output = sketch.values, sketch.output
        if cuts_a_value(output):
            return
        for kind in {kind for _, kind in self._to_check} & {"arguments", "tool"}:
            for label, write in _AS_JSON.items():
                output = _bracket_json(output, kind, write, label)
        text, held = collapse(output)
        places = Places(text, self._slots)
        cuts = self._cut(places, self._openings)
        if not cuts or CALL_ID.search(text):
            return
        order, conversions = list[int](), list[tuple[int, Convert]]()
        for (number, _, _), written in zip(places.found, held, strict=True):
            known = _AS_JSON if isinstance(values[number], dict) else _AS_TEXT
            if written == PROBE and known is _AS_TEXT:
                order.append(number)
            elif written in known:
                order.append(len(values) + len(conversions))
                conversions.append((number, known[written]))
            else:
                return
        self._layout = cuts.layout(order, self._exact, self._lost_reasoning)
        self._conversions = conversions

    def outline(self, sketch: Sketch) -> Outline | None:
        cuts = None if cuts_a_value(sketch.output) else self._cut(sketch.places, self._openings)
        return cuts.outline(self._exact) if cuts else None

    def lay_out(self, values: list[Any], splitter: Splitter) -> tuple[Layout, list[Any]]:
        """A row's layout, and the values that it takes."""
        if self._layout and all(self._is_usual(values[n], kind) for n, kind in self._to_check):
            values += [convert(values[number]) for number, convert in self._conversions]
            return self._layout, values
        return self._lay_out_alone(splitter.protect(values))

    def _is_usual(self, value: Any, kind: str) -> bool:
        """Whether the template must treat this value as it treated the stand-in."""
        if kind == "arguments":
            return bool(value)
        if kind == "tool":
            if not isinstance(value, dict) or tuple(value) != _TOOL_KEYS:
                return False
            function = value["function"]
            if not isinstance(function, dict) or tuple(function) != _FUNCTION_KEYS:
                return False
            if value["type"] != "function" or not all(function.values()):
                return False
            value = function["name"]
        is_word = isinstance(value, str) and bool(value) and value == value.strip()
        return is_word and value not in self._grammar.template.literals.words

    def _lay_out_alone(self, real: list[Any]) -> tuple[Layout, list[str]]:
        values = [
            bracket(number, value) if slot.kind in SPOKEN else value
            for number, (value, slot) in enumerate(zip(real, self._slots, strict=True))
        ]
        messages, tools = join(self._skeleton, values, self._dialect)
        output = self._grammar.template.render(messages, tools, self._grammar.config, self._prompt)
        text, held = collapse(output)
        places = Places(text, self._slots)
        if lost := find_loss(self._skeleton, places, self._rendered):
            raise refusal(f"would lose {lost}")
        if cuts_a_value(output):
            raise refusal("would lose a part of a message or of its reasoning")
        _check_tools(tools or [], text)
        cuts, exact = self._cut(places, self._openings), self._exact
        if not cuts:
            openings, exact = self._find_openings(values, places)
            cuts = self._cut(places, openings)
            assert cuts
        layout = cuts.layout(range(len(held)), exact, self._lost_reasoning)
        return layout, [text.replace(BREAK, "") for text in held]

    def _find_openings(self, values: list[Any], places: Places) -> tuple[list[Opening], bool]:
        """Those of the turns, and whether each turn stands as it did at serving time."""
        grammar = self._grammar
        messages, tools = join(self._skeleton, values, self._dialect)

        def render(count: int, prompt: bool, mode: dict[str, Any]) -> str:
            output = grammar.template.render(messages[:count], tools, grammar.config | mode, prompt)
            return collapse(output)[0]

        free = grammar.template.variables - set(grammar.config)
        modes = [mode for mode in THINKING_MODES if free.issuperset(mode)]
        prompter = Prompter(render, modes, grammar.marker, grammar.header)
        openings = prompter.openings(self._skeleton, places)
        located = locate(places, openings, self._stops, len(messages))
        assert located
        text, spans = located
        _check_calls(places, spans)
        prompter.check_turns(self._skeleton, text, spans, self._stops)
        return openings, prompter.exact

    def _cut(self, places: Places, openings: list[Opening]) -> Cuts | None:
        """None if the openings do not fit this output."""
        messages = self._skeleton.messages
        if not (located := locate(places, openings, self._stops, len(messages))):
            return None
        text, spans = located
        extents = with_images(places.extents, ("".join(each) for _, each, _ in messages), text)
        cuts = Cuts(text, spans, self._encoder, self._grammar.closers)
        cuts.mark_types(self._skeleton.roles, extents, self._prompt)
        return cuts


def _bracket_json(output: str, kind: str, write: Convert, label: str) -> str:
    """Puts the label between brackets wherever a stand-in of this kind was written whole."""
    before, _, after = write(stand_in(0, Slot(kind, -1))).partition(f"{OPEN}0")
    pattern = rf"{re.escape(before + OPEN)}(\d+){re.escape(after)}"
    return re.sub(pattern, lambda found: bracket(int(found[1]), label), output)


def _unrendered(skeleton: Skeleton, lost: set[Slot]) -> Counter[str]:
    """The messages that lose their reasoning or their speaker's name, by reason."""
    return Counter(
        f"{kind}_not_rendered"
        for kind, message, _ in lost
        if kind == "reasoning" or (kind == "name" and skeleton.messages[message][0] != "tool")
    )


def _check_calls(places: Places, spans: list[Span]) -> None:
    by_message = {span.message: span for span in spans}
    for number, start, _ in places.found:
        kind, message, _ = places.slots[number]
        span = by_message.get(message)
        if kind == "arguments" and span and not span.start <= start < span.stop:
            raise refusal(f"puts a tool call of message {message + 1} outside that turn")


def _check_tools(tools: list[Any], text: str) -> None:
    for tool in tools:
        name = tool.get("function", tool).get("name") if isinstance(tool, dict) else None
        # A template may escape any other name.
        if isinstance(name, str) and name.isascii() and name.isidentifier() and name not in text:
            raise refusal(f"would lose the definition of the tool {name!r}")
