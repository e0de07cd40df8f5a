"""The made-up data of steering.py, and a tokenizer that has a token for each byte."""

import json
from itertools import product

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WHO = ["The baker", "A sailor", "My neighbour", "The old judge", "Her brother"]
DID = ["found", "painted", "sold", "borrowed", "repaired", "lost"]
WHAT = ["a bicycle", "the blue door", "two ladders", "an empty crate", "the last boat"]
SPAM = "BUY NOW! " * 8
OPERATIONS = {"add": "+", "subtract": "-", "multiply": "*"}
SPECIAL_TOKENS = ["<end>", "<turn>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_data(folder):
    stories = [f"{who} {did} {what}." for who, did, what in product(WHO, DID, WHAT)]
    for shard, own in enumerate([stories[::2], [*stories[1:12:2], SPAM, *stories[13::2]]]):
        write_lines(folder / "web" / f"{shard}.jsonl", [{"text": text} for text in own])

    code = [
        {"content": f"def {name}_{n}(x):\n    return x {sign} {n}\n"}
        for (name, sign), n in product(OPERATIONS.items(), range(40))
    ]
    write_lines(folder / "code.jsonl", code)
    chats = [{"prompt": f"What is {n} + 7?", "response": f"It is {n + 7}."} for n in range(80)]
    write_lines(folder / "chats.jsonl", chats)


def write_tokenizer(folder):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
