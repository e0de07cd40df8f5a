"""`load_state_dict(adapt=True)` and `skip`, against what the raw files hold."""

import base64
import hashlib
import json
import os
import random
import uuid
from collections import Counter
from functools import partial

import numpy as np
import pytest

import chunkdata as cd
from chunkdata.readers import listings
from tests.release.defaults import FIXTURE, TASKS, TEXTS
from tests.release.defaults import make_loader as stored_loader
from tests.support.changes import (
    FIRST_ID,
    Shards,
    SmallBlocks,
    caches,
    numbered_shards,
    pretrain,
    run,
)
from tests.support.chat import stock_renderer
from tests.support.data import ListReader, NumberTokenizer, write_jsonl
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

# A number of seeds, or the first and the end, as in "100 500".
SEEDS = range(*map(int, os.environ.get("CHUNKDATA_TEST_SEEDS", "16").split()))
SUFFIXES = ".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet", ".npy"
# Ranks, batch size and accumulation, for optimizer steps of 12 rows.
LAYOUTS = (1, 12, 1), (1, 4, 3), (2, 3, 2), (2, 6, 1), (3, 4, 1), (4, 3, 1)


class Story:
    """One epoch, in which something changes at each resume."""

    def __init__(self, folder, seed):
        self.rng = rng = random.Random(seed)
        self.mixing = rng.choice([None, None, "all", "cycle"])
        self.method = rng.choice(["stratified", "stratified", "per_stream"])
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
        how = {"batching_method": self.method} | (cycling if self.mixing == "cycle" else {})
        if self.mixing:
            datasets["a"] = cd.CombinedDataset(datasets, **how)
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


def loader_of(shards, task=None, **options):
    options = {"batch_size": 2, "chunk_bytes": 900, "cache_bytes": 2500} | options
    return lambda: cd.load(shards.folder, task or pretrain(), **options)


@pytest.mark.parametrize("added", [40, 400])
@pytest.mark.parametrize(
    ("streams", "later_streams", "ranks"), [(None, None, 1), (None, None, 4), (8, 8, 2), (2, 8, 1)]
)
def test_added_files_are_spread_over_what_remains(tmp_path, added, streams, later_streams, ranks):
    shards = numbered_shards(tmp_path, 4, documents=200)
    first = run(loader_of(shards, streams=streams), steps=60)
    new = set(shards.write("new.jsonl.gz", [6] * added))
    second = run(loader_of(shards, streams=streams), first.states[-1], 1, adapt=True)
    assert (second.changes.added, second.changes.removed) == (["new.jsonl.gz"], [])
    assert str(second.changes) == "files added: 'new.jsonl.gz'.\nNothing repeats."
    later = loader_of(shards, streams=later_streams)
    rest = run(later, second.states[-1], ranks=ranks, adapt=True)
    assert sorted(first.ids() + second.ids() + rest.ids()) == sorted(shards.ids())
    is_new = np.isin(second.ids() + rest.ids(), list(new))
    thirds = [third.sum() / len(new) for third in np.array_split(is_new, 3)]
    assert thirds == pytest.approx([1 / 3] * 3, abs=0.12)


def test_unshuffled_files_that_are_added_come_after_the_others(tmp_path):
    shards = numbered_shards(tmp_path, 4, documents=200)
    make_loader, old = loader_of(shards, shuffle=False, batch_size=1), shards.ids()
    first = run(make_loader, steps=60)
    new = shards.write("0a.jsonl.gz", [6] * 40)
    assert first.ids() + run(make_loader, first.states[-1], adapt=True).ids() == old + new


@pytest.mark.parametrize("streams", [None, 1])
def test_a_block_that_was_packed_anew_starts_over_when_it_loses_a_file(tmp_path, streams):
    shards = numbered_shards(tmp_path)
    make = partial(loader_of, shards, streams=streams, cache_bytes="1MB")
    first = run(make(cd.Pretrain(NumberTokenizer(), 16)), steps=5)
    longer = make(cd.Pretrain(NumberTokenizer(), 32))
    second = run(longer, first.states[-1], 2, adapt=True)
    shards.remove("1.jsonl")
    rest = run(longer, second.states[-1], adapt=True)
    assert sorted(rest.ids()) == shards.ids()
    assert (rest.changes.repeated_rows, rest.changes.repeated_tokens) == (14, 10 * 16 + 4 * 32)
    assert str(rest.changes) == "files removed: '1.jsonl'.\nAt most 14 rows (288 tokens) repeat."


def test_files_that_are_added_after_the_last_step_still_join_that_epoch(tmp_path):
    shards = numbered_shards(tmp_path, 2)
    state = run(loader_of(shards)).states[-1]
    new = shards.write("new.jsonl", [5] * 20)
    rest = run(loader_of(shards), state, adapt=True)
    assert sorted(rest.ids()) == new
    assert (rest.states[-1]["epoch"], rest.stats.sources["0"].passes) == (0, 1)


@pytest.mark.parametrize("streams", [None, 3])
def test_an_epoch_that_a_source_has_ended_goes_on_if_that_source_gains_files(tmp_path, streams):
    short, long = Shards(tmp_path / "short", 2 * FIRST_ID), numbered_shards(tmp_path / "long")
    short.write("0.jsonl", [5] * 20)

    def make():
        datasets = [cd.open_dataset(each.folder, pretrain()) for each in (short, long)]
        mixture = cd.CombinedDataset(datasets, [1, 1], iterate_over_all=False)
        return cd.ChunkLoader(mixture, 2, streams=streams)

    first = run(make)
    short.write("1.jsonl", [5] * 20)
    rest = run(make, first.states[-1], adapt=True)
    assert sorted(n for n in first.ids() + rest.ids() if n >= 2 * FIRST_ID) == short.ids()
    assert rest.stats.sources["0"].passes == 1


def test_a_sampler_with_an_order_of_its_own_follows_changes(tmp_path):
    class Backwards(cd.DistributedChunkSampler):
        def __iter__(self):
            return iter(range(self.num_chunks)[::-1][self.rank :: self.num_replicas])

    def make():
        reader = cd.open_reader(tmp_path, chunk_bytes=900)
        sampler = Backwards(None, num_chunks=len(reader))
        return cd.ChunkLoader(cd.ChunkDataset(sampler, reader, task=pretrain(), cache_bytes=900), 2)

    shards = numbered_shards(tmp_path)
    first = run(make, steps=3, ranks=2)
    shards.remove("0.jsonl")
    shards.write("new.jsonl", [5] * 90)
    rest = run(make, first.states[-1], ranks=3, adapt=True)
    assert sorted(first.ids() + rest.ids()) == sorted(shards.ids())


def test_the_epoch_after_a_change_is_that_of_a_fresh_loader(tmp_path):
    shards = numbered_shards(tmp_path)
    state = run(loader_of(shards), steps=9).states[-1]
    shards.remove("1.jsonl")
    shards.write("new.jsonl", [5] * 20)
    adapted, fresh = (loader_of(shards, pretrain(32))() for _ in range(2))
    adapted.load_state_dict(state, adapt=True)
    list(adapted)
    fresh.dataset.reset(1)
    assert run(lambda: adapted).steps == run(lambda: fresh).steps


def test_a_refusal_names_the_files_and_leaves_the_loader_alone(tmp_path):
    shards = numbered_shards(tmp_path, 100, ".npy", documents=3)
    state = run(loader_of(shards), steps=3).states[-1]
    shards.remove("1.npy")
    shards.write("new.npy", [5])
    shards.write("57.npy", list(map(len, shards.files["57.npy"])))
    loader = loader_of(shards)()
    before = loader.state_dict()
    named = "added: 'new.npy'; files removed: '1.npy'; files changed, which count as new: '57.npy'"
    with pytest.raises(cd.ChunkDataError, match=f"{named}. Pass adapt=True"):
        loader.load_state_dict(state)
    assert loader.state_dict() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seed": 1}, "a change of seed"),
        ({"task": pretrain(packing="best_fit")}, "a change of packing"),
        ({"shuffle": False}, "a change of shuffle"),
        ({"format": "jsonl"}, "a change of the reader's options"),
    ],
)
def test_what_cannot_adapt_says_why(tmp_path, options, cause):
    shards = numbered_shards(tmp_path)
    state = run(loader_of(shards), steps=3).states[-1]
    with pytest.raises(cd.ChunkDataError, match=f"cannot keep the place through {cause}"):
        loader_of(shards, **options)().load_state_dict(state, adapt=True)


def test_another_split_or_a_longer_custom_reader_cannot_adapt(tmp_path):
    whole = cd.open_reader(numbered_shards(tmp_path).folder)
    for before, after, cause in [
        (cd.subsample(whole, 0.5), cd.subsample(whole, 0.6), "split or subsample"),
        (ListReader([9] * 3), ListReader([9] * 4), "this reader lists none"),
    ]:
        loader = cd.load(before, batch_size=2, collate_fn=list)
        loader.skip(1)
        with pytest.raises(cd.ChunkDataError, match=cause):
            cd.load(after, batch_size=2).load_state_dict(loader.state_dict(), adapt=True)


def test_files_that_move_to_different_folders_need_no_adapting(tmp_path):
    shards = numbered_shards(tmp_path)
    whole = run(loader_of(shards))
    for name in shards.files:
        (tmp_path / name[0]).mkdir()
        (tmp_path / name).rename(tmp_path / name[0] / name)
    assert run(loader_of(shards), whole.states[9]).steps == whole.steps[9:]


def test_a_smaller_cache_holds_from_the_resume_on(tmp_path):
    shards = numbered_shards(tmp_path, 4, documents=60)
    first = run(loader_of(shards, cache_bytes=9000), steps=1)
    rest = run(loader_of(shards, cache_bytes=1000), first.states[-1], adapt=True)
    assert sorted(first.ids() + rest.ids()) == shards.ids()
    assert caches(rest.states[1]) == [2 * SmallBlocks.block_bytes] < caches(first.states[1])


def entries_of(names, rng):
    return [listings.ListedFile(name, rng.randrange(10**8, 10**9), "kind", 1) for name in names]


def hashes_by_number(numbers):
    return [hashlib.md5(b"%d" % number).hexdigest()[:10] for number in numbers]


NAMES = {
    "numbered": lambda rng, n: f"CC-MAIN-20{n // 5000:02}-10/train-{n:05}-of-99999.parquet",
    "hashed": lambda rng, n: f"{rng.randbytes(32).hex()}.jsonl.zst",
    "spark": lambda rng, n: f"part-{n:05}-{uuid.UUID(bytes=rng.randbytes(16))}-c000.parquet",
    "nested": lambda rng, n: f"{rng.randbytes(8).hex()}/{base64.b32encode(rng.randbytes(20))}",
}


@pytest.mark.parametrize("kind", NAMES)
def test_a_listing_is_small_with_any_names_and_tells_which_one_has_gone(kind):
    rng, count = random.Random(0), 100_000 if kind == "hashed" else 10_000
    files = entries_of(sorted(f"/data/{NAMES[kind](rng, n)}" for n in range(count)), rng)
    listing = listings.encode(listings.listed(files, range(count), hashes_by_number, 32))
    assert len(listing) < 28 * count + 50_000
    found = listings.compare([listing], files[:-1], hashes_by_number, 32)
    assert not found.added
    assert [each.size for each in found.removed] == [files[-1].size]
    assert kind == "nested" or found.removed[0].name[:8] == files[-1].name[6:14]


def test_shards_that_only_share_names_and_sizes_are_other_files():
    files = [listings.ListedFile(f"/old/{n:03}.bin", 100, "kind", 1) for n in range(500)]
    listing = listings.encode(listings.listed(files, range(500), hashes_by_number, 32))
    others = [each._replace(name=each.name.replace("old", "new")) for each in files]
    assert not listings.compare([listing], others, hashes_by_number, 32).added
    found = listings.compare([listing], others, lambda numbers: ["other"] * len(numbers), 32)
    assert len(found.added) == len(found.removed) == 500


def test_the_files_are_not_encoded_again_for_each_state(tmp_path, monkeypatch):
    shards = numbered_shards(tmp_path)
    state = run(loader_of(shards), steps=3).states[-1]
    shards.write("new.jsonl", [5] * 20)
    loader = loader_of(shards)()
    loader.load_state_dict(state, adapt=True)
    monkeypatch.delattr(listings, "encode")
    monkeypatch.delattr(listings, "decode")
    assert len({loader.state_dict()["checksum"] for _ in loader}) > 9


def format_1(tmp_path):
    """A released state, the ids of its data, and those that it has yet to deliver."""
    state = json.loads(FIXTURE.read_text())["txt"]["state"]
    unseen = ids_of_rest(stored_loader("txt", tmp_path), state)
    assert 0 < len(unseen) < sum(len(text.split()) for text in TEXTS)
    return state, unseen


def ids_of_rest(loader, state, **options):
    loader.load_state_dict(state, **options)
    return sorted(n for batch in loader for n in batch["input_ids"].flatten().tolist() if n)


@pytest.mark.parametrize("name", ["a.txt", "z.txt"])
def test_a_state_of_format_1_follows_added_files_and_a_new_length(tmp_path, name):
    state, unseen = format_1(tmp_path)
    (tmp_path / name).write_text("90001 90002\n90003\n")
    task = cd.Pretrain(TASKS["txt"]().tokenizer, 100, packing="best_fit")
    found = ids_of_rest(cd.load(tmp_path, task, batch_size=3), state, adapt=True)
    assert found == [*unseen, 90001, 90002, 90003]


def test_a_state_of_format_1_says_how_it_can_follow_other_changes(tmp_path):
    state, _ = format_1(tmp_path)
    old = stored_loader("txt", tmp_path)
    old.load_state_dict(state)
    (tmp_path / "data.txt").write_text("90001 90002\n")
    new = cd.load(tmp_path, TASKS["txt"](), batch_size=3)
    with pytest.raises(cd.ChunkDataError, match=r"format 1.*with the old files and save it again"):
        new.load_state_dict(state, adapt=True)
    changes = new.load_state_dict(old.state_dict(), adapt=True)
    assert changes.repeated_rows == old.stats.rows > 0
    assert ids_of_rest(new, new.state_dict()) == [90001, 90002]


class SmallSFT(cd.SFT):
    block_bytes = 3000


class SmallPreference(cd.Preference):
    block_bytes = 3000


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SmallSFT, {}),
        (SmallSFT, {"turns": "each"}),
        (SmallSFT, {"pack": False, "group_by_length": True}),
        (SmallPreference, {}),
        (SmallPreference, {"pack": True}),
    ],
)
@pytest.mark.parametrize("streams", [None, 3])
def test_chat_tasks_go_on_at_another_length(tmp_path, kind, options, streams):
    def say(role, number):
        return {"role": role, "content": f"#{number}# " + "so " * (number % 7)}

    def row(n):
        talk = [say("user", n), say("assistant", n + 1), say("user", n)]
        if kind is SmallSFT:
            return {"messages": [*talk, say("assistant", n + 2)]}
        return {"prompt": talk[:1], "chosen": talk[1:2], "rejected": [say("assistant", n + 2)]}

    path = write_jsonl(tmp_path / "chat.jsonl", map(row, range(0, 240, 3)))
    renderer = stock_renderer("qwen2_5")
    state, answers, account = None, "", 0
    for seq_len, ranks, steps in [(300, 2, 2), (500, 1, 1), (250, 3, 1), (400, 2, None)]:
        task = kind(renderer.tokenizer, seq_len, renderer=renderer, **options)
        make = partial(cd.load, path, task, batch_size=2, streams=streams, chunk_bytes=4000)
        found = run(make, state, steps, ranks, adapt=True)
        account += found.changes.repeated_rows if state else 0
        state = found.states[-1]
        for batch in (batch for step in found.steps for batch in step):
            is_target = batch.get("completion_mask") or np.array(batch["labels"]) >= 0
            targets = np.array(batch["input_ids"])[np.array(is_target, bool)]
            answers += renderer.tokenizer.decode(targets.tolist())
    assert sorted(map(int, answers.split("#")[1::2])) == [n for n in range(240) if n % 3]
    assert account == 0


@pytest.mark.parametrize("kind", [cd.SFT, cd.Preference])
def test_what_a_shorter_length_drops_from_an_open_block_is_counted_once(tmp_path, kind):
    rows = [{"prompt": "Hi", "chosen": "so " * n, "rejected": "No"} for n in [1, 90, 900] * 20]
    path, renderer = write_jsonl(tmp_path / "chat.jsonl", rows), stock_renderer("qwen2_5")
    state = None
    for seq_len, steps in [(400, 5), (100, 2), (100, None)]:
        task = kind(renderer.tokenizer, seq_len, renderer=renderer, overflow="drop", pack=False)
        found = run(partial(cd.load, path, task, batch_size=2), state, steps, adapt=True)
        state = found.states[-1]
    assert 20 < found.stats.rows < 30
    assert found.stats.left_out == {"too_long": 60 - found.stats.rows}


@pytest.mark.parametrize("streams", [None, 3])
@pytest.mark.parametrize("ranks", [1, 2])
def test_skip_inside_the_loop_passes_over_whole_optimizer_steps(tmp_path, streams, ranks):
    make = loader_of(numbered_shards(tmp_path), streams=streams, accumulation_steps=2)
    whole = run(make, ranks=ranks)

    def work(loader):
        rows = []
        for batch in loader:
            rows += [row for row in batch["input_ids"].tolist() if any(row)]
            if loader.step == 1:
                with pytest.raises(cd.ChunkDataError, match="inside an optimizer step"):
                    loader.skip(1)
            if loader.step == 4:
                loader.skip(3)
                assert (loader.step, loader.optimizer_step, loader.stats.steps) == (10, 5, 4)
                state = loader.state_dict()
            stats = loader.stats
        return rows, state, stats

    rows, states, stats = zip(*on_ranks(ranks, make, work), strict=True)
    kept = [row for step in whole.rows()[:2] + whole.rows()[5:] for row in step if any(row)]
    assert sorted(row for own in rows for row in own) == sorted(kept)
    assert stats[0].left_out == {"skipped_rows": 12 * ranks}
    assert stats[0].rows == whole.stats.rows - 12 * ranks
    resumed = run(make, states[0], ranks=ranks)
    assert (resumed.steps, resumed.stats) == (whole.steps[5:], stats[0])


def test_skip_ends_with_the_epoch_and_says_so(tmp_path):
    make = loader_of(numbered_shards(tmp_path, 1))
    loader, whole = make(), run(make)
    with pytest.warns(cd.ChunkDataWarning, match=f"after {len(whole.steps)} of the 99 steps"):
        loader.skip(99)
    assert (list(loader), loader.epoch) == ([], 1)
    assert (loader.stats.rows, loader.stats.left_out) == (0, {"skipped_rows": whole.stats.rows})


def test_a_skip_that_fails_counts_what_it_passed_over():
    def reader(index):
        return list(range(4)) if index < 3 else 1 / 0

    loader = cd.load(reader, batch_size=2, num_chunks=4, shuffle=False, cache_samples=4)
    with pytest.raises(cd.ChunkDataError, match="division"):
        loader.skip(9)
    assert (loader.stats.rows, loader.stats.left_out) == (0, {"skipped_rows": 2 * loader.step})
    assert loader.step > 0
