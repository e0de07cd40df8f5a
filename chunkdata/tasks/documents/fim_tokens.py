"""The tokens that mark a prefix, a suffix and a middle: as given, or as the tokenizer has them."""

from collections.abc import Sequence
from typing import NamedTuple

from chunkdata.arguments import check_int
from chunkdata.tokenizing.tokenizer import Tokenizer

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
