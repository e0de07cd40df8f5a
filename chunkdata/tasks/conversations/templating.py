"""What a sample holds that is the template's to write: stop tokens, a frame, documents, names."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from chunkdata.chat.controls import STOPS
from chunkdata.chat.renderer import Conversation, ConversationRenderer
from chunkdata.chat.shapes.doubts import Doubt
from chunkdata.chat.shapes.sample import Sample
from chunkdata.chat.shapes.values import texts_in, without_nulls
from chunkdata.errors import BadSample
from chunkdata.tally import Tally

_ASKED, _CITED = "Zanzibar", "Timbuktu"  # words to look for in a template's output
# How chat templates spell their markers, whatever the tokenizer at hand makes of them.
_MARKERS = (
    r"[<〈][|｜][^<>\s]{1,30}[>〉]|<\w{1,20}[|｜]>|\[\|\w+\|\]|\[/?(INST|SYSTEM_PROMPT|gMASK)\]"
    r"|</?s>|<\w{0,9}:?[be]os>|<(start|end)_of_\w+>|<(SPECIAL|extra_id)_\d+>|<assistant>"
)
_ROLE = re.compile(r"user|assistant|human|/INST", re.IGNORECASE)
_HEADER_LENGTH = 60
_SPELLED_HEADER = re.compile(r"(\n(### )?(Assistant|Response)|ASSISTANT):\s*$")


@dataclass
class Templating:
    renderer: ConversationRenderer | None
    allow_control_tokens: bool
    masks_bare_prompts: bool  # SFT would train all of a bare text, and so the prompt too.

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        """The tokens that end an answer for this model."""
        if not (renderer := self.renderer):
            return ()
        own, eos = renderer.tokenizer.control_tokens, renderer.tokenizer.eos_id
        known = (token for token in own if token in STOPS or own[token] == eos)
        return tuple(token for token in (*renderer.stop_tokens, *known) if token.strip())

    @cached_property
    def endings(self) -> tuple[str, ...]:
        return (*self._stops, *STOPS) if self.renderer else ()

    def unstop(self, sample: Sample, tally: Tally) -> list[Doubt]:
        """Takes the stop token's text off the end of answers, since the renderer adds the token."""
        found = []

        def bare(text: Any) -> Any:
            if not isinstance(text, str) or not text.rstrip().endswith(self.endings):
                return text
            if text.rstrip().endswith(self._stops):
                tally.changed["stop_token_text"] += 1
            while stop := next((s for s in self._stops if text.rstrip().endswith(s)), None):
                text = text.rstrip().removesuffix(stop)
            # "</s>" also ends text that is struck out in HTML.
            if text.rstrip().endswith(STOPS) and "<s>" not in text:
                cause = "an answer ends with another model's stop token, which would be spelled."
                found.append(("foreign_stop_token", f"{cause} Take it off in a transform."))
            return text

        sample.response = bare(sample.response)
        for messages in sample.messages, sample.chosen, sample.rejected:
            for message in messages or ():
                if message["role"] == "assistant":
                    message["content"] = bare(message["content"])
        return found

    def _probe(self, config: dict[str, Any] | None = None) -> str:
        """The generation prompt for one word. Empty if there is none."""
        asked = Conversation([{"role": "user", "content": _ASKED}], None, config)
        # A user's renderer may be made for its own rows alone, and fail in any way on this one.
        with suppress(Exception):
            if self.renderer:
                rendered = self.renderer.render(asked, generation_prompt=True)
                return self.renderer.tokenizer.decode(rendered.ids)
        return ""

    def ground(self, sample: Sample, name: str) -> bool:
        """Gives the documents to the template in a form in which it writes them, if it has one."""
        given, config = without_nulls(sample.documents), sample.generation_config or {}
        items = given if isinstance(given, list) else [given]
        usual = [item if isinstance(item, Mapping) else {"text": item} for item in items]
        for variable, value in ((name, given), ("documents", usual)):
            if variable not in config and _CITED in self._probe(config | {variable: _cited(value)}):
                sample.generation_config = config | {variable: value}
                return True
        return False

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """The end of what the template writes before a prompt, and all that it writes after."""
        before, _, after = self._probe().partition(_ASKED)
        return before.strip()[-6:], after.strip()

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        own = self.renderer.tokenizer.control_tokens if self.renderer else ()
        return re.compile("|".join([_MARKERS, *map(re.escape, own)]))

    def _is_templated(self, prompt: str) -> bool:
        """By this template, or by any other whose markers stand at both ends."""
        opener, closer = self._frame
        if prompt.endswith(closer) and opener in prompt:
            return True
        if prompt[:1].isalnum() or not self._marker.match(prompt):
            return False
        return bool(self._marker.search(prompt[1:][-_HEADER_LENGTH:]) and _ROLE.search(prompt))

    def untemplate(self, sample: Sample, prompt: str) -> list[Doubt]:
        """Keeps a prompt that has been through a chat template from going through one again."""
        if not self._frame[1]:  # The renderer has no template.
            return []
        if not self._is_templated(prompt):
            if prompt[-1:] != ":" or not _SPELLED_HEADER.search(prompt[-_HEADER_LENGTH:]):
                return []
            cause = "a prompt ends with a speaker's name, and the chat template adds its own."
            return [("templated_prompt", f'{cause} Give messages, or pass renderer="plain".')]
        takes_text = self.masks_bare_prompts and not sample.messages
        if not takes_text or not self.allow_control_tokens:
            other = ", or pass allow_control_tokens=True to use it as it is" * takes_text
            raise BadSample(
                "this prompt has been through a chat template already, and would go through one "
                f"again. Give its messages instead{other}.",
                "templated_prompt",
            )
        sample.text, sample.prompt = sample.prompt, None
        for message in (sample.chosen or []) + (sample.rejected or []):
            answer = str(message["content"]).rstrip()
            if answer.endswith((">", "]")):  # Nothing is scored after the stop token.
                message["content"] = answer
        return []


def _cited(value: Any) -> Any:
    """A stand-in for documents, with a word to look for in place of their longest text."""
    longest = max(texts_in(value), key=len, default="")

    def replaced(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: replaced(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return list(map(replaced, item))
        return _CITED if item == longest else "x"

    return replaced(value)


def merged_speakers(sample: Sample, renderer: ConversationRenderer) -> Iterator[Doubt]:
    """One doubt, if a role has several speakers and the renderer does not tell them apart.

    A role's only name says nothing that the role does not, and a tool's follows from its call.
    """
    for side in sample.chosen or [], sample.rejected or []:
        whole = Conversation(sample.conversation() + side, sample.tools, sample.generation_config)
        named = [each for each in whole.messages if "name" in each and each["role"] != "tool"]
        for role in dict.fromkeys(each["role"] for each in named):
            names = [*dict.fromkeys(each["name"] for each in named if each["role"] == role)]
            if len(names) > 1 and _is_rendered_alike(whole, role, names[0], renderer):
                yield (
                    "unrendered_speakers",
                    f"the chat template leaves out the names of {names[0]!r} and {names[1]!r}, so "
                    f"both would speak as one {role}. Write the names into the content in a "
                    "transform, or pass a chat_template that does.",
                )
                return


def _is_rendered_alike(
    given: Conversation, role: str, name: str, renderer: ConversationRenderer
) -> bool:
    """With one name for all named messages of that role."""
    messages = [
        each | {"name": name} if each["role"] == role and "name" in each else each
        for each in given.messages
    ]
    first, second = renderer.render_all([given, replace(given, messages=messages)], Tally())
    if isinstance(first, BadSample) or isinstance(second, BadSample):
        return False  # The task's own render reports it.
    return first.ids.tobytes() == second.ids.tobytes()
