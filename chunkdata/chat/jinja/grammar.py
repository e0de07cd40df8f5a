"""Which markers stop a turn, learned from the sketches of a few short conversations."""

import re
from typing import Any, NamedTuple

from chunkdata.chat.jinja.skeleton import Skeleton
from chunkdata.chat.jinja.sketching import ANSWER, CALL, QUESTION, RESULT, sketch
from chunkdata.chat.jinja.template import Template, refusal


class Stops(NamedTuple):
    """The markers that end a turn: as the last one, and when the conversation goes on."""

    last: str | None  # None where the next role's opener does the job
    followed: str
    dangling: str = ""  # the opener of a next turn, if the template always ends with one


class Grammar:
    """How a template opens and closes turns under one `generation_config`.

    The text after an answer shows its habit, as the last turn and as followed by another. Most
    templates close both alike, and the last marker that they share stops the turn. Some close them
    with different markers. Some close nothing, and the model stops by opening the next role's turn.
    """

    def __init__(self, template: Template, config: dict[str, Any], marker: re.Pattern[str]) -> None:
        self.template, self.config, self.marker = template, config, marker
        head, asked = self._gaps(QUESTION)
        self.header = self._gaps(QUESTION, generation_prompt=True)[-1].removeprefix(asked)
        _, between, last = self._gaps(QUESTION, ANSWER)
        followed = self._gaps(QUESTION, ANSWER, QUESTION)[2]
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
            last, followed = self._after(2, QUESTION, CALL), self._after(2, QUESTION, CALL, RESULT)
            self._call_stops = self._find_stops(last, followed)
        return self._call_stops

    def _find_dangling(self, head: str, between: str, as_last: str, as_followed: str) -> str:
        """The end of `as_last` that already opens another turn, and so stops none."""
        bos, eos = (self.template.named_tokens.get(f"{name}_token") for name in ("bos", "eos"))
        markers = self.marker.findall(head)
        openers = set(markers[: 2 if markers[:1] == [bos] else 1])
        closers = self.marker.findall(between)[:1]
        if closers and as_last.strip() == as_followed.strip():  # look past a default system message
            openers.update(self.marker.findall(head.rpartition(closers[0])[2])[:1])
        for number, match in enumerate(self.marker.finditer(as_last)):
            opens_any = number > 0 and match[0] in openers and match[0] not in closers
            opens_answer = not self.header and match[0] in between and match[0] not in as_followed
            if (opens_any or opens_answer) and match[0] != eos:
                return as_last[match.start() :]
        return ""

    def _find_stops(self, as_last: str, as_followed: str) -> Stops:
        as_last = as_last.removesuffix(self._dangling)
        last, followed = (list(self.marker.finditer(text)) for text in (as_last, as_followed))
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
        places = sketch(self.template, Skeleton(messages, 0), self.config, generation_prompt).places
        after = [places.text_after(places.ends[slot]) for slot in range(len(messages))]
        return [places.text_after(0), *after]

    def _after(self, slot: int, *messages: Any) -> str:
        """The text from the end of a slot to the next one."""
        places = sketch(self.template, Skeleton(messages, 0), self.config).places
        return places.text_after(places.ends[slot])
