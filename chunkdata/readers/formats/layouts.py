"""What a document is in a text file, as far as its first lines tell."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from chunkdata.errors import ChunkDataError
from chunkdata.readers.content import Head
from chunkdata.readers.format import Format
from chunkdata.readers.formats.prose import END_MARK, SEPARATOR_LINE, ProseFormat, SeparatedFormat
from chunkdata.readers.formats.text import TextFormat
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File
from chunkdata.storage.memo import Memo

_SAMPLE_BYTES = 64 << 10
_JUDGED_FILES = 8
_REMEMBERED_FILES = 1 << 16
_UNCLEAR = ""
# In bytes: a line that is too long for a sentence, and one that is too long for a paragraph.
_LONG, _VERY_LONG = 250, 2000
_WIDEST_WRAP = 130

_MARKUP_NAME = re.compile(r"\.(md|markdown|rst)(\.\w+)?$", re.IGNORECASE)
_BESIDE_TEXT = re.compile(rb"^%s(?! [a-z])|(?<![a-z] )%s\s*$|[.!?]%s\w" % ((END_MARK,) * 3))
_TURN = re.compile(rb"(<\|\w+\|>|<start_of_turn>)+(system|user|assistant|model)?(<\|\w+\|>)?\s*")
_MARKUP = re.compile(rb"#{1,6} \S|```|[-=]{4,}\s*$")
# A name, or numbers.
_NO_SENTENCE = re.compile(rb"\s*[!-~]+\s*|[^A-Za-z\x80-\xff]*")
_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)]?\s")


def layout_of(name: str, sample: bytes) -> str:
    """One of "line", "prose" and "separated", or else _UNCLEAR."""
    if SEPARATOR_LINE.search(sample):
        return "separated"
    everything = sample.strip().split(b"\n")
    lines = [line for line in everything if line.strip()]
    if len(lines) < 2:
        return "line"
    if _MARKUP_NAME.search(name) or any(map(_TURN.fullmatch, lines)):
        return "prose"
    if marked := sum(1 for line in lines if _BESIDE_TEXT.search(line)):
        # The sample may end within its last line.
        return "line" if marked >= len(lines) - (len(sample) > _SAMPLE_BYTES - 4) else "prose"
    sizes, blanks = sorted(map(len, lines)), len(everything) - len(lines)
    if sizes[len(sizes) // 2] >= _VERY_LONG or all(map(_NO_SENTENCE.fullmatch, lines)):
        return "line"
    if sizes[len(sizes) // 4] >= _LONG and 4 * blanks < len(lines):
        return "line"
    structured = sum(1 for line in lines if _MARKUP.match(line))
    indented = sum(line[:1].isspace() for line in lines)
    if 50 * (blanks + structured) >= len(lines) or len(lines) / 10 < indented < 0.9 * len(lines):
        return "prose"
    return "prose" if _is_wrapped(lines) else _UNCLEAR


def _is_wrapped(lines: list[bytes]) -> bool:
    """Whether most lines end because the next word did not fit, in the middle of a sentence."""
    texts = [line.decode(errors="replace").rstrip() for line in lines]
    width = sorted(map(len, texts))[len(texts) * 19 // 20]
    run_on = sum(
        len(text) + len((following.split() or [""])[0]) >= 0.85 * width
        and not _SENTENCE_END.search(text[-2:] + " ")
        for text, following in pairwise(texts)
    )
    has_sentences = any(map(_SENTENCE_END.search, texts))
    return width <= _WIDEST_WRAP and has_sentences and 2 * run_on >= len(texts) - 1


class TextLayouts:
    """Those of a reader's text files. One that does not tell goes with most of the others.

    A few files decide that for all, so no file can stop a run that has begun.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self._judged = files[:: len(files) // _JUDGED_FILES + 1]
        self._known: Memo[str] = Memo(_REMEMBERED_FILES)
        self._usual: str | None = None

    def format_of(self, file: File, detected: Callable[[File], Format], may_ask: bool) -> Format:
        lines = detected(file)
        if not isinstance(lines, TextFormat):
            return lines
        if not (layout := self._of(file, lines)):
            layout = self._of_most(file, detected, may_ask)
        if layout == "line":
            return lines
        kind = ProseFormat if layout == "prose" else SeparatedFormat
        return kind(wrapping=lines.wrapping, limits=lines.limits)

    def _of(self, file: File, lines: TextFormat) -> str:
        def judge() -> str:
            return layout_of(file.name, Head(file, lines.wrapping).text(_SAMPLE_BYTES))

        return self._known.of(file, judge)

    def _of_most(self, file: File, detected: Callable[[File], Format], may_ask: bool) -> str:
        def own(other: File) -> str | None:
            return (
                self._of(other, form) if isinstance(form := detected(other), TextFormat) else None
            )

        if self._usual is None:
            found = Counter(each for each in overlapped(own, self._judged) if each is not None)
            unclear = found.pop(_UNCLEAR, 0)
            is_told = found and found.total() >= unclear
            self._usual = found.most_common(1)[0][0] if is_told else _UNCLEAR
        if self._usual or not may_ask:
            return self._usual or "line"
        raise ChunkDataError(
            f"{file.path}: its first lines do not tell what a document is. If each line is one, "
            'pass document="line". If the lines belong together, pass document="prose", which '
            'trains the newlines, or document="file".'
        )
