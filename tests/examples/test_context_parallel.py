import re
import runpy

import pytest
import torch
from transformers import AutoTokenizer

import chunkdata as cd
from tests.examples.test_training import TEXTS, save_number_tokenizer
from tests.support.data import write_jsonl
from tests.support.models import mean_loss_one_by_one
from tests.support.torchrun import ROOT, torchrun


def test_two_ranks_that_share_rows_train_as_one_does_document_by_document(tmp_path):
    """The job also checks `for_model` under FSDP, to pay for starting ranks once."""
    save_number_tokenizer(tmp_path)
    path = write_jsonl(tmp_path / "data.jsonl", ({"text": text} for text in TEXTS[:12]))
    options = f"--tokenizer={tmp_path}", "--seq-len=32"
    output = torchrun(2, "tests/jobs/sharded_models.py", path, *options)

    tokenizer, expected = AutoTokenizer.from_pretrained(tmp_path), []
    model = runpy.run_path(ROOT / "examples" / "common.py")["small_llama"](len(tokenizer))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in cd.load(path, cd.Pretrain(tokenizer, 32), batch_size=2):
        rows = zip(batch["input_ids"], batch["segment_ids"], strict=True)
        parts = [ids[own == n].tolist() for ids, own in rows for n in range(1, own.max() + 1)]
        loss = mean_loss_one_by_one(model, parts)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert len(expected) > 3
    losses = [float(each) for each in re.findall(r"step \d+  loss ([\d.]+)", output)]
    assert losses == pytest.approx(expected, abs=1e-4)
