"""From fragments of text and control tokens to ids, for many rows at once."""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache, partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints
from chunkdata.chat.renderer import (
    Conversation,
    ConversationRenderer,
    Rendered,
    Span,
    render_together,
)
from chunkdata.errors import BadSample
from chunkdata.tally import Tally
from chunkdata.tokenizing.backends import Encoded
from chunkdata.tokenizing.tokenizer import Tokenizer

CONTROL, CONSTANT, FORMAT = range(3)
# Merges with nothing, so it can take the space that SentencePiece puts before a text.
_GUARD = "\ue000"
_span = partial(tuple.__new__, Span)  # a third of the time of Span(...)


class Fragment(NamedTuple):
    """A control token's id, a constant text, or a format string for a row's values."""

    kind: int
    value: int | str
    token_type: int
    continues: bool = False  # if so, it gets no prefix space


class Edges(NamedTuple):
    """What the tokenizer does to the text on either side of a control token."""

    strips_before: bool
    strips_after: bool
    continues_after: bool


class Layout:
    """The fragments of a conversation. Its `spans` count fragments."""

    def __init__(
        self,
        fragments: Iterable[Fragment],
        spans: Sequence[Span],
        exact: bool,
        encoder: "Encoder",
        lost_reasoning: Collection[int] = (),
    ) -> None:
        self.spans, self.exact, self.lost_reasoning = spans, exact, lost_reasoning
        self.constants: list[str] = []
        formats: list[str] = []
        table, types = [], []
        for kind, value, token_type, continues in fragments:
            types.append(token_type)
            if isinstance(value, int):
                table.append((kind, value, 0))
                continue
            texts = formats if kind == FORMAT else self.constants
            table.append((kind, len(texts), encoder.guard_tokens if continues else 0))
            texts.append(encoder.guard + value if continues else value)
        self.fills = [pattern.format for pattern in formats]
        # As bytes, which are joined without giving up the GIL for each.
        self.table, self.types = np.array(table, np.int32).tobytes(), bytes(types)


class Joined(NamedTuple):
    """The ids of many rows, end to end."""

    ids: NDArray[np.int32]
    lengths: Ints  # of each fragment
    bounds: Ints  # where each fragment starts, and where the last one stops
    firsts: Ints  # the number of each row's first fragment, and of all fragments

    def spread(self, marks: Iterable[bytes]) -> NDArray[np.uint8]:
        """From a byte for each fragment of each row, one for each token."""
        return np.frombuffer(b"".join(marks), np.uint8).repeat(self.lengths)


class Encoder:
    """Encodes fragments so that they get the ids which they would have in the whole text."""

    def __init__(
        self, tokenizer: Tokenizer, markers: Iterable[str] = (), free: Collection[str] = ()
    ) -> None:
        """Those `markers` that are single tokens count as control tokens too.

        The `free` control tokens are matched in a row's values. All others stay text there, and a
        value that spells one of those is about tokens, so all of it does.
        """
        self._tokenizer, self._ids = tokenizer, tokenizer.probe
        self.controls = {text: n for text, n in tokenizer.control_tokens.items() if text.strip()}
        self.guard, self.guard_tokens = self._find_guard()
        # The tokenizer matches these even in plain text: they were not declared special.
        unprotected = {}
        for marker in sorted(set(markers) - set(self.controls)):
            ids = self._ids(marker, control=True)
            is_token = len(ids) == 1 and tokenizer.decode(ids).strip() == marker
            # An ordinary piece of the vocabulary would give way to its neighbours.
            if is_token and all(ids[0] in self._ids(f"a{c}{marker}{c}a") for c in ("", " ", ".")):
                self.controls[marker] = unprotected[marker] = ids[0]
        self._unprotected_ids = list(unprotected.values())
        self._unprotected = any_of(unprotected)
        self.control = any_of(self.controls)
        self._free, self._free_token = free, any_of(free)
        self._free_initials = {token[0] for token in free}
        self._reserved = any_of(self.controls.keys() - free)
        self.edges = lru_cache(None)(self._edges)
        self.seam = lru_cache(256)(self._seam)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tokenizer, list(self.controls), self._free)

    def _find_guard(self) -> tuple[str, int]:
        decode, size = self._tokenizer.decode, len(self._ids(_GUARD))
        before, whole = self._ids("x."), decode(self._ids("x.a"))
        guarded = self._ids(_GUARD + "a")[size:]
        if guarded and decode(before + self._ids("a")) != whole == decode(before + guarded):
            return _GUARD, size
        return "", 0

    def _edges(self, token: str) -> Edges:
        tight = self._ids(f"a{token}a", control=True)
        return Edges(
            self._ids(f"a \n{token}a", control=True) == tight,
            self._ids(f"a{token}\n a", control=True) == tight,
            self._ids(f"{token}a", control=True)[1:] != self._ids("a"),
        )

    def _seam(self, space: str) -> tuple[int, ...]:
        """Where to cut, counted back from the end of `space`, for the word after it to stand apart
        and the ids to stay those of the whole text. The word's side begins at the last cut."""
        for cuts in ((0,), (1, 0), (1,)):
            ends = [1 + len(space) - back for back in cuts]
            texts = [f"a{space}{word}" for word in ("A", "the", "Hello")]
            if all(self._in_parts(text, ends, self._ids) == self._ids(text) for text in texts):
                return cuts
        return (0,)

    def _in_parts(self, text: str, cuts: list[int], ids: Callable[[str], list[int]]) -> list[int]:
        first, *others = (text[start:stop] for start, stop in pairwise([0, *cuts, len(text)]))
        rest = [ids(self.guard + part)[self.guard_tokens :] for part in others]
        return list(chain(ids(first), *rest))

    def encode(self, rows: Sequence[tuple[Layout, Sequence[str]]], tally: Tally) -> list[Rendered]:
        """Each row is a layout, and the values for its format strings."""
        if not rows:
            return []
        layouts = [layout for layout, _ in rows]
        joined = self.join(layouts, [tuple(values) for _, values in rows], tally)
        ids, types = joined.ids, joined.spread([layout.types for layout in layouts])
        results, at = [], joined.bounds.tolist()
        for layout, (first, last) in zip(layouts, pairwise(joined.firsts.tolist()), strict=True):
            start, spans = at[first], []
            for message, begin, end in layout.spans:
                spans.append(_span((message, at[first + begin] - start, at[first + end] - start)))
            whole = slice(start, at[last])
            lost = layout.lost_reasoning
            results.append(Rendered(ids[whole], spans, types[whole], layout.exact, lost))
        return results

    def join(self, layouts: list[Layout], values: list[tuple[str, ...]], tally: Tally) -> Joined:
        """One or more rows, with one call of the tokenizer and no work for each fragment."""
        texts: list[str] = []
        constants: dict[Layout, int] = {}
        for layout in dict.fromkeys(layouts):
            constants[layout] = len(texts)
            texts += layout.constants
        bases: list[int] = []  # for each row and kind of fragment, the number of its first text
        for layout, own in zip(layouts, values, strict=True):
            bases += 0, constants[layout], len(texts)
            for fill in layout.fills:
                texts.append(fill(*own))
        pool, offsets = self._encode_texts(texts, tally)

        sizes = np.array([0, *[len(layout.types) for layout in layouts]])
        table = np.frombuffer(b"".join([layout.table for layout in layouts]), np.int32)
        kind, value, skip = table.reshape(-1, 3).T
        base = np.array(bases).reshape(-1, 3)[np.arange(len(layouts)).repeat(sizes[1:]), kind]
        # Each fragment's value follows the pool as a text of one token, for the controls' sake.
        own_place = np.arange(len(kind))
        offsets = np.concatenate([offsets, len(pool) + 1 + own_place])
        text = np.where(kind == CONTROL, len(texts) + own_place, base + value)
        starts = offsets[text] + skip
        lengths = np.maximum(offsets[text + 1] - starts, 0)
        bounds = np.concatenate([[0], lengths.cumsum()])
        places = (starts - bounds[:-1]).repeat(lengths)
        places += np.arange(len(places), dtype=np.min_scalar_type(-len(places) - 1))
        return Joined(np.concatenate([pool, value]).take(places), lengths, bounds, sizes.cumsum())

    def _encode_texts(self, texts: list[str], tally: Tally) -> Encoded:
        encoded = self._tokenizer.encode(texts, tally)
        free = {
            number
            for initial in self._free_initials  # much quicker to look for
            for number, text in enumerate(texts)
            if initial in text and self._free_token.search(text) and not self._reserved.search(text)
        }
        forged: list[int] = []
        if self._unprotected_ids:
            places = np.flatnonzero(np.isin(encoded.ids, self._unprotected_ids))
            forged = (np.searchsorted(encoded.offsets, places, "right") - 1).tolist()
        if not free and not forged:
            return encoded
        rows = np.split(encoded.ids, encoded.offsets[1:-1])
        matched = self._tokenizer.encode([texts[number] for number in free], Tally(), control=True)
        for place, number in enumerate(free):
            rows[number] = matched.row(place)
        for number in set(forged):
            cuts = [match.start() + 1 for match in self._unprotected.finditer(texts[number])]
            rows[number] = np.array(self._in_parts(texts[number], cuts, self._data_ids), np.int32)
        return Encoded(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))

    def _data_ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode([text], Tally()).ids.tolist())


class LayoutRenderer(ConversationRenderer):
    """Lays out each conversation, then tokenizes all of them in one call."""

    _encoder: Encoder

    @abstractmethod
    def _lay_out(
        self, conversation: Conversation, generation_prompt: bool, tally: Tally
    ) -> tuple[Layout, list[Any]]: ...

    def render(self, conversation: Conversation, *, generation_prompt: bool = False) -> Rendered:
        tally = Tally()
        row = self._lay_out(conversation, generation_prompt, tally)
        return self._encoder.encode([row], tally)[0]

    def render_all(
        self,
        conversations: Sequence[Conversation],
        tally: Tally,
        *,
        generation_prompt: bool = False,
    ) -> list[Rendered | BadSample]:
        return render_together(
            conversations,
            lambda conversation: self._lay_out(conversation, generation_prompt, tally),
            lambda rows: self._encoder.encode(rows, tally),
        )


def any_of(literals: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the literals; nothing, if there are none."""
    ordered = sorted(literals, key=lambda literal: (-len(literal), literal))
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")
