"""Texts that spell out control tokens: an EOS that ends or parts documents, or a templated chat.

Those that frame a text become tokens. One that a sentence mentions stays text.
"""

import re
from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

from chunkdata.batch.fields import NO_VALUES, Values
from chunkdata.errors import Doubtful
from chunkdata.readers.formats.prose import END_MARKS, Passage
from chunkdata.tokenizing.tokenizer import Tokenizer

MarkMatch = re.Match[str]

_START_MARKS = ("<|startoftext|>", "<|begin_of_text|>", "<｜begin▁of▁sentence｜>", "<s>", "<bos>")
# The marks of any model's template. No other text looks like them, whereas <s> is HTML too.
_UNMISTAKABLE = r"<(?:[|｜][^<>\s]{1,40}[|｜]>|(?:start|end)_of_turn>)"
_LONGEST_UNMISTAKABLE = 44
_is_unmistakable = re.compile(_UNMISTAKABLE).fullmatch
_NEAR = 4  # characters on each side of a mark that show what it is
_AFTER_WORD = re.compile(r"[^\s.!?…。！？>\]\"”] \Z")
_AFTER_QUOTE = re.compile(r"(?:[`(]|(?:\A|[\s=(\[{,f])[\"'“‘])\Z")
_BEFORE_WORD = re.compile(r" +[^\s<\[]|\n[a-z]")
_SENTENCE_GOES_ON = re.compile(r" [a-z]|[.,;:?!)，。、]")
_BEFORE_QUOTE = re.compile(r"[\"'`”’](?!\w)|[{\\]")
_LINE_END = re.compile(r"[ \t\r]*(?:\n|\Z)")
_TEXT_END = re.compile(r"\s*\Z")
_SPACE = re.compile(r"\s*")


class Framed(NamedTuple):
    """A document, or a part of one."""

    stretches: list[tuple[str, bool]]  # each with whether its control tokens count
    opens: bool = True
    closes: bool = True
    spells_end: bool = False
    values: Values = NO_VALUES


class Framing:
    def __init__(self, tokenizer: Tokenizer) -> None:
        named, self._tokenizer = tokenizer.named_tokens, tokenizer
        self._eos = named.get("eos_token")
        # These stand for words. But GPT-2 names its EOS for them too.
        words = {named.get("unk_token"), named.get("mask_token")} - {self._eos}
        self._own = {each for each in tokenizer.control_tokens if len(each) > 1} - words
        self._single: dict[str, bool] = {}
        usual = (each for each in (*END_MARKS, *_START_MARKS) if each[0] == "<")
        others = sorted(each for each in {*self._own, *usual} if not _is_unmistakable(each))
        # By their first character, which is far quicker to look for than any pattern.
        self._searches = dict[str, re.Pattern[str]]()
        for first, marks in groupby(others, lambda each: each[0]):
            rests = [re.escape(each[1:]) for each in sorted(marks, key=len, reverse=True)]
            rests += [_UNMISTAKABLE[1:]] * (first == "<")
            self._searches[first] = re.compile(f"{re.escape(first)}(?:{'|'.join(rests)})")
        self._longest = max([_LONGEST_UNMISTAKABLE, *map(len, others)])
        self._mark = re.compile("|".join(each.pattern for each in self._searches.values()))

    def is_in(self, texts: Collection[str]) -> bool:
        """Whether any of them is framed by marks, and does not only mention them."""
        return any(
            pattern.search(text, start, text.rfind(first) + self._longest) and self._is_framed(text)
            for first, pattern in self._searches.items()
            for text in texts
            if (start := text.find(first)) >= 0
        )

    def _is_framed(self, text: str) -> bool:
        try:
            return self.documents(text) != [Framed([(text, False)])]
        except Doubtful:
            return True

    def documents(self, text: str) -> list[Framed]:
        marks = self._marks(text)
        opens, closes = (text.opens, text.closes) if isinstance(text, Passage) else (True, True)
        is_chat = any(each[0] not in (*END_MARKS, *_START_MARKS, self._eos) for each in marks)
        found, start = [], 0
        for mark in marks:
            if not self._ends_document(mark, marks, is_chat):
                continue
            before = text[start : mark.start()]
            if before.strip() or not opens:
                before = before.rstrip() if _has_own_line(mark) else before
                found.append(Framed(self._stretches(before, opens, True), opens, True, True))
            start, opens = _after_space(text, mark.end()), True
        if not start or start < len(text):
            stretches = self._stretches(text[start:], opens and closes, False)
            found.append(Framed(stretches, opens, closes))
        return found or [Framed([])]

    def _marks(self, text: str) -> list[MarkMatch]:
        """Those that are no mentions."""
        marks = list(self._mark.finditer(text))
        is_enclosed = len(marks) > 1 and _is_first(marks[0]) and _is_last(marks[-1])
        return [
            mark
            for mark in marks
            if (is_enclosed and (mark is marks[0] or mark[0][0] == "[")) or not _is_mention(mark)
        ]

    def _ends_document(self, mark: MarkMatch, marks: list[MarkMatch], is_chat: bool) -> bool:
        if mark[0] not in END_MARKS:
            return mark[0] == self._eos and _is_last(mark)
        if _has_own_line(mark):
            return True
        if _is_unmistakable(mark[0]):  # Some templates end each turn with it.
            return _is_last(mark) or not is_chat
        is_html = mark.string.find("<s>", 1) > 0 and not _is_first(marks[0])
        return _is_last(mark) and not is_html

    def _stretches(self, text: str, is_whole: bool, is_ended: bool) -> list[tuple[str, bool]]:
        marks = self._marks(text)
        first = marks[0][0] if marks and _is_first(marks[0]) else ""
        if first in {*_START_MARKS} - self._own and (is_ended or _is_unmistakable(first)):
            rest = text[_after_space(text, marks[0].end()) :]  # without another model's BOS
            return self._stretches(rest, is_whole, is_ended)
        at_edge = first or (marks and _is_last(marks[-1]))
        is_html = not is_ended and all(each[0] in ("<s>", "</s>") for each in marks)
        if is_html and not first:
            return [(text, False)]
        if not at_edge and (is_whole or not any(map(_begins_line, marks))):
            return [(text, False)]
        if len(marks) + is_ended > 1:
            self._refuse_foreign({each[0] for each in marks})
        framing = {each.start() for each in marks}
        stretches, start = [], 0
        for mention in self._mark.finditer(text):
            if mention[0] in self._own and mention.start() not in framing:
                # With the space before it, which belongs to its first token.
                low = mention.start() - text.endswith(" ", start, mention.start())
                stretches += [(text[start:low], True), (text[low : mention.end()], False)]
                start = mention.end()
        return [*stretches, (text[start:], True)]

    def _refuse_foreign(self, marks: set[str]) -> None:
        tokenizer = self._tokenizer
        for mark in sorted(filter(_is_unmistakable, marks - self._own)):
            # Some templates have marks that their own tokenizer spells out.
            is_in_template = any(mark in each for each in tokenizer.chat_templates.values())
            if not is_in_template and not self._is_one_token(mark):
                raise Doubtful(
                    f"this text is framed by {mark}, which the tokenizer has no token for, so its "
                    "letters would be trained. Use the tokenizer of that template, or give the "
                    "messages to SFT. To train the letters, pass allow_control_tokens=False.",
                    "foreign_control_token",
                )

    def _is_one_token(self, mark: str) -> bool:
        if mark not in self._single:
            # SentencePiece puts a space before it.
            pieces = (self._tokenizer.decode([each]) for each in self._tokenizer.probe(mark))
            self._single[mark] = mark in map(str.strip, pieces)
        return self._single[mark]


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def _is_first(mark: MarkMatch) -> bool:
    return _after_space(mark.string, 0) == mark.start()


def _is_last(mark: MarkMatch) -> bool:
    return bool(_TEXT_END.match(mark.string, mark.end()))


def _before(mark: MarkMatch) -> str:
    return mark.string[max(0, mark.start() - _NEAR) : mark.start()]


def _begins_line(mark: MarkMatch) -> bool:
    return _is_first(mark) or _before(mark).rstrip(" \t").endswith("\n")


def _has_own_line(mark: MarkMatch) -> bool:
    return _begins_line(mark) and bool(_LINE_END.match(mark.string, mark.end()))


def _is_mention(mark: MarkMatch) -> bool:
    before, text, end = _before(mark), mark.string, mark.end()
    if _is_last(mark):
        return False
    if _AFTER_QUOTE.search(before) or _BEFORE_QUOTE.match(text, end):
        return not before.endswith(">") and not (_begins_line(mark) and text[end] == "{")
    if _AFTER_WORD.search(before) and _BEFORE_WORD.match(text, end):
        return True
    return (not before or before[-1].isspace()) and bool(_SENTENCE_GOES_ON.match(text, end))
