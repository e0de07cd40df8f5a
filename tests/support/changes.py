"""Folders of shards that change, in which no token id occurs twice, and runs over them."""

import json
from collections import Counter
from itertools import islice
from typing import NamedTuple

import numpy as np

import chunkdata as cd
from tests.readers.support import CODECS, jsonl_bytes, parquet_bytes, write
from tests.support.data import EOS, NumberTokenizer
from tests.support.ranks import on_ranks
from tests.support.resume import plain

FIRST_ID = 100_000  # All ids have six digits, so that documents of one shape have one size.


class SmallBlocks(cd.Pretrain):
    block_bytes = 700


def pretrain(seq_len=16, **options):
    return SmallBlocks(NumberTokenizer(), seq_len, **options)


def shard_bytes(name, documents):
    if name.endswith(".npy"):
        ids = np.array([number for each in documents for number in [*each, EOS]], "<u4")
        header = f"{{'descr': '<u4', 'fortran_order': False, 'shape': ({len(ids)},), }}"
        return b"\x93NUMPY\x01\x00\x76\x00" + f"{header:117}\n".encode() + ids.tobytes()
    rows = [{"text": " ".join(map(str, each))} for each in documents]
    if name.endswith(".parquet"):
        return parquet_bytes(rows)
    return CODECS.get(name[name.rindex(".") :], bytes)(jsonl_bytes(rows))


class Shards:
    def __init__(self, folder, first=FIRST_ID):
        self.folder, self.files, self._next = folder, {}, first

    def write(self, name, lengths, before=()):
        """Gives the new ids."""
        documents, first = list(before), self._next
        for length in lengths:
            documents.append(list(range(self._next, self._next + length)))
            self._next += length
        self.files[name] = documents
        write(self.folder, name, shard_bytes(name, documents))
        return list(range(first, self._next))

    def remove(self, name):
        (self.folder / name).unlink()
        del self.files[name]

    def move(self):
        self.folder = self.folder.rename(self.folder.with_name(f"{self.folder.name}_"))

    def ids(self, *names):
        return [n for name in names or self.files for each in self.files[name] for n in each]


def numbered_shards(folder, count=4, suffix=".jsonl", documents=40):
    shards = Shards(folder)
    for number in range(count):
        shards.write(f"{number}{suffix}", [1 + n * 7 % 12 for n in range(documents)])
    return shards


def caches(state):
    """Of each source, over its streams."""
    sources = json.loads(state["position"])["sources"]
    return [len(each["opened"]) * each["geometry"]["cache"] for each in sources]


class Stretch(NamedTuple):
    steps: list  # for each optimizer step, all ranks' batches
    states: list  # before each, and after the last
    changes: object
    stats: object

    def rows(self, key="input_ids"):
        """For each optimizer step."""
        return [
            sorted(
                row
                for batch in step
                for row, segments in zip(batch[key], batch["segment_ids"], strict=True)
                if any(segments)
            )
            for step in self.steps
        ]

    def ids(self, key="input_ids"):
        return [n for step in self.rows(key) for row in step for n in row if n >= FIRST_ID]

    def counted(self):
        return Counter(self.ids())


def run(make_loader, state=None, steps=None, ranks=1, skip=0, **how):
    """So many optimizer steps from a state, which is loaded with the options `how`."""

    def work(loader):
        changes = state and loader.load_state_dict(json.loads(json.dumps(state)), **how)
        if skip:
            loader.skip(skip)
        found, states, stats = [[]], [loader.state_dict()], loader.stats
        for batch in islice(loader, steps and steps * loader.accumulation_steps):
            found[-1].append(plain(batch))
            if loader.ends_optimizer_step:
                found.append([])
                states.append(loader.state_dict())
                stats = loader.stats
        return found[:-1], states, changes, stats

    found, *same = zip(*on_ranks(ranks, make_loader, work), strict=True)
    assert all(each == own[0] for own in same for each in own)
    joined = [[batch for own in step for batch in own] for step in zip(*found, strict=True)]
    return Stretch(joined, *(own[0] for own in same))
