"""Rows for Pretrain that hold more than a document: masks, weights, padding, or a cut stream."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import chunkdata as cd
from tests.support.data import NumberTokenizer, write_jsonl
from tests.support.resume import check_restore_at_every_step

EOS, X = 9999, -100


def loaded(data, seq_len=4096, task=None, **options):
    task = cd.Pretrain(None, seq_len, eos_token_id=EOS, **task or {})
    return cd.load(data, task, **{"batch_size": 2, "shuffle": False} | options)


def segments(loader, name="input_ids"):
    return [
        row[numbers == number].tolist()
        for batch in loader
        for row, numbers in zip(batch[name], batch["segment_ids"], strict=True)
        for number in range(1, int(numbers.max()) + 1)
    ]


def saved(rows, kind, folder):
    if kind == "npy":
        np.save(folder / "a.npy", np.array(rows, np.int32))
        return folder / "a.npy"
    further = {"attention_mask": [1] * len(rows[0])} if kind == "group_texts" else {}
    return write_jsonl(folder / "a.jsonl", [{"input_ids": row} | further for row in rows])


@pytest.mark.parametrize("kind", ["npy", "jsonl", "group_texts"])
def test_rows_that_were_cut_from_a_stream_end_documents_only_at_its_eos(tmp_path, kind):
    rows = [[1, 2, EOS, 3, 4], [5, 6, 7, 8, 9], [10, EOS, 11, 12, EOS]]
    loader = loaded(saved(rows, kind, tmp_path), task={"bos_token_id": 77})
    assert segments(loader) == [[1, 2, EOS], [3, 4], rows[1], [10, EOS], [11, 12, EOS]]
    long = np.arange(1, 385).reshape(3, 128).tolist()
    assert segments(loaded(saved(long, kind, tmp_path))) == long


@pytest.mark.parametrize("kind", ["npy", "jsonl"])
@pytest.mark.parametrize("width", [16, 64, 100, 1000])
def test_rows_of_one_length_with_no_eos_are_refused_until_the_user_tells(tmp_path, kind, width):
    rows = np.arange(1, 5 * width + 1).reshape(5, width).tolist()
    path = saved(rows, kind, tmp_path)
    with pytest.raises(cd.ChunkDataError, match=f'all have {width} ids.*id_rows="documents"'):
        list(loaded(path, 8192))
    assert segments(loaded(path, 8192, {"id_rows": "documents"})) == [[*r, EOS] for r in rows]
    for task in {"id_rows": "cut"}, {"add_eos": False}:
        assert segments(loaded(path, 8192, task)) == rows


def test_id_rows_overrides_what_the_widths_suggest():
    def found(rows, id_rows=None):
        return segments(loaded([{"input_ids": ids} for ids in rows], task={"id_rows": id_rows}))

    wide, uneven = np.arange(1, 1537).reshape(3, 512).tolist(), [[1, 2], [3, EOS, 4]]
    assert found(wide) == wide
    assert found(wide, "documents") == [[*ids, EOS] for ids in wide]
    assert found(uneven, "cut") == [[1, 2], [3, EOS], [4]]


@pytest.mark.parametrize("lengths", [[64], [100, 100], [100, 100, 100, 170]], ids=str)
def test_documents_that_share_a_length_by_chance_get_their_eos(lengths):
    rows = [list(range(1, length + 1)) for length in lengths]
    assert segments(loaded([{"input_ids": ids} for ids in rows])) == [[*r, EOS] for r in rows]


def test_documents_of_any_length_get_their_eos_and_are_cut_at_an_inner_one():
    rows = [{"input_ids": ids} for ids in ([1, 2], [3, EOS, 4], [EOS, 5, 6, 7], [*range(64)])]
    expected = [[1, 2], [3], [4], [EOS, 5, 6, 7], [*range(64)]]
    assert segments(loaded(rows)) == [[*each, EOS] for each in expected]


@pytest.mark.parametrize("kind", ["npy", "jsonl"])
@pytest.mark.parametrize("pad", [0, EOS, 5000, -1])
@pytest.mark.parametrize("ends", [[], [EOS]])
@pytest.mark.parametrize("is_left", [False, True])
def test_padding_is_stripped(tmp_path, kind, pad, ends, is_left):
    documents = [list(range(20 * n, 20 * n + n)) for n in range(2, 10)]
    rows = []
    for ids in documents:
        padding = [pad] * (12 - len(ids + ends))
        rows.append(padding + ids + ends if is_left else ids + ends + padding)
    loader = loaded(saved(rows, kind, tmp_path))
    assert segments(loader) == [[*ids, EOS] for ids in documents]
    assert loader.stats.changed == {"stripped_padding": 8}


def test_a_repeated_token_of_the_text_is_no_padding(tmp_path):
    rows = [[7, n, EOS, 7, n + 1, 7, 7, 7] for n in range(10, 20)]
    found = segments(loaded(saved(rows, "npy", tmp_path)))
    assert found == [part for row in rows for part in (row[:3], row[3:])]


MASKED = {
    "labels": {"labels": [X, X, 3, X, 5]},
    "shifted labels": {"labels": [X, 3, X, 5, X]},
    "loss_mask": {"loss_mask": [0, 0, 1, 0, 1]},
    "two masks": {"completion_mask": [False, False, True, True, True], "labels": [1, 2, 3, X, 5]},
    "beside a text": {"text": "1 2 3 4 5", "assistant_masks": [0, 0, 1, 0, 1]},
}


@pytest.mark.parametrize("kind", MASKED)
def test_masks_are_honoured_and_counted(tmp_path, kind):
    row = {"input_ids": [1, 2, 3, 4, 5]} | MASKED[kind]
    pq.write_table(pa.Table.from_pylist([row, {"input_ids": [6, 7]}]), tmp_path / "a.parquet")
    task = cd.Pretrain(NumberTokenizer(), 16, bos_token_id=8)
    (batch,) = loader = cd.load(tmp_path, task, batch_size=1, shuffle=False)
    assert segments([batch], "labels") == [[X, X, X, 3, X, 5, 0], [X, 6, 7, 0]]
    assert batch["num_items_in_batch"] == loader.stats.targets == 6


@pytest.mark.parametrize("task", [{"stride": 5}, {"packing": "best_fit"}])
def test_masks_follow_their_tokens_into_any_rows(task):
    rows = [{"input_ids": list(range(30 * n, 31 * n + 3))} for n in range(1, 12)]
    rows = [row | {"loss_mask": [n % 3 > 0 for n in row["input_ids"]]} for row in rows]
    loader = loaded(rows, 8, task, shuffle=True)
    batches = list(loader)
    for batch in batches:
        ids, may = batch["input_ids"], batch["labels"] != X
        assert not (may & (ids % 3 == 0) & (ids != EOS)).any()
    assert loader.stats.targets == sum((each["labels"] != X).sum() for each in batches) > 50
    check_restore_at_every_step(lambda size: loaded(rows, 8, task, batch_size=size))


@pytest.mark.parametrize(
    ("names", "shape"),
    [
        (("input_ids.npy", "label_mask.npy"), (-1,)),
        (("token_ids_part_0000.npy", "labels_mask_part_0000.npy"), (-1,)),
        (("a.ds", "a.ds.loss"), (-1,)),
        (("tokens.npy", "labels.npy"), (-1, 100)),
    ],
)
def test_mask_files_are_honoured(tmp_path, names, shape):
    ids = np.arange(9000, dtype=np.uint16)
    ids[49::50] = EOS
    mask = (np.arange(9000) % 50 > 9) & (ids % 7 > 0)
    values = np.where(mask, ids.astype(np.int32), X) if names[1] == "labels.npy" else mask
    for name, array in zip(names, (ids, values), strict=True):
        is_bare = "part" in name or ".ds" in name
        array.tofile(tmp_path / name) if is_bare else np.save(tmp_path / name, array.reshape(shape))
    options = {"dtype": "uint16", "chunk_bytes": 5000}
    for given in tmp_path, tmp_path / names[0], tmp_path / f"{names[0][:-1]}?":
        found = segments(loaded(given, 100, **options), "labels")
        assert [n for each in found for n in each if n != X] == ids[mask].tolist()
    unmasked = loaded(tmp_path, 100, {"ignore_fields": ["labels", "loss_mask"]}, **options)
    assert sum(n != X for each in segments(unmasked, "labels") for n in each) == 9000 - 180


def test_a_mask_file_that_does_not_fit_is_refused(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(10))
    np.save(tmp_path / "mask.npy", np.ones(9, bool))
    with pytest.raises(cd.ChunkDataError, match=r"mask\.npy .* shape \(9,\), for 10 tokens"):
        list(loaded(tmp_path))
    assert segments(loaded(tmp_path, task={"ignore_fields": ["loss_mask"]})) == [[*range(10)]]


def test_tokenize_refuses_to_lose_a_mask(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3], "labels": [X, X, 3]}])
    with pytest.raises(cd.ChunkDataError, match="masks some of its tokens"):
        cd.tokenize(path, cd.Pretrain(None, 8, eos_token_id=EOS), tmp_path / "out")


def texts_of(rows, **options):
    loader = cd.load(rows, cd.Pretrain(NumberTokenizer(), 64, **options), batch_size=1)
    return sorted(segments(loader)), loader.stats.left_out


@pytest.mark.parametrize(
    ("field", "reason"),
    [
        ({"summary": "Short"}, "ignored_summary"),
        ({"Response": "Yes"}, "ignored_response"),
        ({"weight": -1}, "zero_weight"),
        ({"sample_weight": "0"}, "zero_weight"),
        ({"loss_mask": False}, "zero_weight"),
        ({"advantage": 0.5}, "ignored_advantage"),
        ({"loss_weights": [0.5, 1]}, "ignored_loss_weights"),
        ({"loss_mask": [0, 1]}, "ignored_loss_mask"),
    ],
    ids=str,
)
def test_a_doubtful_row_is_left_out_and_a_source_of_them_refused(field, reason):
    doubtful, name = {"text": "5 6"} | field, next(iter(field))
    with pytest.warns(cd.ChunkDataWarning, match=name.lower()):
        assert texts_of([{"text": "3"}, {"text": "4"}, doubtful]) == ([[3, 0], [4, 0]], {reason: 1})
    with pytest.raises(cd.ChunkDataError, match="ignore_fields="):
        texts_of([doubtful])
    assert texts_of([doubtful], ignore_fields=[name]) == ([[5, 6, 0]], {})


def test_metadata_and_repeated_parts_are_not_doubtful():
    row = {"text": "5 6", "summary": "6", "answer": None, "target": "spam", "prompt": "Write"}
    assert texts_of([row | {"weight": 1.0, "labels": [0, 3], "url": "x"}]) == ([[5, 6, 0]], {})
    row = {"text": "5 6", "summary": "7"}
    assert texts_of([row], text_field="text") == ([[5, 6, 0]], {})
    assert texts_of([row], text_field="summary") == ([[7, 0]], {})
