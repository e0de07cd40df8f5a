"""The data behind the states of format 1 that were saved at the default sizes."""

from functools import cache
from pathlib import Path

import numpy as np

import chunkdata as cd
from tests.release.cases import smol
from tests.support.data import NumberTokenizer, numbered_documents, write_jsonl

FIXTURE = Path(__file__).parents[1] / "fixtures" / "default_states_v1.json"
# Never change the data or the tasks: the stored states belong to them.
TEXTS = numbered_documents([1 + number * 7 % 40 for number in range(900)])
TASKS = {
    "jsonl": cache(lambda: cd.Pretrain("openai-community/gpt2", 64)),
    "txt": lambda: cd.Pretrain(NumberTokenizer(), 64, packing="best_fit"),
    "csv": lambda: cd.Pretrain(NumberTokenizer(), 64, stride=48),
    "bin": lambda: cd.Pretrain(None, 2048, eos_token_id=0),
    "sft": lambda: cd.SFT(smol(), 512),
    "preference": lambda: cd.Preference(smol(), 512),
    "prompts": lambda: cd.Prompts(smol(), 512),
}


@cache
def squares(count):
    return (np.arange(count) ** 2 % 5003).astype("<u2")


def write(case, folder):
    path = folder / f"data.{case}"
    if case == "bin":
        squares(4_000_000).tofile(path)
    elif case in ("txt", "csv"):
        path.write_bytes("\n".join(["text"] * (case == "csv") + TEXTS).encode())
    elif case == "jsonl":
        write_jsonl(path, [{"text": text} for text in TEXTS])
    else:
        rows = [
            {"prompt": text, "chosen": f"Yes, {text}", "rejected": "No"} for text in TEXTS[:200]
        ]
        path = write_jsonl(folder / "pairs.jsonl", rows)
    return path


def make_dataset(case, path):
    options = {"dtype": "uint16"} if case == "bin" else {}
    return cd.open_dataset(path, TASKS[case](), **options)


def make_loader(case, folder):
    return cd.ChunkLoader(make_dataset(case, write(case, folder)), 8)
