"""`validation` on a source, and `load_validation`."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import chunkdata as cd
from tests.support.data import real_tokens, write_jsonl
from tests.support.ranks import on_ranks
from tests.support.recipes import rows_of, save_bytewise, write_corpus

TASK = "task: {name: pretrain, seq_len: 16, eos_token_id: 0}\n"
SOURCES = """\
sources:
  web: {paths: web/, validation: 0.2, chunk_bytes: 2kB}
  code: {paths: code.jsonl, validation: 10%}
"""


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "recipe.yaml").write_text(TASK + text)
        return tmp_path / "recipe.yaml"

    write_corpus(tmp_path)
    return write


def tokens_of(batches):
    return Counter(token for batch in batches for token in real_tokens(batch) if token)


def tokens_in(*paths):
    lines = [line for path in paths for line in path.read_text().splitlines()]
    return Counter(token for line in lines for token in json.loads(line)["input_ids"])


def test_the_sides_are_those_of_split_whatever_the_seed_and_hold_everything_once(write, tmp_path):
    path = write("seed: 5\ndrop_last: true\n" + SOURCES)
    loaders = cd.load_validation(path, batch_size=7)
    held_out = {name: tokens_of(loader) for name, loader in loaders.items()}
    for name, files, share in [("web", "web", 0.2), ("code", "code.jsonl", 0.1)]:
        sides = cd.split(cd.open_reader(tmp_path / files), {"a": 1 - share, "b": share})
        samples = cd.open_dataset(sides["b"])
        assert held_out[name] == Counter(n for each in samples for n in each["input_ids"])
        assert list(loaders[name].stats.sources) == [name]
    trained = tokens_of(cd.load_recipe(path, batch_size=1))
    assert trained + held_out["web"] + held_out["code"] == tokens_in(*tmp_path.rglob("*.jsonl"))


def test_every_iteration_gives_the_same_rows_on_any_ranks(write):
    path = write(SOURCES)
    loader = cd.load_validation(path, batch_size=6)["web"]
    batches = list(loader)
    first = rows_of(batches)
    assert (loader.epoch, loader.step) == (0, 0)
    assert loader.estimate_steps() == len(batches) > 10
    assert rows_of([loader.peek()]) == first[:6]
    assert rows_of(islice(loader, 2)) == first[:12]
    assert rows_of(loader) == first
    loader.dataset.reset(3)
    assert rows_of(loader) == first

    def twice(loader):
        return list(islice(loader, 2)), list(loader)

    parts = on_ranks(3, lambda: cd.load_validation(path, batch_size=2)["web"], twice)
    assert sorted(row for start, _ in parts for row in rows_of(start)) == sorted(first[:12])
    assert sorted(row for _, whole in parts for row in rows_of(whole)) == sorted(first)


def test_fill_in_the_middle_cuts_held_out_texts_alike_each_time(write, tmp_path):
    save_bytewise(tmp_path / "bytes", "<fim_prefix>", "<fim_suffix>", "<fim_middle>")
    write_jsonl(tmp_path / "a.json", [{"text": f"return x + {n}"} for n in range(100)])
    options = "tokenizer: ./bytes, eos_token_id: null, fim_rate: 0.5, validation: 0.3"
    path = write(f"sources: {{a: {{paths: a.json, {options}}}}}")
    loader = cd.load_validation(path, batch_size=4)["a"]
    first = rows_of(loader)
    assert 5 < loader.stats.changed["fill_in_the_middle"] < loader.stats.samples
    assert rows_of(loader) == first


def test_token_files_are_split_too(write, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(1, 400_001, dtype=np.uint32))
    path = write("sources: {ids: {paths: ids.npy, validation: 0.3}}")
    held_out = tokens_of(cd.load_validation(path, batch_size=4096)["ids"])
    assert held_out
    assert held_out + tokens_of(cd.load_recipe(path, batch_size=4096)) == Counter(range(1, 400_001))


@pytest.mark.parametrize("load", [cd.load_recipe, cd.load_validation])
@pytest.mark.parametrize(
    ("share", "message"),
    [
        ("1e-9", "'code' no row on its validation side. Raise it.*'other_split': 60"),
        ("0.99999", "'code' no row on its train side. Lower it"),
        *((each, "the share to hold out, below 1") for each in ["1", "500", "-0.1", "val.jsonl"]),
    ],
)
def test_an_empty_side_or_a_wrong_share_is_refused_at_the_start(write, load, share, message):
    with pytest.raises(cd.ChunkDataError, match=f"line 4: .*{message}"):
        load(write(SOURCES.replace("10%", share)), batch_size=1)


def test_only_sources_with_validation_have_a_loader(write):
    assert list(cd.load_validation(write(SOURCES.replace("10%", "0")), batch_size=1)) == ["web"]
    with pytest.raises(cd.ChunkDataError, match="line 2: No source holds rows out"):
        cd.load_validation(write("sources: {web: web/}"), batch_size=1)


@pytest.fixture
def scored(write, tmp_path):
    rows = [{"input_ids": [n + 1] * 3, "score": n % 5} for n in range(200)]
    write_jsonl(tmp_path / "scored.jsonl", rows)
    (tmp_path / "link.jsonl").symlink_to("scored.jsonl")
    return lambda first, second: write(
        f"sources:\n  a: {{paths: scored.jsonl, validation: 0.2, {first}}}\n"
        f"  b: {{paths: link.jsonl, seed: 1, {second}}}\n"
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("", ""),
        ("", "validation: 0.1"),
        ("filters: [[score, '>=', 3]]", ""),
        ("filters: [[score, '>=', 3]]", "filters: [[score, '<=', 3]]"),
        ("filters: [[score, in, [1, 2]]]", "filters: [[[score, '==', 0]], [[score, '>', 1]]]"),
    ],
)
def test_a_source_that_would_train_the_rows_that_another_holds_out_is_refused(
    scored, first, second
):
    with pytest.raises(cd.ChunkDataError, match=r"line 3: The source 'b' also reads .*scored"):
        cd.load_recipe(scored(first, second), batch_size=1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("filters: [[score, '>=', 3]]", "validation: 20%"),
        ("filters: [[score, '>=', 3]]", "filters: [[score, '<', 3]]"),
        ("filters: [[score, '!=', 2]]", "filters: [[score, '==', 2]]"),
    ],
)
def test_sources_may_share_files_if_no_held_out_row_is_trained(scored, first, second):
    path = scored(first, second)
    held_out = tokens_of(cd.load_validation(path, batch_size=8)["a"])
    assert held_out and all((token - 1) % 5 != 2 for token in held_out)
    assert not held_out & tokens_of(cd.load_recipe(path, batch_size=8))


def test_a_side_that_the_filters_leave_empty_is_refused(scored):
    with pytest.raises(cd.ChunkDataError, match=r"no row on its train side.*'filters': "):
        cd.load_recipe(scored("filters: [[score, '>', 9]]", "validation: 0.2"), batch_size=1)


@pytest.mark.parametrize("adapt", [False, True])
def test_validation_cannot_be_added_to_a_run_that_has_trained_on_those_rows(write, adapt):
    loader = cd.load_recipe(write(SOURCES.replace(", validation: 10%", "")), batch_size=4)
    next(iter(loader))
    resumed = cd.load_recipe(write(SOURCES), batch_size=4)
    with pytest.raises(cd.ChunkDataError, match=r"'code'.*trained on rows that a new split"):
        resumed.load_state_dict(loader.state_dict(), adapt=adapt)
