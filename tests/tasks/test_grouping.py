"""`group_by_length`: little padding, no trend, and every promise kept."""

import random
from collections import Counter

import numpy as np
import pytest

import chunkdata as cd
from tests.support.data import write_jsonl
from tests.support.resume import check_resize_chain, check_restore_at_every_step, run_epoch

pytestmark = pytest.mark.filterwarnings("ignore:.* read by one rank", "ignore:streams=")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def tasks():
    plain = cd.SFT(SMOL, 1024, pack=False)
    return {False: plain, True: cd.SFT(plain.tokenizer, 1024, pack=False, group_by_length=True)}


def write_rows(path, count):
    """Tokenized already, with heavy-tailed lengths. A row repeats its own number."""
    lengths = np.random.default_rng(0).lognormal(4, 0.8, count).clip(2, 1000).astype(int).tolist()
    rows = [[100 + number] * length for number, length in enumerate(lengths)]
    return write_jsonl(path, [{"input_ids": row, "labels": row} for row in rows])


def numbers(batch):
    return batch["input_ids"][batch["attention_mask"].any(1), 0].tolist()


def padding(batches):
    masks = [batch["attention_mask"] for batch in batches]
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


@pytest.mark.parametrize(("batch_size", "streams"), [(8, None), (6, None), (16, None), (8, 64)])
def test_batches_pad_little_and_widths_have_no_trend(tasks, tmp_path, batch_size, streams):
    path = write_rows(tmp_path / "rows.jsonl", 3000)
    plain, grouped = (
        list(cd.load(path, task, batch_size=batch_size, streams=streams)) for task in tasks.values()
    )
    assert padding(plain) > 0.5
    assert padding(grouped) < 0.15
    widths = [batch["input_ids"].shape[1] for batch in grouped]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.15


def test_another_seed_makes_other_batches(tasks, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", 2048)
    first, second = (
        {frozenset(numbers(batch)) for batch in cd.load(path, tasks[True], batch_size=8, seed=seed)}
        for seed in (0, 1)
    )
    assert not first & second


def test_ranks_get_like_widths_in_a_step(tasks, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", 6000)
    batches, _ = run_epoch(
        lambda size: cd.load(path, tasks[True], batch_size=size), 2, 8, steps=250
    )
    first, second = (np.log([batch["input_ids"].shape[1] for batch in each]) for each in batches)
    assert np.corrcoef(first, second)[0, 1] > 0.9


def test_the_promises_hold(tasks, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", 1500)

    def make_loader(batch_size, **options):
        options |= {"chunk_bytes": 30_000, "cache_bytes": 500_000}
        return cd.load(path, tasks[True], batch_size=batch_size, **options)

    check_restore_at_every_step(make_loader, ranks=2, batch_size=150)
    everything = range(100, 1600)
    check_resize_chain(lambda size: make_loader(40 * size), numbers, everything, random.Random(0))

    def steps(ranks, size):
        batches, _ = run_epoch(lambda size: make_loader(size, streams=5), ranks, size)
        return [
            Counter(n for batch in step for n in numbers(batch))
            for step in zip(*batches, strict=True)
        ]

    write_rows(path, 6000)  # enough for several streams
    assert steps(1, 120) == steps(3, 40) == steps(4, 30)
