"""Which special tokens a message may hold, and which belong to the frame around it."""

import re
from collections.abc import Iterable

from chunkdata.tokenizing.tokenizer import Tokenizer

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
# How models of all families end a turn or a text.
STOPS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|end|>", "</s>"),
    *("<|return|>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "[|endofturn|]"),
    "<｜end▁of▁sentence｜>",
)
# Templates often spell these from parts, and models put media in the place of some.
_STRUCTURAL = re.compile(
    r"\W*(user|assistant|system|developer|tool|observation|ipython|model|im_\w+|s|bos|unk"
    r"|(\w+_)?pad|(begin|start)_?of_?(text|turn)|\w+_header_id|image|video|audio|vision_\w+)\W*",
    re.IGNORECASE,
)


def free_tokens(tokenizer: Tokenizer, frames: Iterable[str] = ()) -> set[str]:
    """The special tokens that frame nothing, such as a user's own labels.

    `frames` are the templates, and whatever they were seen to write.
    """
    written, named = "\n".join(frames), {*tokenizer.named_tokens.values(), *STOPS}
    ids = tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id
    return {
        token
        for token, number in tokenizer.control_tokens.items()
        if not (token in named or token in written or number in ids or _STRUCTURAL.fullmatch(token))
        and token.strip()
    }
