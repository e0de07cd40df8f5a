"""The examples that need nothing of their own, one after another on the same 2 ranks."""

import json
import math
import random
import re
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.examples.job import HEADING, KILLED_AT_BATCH, run_example
from tests.support.conversations import chat
from tests.support.data import EOS, ids_of, numbered_documents, write_jsonl
from tests.support.torchrun import torchrun

SEQ_LEN = 16
SHAPE = f"--seq-len={SEQ_LEN}", "--batch-size=2"
TEXTS = numbered_documents(random.Random(0).choices(range(1, 40), k=60))


def save_number_tokenizer(folder):
    vocabulary = {"<eos>": EOS} | {str(n): n for n in range(1, max(ids_of(TEXTS)) + 1)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    save_number_tokenizer(folder / "tokenizer")
    files = [
        str(write_jsonl(folder / name, ({"text": text} for text in texts)))
        for name, texts in [("large.jsonl", TEXTS[:55]), ("small.jsonl", TEXTS[55:])]
    ]
    training = *files, *SHAPE, f"--tokenizer={folder / 'tokenizer'}"
    saving = f"--output={folder}", "--accumulation-steps=2", "--save-every=2"
    evaluation = "evaluate.py", *files, *SHAPE, f"--model={folder / 'model'}"
    rows = [{"messages": chat(f"Is {n} a number?", "Yes, it is.", system="S")} for n in range(41)]
    chats = write_jsonl(folder / "chats.jsonl", rows)
    commands = [
        ["pretrain.py", *training, *saving, "--epochs=2"],
        evaluation,
        ["mixture.py", *training, "--weights", "0.25", "0.75", "--steps=20"],
        ["custom_reader.py"],
        ["sft.py", f"--data={chats}", "--seq-len=64", "--epochs=1", f"--output={folder / 'sft'}"],
        ["dpo.py", "--batch-size=1", "--pack"],
    ]
    arguments = "tests/examples/job.py", folder, json.dumps(commands)
    output = torchrun(2, *arguments, options=["--max-restarts=1"])
    return SimpleNamespace(folder=folder, output=output, evaluation=evaluation)


def batches_of(folder, attempt, rank):
    lines = (folder / f"attempt-{attempt}-rank-{rank}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def losses_of(job, example):
    output = job.output.split(f"{HEADING}{example}")[1].split(HEADING)[0]
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def perplexity_in(output):
    return float(re.search(r"perplexity ([\d.]+)", output)[1])


def test_pretraining_outlives_a_killed_rank_with_each_token_once_an_epoch(job):
    saved = 8  # batches, at the last checkpoint before the kill
    assert len(batches_of(job.folder, 0, 1)) == KILLED_AT_BATCH
    assert f"resuming epoch 0 after batch {saved}" in job.output
    kept = [batches_of(job.folder, 0, r)[:saved] + batches_of(job.folder, 1, r) for r in (0, 1)]
    steps = len(kept[0]) // 2
    for epoch in (slice(steps), slice(steps, None)):
        tokens = Counter(token for batches in kept for batch in batches[epoch] for token in batch)
        assert tokens == Counter(ids_of(TEXTS))


def test_perplexity_is_the_same_on_one_rank_on_two_and_document_by_document(job, capsys):
    model, total, targets = AutoModelForCausalLM.from_pretrained(job.folder / "model"), 0, 0
    for text in TEXTS:
        for ids in torch.tensor(ids_of([text])).split(SEQ_LEN):
            logits = model(ids[None]).logits[0, :-1]
            total += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum").item()
            targets += len(ids) - 1
    run_example(*job.evaluation)
    expected = pytest.approx(math.exp(total / targets), rel=1e-5)
    assert perplexity_in(capsys.readouterr().out) == expected
    assert perplexity_in(job.output) == expected


def test_the_mixture_follows_its_weights_and_repeats_the_small_source(job):
    assert "first: 25.0% of rows, 0." in job.output
    assert float(re.search(r"second: 75.0% of rows, ([\d.]+) passes", job.output)[1]) > 2


def test_the_custom_reader_trains_through_an_empty_batch(job):
    # 321 samples an epoch, in steps of 16, leave one sample for two ranks.
    assert "y = 3.00x + 1.00, from 963 samples" in job.output


def test_the_sft_example_learns_from_a_file_and_saves_its_model(job):
    losses = losses_of(job, "sft.py")
    assert losses[-1] < losses[0] / 2
    assert "41 conversations; left out: {}; changed: {}" in job.output
    assert (job.folder / "sft" / "model.safetensors").is_file()


def test_the_dpo_example_learns_from_its_own_pairs(job):
    losses = losses_of(job, "dpo.py")
    # The model starts out equal to its reference.
    assert losses[0] == pytest.approx(math.log(2), abs=1e-3)
    assert losses[-1] < 0.5
    assert "35 pairs; left out: {}; changed: {}" in job.output
