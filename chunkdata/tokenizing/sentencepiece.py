"""SentencePiece's tokenizers, put in terms that fastokens knows, and in which it is quick.

It caches words only for a model of bytes. So a model of characters becomes one of bytes, whose
first merges join each character that it has. What is left of the others falls back to byte tokens:

    text      é   ß       é is in the vocabulary, and ß is not
    bytes     c3 a9 c3 9f
    tokens    é     <0xC3> <0x9F>
"""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints, offsets_of

_UNPRINTABLE = [*range(33), *range(127, 161), 173]
# How a tokenizer.json writes each byte.
LETTER_OF = [chr(256 + _UNPRINTABLE.index(n) if n in _UNPRINTABLE else n) for n in range(256)]
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
_AFFIXES = "dropout", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"


def spell_out_metaspace(metaspace: dict[str, Any], added: list[Any]) -> dict[str, Any]:
    """The same steps as other parts. Nothing, if they could give other ids."""
    space, scheme = metaspace["replacement"], metaspace.get("prepend_scheme")
    has_spaces = any(" " in token["content"] or space in token["content"] for token in added)
    is_normalized = any(token["normalized"] for token in added)
    if scheme is None or has_spaces or (scheme == "always" and is_normalized):
        return {}
    patterns = [{"String": " "}, *[{"Regex": rf"\A{space}?"}] * (scheme == "always")]
    steps = [{"type": "Replace", "pattern": pattern, "content": space} for pattern in patterns]
    words = _split({"String": space}, "MergedWithNext")
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": words if metaspace.get("split", True) else None,
    }


def _split(pattern: dict[str, str], behavior: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


class Stumps(NamedTuple):
    """The beginnings of characters, with ids from `first` on, which the real model lacks."""

    first: int
    byte_ids: NDArray[np.int32]  # `[stump, 3]`, and -1 after its last byte

    def spelled_out(self, ids: NDArray[np.int32], offsets: Ints) -> tuple[NDArray[np.int32], Ints]:
        if ids.max(initial=0) < self.first:
            return ids, offsets
        table, own = np.full((len(ids), 3), -1, np.int32), ids >= self.first
        table[:, 0], table[own] = ids, self.byte_ids[ids[own] - self.first]
        return table[table >= 0], offsets_of((table >= 0).sum(1))[offsets]


def in_bytes(
    model: dict[str, Any], words: dict[str, Any] | None, space: str, added: list[Any]
) -> tuple[dict[str, Any], Stumps] | None:
    """The changed parts. None, if they could give other ids. `words` is the pre-tokenizer."""
    if (
        model.get("type") != "BPE"
        or not model.get("byte_fallback")
        or any(map(model.get, _AFFIXES))
    ):
        return None
    known, names = model["vocab"], [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    joined = {left + right for left, right in merges}
    if not known.keys() >= {space, *names} or not joined.isdisjoint(names):
        return None
    if words is None:
        # Cutting before spaces changes nothing if no merge reaches across there.
        if any(map(re.compile(f"[^{space}]{space}").search, joined)):
            return None
        words = _split({"Regex": f"{space}*[^{space}]+|{space}+"}, "Isolated")

    byte_ids, skipped = [known[name] for name in names], set(names)
    letters = {token: token.encode().decode("latin-1").translate(LETTER_OF) for token in known}
    vocabulary = {LETTER_OF[byte]: number for byte, number in enumerate(byte_ids)}
    vocabulary |= {letters[token]: known[token] for token in known if token not in skipped}
    first = max([*known.values(), *(token["id"] for token in added)]) + 1
    # It wants every id to have a token. These hold a space, which no byte is written as.
    vocabulary |= {f" {number}": number for number in set(range(first)) - {*vocabulary.values()}}
    stumps, joins = list[list[int]](), dict[str, list[str]]()
    for character in (token for token in known if len(token) == 1):
        data, own = character.encode(), letters[character]
        for end in range(2, len(own) + 1):
            joins[own[:end]] = [own[: end - 1], own[end - 1]]
            if own[:end] not in vocabulary:
                vocabulary[own[:end]] = first + len(stumps)
                stumps.append([*(byte_ids[byte] for byte in data[:end]), -1][:3])
    merges = [*joins.values(), *([letters[left], letters[right]] for left, right in merges)]
    parts = {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, _BYTE_LEVEL]},
    }
    return parts, Stumps(first, np.array(stumps, np.int32).reshape(-1, 3))
