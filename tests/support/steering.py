"""Mixtures of shards in which no id occurs twice, and runs that are steered on the way."""

import json
from collections import Counter

import chunkdata as cd
from tests.support.changes import FIRST_ID, Shards, pretrain
from tests.support.ranks import on_ranks


def make_sources(folder, **documents):
    """The ids of the n-th source begin with the digit n."""
    found = {}
    for number, (name, count) in enumerate(documents.items(), 1):
        found[name] = Shards(folder / name, FIRST_ID * number)
        for shard in range(2):
            found[name].write(f"{name}{shard}.jsonl", [2 + n * 5 % 23 for n in range(count // 2)])
    return found


def mixture(sources, batch_size=4, accumulation_steps=1, of_sources=(), of_loader=(), **options):
    def make():
        sizes = {"chunk_bytes": 1500, "cache_bytes": 6000} | dict(of_sources)
        datasets = {
            name: cd.open_dataset(each.folder, pretrain(), **sizes)
            for name, each in sources.items()
        }
        how = {"accumulation_steps": accumulation_steps, "streams": 6} | dict(of_loader)
        return cd.ChunkLoader(cd.CombinedDataset(datasets, **options), batch_size, **how)

    return make


def rows_of(batch):
    """Each real row's source and ids, with -1 for padding."""
    ids = batch["input_ids"].masked_fill(batch["segment_ids"] == 0, -1).tolist()
    pairs = zip(batch["source_ids"].tolist(), ids, strict=True)
    return [(source, tuple(row)) for source, row in pairs if source >= 0]


def steered(make, script=(), *, state=None, until=None, ranks=1):
    """The sorted rows of each optimizer step by its number, and the state before each and after.

    `script[step]` is called with the loader before that step.
    """
    script = dict(script)

    def work(loader):
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        steps, states, batches = {}, {}, iter(loader)
        while True:
            step = loader.optimizer_step
            script.get(step, id)(loader)
            states[step] = loader.state_dict()
            if step == until:
                break
            for batch in batches:
                steps.setdefault(step, []).extend(rows_of(batch))
                if loader.ends_optimizer_step:
                    break
            if step not in steps:
                break
        return steps, states

    steps, states = zip(*on_ranks(ranks, make, work), strict=True)
    assert all(each == states[0] for each in states)
    return {n: sorted(row for own in steps for row in own[n]) for n in steps[0]}, states[0]


def ids_in(steps):
    return Counter(n for rows in steps.values() for _, row in rows for n in row if n >= FIRST_ID)


def sources_in(steps, numbers):
    return Counter(source for number in numbers for source, _ in steps[number])


def traced(loader, step, **options):
    rows = cd.trace(loader, step, **options).rows
    return sorted(tuple(n for each in row["documents"] for n in each["input_ids"]) for row in rows)


def unpadded(rows):
    return sorted(tuple(n for n in row if n >= 0) for _, row in rows)
