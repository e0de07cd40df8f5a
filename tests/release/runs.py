"""Running a case, and summing up what came, in the same way for recording and for checking."""

import hashlib
import json
import re
from collections import Counter
from itertools import islice
from typing import NamedTuple

import chunkdata as cd
from tests.support.ranks import on_ranks
from tests.support.resume import plain

ENDLESS_ROWS = 240  # of a run that never ends
FRESH_LAYOUTS = (1, 7, 1), (3, 3, 2)
# Later releases may add keys to a task's batches, and fields to `stats`.
TASK_KEYS = {
    *("input_ids", "labels", "position_ids", "segment_ids", "num_items_in_batch", "token_types"),
    *("attention_mask", "completion_mask", "side_ids", "pair_weight", "prompt_weight"),
    "source_ids",
}
COUNTS = "steps", "rows", "samples", "tokens", "padding", "targets", "left_out", "changed"


class Run(NamedTuple):
    batches: list  # for each rank
    digests: list  # for each rank
    stats: dict
    states: list  # after each step, if asked for


def digest(value):
    text = json.dumps(value, sort_keys=True, default=bytes.hex)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def released(batch):
    if isinstance(batch, dict) and "segment_ids" in batch:
        return {key: plain(batch[key]) for key in TASK_KEYS & batch.keys()}
    return plain(batch)


def run(case, folder, layout, state=None, epoch=0, keep_states=False):
    ranks, batch_size, accumulation = layout
    steps = ENDLESS_ROWS // (ranks * batch_size) if case.ends == "never" else None

    def make_loader():
        return cd.ChunkLoader(
            case.dataset(folder), batch_size, accumulation_steps=accumulation, **case.options
        )

    def work(loader):
        if state:
            loader.load_state_dict(state)
        elif epoch:
            loader.dataset.reset(epoch)
        batches, notes, states = [], [], []
        for batch in islice(loader, steps):
            batches.append(released(batch))
            notes.append([loader.epoch, loader.step, loader.ends_optimizer_step])
            if keep_states:
                states.append(loader.state_dict())
        stats = {name: getattr(loader.stats, name) for name in COUNTS}
        stats["sources"] = {
            name: [source.rows, source.passes] for name, source in loader.stats.sources.items()
        }
        return batches, digest([batches, notes]), stats, states

    batches, digests, stats, states = zip(*on_ranks(ranks, make_loader, work), strict=True)
    assert all(each == stats[0] for each in stats)
    return Run(list(batches), list(digests), stats[0], states[0])


def summary(run):
    return {"steps": len(run.batches[0]), "ranks": run.digests, "stats": run.stats}


def rest_of(case, items):
    return [
        released(item) for item in islice(items, ENDLESS_ROWS if case.ends == "never" else None)
    ]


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


def segments_in(batch):
    segments = {}
    for row, pair in enumerate(zip(batch["input_ids"], batch["segment_ids"], strict=True)):
        for token, segment in zip(*pair, strict=True):
            if segment:
                segments.setdefault((row, segment), []).append(token)
    return map(tuple, segments.values())


def units(case, batches_by_rank):
    """What must arrive exactly once, however it is packed."""
    of_batch = {
        "number": numbers_in,
        "target": lambda batch: numbers_in(batch["labels"]),
        "segment": segments_in,
    }[case.unit]
    return Counter(
        unit for batches in batches_by_rank for each in batches for unit in of_batch(each)
    )


def digest_of_units(counts):
    return digest(sorted(counts.items()))


def depths_of_cursors(cursors):
    """Only a cursor inside a block counts, as a state can misread no other."""
    return {
        name
        for (_, _, first, _), fill, block, row, _ in cursors
        for name, number in [("window", first), ("fill", fill), ("block", block)]
        if number and row
    }


def depths(state):
    """In which ways a version 1 state lies deep in its run."""
    position = json.loads(state["position"])
    found = {"in a group"} if position["into_group"] else set()
    for source in position["sources"].values():
        found |= depths_of_cursors([each for _, cursors in source["places"] for each in cursors])
        found |= {"lap"} if source["lap"] else set()
        found |= set(["resized", "resized twice"][: len(source["history"])])
    return found
