"""Where assistant turns start and stop in a template's output, found by asking the template."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from chunkdata.chat.jinja.grammar import Stops
from chunkdata.chat.jinja.marks import SLOT_MARK
from chunkdata.chat.jinja.skeleton import SPOKEN, Skeleton
from chunkdata.chat.jinja.sketching import Places
from chunkdata.chat.jinja.template import refusal
from chunkdata.chat.renderer import Span
from chunkdata.errors import BadSample

THINKING_MODES: list[dict[str, Any]] = [
    {"enable_thinking": False},
    {"enable_thinking": True},
    {"thinking": False},
    {"thinking": True},
    {"thinking_mode": "chat"},
    {"thinking_mode": "thinking"},
]
# Each question renders the conversation again. After so many turns, one that looks just like an
# earlier one gets the same answer, or long conversations would take quadratic time.
_ALWAYS_ASKED = 3


class Opening(NamedTuple):
    """A turn starts after `tail`, which follows the slot `anchor` (or the start of the text)."""

    message: int
    anchor: int | None
    tail: str


@dataclass
class Prompter:
    """Renders the first messages of one conversation, and compares them with the whole."""

    render: Callable[[int, bool, dict[str, Any]], str]  # message count, generation prompt, mode
    modes: list[dict[str, Any]]
    marker: re.Pattern[str]
    header: str  # what the generation prompt adds after a user's message
    exact: bool = True

    def openings(self, skeleton: Skeleton, places: Places) -> list[Opening]:
        roles = skeleton.roles
        turns = [index for index, role in enumerate(roles) if role == "assistant"]
        first_user = [*roles, "user"].index("user")
        anchors = {end: number for number, end in places.ends.items()}
        openings: list[Opening] = []
        tails: dict[tuple[Any, ...], str] = {}
        for number, index in enumerate(turns):
            _, constants, extras = skeleton.messages[index]
            reasoning = (extras and extras.reasoning) or ("",)
            starts_blank = any(each[0][:1].isspace() for each in (constants, reasoning))
            end = places.extents.get(index - 1, (0, 0))[1]
            setting = (roles[index - 1], starts_blank, places.text_after(end))
            if end in anchors and setting in tails and _ALWAYS_ASKED <= number < len(turns) - 1:
                openings.append(Opening(index, anchors[end], tails[setting]))
                continue
            opening = self._opening(index, places, starts_blank, greets=index < first_user)
            if end and opening.anchor == anchors.get(end) and not SLOT_MARK.search(opening.tail):
                tails[setting] = opening.tail
            openings.append(opening)
        return openings

    def _opening(self, index: int, places: Places, starts_blank: bool, greets: bool) -> Opening:
        """The end of a prompt that fits, in any thinking mode. A greeting comes before any user."""
        text, fits = places.text, []
        headers = self._beginnings(self.header.lstrip()) if greets else []
        for prompt in self._prompts(index):
            anchor, start, tail = self._tail(prompt, places)
            if greets and headers and not any(header in tail for header in headers):
                continue  # many templates prompt only after a user
            if text.startswith(tail, start):
                if not _inside_whitespace(text, start + len(tail)):
                    fits = [(prompt, Opening(index, anchor, tail))]
                    break
                if starts_blank:
                    fits.append((prompt, Opening(index, anchor, tail)))
        if fits:
            self.exact &= text.startswith(fits[0][0])
            return fits[0][1]
        self.exact &= greets  # nobody prompts for a greeting
        try:
            find = self._after_header if greets else self._partial_opening
            opening = find(index, places)
        except BadSample:  # no prompt can be made
            opening = self._after_header(index, places)
        if opening is None and greets and index in places.extents:  # it has no header
            anchor, start, _ = self._tail(text[: places.extents[index][0]], places)
            opening = Opening(index, anchor, text[start : places.extents[index][0]])
        if opening is None:
            raise refusal(
                f"does not start message {index + 1} as its own generation prompt does, so it is "
                "unknown what the model would generate"
            )
        return opening

    def _prompts(self, index: int) -> Iterator[str]:
        for mode in [{}, *self.modes]:
            try:
                yield self.render(index, True, mode)
            except BadSample:
                continue

    @staticmethod
    def _tail(prompt: str, places: Places) -> tuple[int | None, int, str]:
        """The last slot that prompt and text share, its end in the text, and what follows it."""
        for match in reversed(list(SLOT_MARK.finditer(prompt))):
            number = int(match[1])
            if number in places.ends and places.slots[number].kind in SPOKEN:
                return number, places.ends[number], prompt[match.end() :]
        return None, 0, prompt

    def _beginnings(self, prompt: str) -> list[str]:
        """Its first parts that end at a marker, the longest first."""
        parts = [prompt, *(prompt[: match.start()] for match in self.marker.finditer(prompt))]
        return sorted({*parts, *map(str.rstrip, parts)} - {""}, key=len, reverse=True)

    def _partial_opening(self, index: int, places: Places) -> Opening | None:
        """The prompt opens a channel that this turn lacks: start where the two part."""
        anchor, start, tail = self._tail(self.render(index, True, {}), places)
        before = self._tail(self.render(index, False, {}), places)[2].removesuffix(self.header)
        for part in self._beginnings(tail):
            fits = part[len(before) :].strip() and places.text.startswith(part, start)
            if fits and not (part == tail and _inside_whitespace(places.text, start + len(part))):
                return Opening(index, anchor, part)
        return None

    def _after_header(self, index: int, places: Places) -> Opening | None:
        """With no prompt to go by: start after the header that follows a user's message."""
        text, header = places.text, self.header.lstrip()
        earlier = [n for n, _, _ in places.found if 0 <= places.slots[n].message < index]
        anchor = earlier[-1] if earlier else None
        start = 0 if anchor is None else places.ends[anchor]
        later = (
            at for n, at, _ in places.found if at >= start and places.slots[n].message >= index
        )
        first = next(later, len(text))
        for part in self._beginnings(header):
            end = text.rfind(part, start, first) + len(part)
            if end >= len(part) and not (part == header and _inside_whitespace(text, end)):
                return Opening(index, anchor, text[start:end])
        return None

    def check_turns(
        self, skeleton: Skeleton, text: str, spans: list[Span], stops: list[Stops]
    ) -> None:
        """Notes whether each turn still stands as it did when it was the last."""
        kinds = set()
        for number, (span, stop) in enumerate(zip(spans, stops, strict=True)):
            _, constants, extras = skeleton.messages[span.message]
            kind = (constants, extras and extras.reasoning, stop)
            if self.exact and (number < _ALWAYS_ASKED or kind not in kinds):
                turn = text[: span.stop].removesuffix("" if stop.last else stop.followed)
                try:
                    self.exact = self.render(span.message + 1, False, {}).startswith(turn)
                except BadSample:
                    self.exact = False
            kinds.add(kind)


def _inside_whitespace(text: str, at: int) -> bool:
    """The prompt "<think>\\n" does not fit "<think>\\n\\n</think>" in whole tokens."""
    return text[at - 1 : at].isspace() and text[at : at + 1].isspace()


def locate(
    places: Places, openings: list[Opening], stops: list[Stops], count: int
) -> tuple[str, list[Span]] | None:
    """The text, with a last stop token if it lacked one, and the turns' spans in characters.

    None if the openings, which were found in another text, do not fit this one.
    """
    text, spans = places.text, list[Span]()
    for (index, anchor, tail), stop in zip(openings, stops, strict=True):
        start = 0 if anchor is None else places.ends.get(anchor)
        if start is None or not text.startswith(tail, start):
            return None
        start += len(tail)
        first, last = places.extents.get(index, (start, start))
        ends = [(at, at + len(m)) for m in stop[:2] if m and (at := text.find(m, last)) >= 0]
        if not ends and stop.last is None and index == count - 1:
            text = text.removesuffix(stop.dangling) + stop.followed
            ends = [(len(text), len(text))]
        if not ends:
            raise refusal(f"puts no stop token after message {index + 1}")
        end = min(ends)[1]
        others = places.speakers(start, end) - {index}
        if others or first < start or (spans and start < spans[-1].stop):
            raise refusal(f"does not keep message {index + 1} together as one turn of its own")
        spans.append(Span(index, start, end))
    return text, spans
