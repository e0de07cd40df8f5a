"""The commands take the rows that training would: `--filters`, and a `split` column."""

import re
import shlex

import pytest

import chunkdata as cd
from tests.support.data import write_jsonl
from tests.support.recipes import run_cli, save_bytewise

ROWS = [
    {"input_ids": [number + 1] * (2 + number), "split": "train" if number % 3 else "test"}
    for number in range(9)
]
TRAINED = [row["input_ids"] for row in ROWS if row["split"] == "train"]


@pytest.fixture
def path(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return tmp_path / "rows.jsonl"


def test_check_fails_where_training_would_and_its_advice_can_be_pasted(path):
    with pytest.raises(cd.ChunkDataError, match="this row's split is 'test'"):
        list(cd.load(path, batch_size=2))
    result = run_cli("check", path)
    assert result.code == 1 and "line 1" in result.out and "split is 'test'" in result.out
    assert not run_cli("check", path, "--json").json["ok"]

    advice = shlex.split(re.search(r"--filters '.*?'", result.out)[0])
    report = run_cli("check", path, *advice, "--json").json
    assert report["ok"] and report["left_out"] == {"filters": 3}


@pytest.mark.parametrize("command", ["inspect", "preview"])
def test_a_look_at_mixed_splits_warns(path, command):
    result = run_cli(command, path)
    assert result.code == 0 and "split is 'test'" in result.err


def test_each_command_sees_only_the_rows_that_are_kept(path, tmp_path):
    tokenizer = save_bytewise(tmp_path / "tokenizer")  # whose EOS is 257
    given = "-t", tokenizer, "--filters", '[("split", "==", "train")]', "--json"
    wanted = [token for ids in TRAINED for token in [*ids, 257]]
    assert run_cli("inspect", path, *given).json["tokens"] == len(wanted)
    (row,) = run_cli("preview", path, *given).json["rows"]
    assert [token for each in row["documents"] for token in each["input_ids"]] == wanted
    assert run_cli("tokenize", path, tmp_path / "out", *given).code == 0
    stored = [ids.tolist() for ids in cd.open_dataset(tmp_path / "out", shuffle=False)]
    assert [token for ids in stored for token in ids] == wanted


@pytest.mark.parametrize("filters", ["split == train", '[("split", "is", 1)]'])
def test_malformed_filters_are_wrong_arguments(path, filters):
    result = run_cli("check", path, "--filters", filters)
    assert result.code == 2 and ">=" in result.err


def test_a_misspelt_column_fails_the_check(path):
    result = run_cli("check", path, "--filters", '[("splt", "==", "train")]')
    assert result.code == 1 and "Did you mean 'split'" in result.out
