"""The promises under the real torchrun."""

import json
import math
import re
from collections import Counter

import pytest
import torch

import chunkdata as cd
from tests.jobs import steered as steered_job
from tests.support.data import NumberTokenizer, ids_of, numbered_documents, write_jsonl
from tests.support.models import mean_loss_one_by_one, tiny_llama
from tests.support.resume import plain
from tests.support.steering import steered
from tests.support.torchrun import finish, free_port, start_torchrun, torchrun

FILES = [
    numbered_documents(lengths, first)
    for lengths, first in [([3, 40, 7] * 12, 1000), ([5] * 9, 2000), ([1], 3000)]
]
TOKENS = Counter(ids_of([text for texts in FILES for text in texts]))
FEW = numbered_documents([15, 9, 12, 2, 14, 8, 13, 10, 11, 15, 9, 12, 3, 14, 10])


def documents_of(batch):
    for ids, segments in zip(batch["input_ids"], batch["segment_ids"], strict=True):
        for number in range(1, max(segments) + 1):
            yield [token for token, segment in zip(ids, segments, strict=True) if segment == number]


def tokens_of(batches):
    return Counter(token for batch in batches for ids in documents_of(batch) for token in ids)


def check_epoch(by_rank, tokens):
    batches = [batch for each in by_rank for batch in each]
    assert tokens_of(batches) == tokens
    rows = sum(any(row) for batch in batches for row in batch["segment_ids"])
    assert {len(each) for each in by_rank} == {math.ceil(rows / (2 * len(by_rank)))}


def check_gradients(by_rank):
    model, filler = tiny_llama(), 0
    for group in zip(*by_rank, strict=True):
        batches = [batch for batches, _ in group for batch in batches]
        filler += sum(not any(row) for batch in batches for row in batch["segment_ids"])
        loss = mean_loss_one_by_one(model, [ids for each in batches for ids in documents_of(each)])
        (expected,) = torch.autograd.grad(loss, model.lm_head.weight)
        for _, gradient in group:
            torch.testing.assert_close(gradient, expected)
    assert filler and len(by_rank[0]) > 1


# One test for each job, since every job costs seconds to start.
@pytest.mark.parametrize(
    ("ranks", "backend"),
    [(2, "gloo"), (3, "gloo"), pytest.param(2, "nccl", marks=pytest.mark.gpu(2))],
)
def test_real_ranks_keep_the_promises_and_exit_cleanly(tmp_path, ranks, backend):
    (tmp_path / "corpus").mkdir()
    for number, texts in enumerate(FILES):
        write_jsonl(tmp_path / "corpus" / f"{number}.jsonl", [{"text": text} for text in texts])
    write_jsonl(tmp_path / "few.jsonl", [{"text": text} for text in FEW])
    (tmp_path / "bad.jsonl").write_text('{"text": "1 2 3 4 5 6 7"}\n' * 400 + "{oops\n")

    output = torchrun(ranks, "tests/jobs/lockstep.py", tmp_path, backend)
    assert "Traceback" not in output
    saved = [torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks)]
    seen = {name: [each[name] for each in saved] for name in saved[0]}

    check_epoch(seen["epoch"], TOKENS)
    check_epoch(seen["one chunk"], Counter(ids_of(FILES[0])))
    assert seen["workers"] == seen["epoch"]
    assert seen["counted"] == [len(seen["epoch"][0])] * ranks
    assert seen["threads"] == [[]] * ranks
    assert tokens_of(seen["alone"][0]) == TOKENS
    check_gradients(seen["gradients"])

    assert seen["state"] == seen["state"][:1] * ranks
    task = cd.Pretrain(NumberTokenizer(), 16)
    loader = cd.load(tmp_path / "corpus", task, batch_size=5, cache_bytes=3000, chunk_bytes=200)
    loader.load_state_dict(seen["state"][0])
    before = [batch for each in seen["epoch"] for batch in each[:5]]
    assert tokens_of(before + plain(list(loader))) == TOKENS

    assert all("seed is 0 on rank 0 but 1 on rank 1" in error for _, error in seen["seeds"])
    assert len({step for step, _ in seen["bad line"]}) == 1
    assert all("bad.jsonl, line 401" in error for _, error in seen["bad line"])

    batches, weights = zip(*seen["join"], strict=True)
    assert sorted(n for each in batches for batch in each for n in batch) == list(range(41))
    assert len(set(map(len, batches))) > 1, "Join had nothing to do"
    assert len(set(weights)) == 1


def test_two_nodes_with_model_parallel_peers_then_a_resize(tmp_path):
    port = free_port()
    nodes = [
        start_torchrun(
            2,
            "tests/jobs/groups.py",
            tmp_path,
            options=["--nnodes=2", f"--node-rank={n}"],
            port=port,
        )
        for n in range(2)
    ]
    try:
        list(map(finish, nodes))
    finally:
        nodes[1].terminate()
    saved = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    first, rest = zip(*saved, strict=True)
    assert first[0] == first[1] != first[2] == first[3]
    assert [len(each) for each in rest] == [4] * 4
    delivered = [n for each in (first[0], first[2], *rest) for batch in each for n in batch]
    assert sorted(delivered) == list(range(61))


def test_a_rank_that_stops_answering_ends_the_job_with_a_clear_error():
    messages = {
        "process": "Rank 0 lost contact with another rank's loader, .* within 4 s",
        "trainer": "Rank 1 has taken no batch for 4 s",
    }
    # Both at once, since they mostly wait.
    jobs = [start_torchrun(2, "tests/jobs/lost_rank.py", stuck) for stuck in messages]
    try:
        outputs = [finish(job, check=False) for job in jobs]
    finally:
        jobs[1].terminate()
    for job, output, message in zip(jobs, outputs, messages.values(), strict=True):
        assert job.returncode != 0
        assert re.search(message, output)


def test_real_ranks_steer_alike_and_hear_of_a_call_on_only_one(tmp_path):
    output = finish(start_torchrun(2, "tests/jobs/steered.py", tmp_path), check=False)
    assert "rank 0: Rank 0 has called set_weights or exclude, and rank 1 went on" in output
    saved = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    expected, _ = steered(steered_job.make(tmp_path / "alone"), steered_job.SCRIPT, until=12)
    for step, rows in expected.items():
        assert sorted((n, tuple(ids)) for own in saved for n, ids in own[str(step)]) == rows
