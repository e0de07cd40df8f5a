"""The fast backend: fastokens, made from what a tokenizer says of itself."""

import os
import tempfile
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import fastokens
import msgspec
import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints, join_arrays, offsets_of
from chunkdata.processes import usable_cores
from chunkdata.tokenizing.sentencepiece import Stumps, in_bytes, spell_out_metaspace

_MOST_THREADS = 8


class Encoded(NamedTuple):
    """Text i has the ids `ids[offsets[i] : offsets[i + 1]]`."""

    ids: NDArray[np.int32]
    offsets: Ints

    @classmethod
    def join(cls, rows: Sequence[Sequence[int]]) -> "Encoded":
        offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
        return cls(np.fromiter(chain.from_iterable(rows), np.int32, int(offsets[-1])), offsets)

    def row(self, index: int) -> NDArray[np.int32]:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]


Encode = Callable[[list[str], bool], Encoded]  # the flag lets literals become control tokens


def limit_fast_threads() -> None:
    """By default each process spins on all cores, and stalls whenever one of them is taken.

    fastokens takes the number only from the environment.
    """
    threads = min(max(usable_cores() // 2, 1), _MOST_THREADS)
    os.environ.setdefault("FASTOKENS_BPE_THREADS", str(threads))


class FastBackend:
    def __init__(self, tokenizer: fastokens.Tokenizer) -> None:
        limit_fast_threads()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer

    def encode(self, texts: list[str], control: bool) -> Encoded:
        ids, offsets = self._tokenizer.encode_batch_flat(texts, split_special_tokens=not control)
        return Encoded(np.frombuffer(ids, "<i4"), np.frombuffer(offsets, "<i8"))


class _SentencePiece(FastBackend):
    """Puts `space`, if any, before each text, but not after its added tokens.

    Where it reads characters, it would take the text "<0x41>" for a byte. `exact` encodes those.
    """

    def __init__(
        self,
        tokenizer: fastokens.Tokenizer,
        space: str,
        added: list[Any],
        stumps: Stumps | None,
        exact: Encode,
    ) -> None:
        super().__init__(tokenizer)
        self._space, self._stumps, self._exact = space, stumps, exact
        self._unspaced = {
            control: (" ", space, *(t["content"] for t in added if control or not t["special"]))
            for control in (False, True)
        }

    def encode(self, texts: list[str], control: bool) -> Encoded:
        space, bare = self._space, self._unspaced[control]
        spaced = [space + text if text and not text.startswith(bare) else text for text in texts]
        encoded = super().encode(spaced, control)
        if self._stumps:
            return Encoded(*self._stumps.spelled_out(*encoded))
        if not (odd := [number for number, text in enumerate(texts) if "<0x" in text]):
            return encoded
        rows = [encoded.row(number) for number in range(len(texts))]
        exact = self._exact([texts[number] for number in odd], control)
        for place, number in enumerate(odd):
            rows[number] = exact.row(place)
        return Encoded(join_arrays(rows, np.int32), offsets_of([*map(len, rows)]))


class _Model(msgspec.Struct):
    byte_fallback: bool | None = None


def fast_from_json(spec: str, exact: Encode) -> FastBackend:
    """Raises ValueError if it cannot load this `tokenizer.json`."""
    # It neither frames nor decodes, so those parts need not be ones that it knows.
    parts = msgspec.json.decode(spec, type=dict[str, msgspec.Raw])
    changes: dict[str, Any] = {"post_processor": None, "decoder": None}
    splitter, normalizer, added = (
        msgspec.json.decode(parts.get(name, b"null"))
        for name in ("pre_tokenizer", "normalizer", "added_tokens")
    )
    space, first, added, stumps = "\u2581", "", added or [], None
    if splitter and splitter["type"] == "Metaspace" and not normalizer:
        space, steps = splitter["replacement"], spell_out_metaspace(splitter, added)
        first = space if steps and splitter["prepend_scheme"] == "first" else ""
        changes |= steps
    if not first and not msgspec.json.decode(parts["model"], type=_Model).byte_fallback:
        return FastBackend(_load(parts | changes))
    if not splitter or "pre_tokenizer" in changes:
        model, words = msgspec.json.decode(parts["model"]), changes.get("pre_tokenizer")
        converted, stumps = in_bytes(model, words, space, added) or ({}, None)
        changes |= converted
    return _SentencePiece(_load(parts | changes), first, added, stumps, exact)


def _load(parts: dict[str, Any]) -> fastokens.Tokenizer:
    return fastokens.Tokenizer.from_json_str(msgspec.json.encode(parts).decode())


def fast_from_ranks(ranks: dict[str, int], pattern: str, controls: dict[str, int]) -> FastBackend:
    """From tiktoken's tokens in base64, which fastokens reads only from a file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ranks.tiktoken")
        in_order = sorted(ranks, key=ranks.__getitem__)
        path.write_text("".join(f"{token} {ranks[token]}\n" for token in in_order))
        return FastBackend(fastokens.Tokenizer.from_tiktoken(str(path), pattern, controls))
