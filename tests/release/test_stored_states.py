"""States that a release saved at the default settings must go on with the same rows, for ever."""

import hashlib
import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import default_collate

import chunkdata as cd
from tests.support.data import NumberTokenizer, numbered_documents, write_jsonl

FIXTURE = Path(__file__).parents[1] / "fixtures" / "default_states_v1.json"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Never change the data or the tasks: the stored states belong to them.
TEXTS = numbered_documents([1 + number * 7 % 40 for number in range(900)])
TASKS = {
    "jsonl": lambda: cd.Pretrain("openai-community/gpt2", 64),
    "txt": lambda: cd.Pretrain(NumberTokenizer(), 64, packing="best_fit"),
    "csv": lambda: cd.Pretrain(NumberTokenizer(), 64, stride=48),
    "bin": lambda: cd.Pretrain(None, 2048, eos_token_id=0),
    "sft": lambda: cd.SFT(smol(), 512),
    "preference": lambda: cd.Preference(smol(), 512),
    "prompts": lambda: cd.Prompts(smol(), 512),
}


@cache
def smol():
    return cd.SFT(SMOL, 8).tokenizer


def make_loader(case, folder):
    path, options = folder / f"data.{case}", {}
    if case == "bin":
        (np.arange(4_000_000) ** 2 % 5003).astype("<u2").tofile(path)
        options["dtype"] = "uint16"
    elif case in ("txt", "csv"):
        path.write_bytes("\n".join(["text"] * (case == "csv") + TEXTS).encode())
    elif case == "jsonl":
        write_jsonl(path, [{"text": text} for text in TEXTS])
    else:
        rows = [
            {"prompt": text, "chosen": f"Yes, {text}", "rejected": "No"} for text in TEXTS[:200]
        ]
        path = write_jsonl(folder / "pairs.jsonl", rows)
    return cd.load(path, TASKS[case](), batch_size=8, **options)


def summary_of(batches):
    hasher = hashlib.sha256()
    for batch in batches:
        for name in sorted(batch.keys() & {"input_ids", "labels", "completion_mask"}):
            hasher.update(batch[name].numpy().astype("<i8").tobytes())
    return {
        "steps": len(batches),
        "first": batches[0]["input_ids"][0, -16:].tolist(),
        "sha256": hasher.hexdigest(),
    }


@pytest.mark.parametrize("case", TASKS)
def test_a_stored_state_resumes_with_the_stored_rows(case, tmp_path):
    stored = json.loads(FIXTURE.read_text())[case]
    loader = make_loader(case, tmp_path)
    loader.load_state_dict(stored["state"])
    assert summary_of(list(loader)) == stored["rest"]


def test_a_stored_state_of_a_stateful_dataloader_resumes_with_the_stored_rows(tmp_path):
    stored = json.loads(FIXTURE.with_name("iterator_state_v1.json").read_text())
    rows = iter(make_loader("txt", tmp_path).dataset)
    rows.load_state_dict(stored["state"])
    assert summary_of([default_collate([row]) for row in rows]) == stored["rest"]
