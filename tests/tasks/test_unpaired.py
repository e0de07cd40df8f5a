import random

import pytest
import torch

import chunkdata as cd
from tests.support.chat import SMOL
from tests.support.conversations import (
    STOP,
    chat,
    load_all,
    one_batch,
    reference_ids,
    runs,
    segments,
    tokenizer,
)
from tests.support.data import write_jsonl
from tests.support.recipes import run_cli
from tests.support.resume import check_resize_chain, check_restore_at_every_step, plain

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
HISTORY = chat("Hi", "Hello", "Q", "A")


def answers(batch):
    rows = zip(batch["input_ids"], batch["completion_mask"], strict=True)
    return ["|".join(runs(ids, mask)).replace(STOP, "") for ids, mask in rows]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": HISTORY[:3], "completion": HISTORY[3:], "label": False},
        {"messages": HISTORY, "label": "False"},
        {
            "instruction": "Q",
            "input": "",
            "output": "A",
            "history": [["Hi", "Hello"]],
            "kto_tag": 0,
        },
        {
            "conversations": [
                {"from": who, "value": each["content"]}
                for who, each in zip(["human", "gpt"] * 2, HISTORY, strict=True)
            ],
            "kto_tag": False,
            "label": "maths",
        },
    ],
)
def test_the_last_answer_is_judged_in_each_shape(row):
    batch, stats = one_batch([row], cd.Unpaired(tokenizer(), 128), 2)
    assert segments(batch) == [reference_ids(HISTORY)[:-1]]  # with no newline after the stop token
    assert answers(batch) == ["A", ""] and not (stats.left_out or stats.changed)
    assert plain([batch["is_desirable"], batch["answer_weight"]]) == [[False, False], [1, 0]]
    assert batch["num_items_in_batch"] == 1 and "labels" not in batch


def test_a_completion_may_have_several_turns_a_pair_gives_two_rows_and_ids_serve():
    ids = tokenizer().encode(["Q A"], None).row(0).tolist()
    rows = [
        {"prompt": HISTORY[:1], "completion": HISTORY[1:], "label": True},
        {"prompt": "Q", "chosen": "Good", "rejected": "Bad"},
        {"input_ids": ids, "completion_mask": [0, 1], "label": 1},
    ]
    batch, stats = one_batch(rows, task := cd.Unpaired(tokenizer(), 128), 4)
    assert answers(batch) == ["Hello|A", "Good", "Bad", " A"] and stats.samples == 3
    assert batch["is_desirable"].tolist() == [True, True, False, True]
    items = list(cd.open_dataset(cd.SequenceReader(rows), task, shuffle=False))
    assert plain(task.collate(items)) == plain(batch)


def test_mismatched_rows_have_the_answer_before_within_seq_len_and_no_filler():
    rows = [([1], [11, 12, 13, 14]), ([2, 3, 4], [21]), ([5, 6], [31, 32])]
    rows = [
        {"input_ids": a + b, "completion_mask": [0] * len(a) + [1] * len(b), "label": True}
        for a, b in rows
    ]
    other = one_batch(rows, cd.Unpaired(None, 6), 5)[0].mismatched()
    assert segments(other) == [[1, 31, 32], [2, 3, 4, 11, 12, 13], [5, 6, 21]]
    assert torch.equal(
        other["completion_mask"], (other["input_ids"] > 10) * other["attention_mask"]
    )


@pytest.mark.parametrize(
    ("overflow", "expected", "left_out"),
    [
        ("auto", [], {"too_long": 1}),
        ("drop", [], {"too_long": 1}),
        ("truncate", ["one two"], {}),
        ("drop_oldest", ["one two three four"], {}),
    ],
)
def test_a_long_row(overflow, expected, left_out):
    long = chat("Hi", "Hello", "Q", "one two three four")
    rows = [{"messages": each, "label": True} for each in (long, HISTORY[2:], HISTORY[2:])]
    task = cd.Unpaired(tokenizer(), len(reference_ids(long)) - 4, overflow=overflow)
    batch, stats = one_batch(rows, task)
    assert [each for each in answers(batch) if each] == [*expected, "A", "A"]
    assert (stats.left_out, stats.changed.get("truncated", 0)) == (left_out, len(expected))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": HISTORY}, "does not say whether its answer is good"),
        ({"messages": HISTORY, "label": -1}, "label must be true or false"),
        ({"text": "Q A", "label": True}, "where its answer begins"),
        ({"messages": HISTORY[:3], "label": True}, "no answer to train"),
    ],
)
def test_a_row_that_cannot_be_judged_is_refused(row, message):
    with pytest.raises(cd.ChunkDataError, match=message):
        load_all([row], cd.Unpaired(tokenizer(), 128))


def numbered(count):
    return [
        {
            "input_ids": [n, 7, 8][: 2 + n % 2],
            "labels": [-100, 7, 8][: 2 + n % 2],
            "label": n % 3 > 0,
        }
        for n in range(1, count + 1)
    ]


def test_each_answer_comes_once_with_its_label_through_resumes(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", rows := numbered(20))
    (tmp_path / "a.yaml").write_text("task: {name: unpaired, seq_len: 8}\nsources: {a: a.jsonl}")

    def loader(size):
        return cd.load_recipe(tmp_path / "a.yaml", batch_size=size)

    def units(batch):
        real = batch["answer_weight"] > 0
        return zip(*plain([batch["input_ids"][real, 0], batch["is_desirable"][real]]), strict=True)

    check_restore_at_every_step(loader)
    check_resize_chain(
        loader, units, [(r["input_ids"][0], r["label"]) for r in rows], random.Random(0)
    )


def test_the_commands_take_bad_answers_too(tmp_path):
    write_jsonl(path := tmp_path / "a.jsonl", [{"messages": HISTORY, "label": False}])
    for command in (["check"], ["inspect", "-t", SMOL], ["preview", "-t", SMOL]):
        result = run_cli(*command, str(path), "--task", "unpaired")
        assert result.code == 0 and "undesirable" not in result.out + result.err, result
    assert f"+ | A{STOP}" in result.out


def test_an_excluded_answer_is_in_neither_sequence(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", numbered(3))
    batch, _ = one_batch(tmp_path, cd.Unpaired(None, 8), 3, exclude=["a.jsonl:2"])
    assert segments(batch) == segments(batch.mismatched()) == [[1, 7, 8], [3, 7, 8]]
    assert batch["num_items_in_batch"] == 2
