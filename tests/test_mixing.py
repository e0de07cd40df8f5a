import gzip
import json
import math
import random
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import chunkdata as cd
from tests.support.data import NumberTokenizer, numbered_documents, real_tokens, write_jsonl
from tests.support.ranks import on_ranks
from tests.support.resume import (
    check_resize_chain,
    check_restore_at_every_step,
    count_units,
    run_epoch,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:There are too few samples", "ignore:The epoch ended with", "ignore:.* read by one rank"
)


# The schedule keeps any run of rows within so many of the weights.
ROWS_OFF = 2


def source(name, size, chunk_size=5, **options):
    samples = [f"{name}{number}" for number in range(size)]
    return cd.open_dataset(cd.SequenceReader(samples, chunk_size=chunk_size), **options)


def combined(sizes, weights=None, loader_options=None, **options):
    """`sizes` maps one-letter names to a size, or to a size and a chunk size."""

    def make_loader(batch_size):
        sources = {
            name: source(name, *np.atleast_1d(size).tolist(), cache_samples=12)
            for name, size in sizes.items()
        }
        dataset = cd.CombinedDataset(sources, weights, **options)
        return cd.ChunkLoader(dataset, batch_size, collate_fn=list, **(loader_options or {}))

    return make_loader


def everything(sizes):
    return [f"{name}{number}" for name, size in sizes.items() for number in range(size)]


def in_step_order(batches_by_rank):
    return [batch for step in zip(*batches_by_rank, strict=True) for batch in step]


def worst_deviation(names, weights, span=1000):
    worst = 0
    for name, weight in weights.items():
        seen = np.cumsum([0] + [each == name for each in names])
        shares = (seen[span:] - seen[:-span]) / span
        worst = max(worst, np.abs(shares - weight / sum(weights.values())).max())
    return worst


@pytest.mark.parametrize("seed", range(30))
def test_iterating_over_all_delivers_every_source_once(seed):
    rng = random.Random(seed)
    sizes = {name: rng.choice([1, 4, 17, 60]) for name in "abcd"[: rng.randint(1, 4)]}
    ranks, batch_size = rng.randint(1, 4), rng.randint(1, 5)
    method = rng.choice(["stratified", "per_stream"])
    batches, _ = run_epoch(combined(sizes, batching_method=method), ranks, batch_size)

    assert count_units(batches, list) == Counter(everything(sizes))
    pools = [sum(sizes.values())] if method == "stratified" else sizes.values()
    steps = sum(math.ceil(size / (ranks * batch_size)) for size in pools)
    assert [len(each) for each in batches] == [steps] * ranks
    if method == "per_stream":
        assert all(len({sample[0] for sample in batch}) <= 1 for batch in in_step_order(batches))


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 1), (1, 64), (3, 4), (3, 1)])
def test_shares_follow_the_weights_over_any_1000_rows_with_a_one_chunk_source(ranks, batch_size):
    weights = {"a": 5, "b": 3.3, "c": 0.7}
    make_loader = combined({"a": (700, 50), "b": (150, 150), "c": (40, 20)}, weights, cycle=True)
    batches, _ = run_epoch(make_loader, ranks, batch_size, steps=1800 // (ranks * batch_size))
    samples = [sample for batch in in_step_order(batches) for sample in batch]

    assert worst_deviation([sample[0] for sample in samples], weights) <= 0.01
    repeats = Counter(sample for sample in samples if sample[0] == "b")
    assert len(repeats) == 150
    assert max(repeats.values()) - min(repeats.values()) <= 1


def test_per_stream_shares_follow_the_weights_over_any_1000_batches():
    weights = {"a": 0.62, "b": 0.38}
    sizes = {"a": (900, 100), "b": (300, 300)}
    make_loader = combined(sizes, weights, cycle=True, batching_method="per_stream")
    batches, _ = run_epoch(make_loader, 3, 1, steps=450)
    assert worst_deviation([batch[0][0] for batch in in_step_order(batches)], weights) <= 0.01


def test_each_pass_of_a_cycling_source_is_whole_and_reshuffled():
    loader = combined({"a": 30}, [1], cycle=True)(10)
    samples = [sample for batch in islice(loader, 7) for sample in batch]
    assert sorted(samples[:30]) == sorted(samples[30:60]) == sorted(everything({"a": 30}))
    assert samples[:30] != samples[30:60]
    assert (loader.stats.sources["a"].passes, loader.stats.sources["a"].rows) == (2, 70)


def test_all_ranks_stop_together_when_a_source_runs_out_globally():
    make_loader = combined({"a": 500, "b": (21, 21)}, [1, 1], iterate_over_all=False)
    batches, _ = run_epoch(make_loader, 3, 2)
    seen = count_units(batches, list)
    assert [len(each) for each in batches] == [7, 7, 7]
    assert set(seen.values()) == {1}
    drawn = Counter(sample[0] for sample in seen)
    assert drawn == {"a": pytest.approx(21, abs=ROWS_OFF), "b": 21}


@pytest.mark.parametrize("seed", range(24))
def test_counted_steps_equal_the_steps_taken(seed):
    rng = random.Random(seed)
    sizes = {name: rng.choice([20, 33, 70]) for name in "abc"}
    weights = rng.choice([None, [1, 2, 3]])
    make_loader = combined(
        sizes,
        weights,
        {"drop_last": rng.random() < 0.5},
        iterate_over_all=weights is None,
        batching_method=rng.choice(["stratified", "per_stream"]),
    )
    batch_size = rng.randint(1, 4)

    def work(loader):
        return loader.estimate_steps(exact=True), len(list(loader))

    for counted, taken in on_ranks(rng.randint(1, 3), lambda: make_loader(batch_size), work):
        assert counted == taken


def test_weights_count_tokens_and_batches_name_their_sources(tmp_path):
    task = cd.Pretrain(NumberTokenizer(), 50)
    datasets = {}
    for name, lengths, first in [("short", [9] * 900, 10), ("long", [99] * 90, 100_000)]:
        rows = [{"text": text} for text in numbered_documents(lengths, first)]
        datasets[name] = cd.open_dataset(write_jsonl(tmp_path / f"{name}.jsonl", rows), task)
    loader = cd.ChunkLoader(cd.CombinedDataset(datasets, {"long": 1, "short": 1}, cycle=True), 4)
    tokens = Counter()
    for batch in islice(loader, 60):
        assert batch["source_ids"].tolist() == (batch["input_ids"].amax(1) >= 100_000).tolist()
        tokens.update(token >= 100_000 for token in real_tokens(batch) if token)
    short, long = (each.rows for each in loader.stats.sources.values())
    assert (short, long) == pytest.approx((120, 120), abs=ROWS_OFF)
    assert (tokens[True] / long) / (tokens[False] / short) == pytest.approx(0.99 / 0.9, rel=0.01)


def test_per_stream_allows_different_shapes_and_stratified_refuses_them():
    def sources():
        reader = cd.SequenceReader(numbered_documents([5] * 20))
        return [cd.open_dataset(reader, cd.Pretrain(NumberTokenizer(), n)) for n in (6, 12)]

    loader = cd.ChunkLoader(cd.CombinedDataset(sources(), batching_method="per_stream"), 2)
    assert Counter(batch["input_ids"].shape for batch in loader) == {(2, 6): 10, (2, 12): 5}
    with pytest.raises(ValueError, match=r"'0' and '1'.*per_stream"):
        cd.CombinedDataset(sources())


def test_weights_follow_a_schedule_by_step():
    def schedule(step):
        return {"a": 1, "b": 0} if step < 5 else {"a": 1, "b": 3}

    make_loader = combined({"a": 50, "b": 50}, schedule, cycle=True)
    shares = [sum(each[0] == "b" for each in batch) for batch in islice(make_loader(4), 9)]
    assert shares == [0] * 5 + [3] * 4
    check_restore_at_every_step(make_loader, steps=8)


def test_each_named_source_keeps_its_cursor_when_weights_change_and_a_source_is_added():
    before = combined({"a": 64, "b": 64}, [1, 1], cycle=True)
    after = combined({"c": 64, "b": 64, "a": 64}, [2, 1, 1], cycle=True)
    first, states = run_epoch(before, 2, 4, steps=10)
    second, _ = run_epoch(after, 1, 8, states[-1], steps=10)
    seen = count_units(first, list) + count_units(second, list)
    assert set(seen.values()) == {1}
    drawn = Counter(sample[0] for sample in seen)
    assert drawn == pytest.approx({"a": 60, "b": 60, "c": 40}, abs=ROWS_OFF)
    with pytest.raises(cd.ChunkDataError, match=r"\['a', 'b'\] but the loader has \['a'\]"):
        combined({"a": 60})(2).load_state_dict(states[-1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batching_method": "per_stream"},
        {"weights": [3, 1, 1], "iterate_over_all": False},
        {"weights": [1, 2, 3], "cycle": True},
        {"weights": [1, 2, 3], "cycle": True, "batching_method": "per_stream"},
    ],
    ids=json.dumps,
)
def test_a_mixture_restores_at_every_step(options):
    make_loader = combined({"a": 37, "b": (13, 20), "c": 7}, **options)
    check_restore_at_every_step(make_loader, ranks=3, steps=12)


@pytest.mark.parametrize("seed", range(8))
def test_a_mixture_survives_chains_of_resizes(seed):
    sizes = {"a": 47, "b": 13, "c": 2}
    make_loader = combined(sizes, batching_method=["stratified", "per_stream"][seed % 2])
    check_resize_chain(make_loader, list, everything(sizes), random.Random(seed))


def test_cycling_stays_even_through_resizes():
    make_loader = combined({"a": 23, "b": (7, 7)}, [1, 1], cycle=True)
    seen, state = Counter(), None
    for ranks in (3, 1, 4, 2):
        batches, states = run_epoch(make_loader, ranks, 2, state, steps=5)
        seen, state = seen + count_units(batches, list), states[-1]
    for name, size in [("a", 23), ("b", 7)]:
        repeats = [seen[sample] for sample in everything({name: size})]
        assert (sum(repeats), max(repeats) - min(repeats)) == (50, 1)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ([1, 1], {}, "cannot follow weights"),
        (None, {"cycle": True}, "need weights"),
        ([1], {"cycle": True}, "1 weights for the sources"),
        ([1, -1], {"cycle": True}, "source 'b'"),
        ([math.nan, 1], {"cycle": True}, "source 'a'"),
        (["1", 1], {"cycle": True}, "source 'a'"),
        ([0, 0], {"cycle": True}, "all 0"),
        ({"a": 1, "x": 1}, {"cycle": True}, "'x'"),
    ],
)
def test_bad_weights_are_refused(weights, options, message):
    with pytest.raises(ValueError, match=message):
        combined({"a": 5, "b": 5}, weights, **options)(1)


@pytest.mark.parametrize("options", [{}, {"weights": [1, 1], "cycle": True}])
def test_an_empty_source_is_named(options):
    with pytest.raises(cd.ChunkDataError, match="'b' has no rows"):
        combined({"a": 5, "b": 0}, **options)(1)
    sources = {"a": source("a", 5), "b": source("b", 5, transform=lambda sample: None)}
    with pytest.raises(cd.ChunkDataError, match="'b' has no rows"):
        next(iter(cd.ChunkLoader(cd.CombinedDataset(sources, **options), 2)))


def test_a_source_listed_twice_is_named(tmp_path):
    dataset = source("a", 5)
    with pytest.raises(ValueError, match="'x' and 'y' are the same"):
        cd.CombinedDataset({"x": dataset, "y": dataset})
    path = write_jsonl(tmp_path / "a.jsonl", [1, 2])
    with pytest.raises(ValueError, match="'x' and 'y' are the same"):
        cd.CombinedDataset({"x": cd.open_dataset(path), "y": cd.open_dataset(path)})


def test_every_batch_mixes_files_of_one_label_each(tmp_path):
    for label in range(10):
        write_jsonl(tmp_path / f"{label}.jsonl", [{"label": label}] * 2000)
    loader = cd.load(tmp_path, batch_size=100, chunk_bytes=400, cache_bytes=200_000)
    assert min(len(batch["label"].unique()) for batch in loader) >= 8


def test_a_mixture_works_in_a_stock_dataloader():
    dataset = cd.CombinedDataset({"a": source("a", 40), "b": source("b", 20)})
    samples = list(DataLoader(dataset, batch_size=None, num_workers=2))
    assert sorted(samples) == sorted(everything({"a": 40, "b": 20}))
    assert {sample[0] for sample in samples[:12]} == {"a", "b"}


def noisy_pair(samples, rngs):
    noise = rngs.random.random(), rngs.numpy.random(), torch.rand(1, generator=rngs["torch"]).item()
    return (*samples, *noise)


def parallel(first=29, second=29):
    def make_loader(batch_size):
        sources = [source("a", first, 4, cache_samples=9), source("b", second, 50)]
        return cd.ChunkLoader(
            cd.ParallelDataset(sources, noisy_pair, random_pairs=True), batch_size, collate_fn=list
        )

    return make_loader


def names(batch):
    return [name for row in batch for name in row[:2]]


def test_parallel_restores_at_every_step_with_the_same_random_numbers():
    check_restore_at_every_step(parallel(), ranks=3)
    batches, _ = run_epoch(parallel(), 3, 2)
    assert set(count_units(batches, lambda rows: [x for r in rows for x in r[2:]]).values()) == {1}


@pytest.mark.parametrize("seed", range(5))
def test_parallel_survives_chains_of_resizes(seed):
    check_resize_chain(parallel(), names, everything({"a": 29, "b": 29}), random.Random(seed))


def test_parallel_ends_with_the_shortest_source_and_says_so():
    with pytest.warns(cd.ChunkDataWarning, match=r"rest of the sources \['1'\]"):
        seen = count_units([list(parallel(10, 40)(3))], names)
    assert Counter(name[0] for name in seen) == {"a": 10, "b": 10}


def test_unshuffled_parallel_sources_stay_aligned_on_one_rank():
    dataset = cd.ParallelDataset([source(name, 9, shuffle=False) for name in "ab"], "-".join)
    expected = [f"a{number}-b{number}" for number in range(9)]
    assert list(dataset) == expected
    assert [row for batch in cd.ChunkLoader(dataset, 4) for row in batch] == expected


def test_sources_with_different_tokenizers_are_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "One text."}] * 5)
    names = {"gpt2": "openai-community/gpt2", "smol": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    tasks = {name: cd.Pretrain(tokenizer, 8) for name, tokenizer in names.items()}
    texts = {name: cd.open_dataset(path, task) for name, task in tasks.items()}
    with pytest.raises(ValueError, match="'gpt2' and 'smol' have different tokenizers"):
        cd.CombinedDataset(texts)
    cd.tokenize(path, tasks["gpt2"], tmp_path / "ids", progress=False)
    ids = cd.open_dataset(tmp_path / "ids", cd.Pretrain(None, 8, eos_token_id=50256))
    with pytest.raises(ValueError, match="'ids' and 'smol' have different tokenizers"):
        cd.CombinedDataset({"smol": texts["smol"], "ids": ids}, batching_method="per_stream")
    both = cd.ChunkLoader(cd.CombinedDataset({"gpt2": texts["gpt2"], "ids": ids}), 2)
    assert count_units([both], real_tokens)[50256] == 10


def test_reprs_say_what_a_thing_is_and_stay_short_with_many_sources():
    sources = {f"s{number}": source(f"s{number}-", 3) for number in range(300)}
    loader = cd.ChunkLoader(cd.CombinedDataset(sources), 4, streams=8, collate_fn=list)
    next(iter(loader))
    assert repr(loader) == (
        "ChunkLoader(CombinedDataset('s0', 's1', 's2', 's3', 's4' and 295 more; the first is "
        "ChunkDataset(SequenceReader with 1 chunks, shuffle=True, seed=0)), batch_size=4, "
        "streams=8, accumulation_steps=1) at epoch 0, step 1"
    )
    assert repr(loader.stats).startswith("Stats(steps=1, rows=4, samples=4,")
    assert len(repr(loader.stats)) < 200


@pytest.mark.parametrize("cause", ["dropped rows", "unused field", "compression"])
def test_by_default_every_source_lasts_about_the_whole_epoch(tmp_path, cause):
    rows = [{"input_ids": [5] * 15} for _ in range(2000)]
    plain, other = write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "b.jsonl"
    if cause == "compression":
        (other := tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    elif cause == "unused field":
        write_jsonl(other, [row | {"url": "x" * 2000} for row in rows])
    else:
        write_jsonl(other, [row | {"bad": n} for row in rows for n in range(10)])
    task, keep = cd.Pretrain(None, 16, eos_token_id=0), lambda row: None if row.get("bad") else row
    sources = [cd.open_dataset(path, task, transform=keep) for path in (plain, other)]
    loader = cd.ChunkLoader(cd.CombinedDataset(sources), 100)
    shares = [batch["source_ids"].sum().item() for batch in loader]
    assert len(shares) == 40 and all(45 <= share <= 55 for share in shares[:36])


def translations(folder, blank=None, **options):
    for name, word in ("en", "line"), ("de", "eine viel laengere Zeile"):
        lines = ["" if (name, n) == ("en", blank) else f"{word} {n}" for n in range(5000)]
        (folder / f"{name}.txt").write_text("\n".join(lines) + "\n")
    return [cd.open_dataset(folder / f"{name}.txt", **options) for name in ("en", "de")]


def line_numbers(samples):
    return tuple(int(each.split()[-1]) for each in samples)


@pytest.mark.parametrize(
    "iterate", [list, lambda pairs: [*chain(*cd.ChunkLoader(pairs, 50, collate_fn=list))]]
)
def test_parallel_files_pair_row_n_with_row_n_or_are_refused(tmp_path, iterate):
    def pairs(random_pairs=False, **options):
        sources = translations(tmp_path, **options)
        return iterate(cd.ParallelDataset(sources, line_numbers, random_pairs=random_pairs))

    assert pairs(shuffle=False) == [(n, n) for n in range(5000)]
    assert sorted(first for first, _ in pairs(random_pairs=True)) == [*range(5000)]
    for options in {}, {"shuffle_cache": False}:
        with pytest.raises(cd.ChunkDataError, match=r"shuffle=False.*random_pairs=True"):
            pairs(**options)
    with pytest.raises(cd.ChunkDataError, match="has left samples out"):
        pairs(shuffle=False, transform=lambda row: None if row == "line 7" else row)
    with pytest.raises(cd.ChunkDataError, match="has left samples out"):
        pairs(shuffle=False, blank=7)
