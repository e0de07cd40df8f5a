"""Documents that are excluded: at the start, at a resume, and in flight."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch

import chunkdata as cd
from tests.support.changes import FIRST_ID, Shards, numbered_shards, pretrain
from tests.support.data import ListReader, NumberTokenizer, write_jsonl
from tests.support.resume import check_restore_at_every_step
from tests.support.steering import ids_in, make_sources, mixture, steered, traced, unpadded

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

EVEN = {"weights": [1, 1], "cycle": True}
GPT2 = "openai-community/gpt2"


def assert_only_blanked(plain, found, gone):
    """Each token of a document that is gone is padding, and so is its EOS. All else is equal."""
    assert len(plain) == len(found)
    for before, after in zip(plain, found, strict=True):
        ids, is_padding = before["input_ids"], after["segment_ids"] == 0
        is_gone = torch.isin(ids, torch.tensor(gone))
        assert is_padding[is_gone].all() and (after["labels"][is_padding] == -100).all()
        assert (ids[is_padding & ~is_gone] == 0).all()
        assert torch.equal(after["input_ids"], ids.masked_fill(is_padding, 0))
        follows_padding = is_padding.roll(1, 1) & (after["position_ids"] == 0)
        same = ~is_padding & ~follows_padding
        assert torch.equal(after["labels"][same], before["labels"][same])
        assert (after["labels"][follows_padding] == -100).all()
        assert after["num_items_in_batch"] == max(1, (after["labels"] != -100).sum())


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".parquet"])
@pytest.mark.parametrize(
    "options", [{}, {"packing": "best_fit"}, {"isolate_documents": False}, {"stride": 11}]
)
def test_only_the_documents_tokens_change_and_they_are_counted(tmp_path, suffix, options):
    shards = Shards(tmp_path)
    for name in "ab":
        shards.write(name + suffix, [1 + n * 7 % 40 for n in range(60)])
    first, numbers = int(suffix != ".parquet"), [0, 5, 6, 33, 59]
    names = [f"b{suffix}:{number + first}" for number in numbers]
    gone = [n for number in numbers for n in shards.files[f"b{suffix}"][number]]
    plain, loader = (
        cd.load(tmp_path, pretrain(**options), batch_size=3, chunk_bytes=2000, exclude=each)
        for each in (None, names)
    )
    assert_only_blanked(list(plain), list(loader), gone)
    before, after = plain.stats, loader.stats
    assert after.left_out == {"excluded": 5, "excluded_tokens": len(gone) + 5}
    assert (after.samples, after.tokens) == (before.samples - 5, before.tokens - len(gone) - 5)
    assert after.rows == before.rows


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return make_sources(tmp_path_factory.mktemp("data"), a=120, b=40)


NAMES = [f"a0.jsonl:{line}" for line in range(1, 60, 3)] + ["b1.jsonl:4"]


def gone_ids(sources):
    documents = [*sources["a"].files["a0.jsonl"][0:59:3], sources["b"].files["b1.jsonl"][3]]
    return {number for each in documents for number in each}


def kept(steps, gone=()):
    """Each step's rows, with the place of each id but EOS."""
    return {
        step: sorted(
            [(place, n) for place, n in enumerate(row) if n >= FIRST_ID and n not in gone]
            for _, row in rows
        )
        for step, rows in steps.items()
    }


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 0), (1, 1)])
def test_in_flight_it_holds_from_the_next_step_and_in_later_passes(sources, ranks, workers):
    plain, _ = steered(mixture(sources, 6, **EVEN), until=60)
    make = mixture(sources, 6 // ranks, of_loader={"num_workers": workers}, **EVEN)
    steps, states = steered(make, {7: lambda each: each.exclude(NAMES)}, until=60, ranks=ranks)
    later, gone = {n: rows for n, rows in plain.items() if n >= 7}, gone_ids(sources)
    assert kept(steps) == kept(plain) | kept(later, gone) != kept(plain)
    assert max(ids_in(later)[n] for n in gone) > 1

    fresh = mixture(sources, 6, **EVEN)
    for step in (7, 8, 31):
        rest, last = steered(fresh, state=states[step], until=60)
        assert rest == {n: rows for n, rows in steps.items() if n >= step}
        assert (
            json.loads(last[60]["position"])["left_out"]
            == json.loads(states[60]["position"])["left_out"]
        )
    for step in range(0, 16, 1 + 6 * (ranks + workers > 1)):
        assert traced(fresh(), step, state=states[60]) == unpadded(steps[step])


def test_at_a_resume_it_needs_no_adapt_and_the_state_remembers_it(tmp_path):
    shards = numbered_shards(tmp_path / "data")

    def make(**options):
        return cd.load(shards.folder, pretrain(), batch_size=2, chunk_bytes=900, **options)

    plain = make()
    list(islice(plain, 5))
    state, loader = plain.state_dict(), make(exclude=[f"2.jsonl:{n}" for n in range(1, 41)])
    assert loader.load_state_dict(state) is None
    assert "40 more documents excluded from step 5" in str(
        loader.load_state_dict(state, adapt=True)
    )
    found, state = list(islice(loader, 3)), loader.state_dict()
    assert str(loader.load_state_dict(state, adapt=True)) == "Nothing has changed."
    expected = list(plain)
    shards.move()
    loader = make()
    loader.load_state_dict(state)
    assert_only_blanked(expected, found + list(loader), shards.ids("2.jsonl"))


def test_counts_and_states_are_the_same_after_any_resume(tmp_path):
    numbered_shards(tmp_path, 2)
    names = [f"1.jsonl:{line}" for line in range(2, 40, 2)]
    options = {"chunk_bytes": 900, "exclude": names}
    check_restore_at_every_step(
        lambda size: cd.load(tmp_path, pretrain(), batch_size=size, **options)
    )


def test_it_takes_whatever_trace_prints(sources, tmp_path):
    make = mixture(sources, **EVEN)
    step = cd.trace(make(), 3)
    origins = [origin for row in step.rows for origin in row["origins"]]
    (pasted := tmp_path / "pasted.txt").write_text(str(step))
    (as_json := tmp_path / "origins.jsonl").write_text("\n".join(map(json.dumps, origins)))
    short = [f"{each['file'].rpartition('/')[2]}:{each['line']}" for each in origins]
    (saved := tmp_path / "saved.txt").write_text("# bad\r\n\r\n" + " \r\n".join(short), "utf-8-sig")
    tracking = mixture(sources, of_loader={"track_origins": True}, **EVEN)()
    in_bytes = [origin for row in next(islice(tracking, 3, None)).origins for origin in row]
    labels = [each["origin"] for row in step.rows for each in row["documents"]]
    for form in (
        origins,
        pasted,
        str(as_json),
        saved,
        short,
        labels,
        in_bytes,
        [*map(str, in_bytes)],
    ):
        loader = make()
        loader.exclude(form)
        batches = list(islice(loader, 5))
        assert [bool(each["segment_ids"].any()) for each in batches] == [True] * 3 + [False, True]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a9.jsonl:1", "No source has the file a9.jsonl. Did you mean"),
        ("0.jsonl:1", "No source has the file"),
        ("a0.jsonl:61", "No document begins at line 61 of .* begins at line 60"),
        ("a0.jsonl:0", "No document begins at line 0"),
        ("a0.jsonl, byte 3", "No document begins at byte 3"),
        ("a0.jsonl, token 0", "No document begins at token 0"),
        (17, "not the name of a document"),
        ({"file": "a0.jsonl", "line": "x"}, "not the name of a document"),
    ],
)
def test_a_name_of_nothing_is_an_error(sources, name, message):
    loader = mixture(sources, **EVEN)()
    before = loader.state_dict()
    with pytest.raises(cd.ChunkDataError, match=message):
        loader.exclude(["a0.jsonl:2", name])
    assert loader.state_dict() == before
    with pytest.raises(cd.ChunkDataError, match=message):
        cd.open_dataset(sources["a"].folder, pretrain(), exclude=[name])


def test_a_name_that_is_unclear_is_an_error(tmp_path):
    for folder in ("x", "y"):
        (tmp_path / folder).mkdir()
        rows = [{"text": f"{n} {ord(folder)}"} for n in range(9)]
        (tmp_path / folder / "0.json").write_text(json.dumps(rows))
    loader = cd.load(tmp_path, pretrain(), batch_size=1)
    for names, message in [
        (["0.json:1"], "could be .*x/0.json or .*y/0.json"),
        (["x/0.json:1"], "Several documents begin at line 1"),
        (tmp_path / "missing.txt", "cannot be read as a list of documents"),
    ]:
        with pytest.raises(cd.ChunkDataError, match=message):
            loader.exclude(names)


def test_rows_of_an_arrow_file_count_from_its_start(tmp_path):
    table = pa.table({"n": range(300)})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=10)
    options = {"chunk_bytes": 500, "exclude": ["a.arrow:0", "a.arrow:215"]}
    loader = cd.load(tmp_path, batch_size=7, **options)
    assert sorted(n for batch in loader for n in batch["n"].tolist()) == [
        n for n in range(1, 300) if n != 215
    ]


def test_a_run_of_a_token_file_becomes_padding(tmp_path):
    ids = np.arange(1, 20_001, dtype=np.uint16)
    ids[99::100] = 0
    np.save(tmp_path / "a.npy", ids)
    task = cd.Pretrain(None, 64, eos_token_id=0)
    plain, loader = (cd.load(tmp_path, task, batch_size=4) for _ in range(2))
    loader.exclude(cd.trace(loader, 0).rows[0]["origins"][0])
    before, after = list(plain), list(loader)
    gone = set(ids.tolist()) - {n for each in after for n in each["input_ids"].flatten().tolist()}
    assert before[0]["input_ids"][0, 0].item() in gone and len(gone) < 2200
    assert_only_blanked(before, after, sorted(gone))


def test_with_no_task_a_sample_is_left_out_of_its_batch():
    name = "ListReader, chunk 1, sample 2"
    plain, loader = (cd.load(ListReader([5, 5, 5]), batch_size=4, exclude=e) for e in (None, name))
    assert [each.tolist() for each in loader] == [each[each != 7].tolist() for each in plain]
    assert (loader.stats.samples, loader.stats.left_out) == (14, {"excluded": 1})
    assert sorted(cd.open_dataset(ListReader([5, 5, 5]), exclude=name)) == [
        *range(7),
        *range(8, 15),
    ]


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (cd.SFT, {}),
        (cd.SFT, {"pack": False}),
        (cd.SFT, {"pack": False, "group_by_length": True}),
        (cd.Preference, {}),
        (cd.Preference, {"pack": True}),
        (cd.Prompts, {}),
    ],
)
def test_every_task_trains_all_but_those_documents(tmp_path, task, options):
    rows = [
        {"prompt": f"Say{' it' * (n % 5)} #{n}#", "chosen": f"Yes {n}", "rejected": "No"}
        for n in range(40)
    ]
    write_jsonl(tmp_path / "a.jsonl", rows)
    task, gone = task(GPT2, 96, renderer="plain", **options), {0, 7, 8, 39}
    plain, loader = (
        cd.load(tmp_path, task, batch_size=3, track_origins=True, exclude=each)
        for each in (None, [f"a.jsonl:{n + 1}" for n in gone])
    )

    def numbers(batch):
        text = task.tokenizer.decode(batch["input_ids"][batch["segment_ids"] > 0].tolist())
        return set(map(int, text.split("#")[1::2]))

    for before, after in zip(plain, loader, strict=True):
        assert numbers(after) == numbers(before) - gone
        assert sum(map(len, after.origins)) == len(numbers(after))
        count = (after["labels"] != -100).sum() if "labels" in after else len(numbers(after))
        assert after["num_items_in_batch"] == max(1, count)
    assert (loader.stats.samples, loader.stats.left_out["excluded"]) == (36, 4)


@pytest.mark.parametrize("bad", ["{broken", '{"text": 5}', '{"text": "boom"}'])
def test_a_record_that_stops_the_run_can_be_excluded(tmp_path, bad):
    lines = [json.dumps({"text": f"{n} {n}"}) for n in range(2, 30)]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines[:9], bad, *lines[9:]]))

    def transform(sample):
        return sample if sample["text"] != "boom" else 1 / 0

    loader = cd.load(tmp_path, cd.Pretrain(NumberTokenizer(), 8), batch_size=2, transform=transform)
    with pytest.raises(cd.ChunkDataError, match="line 10"):
        list(loader)
    loader.exclude("a.jsonl:10")
    list(loader)
    assert (loader.stats.samples, loader.stats.left_out) == (28, {"excluded": 1})


def test_a_file_of_many_names(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ({"n": n} for n in range(60_000)))
    (names := tmp_path / "names.txt").write_text(
        "".join(f"a.jsonl:{n}\n" for n in range(2, 60_001, 2))
    )
    loader = cd.load(tmp_path / "a.jsonl", batch_size=5000, exclude=names, chunk_bytes=100_000)
    assert sorted(torch.cat([batch["n"] for batch in loader]).tolist()) == [*range(0, 60_000, 2)]
    assert len(json.dumps(loader.state_dict())) < 10_000


def test_a_parallel_dataset_refuses(sources):
    parts = [cd.open_dataset(each.folder) for each in sources.values()]
    with pytest.raises(cd.ChunkDataError, match="ParallelDataset cannot exclude"):
        cd.ChunkLoader(cd.ParallelDataset(parts, random_pairs=True), 2).exclude(NAMES)
    with pytest.raises(ValueError, match="ParallelDataset cannot exclude"):
        cd.ParallelDataset([parts[1], cd.open_dataset(sources["a"].folder, exclude=NAMES[:1])])
