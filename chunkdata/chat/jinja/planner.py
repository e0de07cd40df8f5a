"""For each shape of conversation, how one template lays it out. Worked out once, on stand-ins."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from chunkdata.chat.encoding import Encoder, Layout
from chunkdata.chat.jinja import probing, skeleton
from chunkdata.chat.jinja.cutting import Cutter, Outline, compare_outlines
from chunkdata.chat.jinja.skeleton import (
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
from chunkdata.chat.renderer import Conversation, Span
from chunkdata.chat.shapes.messages import Roles, read_plain
from chunkdata.errors import BadSample
from chunkdata.reporting import Tally

_CACHED_SHAPES, _CACHED_LONG_SHAPES = 2048, 128
_LONG = 32  # values
_FEW_PADS = 6
# Each kind of whitespace stands outside in one of these and inside in the other.
_PADS = ("\n\n\n\r\n\t   \n\n\n", "  \t\r\n\n\n\n  ")
_USUAL_SPACE = "".join(sorted(set(_PADS[0])))
# By whether whitespace is copied before a text and after it: what is left of the text.
_TRIMS: dict[tuple[bool | None, bool | None], Callable[[str], str]] = {
    (True, True): str,
    (True, False): str.rstrip,
    (False, True): str.lstrip,
    (False, False): str.strip,
}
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
    lost_reasoning: frozenset[int] = frozenset()  # of these messages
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
        self._plain_layout = lru_cache(_CACHED_SHAPES)(self._find_plain_layout)
        self._trims = lru_cache(_CACHED_SHAPES)(self._learn_trims)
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
        config = self.config_of(conversation.generation_config)
        plain = None if conversation.tools else read_plain(conversation.messages)
        if plain and (found := self.lay_out_plain(*plain, config, generation_prompt)):
            return found, plain[1]
        shape, values, pads = self._splitter.split(conversation)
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

    def config_of(self, given: Mapping[str, Any] | None) -> str:
        """As much of a `generation_config` as the template reads, as a key for the caches."""
        if not given:
            return "{}"
        used = {name: given[name] for name in sorted(self._template.variables & set(given))}
        return json.dumps(self._splitter.protect(used))

    def lay_out_plain(
        self, roles: Roles, texts: list[str], config: str, prompt: bool
    ) -> Layout | None:
        """As `lay_out` for what `read_plain` gives, and `texts` become the values.

        None unless the roles alone decide the shape.
        """
        if len(texts) > _LONG or not self._splitter.leaves_whole(texts):
            return None
        trims: list[Callable[[str], str] | None] = []
        for number, text in enumerate(texts):
            if (length := len(text.strip())) < len(text):
                trims = trims or self._trims(roles, config, prompt)
                trim = trims[number]
                if trim is None or len(text.strip(_USUAL_SPACE)) > length:
                    return None
                texts[number] = trim(text)
        return self._plain_layout(roles, config, prompt)

    def _find_plain_layout(self, roles: Roles, config: str, prompt: bool) -> Layout | None:
        plan = self._plan(skeleton.plain_shape(roles), config, prompt)
        return None if isinstance(plan, BadSample) or plan.conversions else plan.layout

    def _learn_trims(
        self, roles: Roles, config: str, prompt: bool
    ) -> list[Callable[[str], str] | None]:
        shape = skeleton.plain_shape(roles)
        rules = self._pad_rules(shape, config, prompt) if self._pads_can_move else {}
        return [_TRIMS.get((rules.get(2 * n), rules.get(2 * n + 1))) for n in range(len(roles))]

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
            if copied is None or pad.strip(_USUAL_SPACE):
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
            rules |= compare_outlines(tidy, outlines, slots, side)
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
        lost = {slot for number, slot in enumerate(places.slots) if number not in places.ends}
        plan.unrendered = _unrendered(shape, lost)
        plan.lost_reasoning = frozenset(slot.message for slot in lost if slot.kind == "reasoning")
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
        plan.conversions, plan.layout.lost_reasoning = conversions, plan.lost_reasoning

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
        layout.lost_reasoning = plan.lost_reasoning
        return layout, [text.replace(skeleton.BREAK, "") for text in held]

    def _cutter(self, plan: Plan, places: Places, text: str, spans: list[Span]) -> Cutter:
        cutter = Cutter(text, self._encoder, plan.grammar.closers)
        cutter.mark_spans(spans)
        roles = [role for role, _, _ in plan.shape.messages]
        extents = skeleton.with_images(places.extents, plan.shape, text)
        cutter.mark_types(roles, extents, plan.generation_prompt)
        return cutter


def _unrendered(shape: Shape, lost: set[Slot]) -> Counter[str]:
    """The messages that lose their reasoning or their speaker's name, by reason."""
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
