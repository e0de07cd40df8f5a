"""The stories of the states that the release f1adc6a saved."""

import shutil
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import pyarrow as pa

import chunkdata as cd
from tests.readers import foreign
from tests.release import cases, corpus, defaults, format_1
from tests.release.cases import CASES, Case, contents_of, files, mixture, numbers, one, several
from tests.release.corpus import STORED
from tests.release.oracle import Contents
from tests.release.runs import Stage, Story, story_of
from tests.support.changes import FIRST_ID, Shards, numbered_shards, pretrain

ONE_RANK, TWO_RANKS, RESIZED = [(1, 6, 1)], [(2, 3, 1)], [(3, 2, 1), (2, 3, 1)]


def with_streams(case, streams):
    return replace(case, options=case.options | {"streams": streams})


# Readers, tasks and mixtures that the first release lacked.


class Lines(cd.FileFormat):
    suffixes = (".txt",)

    def records(self, file):
        yield from file

    def decode(self, record):
        return record.decode()


class Sequences(cd.TokenTask):
    def __init__(self, pack):
        self.seq_len, self.pack = 32, pack

    def encode(self, sample):
        yield {"input_ids": list(map(int, sample["text"].split()))}


class Arrays(cd.ArrayTask):
    def __init__(self):
        self.filler = {"input_ids": [0] * 32, "labels": -100}

    def encode(self, sample):
        ids = list(map(int, sample["text"].split()))
        yield {"input_ids": ids + [0] * (32 - len(ids)), "labels": 1}


def hugging_face(rows):
    import datasets

    return datasets.Dataset.from_list(rows)


def in_memory(make_table, task=numbers):
    return lambda _: cd.open_dataset(make_table(corpus.rows()), task and task(), **cases.LIGHT)


def recipe(name, phases=""):
    def write(folder):
        (folder / name).write_text(
            "task: {name: pretrain, seq_len: 16, eos_token_id: 0}\n"
            "sources:\n"
            "  first: {paths: first.npy, chunk_bytes: 600}\n"
            "  second: {paths: second.npy, chunk_bytes: 600}\n" + phases
        )
        return folder / name

    return write


TWO, BOTH = {"web": cases.WEB, "code": cases.CODE}, ((360, 10), (150, 5000))
LONG_PHASES = [
    {"tokens": 1600, "weights": {"web": 3, "code": 1}},
    {"tokens": 4000, "weights": {"web": 1, "code": 1}},
]
RECIPE_PHASES = """phases:
  - {tokens: 1600, weights: {first: 3, second: 1}}
  - {tokens: 4000, weights: {first: 1, second: 1}}
"""
GROUPED = {"pack": False, "group_by_length": True}
FURTHER = {
    "arrow table": (in_memory(pa.Table.from_pylist), one()),
    "arrow table, no task": (in_memory(pa.Table.from_pylist, None), one()),
    "data frame": (in_memory(lambda rows: pa.Table.from_pylist(rows).to_pandas()), one()),
    "datasets": (in_memory(hugging_face), one()),
    "raw files": (
        files("whole", format="raw", transform=lambda row: bytes(row["bytes"]).decode()),
        one(60),
    ),
    "FileFormat": (files("light-txt", format=Lines()), one()),
    "FileFormat, compressed": (files(STORED / "light-txt.zst", None, format=Lines()), one()),
    "TokenTask": (files("light-jsonl", partial(Sequences, True)), one(added=1)),
    "TokenTask, unpacked": (files("light-jsonl", partial(Sequences, False)), one(added=1)),
    "ArrayTask": (files("light-jsonl", Arrays), one(added=None)),
    "max_passes": (
        mixture(TWO, weights=[1, 1], cycle=True, max_passes=2),
        several(*BOTH, passes=2),
    ),
    "phases": (mixture(TWO, phases=LONG_PHASES), several(*BOTH), {"ends": "phases"}),
    **{
        f"{name}, group_by_length": (
            files("pairs.jsonl", partial(cases.chat, task, **GROUPED), cache_bytes=6000),
            contents_of(name),
            {"unit": "segment"},
        )
        for name, task in [("sft", cd.SFT), ("preference", cd.Preference)]
    },
}


def of_further_cases():
    for name, (dataset, contents, *options) in FURTHER.items():
        case = Case(dataset, "window lap", **dict(*options))
        yield name, story_of(case, contents, RESIZED)
        yield f"{name}: streams", story_of(with_streams(case, 3), contents, TWO_RANKS)
    tokens = several(*BOTH, added=1)
    yield "recipe", story_of(Case(recipe("once.yaml"), ""), tokens, RESIZED)
    case = Case(recipe("phases.yaml", RECIPE_PHASES), "lap", ends="phases")
    yield "recipe, phases", story_of(case, tokens, RESIZED)


def of_foreign_files():
    documents = [foreign.tokens(n)[:-1].tolist() for n in range(foreign.COUNT)]
    for number, name in enumerate(foreign.READABLE):
        task = partial(cases.ids if "tokens" in name else numbers, 4)
        path, contents = STORED.with_name("foreign") / name, Contents([documents], added=1)
        case = Case(files(path, task, chunk_bytes=300), "window")
        yield name, story_of(with_streams(case, (None, 2)[number % 2]), contents, [(2, 1, 1)])
        if name in ("mds", "litdata", "litdata-frames"):
            case = Case(files(path, None, transform=itemgetter("text")), "window")
            yield f"{name}, no task", story_of(case, contents, [(1, 2, 1)])


# The cases of the first release, again.

WITH_STREAMS = (
    *("jsonl", "jsonl, no task", "jsonl, unshuffled", "jsonl, drop_last", "jsonl, transform"),
    *("jsonl, heavy", "jsonl.gz, one file", "parquet", "tar.gz", "csv.xz", "bare uint16"),
    *("megatron", "best fit", "stride", "sft", "preference, packed", "prompts", "split"),
    *("custom lists", "custom iterators", "sampler subclass", "parallel"),
    *(name for name in CASES if name.startswith("mixture") and "heavy" not in name),
)
IN_A_GROUP = "jsonl", "jsonl, no task", "sft", "mixture", "mixture, cycling"


def of_cases():
    for name, case in CASES.items():
        contents = contents_of(name)
        layouts, *_ = case.stops[min(1, len(case.stops) - 1)]
        yield name, story_of(case, contents, layouts)
        if name in WITH_STREAMS:
            yield f"{name}: streams", story_of(with_streams(case, 4), contents, layouts)
        for streams in (None, 4) if name in IN_A_GROUP else ():
            story = story_of(with_streams(case, streams), contents, [(2, 2, 3)], in_group=True)
            yield f"{name}: in a group, streams={streams}", story
        if name in cases.ITERATED:
            yield f"{name}: iterator", story_of(case, contents, kind="iterator")
    for name in "jsonl", "mixture":
        layouts, epoch, _ = cases.RESIZED_TWICE
        yield f"{name}: epoch 1", story_of(CASES[name], contents_of(name), layouts, epoch=epoch)
    name = "jsonl, unshuffled"
    yield f"{name}: one rank", story_of(CASES[name], contents_of(name), ONE_RANK)
    yield "jsonl: 64 streams", story_of(with_streams(CASES["jsonl"], 64), one(), TWO_RANKS)
    for name, steps, streams in [
        ("jsonl", 0, None),
        ("jsonl", 0, 4),
        ("jsonl", 1, None),
        ("jsonl.gz, one file", 0, None),
        ("mixture, cycling", 0, None),
    ]:
        case = with_streams(CASES[name], streams)
        story = story_of(case, contents_of(name), [(3, 1, 1)], steps, follows=f"{name}: 1")
        yield f"{name}: {steps} steps after format 1, streams={streams}", story


# Runs whose files and settings change: those of states_v2.json.

PHASES = [
    {"tokens": 1000, "weights": {"a": 3, "b": 1}},
    {"tokens": 1500, "weights": {"a": 1, "b": 2}},
]


class Change(NamedTuple):
    """A part of a run. `files` has the number of documents of each new file, or 0 to remove it."""

    steps: int
    ranks: int = 2
    files: tuple = ()
    seq_len: int = 16
    skip: int = 0


def small(path, change, task=None, **options):
    task = pretrain(change.seq_len, **task or {})
    return cd.open_dataset(path, task, chunk_bytes=900, cache_bytes=2500, **options)


def single(folder, change, **options):
    return small(folder / "a", change, **options)


def mixed(folder, change, **options):
    return cd.CombinedDataset({name: small(folder / name, change) for name in "ab"}, **options)


def compressed(folder, change):
    if not (folder / "c").exists():
        shutil.copytree(STORED / "light-jsonl.gz", folder / "c")
        shutil.copytree(STORED / "light-parquet", folder / "c", dirs_exist_ok=True)
    return small(folder / "c" / "*", change)  # A glob, since both formats have the same names.


def default_sizes(folder, change):
    if not (folder / "c.bin").exists():
        defaults.squares(1_500_000).tofile(folder / "c.bin")
    task = cd.Pretrain(None, 2048, eos_token_id=0)
    return cd.open_dataset(folder / "c.bin", task, dtype="uint16")


CHANGES = [
    Change(5),
    Change(3, 3, (("new.jsonl", 30), ("1.jsonl", 0)), skip=1),
    Change(1, 1, (("2.jsonl", 25), ("more/new.npy", 20)), 24),
    Change(1, 2, (), 12),
]
ADDED = [Change(5), Change(4, 3, (("new.jsonl", 30),)), Change(2, 2, (("more/new.npy", 20),))]
# The dataset, `streams`, and the parts of the run.
CHANGING = {
    "by rank": (single, None, [Change(7), Change(3, 3)]),
    "streams": (single, 5, [Change(7), Change(3, 3)]),
    "compressed": (compressed, 3, [Change(9)]),
    "default sizes": (default_sizes, 4, [Change(1, skip=170)]),
    "mixture": (mixed, 4, [Change(9)]),
    "cycling": (partial(mixed, cycle=True, weights=[1, 1], max_passes=2), None, [Change(12)]),
    "phases": (partial(mixed, phases=PHASES), 4, [Change(9), Change(4, 3, skip=2)]),
    "adapted by rank": (single, None, CHANGES),
    "adapted streams": (partial(single, task={"packing": "best_fit"}), 3, CHANGES),
    "adapted in order": (partial(single, shuffle=False), 2, CHANGES),
    "adapted phases": (partial(mixed, phases=PHASES), 4, CHANGES),
    "just adapted": (single, 3, [*CHANGES[:2], CHANGES[2]._replace(steps=0)]),
    "iterator": (single, None, [Change(41, 1)]),
    "files added": (single, None, ADDED),
    "files added, streams": (single, 3, ADDED),
    "files added to a mixture": (mixed, None, ADDED),
    "longer rows": (single, None, [Change(7), Change(1, 3, seq_len=24)]),
    "shorter rows, no step": (single, 3, [Change(7), Change(0, seq_len=8)]),
}


def changing_stages(name, _, folder):
    dataset, streams, changes = CHANGING[name]
    first, second = numbered_shards(folder / "a"), Shards(folder / "b", 2 * FIRST_ID)
    second.write("0.jsonl", [7] * 30)
    is_mixed, has_lost = getattr(dataset, "func", dataset) is mixed, False
    for change in changes:
        for file, count in change.files:
            has_lost |= file in first.files
            first.write(file, [9] * count) if count else first.remove(file)
        sources = [
            [each for documents in shards.files.values() for each in documents]
            for shards in [first, second][: 1 + is_mixed]
        ]
        counted = not has_lost and not any(each.skip for each in changes)
        contents = {
            "compressed": Contents([corpus.documents()] * 2),
            "default sizes": Contents([[defaults.squares(1_500_000)]], counted=False),
        }.get(name, Contents(sources, 1, passes=1 + (name == "cycling"), counted=counted))
        ends = "phases" if "phases" in name else "all"
        case = Case(partial(dataset, change=change), "", options={"streams": streams}, ends=ends)
        once = replace(case, dataset=partial(mixed, change=change)) if is_mixed else case
        layout = change.ranks, 2, 1
        yield folder, Stage(case, contents, layout, change.steps, change.skip, has_lost and once)


def of_changing_runs():
    stored = format_1.stored("states_v2.json")
    for name in CHANGING:
        kind, state = "iterator" if name == "iterator" else "loader", stored.get(name, {})
        yield (
            f"shards, {name}",
            Story(partial(changing_stages, name), kind, state=state.get("state")),
        )


STORIES = {
    **dict(of_cases()),
    **dict(format_1.of_both_formats()),
    **dict(of_further_cases()),
    **dict(of_foreign_files()),
    **dict(of_changing_runs()),
}
