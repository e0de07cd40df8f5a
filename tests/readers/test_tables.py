import random
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import chunkdata as cd
from chunkdata.readers.needs import Needs
from tests.readers.support import (
    WRITERS,
    parquet_bytes,
    pieces_of,
    read,
    record_reads,
    samples_of,
    write,
)
from tests.support.data import NumberTokenizer, ids_of, numbered_documents, real_tokens

TABLES = ["rows.parquet", "rows.feather", "rows.arrow"]


@pytest.mark.parametrize("name", TABLES)
def test_nested_values_and_nulls_arrive_unchanged(tmp_path, name):
    rows = [
        {"messages": [{"role": "user", "calls": None}], "ids": [1, 2], "blob": b"\0", "x": None},
        {"messages": [{"role": "tool", "calls": ["a"]}], "ids": None, "blob": None, "x": None},
    ]
    assert read(write(tmp_path, name, WRITERS[name](rows))) == rows


def test_less_common_column_types_are_read(tmp_path):
    table = pa.table(
        {
            "category": pa.array(["a", "b"]).dictionary_encode(),
            "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
            "vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
            "view": pa.array(["a", None], pa.string_view()),
            "time": pa.array([0, 1], pa.timestamp("s")),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path) == table.to_pylist()


@pytest.mark.parametrize("name", [*TABLES, "rows.jsonl"])
def test_files_need_no_common_schema(tmp_path, name):
    rows = [{"text": "a", "meta": None}, {"text": "b", "meta": {"url": "c"}}]
    for number, row in enumerate(rows):
        write(tmp_path, f"{number}{name}", WRITERS[name]([row]))
    assert read(tmp_path) == rows


@pytest.mark.parametrize("name", TABLES)
def test_a_task_gets_its_columns_in_any_case_or_all_if_it_finds_none(tmp_path, name):
    rows = [{"Text": "a", "url": "b"}]
    reader = cd.open_reader(write(tmp_path, name, WRITERS[name](rows)))
    assert samples_of(pieces_of(reader, columns={"text", "input_ids"})) == [{"text": "a"}]
    assert samples_of(pieces_of(reader, columns={"content"})) == rows


def test_pretraining_fetches_only_the_text_column_of_parquet(tmp_path, monkeypatch):
    rng, texts = random.Random(0), numbered_documents([20] * 200)
    rows = [{"image": rng.randbytes(45_000), "text": text} for text in texts]
    path = write(tmp_path, "a.parquet", parquet_bytes(rows, 50))
    assert path.stat().st_size > 8 << 20  # Less is read whole once, for the state's hash of it.
    reads = record_reads(monkeypatch)
    with cd.load(path, cd.Pretrain(NumberTokenizer(), 64), batch_size=4) as loader:
        tokens = [token for batch in loader for token in real_tokens(batch)]
    assert sorted(tokens) == sorted(ids_of(texts))
    assert sum(size for _, _, size in reads) < path.stat().st_size / 40


def test_a_huge_row_group_streams_in_pieces(tmp_path, monkeypatch):
    rng = random.Random(0)
    rows = [{"data": rng.randbytes(1000)} for _ in range(24_000)]
    path = write(tmp_path, "a.parquet", parquet_bytes(rows, len(rows)))
    reader = cd.open_reader(path)
    reads, before, done = record_reads(monkeypatch), pa.total_allocated_bytes(), 0
    for piece in reader.pieces(0, Needs()):
        assert piece.records == rows[done : done + len(piece.records)]
        assert piece.sizes.sum() < 2 << 20
        assert pa.total_allocated_bytes() - before < piece.held < 12 << 20
        done += len(piece.records)
    assert done == len(rows)
    assert max(size for _, _, size in reads) < 3 << 20
    assert len(reads) < 60
    assert sum(size for _, _, size in reads) < 1.1 * reader.size


def test_small_row_groups_share_a_request(tmp_path, monkeypatch):
    rng = random.Random(0)
    rows = [{"id": number, "data": rng.randbytes(1000)} for number in range(2000)]
    reader = cd.open_reader(write(tmp_path, "a.parquet", parquet_bytes(rows)), chunk_bytes="1MB")
    reads = record_reads(monkeypatch)
    assert samples_of(pieces_of(reader)) == rows
    assert len(reads) == len(reader) > 1


def test_an_error_names_the_row_of_the_file(tmp_path):
    rows = [{"text": None if number == 30 else "1 2"} for number in range(40)]
    path = write(tmp_path, "a.parquet", parquet_bytes(rows))
    with pytest.raises(cd.ChunkDataError, match=r"a\.parquet, row 30: the field 'text' is null"):
        list(cd.load(path, cd.Pretrain(NumberTokenizer(), 8), batch_size=1, chunk_bytes=100))


def test_a_table_that_changes_while_it_is_read_is_not_called_corrupt(tmp_path):
    rng = random.Random(0)
    rows = [{"data": rng.randbytes(1000)} for _ in range(6000)]
    path = write(tmp_path, "a.parquet", parquet_bytes(rows, len(rows)))
    pieces = cd.open_reader(path).pieces(0, Needs(piece_bytes=10_000))
    next(pieces)
    path.write_bytes(b"other")
    with pytest.raises(cd.ChunkDataError, match=r"^\S+ has changed"):
        list(pieces)


def test_a_table_with_no_rows_is_empty(tmp_path):
    pq.write_table(pa.table({"text": pa.array([], pa.string())}), tmp_path / "a.parquet")
    assert read(tmp_path) == []


def test_a_folder_saved_by_datasets_gives_its_rows_and_not_its_caches(tmp_path):
    rows = [{"text": f"row {number}", "ids": [number]} for number in range(30)]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path, num_shards=3)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "mapped"})
    assert list(tmp_path.glob("cache-*.arrow"))
    assert read(tmp_path) == rows


def test_the_splits_of_a_saved_dataset_are_not_mixed(tmp_path):
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    with pytest.raises(cd.ChunkDataError, match=r"\['test', 'train'\].*mixed"):
        read(tmp_path)
    assert read(tmp_path / "train") == [{"text": "train"}]


def test_without_pyarrow_csv_works_and_parquet_names_the_extra(tmp_path, monkeypatch):
    paths = [write(tmp_path, name, WRITERS[name]([{"a": "b"}])) for name in ("rows.csv", TABLES[0])]
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert read(paths[0]) == [{"a": "b"}]
    with pytest.raises(ImportError, match=r"\[arrow\] extra"):
        cd.open_reader(paths[1])


def test_a_parquet_bomb_is_refused_before_it_is_read(tmp_path, monkeypatch):
    rows = [{"text": "a" * 8_000_000}] + [{"text": ""}] * 10_000
    options = {"compression": "zstd", "use_dictionary": False}
    path = write(tmp_path, "a.parquet", parquet_bytes(rows, len(rows), **options))
    assert read(path) == rows
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    with pytest.raises(cd.ChunkDataError, match=r"row group 0.*'text' expands.*max_record_bytes"):
        read(path, max_record_bytes="4MB")


@pytest.mark.parametrize("groups", [2, 500], ids=["short footer", "long footer"])
def test_opening_parquet_reads_little_more_than_its_footer(tmp_path, monkeypatch, groups):
    rng = random.Random(0)
    rows = [{"id": number, "data": rng.randbytes(1000)} for number in range(1000)]
    path = write(
        tmp_path, "a.parquet", parquet_bytes(rows, len(rows) // groups, write_statistics=False)
    )
    reads = record_reads(monkeypatch)
    reader = cd.open_reader(path)
    assert sum(size for _, _, size in reads) <= pq.read_metadata(path).serialized_size + 17_000
    assert samples_of(pieces_of(reader)) == rows
