"""With no `streams=`, their number suits the data and the settings, where a flat 64 would not."""

import json
import random
import threading
import time
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import chunkdata as cd
from tests.support.changes import Shards, caches, pretrain, run
from tests.support.data import ListReader, NumberTokenizer, numbered_documents, write_jsonl
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")


def optimizer_steps(loader):
    steps = [[]]
    for batch in loader:
        steps[-1].append(batch)
        steps += [[]] * loader.ends_optimizer_step
    return steps[:-1]


def joined(by_rank):
    """The sorted samples of each optimizer step."""
    steps = zip(*by_rank, strict=True)
    return [sorted(each for own in step for batch in own for each in batch) for step in steps]


def once_settled(count):
    """What a count comes to when the loader has stopped working ahead."""
    before = None
    while before != (before := count()):
        time.sleep(0.5)
    return before


@pytest.mark.parametrize("ranks", [1, 2, 3, 6])
@pytest.mark.parametrize("sizes", [[100] * 12, [0, 7, 700, 1, 0, 30, 2, 460], [3] * 400])
def test_unshuffled_samples_come_in_order_and_all_ranks_transform_them(sizes, ranks):
    def make_loader():
        seen = []
        options = {"shuffle": False, "collate_fn": list, "batch_size": 12 // ranks}
        loader = cd.load(ListReader(sizes), transform=lambda n: seen.append(n) or n, **options)
        loader.seen = seen
        return loader

    results = on_ranks(ranks, make_loader, lambda loader: (optimizer_steps(loader), loader.seen))
    steps, seen = zip(*results, strict=True)
    assert joined(steps) == [list(range(n, n + 12)) for n in range(0, 1200, 12)]
    assert all(batch == sorted(batch) for own in steps for (batch,) in own)
    assert sorted(n for own in seen for n in own) == list(range(1200))
    assert sum(map(bool, seen)) >= min(ranks, 5)


@pytest.mark.parametrize("ranks", [1, 3])
def test_unshuffled_files_keep_their_order_through_packing_and_resizes(tmp_path, ranks):
    shards, rng = Shards(tmp_path), random.Random(0)
    for name in "a.jsonl", "b.jsonl.gz", "c.parquet", "d.jsonl":
        shards.write(name, [rng.randint(1, 40) for _ in range(300)])

    def make_loader(ranks):
        options = {"shuffle": False, "chunk_bytes": 3000, "batch_size": 6 // ranks}
        return lambda: cd.load(tmp_path, pretrain(), **options)

    first = run(make_loader(ranks), steps=100, ranks=ranks)
    rest = run(make_loader(2), first.states[-1], ranks=2)
    assert len(json.loads(first.states[-1]["position"])["sources"][0]["opened"]) > 3
    rows = [[n for n in row if n] for step in first.rows() + rest.rows() for row in step]
    steps = [sorted(n for row in rows[at : at + 6] for n in row) for at in range(0, len(rows), 6)]
    assert [n for step in steps for n in step] == shards.ids()


@pytest.mark.parametrize("kind", ["one file", "many files", "tokens", "custom reader"])
@pytest.mark.parametrize("shuffle", [True, False])
def test_small_data_takes_at_most_one_step_more_than_its_tokens_need(tmp_path, kind, shuffle):
    texts = numbered_documents([499] * 500)
    rows, task = [{"text": text} for text in texts], cd.Pretrain(NumberTokenizer(), 8192)
    data, options = tmp_path, {}
    if kind == "custom reader":
        data, options = (lambda n: rows[n * 5 : n * 5 + 5]), {"num_chunks": 100}
    elif kind == "tokens":
        for number, part in enumerate(np.split(np.arange(1, 250_001, dtype=np.uint32) % 500, 50)):
            np.save(tmp_path / f"{number}.npy", part)
    else:
        size = 500 if kind == "one file" else 5
        for start in range(0, 500, size):
            write_jsonl(tmp_path / f"{start:03}.jsonl", rows[start : start + size])
    loader = cd.load(data, task, batch_size=2, shuffle=shuffle, **options)
    steps = sum(1 for _ in loader)
    assert loader.stats.tokens == 250_000
    assert steps <= -(-250_000 // (2 * 8192)) + 1


@pytest.mark.parametrize("source", ["files", "custom reader"])
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_transform_with_heavy_results_runs_a_bounded_way_ahead(tmp_path, source, shuffle):
    heavy, made = torch.zeros(2 << 20, dtype=torch.uint8), []
    for number in range(80 if source == "files" else 0):
        write_jsonl(tmp_path / f"{number}.jsonl", [{"n": n} for n in range(600)])
    data = tmp_path if source == "files" else ListReader([600] * 80, lazy=True)
    options = {"shuffle": shuffle, "collate_fn": list, "batch_size": 4}
    with cd.load(
        data, transform=lambda _: made.append(1) or {"pixels": heavy}, **options
    ) as loader:
        batches = iter(loader)
        delivered = sum(map(len, islice(batches, 50)))
        assert 0 < once_settled(made.__len__) - delivered < 150  # 300 MB


@pytest.mark.parametrize("size", [1000, 2500, 5000])
def test_chunks_that_are_lists_stay_within_the_cache(size):
    loaded = set()

    def read(index):
        loaded.add(index)
        return list(range(index * size, (index + 1) * size))

    with cd.load(read, num_chunks=2000, batch_size=8, cache_samples=10_000) as loader:
        batches = iter(loader)
        delivered = sum(map(len, islice(batches, 20)))
        probed = 3
        assert once_settled(loaded.__len__) * size - delivered <= 10_000 + (probed + 3) * size


def test_very_long_rows_take_little_memory(tmp_path):
    path = tmp_path / "tokens.bin"
    with path.open("wb") as file:
        file.write(np.arange(1, 5000, dtype=np.uint16).tobytes())
        file.truncate(8 << 30)  # sparse
    task = cd.Pretrain(None, 131_072, eos_token_id=1)
    tracemalloc.start()
    try:
        with cd.load(cd.TokenReader(path, dtype="uint16"), task, batch_size=1) as loader:
            batches = iter(loader)
            assert {batch["input_ids"].shape for batch in islice(batches, 200)} == {(1, 131_072)}
            peak = once_settled(lambda: tracemalloc.get_traced_memory()[1] >> 20)
    finally:
        tracemalloc.stop()
    assert 30 < peak < 500


def test_parts_that_resumes_add_share_one_cache(tmp_path):
    shards, state, seen = Shards(tmp_path), None, Counter()

    def make_loader():
        return cd.load(tmp_path, pretrain(), batch_size=2, cache_bytes=30_000, chunk_bytes=1000)

    for number in range(31):
        shards.write(f"{number:02}.jsonl", [9] * 200)
        leg = run(make_loader, state, steps=2, adapt=True)
        state, seen = leg.states[-1], seen + leg.counted()
        assert caches(state)[0] <= 2 * 30_000
    assert len(json.loads(state["position"])["sources"][0]["parts"]) == 31
    assert seen + run(make_loader, state).counted() == Counter(shards.ids())


@pytest.mark.parametrize("samples", [13, 24, 25, 26, 29, 30, 31, 35])
@pytest.mark.parametrize("method", [None, "stratified", "per_stream", "parallel"])
def test_with_no_task_every_rank_has_samples_in_the_last_steps(samples, method):
    def make_dataset():
        sources = [
            cd.open_dataset(ListReader([5, samples - 5]), transform=lambda n, add=add: n + add)
            for add in (0, 100)
        ]
        if method == "parallel":
            return cd.ParallelDataset(sources, sum, random_pairs=True)
        return cd.CombinedDataset(sources, batching_method=method) if method else sources[0]

    found = []
    for ranks, batch_size, accumulation in (1, 12, 1), (6, 2, 1), (4, 3, 1), (3, 2, 2), (2, 2, 3):
        options = {"accumulation_steps": accumulation, "collate_fn": list}
        results = on_ranks(
            ranks,
            lambda: cd.ChunkLoader(make_dataset(), batch_size, **options),  # noqa: B023
            lambda loader: (loader.estimate_steps(exact=True), optimizer_steps(loader)),
        )
        counted, steps = zip(*results, strict=True)
        assert all(batch for own in steps for step in own for batch in step)
        assert {sum(map(len, own)) for own in steps} == set(counted)
        found.append(joined(steps))
    assert found == found[:1] * 5
    assert sum(map(len, found[0])) == samples * (2 if method in ("stratified", "per_stream") else 1)


@pytest.mark.parametrize("samples", [25, 26, 29])
def test_the_last_steps_can_be_resumed_after_any_batch(samples):
    def make_loader():
        options = {"batch_size": 2, "accumulation_steps": 3, "collate_fn": list}
        return cd.load(ListReader([5, samples - 5]), **options)

    def with_resumes(loader):
        batches = []
        while not loader.epoch:
            batches += islice(loader, 1)
            loader.load_state_dict(loader.state_dict())
        return batches

    assert on_ranks(2, make_loader, with_resumes) == on_ranks(2, make_loader, list)


def unshuffled_pairs():
    readers = ListReader([100] * 10), ListReader([70] * 14 + [20])
    return cd.ParallelDataset([cd.open_dataset(each, shuffle=False) for each in readers])


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_unshuffled_parallel_sources_pair_row_n_with_row_n(ranks):
    options = {"batch_size": 10 // ranks, "collate_fn": list}
    steps = on_ranks(ranks, lambda: cd.ChunkLoader(unshuffled_pairs(), **options), optimizer_steps)
    assert [pair for step in joined(steps) for pair in step] == [(n, n) for n in range(1000)]


@pytest.mark.parametrize("workers", [0, 2])
def test_so_they_do_in_a_stock_dataloader(workers):
    batches = DataLoader(unshuffled_pairs(), 8, num_workers=workers, collate_fn=list)
    assert sorted(pair for batch in batches for pair in batch) == [(n, n) for n in range(1000)]


def test_a_loaded_state_brings_its_number_of_streams():
    def make_loader(**options):
        return cd.load(ListReader([30] * 40, lazy=True), batch_size=4, collate_fn=list, **options)

    first = make_loader(streams=7)
    batches = iter(first)
    next(batches)
    second = make_loader()
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches) != list(make_loader())[1:]
    assert list(second) == list(first)


def test_a_fresh_run_on_more_than_64_ranks_has_a_stream_for_each():
    readers = set()

    def read(index):
        readers.add(threading.get_ident())
        return iter(range(index * 4, index * 4 + 4))

    def make_loader():
        return cd.load(read, num_chunks=140, batch_size=2, collate_fn=list, cache_samples=20_000)

    results = on_ranks(70, make_loader, lambda loader: (list(loader), len(readers)))
    assert sorted(n for own, _ in results for batch in own for n in batch) == list(range(560))
    assert results[0][1] == 70
