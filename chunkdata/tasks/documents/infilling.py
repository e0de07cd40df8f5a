"""Fill-in-the-middle: a text is cut at two characters, and its middle is moved to its end.

    text      def f(x): return x
    row       <prefix>def f(<suffix>urn x<middle>x): ret<eos>

A text that is longer than a row is first divided into excerpts that each fit in one. All choices
are hashes of the pass and the text, so they do not depend on what else is in a block.
"""

import numbers
import re
import zlib
from bisect import bisect_left
from collections.abc import Generator, Sequence
from itertools import count
from typing import Any, NamedTuple, TypeVar

import numpy as np

from chunkdata.arguments import check_int
from chunkdata.arrays import Ints, join_arrays
from chunkdata.batch.fields import Values
from chunkdata.batch.segments import Ids
from chunkdata.errors import ChunkDataError
from chunkdata.randomness import derive
from chunkdata.readers.delimited import replace_surrogates
from chunkdata.tally import FILLED_IN
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.documents.framing import Framed
from chunkdata.tokenizing.tokenizer import Tokenizer

LEAST_SEQ_LEN = 16
# SentencePiece puts a space before a text. Put before it, this takes that space and joins nothing.
_LEAD = "\u2042"
_FIRST_GUESS = 6  # characters a token: more than most texts have, so one that fits is tried whole
_ATTEMPTS = 6  # at filling a row, each of which tokenizes an excerpt
_SLACK = 64  # An excerpt that leaves a 64th of its row free is long enough.

_Result = TypeVar("_Result")
# Yields texts and is sent their ids, so that all texts of a block share calls of the tokenizer.
_Work = Generator[list[str], list[Ids], _Result]

# Of the families whose prompts have the order prefix, suffix, middle.
_USUAL = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, cl100k
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),  # Code Llama
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
_FORM = "[prefix, suffix, middle]"


class FimTokens(NamedTuple):
    ids: list[int]  # before the prefix, the suffix and the middle, and maybe after it
    names: dict[str, int]  # of those that the tokenizer can name

    @property
    def end(self) -> int | None:
        """What follows the middle in place of the EOS."""
        return self.ids[3] if self.ids[3:] else None

    @property
    def spaces_prefix(self) -> bool:
        """Whether the prefix keeps the space that SentencePiece adds, as in Code Llama."""
        return any(name[0] == "▁" and n == self.ids[0] for name, n in self.names.items())


def find_fim_tokens(
    tokenizer: Tokenizer, given: Sequence[int | str] | None, eos_id: int | None
) -> FimTokens:
    vocabulary = tokenizer.vocabulary()
    if given is None:
        given = next((names for names in _USUAL if vocabulary.keys() >= {*names}), None)
    if given is None:
        raise ValueError(
            "fim_rate needs tokens that mark a prefix, a suffix and a middle, and this tokenizer "
            f"has none of the usual ones, such as {_USUAL[0][0]} or {_USUAL[2][0]}. Add them to "
            f"it, or name three that it has to spare with fim_tokens={_FORM}."
        )
    if isinstance(given, str) or not isinstance(given, Sequence) or len(given) not in (3, 4):
        raise ValueError(
            f"fim_tokens must be {_FORM}, as texts or ids, and maybe a fourth that ends the middle "
            f"in place of the EOS, not {given!r}."
        )
    ids = [_id_of(each, vocabulary, tokenizer.vocabulary_size) for each in given]
    if len({*ids[:3], eos_id}) < 4 or ids[-1] in ids[:-1]:
        raise ValueError(f"fim_tokens must differ from each other and from the EOS, not {given!r}.")
    names = {name: number for name, number in vocabulary.items() if number in ids}
    spelled = {number: name.lower() for name, number in names.items()}
    if "mid" in spelled.get(ids[1], "") and "suf" in spelled.get(ids[2], ""):
        raise ValueError(f"fim_tokens must have the order of a row, {_FORM}, not {given!r}.")
    return FimTokens(ids, names)


def _id_of(token: int | str, vocabulary: dict[str, int], size: int | None) -> int:
    if not isinstance(token, str):
        token = check_int("An id in fim_tokens", token, 0)
        if token < (size or 2**31):
            return token
    elif token in vocabulary:
        return vocabulary[token]
    raise ValueError(
        f"fim_tokens has {token!r}, which is no token of the tokenizer. Add it to the tokenizer, "
        "and resize the model's embeddings."
    )


class _Spaced(str):
    """A text that is encoded as the start of one, with any space that the tokenizer adds."""


class _Literal(NamedTuple):
    """A control token that frames a text."""

    start: int
    stop: int
    id: int


class Text(NamedTuple):
    characters: str
    start: int  # after any BOS that it spells
    literals: list[_Literal]
    sample: int
    values: Values
    key: int
    before: list[int]  # ids for each of its excerpts, such as a BOS
    after: list[int]

    def place_for(self, cut: int, least: int = 0) -> int:
        """Outside any literal: before it, unless that is before `least`."""
        if number := bisect_left(self.literals, (cut,)):
            start, stop, _ = self.literals[number - 1]
            if cut < stop:
                return start if start >= least else stop
        return cut


class TextExcerpt(NamedTuple):
    text: Text
    start: int
    stop: int


def rejoined(excerpts: Sequence[TextExcerpt]) -> list[TextExcerpt]:
    """Neighbours in a text as one, to be divided anew for rows of another length."""
    joined: list[TextExcerpt] = []
    for each in excerpts:
        if joined and joined[-1].text is each.text and joined[-1].stop == each.start:
            joined[-1] = joined[-1]._replace(stop=each.stop)
        else:
            joined.append(each)
    return joined


def check_rate(rate: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise ValueError(f"fim_rate must be a number from 0 to 1, such as 0.5, not {rate!r}.")
    return float(rate)


class Infiller:
    def __init__(
        self, tokenizer: Tokenizer, rate: float, tokens: FimTokens, bos: int | None, eos: int | None
    ) -> None:
        """`bos` and `eos` are those that documents get."""
        self.rate, self.tokens = rate, tokens
        self._tokenizer, self._bos, self._eos = tokenizer, bos, eos
        control = tokenizer.control_tokens
        self._literal_ids = {name: n for name, n in control.items() if len(name) > 1} | tokens.names
        longest_first = sorted(self._literal_ids, key=len, reverse=True)
        self._literal = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # Qwen's and DeepSeek's are not marked as special, so the tokenizer finds them in any text.
        plain = [name.lstrip("\u2581") for name in tokens.names if name not in control]
        cuts = [f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in plain if name[1:]]
        self._leak = re.compile("|".join(cuts)) if cuts else None
        lead, led = tokenizer.probe(_LEAD), tokenizer.probe(_LEAD + "a")
        adds_space = led[: len(lead)] == lead and led[len(lead) :] not in ([], tokenizer.probe("a"))
        self._lead, self._lead_ids = (_LEAD, lead) if adds_space else ("", [])

    def choose(
        self, texts: list[Framed], samples: Ints, context: BlockContext
    ) -> tuple[list[TextExcerpt], list[Framed], Ints]:
        """Those to rearrange, and the others with their samples."""
        chosen, others, owners = [], [], []
        for framed, sample in zip(texts, samples.tolist(), strict=True):
            characters = "".join(stretch for stretch, _ in framed.stretches)
            data = characters.encode("utf-8", "surrogatepass")
            key = derive(context.pass_key, "fim", zlib.crc32(data), len(data))
            if key < self.rate * 2**63 and (whole := self._whole(framed, sample, key, context)):
                chosen.append(whole)
            else:
                others.append(self._spelled_out(framed))
                owners.append(sample)
        if chosen:
            context.tally.changed[FILLED_IN] += len(chosen)
        return chosen, others, np.array(owners, np.int64)

    def rearrange(self, excerpts: list[TextExcerpt], seq_len: int) -> list[tuple[TextExcerpt, Ids]]:
        """The same characters in excerpts that each fit in a row, with their ids."""
        works = [self._divided(each, seq_len) for each in excerpts]
        results: list[list[tuple[TextExcerpt, Ids]]] = [[] for _ in works]
        asked = {number: next(work) for number, work in enumerate(works)}
        while asked:
            answers = iter(self._encode([text for texts in asked.values() for text in texts]))
            waiting, asked = asked, {}
            for number, texts in waiting.items():
                try:
                    asked[number] = works[number].send([next(answers) for _ in texts])
                except StopIteration as done:
                    results[number] = done.value
        return [each for own in results for each in own]

    def _whole(
        self, framed: Framed, sample: int, key: int, context: BlockContext
    ) -> TextExcerpt | None:
        """None if it is empty, is rearranged already, or has an EOS inside."""
        characters, literals = "", []
        for stretch, counts in framed.stretches:
            for mark in self._literal.finditer(stretch) if counts else ():
                start, stop = (len(characters) + place for place in mark.span())
                literals.append(_Literal(start, stop, self._literal_ids[mark[0]]))
            characters += stretch
        bos, own_eos = self._bos, self._tokenizer.eos_id
        eos = own_eos if self._eos is None and framed.spells_end else self._eos
        start, stop = 0, len(characters)
        if literals and literals[0].start == 0 and literals[0].id == self._tokenizer.bos_id:
            _, start, bos = literals.pop(0)
        if literals and literals[-1].stop == stop and literals[-1].id == own_eos:
            stop, _, eos = literals.pop()
        if start >= stop or not {own_eos, *self.tokens.ids}.isdisjoint(
            each.id for each in literals
        ):
            return None
        if not characters.isascii():
            characters, replaced = replace_surrogates(characters)
            if replaced:
                context.tally.changed["lone_surrogate"] += 1
        end = eos if self.tokens.end is None else self.tokens.end
        before, after = ([] if each is None else [each] for each in (bos, end))
        text = Text(characters, start, literals, sample, framed.values, key, before, after)
        return TextExcerpt(text, start, stop)

    def _spelled_out(self, framed: Framed) -> Framed:
        if self._leak is None:
            return framed
        stretches = [
            (part, counts)
            for stretch, counts in framed.stretches
            for part in ([stretch] if counts else self._cut_in_literals(stretch))
        ]
        return framed._replace(stretches=stretches)

    def _cut_in_literals(self, text: str) -> list[str]:
        cuts = [0, *(mark.end() for mark in self._leak.finditer(text))] if self._leak else [0]
        return [text[low:high] for low, high in zip(cuts, [*cuts[1:], len(text)], strict=True)]

    def _divided(self, excerpt: TextExcerpt, seq_len: int) -> _Work[list[tuple[TextExcerpt, Ids]]]:
        parts, guess = [], _FIRST_GUESS * seq_len
        while excerpt.start < excerpt.stop:
            part, ids = yield from self._first_part(excerpt, guess, seq_len)
            parts.append((part, ids))
            excerpt, guess = excerpt._replace(start=part.stop), part.stop - part.start
        return parts

    def _first_part(
        self, excerpt: TextExcerpt, guess: int, seq_len: int
    ) -> _Work[tuple[TextExcerpt, Ids]]:
        """About the longest that fits. Only tokenizing tells, since the cuts change the tokens."""
        text, start, end = excerpt
        marks, slack = len(text.before) + 3 + len(text.after), max(2, seq_len // _SLACK)
        best, least, most = None, start + 1, end
        for attempt in count(1):
            stop = text.place_for(min(max(start + guess, least), most), least)
            if not least <= stop <= most:
                break
            ids = yield from self._rearranged(part := TextExcerpt(text, start, stop))
            if len(ids) <= seq_len:
                best, least = (part, ids), stop + 1
            else:
                most = stop - 1
            if best and (len(best[1]) >= seq_len - slack or attempt >= _ATTEMPTS):
                break
            guess = (stop - start) * (seq_len - marks - slack // 2) // max(1, len(ids) - marks)
        if best is None:
            raise ChunkDataError(
                f"Rows of {seq_len} tokens have no room for {text.characters[start]!r} beside the "
                "tokens of fill-in-the-middle. Raise seq_len, or leave out fim_rate."
            )
        return best

    def _rearranged(self, excerpt: TextExcerpt) -> _Work[Ids]:
        text, start, stop = excerpt
        draws = divmod(derive(text.key, start, stop), stop - start + 1)
        low, high = sorted(text.place_for(start + each % (stop - start + 1)) for each in draws)
        prefix, suffix, middle, *_ = self.tokens.ids
        items = [*text.before, prefix, *self._items(text, start, low, self.tokens.spaces_prefix)]
        items += [suffix, *self._items(text, high, stop), middle, *self._items(text, low, high)]
        items += text.after
        answers = iter((yield [each for each in items if isinstance(each, str)]))
        parts: list[Any] = [next(answers) if isinstance(each, str) else [each] for each in items]
        return join_arrays(parts, np.int32)

    def _items(self, text: Text, start: int, stop: int, is_spaced: bool = False) -> list[str | int]:
        """These characters as texts to encode, and the ids of the literals between those."""
        items: list[str | int] = []
        own = slice(*(bisect_left(text.literals, (place,)) for place in (start, stop)))
        for low, high, number in [*text.literals[own], (stop, stop, None)]:
            for part in filter(None, self._cut_in_literals(text.characters[start:low])):
                items.append(_Spaced(part) if is_spaced and not items else part)
            items += [] if number is None else [number]
            start = high
        return items

    def _encode(self, texts: list[str]) -> list[Ids]:
        leads = [self._lead * (type(text) is not _Spaced) for text in texts]
        encoded = self._tokenizer.encode([*map(str.__add__, leads, texts)])
        rows, size = [*map(encoded.row, range(len(texts)))], len(self._lead_ids)
        for number in (number for number, lead in enumerate(leads) if lead):
            if rows[number][:size].tolist() == self._lead_ids:
                rows[number] = rows[number][size:]
            else:
                rows[number] = self._tokenizer.encode([texts[number]]).ids
        return rows
