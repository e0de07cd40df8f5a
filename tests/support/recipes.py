"""A small recipe whose every token can be told apart, and the command line in this process."""

import io
import itertools
import json
import random
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import tokenizers

from chunkdata.cli.main import main
from tests.support.data import write_jsonl

CODE = 100_000  # the first token of that source
RECIPE = """\
task: {name: pretrain, seq_len: 16, eos_token_id: 0}
seed: 7
streams: 5
sources:
  web: {paths: "web/*.jsonl", cache_bytes: 8kB, chunk_bytes: 2000}
  code: {paths: code.jsonl, max_passes: 2}
phases:
  - {tokens: 4K, weights: {web: 0.8, code: 0.2}}
  - {tokens: 6K, weights: {web: 0.5, code: 0.5}}
"""
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def write_shard(path, first, documents=100):
    numbers, lengths = itertools.count(first), random.Random(first)
    ids = [[*itertools.islice(numbers, lengths.randrange(3, 40))] for _ in range(documents)]
    write_jsonl(path, [{"input_ids": each} for each in ids])


def write_corpus(folder):
    (folder / "web").mkdir()
    for number in range(4):
        write_shard(folder / "web" / f"{number}.jsonl", 1 + 10_000 * number)
    write_shard(folder / "code.jsonl", CODE, 60)
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder


def save_bytewise(folder, *more_tokens):
    """A chat tokenizer with one token a byte, so that every count can be worked out by hand."""
    folder.mkdir(exist_ok=True)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *more_tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def rows_of(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist() if any(row)]


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run_cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
    return Result(code, out.getvalue(), err.getvalue())
