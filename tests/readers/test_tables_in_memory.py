import json
import pickle
import random
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import chunkdata as cd
from tests.readers.support import read, read_all
from tests.support.data import NumberTokenizer, ids_of, numbered_documents, real_tokens, write_jsonl
from tests.support.resume import check_resize_chain, check_restore_at_every_step

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

TEXTS = numbered_documents([3, 9, 5] * 14)
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
TABLES = {
    "Dataset": datasets.Dataset.from_list,
    "DataFrame": lambda rows: pd.DataFrame(rows, index=range(len(rows), 0, -1)),
    "Table": pa.Table.from_pylist,
}


def tokens_of(data):
    loader = cd.load(data, cd.Pretrain(NumberTokenizer(), 16), batch_size=2)
    return sorted(token for batch in loader for token in real_tokens(batch))


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_its_rows_at_any_chunk_size(kind):
    table = TABLES[kind](ROWS)
    for chunk_bytes in None, 1, 1000, "1GB":
        assert read(table, chunk_bytes=chunk_bytes) == ROWS
    assert read_all(pickle.loads(pickle.dumps(cd.open_reader(table)))) == ROWS
    assert read(TABLES[kind]([])) == []
    assert tokens_of(table) == sorted(ids_of(TEXTS))
    with pytest.raises(TypeError, match="delimiter"):
        cd.load(table, batch_size=2, delimiter=";")


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_resumes_at_every_step_and_on_other_ranks(kind):
    table = TABLES[kind](ROWS[:14])

    def make_loader(batch_size):
        options = {"chunk_bytes": 700, "cache_bytes": 1500, "collate_fn": list}
        return cd.load(table, batch_size=batch_size, transform=lambda row: row["id"], **options)

    check_restore_at_every_step(make_loader)
    check_resize_chain(make_loader, list, range(14), random.Random(kind))


@pytest.mark.parametrize("kind", TABLES)
def test_a_resume_on_a_table_with_one_other_value_or_order_is_refused(kind):
    rows = [{"text": f"row {number}", "score": number / 2} for number in range(3000)]
    state = cd.load(TABLES[kind](rows), batch_size=2).state_dict()
    cd.load(TABLES[kind](rows), batch_size=2).load_state_dict(state)
    for other in [*rows[:1234], rows[1234] | {"score": 0.0}, *rows[1235:]], rows[::-1]:
        with pytest.raises(cd.ChunkDataError, match="a table of 3000 rows"):
            cd.load(TABLES[kind](other), batch_size=2).load_state_dict(state)


def test_a_large_table_is_not_copied():
    texts = [f"{number:>20000}" for number in range(3000)]
    frame = pd.DataFrame({"text": pd.Series(texts, dtype=object)})
    for table in frame, pa.table({"text": texts}), datasets.Dataset(pa.table({"text": texts})):
        before = pa.total_allocated_bytes()
        tracemalloc.start()
        try:
            reader = cd.open_reader(table)
            assert next(iter(reader(0))) == {"text": texts[0]}
            assert tracemalloc.get_traced_memory()[1] < 6 << 20
        finally:
            tracemalloc.stop()
        assert pa.total_allocated_bytes() - before < 1 << 20


def test_a_dataset_is_read_as_it_was_filtered_selected_and_shuffled():
    whole = datasets.Dataset.from_list(ROWS)
    changed = whole.filter(lambda row: row["id"] % 3).shuffle(seed=1).select(range(3, 20))
    assert read(changed) == list(changed) != ROWS[3:20]
    expected = sorted(ids_of(changed["text"]))
    for form in None, "numpy", "torch", "pandas", "arrow":
        assert tokens_of(changed.with_format(form)) == expected
    assert read(changed.with_format("pandas")) == list(changed)
    assert read(whole.with_format(None, ["id"])) == [{"id": row["id"]} for row in ROWS]


def test_a_dataset_keeps_its_format_and_its_transform():
    dataset = datasets.Dataset.from_dict({"ids": [[1, 2, 3], [4, 5, 6]]})
    (batch,) = cd.load(dataset.with_format("torch"), batch_size=2, shuffle=False)
    assert torch.equal(batch["ids"], torch.tensor([[1, 2, 3], [4, 5, 6]]))
    shifted = dataset.with_transform(lambda rows: {"text": [str(ids[0]) for ids in rows["ids"]]})
    assert tokens_of(shifted) == [0, 0, 1, 4]


def test_a_missing_value_of_a_frame_is_absent():
    frame = pd.DataFrame(
        {
            "text": ["a", None, "nan"],
            "mixed": [np.nan, {"b": np.array([1, 2])}, 3],
            "count": pd.array([1, 2, pd.NA], "Int64"),
            "when": [pd.NaT] * 3,
            7: [0.5, np.nan, "\ud800"],
        }
    )
    assert read(frame) == [
        {"text": "a", "count": 1, "7": 0.5},
        {"mixed": {"b": [1, 2]}, "count": 2},
        {"text": "nan", "mixed": 3, "7": "\ud800"},
    ]
    with pytest.raises(cd.ChunkDataError, match="table in memory, row 1: the field 'text'"):
        tokens_of(frame)


def test_the_lists_of_a_frame_from_parquet_are_lists(tmp_path):
    rows = [{"messages": [{"role": "user", "parts": ["a", "b"]}], "ids": [1, 2]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert json.dumps(read(pd.read_parquet(tmp_path / "a.parquet"))) == json.dumps(rows)


def test_splits_and_streams_are_refused_with_a_remedy():
    dataset = datasets.Dataset.from_list(ROWS)
    with pytest.raises(ValueError, match=r"\['test', 'train'\].*data\['train'\]"):
        cd.load(datasets.DatasetDict(test=dataset, train=dataset), batch_size=2)
    with pytest.raises(ValueError, match="paths of its files"):
        cd.load(dataset.to_iterable_dataset(), batch_size=2)


@pytest.mark.parametrize("reader", [cd.IterableReader, cd.SequenceReader])
def test_column_names_never_pass_for_samples(reader):
    dataset = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(train=dataset)
    for data in pd.DataFrame(ROWS), pa.Table.from_pylist(ROWS), splits, {"text": TEXTS}, ".":
        with pytest.raises(ValueError, match=f"A {type(data).__name__} "):
            reader(data)
    assert read_all(reader(dataset)) == ROWS


def test_values_of_the_json_type_are_parsed_at_any_depth(tmp_path):
    def chat(question, answer, meta):
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        return {"messages": turns, "meta": meta}

    rows = [
        chat("Which bird?", 'A "wren",\nor a/b é', {"a": 1}),
        chat([{"type": "text", "text": "Which fish?"}], "Carp.", ["b"]),
    ]
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    dataset = datasets.Dataset.from_json(str(source), cache_dir=str(tmp_path / "cache"))
    assert "arrow.json" in str(dataset.data.schema)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for data in tmp_path / "a.parquet", tmp_path / "saved", dataset, dataset.data.table:
        assert read(data) == rows


def test_json_in_maps_is_parsed_and_bad_json_is_a_bad_record():
    def column(*texts):
        return pa.array(texts, pa.string()).cast(pa.json_())

    table = pa.table({"map": pa.MapArray.from_arrays([0, 2], ["k", "l"], column("[1]", None))})
    assert read(table) == [{"map": [("k", [1]), ("l", None)]}]
    with pytest.raises(cd.ChunkDataError, match="row 1: in the column 'a', not valid JSON"):
        read(pa.table({"a": column("1", "{")}))


def test_texts_that_spell_json_stay_text_where_datasets_has_left_a_trace(tmp_path):
    texts = [
        '{"a": 1}',
        '[{"name": "f"}]',
        '["a", "b"]',
        "3.10",
        "007",
        "null",
        "NaN",
        " 5\n",
        "1e3",
    ]
    values = [{"a": "b c"}, ["a b", '\\" c'], 42, 0.25, -3.0, 1e-05, True, "a b"]
    rows = [{"turn": {"content": each}} for each in texts + values]
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    dataset = datasets.Dataset.from_json(str(source), cache_dir=str(tmp_path / "cache"))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for data in tmp_path / "a.parquet", tmp_path / "saved":
        assert read(data) == rows
    (stream,) = (tmp_path / "saved").glob("*.arrow")
    stream.write_bytes(stream.read_bytes()[:-8])
    with pytest.raises(cd.ChunkDataError, match="no end marker"):
        read(tmp_path / "saved")
