"""Rows and columns that are given in place of paths."""

import pyarrow as pa
import pytest

import chunkdata as cd
from tests.readers.support import read, write

pd = pytest.importorskip("pandas")
datasets = pytest.importorskip("datasets")
TEXTS = ["One text.", "And/or another"]
ROWS = [{"text": text} for text in TEXTS]


@pytest.mark.parametrize("rows", [ROWS, tuple(ROWS), pd.Series(ROWS, index=[7, 3])])
def test_rows_are_read(rows):
    assert list(cd.load(rows, batch_size=2, shuffle=False, collate_fn=list)) == [ROWS]


@pytest.mark.parametrize(
    "samples",
    [
        *(TEXTS, ["a", "b"], ["a\nb"], ["long " * 999], pd.Series(TEXTS), pa.array(TEXTS)),
        *(datasets.Dataset.from_list(ROWS)["text"], [[1, 2]], iter(ROWS)),
    ],
    ids=lambda samples: type(samples).__name__,
)
def test_other_samples_are_sent_to_a_reader(samples):
    with pytest.raises((cd.ChunkDataError, TypeError), match="SequenceReader"):
        cd.load(samples, batch_size=2)


def test_a_column_of_paths_is_still_paths(tmp_path):
    assert read(pd.Series([str(write(tmp_path, "my a.txt", "a"))])) == ["a"]
    with pytest.raises(cd.ChunkDataError, match=r"Check the path or the glob\.$"):
        read([tmp_path / "my b.txt"])
