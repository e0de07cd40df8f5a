"""Seeded property tests: exactly once, equal and fewest steps, deterministic, resumable."""

import gzip
import math
import random
from collections import Counter

import pytest
import zstandard

import chunkdata as cd
from tests.support.data import (
    ListReader,
    NumberTokenizer,
    ids_of,
    numbered_documents,
    real_tokens,
    write_jsonl,
)
from tests.support.ranks import on_ranks
from tests.support.resume import (
    check_resize_chain,
    check_restore_at_every_step,
    count_units,
    plain,
    run_epoch,
)

pytestmark = pytest.mark.filterwarnings("ignore:There are too few samples")

OPENERS = {"": open, ".gz": gzip.open, ".zst": zstandard.open}


def random_custom_source(rng):
    sizes = [rng.choice([0, 1, 2, 5, 13, 40]) for _ in range(rng.randint(1, 9))] + [1]
    reader = ListReader(sizes, lazy=rng.random() < 0.5)
    options = {"shuffle": rng.random() < 0.8, "cache_samples": rng.choice([3, 16, 10_000])}

    def make_loader(batch_size, **more):
        return cd.load(reader, batch_size=batch_size, collate_fn=list, seed=7, **options, **more)

    return make_loader, list(range(sum(sizes)))


def random_text_source(rng, folder, documents=12):
    texts = []
    for number in range(rng.randint(1, 4)):
        lengths = [rng.choice([1, 2, 5, 9, 30]) for _ in range(rng.randint(1, documents))]
        part = numbered_documents(lengths, first=10 + 10_000 * number)
        suffix = rng.choice(list(OPENERS))
        rows = [{"text": text} for text in part]
        write_jsonl(folder / f"{number}.jsonl{suffix}", rows, OPENERS[suffix])
        texts += part
    packing = rng.choice(["concatenate", "best_fit"])
    task = cd.Pretrain(NumberTokenizer(), rng.choice([7, 16]), packing=packing)
    options = {
        "chunk_bytes": rng.choice([20, 150, 10_000]),
        "cache_bytes": rng.choice([300, 1000, 100_000]),
        "shuffle": rng.random() < 0.8,
    }

    def make_loader(batch_size, **more):
        return cd.load(folder, task, batch_size=batch_size, **options, **more)

    return make_loader, ids_of(texts)


@pytest.mark.parametrize("seed", range(80))
def test_every_sample_arrives_once_in_the_fewest_equal_steps(seed):
    rng = random.Random(seed)
    make_loader, expected = random_custom_source(rng)
    ranks, batch_size = rng.randint(1, 6), rng.randint(1, 5)
    batches, _ = run_epoch(make_loader, ranks, batch_size)

    assert count_units(batches, list) == Counter(expected)
    steps = math.ceil(len(expected) / (ranks * batch_size))
    assert [len(each) for each in batches] == [steps] * ranks
    sizes = [len(batch) for each in batches for batch in each]
    assert max(sizes) <= batch_size
    assert sizes.count(0) == max(0, steps * ranks - len(expected))
    assert run_epoch(make_loader, ranks, batch_size)[0] == batches


@pytest.mark.parametrize("seed", range(40))
def test_every_token_arrives_once_in_the_fewest_equal_steps(seed, tmp_path):
    rng = random.Random(seed)
    make_loader, expected = random_text_source(rng, tmp_path, documents=40)
    ranks, batch_size = rng.randint(1, 5), rng.randint(1, 4)
    batches, _ = run_epoch(make_loader, ranks, batch_size)

    assert count_units(batches, real_tokens) == Counter(expected)
    rows = sum(int(batch["segment_ids"].any(1).sum()) for each in batches for batch in each)
    assert [len(each) for each in batches] == [math.ceil(rows / (ranks * batch_size))] * ranks
    assert {len(batch["input_ids"]) for each in batches for batch in each} == {batch_size}
    assert plain(run_epoch(make_loader, ranks, batch_size)[0]) == plain(batches)


@pytest.mark.parametrize("seed", range(30))
def test_drop_last_drops_one_counted_tail(seed):
    rng = random.Random(seed)
    make_loader, expected = random_custom_source(rng)
    ranks, batch_size = rng.randint(1, 4), rng.randint(1, 4)
    steps, tail = divmod(len(expected), ranks * batch_size)

    def work(loader):
        return list(loader), loader.stats.left_out

    if not steps:
        with pytest.raises(cd.ChunkDataError, match="Epoch 0 has no batches"):
            on_ranks(ranks, lambda: make_loader(batch_size, drop_last=True), work)
        return
    results = on_ranks(ranks, lambda: make_loader(batch_size, drop_last=True), work)
    for batches, left_out in results:
        assert [len(batch) for batch in batches] == [batch_size] * steps
        assert left_out == ({"drop_last_rows": tail} if tail else {})
    seen = count_units([batches for batches, _ in results], list)
    assert len(seen) == len(expected) - tail


@pytest.mark.parametrize(
    ("seed", "ranks", "workers", "start_method"),
    [(1, 1, 3, "spawn"), (2, 2, 1, "spawn"), (5, 2, 2, "forkserver")],
)
def test_workers_do_not_change_the_batches(seed, ranks, workers, start_method, tmp_path):
    rng = random.Random(seed)
    for make_loader, _ in (random_custom_source(rng), random_text_source(rng, tmp_path, 40)):
        expected, states = run_epoch(make_loader, ranks, 2)

        def with_workers(batch_size, make_loader=make_loader):
            return make_loader(batch_size, num_workers=workers, start_method=start_method)

        found, _ = run_epoch(with_workers, ranks, 2, states[1])
        assert plain(found) == plain([batches[1:] for batches in expected])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_custom_reader_restores_at_every_step(lazy, shuffle):
    reader = ListReader([31, 0, 3, 12, 1, 20], lazy)

    def make_loader(batch_size):
        return cd.load(reader, batch_size=batch_size, shuffle=shuffle, cache_samples=10)

    check_restore_at_every_step(make_loader, ranks=3)


@pytest.mark.parametrize("seed", range(8))
def test_packed_rows_restore_at_every_step(seed, tmp_path):
    rng = random.Random(seed + 100)
    write_jsonl(tmp_path / "more.jsonl", [{"text": text} for text in numbered_documents([50] * 6)])
    make_loader, _ = random_text_source(rng, tmp_path)
    accumulation = rng.randint(1, 3)
    check_restore_at_every_step(
        lambda batch_size: make_loader(batch_size, accumulation_steps=accumulation),
        ranks=rng.randint(1, 3),
    )


@pytest.mark.parametrize("seed", range(30))
def test_any_chain_of_resizes_delivers_each_sample_once(seed):
    rng = random.Random(seed)
    make_loader, expected = random_custom_source(rng)
    check_resize_chain(make_loader, list, expected, rng)


@pytest.mark.parametrize("seed", range(30))
def test_any_chain_of_resizes_delivers_each_token_once(seed, tmp_path):
    rng = random.Random(seed)
    make_loader, expected = random_text_source(rng, tmp_path, documents=40)
    check_resize_chain(make_loader, real_tokens, expected, rng)
