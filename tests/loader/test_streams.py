"""The data and settings define one sequence of rows, whatever the hardware.

The sequence is what one rank delivers row by row. It is checked against the raw files, and every
other way through the epoch against it.
"""

import gzip
import json
import random
from collections import Counter
from functools import partial
from itertools import islice, pairwise, product, repeat
from operator import add
from typing import NamedTuple

import pytest
import torch

import chunkdata as cd
from tests.jobs import same_run
from tests.release import corpus, runs
from tests.release.cases import CASES
from tests.support.data import ListReader, numbered_documents, write_jsonl
from tests.support.ranks import on_loaders, on_ranks
from tests.support.resume import plain
from tests.support.torchrun import torchrun

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

ENDLESS_ROWS = 240
ONE_CORPUS = [(corpus.DOCUMENTS, 10)]
THREE_CORPORA = [*ONE_CORPUS, (150, 5000), (25, 8000)]
# For each case its numbers of streams, and which documents it delivers whole, if that is known.
TRIED = {
    "jsonl": ((None, 1, 2, 5, 64), ONE_CORPUS),
    "jsonl, no task": ((None, 3, 64), ONE_CORPUS),
    "jsonl, unshuffled": ((None, 4), ONE_CORPUS),
    "jsonl, transform": ((6,), None),
    "jsonl, bad records": ((3,), None),
    "jsonl.gz, one file": ((5,), [(130, 10)]),
    "jsonl.zst, heavy": ((None, 3), [*ONE_CORPUS, (120, 5000)]),
    "csv.xz": ((2, 7), ONE_CORPUS),
    "parquet, long chunks": ((3,), ONE_CORPUS),
    "megatron": ((5,), ONE_CORPUS),
    "bare uint16": ((None, 7), [(3000, 10)]),
    "best fit": ((4,), ONE_CORPUS),
    "sft": ((None, 5), None),
    "sft, unpacked": ((2,), None),
    "custom lists": ((None, 7), ONE_CORPUS),
    "custom iterators, task": ((None, 2, 64), ONE_CORPUS),
    "sampler subclass": ((3,), ONE_CORPUS),
    "split": ((5,), None),
    "mixture": ((None, 2, 64), THREE_CORPORA),
    "mixture of custom readers": ((5,), [*ONE_CORPUS, (90, 5000)]),
    "mixture, until one ends": ((5,), None),
    "mixture, cycling": ((None, 1, 7), None),
    "mixture of custom readers, cycling": ((4,), None),
    "parallel": ((None, 3), None),
}


class Layout(NamedTuple):
    ranks: int
    batch_size: int
    accumulation: int = 1

    @property
    def rows(self):
        return self.ranks * self.batch_size * self.accumulation


class Leg(NamedTuple):
    steps: list  # the sorted rows of each optimizer step
    batches: int  # of each rank
    state: dict
    stats: object


def random_layout(rng):
    return Layout(rng.randint(1, 5), rng.randint(1, 4), rng.randint(1, 3))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return corpus.generate(tmp_path_factory.mktemp("streams"))


def rows_of(batch, source_ids):
    """Each row with its source, as text, with no filler and no padding."""
    if isinstance(batch, cd.Batch):
        real = batch["segment_ids"] > 0
        rows = [
            {key: batch[key][row][real[row]] for key in ("input_ids", "labels", "position_ids")}
            for row in range(len(real))
            if real[row].any()
        ]
        source_ids = [source for source in source_ids if source >= 0]
    else:
        rows = batch
    pairs = zip(source_ids, plain(rows), strict=True)
    return [json.dumps([source, row]) for source, row in pairs]


def run(name, folder, layout, state=None, steps=None, epoch=0, **options):
    """So many optimizer steps, or the rest of the epoch."""

    def make_loader():
        dataset = CASES[name].dataset(folder)
        sources = getattr(dataset, "datasets", {"": dataset}).values()
        return cd.ChunkLoader(
            dataset,
            layout.batch_size,
            accumulation_steps=layout.accumulation,
            collate_fn=None if any(source.task for source in sources) else list,
            **options,
        )

    def work(loader):
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        else:
            loader.dataset.reset(epoch)
        groups, group, batches = [], [], 0
        for batch in islice(loader, steps and steps * layout.accumulation):
            claimed = isinstance(batch, cd.Batch) and float(batch["num_items_in_batch"])
            group.append((rows_of(batch, loader.source_ids), claimed))
            batches += 1
            if loader.ends_optimizer_step:
                groups.append(group)
                group = []
        assert not group
        return groups, batches, loader.state_dict(), loader.stats

    results = on_ranks(layout.ranks, make_loader, work)
    assert all(each[1:] == results[0][1:] for each in results)
    found = []
    for groups in zip(*(each[0] for each in results), strict=True):
        batches = [batch for group in groups for batch in group]
        found.append(sorted(row for rows, _ in batches for row in rows))
        if batches[0][1]:
            labels = [label for row in found[-1] for label in json.loads(row)[1]["labels"]]
            share = max(1, sum(label != -100 for label in labels)) / layout.ranks
            assert [claimed for _, claimed in batches] == pytest.approx([share] * len(batches))
    return Leg(found, *results[0][1:])


def sequence_of(name, folder, **options):
    steps = ENDLESS_ROWS if CASES[name].ends == "never" else None
    leg = run(name, folder, Layout(1, 1), steps=steps, **options)
    return [row for (row,) in leg.steps], leg.stats


def in_steps(sequence, size, has_filler=True):
    """With no filler, a last step takes rows from the one before, up to the largest divisor."""
    edges = [*range(0, len(sequence), size), len(sequence)]
    if not has_filler and len(edges) > 2:
        divisor = max(n for n in range(1, max(2, size)) if size % n == 0)
        edges[-2] = min(edges[-2], len(sequence) - divisor)
    return [sorted(sequence[start:stop]) for start, stop in pairwise(edges)]


def has_filler(name, folder):
    return bool(cd.ChunkLoader(CASES[name].dataset(folder), 1).task)


def counts_of(stats):
    return stats.rows, stats.samples, stats.tokens, stats.targets, stats.left_out, stats.changed


def real(item):
    """Of what a dataset gives with no loader."""
    return {"input_ids": item["input_ids"]} if "input_ids" in item else item


def check_against_the_files(name, folder, sequence):
    case, documents = CASES[name], TRIED[name][1]
    found = Counter(runs.numbers_in([json.loads(row)[1] for row in sequence]))
    if documents:
        assert found == Counter(
            n for each in documents for run in corpus.documents(*each) for n in run
        )
    elif case.ends == "all":
        assert found == Counter(runs.numbers_in(plain(list(map(real, case.dataset(folder))))))
    else:
        sources = [
            [found[n] for run in corpus.documents(*each) for n in run] for each in case.sources
        ]
        spans = [(min(counts), max(counts)) for counts in sources]
        assert all(most - least <= 1 for least, most in spans), spans
        assert (1, 1) in spans if case.ends == "first" else max(spans)[0] >= 1, spans


def check_layouts(name, folder, streams, rng):
    sequence, stats = sequence_of(name, folder, streams=streams)
    check_against_the_files(name, folder, sequence)
    ends = CASES[name].ends
    cut = partial(in_steps, has_filler=ends == "never" or has_filler(name, folder))
    for layout in random_layout(rng), random_layout(rng):
        steps = len(sequence) // layout.rows if ends == "never" else None
        leg = run(name, folder, layout, steps=steps, streams=streams)
        assert leg.steps == cut(sequence, layout.rows)[:steps], layout
        if ends == "all":
            fewest = -(-len(sequence) // (layout.ranks * layout.batch_size))
            is_spread = leg.steps != in_steps(sequence, layout.rows) and layout.accumulation > 1
            assert leg.batches == fewest or is_spread, layout
            assert counts_of(leg.stats) == counts_of(stats), layout

    state, done, chain = None, 0, []
    while done < len(sequence):
        layout = random_layout(rng)
        steps = rng.randint(1, 1 + len(sequence) // layout.rows // 2)
        if ends == "never" and done + steps * layout.rows > len(sequence):
            break
        chain.append((layout, steps))
        leg = run(name, folder, layout, state, steps, streams=streams)
        assert leg.steps == cut(sequence[done:], layout.rows)[:steps], chain
        state, done = leg.state, done + sum(map(len, leg.steps))
    if ends == "all":
        assert counts_of(leg.stats) == counts_of(stats), chain


@pytest.mark.parametrize(
    ("name", "streams"), [(name, streams) for name in TRIED for streams in TRIED[name][0]]
)
def test_any_layout_and_any_chain_of_resizes_follows_one_sequence(name, streams, folder):
    check_layouts(name, folder, streams, random.Random(f"{name} {streams}"))


@pytest.mark.parametrize("name", ["jsonl", "mixture"])
def test_a_later_epoch_has_another_sequence_which_holds_across_its_start(name, folder):
    first, _ = sequence_of(name, folder, streams=5)
    second, _ = sequence_of(name, folder, streams=5, epoch=1)
    check_against_the_files(name, folder, second)
    assert len(set(first) & set(second)) < len(first) / 2
    state = run(name, folder, Layout(3, 2, 2), streams=5).state
    assert run(name, folder, Layout(2, 7), state, streams=5).steps == in_steps(second, 14)


@pytest.mark.parametrize("name", ["jsonl", "custom lists", "mixture"])
def test_drop_last_leaves_out_the_same_rows_on_any_layout(name, folder):
    sequence, _ = sequence_of(name, folder, streams=5)
    sizes = [size for size in (14, 22) if len(sequence) % size > 2]
    assert sizes
    for size in sizes:
        for layout in Layout(1, size), Layout(2, 1, size // 2), Layout(2, size // 2):
            leg = run(name, folder, layout, streams=5, drop_last=True)
            assert leg.steps == in_steps(sequence, size)[:-1], layout
            assert leg.stats.left_out["drop_last_rows"] == len(sequence) % size


def test_a_state_inside_an_optimizer_step_finishes_that_step(folder):
    def make_loader():
        return cd.ChunkLoader(CASES["jsonl"].dataset(folder), 2, accumulation_steps=3, streams=5)

    def broken(loader):
        batches = list(islice(loader, 7))
        loader.load_state_dict(loader.state_dict())
        return plain([*batches, *loader])

    assert on_ranks(2, make_loader, broken) == plain(on_ranks(2, make_loader, list))


@pytest.mark.parametrize("name", ["mixture, per stream", "mixture, weights by step"])
def test_mixtures_that_count_steps_give_equal_steps_for_equal_products(name, folder):
    layouts = Layout(1, 12), Layout(2, 3, 2), Layout(3, 4), Layout(4, 1, 3)
    first, *others = (run(name, folder, each, steps=20, streams=5).steps for each in layouts)
    assert len(first) > 10 and others == [first] * 3


def random_dataset(seed):
    """Tiny sources of odd sizes, mixed in any way."""
    rng = random.Random(seed)
    sources = [
        cd.open_dataset(
            ListReader([rng.randint(1, 3), *rng.choices([0, 1, 2, 5, 17], k=rng.randint(0, 6))]),
            transform=partial(add, 1000 * source),
            cache_samples=rng.choice([4, 100]),
        )
        for source in range(rng.randint(1, 3))
    ]
    if len(sources) == 1:
        return sources[0]
    fixed = rng.choices([1, 2, 7], k=len(sources))
    weights = rng.choice([fixed, lambda step: [1 + step % 4, *fixed[1:]]])
    method = {"batching_method": rng.choice(["stratified", "per_stream"])}
    return rng.choice(
        [
            cd.CombinedDataset(sources, **method),
            cd.CombinedDataset(sources, weights, iterate_over_all=False, **method),
            cd.CombinedDataset(sources, weights, cycle=True, **method),
            cd.ParallelDataset(
                sources, lambda samples, rngs: [*samples, rngs.random.random()], random_pairs=True
            ),
        ]
    )


def two_epochs(seed, layouts, **options):
    """Their optimizer steps, each on the next of the layouts; of an endless run, the first 12."""
    steps, state = [], None

    def work(loader):
        if state:
            loader.load_state_dict(state)
        rows = []
        for batch in loader:
            rows += batch
            if loader.ends_optimizer_step:
                break
        return rows, loader.state_dict(), loader.stats.left_out

    while len(steps) < 12 and not (state and state["epoch"] == 2):
        ranks, batch_size, accumulation = next(layouts)
        options |= {"accumulation_steps": accumulation, "collate_fn": list}
        loaders = [
            cd.ChunkLoader(random_dataset(seed), batch_size, **options) for _ in range(ranks)
        ]
        try:
            results = on_loaders(loaders, work)
        except cd.ChunkDataError as error:
            assert options["drop_last"] and "too few rows for one step" in str(error)
            return [*steps, str(error)]
        steps.append((sorted(row for rows, *_ in results for row in rows), results[0][2]))
        state = results[0][1]
    return steps


def check_tiny_mixture(seed):
    rng = random.Random(seed)
    rows = rng.choice([2, 4, 6, 12])
    options = {"streams": rng.choice([1, 2, 5, 64]), "drop_last": rng.random() < 0.4}
    every = (Layout(*each) for each in product(range(1, 5), range(1, 13), range(1, 4)))
    layouts = rng.choices([each for each in every if each.rows == rows], k=12)
    expected = two_epochs(seed, repeat(Layout(1, rows)), **options)
    assert two_epochs(seed, iter(layouts), **options) == expected, (options, layouts)


@pytest.mark.parametrize("seed", range(12))
def test_tiny_mixtures_of_any_kind_can_be_resized_at_every_step(seed):
    check_tiny_mixture(seed)


def test_workers_and_prefetching_do_not_change_the_steps(folder):
    name = "mixture of custom readers"
    sequence, _ = sequence_of(name, folder, streams=5)
    options = {"num_workers": 2, "prefetch_factor": 1, "track_origins": True}
    assert run(name, folder, Layout(1, 9), streams=5, **options).steps == in_steps(
        sequence, 9, False
    )


def test_fewer_streams_than_ranks_is_slow_and_says_so(folder):
    with pytest.warns(cd.ChunkDataWarning, match="streams"):
        run("jsonl", folder, Layout(3, 2), streams=2)


@pytest.mark.parametrize("streams", [0, -1, 2.5, True, "8"])
def test_streams_must_be_a_positive_whole_number(streams, folder):
    with pytest.raises((TypeError, ValueError), match="streams must"):
        cd.load(folder / "small.jsonl", batch_size=2, streams=streams)


def test_a_state_with_other_streams_is_refused(folder):
    state = run("jsonl", folder, Layout(2, 3), steps=4, streams=5).state
    with pytest.raises(cd.ChunkDataError, match="streams"):
        run("jsonl", folder, Layout(1, 6), state, streams=4)


def test_torchrun_trains_the_same_run_on_any_layout_and_across_resizes(tmp_path):
    texts = numbered_documents([1 + number * number % 23 for number in range(1000)])
    rows = [{"text": text} for text in texts]
    (tmp_path / "data").mkdir()
    write_jsonl(tmp_path / "data" / "a.jsonl", rows[:250])
    write_jsonl(tmp_path / "data" / "b.jsonl", rows[250:253])
    write_jsonl(tmp_path / "data" / "c.jsonl.gz", rows[253:], gzip.open)
    torchrun(same_run.MOST_RANKS, same_run.__file__, tmp_path)

    for streams in same_run.STREAMS:
        names = [*(ranks for ranks, *_ in same_run.LAYOUTS), "resized"]
        first, *others = (torch.load(tmp_path / f"{streams}-{name}.pt") for name in names)
        tokens = [token for rows in first["steps"] for row in rows for token in row if token]
        assert sorted(tokens) == [int(word) for text in texts for word in text.split()]
        assert {len(rows) for rows in first["steps"][:-1]} == {30}
        assert len(first["steps"]) > 20 and first["losses"][-2] < first["losses"][0] / 2
        for name, other in zip(names[1:], others, strict=True):
            assert other["steps"] == first["steps"], (streams, name)
            assert other["losses"] == pytest.approx(first["losses"], rel=1e-5), (streams, name)
