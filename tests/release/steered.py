"""A recipe with phases of several shapes, and states of its run, which was steered on the way.

`python -m tests.release.steered` recorded the fixture, which holds the recipe too.
"""

import gzip
import json
import tempfile
from functools import partial
from pathlib import Path

import chunkdata as cd
from tests.release import corpus
from tests.support.steering import steered

FIXTURE = corpus.STORED.with_name("steered_v3.json.gz")
RECIPE = """\
task: {name: pretrain, tokenizer: openai-community/gpt2, seq_len: 32}
streams: 4
sources:
  web:
    paths: light-jsonl/
    chunk_bytes: 1500
    filters: [[html, "!=", ""]]
    validation: 10%
    exclude: ["a.jsonl:2", "web: b.jsonl, line 7", "d.jsonl"]
    max_passes: 1
  ids: {paths: first.npy, eos_token_id: 0, exclude: "first.npy, token 22", max_passes: 2}
  code: {paths: small.jsonl, fim_rate: 0.5, fim_tokens: [50001, 50002, 50003], max_passes: 2.5}
phases:
  - {tokens: 512, global_batch: 4, weights: {web: 60%, ids: 30%, code: 10%}}
  - {tokens: 2K, global_batch: 5, seq_len: 48, weights: {web: 1, ids: 1, code: 1}}
  - {tokens: 1M, global_batch: 7, seq_len: 64, weights: {web: 2, ids: 2, code: 1}}
"""
_CALLS = {
    1: lambda loader: loader.set_weights({"web": 1, "ids": 2, "code": 1}),
    2: lambda loader: loader.exclude([f"c.jsonl:{line}" for line in range(1, 90, 4)]),
    5: lambda loader: loader.set_weights([3, 1, 1]),
    6: lambda loader: loader.exclude(["small.jsonl:4", "first.npy, token 25"]),
}
_SAVED_STEPS = 6, 9


def loader_of(recipe, folder, batch_size):
    (folder / "steered.yaml").write_text(recipe)
    return cd.load_recipe(folder / "steered.yaml", batch_size=batch_size)


def held_out(folder):
    (loader,) = cd.load_validation(folder / "steered.yaml", batch_size=4).values()
    return sorted(n for each in loader for n in each["input_ids"][each["segment_ids"] > 0].tolist())


def main():
    assert not FIXTURE.exists(), "a fixture must never change"
    with tempfile.TemporaryDirectory() as temporary:
        folder = corpus.generate(Path(temporary))
        steps, states = steered(partial(loader_of, RECIPE, folder, 2), _CALLS, ranks=2)
        record = {"recipe": RECIPE, "steps": [*steps.values()], "held_out": held_out(folder)}
    record["states"] = [(step, states[step]) for step in _SAVED_STEPS]
    FIXTURE.write_bytes(gzip.compress(json.dumps(record).encode(), mtime=0))


if __name__ == "__main__":
    main()
