"""Running a case and noting what came, in the same way for recording and for checking."""

import copy
import gzip
import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

import chunkdata as cd
from tests.release.corpus import STORED
from tests.support.ranks import on_ranks
from tests.support.resume import plain

ENDLESS_ROWS = 360  # of a run that never ends
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Stage(NamedTuple):
    """A part of the run that led to a state."""

    case: object
    contents: object
    layout: tuple  # ranks, batch size, accumulation steps
    steps: int | None = None  # None lets the recorder choose
    skip: int = 0
    # Once the first source has lost a file, and so repeats rows: a case that ends with its pass.
    after_removal: object = None


class Story(NamedTuple):
    """How a state came about. A story with a state in a fixture file must never change."""

    stages: Callable  # of the corpus and an empty folder; yields each once its files are in place
    kind: str = "loader"  # or a dataset's "iterator", or a StatefulDataLoader with "workers"
    epoch: int = 0
    in_group: bool = False  # saved inside an optimizer step
    state: dict | None = None  # if it has a fixture file of its own
    seen: list | None = None  # if that file lists it
    follows: str | None = None  # the story of format 1 whose state it began with


def story_of(case, contents, layouts=((1, 1, 1),), steps=None, **options):
    def stages(corpus, _):
        for layout in layouts:
            yield corpus, Stage(case, contents, layout, steps)

    return Story(stages, **options)


class Step(NamedTuple):
    """Where a run stands, and what all ranks got in the step that led there."""

    units: np.ndarray
    tokens: int  # 0 unless the batches have segments
    stats: dict | None
    state: dict | None
    ends_group: bool = True


def numbers_in(value):
    """The numbers of documents, wherever they stand in a batch."""
    if isinstance(value, dict):
        if "input_ids" in value:
            return numbers_in(value["input_ids"])
        return numbers_in([item for key, item in value.items() if key != "__key__"])
    if isinstance(value, list):
        return [number for item in value for number in numbers_in(item)]
    if isinstance(value, bytes):
        return []
    found = map(int, re.findall(r"\d+", value)) if isinstance(value, str) else [value]
    return [number for number in found if number >= 10]


@cache
def tokenizer(name):
    return tokenizers.Tokenizer.from_pretrained(name)


def note(case, batch):
    """What must arrive exactly once however it is packed, and the number of tokens."""
    if not (isinstance(batch, dict) and "segment_ids" in batch):
        return np.array(numbers_in(plain(batch)), int), 0
    ids, segments = (batch[key].numpy() for key in ("input_ids", "segment_ids"))
    if case.unit == "segment":  # A conversation goes by its first number.
        found = [
            numbers_in(tokenizer(SMOL).decode(row[own == segment].tolist()))[0]
            for row, own in zip(ids, segments, strict=True)
            for segment in np.unique(own[own > 0])
        ]
        return np.array(found, int), np.count_nonzero(segments)
    found = (batch["labels"].numpy() if case.unit == "target" else ids)[segments > 0]
    return found[found >= 10], np.count_nonzero(segments)


def count(units):
    counts = np.bincount(np.concatenate([np.zeros(0, int), *units]).astype(int))
    found = np.flatnonzero(counts)
    return Counter(dict(zip(found.tolist(), counts[found].tolist(), strict=True)))


def through_json(state):
    return json.loads(json.dumps(state))


def opened_once(case, folder):
    """Its datasets are copies that share readers and tasks. Opening is slow beside a run."""
    if isinstance(first := case.dataset(folder), Path):
        return case
    sources = getattr(first, "datasets", {"": first}).values()
    shared = {id(part): part for each in sources for part in (each.chunk_reader, each.task)}
    return replace(case, dataset=lambda _: copy.deepcopy(first, dict(shared)))


def make_loader(case, folder, layout):
    _, batch_size, accumulation = layout
    data, options = case.dataset(folder), {"accumulation_steps": accumulation, **case.options}
    if isinstance(data, Path):
        return cd.load_recipe(data, batch_size=batch_size, **options)
    return cd.ChunkLoader(data, batch_size, **options)


def run_loader(case, folder, layout, state, saves=0, *, epoch=0, skip=0, steps=None, **how):
    """The start and each step, of which the first `saves` have states."""
    ranks, batch_size, _ = layout
    if case.ends == "never" and steps is None:
        steps = ENDLESS_ROWS // (ranks * batch_size)

    def stand(loader, batch, number):
        names = "rows", "samples", "tokens", "left_out"
        stats = loader.stats
        return Step(
            *note(case, batch),
            {name: getattr(stats, name) for name in names},
            through_json(loader.state_dict()) if number < saves else None,
            not number or loader.ends_optimizer_step,
        )

    def work(loader):
        if state:
            loader.load_state_dict(through_json(state), **how)
        elif epoch:
            loader.dataset.reset(epoch)
        if skip:
            loader.skip(skip)
        found = [stand(loader, [], 0)]
        found += [stand(loader, each, n) for n, each in enumerate(islice(loader, steps), 1)]
        # What is left out after the last row is counted only as the epoch ends.
        found[-1].stats["left_out"] = loader.stats.left_out
        return found

    joined = []
    for own in zip(*on_ranks(ranks, lambda: make_loader(case, folder, layout), work), strict=True):
        assert all((each.stats, each.state) == (own[0].stats, own[0].state) for each in own)
        units = np.concatenate([each.units for each in own])
        joined.append(own[0]._replace(units=units, tokens=sum(each.tokens for each in own)))
    return joined


def run_iterator(case, folder, state, saves=0, *, workers=False):
    if workers:
        from torchdata.stateful_dataloader import StatefulDataLoader

        items = StatefulDataLoader(case.dataset(folder), batch_size=None, num_workers=2)
    else:
        items = iter(case.dataset(folder))
    if state:
        items.load_state_dict(through_json(state))

    def stand(item, number):
        saved = through_json(items.state_dict()) if number < saves else None
        return Step(*note(case, item), None, saved)

    return [stand([], 0), *(stand(item, number) for number, item in enumerate(items, 1))]


def run(story, case, folder, layout, state, saves=0):
    if story.kind == "loader":
        return run_loader(case, folder, layout, state, saves)
    return run_iterator(case, folder, state, saves, workers=story.kind == "workers")


def pack(counts):
    """Runs of numbers with one count, as the distance to each change and the count from there."""
    packed, last = [], 0
    for number in sorted({*counts, *(each + 1 for each in counts)}):
        if counts[number] != counts[number - 1]:
            packed += number - last, counts[number]
            last = number
    return packed


def unpack(packed):
    bounds = np.cumsum(packed[::2]).tolist()
    runs = zip(bounds, bounds[1:], packed[1::2], strict=False)
    return Counter({n: times for start, end, times in runs if times for n in range(start, end)})


def records_path(version):
    return STORED.with_name(f"runs_v{version}.json.gz")


@cache
def records(version):
    """By the name of its story, a state and what the release had delivered before it."""
    return json.loads(gzip.decompress(records_path(version).read_bytes()))
