"""Folders that hold the files of several splits."""

import pytest

import chunkdata as cd
from tests.readers.support import read, write

pytestmark = pytest.mark.filterwarnings("error::chunkdata.ChunkDataWarning")


def write_all(folder, names):
    return [write(folder, name, f'{{"text": "{name}"}}') for name in names]


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("train.jsonl", "test.jsonl"),
        ("corpus.jsonl", "val.jsonl"),
        ("part-0.jsonl", "Dev_set.jsonl"),
        ("web.jsonl", "web_valid.jsonl"),
        ("alpaca_train.jsonl", "gsm8k_test.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl"),
        ("x/train/0.jsonl", "x/validation/0.jsonl"),
        ("0.jsonl", "held-out/0.jsonl"),
        ("split=train/0.jsonl", "split=eval/0.jsonl"),
    ],
)
def test_held_out_data_beside_other_data_is_refused_unless_named(tmp_path, training, held_out):
    paths = write_all(tmp_path, [training, held_out])
    for given in tmp_path, tmp_path / "**" / "*.jsonl":
        with pytest.raises(cd.ChunkDataError, match=f"{held_out} is named like held-out.*glob"):
            read(given)
    both = [{"text": training}, {"text": held_out}]
    assert read(paths) == read([f"{path}*" for path in paths]) == both


def test_a_split_is_found_among_many_shards(tmp_path):
    write_all(tmp_path, [*(f"c4-{n}.jsonl" for n in range(40)), "c4-validation.0.jsonl"])
    with pytest.raises(cd.ChunkDataError, match=r"c4-validation\.0\.jsonl is named like"):
        read(tmp_path)


def test_choosing_one_split_does_not_choose_another(tmp_path):
    write_all(tmp_path, ["a/train.jsonl", "a/test.jsonl", "val/0.jsonl"])
    assert len(read([tmp_path / "a/train*", tmp_path / "val"])) == 2
    with pytest.raises(cd.ChunkDataError, match=r"test\.jsonl is named like"):
        read([tmp_path / "a", tmp_path / "val"])


@pytest.mark.parametrize(
    "names",
    [
        ["test.jsonl", "val.jsonl"],
        ["test/a.jsonl", "test/b.jsonl"],
        ["train.jsonl", "latest.jsonl", "medieval.jsonl", "train_val.jsonl"],
        ["alpaca.jsonl", "gsm8k_test.jsonl"],
        ["app.py", "test/app.py"],
    ],
)
def test_other_names_cause_no_alarm(tmp_path, names):
    write_all(tmp_path, names)
    assert len(read(tmp_path, format="text")) == len(names)


def test_such_words_in_the_names_of_many_texts_cause_only_a_warning(tmp_path):
    write_all(tmp_path, ["train-station.txt", "blood-test.txt", "a.txt", "b.txt", "c.txt"])
    with pytest.warns(cd.ChunkDataWarning, match="blood-test"):
        assert len(read(tmp_path)) == 5
