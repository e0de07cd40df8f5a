"""Each field is a known function of its token, so a batch shows by itself whether they parted."""

import csv
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import chunkdata as cd
from tests.integrations.training import make_model
from tests.support.conversations import chat, load_all, one_batch, tokenizer
from tests.support.data import write_jsonl
from tests.support.recipes import run_cli
from tests.support.resume import check_resize_chain, check_restore_at_every_step, run_epoch

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
NAMES = ["half", "top", "row"]


def row_of(number, length=None):
    """A token's id tells its row and its place."""
    ids = [100 * number + place for place in range(1, 1 + (length or 2 + number % 9))]
    fields = {"half": [each / 2 for each in ids], "top": [[each, -each] for each in ids]}
    return {"input_ids": ids, "row": number, **fields}


ROWS = [row_of(number) for number in range(1, 41)]


def check(batch):
    ids = batch["input_ids"] * (batch["segment_ids"] > 0)
    expected = {"half": ids / 2, "top": torch.stack([ids, -ids], -1), "row": ids // 100}
    for name, values in expected.items():
        assert batch[name].dtype == values.dtype and torch.equal(batch[name], values), name
    return ids[ids > 0].tolist()


class Yielding(cd.TokenTask, fields=NAMES):
    seq_len, overflow = 8, "truncate"

    def __init__(self):
        self._buffer = np.zeros(16)

    def encode(self, sample):
        half = self._buffer[: len(sample["input_ids"])]
        half[:] = np.array(sample["input_ids"]) / 2
        yield {"input_ids": sample["input_ids"], "half": half}


TASKS = {
    "packed": lambda: cd.SFT(None, 8, fields=NAMES, overflow="truncate"),
    "unpacked": lambda: cd.SFT(None, 8, fields=NAMES, overflow="truncate", pack=False),
    "prompts": lambda: cd.Prompts(None, 16, fields=NAMES),
    "own": Yielding,
}


@pytest.mark.parametrize("kind", TASKS)
def test_fields_are_cut_and_laid_out_with_their_tokens_also_on_ranks_of_filler(kind):
    def loader(size):
        return cd.load(cd.SequenceReader(ROWS[:9]), TASKS[kind](), batch_size=size)

    batches = [batch for own in run_epoch(loader, 4, 1)[0] for batch in own]
    assert any(not batch["segment_ids"].any() for batch in batches)
    most = 16 if kind == "prompts" else 8
    expected = [each for row in ROWS[:9] for each in row["input_ids"][:most]]
    assert sorted(each for batch in batches for each in check(batch)) == expected
    dataset = cd.open_dataset(cd.SequenceReader(ROWS[:9]), task := TASKS[kind]())
    collate = getattr(task, "collate", dataset.task.collate)
    assert sorted(check(collate(list(dataset)))) == expected


def test_fields_are_handed_over_and_resumed(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ROWS)

    def loader(size):
        return cd.load(tmp_path, cd.SFT(None, 12, fields=NAMES), batch_size=size, chunk_bytes=2000)

    check_restore_at_every_step(loader)
    ids = [each for row in ROWS for each in row["input_ids"]]
    check_resize_chain(loader, check, ids, random.Random(0))


def test_a_resume_notices_other_values_and_takes_a_new_declaration():
    def loader(scale, fields=("row",)):
        def scaled(row):
            return row | {"row": row["row"] * scale}

        task, reader = cd.SFT(None, 12, fields=fields), cd.SequenceReader(ROWS, chunk_size=40)
        return cd.load(reader, task, batch_size=1, transform=scaled)

    with loader(1) as first, loader(1, {"row": "float32"}) as same, loader(2) as other:
        next(iter(first))
        same.load_state_dict(first.state_dict())
        assert next(iter(same))["row"].dtype == torch.float32
        other.load_state_dict(first.state_dict())
        with pytest.raises(cd.ChunkDataError, match="are not the same now"):
            list(other)


def test_parquet_through_a_worker_and_sequence_shards_keep_them_together(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    batches, _ = load_all(tmp_path, cd.SFT(None, 12, fields=NAMES), 4, num_workers=1)
    shards = [each.shard_sequence(rank, 2, balanced=True) for each in batches for rank in (0, 1)]
    found = [token for shard in shards for token in check(shard)]
    assert sorted(found) == [token for row in ROWS for token in row["input_ids"]]
    assert not batches[0].for_model(make_model()).keys() & NAMES


def test_a_row_that_is_packed_and_padded_already_is_taken_apart_with_its_fields():
    row = {name: [0] + ROWS[1][name] + ROWS[2][name] for name in ("input_ids", "half")}
    row["attention_mask"] = [0] + [1] * 4 + [2] * 5
    batch, _ = one_batch([row], cd.SFT(None, 8, fields={"half": "token"}, pack=False), 2)
    assert batch["half"].tolist() == [[*ROWS[1]["half"], 0], ROWS[2]["half"]]


@pytest.mark.parametrize(
    "convert", [np.array, torch.tensor, lambda value: pd.Series(list(np.array(value))).to_numpy()]
)
def test_arrays_and_tensors_give_what_lists_do(convert):
    rows = [row | {name: convert(row[name]) for name in ("half", "top")} for row in ROWS[:3]]
    assert len(check(one_batch(rows, cd.SFT(None, 12, fields=NAMES))[0])) == 12


@pytest.mark.parametrize("task", [cd.SFT, cd.Preference, cd.Prompts, cd.Unpaired])
def test_a_samples_values_in_a_csv_cover_all_that_is_made_of_it(task, tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        header = ["prompt", "chosen", "rejected", "gain", "ok", "scores"]
        rows = [["Q", "A", "B", "1", "TRUE", "[1, 2]"], ["R", "C", "D", " .5", "False", "[3, 4]"]]
        csv.writer(file).writerows([header, *rows])
    task = task(tokenizer(), 128, fields={"gain": "", "ok": "", "scores": "sample int16"})
    batch, _ = one_batch(tmp_path, task, 4)
    real = batch["segment_ids"] > 0
    values = (batch[name][real].tolist() for name in ("gain", "ok", "scores"))
    assert {str(each) for each in zip(*values, strict=True)} == {
        "(1.0, True, [1, 2])",
        "(0.5, False, [3, 4])",
    }
    assert batch["scores"].dtype == torch.int16 and not batch["gain"][~real].any()


def test_each_turn_of_a_conversation_has_the_rows_value():
    rows = [{"messages": chat("Q", "A", "R", "B"), "advantage": -2.5}]
    batch, _ = one_batch(rows, cd.SFT(tokenizer(), 128, turns="each", fields="advantage"))
    assert batch["segment_ids"].max() == 2
    assert torch.equal(batch["advantage"], -2.5 * (batch["segment_ids"] > 0))


def test_whole_numbers_among_fractions_are_floats_in_every_batch():
    rows = [*ROWS, ROWS[0] | {"row": 0.5}]
    batches, _ = load_all(rows, cd.SFT(None, 12, fields=["row"]), 1)
    assert {batch["row"].dtype for batch in batches} == {torch.float32}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"half": [1.0]}, "'half' has 1 entries for 3 input_ids"),
        ({"half": [1.0, None, 2.0]}, "'half' must be a number.* 0 where a token has no value"),
        ({"half": [1.0, float("nan"), 2.0]}, "'half' holds NaN"),
        ({"half": [1.0, 1e300, 2.0]}, "float32 cannot hold.*float64"),
        ({"top": [[1, 2, 3]] * 3}, r"'top' has values of the shape \[3\] here, and \[2\]"),
        ({"top": [[1, 2], [1], [1, 2]]}, "lists of numbers of equal lengths"),
        ({"row": "many"}, "'row' must be a number"),
        ({"row": None}, "no value for the field 'row'.*optional"),
        ({"row": float("nan")}, "no value for the field 'row'"),
        ({"row": 0.5}, r'int64 cannot hold.*fields=\{"row": "float32"\}'),
    ],
)
def test_a_bad_value_names_its_row_and_can_be_skipped(change, message):
    rows = [*ROWS[:3], ROWS[0] | change]
    task = cd.SFT(None, 12, fields={"half": "", "top": "", "row": "int64"})
    with pytest.raises(cd.ChunkDataError, match=rf"chunk \d, sample \d: .*{message}"):
        load_all(rows, task)
    batches, stats = load_all(rows, task, on_error="skip")
    assert (len(check(batches[0])), sum(stats.left_out.values())) == (12, 1)


@pytest.mark.parametrize(
    ("rows", "fields", "message"),
    [
        (ROWS, ["halff"], "first 40 rows gave it.*Did you mean 'half'"),
        ([{"text": "A", "half": [1, 2]}], ["half"], 'no input_ids.*"half": "sample"'),
        ([row_of(1, 4), row_of(2, 4)], ["half"], 'Say which: fields={"half": "token"} or "sample"'),
        ([row_of(1, 40)], {"half": "sample"}, "has 40 numbers.* may have 32"),
        (ROWS, {"later": "optional"}, 'declare it, as in fields={"later": "float32"}'),
    ],
)
def test_what_the_first_rows_show_fails_as_the_data_is_opened(rows, fields, message):
    with pytest.raises(cd.ChunkDataError, match=message):
        cd.open_dataset(cd.SequenceReader(rows), cd.SFT(tokenizer(), 64, fields=fields))


def test_a_declaration_says_which_is_meant_and_what_may_lack():
    rows = [row_of(1, 2), row_of(2, 2)]
    fields = {"half": "sample", "top": "token", "later": "optional float16 [3]"}
    batch, _ = one_batch(rows, cd.SFT(None, 4, fields=fields), 1)
    assert batch["half"].tolist() == [[rows[0]["half"]] * 2 + [rows[1]["half"]] * 2]
    assert batch["top"].tolist() == [rows[0]["top"] + rows[1]["top"]]
    torch.testing.assert_close(batch["later"], torch.zeros(1, 4, 3).half())


@pytest.mark.parametrize(
    "fields",
    [
        ["labels"],
        ["seq_idx"],
        [3],
        3,
        {"a": "tokens"},
        {"a": "int8 bool"},
        {"a": "[0]"},
        {"a": "[4096, 4096]"},
    ],
)
def test_a_wrong_declaration_is_refused(fields):
    with pytest.raises(ValueError, match=r"^fields "):
        cd.SFT(None, 8, fields=fields)


def test_a_source_that_names_no_field_has_zeros_whichever_comes_first(tmp_path):
    write_jsonl(tmp_path / "plain.jsonl", [{"input_ids": [1, 2, 3]}] * 20)
    write_jsonl(tmp_path / "whole.jsonl", ROWS[:10])
    write_jsonl(tmp_path / "part.jsonl", [{"input_ids": [4, 5], "row": 0.25}] * 20)
    (tmp_path / "a.yaml").write_text(
        "task: {name: sft, seq_len: 12, fields: [top, row]}\n"
        "sources:\n"
        "  plain: {paths: plain.jsonl, fields: []}\n"
        "  whole: whole.jsonl\n"
        "  part: {paths: part.jsonl, fields: {row: sample}}\n"
    )
    sources = set()
    for batch in cd.load_recipe(tmp_path / "a.yaml", batch_size=1):
        ids = batch["input_ids"] * (batch["segment_ids"] > 0)
        torch.testing.assert_close(batch["row"], ids // 100 + 0.25 * ((ids == 4) | (ids == 5)))
        torch.testing.assert_close(batch["top"][..., 0], ids * (ids > 100))
        sources.add(int(batch["source_ids"]))
    assert sources == {0, 1, 2}


def test_sources_whose_values_have_other_shapes_are_refused():
    wide = [row | {"half": row["top"]} for row in ROWS]
    task = cd.SFT(None, 12, fields=["half"])
    sources = {
        n: cd.open_dataset(cd.SequenceReader(r), task) for n, r in [("a", ROWS), ("b", wide)]
    }
    with pytest.raises(ValueError, match=r"'half' has .* in the source 'a' and \(2,\) in 'b'"):
        cd.CombinedDataset(sources)


@pytest.mark.parametrize("name", ["teacher_logprobs", "advantage", "old_log_probs"])
def test_a_column_for_a_loss_is_not_left_behind_in_silence(name, tmp_path):
    pq.write_table(
        pa.Table.from_pylist([r | {name: r["half"]} for r in ROWS]), tmp_path / "a.parquet"
    )
    with pytest.raises(cd.ChunkDataError, match=f"'{name}' would not reach the batch"):
        load_all(tmp_path, cd.SFT(None, 12))
    for options in {"fields": [name]}, {"columns": {"signal": None}}:
        _, stats = load_all(tmp_path, cd.SFT(None, 12, **options))
        assert (stats.samples, stats.left_out, stats.changed) == (40, {}, {})


def test_metadata_raises_no_doubt():
    rows = [row | {"score": 0.5, "reward": 1, "logprobs": [0.1], "advantage": None} for row in ROWS]
    _, stats = load_all(rows, cd.SFT(None, 12))
    assert (stats.samples, stats.left_out, stats.changed) == (40, {}, {})


def test_the_commands_take_fields_and_tokenize_stores_them(tmp_path):
    write_jsonl(path := tmp_path / "a.jsonl", [row | {"advantage": 1} for row in ROWS])
    options = [f"--fields={name}" for name in [*NAMES, "advantage=sample"]] + ["--task=sft"]
    for command in "check", "inspect", "preview":
        result = run_cli(command, str(path), *options)
        assert result.code == 0 and "ignored_signal" not in result.out + result.err, result
    assert "'advantage'" in run_cli("check", path, "--task=sft").out
    task = cd.SFT(None, 8, fields=[*NAMES, "advantage"], overflow="truncate")
    cd.tokenize(path, task, tmp_path / "out", progress=False)
    batches, _ = load_all(tmp_path / "out", cd.SFT(None, 16, fields=[*NAMES, "advantage"]))
    assert sorted(check(batches[0])) == [each for row in ROWS for each in row["input_ids"][:8]]


def test_an_excluded_row_takes_its_fields_and_weights_with_it(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [row | {"weight": 0.5} for row in ROWS[:3]])
    task = cd.SFT(None, 12, fields=NAMES, weighted=True)
    batch, _ = one_batch(tmp_path, task, 1, exclude=["a.jsonl:2"])
    assert sorted(check(batch)) == ROWS[0]["input_ids"] + ROWS[2]["input_ids"]
    assert batch["num_items_in_batch"] == batch["target_weights"].sum() == 3


def test_a_source_that_is_read_once_needs_its_fields_declared():
    with pytest.raises(cd.ChunkDataError, match=r"read only once.*declare it"):
        load_all(cd.IterableReader(iter(ROWS)), cd.SFT(None, 12, fields=NAMES))
    fields = {"half": "float32", "top": "int64 [2]", "row": "int64"}
    batches, _ = load_all(cd.IterableReader(iter(ROWS[:3])), cd.SFT(None, 12, fields=fields))
    assert len(check(batches[0])) == 12


@pytest.mark.parametrize("kind", ["SFT", "Pretrain"])
def test_an_optional_field_is_found_in_other_letter_case_and_may_be_nan_as_text(kind):
    rows = [{"input_ids": [5, 6, 7], "GAIN": "2"}, {"input_ids": [8, 9], "GAIN": "NaN"}]
    options = {"add_eos": False} if kind == "Pretrain" else {}
    task = getattr(cd, kind)(None, 5, fields={"gain": "float32 optional"}, **options)
    batch = next(iter(cd.load(cd.SequenceReader(rows), task, batch_size=1, shuffle=False)))
    assert batch["gain"].tolist() == [[2, 2, 2, 0, 0]]


@pytest.mark.parametrize("task", [cd.SFT, cd.Pretrain])
def test_advantages_in_words_are_metadata_and_hide_no_signal(task):
    rows = [{"text": "a b", "advantages": each} for each in ("Cheap", ["2 doors"], "便宜", [1.5])]
    rows += [{"text": "a b", "advantages": "1e-3"}, rows[0] | {"old_logps": -1}, rows[0]]
    loader = cd.load(cd.SequenceReader(rows), task(tokenizer(), 64), batch_size=1)
    with pytest.warns(cd.ChunkDataWarning):
        list(loader)
    assert (loader.stats.samples, sum(loader.stats.left_out.values())) == (4, 3)
