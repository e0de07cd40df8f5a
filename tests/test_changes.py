"""`load_state_dict(adapt=True)`, `skip` and corrupt files, against what the raw files hold."""

import os
import random
from collections import Counter
from functools import partial

import pytest

import chunkdata as cd
from tests.support.changes import FIRST_ID, Shards, pretrain, run

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

SEEDS = range(*map(int, os.environ.get("CHUNKDATA_TEST_SEEDS", "24").split()))
SUFFIXES = ".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet", ".npy"
# Ranks, batch size and accumulation, for optimizer steps of 12 rows.
LAYOUTS = (1, 12, 1), (1, 4, 3), (2, 3, 2), (2, 6, 1), (3, 4, 1), (4, 3, 1)


class Story:
    """One epoch, in which something changes at each resume."""

    def __init__(self, folder, seed):
        self.rng = rng = random.Random(seed)
        self.mixing = rng.choice([None, None, "all", "cycle"])
        self.is_split, self.shuffle = rng.random() < 0.2, rng.random() < 0.7
        self.suffixes = rng.sample(SUFFIXES[: 4 if self.is_split else 5], rng.randint(1, 3))
        self.packing, self.overlaps = rng.choice(["concatenate", "best_fit"]), rng.random() < 0.25
        self.sources = {
            name: Shards(folder / name, FIRST_ID * number)
            for number, name in enumerate("ab" if self.mixing else "a", 1)
        }
        self.due, self.allowed, self.passes, self.log = {}, Counter(), Counter(), []
        for change in (self.lengthen, self.reweigh, self.restream, self.recache):
            change(None)
        for name in self.sources:
            for _ in range(rng.randint(2, 5)):
                self.add(name)

    def loader(self, layout):
        def dataset(shards):
            reader = cd.open_reader(shards.folder, chunk_bytes=900)
            if self.is_split:
                reader = cd.split(reader, {"a": 0.7, "b": 0.3}, key=self.key)["a"]
            task = pretrain(self.seq_len, packing=self.packing, stride=self.stride)
            return cd.open_dataset(reader, task, shuffle=self.shuffle, cache_bytes=self.cache)

        datasets = {name: dataset(shards) for name, shards in self.sources.items()}
        cycling = {"weights": self.weights, "cycle": True, "max_passes": 2}
        if self.mixing:
            datasets["a"] = cd.CombinedDataset(
                datasets, **cycling if self.mixing == "cycle" else {}
            )
        options = {"accumulation_steps": layout[2], "streams": self.streams}
        return cd.ChunkLoader(datasets["a"], layout[1], **options)

    @staticmethod
    def key(row):
        return row["text"]

    def run(self, layout, state, steps, **options):
        return run(partial(self.loader, layout), state, steps, layout[0], **options)

    def _write(self, source, name, lengths=None, before=()):
        shards, rng = self.sources[source], self.rng
        lengths = lengths or [
            rng.randint(1, rng.choice([8, 50])) for _ in range(rng.randint(2, 40))
        ]
        shards.write(name, lengths, before)
        # It joins the pass that is under way, or the last one.
        times = max(1, 2 - self.passes[source]) if self.mixing == "cycle" else 1
        self.due[source, name] = times
        self.allowed.update(shards.ids(name) * times)

    def _some_file(self, source):
        return self.rng.choice(sorted(self.sources[source].files))

    def add(self, source):
        folder, suffix = self.rng.choice(["x", "x", "y", "y/z"]), self.rng.choice(self.suffixes)
        name = f"{folder}/{self.rng.randint(0, 9)}{SUFFIXES.index(suffix)}{suffix}"
        if name not in self.sources[source].files:
            self._write(source, name)

    def add_twin(self, source):
        """Of the same name and size, in a folder beside it."""
        files, name = self.sources[source].files, self._some_file(source)
        if (twin := f"{self.rng.choice('vw')}/{name.rpartition('/')[2]}") not in files:
            self._write(source, twin, list(map(len, files[name])))

    def remove(self, source):
        if len(self.sources[source].files) > 2:
            self.sources[source].remove(self._some_file(source))

    def replace(self, source):
        self._write(source, self._some_file(source))

    def replace_with_same_size(self, source):
        name = self._some_file(source)
        self._write(source, name, list(map(len, self.sources[source].files[name])))

    def grow(self, source):
        name = self._some_file(source)
        self._write(source, name, before=self.sources[source].files[name])

    def move(self, source):
        self.sources[source].move()

    def lengthen(self, _):
        self.seq_len = self.rng.choice([8, 12, 16, 32])
        self.stride = self.seq_len - self.rng.randint(0, 4) * self.overlaps

    def reweigh(self, _):
        self.weights = [self.rng.choice([1, 2, 9]) for _ in "ab"]

    def restream(self, _):
        self.streams = self.rng.choice([None, None, 1, 3, 8])

    def recache(self, _):
        self.cache = self.rng.choice([600, 2500, 9000])

    def change(self):
        kinds = "add add_twin remove remove replace replace_with_same_size grow move"
        kinds += " lengthen lengthen reweigh restream recache"
        for kind in self.rng.choices(kinds.split(), k=self.rng.randint(0, 3)):
            getattr(self, kind)(self.rng.choice(sorted(self.sources)))
            self.log.append(kind)

    def expected(self):
        """How often each id must have come, at least."""
        found = Counter()
        for source, shards in self.sources.items():
            for name, documents in shards.files.items():
                if self.is_split:
                    rows = [{"text": " ".join(map(str, each))} for each in documents]
                    whole = cd.SequenceReader(rows, chunk_size=len(rows))
                    part = cd.split(whole, {"a": 0.7, "b": 0.3}, key=self.key)["a"]
                    documents = [map(int, row["text"].split()) for row in part(0)]
                found.update([n for each in documents for n in each] * self.due[source, name])
        return found


@pytest.mark.parametrize("seed", SEEDS)
def test_chains_of_changes_lose_nothing_and_repeat_within_the_account(tmp_path, seed):
    story, state = Story(tmp_path, seed), None
    rng, seen, once, account, skipped = story.rng, Counter(), Counter(), 0, 0
    for steps in [*rng.choices(range(4), k=rng.randint(2, 5)), None]:
        layout, skip = rng.choice(LAYOUTS), rng.choice([0, 0, 1]) if steps else 0
        story.log.append((layout, story.streams, story.seq_len, steps, skip))
        whole = story.run(layout, state, steps and steps + skip, adapt=True)
        seen += whole.counted()
        once.update(whole.ids("labels" if story.overlaps else "input_ids"))
        account += whole.changes.repeated_tokens if state else 0
        end, check = whole, rng.choice(["resume", "layout", None])
        if skip:
            end = story.run(layout, state, steps, skip=skip, adapt=True)
            skipped += sum(map(len, whole.rows()[:skip]))
            assert end.steps == whole.steps[skip:]
        elif check == "resume":
            step = rng.randrange(len(whole.states))
            again = story.run(layout, whole.states[step], steps and steps - step, adapt=True)
            assert str(again.changes) == "Nothing has changed."
            assert again.steps == whole.steps[step:]
            assert again.states[1:] == whole.states[step + 1 :]
        elif check == "layout" and story.streams:
            assert story.run(rng.choice(LAYOUTS), state, steps, adapt=True).rows() == whole.rows()
        assert end.stats.left_out.get("skipped_rows", 0) == skipped
        state = end.states[-1]
        story.passes = Counter({name: each.passes for name, each in end.stats.sources.items()})
        if steps is not None:
            story.change()
    assert not story.expected() - seen, story.log
    assert (once - story.allowed).total() <= account, story.log
