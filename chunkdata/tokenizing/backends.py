"""The libraries that turn text into ids, each behind the same two methods."""

import base64
import inspect
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import fastokens
import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from chunkdata.arrays import Ints, join_arrays, offsets_of
from chunkdata.processes import usable_cores
from chunkdata.tokenizing.sentencepiece import Fragments, in_bytes, spell_out_metaspace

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


def limit_fast_threads() -> None:
    """By default each process spins on all cores, and stalls whenever one of them is taken."""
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
        fragments: Fragments | None,
        exact: "Original",
    ) -> None:
        super().__init__(tokenizer)
        self._space, self._fragments, self._exact = space, fragments, exact
        self._unspaced = {
            control: (" ", space, *(t["content"] for t in added if control or not t["special"]))
            for control in (False, True)
        }

    def encode(self, texts: list[str], control: bool) -> Encoded:
        space, bare = self._space, self._unspaced[control]
        spaced = [space + text if text and not text.startswith(bare) else text for text in texts]
        encoded = super().encode(spaced, control)
        if self._fragments:
            return Encoded(*self._fragments.spelled_out(*encoded))
        if not (odd := [number for number, text in enumerate(texts) if "<0x" in text]):
            return encoded
        rows = [encoded.row(number) for number in range(len(texts))]
        exact = self._exact.encode([texts[number] for number in odd], control)
        for place, number in enumerate(odd):
            rows[number] = exact.row(place)
        return Encoded(join_arrays(rows, np.int32), offsets_of([*map(len, rows)]))


class _Model(msgspec.Struct):
    byte_fallback: bool | None = None


class Original(ABC):
    """The user's own tokenizer, which decides what the right ids are."""

    @abstractmethod
    def encode(self, texts: list[str], control: bool) -> Encoded:
        """Adds no BOS or EOS. With `control`, control-token literals become control tokens."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    def vocabulary(self) -> dict[str, int]:
        return {}

    def control_tokens(self) -> dict[str, int]:
        return {}

    def encode_framed(self, text: str) -> list[int]:
        """With whatever BOS and EOS the tokenizer adds by itself."""
        return list(self.encode([text], False).ids.tolist())

    def fast(self) -> FastBackend | None:
        """A candidate for a faster equal. None if there can be none; may raise ValueError."""
        return None


class JsonOriginal(Original):
    """A `tokenizer.json`, under tokenizers 0.2x or 1.x."""

    def __init__(self, spec: str) -> None:
        self._spec = spec
        self._matching = self._build(control=True)
        self._compiled = hasattr(tokenizers, "CompiledTokenizer")
        self._control_ids = list(self.control_tokens().values())

    @cached_property
    def _ordinary(self) -> Any:
        """0.2x keeps the switch in the object, where threads would race for it."""
        return self._build(control=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._spec,)

    def _build(self, control: bool) -> Any:
        tokenizer: Any = tokenizers.Tokenizer.from_str(self._spec)
        if hasattr(tokenizer, "compile"):
            tokenizer.padding = tokenizer.truncation = None
            return tokenizer.compile()
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = not control
        return tokenizer

    def encode(self, texts: list[str], control: bool) -> Encoded:
        if self._compiled:
            rows = self._matching.encode_batch(
                texts, add_special_tokens=False, encode_special_tokens=not control
            )
            return Encoded.join([row.ids for row in rows])
        # The second object is slow to build, and gives the same where no control token is found.
        if control or "_ordinary" not in vars(self):
            encoded = self._encode_with(self._matching, texts)
            if control or not np.isin(encoded.ids, self._control_ids).any():
                return encoded
        return self._encode_with(self._ordinary, texts)

    @staticmethod
    def _encode_with(tokenizer: Any, texts: list[str]) -> Encoded:
        rows = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return Encoded.join([row.ids for row in rows])

    def encode_framed(self, text: str) -> list[int]:
        return list(self._matching.encode(text).ids)

    def decode(self, ids: list[int]) -> str:
        return str(self._matching.decode(ids, skip_special_tokens=False))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._matching.get_vocab())

    def control_tokens(self) -> dict[str, int]:
        given = self._matching
        added = given.added_tokens if self._compiled else given.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.special}

    def fast(self) -> FastBackend:
        # It neither frames nor decodes, so those parts need not be ones that it knows.
        parts = msgspec.json.decode(self._spec, type=dict[str, msgspec.Raw])
        changes: dict[str, Any] = {"post_processor": None, "decoder": None}
        splitter, normalizer, added = (
            msgspec.json.decode(parts.get(name, b"null"))
            for name in ("pre_tokenizer", "normalizer", "added_tokens")
        )
        space, first, added, fragments = "\u2581", "", added or [], None
        if splitter and splitter["type"] == "Metaspace" and not normalizer:
            space, steps = splitter["replacement"], spell_out_metaspace(splitter, added)
            first = space if steps and splitter["prepend_scheme"] == "first" else ""
            changes |= steps
        if not first and not msgspec.json.decode(parts["model"], type=_Model).byte_fallback:
            return FastBackend(_load(parts | changes))
        if not splitter or "pre_tokenizer" in changes:
            model, words = msgspec.json.decode(parts["model"]), changes.get("pre_tokenizer")
            converted, fragments = in_bytes(model, words, space, added) or ({}, None)
            changes |= converted
        return _SentencePiece(_load(parts | changes), first, added, fragments, self)


def _load(parts: dict[str, Any]) -> fastokens.Tokenizer:
    return fastokens.Tokenizer.from_json_str(msgspec.json.encode(parts).decode())


class TiktokenOriginal(Original):
    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding

    def encode(self, texts: list[str], control: bool) -> Encoded:
        allowed = "all" if control else set()
        encode = self._encoding.encode
        return Encoded.join(
            [encode(text, allowed_special=allowed, disallowed_special=()) for text in texts]
        )

    def decode(self, ids: list[int]) -> str:
        return str(self._encoding.decode(ids))

    def _ranks(self) -> dict[str, int]:
        number = self._encoding.encode_single_token
        tokens = self._encoding.token_byte_values()
        return {base64.b64encode(token).decode(): number(token) for token in tokens}

    def vocabulary(self) -> dict[str, int]:
        return self._ranks() | self.control_tokens()

    def control_tokens(self) -> dict[str, int]:
        number = self._encoding.encode_single_token
        return {token: number(token) for token in sorted(self._encoding.special_tokens_set)}

    def fast(self) -> FastBackend:
        pattern = getattr(self._encoding, "_pat_str", None)
        if pattern is None:
            raise ValueError("this tiktoken does not reveal its split pattern")
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "ranks.tiktoken")
            with open(path, "w") as stream:
                ranks = sorted(self._ranks().items(), key=lambda item: item[1])
                stream.writelines(f"{token} {rank}\n" for token, rank in ranks)
            return FastBackend(
                fastokens.Tokenizer.from_tiktoken(path, pattern, self.control_tokens())
            )


class ObjectOriginal(Original):
    """Anything with `encode(text)`, such as a transformers tokenizer written in Python."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._like_transformers = hasattr(tokenizer, "split_special_tokens")
        try:
            self._parameters = set(inspect.signature(tokenizer.encode).parameters)
        except ValueError:  # compiled methods may have no signature
            self._parameters = set()

    def _encode(self, text: str, **options: bool) -> Sequence[int]:
        result = self._tokenizer.encode(text, **options)
        ids: Sequence[int] = getattr(result, "ids", result)
        return ids

    def encode(self, texts: list[str], control: bool) -> Encoded:
        options = {}
        if "allow_special_tokens" in self._parameters:
            # Kimi's tokenizers ignore this switch as soon as they get any other.
            options["allow_special_tokens"] = control
        elif self._like_transformers:
            options = {"add_special_tokens": False, "split_special_tokens": not control}
        elif "add_special_tokens" in self._parameters:
            options["add_special_tokens"] = False
        return Encoded.join([self._encode(text, **options) for text in texts])

    def encode_framed(self, text: str) -> list[int]:
        return [int(number) for number in self._encode(text)]

    def decode(self, ids: list[int]) -> str:
        if hasattr(self._tokenizer, "decode"):
            return str(self._tokenizer.decode(ids))
        return "".join(f"<{number}>" for number in ids)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab()) if hasattr(self._tokenizer, "get_vocab") else {}

    def control_tokens(self) -> dict[str, int]:
        added = getattr(self._tokenizer, "added_tokens_decoder", {})
        return {token.content: number for number, token in added.items() if token.special}
