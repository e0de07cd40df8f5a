import datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import chunkdata as cd
from tests.support.data import NumberTokenizer, real_tokens, write_jsonl
from tests.support.resume import check_restore_at_every_step

ROWS = [
    {
        "text": str(10 + n),
        "score": None if n % 7 == 0 else n % 11 / 2,
        "lang": ("en", "de", "no", None)[n % 4],
        "ok": n % 3 == 0,
    }
    for n in range(60)
]
TASK = cd.Pretrain(NumberTokenizer(), 8)


def trained(loader):
    return sorted(each for batch in loader for each in real_tokens(batch) if each)


@pytest.mark.parametrize(
    "filters",
    [
        [("score", ">=", 3)],
        [("score", "<", 2.5), ("lang", "=", "en")],
        [("score", "!=", 1)],
        [("lang", "in", {"en", "de"}), ("ok", "==", True)],
        [("lang", "not in", ["en"])],
        [[("score", ">", 4)], [("score", "<=", 1), ("ok", "!=", True)]],
    ],
)
def test_any_format_keeps_the_rows_that_pyarrow_does(tmp_path, filters):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    expected = pq.read_table(tmp_path / "a.parquet", filters=filters)["text"].to_pylist()
    sparse = [{name: value for name, value in row.items() if value is not None} for row in ROWS]
    pd.DataFrame(ROWS).to_csv(tmp_path / "a.csv", index=False)
    files = tmp_path / "a.parquet", tmp_path / "a.csv", write_jsonl(tmp_path / "a.jsonl", sparse)
    for data in (*files, ROWS, pd.DataFrame(ROWS), pa.Table.from_pylist(ROWS)):
        loader = cd.load(data, TASK, batch_size=2, filters=filters)
        assert trained(loader) == list(map(int, expected)) != []
        assert loader.stats.left_out == {"filters": 60 - len(expected)}


def test_nested_columns_and_dates():
    rows = [{"meta": {"n": n}, "day": datetime.date(2020, 1, n)} for n in range(1, 9)]
    filters = [("meta.n", ">", 2), ("day", "<", "2020-01-05")]
    assert list(cd.open_dataset(rows, filters=filters, shuffle=False)) == rows[2:4]


def test_mistakes_are_named():
    with pytest.raises(cd.ChunkDataError, match=r"column 'scor'.*Did you mean 'score'"):
        list(cd.load(ROWS, TASK, batch_size=2, filters=[("scor", ">", 1)]))
    with pytest.raises(cd.ChunkDataError, match="compares 'lang' with 1, but here it is"):
        list(cd.load(ROWS, TASK, batch_size=2, filters=[("lang", ">", 1)]))
    with pytest.raises(cd.ChunkDataError, match="Check the values in filters"):
        list(cd.load(ROWS, TASK, batch_size=2, filters=[("lang", "==", "fr")]))
    for wrong in ("a > 1", ("a", ">", 1), [("a", "=>", 1)], [("a", "in", "xy")], [("a", "<", [1])]):
        with pytest.raises(ValueError, match="filters"):
            cd.open_dataset(ROWS, filters=wrong)


def test_filters_are_in_the_state(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)

    def make_loader(size, filters=(("score", ">", 1),)):
        return cd.load(path, TASK, batch_size=size, chunk_bytes=900, filters=filters)

    check_restore_at_every_step(make_loader)
    for first, second in ((None, [("ok", "==", True)]), ([("ok", "==", True)], None)):
        with pytest.raises(cd.ChunkDataError, match="filters is"):
            make_loader(1, second).load_state_dict(make_loader(1, first).state_dict())


def test_a_recipe_s_source_has_filters(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [row | {"input_ids": [int(row["text"])]} for row in ROWS])
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "task: {name: pretrain, seq_len: 8, eos_token_id: 0}\n"
        'sources:\n  a: {paths: a.jsonl, filters: [[score, ">=", 4], [lang, in, [no, de]]]}\n'
    )
    kept = [row for row in ROWS if (row["score"] or 0) >= 4 and row["lang"] in ("no", "de")]
    assert trained(cd.load_recipe(recipe, batch_size=2)) == [int(row["text"]) for row in kept]
    recipe.write_text(recipe.read_text().replace(">=", "=>"))
    with pytest.raises(cd.ChunkDataError, match="line 3: filters has no operator"):
        cd.load_recipe(recipe, batch_size=2)


SPLITS = [{"text": str(10 + n), "split": "train" if n < 50 else "test"} for n in range(60)]
ONLY_TRAIN = [("split", "==", "train")]


@pytest.mark.parametrize("name", ["a.jsonl", "test.jsonl", "a.parquet"])
def test_held_out_rows_among_others_are_refused_until_one_chooses(tmp_path, name):
    path = write_jsonl(tmp_path / name, SPLITS)
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(SPLITS), path)
    with pytest.raises(cd.ChunkDataError, match=r"split is 'test'.*filters="):
        list(cd.load(path, TASK, batch_size=2))
    assert trained(cd.load(path, TASK, batch_size=2, filters=ONLY_TRAIN)) == [*range(10, 60)]
    both = [("split", "in", ["train", "test"])]
    assert trained(cd.load(path, TASK, batch_size=2, filters=both)) == [*range(10, 70)]
    by_hand = cd.load(
        path, TASK, batch_size=2, transform=lambda row: row if row["split"] == "test" else None
    )
    assert trained(by_hand) == [*range(60, 70)]


def test_files_of_one_split_each_are_chosen_by_name_or_by_a_filter(tmp_path):
    paths = [write_jsonl(tmp_path / "train.jsonl", SPLITS[:50])]
    paths += [write_jsonl(tmp_path / "test.jsonl", SPLITS[50:])]
    assert trained(cd.load(paths, TASK, batch_size=2)) == [*range(10, 70)]
    assert trained(cd.load(paths[1], TASK, batch_size=2)) == [*range(60, 70)]
    assert trained(cd.load(tmp_path, TASK, batch_size=2, filters=ONLY_TRAIN)) == [*range(10, 60)]
    with pytest.raises(cd.ChunkDataError, match="named like held-out"):
        cd.load(tmp_path, TASK, batch_size=2, filters=[("text", "!=", "")])


def test_held_out_rows_are_found_in_a_block_of_their_own(tmp_path):
    for name, rows in (("a", SPLITS[:50]), ("b", SPLITS[50:])):
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    with pytest.raises(cd.ChunkDataError, match=r"b\.jsonl, line .*rows of 'train'"):
        list(cd.load(tmp_path, TASK, batch_size=2, streams=2))
    assert trained(cd.load(tmp_path / "b.jsonl", TASK, batch_size=2)) == [*range(60, 70)]


def test_partition_folders_are_columns(tmp_path):
    pq.write_to_dataset(pa.Table.from_pylist(SPLITS), tmp_path, partition_cols=["split"])
    with pytest.raises(cd.ChunkDataError, match=r"named like held-out.*filters="):
        cd.load(tmp_path, TASK, batch_size=2)
    loader = cd.load(tmp_path, TASK, batch_size=2, filters=ONLY_TRAIN)
    assert trained(loader) == [*range(10, 60)]
    assert ["split=test" in path for path in loader.dataset.chunk_reader.ignored] == [True]
