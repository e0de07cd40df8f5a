"""The stories of the states that the first release, 0db0407, saved."""

import json
from functools import partial

import chunkdata as cd
from tests.release import defaults
from tests.release.cases import CASES, IN_GROUP, ITERATED, Case, contents_of, files, numbers
from tests.release.corpus import STORED
from tests.release.oracle import Contents
from tests.release.runs import Stage, Story, story_of, tokenizer
from tests.support.data import ListReader, numbered_documents, write_jsonl

MIXED_TEXTS = numbered_documents([3, 21, 6, 1, 9] * 8)


def stored(name):
    return json.loads(STORED.with_name(name).read_text())


def documents_of(texts):
    return [list(map(int, text.split())) for text in texts]


def of_cases():
    for line in (STORED / "recorded.jsonl").read_text().splitlines():
        recorded = json.loads(line)
        name = recorded["case"]
        story = partial(story_of, CASES[name], contents_of(name))
        for number, stop in enumerate(CASES[name].stops):
            (layouts, epoch, _), state = stop, recorded["stops"][number]["state"]
            options = {"epoch": epoch, "in_group": stop == IN_GROUP, "state": state}
            yield f"{name}: {number}", story(layouts, **options)
        if name in ITERATED:
            yield f"{name}: iterator", story(kind="iterator", state=recorded["iterator"]["state"])


def default_stages(name, steps, _, folder):
    documents, unit = documents_of(defaults.TEXTS), "target" if name == "csv" else "number"
    if name == "bin":
        contents = Contents([[defaults.squares(4_000_000)]], counted=False)
    elif name == "jsonl":
        encoded = tokenizer("openai-community/gpt2").encode_batch(defaults.TEXTS)
        contents = Contents([[[*each.ids, 50256] for each in encoded]], added=0)
    elif name in ("txt", "csv"):
        contents = Contents([documents], added=1)
    else:
        segments, unit = 1 + (name == "preference"), "segment"
        contents = Contents([documents[:200]], added=None, segments=segments)
    case = Case(partial(defaults.make_dataset, name), "", unit=unit)
    yield defaults.write(name, folder), Stage(case, contents, (1, 8, 1), steps)


def mixed(folder):
    task = numbers(8)
    custom = cd.open_dataset(
        ListReader([1] * 70), task, transform=lambda n: [1000 + n] * 3, cache_samples=8, seed=3
    )
    own = cd.open_dataset(folder, task, chunk_bytes=100, cache_bytes=1000, seed=3)
    return cd.CombinedDataset({"files": own, "custom": custom})


def mixed_stages(_, folder):
    write_jsonl(folder / "a.jsonl", [{"text": text} for text in MIXED_TEXTS])
    sources = [documents_of(MIXED_TEXTS), [[n] * 3 for n in range(1000, 1070)]]
    yield folder, Stage(Case(mixed, ""), Contents(sources, added=1), (2, 2, 1))


def unshuffled_pairs(folder):
    """The two sources' chunks end at different samples."""
    names = "light-txt", "other.jsonl"
    sources = [files(name, None, shuffle=False)(folder) for name in names]
    return cd.ParallelDataset(sources, lambda samples: {"pair": str(samples)})


def of_both_formats():
    in_order = contents_of("jsonl, unshuffled")
    samples = Case(files("light-jsonl", None, shuffle=False), "window")
    yield "unshuffled, no task", story_of(samples, in_order, [(1, 6, 1)])
    yield "unshuffled: iterator", story_of(CASES["jsonl, unshuffled"], in_order, kind="iterator")
    pairs = contents_of("mixture, until one ends")._replace(in_order=True)
    case = Case(unshuffled_pairs, "window", ends="first")
    yield "parallel, unshuffled", story_of(case, pairs, [(1, 6, 1)])
    yield "jsonl: workers", story_of(CASES["jsonl"], contents_of("jsonl"), kind="workers")


MIXED = stored("loader_state_v1.json")
STORIES = {
    **dict(of_cases()),
    **dict(of_both_formats()),
    **{
        f"default sizes, {name}": Story(partial(default_stages, name, 3), state=each["state"])
        for name, each in stored(defaults.FIXTURE.name).items()
    },
    "default sizes, txt: iterator": Story(
        partial(default_stages, "txt", 5),
        "iterator",
        state=stored("iterator_state_v1.json")["state"],
    ),
    "files and a custom reader": Story(mixed_stages, state=MIXED["state"], seen=MIXED["seen"]),
}
