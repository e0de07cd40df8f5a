"""Columns that a task reads where they are, or only notes the presence of."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import chunkdata as cd
from chunkdata.readers.needs import Needs

WRITERS = {
    "parquet": lambda table, path: pyarrow.parquet.write_table(table, path, row_group_size=150),
    "arrow": lambda table, path: pyarrow.feather.write_feather(table, path, chunksize=150),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_further_columns_are_read_and_those_only_noted_take_no_room(tmp_path, suffix):
    rows = [
        {
            "text": f"row {n} " * 20,
            "Tag": f"{n}" * 500,
            "images": [b"x" * 900] * (n % 2),
            "passage": "p",
            "other": n,
        }
        for n in range(400)
    ]
    WRITERS[suffix](pa.Table.from_pylist(rows), path := tmp_path / f"rows.{suffix}")
    reader = cd.open_reader(path, chunk_bytes=1 << 30)
    plain = Needs(2000, frozenset({"text", "pasage"}))
    further = replace(
        plain,
        optional=frozenset({"tag"}),
        presence=frozenset({"images"}),
        named=frozenset({"pasage"}),
    )
    unnoted = replace(further, presence=frozenset())
    before, after = (list(reader.pieces(0, needs)) for needs in (unnoted, further))
    assert len(before) > 5
    assert [p.sizes.tolist() for p in after] == [p.sizes.tolist() for p in before]
    assert [record for piece in after for record in piece.records] == [
        {"text": row["text"], "Tag": row["Tag"], "images": bool(n % 2) or None, "passage": "p"}
        for n, row in enumerate(rows)
    ]
