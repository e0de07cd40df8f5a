"""Cutting a template's output into fragments: at control tokens, turns and changes of role."""

from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from chunkdata.chat.encoding import CONSTANT, CONTROL, FORMAT, Edges, Encoder, Fragment, Layout
from chunkdata.chat.jinja.images import Extents
from chunkdata.chat.jinja.marks import BREAK, SLOT_MARK
from chunkdata.chat.renderer import TOKEN_TYPES, Span

_AT_START, _AFTER_TEXT = Edges(False, False, False), Edges(False, False, True)


class Outline(NamedTuple):
    """All that decides ids and masks, written out between the slots for comparison."""

    gaps: list[str]
    numbers: list[int]
    exact: bool


class Cuts:
    """Of a collapsed output. Its `spans` count characters, and `closers` end messages."""

    def __init__(
        self, text: str, spans: list[Span], encoder: Encoder, closers: Collection[str]
    ) -> None:
        self._text, self._encoder, self._closers = text, encoder, closers
        self._controls = {match.start(): match for match in encoder.control.finditer(text)}
        self._cuts = {0, len(text), *self._controls}
        self._cuts.update(match.end() for match in self._controls.values())
        self._types: dict[int, int] = {}
        self._spans: list[Span] = []
        for message, start, stop in spans:
            self._spans.append(Span(message, self._cut_before_word(start), stop))
            self._cuts.add(stop)

    def mark_types(self, roles: list[str], extents: Extents, generation_prompt: bool) -> None:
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

    def layout(self, order: Iterable[int], exact: bool, lost_reasoning: Collection[int]) -> Layout:
        """`order` says which of a row's values goes into each slot, from left to right."""
        cuts = sorted(self._cuts)
        fragment_at = {cut: number for number, cut in enumerate(cuts)}
        spans = [Span(message, fragment_at[a], fragment_at[b]) for message, a, b in self._spans]
        numbers = iter(order)

        def numbered(fragment: Fragment) -> Fragment:
            text = str(fragment.value).replace("{", "{{").replace("}", "}}")
            return fragment._replace(value=SLOT_MARK.sub(lambda _: f"{{{next(numbers)}}}", text))

        fragments = (numbered(f) if f.kind == FORMAT else f for f in self._fragments(cuts))
        return Layout(fragments, spans, exact, self._encoder, lost_reasoning)

    def outline(self, exact: bool) -> Outline:
        cuts = sorted(self._cuts)
        ends = {at for span in self._spans for at in span[1:]}
        parts = (
            f"\0{cut in ends} {kind} {token_type} {continues} {value}"
            for cut, (kind, value, token_type, continues) in zip(
                cuts, self._fragments(cuts), strict=False
            )
        )
        pieces = SLOT_MARK.split("".join(parts))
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
            kind = FORMAT if SLOT_MARK.search(text) else CONSTANT
            yield Fragment(kind, text, token_type, behind.continues_after)
            if text:
                behind = _AFTER_TEXT
