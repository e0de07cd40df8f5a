"""Documents that are excluded: at the start, at a resume, and in flight."""

import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch

import chunkdata as cd
from chunkdata.readers.needs import Needs
from chunkdata.stream import excluding
from tests.support.changes import FIRST_ID, Shards, numbered_shards, pretrain
from tests.support.data import ListReader, NumberTokenizer, write_jsonl
from tests.support.resume import check_restore_at_every_step
from tests.support.s3 import bucket, s3_server  # noqa: F401
from tests.support.steering import ids_in, make_sources, mixture, steered, traced, unpadded

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

EVEN = {"weights": [1, 1], "cycle": True}
ONE = {"weights": [1], "cycle": True}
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
        ("a9.jsonl:1", "source has (the|no) file a9.jsonl. Did you mean"),
        ("0.jsonl:1", "source has (the|no) file"),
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
        (tmp_path / folder / "0.json").write_text(json.dumps(rows).replace("}, ", "},\n", 1))
    loader = cd.load(tmp_path, pretrain(), batch_size=1)
    for names, message in [
        (["0.json:1"], "could be .*x/0.json or .*y/0.json"),
        (["x/0.json:2"], "Several documents begin at line 2"),
        (["x\\0.json:3"], "No document begins at line 3 of .*x/0.json"),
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


@pytest.mark.parametrize(
    "options", [{}, {"chunk_bytes": 9000, "cache_bytes": 20_000}, {"is_split": True}]
)
def test_a_document_of_a_bare_token_file_goes_by_its_own_first_token(tmp_path, options):
    ids = np.arange(1, 20_001, dtype=np.uint16)
    ids[99::100] = 0
    np.save(tmp_path / "a.npy", ids)

    def make(is_split=False, **more):
        data = cd.subsample(cd.open_reader(tmp_path), 0.999) if is_split else tmp_path
        return cd.load(data, cd.Pretrain(None, 64, eos_token_id=0), batch_size=4, **more)

    row = cd.trace(make(**options), 5).rows[0]
    start = row["origins"][0]["token"]
    assert start == (row["input_ids"][0] - 1) // 100 * 100
    starts = {start, 0, 700, 19_900}
    loader = make(**options, exclude=[f"a.npy, token {each}" for each in starts])
    gone = [n for each in starts for n in range(each + 1, each + 100)]
    assert_only_blanked(list(make(**options)), list(loader), gone)
    counts = loader.stats.left_out
    assert (counts["excluded"], counts["excluded_tokens"]) == (len(starts), 100 * len(starts))
    with pytest.raises(cd.ChunkDataError, match=r"token 750 .* begins at token 700"):
        loader.exclude("a.npy, token 750")
    whole = make(**options, exclude=["a.npy"])
    assert not any(batch["segment_ids"].any() for batch in whole)


@pytest.mark.parametrize("gap", [",", ", ", ",\n"])
def test_records_on_one_line_go_by_their_row_whatever_the_pieces(tmp_path, gap):
    (tmp_path / "a.json").write_text("[" + gap.join(f'{{"n": {n}}}' for n in range(6)) + "]")
    reader = cd.open_reader(tmp_path)
    unit, first = ("line", 1) if "\n" in gap else ("row", 0)
    for size in range(3, 30):
        pieces = reader.pieces(0, Needs(size))
        found = [each.origin(n)[1:] for each in pieces for n in range(len(each.records))]
        assert found == [(unit, first + n) for n in range(6)]
    names = [f"a.json, {unit} {first}", f"a.json:{first + 4}"]
    assert sorted(each["n"] for each in cd.open_dataset(tmp_path, exclude=names)) == [1, 2, 3, 5]


def test_a_unit_that_the_file_lacks_is_an_error_however_deep(tmp_path, monkeypatch):
    monkeypatch.setattr(excluding, "_CHECKED_BYTES", 0)
    numbered_shards(tmp_path, 1, ".jsonl.gz")
    with pytest.raises(cd.ChunkDataError, match="named by their line"):
        cd.open_dataset(tmp_path, exclude=["0.jsonl.gz, byte 99999999"])


def test_a_name_finds_its_document_in_a_bucket(tmp_path, bucket):  # noqa: F811
    shards = numbered_shards(tmp_path, 2)
    for name in shards.files:
        bucket.client.put_object(Bucket=bucket.name, Key=name, Body=(tmp_path / name).read_bytes())
    options = {"batch_size": 2, "chunk_bytes": 900, "storage_options": bucket.options}
    plain, loader = (cd.load(bucket.url, pretrain(), **options) for _ in range(2))
    loader.exclude(["0.jsonl:30", f"{bucket.url}/1.jsonl, line 2"])
    gone = shards.files["0.jsonl"][29] + shards.files["1.jsonl"][1]
    assert_only_blanked(list(plain), list(loader), gone)


def test_a_call_outlasts_the_loading_of_a_state(sources):
    make = mixture(sources, **EVEN)
    steps, states = steered(make, {3: lambda each: each.exclude(NAMES)}, until=30)
    _, plain = steered(make, until=3)

    def excluding_first():
        (loader := make()).exclude(NAMES)
        return loader

    found, last = steered(excluding_first, state=plain[3], until=30)
    assert found == {n: rows for n, rows in steps.items() if n >= 3} and last[30] == states[30]


def test_trace_follows_names_that_were_added_at_a_resume(sources, recwarn):
    def make(**more):
        return lambda: cd.ChunkLoader(
            cd.CombinedDataset([cd.open_dataset(sources["a"].folder, pretrain(), **more)], **ONE), 4
        )

    before, early = steered(make(), until=6)
    after, late = steered(make(exclude=NAMES[:-1]), state=early[6], until=12)
    states, loader = [early[3], early[6], late[12]], make(exclude=NAMES[:-1])()
    for step in (1, 4, 6, 9):
        assert traced(loader, step, state=states) == unpadded((before | after)[step])
    assert not recwarn
    with pytest.raises(cd.ChunkDataError, match="20 more documents excluded"):
        cd.trace(loader, 9, state=states[:2])  # No state says whether the run had them.


def test_tokenize_leaves_them_out(tmp_path):
    shards, task = numbered_shards(tmp_path / "data", 2), cd.Pretrain(NumberTokenizer(), 16)
    options = {"progress": False, "exclude": ["0.jsonl:3", "1.jsonl"]}
    assert cd.tokenize(shards.folder, task, tmp_path / "out", **options).left_out == {
        "excluded": 41
    }
    ids = torch.cat([each["input_ids"] for each in cd.open_dataset(tmp_path / "out", task)])
    expected = set(shards.ids("0.jsonl")) - set(shards.files["0.jsonl"][2])
    assert sorted(ids[ids >= FIRST_ID].tolist()) == sorted(expected)


def test_a_one_shot_iterator_is_never_read_again():
    def make(task, **options):
        texts = ((str(FIRST_ID * source + n) for n in range(300)) for source in (1, 2))
        readers = map(cd.IterableReader, map(iter, map(list, texts)))
        sources = [cd.open_dataset(each, task, cache_samples=50) for each in readers]
        both = cd.CombinedDataset(sources, [9, 1], cycle=True, max_passes=1)
        return cd.ChunkLoader(both, 2, track_origins=True, **options)

    loader, ids = make(pretrain()), []
    for batch in loader:
        ids += batch["input_ids"][batch["input_ids"] >= FIRST_ID].tolist()
        if loader.step == 3:
            with pytest.raises(cd.ChunkDataError, match="one-shot iterator"):
                loader.exclude(f"0: {loader.origins[0][0]}")
            loader.set_weights([1, 9])
    assert len(ids) == len(set(ids)) == 600
    loader = make(None, collate_fn=list)
    next(batches := iter(loader))
    with pytest.raises(cd.ChunkDataError, match="one-shot iterator"):
        loader.set_weights([1, 9])
    assert sum(map(len, batches)) == 598


def test_with_no_task_a_sample_is_left_out_of_its_batch():
    name = "ListReader, chunk 1, sample 2"
    plain, loader = (cd.load(ListReader([5, 5, 5]), batch_size=4, exclude=e) for e in (None, name))
    assert [each.tolist() for each in loader] == [each[each != 7].tolist() for each in plain]
    assert (loader.stats.samples, loader.stats.left_out) == (14, {"excluded": 1})
    assert sorted(cd.open_dataset(ListReader([5, 5, 5]), exclude=name)) == [
        *range(7),
        *range(8, 15),
    ]


def test_a_custom_readers_name_stands_for_one_source():
    parts = {name: cd.open_dataset(ListReader([5, 5, 5])) for name in "ab"}
    loader = cd.ChunkLoader(cd.CombinedDataset(parts), 4)
    for name, message in [("ListReader", "of the source 'a' or 'b'"), ("Other", "No source has")]:
        with pytest.raises(cd.ChunkDataError, match=message):
            loader.exclude([f"{name}, chunk 1, sample 2"])
    loader.exclude(["b: ListReader, chunk 1, sample 2"])
    found = {
        pair for batch in loader for pair in zip(loader.source_ids, batch.tolist(), strict=True)
    }
    assert found == {(source, n) for source in (0, 1) for n in range(15)} - {(1, 7)}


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
    items = list(loader.dataset)
    assert numbers(task.collate(items)) == set(range(40)) - gone
    assert getattr(task, "pack", False) or len(items) == 36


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
