"""A release's states on rows whose weights it ignored, and of a task with attributes of its own.

Record them with the release first on the path: `python tests/release/weighted.py`.
"""

import json
import tempfile
from itertools import islice
from pathlib import Path

import chunkdata as cd

FIXTURE = Path(__file__).parents[1] / "fixtures" / "weighted_v2.json"
EOS, FIRST, ROWS, LENGTH = 2, 10, 120, 5


class Articles(cd.TokenTask):
    """Its attributes have the names of options that the other tasks got later."""

    def __init__(self):
        self.seq_len, self.fields, self.weighted = 16, ["title", "body"], True

    def encode(self, sample):
        yield {"input_ids": [each for name in self.fields for each in sample[name]]}


TASKS = {
    "SFT": lambda: cd.SFT(None, 16),
    "Pretrain": lambda: cd.Pretrain(None, 16, eos_token_id=EOS, pad_token_id=0),
    "TokenTask": Articles,
}


def load(folder, kind):
    """Every id occurs once."""
    rows = []
    for number in range(ROWS):
        ids = list(range(FIRST + LENGTH * number, FIRST + LENGTH * (number + 1)))
        weight = [0.5, 1, 2.5][number % 3]
        rows.append({"input_ids": ids, "weight": weight, "title": ids[:2], "body": ids[2:]})
    if not (path := folder / "a.jsonl").exists():
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return cd.load(path, TASKS[kind](), batch_size=2)


def ids_of(batches):
    found = [each for batch in batches for each in batch["input_ids"].flatten().tolist()]
    return [each for each in found if each >= FIRST]


def record():
    records = {}
    for kind in TASKS:
        with tempfile.TemporaryDirectory() as folder:
            loader = load(Path(folder), kind)
            records[kind] = {"seen": ids_of(islice(loader, 4)), "state": loader.state_dict()}
    FIXTURE.write_text(json.dumps(records) + "\n")


if __name__ == "__main__":
    record()
