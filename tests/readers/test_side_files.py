"""Offsets and masks beside token files, and the passages in the output of `tokenize`."""

import numpy as np
import pytest

import chunkdata as cd
from tests.support.data import NumberTokenizer, real_tokens
from tests.support.resume import check_restore_at_every_step

pytestmark = pytest.mark.filterwarnings("error:.*beside token files:chunkdata.ChunkDataWarning")
EOS, X = 5, -100
LENGTHS = np.random.default_rng(0).integers(2, 90, 200)
ENDS = LENGTHS.cumsum()
STARTS = ENDS - LENGTHS
IDS = np.arange(ENDS[-1], dtype=np.uint16) + 10
DOCUMENTS = [[*each.tolist(), EOS] for each in np.split(IDS, ENDS[:-1])]


def loaded(data, task=None, **options):
    task = cd.Pretrain(None, 512, eos_token_id=EOS, packing="best_fit", **task or {})
    return cd.load(data, task, **{"batch_size": 2, "chunk_bytes": 5000} | options)


def segments(loader, name="input_ids"):
    return sorted(
        row[numbers == number].tolist()
        for batch in loader
        for row, numbers in zip(batch[name], batch["segment_ids"], strict=True)
        for number in range(1, int(numbers.max()) + 1)
    )


def save(path, array):
    np.save(path, array) if path.suffix == ".npy" else array.tofile(path)
    return path


@pytest.mark.parametrize(
    ("tokens", "name", "values"),
    [
        ("tokens.npy", "offsets.npy", np.append(0, ENDS)),
        ("data.npy", "doc_offsets.npy", STARTS.astype(np.uint32)),
        ("train.npy", "train_offsets.npy", ENDS.astype(np.float64)),
        ("train.bin", "train.offsets.npy", np.append(0, ENDS) * 2),
        ("train.bin", "train.bin.offsets", np.append(0, ENDS)),
        ("train_tokens.bin", "train_doc_lengths.bin", LENGTHS.astype(np.int32)),
        ("input_ids_3.npy", "seq_lens_3.npy", np.insert(LENGTHS, 7, 0)),
        ("a.npy", "a_index.npy", np.stack([STARTS, ENDS], 1)),
        ("a.npy", "a_boundaries.npy", np.stack([STARTS, LENGTHS]).T),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_offsets_divide_a_stream_into_documents(tmp_path, tokens, name, values):
    path = save(tmp_path / tokens, IDS)
    save(tmp_path / name, values)
    for given in tmp_path, path:
        assert segments(loaded(given, dtype="uint16")) == DOCUMENTS


def test_offsets_and_a_mask_go_together_through_resumes_and_splits(tmp_path):
    paths = [
        save(tmp_path / "tokens.npy", IDS),
        save(tmp_path / "offsets.npy", np.append(0, ENDS)),
        save(tmp_path / "mask.npy", (IDS % 3 > 0).astype(np.uint8)),
    ]
    wanted = sorted([X, *(n if n % 3 else X for n in each[1:-1])] for each in DOCUMENTS)
    for given in paths[0], paths:  # The second is what a shell makes of *.npy.
        assert sorted(each[:-1] for each in segments(loaded(given), "labels")) == wanted
    task = cd.Pretrain(None, 512, eos_token_id=EOS, packing="best_fit")
    sides = cd.split(cd.open_reader(paths[0]), {"a": 0.5, "b": 0.5}).values()
    assert (
        sorted(each for side in sides for each in segments(cd.load(side, task, batch_size=2)))
        == DOCUMENTS
    )
    check_restore_at_every_step(lambda size: loaded(tmp_path, batch_size=size))


@pytest.mark.parametrize("values", [ENDS[:-1], np.append(0, ENDS[:90]), ENDS + 1, ENDS[::-1] * 3])
def test_offsets_that_do_not_fit_are_refused(tmp_path, values):
    path = save(tmp_path / "tokens.npy", IDS)
    save(tmp_path / "offsets.npy", values)
    with pytest.raises(cd.ChunkDataError, match=r"offsets\.npy .* ignore_fields=\['offsets'\]"):
        list(loaded(path))
    found = loaded(path, {"ignore_fields": ["offsets"]})
    assert sorted(n for batch in found for n in real_tokens(batch)) == IDS.tolist()


def test_the_side_files_of_other_token_files_are_left_alone(tmp_path):
    path = save(tmp_path / "train.npy", IDS[:9])
    for name in "val.npy", "val_mask.npy", "val_offsets.npy", "image_labels.npy":
        save(tmp_path / name, np.zeros(4, np.int64))
    (tmp_path / "loss.log").write_text("2.5")
    assert segments(loaded(path)) == [IDS[:9].tolist()]
    save(tmp_path / "mask.npy", np.ones(9, bool))
    with pytest.raises(cd.ChunkDataError, match=r"mask\.npy beside .* does not tell of which"):
        list(loaded(path))
    assert segments(loaded(path, {"ignore_fields": ["loss_mask"]})) == [IDS[:9].tolist()]


@pytest.mark.parametrize("stored", [{}, {"add_eos": False}, {"bos_token_id": 1}], ids=str)
def test_tokenized_prose_has_the_bos_and_eos_of_its_text(tmp_path, stored):
    books = [range(10, 120_000), range(120_000, 120_009), range(120_009, 170_000)]
    for number, book in enumerate(books):
        (tmp_path / f"{number}.md").write_text("\n".join(f"{n}" for n in book))
    task = cd.Pretrain(NumberTokenizer(), 64, **stored)
    cd.tokenize(tmp_path / "*.md", task, tmp_path / "out", file_bytes="300kB", progress=False)
    assert len(list((tmp_path / "out").glob("*.bin"))) > 2
    task = cd.Pretrain(None, 4096, eos_token_id=0, bos_token_id=1)
    loader = cd.load(tmp_path / "out", task, batch_size=1, shuffle=False)
    found = [n for batch in loader for n in real_tokens(batch)]
    assert found == [n for book in books for n in (1, *book, 0)]


@pytest.mark.parametrize("shape", [(-1,), (2, -1)])
@pytest.mark.parametrize("task", [cd.SFT(None, 16), cd.Pretrain(None, 16, add_eos=False)], ids=type)
def test_positions_divide_packed_tokens_into_documents(tmp_path, shape, task):
    path = save(tmp_path / "input_ids.npy", np.arange(10, 20).reshape(shape))
    save(tmp_path / "position_ids.npy", np.array([0, 1, 2, 0, 1, 0, 1, 0, 1, 2]).reshape(shape))
    for given in tmp_path, path:
        found = segments(cd.load(given, task, batch_size=1))
        assert found == [[10, 11, 12], [13, 14], [15, 16], [17, 18, 19]]


@pytest.mark.parametrize("name", ["loss_weights.npy", "weights.npy"])
def test_weights_beside_tokens_are_applied_or_refused(tmp_path, name):
    save(tmp_path / "tokens.npy", np.array([[10, 11, 12]]))
    save(tmp_path / name, np.array([[1, 0.5, 2]], np.float16))
    assert segments(loaded(tmp_path, {"weighted": True}), "target_weights") == [[0, 0.5, 2, 2]]
    with pytest.raises(cd.ChunkDataError, match="weighted=True"):
        list(loaded(tmp_path))


@pytest.mark.parametrize("masks", [[], ["loss_mask.npy"]])
def test_lengths_take_the_padding_off_the_rows_of_an_array(tmp_path, masks):
    rows = np.array([[10, 11, 12, 7], [13, 7, 7, 7], [14, 15, 7, 7]])
    save(tmp_path / "tokens.npy", rows)
    save(tmp_path / "lengths.npy", np.array([3, 2, 2]))
    for name in masks:
        save(tmp_path / name, np.ones_like(rows))
    expected = [[10, 11, 12], [13, 7], [14, 15]]
    assert segments(cd.load(tmp_path, cd.SFT(None, 8), batch_size=1)) == expected
    assert segments(loaded(tmp_path)) == [[*each, EOS] for each in expected]
    for wrong, cause in ([3, 2, 5], "3 numbers from 0 to 4"), ([1, 1, 1], "not one pad token"):
        (folder := tmp_path / cause).mkdir()
        save(folder / "lengths.npy", np.array(wrong))
        with pytest.raises(cd.ChunkDataError, match=cause):
            list(loaded(save(folder / "tokens.npy", rows)))
