"""The columns of a task's fields reach it as arrays of their own type."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import chunkdata as cd
from tests.readers.support import pieces_of, samples_of

FLAT = [[1, 2], None, [], [3, 4, 5]]
NESTED = [[[1, 2], [3, 4]], None, [[5, 6]]]
EVEN = [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]
COLUMNS = {
    "list": (FLAT, pa.list_(pa.float32()), np.float32),
    "large": (FLAT, pa.large_list(pa.uint8()), np.uint8),
    "flags": ([[True, False], [True]], pa.list_(pa.bool_()), np.bool_),
    "fixed": (EVEN[0], pa.list_(pa.int16(), 2), np.int16),
    "nested": (NESTED, pa.list_(pa.list_(pa.int32())), np.int32),
    "fixed inside": (EVEN, pa.large_list(pa.list_(pa.float64(), 2)), np.float64),
}


def stored(table, kind, folder):
    if kind == "parquet":
        pq.write_table(table, folder / "a.parquet", row_group_size=3)
    elif kind == "arrow":
        with pa.ipc.new_stream(folder / "a.arrow", table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
    elif kind == "dataset":
        return pytest.importorskip("datasets").Dataset(table)
    return table if kind == "table" else folder


def rows_of(data, **needs):
    own = {"columns": frozenset({"x", "input_ids"}), "arrays": frozenset({"x"})}
    return samples_of(pieces_of(cd.open_reader(data), **own | needs))


@pytest.mark.parametrize("kind", ["parquet", "arrow", "table", "dataset"])
@pytest.mark.parametrize("name", COLUMNS)
def test_lists_of_numbers_stay_arrays(tmp_path, name, kind):
    values, column_type, dtype = COLUMNS[name]
    table = pa.table({"x": pa.array(values * 30, column_type), "other": values * 30})
    found = [row["x"] for row in rows_of(stored(table, kind, tmp_path), piece_bytes=1000)]
    assert [None if each is None else each.tolist() for each in found] == values * 30
    assert {each.dtype for each in found if each is not None and each.size} == {np.dtype(dtype)}


@pytest.mark.parametrize("values", [[[1, None]], [[[1], [2, 3]]], [["a"]], [2.5]], ids=str)
def test_other_values_are_left_for_the_task_to_judge(values):
    assert rows_of(pa.table({"x": values})) == [{"x": each} for each in values]


def test_a_transform_gets_lists():
    assert rows_of(pa.table({"x": [[1, 2]]}), is_transformed=True) == [{"x": [1, 2]}]


@pytest.mark.parametrize("make", [cd.SFT, cd.Pretrain])
def test_a_task_asks_for_arrays_and_a_split_holds_the_same_rows(tmp_path, make):
    ids = [[n, n + 1, 0] for n in range(10, 200, 2)]
    top = pa.array([[[n, -n] for n in row] for row in ids], pa.list_(pa.list_(pa.int16(), 2)))
    data = stored(pa.table({"input_ids": ids, "x": top}), "parquet", tmp_path)
    options = {"eos_token_id": 0} if make is cd.Pretrain else {}
    task = make(None, 12, fields={"x": "token int16 [2]"}, **options)
    assert rows_of(data, arrays=task.needs.arrays)[0]["x"].dtype == np.int16
    side = cd.split(cd.open_reader(data), {"a": 0.5, "b": 0.5}, key="record")["a"]
    found = set()
    for batch in cd.load(side, task, batch_size=2):
        assert batch["x"][..., 1].tolist() == (-batch["input_ids"]).tolist()
        found.update(batch["input_ids"].flatten().tolist())
    assert found == {n for row in cd.open_dataset(side) for n in row["input_ids"]}
