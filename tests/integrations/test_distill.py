"""The guide runs, and its packed loss is that of each chat by itself, with the teacher at hand."""

import json
from pathlib import Path

import pytest
import torch

import chunkdata as cd
from tests.support.conversations import reference_ids
from tests.support.docs import follow, set_up_for_guides


def test_the_guide_has_the_loss_of_the_unpacked_chats(tmp_path, monkeypatch):
    set_up_for_guides(tmp_path, monkeypatch)
    names = {"__name__": "snippet"}
    assert list(follow("docs/distill.md", names))
    assert (names["loader"].stats.samples, names["trainer"].state.epoch) == (24, 1)

    total = targets = 0
    for line in Path("data/chats.jsonl").read_text().splitlines():
        messages = json.loads(line)["messages"]
        start = len(reference_ids(messages[:1], add_generation_prompt=True))
        ids = torch.tensor([reference_ids(messages)[:-1]])
        with torch.no_grad():
            teacher, student = (
                names[n](ids).logits[0, start - 1 : -1] for n in ("teacher", "student")
            )
        wanted = teacher.where(teacher >= teacher.topk(8).values[:, -1:], -torch.inf).softmax(-1)
        total += torch.nn.functional.cross_entropy(student, wanted, reduction="sum").item()
        targets += len(student)
    held_out = cd.load("data/scored.parquet", names["task"], batch_size=2)
    assert held_out.peek()["segment_ids"].max() > 1
    assert names["trainer"].evaluate(held_out)["eval_loss"] == pytest.approx(total / targets, 1e-4)
