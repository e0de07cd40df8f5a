"""The layout of each row under one template. What is learned for a skeleton is kept."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from chunkdata.chat.encoding import Encoder, Layout
from chunkdata.chat.jinja.cutting import Outline
from chunkdata.chat.jinja.drafts import Draft
from chunkdata.chat.jinja.grammar import Grammar
from chunkdata.chat.jinja.skeleton import Pads, Skeleton, Splitter, padded, plain_skeleton
from chunkdata.chat.jinja.sketching import TAG, Sketch, sketch, stand_ins_suffice
from chunkdata.chat.jinja.template import Template
from chunkdata.chat.jinja.whitespace import USUAL_SPACE, Trim, Whitespace, pads_show_all
from chunkdata.chat.renderer import Conversation
from chunkdata.chat.shapes.messages import Roles, read_plain
from chunkdata.errors import BadSample
from chunkdata.tally import Tally

_CACHED_SKELETONS, _CACHED_LONG_SKELETONS = 2048, 128
_LONG = 32  # values
_FEW_PADS = 6


class Layouts:
    """`config` is always a key from `config_of`, and `prompt` asks for a generation prompt."""

    def __init__(self, template: Template, encoder: Encoder) -> None:
        self._template, self._encoder = template, encoder
        self._marker = re.compile(f"{encoder.control.pattern}|{TAG}")
        self._splitter = Splitter(template, encoder.control)
        self._stand_ins_suffice = stand_ins_suffice(template)
        self._pads_can_move = self._stand_ins_suffice and pads_show_all(template.literals)
        self._whitespace = Whitespace(self._outline)
        self._draft = lru_cache(_CACHED_SKELETONS)(self._draft_or_refusal)
        self._long_draft = lru_cache(_CACHED_LONG_SKELETONS)(self._draft_or_refusal)
        self._plain_layout = lru_cache(_CACHED_SKELETONS)(self._find_plain_layout)
        self.grammar = lru_cache(64)(self._grammar)

    def config_of(self, given: Mapping[str, Any] | None) -> str:
        """As much of a `generation_config` as the template reads, as a key for the caches."""
        if not given:
            return "{}"
        used = {name: given[name] for name in sorted(self._template.variables & set(given))}
        return json.dumps(self._splitter.protect(used))

    def lay_out(
        self, conversation: Conversation, prompt: bool, tally: Tally
    ) -> tuple[Layout, list[Any]]:
        """A layout, and the values that it takes."""
        config = self.config_of(conversation.generation_config)
        plain = None if conversation.tools else read_plain(conversation.messages)
        if plain and (layout := self.lay_out_plain(*plain, config, prompt)):
            return layout, plain[1]
        skeleton, values, pads = self._splitter.split(conversation)
        if pads and self._learns_pads(skeleton, values, pads):
            pads = self._whitespace.place(skeleton, values, pads, config, prompt)
        cache = self._long_draft if len(values) > _LONG else self._draft
        draft = cache(padded(skeleton, pads) if pads else skeleton, config, prompt)
        if isinstance(draft, BadSample):
            raise BadSample(str(draft), draft.reason)
        result = draft.lay_out(values, self._splitter)
        if draft.unrendered:
            tally.changed.update(draft.unrendered)
        return result

    def lay_out_plain(
        self, roles: Roles, texts: list[str], config: str, prompt: bool
    ) -> Layout | None:
        """As `lay_out` for what `read_plain` gives, and `texts` become the values.

        None unless the roles alone decide the skeleton.
        """
        if len(texts) > _LONG or not self._splitter.leaves_whole(texts):
            return None
        trims: list[Trim | None] = []
        for number, text in enumerate(texts):
            if (length := len(text.strip())) < len(text):
                if not self._pads_can_move:
                    return None
                trims = trims or self._whitespace.trims(roles, config, prompt)
                trim = trims[number]
                if trim is None or len(text.strip(USUAL_SPACE)) > length:
                    return None
                texts[number] = trim(text)
        return self._plain_layout(roles, config, prompt)

    def _find_plain_layout(self, roles: Roles, config: str, prompt: bool) -> Layout | None:
        draft = self._draft(plain_skeleton(roles), config, prompt)
        return None if isinstance(draft, BadSample) else draft.plain_layout

    def _learns_pads(self, skeleton: Skeleton, values: list[Any], pads: Pads) -> bool:
        """That takes five drafts. It pays if the skeleton will come again, or if one draft would
        have to ask about turns with many kinds of whitespace."""
        is_rare = len(values) > _LONG and any(extras for _, _, extras in skeleton.messages)
        return self._pads_can_move and not (is_rare and len(set(pads.values())) <= _FEW_PADS)

    def _draft_or_refusal(self, skeleton: Skeleton, config: str, prompt: bool) -> Draft | BadSample:
        try:
            draft, sketched = self._new_draft(skeleton, config, prompt)
            if self._stand_ins_suffice:
                draft.learn_layout(sketched)
            return draft
        except BadSample as error:
            return BadSample(str(error), error.reason)  # without the frames that it would hold

    def _outline(self, skeleton: Skeleton, config: str, prompt: bool) -> Outline | None:
        with suppress(BadSample):
            draft, sketched = self._new_draft(skeleton, config, prompt)
            return draft.outline(sketched)
        return None

    def _new_draft(self, skeleton: Skeleton, config: str, prompt: bool) -> tuple[Draft, Sketch]:
        sketched = sketch(self._template, skeleton, json.loads(config), prompt)
        return Draft(skeleton, sketched, self.grammar(config), self._encoder, prompt), sketched

    def _grammar(self, config: str) -> Grammar:
        return Grammar(self._template, json.loads(config), self._marker)
