"""One tokenizer from a hub name, a path or an object: its own ids, at the fast backend's speed.

It encodes on the fast backend for as long as that agrees with the original.
"""

import base64
import os
import re
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from chunkdata.errors import warn
from chunkdata.hashing import digest
from chunkdata.readers.delimited import replace_surrogates
from chunkdata.tally import Tally
from chunkdata.tokenizing.backends import (
    Encoded,
    FastBackend,
    limit_fast_threads,
)
from chunkdata.tokenizing.description import describe
from chunkdata.tokenizing.sentencepiece import LETTER_OF

# Their ids are part of the fingerprint in saved states, so these never change.
_PROBES = [
    "",
    "Hello, world! It's 2024; we'RE at 3.14159 and 1000000.",
    "  two  spaces,\ttabs\r\nand\n\n\nnewlines \n ",
    "def f(x):\n    return {'a': x**2}  # note\n",
    "na\u00efve cafe\u0301 \u212b \ufb01 \uff21 \u0130stanbul STRA\u1e9eE \u017f",
    "日本語のテキスト、中文文本。한국어 Привет مرحبا नमस्ते ภาษาไทย",
    "\U0001f469\u200d\U0001f4bb \U0001f1eb\U0001f1f7 \u00a0\u2028\u0085\u200b\ufeff\ufffd\x00\x1c",
    "1.\n\n2   3 x4y\t\t56",
    "a" * 300 + " " * 70 + "=" * 90,
]
# Byte-level vocabularies spell each unprintable byte as a letter from U+0100 on.
_BYTE_OF = {letter: byte for byte, letter in enumerate(LETTER_OF)}
_USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
_FIRST_CHECKED_TEXTS = 16
_CHECKED_CHARACTERS = 1000
_CHARACTERS_PER_CHECK = 8_000_000
_THREAD_NAME = "chunkdata-tokenizer"


class Tokenizer:
    """Wraps a hub name, a path or an object. Thread-safe, and picklable if that is.

    With `background`, the fast backend is loaded and checked in a thread, which `encode` awaits.
    """

    def __init__(self, given: Any, *, background: bool = False) -> None:
        description = describe(given)
        self._original = description.original
        self.named_tokens = description.named_tokens
        self.chat_templates = description.chat_templates
        self.control_tokens = self._original.control_tokens()
        vocabulary = self._original.vocabulary()
        self.vocabulary_size = max(vocabulary.values()) + 1 if vocabulary else None

        def named_id(role: str) -> int | None:
            number = vocabulary.get(self.named_tokens.get(f"{role}_token", ""))
            if number is None or f"{role}_token" not in self.named_tokens:
                number = description.named_ids.get(f"{role}_token_id")
            return number if isinstance(number, int) and number >= 0 else None

        before, after = self._frame()
        usual = [self.control_tokens[name] for name in _USUAL_EOS if name in self.control_tokens]
        self.adds_bos = bool(before)
        self.bos_id = before[0] if before else named_id("bos")
        self.pad_id = named_id("pad")
        self.eos_id = named_id("eos")
        if self.eos_id is None and (after or len(usual) == 1):
            self.eos_id = (after or usual)[-1]

        self._probed = self._original.encode(_PROBES, False).ids
        self.fingerprint = self._fingerprint_of(_in_order(vocabulary))
        self._matches = {self.fingerprint: True}
        self._unknown_id = named_id("unk")
        self._unchecked: int | None = None
        self._leaks: re.Pattern[str] | None = None
        self._fast: FastBackend | None = None
        self._preparing: Future[list[str]] | None = None
        if background:
            limit_fast_threads()  # here, since other threads may be reading the environment later
            pool = ThreadPoolExecutor(1, _THREAD_NAME)
            self._preparing = pool.submit(self._prepare)
            pool.shutdown(wait=False)
        else:
            _warn_slow(self._prepare())

    @classmethod
    def of(cls, given: Any, *, background: bool = False) -> "Tokenizer":
        return given if isinstance(given, cls) else cls(given, background=background)

    def wait(self) -> None:
        """Until it is ready to encode."""
        if preparing := self._preparing:
            _warn_slow(preparing.result())
            self._preparing = None

    def matches(self, fingerprint: str) -> bool:
        """Whether ids made under that fingerprint mean the same here.

        They do if tokens have only been added since, or if one of the two is from tiktoken.
        """
        if fingerprint not in self._matches:
            words = _in_order(self._original.vocabulary())[: int(fingerprint.split()[0])]
            spellings = [words]
            for respell in _to_base64, _from_base64:
                with suppress(KeyError, ValueError):
                    control = self.control_tokens
                    spellings.append([each if each in control else respell(each) for each in words])
            self._matches[fingerprint] = fingerprint in map(self._fingerprint_of, spellings)
        return self._matches[fingerprint]

    def _fingerprint_of(self, words: list[str]) -> str:
        hashed = digest(["\0".join(words), self._probed])
        return f"{len(words)} tokens, hash {hashed}"

    def __getstate__(self) -> dict[str, Any]:
        self.wait()
        return self.__dict__ | {"_fast": self._fast is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_fast": state["_original"].fast() if state["_fast"] else None}

    def encode(
        self, texts: list[str], tally: Tally | None = None, *, control: bool = False
    ) -> Encoded:
        """All texts in one flat array, with no BOS or EOS added.

        Literals of control tokens stay text unless `control` is set. Lone surrogates, which no
        tokenizer takes, become U+FFFD and are counted in `tally`; without one they are an error.
        """
        self.wait()
        try:
            return self._encode(texts, control)
        except (UnicodeEncodeError, TypeError):
            repaired, counts = zip(*map(replace_surrogates, texts), strict=True)
            changed = sum(map(bool, counts))
            if not changed or tally is None:
                raise
            tally.changed["lone_surrogate"] += changed
            return self._encode(list(repaired), control)

    def probe(self, text: str, *, control: bool = False) -> list[int]:
        """The original's ids for a short text of our own. It waits for no backend."""
        return list(self._original.encode([text], control).ids.tolist())

    def vocabulary(self) -> dict[str, int]:
        return self._original.vocabulary()

    def decode(self, ids: Iterable[int]) -> str:
        return self._original.decode([int(number) for number in ids])

    def _encode(self, texts: list[str], control: bool) -> Encoded:
        if control or self._leaks is None:
            return self._encode_checked(texts, control)
        parts = [self._leaks.split(text) for text in texts]
        ids, offsets = self._encode_checked([part for each in parts for part in each], False)
        return Encoded(ids, offsets[np.cumsum([0, *map(len, parts)])])

    def _encode_checked(self, texts: list[str], control: bool) -> Encoded:
        if texts and (fast := self._fast):
            sample = self._sample_to_check(texts)
            cause = self._difference(fast, sample, control) if sample else None
            if cause is None:
                try:
                    return fast.encode(texts, control)
                except UnicodeEncodeError:
                    raise
                except ValueError as error:
                    cause = f"it failed on this data ({error})"
            if self._fast is not None:
                self._fast = None
                _warn_slow([cause])
        return self._original.encode(texts, control)

    def _sample_to_check(self, texts: list[str]) -> list[str]:
        """Several texts at first, then one now and again: the original is slow."""
        if self._unchecked is None:
            self._unchecked = 0
            chosen = texts[:: -(-len(texts) // _FIRST_CHECKED_TEXTS)]
        else:
            self._unchecked += sum(map(len, texts))
            if self._unchecked < _CHARACTERS_PER_CHECK:
                return []
            self._unchecked = 0
            chosen = [next((text for text in texts if not text.isascii()), texts[0])]
        return [text[:_CHECKED_CHARACTERS] for text in chosen]

    def _difference(self, fast: FastBackend, texts: list[str], control: bool) -> str | None:
        expected, found = self._original.encode(texts, control), fast.encode(texts, control)
        for number, text in enumerate(texts):
            if not np.array_equal(expected.row(number), found.row(number)):
                return f"it gives other ids for {text[:60]!r}"
        return None

    def _prepare(self) -> list[str]:
        """All that only `encode` needs. Returns the cause, if there can be no fast backend."""
        literals = [f"a{token}b {token} c" for token in list(self.control_tokens)[:32]]
        cause = None
        try:
            if fast := self._original.fast():  # first, since it leaves the GIL to the caller
                cause = self._difference(fast, _PROBES + literals, False)
                cause = cause or self._difference(fast, literals, True)
                self._fast = None if cause else fast
        except ValueError as error:
            cause = f"it cannot load this tokenizer ({error})"
        self._leaks = self._find_leaks()
        return [cause] if cause else []

    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer itself puts before and after a text."""
        bare, framed = self.probe("a"), self._original.encode_framed("a")
        for start in range(len(framed) - len(bare) + 1):
            if framed[start : start + len(bare)] == bare:
                return framed[:start], framed[start + len(bare) :]
        return [], []

    def _find_leaks(self) -> re.Pattern[str] | None:
        """Where to cut literals that the model itself would turn into control tokens.

        SentencePiece vocabularies hold "</s>" as an ordinary piece, so switching off the matching
        of control tokens is not enough for them.
        """
        tokens = [token for token in self.control_tokens if len(token) > 1]
        encoded = self._original.encode(tokens, False)
        cuts = [
            f"(?<={re.escape(token[0])})(?={re.escape(token[1:])})"
            for number, token in enumerate(tokens)
            if self.control_tokens[token] != self._unknown_id
            and self.control_tokens[token] in encoded.row(number)
        ]
        return re.compile("|".join(cuts)) if cuts else None


def _in_order(vocabulary: dict[str, int]) -> list[str]:
    has_ties = len(set(vocabulary.values())) < len(vocabulary)
    return sorted(sorted(vocabulary) if has_ties else vocabulary, key=vocabulary.__getitem__)


def _to_base64(word: str) -> str:
    return base64.b64encode(bytes(_BYTE_OF[letter] for letter in word)).decode()


def _from_base64(word: str) -> str:
    return "".join(LETTER_OF[byte] for byte in base64.b64decode(word, validate=True))


def _warn_slow(causes: list[str]) -> None:
    """Takes the cause out, so that only one of several threads says it."""
    with suppress(IndexError):
        warn(
            f"Not using the fast tokenizer backend: {causes.pop()}. The ids stay right, but come "
            "slower."
        )


def _finish_preparing() -> None:
    """A forked child would wait for ever for a thread that it does not have."""
    for thread in threading.enumerate():
        if thread.name.startswith(_THREAD_NAME):
            thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_preparing)
