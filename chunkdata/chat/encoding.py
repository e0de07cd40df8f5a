"""From fragments of text and control tokens to ids, for many rows at once."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from chunkdata.chat.renderer import Conversation, ConversationRenderer, Rendered, Span
from chunkdata.errors import BadSample
from chunkdata.reporting import Tally
from chunkdata.tokenizing.backends import Encoded
from chunkdata.tokenizing.tokenizer import Tokenizer

CONTROL, CONSTANT, FORMAT = range(3)
# Merges with nothing, so it can take the space that SentencePiece puts before a text.
_GUARD = "\ue000"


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
        self, fragments: Iterable[Fragment], spans: Sequence[Span], exact: bool, encoder: "Encoder"
    ) -> None:
        self.spans, self.exact = spans, exact
        self.constants: list[str] = []
        self.formats: list[str] = []
        table = []
        for kind, value, token_type, continues in fragments:
            if isinstance(value, int):
                table.append((kind, value, token_type, 0))
                continue
            texts = self.formats if kind == FORMAT else self.constants
            table.append((kind, len(texts), token_type, encoder.guard_tokens if continues else 0))
            texts.append(encoder.guard + value if continues else value)
        self.table = np.array(table, np.int64).reshape(-1, 4)


class Encoder:
    """Encodes fragments so that they get the ids which they would have in the whole text."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str] = ()) -> None:
        """Those `markers` that are single tokens count as control tokens too."""
        self._tokenizer = tokenizer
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
        self.edges = lru_cache(None)(self._edges)
        self.seam = lru_cache(256)(self._seam)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._tokenizer, list(self.controls))

    def _ids(self, text: str, control: bool = False) -> list[int]:
        return list(self._tokenizer.encode([text], Tally(), control=control).ids.tolist())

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
            if all(self._in_parts(text, ends) == self._ids(text) for text in texts):
                return cuts
        return (0,)

    def _in_parts(self, text: str, cuts: list[int]) -> list[int]:
        first, *others = (text[start:stop] for start, stop in pairwise([0, *cuts, len(text)]))
        rest = [self._ids(self.guard + part)[self.guard_tokens :] for part in others]
        return list(chain(self._ids(first), *rest))

    def encode(self, rows: Sequence[tuple[Layout, Sequence[str]]], tally: Tally) -> list[Rendered]:
        """Each row is a layout, and the values for its format strings."""
        if not rows:
            return []
        texts: list[str] = []
        constants: dict[Layout, int] = {}
        bases = []
        for layout, values in rows:
            if layout not in constants:
                constants[layout] = len(texts)
                texts += layout.constants
            bases.append((0, constants[layout], len(texts)))
            texts += [pattern.format(*values) for pattern in layout.formats]
        pool, offsets = self._encode_texts(texts, tally)

        sizes = [len(layout.table) for layout, _ in rows]
        kind, value, token_type, skip = np.concatenate([layout.table for layout, _ in rows]).T
        is_text = kind != CONTROL
        text = (value + np.array(bases)[np.repeat(np.arange(len(rows)), sizes), kind])[is_text]
        starts = len(pool) + np.arange(len(kind))  # a control token's place after the pool
        lengths = np.ones(len(kind), np.int64)
        starts[is_text] = offsets[text] + skip[is_text]
        lengths[is_text] = np.maximum(offsets[text + 1] - starts[is_text], 0)
        bounds = np.concatenate([[0], np.cumsum(lengths)])
        places = np.repeat(starts - bounds[:-1], lengths) + np.arange(bounds[-1])
        ids = np.concatenate([pool, value.astype(np.int32)])[places]
        types = np.repeat(token_type.astype(np.uint8), lengths)

        results, at, first = [], bounds.tolist(), 0
        for (layout, _), size in zip(rows, sizes, strict=True):
            start, stop = at[first], at[first + size]
            spans = [
                Span(m, at[first + a] - start, at[first + b] - start) for m, a, b in layout.spans
            ]
            results.append(Rendered(ids[start:stop], spans, types[start:stop], layout.exact))
            first += size
        return results

    def _encode_texts(self, texts: list[str], tally: Tally) -> Encoded:
        encoded = self._tokenizer.encode(texts, tally)
        if not self._unprotected_ids:
            return encoded
        forged = np.flatnonzero(np.isin(encoded.ids, self._unprotected_ids))
        if not len(forged):
            return encoded
        rows = np.split(encoded.ids, encoded.offsets[1:-1])
        for number in set(np.searchsorted(encoded.offsets, forged, "right") - 1):
            cuts = [match.start() + 1 for match in self._unprotected.finditer(texts[number])]
            rows[number] = np.array(self._in_parts(texts[number], cuts), np.int32)
        return Encoded(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))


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
        rows, refused = [], {}
        for number, conversation in enumerate(conversations):
            try:
                rows.append(self._lay_out(conversation, generation_prompt, tally))
            except BadSample as error:
                refused[number] = error
        rendered = iter(self._encoder.encode(rows, tally))
        return [refused.get(number) or next(rendered) for number in range(len(conversations))]


def any_of(literals: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the literals; nothing, if there are none."""
    ordered = sorted(literals, key=lambda literal: (-len(literal), literal))
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")
