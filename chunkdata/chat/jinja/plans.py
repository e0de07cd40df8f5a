"""For each shape of conversation, how one template lays it out. Worked out once, on stand-ins."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from chunkdata.chat.encoding import CONSTANT, CONTROL, FORMAT, Edges, Encoder, Fragment, Layout
from chunkdata.chat.jinja import probing, skeleton
from chunkdata.chat.jinja.skeleton import (
    BREAK,
    SLOT,
    SPOKEN,
    Dialect,
    Pads,
    Shape,
    Slot,
    bracket,
    collapse,
)
from chunkdata.chat.jinja.template import Template, refusal
from chunkdata.chat.jinja.turns import TAG, THINKING_MODES, Opening, Places, Prompter, Stops, locate
from chunkdata.chat.renderer import TOKEN_TYPES, Conversation, Span
from chunkdata.errors import BadSample
from chunkdata.reporting import Tally

_AT_START, _AFTER_TEXT = Edges(False, False, False), Edges(False, False, True)


class Outline(NamedTuple):
    """All that decides ids and masks, written out between the slots for comparison."""

    gaps: list[str]
    numbers: list[int]
    exact: bool


class Cutter:
    def __init__(self, text: str, encoder: Encoder, closers: Collection[str]) -> None:
        self._text, self._encoder, self._closers = text, encoder, closers
        self._controls = {match.start(): match for match in encoder.control.finditer(text)}
        self._cuts = {0, len(text), *self._controls}
        self._cuts.update(match.end() for match in self._controls.values())
        self._types: dict[int, int] = {}
        self._spans: list[Span] = []

    def mark_spans(self, spans: list[Span]) -> None:
        for message, start, stop in spans:
            self._spans.append(Span(message, self._cut_before_word(start), stop))
            self._cuts.add(stop)

    def mark_types(
        self, roles: list[str], extents: dict[int, tuple[int, int]], generation_prompt: bool
    ) -> None:
        extents = extents | {message: (start, stop) for message, start, stop in self._spans}
        turns = sorted((*extent, roles[message]) for message, extent in extents.items())
        if generation_prompt:
            turns.append((len(self._text), len(self._text), "assistant"))
        end, previous = 0, None
        for start, stop, role in turns:
            cut = end if previous == "assistant" else self._cut_between(end, start, role)
            if cut is not None:
                self._types[cut] = TOKEN_TYPES[role]
            end, previous = stop, role

    def _cut_between(self, end: int, start: int, role: str) -> int | None:
        """A message includes its header and its closing token, where control tokens show them."""
        between = list(self._encoder.control.finditer(self._text, end, start))
        if closing := [match for match in between if match[0] in self._closers]:
            return closing[-1].end()
        if end == 0:
            return 0
        if between:
            return between[0].start()
        if role == "assistant":
            return start
        spaces = [at for at in range(end, start) if self._text[at].isspace()]
        return self._cut_before_word(spaces[-1] + 1) if spaces else None

    def _cut_before_word(self, at: int) -> int:
        before = self._text[max(at - 16, 0) : at]
        space = before[len(before.rstrip()) :]
        is_word = at not in self._controls and self._text[at : at + 1].strip()
        cuts = [at - back for back in (self._encoder.seam(space) if space and is_word else (0,))]
        self._cuts.update(cuts)
        return cuts[-1]

    def layout(self, fields: Iterable[int], exact: bool) -> Layout:
        """`fields` says which of a row's values goes into each slot, from left to right."""
        cuts = sorted(self._cuts)
        fragment_at = {cut: number for number, cut in enumerate(cuts)}
        spans = [Span(message, fragment_at[a], fragment_at[b]) for message, a, b in self._spans]
        numbers = iter(fields)

        def with_fields(fragment: Fragment) -> Fragment:
            text = str(fragment.value).replace("{", "{{").replace("}", "}}")
            return fragment._replace(value=SLOT.sub(lambda _: f"{{{next(numbers)}}}", text))

        fragments = (with_fields(f) if f.kind == FORMAT else f for f in self._fragments(cuts))
        return Layout(fragments, spans, exact, self._encoder)

    def outline(self, exact: bool) -> Outline:
        cuts = sorted(self._cuts)
        ends = {at for span in self._spans for at in span[1:]}
        parts = (
            f"\0{cut in ends} {kind} {token_type} {continues} {value}"
            for cut, (kind, value, token_type, continues) in zip(
                cuts, self._fragments(cuts), strict=False
            )
        )
        pieces = SLOT.split("".join(parts))
        return Outline(pieces[::2], list(map(int, pieces[1::2])), exact)

    def _fragments(self, cuts: list[int]) -> Iterator[Fragment]:
        encoder, token_type = self._encoder, TOKEN_TYPES["system"]
        behind = _AT_START
        for start, stop in pairwise(cuts):
            token_type = self._types.get(start, token_type)
            text = self._text[start:stop]
            if start in self._controls:
                behind = encoder.edges(text)
                yield Fragment(CONTROL, encoder.controls[text], token_type)
                continue
            if behind.strips_after:
                text = text.lstrip()
            if stop in self._controls and encoder.edges(self._controls[stop][0]).strips_before:
                text = text.rstrip()
            text = text.replace(BREAK, "")
            kind = FORMAT if SLOT.search(text) else CONSTANT
            yield Fragment(kind, text, token_type, behind.continues_after)
            if text:
                behind = _AFTER_TEXT


# For each shape of conversation, how one template lays it out. Worked out once, on stand-ins.

_CACHED_SHAPES, _CACHED_LONG_SHAPES = 2048, 128
_LONG = 32  # values
_FEW_PADS = 6
# Each kind of whitespace stands outside in one of these and inside in the other.
_PADS = ("\n\n\n\r\n\t   \n\n\n", "  \t\r\n\n\n\n  ")
_TOOL_KEYS, _FUNCTION_KEYS = ("type", "function"), ("name", "description", "parameters")


@dataclass
class Plan:
    shape: Shape
    slots: list[Slot]
    dialect: Dialect
    config: dict[str, Any]
    generation_prompt: bool
    grammar: probing.Grammar
    stops: list[Stops]
    openings: list[Opening] = field(default_factory=list)
    exact: bool = True
    words: list[int] = field(default_factory=list)  # the content and reasoning that is rendered
    unrendered: Counter[str] = field(default_factory=Counter)
    # None if the template does more with the values than to copy them or write them as JSON.
    layout: Layout | None = None
    # The layout's fields are the row's values, and then the results of these.
    conversions: list[tuple[int, Callable[[Any], str]]] = field(default_factory=list)
    # The values that may be unlike their stand-ins.
    to_check: list[tuple[int, str]] = field(default_factory=list)


class LayoutPlanner:
    def __init__(self, template: Template, encoder: Encoder) -> None:
        self._template, self._encoder = template, encoder
        self._marker = re.compile(f"{encoder.control.pattern}|{TAG}")
        self._splitter = skeleton.Splitter(template, encoder.control)
        self._stand_ins_suffice = probing.stand_ins_suffice(template)
        self._plan = lru_cache(_CACHED_SHAPES)(self._plan_or_refusal)
        self._long_plan = lru_cache(_CACHED_LONG_SHAPES)(self._plan_or_refusal)
        self._pad_rules = lru_cache(_CACHED_SHAPES)(self._learn_pad_rules)
        # What the template does to other whitespace than the probes' could not be seen.
        _, rewritten, tested = template.literals
        unseen = tested | {each for each in rewritten if each not in _PADS[0]}
        self._pads_can_move = self._stand_ins_suffice and not any(map(str.isspace, unseen))
        self.grammar = lru_cache(64)(self._grammar)

    def lay_out(
        self, conversation: Conversation, generation_prompt: bool, tally: Tally
    ) -> tuple[Layout, list[Any]]:
        """A layout, and the values for its fields."""
        shape, values, pads = self._splitter.split(conversation)
        config = "{}"
        if given := conversation.generation_config:
            used = {name: given[name] for name in sorted(self._template.variables & set(given))}
            config = json.dumps(self._splitter.protect(used))
        if pads:
            shape = self._place_pads(shape, values, pads, config, generation_prompt)
        cache = self._long_plan if len(values) > _LONG else self._plan
        plan = cache(shape, config, generation_prompt)
        if isinstance(plan, BadSample):
            raise BadSample(str(plan), plan.reason)
        layout = plan.layout
        if layout and all(self._is_usual(values[number], kind) for number, kind in plan.to_check):
            values += [convert(values[number]) for number, convert in plan.conversions]
        else:
            layout, values = self._lay_out_directly(plan, values)
        if plan.unrendered:
            tally.changed.update(plan.unrendered)
        return layout, values

    def _place_pads(
        self, shape: Shape, values: list[Any], pads: Pads, config: str, prompt: bool
    ) -> Shape:
        """Whitespace that the template copies joins its value, and what it trims is dropped.
        Only the rest goes into the shape."""
        # Learning takes five plans. That pays if the shape will come again, or if a plan would
        # have to ask about turns with many kinds of whitespace.
        is_rare = len(values) > _LONG and any(extras for _, _, extras in shape.messages)
        if not self._pads_can_move or (is_rare and len(set(pads.values())) <= _FEW_PADS):
            return skeleton.padded(shape, pads)
        rules, rest = self._pad_rules(shape, config, prompt), {}
        for edge, pad in pads.items():
            copied = rules.get(edge)
            if copied is None or pad.strip(_PADS[0]):
                rest[edge] = pad
            elif copied:
                number = edge // 2
                values[number] = values[number] + pad if edge % 2 else pad + values[number]
        return skeleton.padded(shape, rest) if rest else shape

    def _learn_pad_rules(self, shape: Shape, config: str, prompt: bool) -> dict[int, bool]:
        """For the edges where whitespace changes nothing else: whether it is copied."""
        slots, tidy = skeleton.slots_of(shape), self._outline(shape, config, prompt)
        rules: dict[int, bool] = {}
        for side in (0, 1):
            edges = range(side, 2 * len(slots), 2)
            shapes = {pad: skeleton.padded(shape, dict.fromkeys(edges, pad)) for pad in _PADS}
            outlines = {pad: self._outline(each, config, prompt) for pad, each in shapes.items()}
            rules |= _compare_outlines(tidy, outlines, slots, side)
        return rules

    def _outline(self, shape: Shape, config: str, prompt: bool) -> Outline | None:
        with suppress(BadSample):
            plan, (_, _, output, places) = self._draft(shape, config, prompt)
            located = locate(places, plan.openings, plan.stops, len(shape.messages))
            if located and not skeleton.cuts_a_value(output):
                return self._cutter(plan, places, *located).outline(plan.exact)
        return None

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
        return is_word and value not in self._template.literals.words

    def _grammar(self, config: str) -> probing.Grammar:
        return probing.Grammar(self._template, json.loads(config), self._marker)

    def _plan_or_refusal(self, shape: Shape, config: str, prompt: bool) -> Plan | BadSample:
        try:
            plan, (_, values, output, _) = self._draft(shape, config, prompt)
            if self._stand_ins_suffice and not skeleton.cuts_a_value(output):
                self._add_layout(plan, values, output)
            return plan
        except BadSample as error:
            return BadSample(str(error), error.reason)  # without the frames that it would hold

    def _draft(self, shape: Shape, config: str, prompt: bool) -> tuple[Plan, probing.Sketch]:
        """A plan with no layout yet."""
        options = json.loads(config)
        sketch = probing.sketch(self._template, shape, options, prompt)
        dialect, values, _, places = sketch
        grammar = self.grammar(config)
        stops = [
            grammar.stops(bool(extras and extras.call_ids))
            for role, _, extras in shape.messages
            if role == "assistant"
        ]
        plan = Plan(shape, places.slots, dialect, options, prompt, grammar, stops)
        plan.openings, plan.exact = self._find_openings(plan, values, places)
        plan.unrendered = _unrendered(shape, places)
        plan.words = [number for number in places.ends if plan.slots[number].kind in SPOKEN]
        plan.to_check = [
            (number, slot.kind)
            for number, slot in enumerate(plan.slots)
            if slot.kind not in (*SPOKEN, "id")
        ]
        return plan, sketch

    def _find_openings(
        self, plan: Plan, values: list[Any], places: Places
    ) -> tuple[list[Opening], bool]:
        messages, tools = skeleton.join(plan.shape, values, plan.dialect)

        def render(count: int, prompt: bool, mode: dict[str, Any]) -> str:
            output = self._template.render(messages[:count], tools, plan.config | mode, prompt)
            return collapse(output)[0]

        free = self._template.variables - set(plan.config)
        modes = [mode for mode in THINKING_MODES if free.issuperset(mode)]
        prompter = Prompter(render, modes, self._marker, plan.grammar.header)
        openings = prompter.openings(plan.shape, places)
        located = locate(places, openings, plan.stops, len(messages))
        assert located
        text, spans = located
        _check_calls(places, spans)
        prompter.check_turns(plan.shape, text, spans, plan.stops)
        return openings, prompter.exact

    def _add_layout(self, plan: Plan, values: list[Any], output: str) -> None:
        converters = dict(skeleton.ESCAPES)
        for kind in {kind for _, kind in plan.to_check} & {"arguments", "tool"}:
            for style, write in enumerate(skeleton.JSON_STYLES):
                output = skeleton.bracket_json(output, kind, write, f"JSON {style}")
                converters[f"JSON {style}"] = write
        text, held = collapse(output)
        places = Places(text, plan.slots)
        located = locate(places, plan.openings, plan.stops, len(plan.shape.messages))
        if not located or skeleton.ID.search(text):
            return
        fields: list[int] = []
        conversions: list[tuple[int, Callable[[Any], str]]] = []
        for (number, _, _), written in zip(places.found, held, strict=True):
            if isinstance(values[number], dict) != written.startswith("JSON"):
                return
            if written == skeleton.PROBE:
                fields.append(number)
            elif written in converters:
                fields.append(len(values) + len(conversions))
                conversions.append((number, converters[written]))
            else:
                return
        plan.layout = self._cutter(plan, places, *located).layout(fields, plan.exact)
        plan.conversions = conversions

    def _lay_out_directly(self, plan: Plan, real: list[Any]) -> tuple[Layout, list[str]]:
        """One render of the real values, with the turns found as in the plan."""
        values = [
            bracket(number, value) if slot.kind in SPOKEN else value
            for number, (value, slot) in enumerate(
                zip(self._splitter.protect(real), plan.slots, strict=True)
            )
        ]
        messages, tools = skeleton.join(plan.shape, values, plan.dialect)
        output = self._template.render(messages, tools, plan.config, plan.generation_prompt)
        text, held = collapse(output)
        places = Places(text, plan.slots)
        if lost := probing.find_loss(plan.shape, places, plan.words):
            raise refusal(f"would lose {lost}")
        if skeleton.cuts_a_value(output):
            raise refusal("would lose a part of a message or of its reasoning")
        for tool in tools or ():
            name = tool.get("function", tool).get("name") if isinstance(tool, dict) else None
            if (
                isinstance(name, str)
                and name.isascii()
                and name.isidentifier()
                and name not in text
            ):
                raise refusal(f"would lose the definition of the tool {name!r}")
        exact = plan.exact
        located = locate(places, plan.openings, plan.stops, len(messages))
        if located is None:
            openings, exact = self._find_openings(plan, values, places)
            located = locate(places, openings, plan.stops, len(messages))
            assert located
        layout = self._cutter(plan, places, *located).layout(range(len(held)), exact)
        return layout, [text.replace(skeleton.BREAK, "") for text in held]

    def _cutter(self, plan: Plan, places: Places, text: str, spans: list[Span]) -> Cutter:
        cutter = Cutter(text, self._encoder, plan.grammar.closers)
        cutter.mark_spans(spans)
        roles = [role for role, _, _ in plan.shape.messages]
        cutter.mark_types(roles, places.extents, plan.generation_prompt)
        return cutter


def _compare_outlines(
    tidy: Outline | None, padded: dict[str, Outline | None], slots: list[Slot], side: int
) -> dict[int, bool]:
    """The rules for whitespace before the values (side 0) or after them (side 1)."""
    copied: dict[int, bool] = {}
    unsafe = set()  # messages
    for pad, other in padded.items():
        if not tidy or not other or (tidy.exact, tidy.numbers) != (other.exact, other.numbers):
            return {}
        neighbours = [None, *tidy.numbers] if side else [*tidy.numbers, None]
        for number, gap, found in zip(neighbours, tidy.gaps, other.gaps, strict=True):
            is_copy = found == (pad + gap if side else gap + pad)
            if number is None:
                if found != gap:
                    return {}
            elif copied.setdefault(number, is_copy) != is_copy or not (is_copy or found == gap):
                unsafe.add(slots[number].message)
    return {
        2 * number + side: copied.get(number, False)
        for number, slot in enumerate(slots)
        if slot.kind in SPOKEN and slot.message not in unsafe
    }


def _unrendered(shape: Shape, places: Places) -> Counter[str]:
    """The messages that lose their reasoning or their speaker's name, by reason."""
    lost = {slot for number, slot in enumerate(places.slots) if number not in places.ends}
    return Counter(
        f"{kind}_not_rendered"
        for kind, message, _ in lost
        if kind == "reasoning" or (kind == "name" and shape.messages[message][0] != "tool")
    )


def _check_calls(places: Places, spans: list[Span]) -> None:
    by_message = {span.message: span for span in spans}
    for number, start, _ in places.found:
        kind, message, _ = places.slots[number]
        span = by_message.get(message)
        if kind == "arguments" and span and not span.start <= start < span.stop:
            raise refusal(f"puts a tool call of message {message + 1} outside that turn")
