"""The user's own tokenizer from any library, behind one interface."""

import base64
import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from chunkdata.tokenizing.backends import Encoded, FastBackend, fast_from_json, fast_from_ranks


class Original(ABC):
    """It decides what the right ids are."""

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
        return fast_from_json(self._spec, self.encode)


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
        return fast_from_ranks(self._ranks(), pattern, self.control_tokens())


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
