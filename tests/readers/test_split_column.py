"""Rows that a `split` column holds out, wherever they lie and however they are read."""

from itertools import islice

import pytest

import chunkdata as cd
from tests.support.data import NumberTokenizer, write_jsonl

REFUSAL = r"split is 'test'.*filters="


def rows_of(count, held_out):
    return [
        {"text": str(n + 1), "split": "test" if n in held_out else "train", "filler": "x" * 200}
        for n in range(count)
    ]


def same(row):
    return row


def only_training(row):
    return row if row["split"] == "train" else None


def load(source, **options):
    options |= {"shuffle": False, "cache_bytes": "100kB", "cache_samples": 100}
    return cd.load(source, batch_size=10, collate_fn=list, **options)


@pytest.fixture(scope="module")
def appended(tmp_path_factory):
    """More than a survey reads."""
    rows = rows_of(30_000, range(29_990, 30_000))
    return rows, write_jsonl(tmp_path_factory.mktemp("splits") / "a.jsonl", rows)


@pytest.mark.parametrize("options", [{}, {"transform": same}, {"num_workers": 1}])
def test_rows_at_the_end_of_a_file_are_refused_before_the_first_batch(appended, options):
    with load(appended[1], **options) as loader, pytest.raises(cd.ChunkDataError, match=REFUSAL):
        next(iter(loader))


def test_so_they_are_in_a_custom_reader_a_stock_iteration_and_tokenize(appended, tmp_path):
    rows, path = appended
    task = cd.Pretrain(NumberTokenizer(), 8)
    for begin in (
        lambda: next(iter(load(cd.SequenceReader(rows)))),
        lambda: next(iter(cd.open_dataset(path, shuffle=False))),
        lambda: cd.tokenize(path, task, tmp_path, progress=False),
    ):
        with pytest.raises(cd.ChunkDataError, match=REFUSAL):
            begin()


def test_a_transform_that_drops_them_has_chosen(appended):
    batches = islice(load(appended[1], transform=only_training), 3)
    assert [row["text"] for batch in batches for row in batch] == [*map(str, range(1, 31))]


@pytest.mark.parametrize("is_one_shot", [False, True])
def test_rows_that_no_survey_finds_are_never_delivered(is_one_shot):
    rows, seen = rows_of(4000, range(1200, 1500)), []
    reader = (
        cd.IterableReader(iter(rows)) if is_one_shot else cd.SequenceReader(rows, chunk_size=10)
    )
    with pytest.raises(cd.ChunkDataError, match=REFUSAL):
        for batch in load(reader, transform=same):
            seen += [row["split"] for row in batch]
    assert set(seen) == {"train"}


def test_a_single_row_with_that_column_is_found():
    rows = [{"text": str(n)} for n in range(1000)]
    rows[501]["split"] = "test"
    with pytest.raises(cd.ChunkDataError, match="rows of no split"):
        list(cd.load(cd.SequenceReader(rows, chunk_size=1000), batch_size=10, collate_fn=list))
