"""Prompts: left padding, references, and generation that padding does not change."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import chunkdata as cd
from tests.support.conversations import (
    chat,
    decode,
    load_all,
    one_batch,
    reference_ids,
    segments,
    tiny_model,
    tokenizer,
)
from tests.support.resume import plain

pytestmark = pytest.mark.filterwarnings("ignore:.*samples so far were dropped or cut")

ROWS = [
    {"question": "Sum 2 and 2", "reasoning": "2 + 2", "answer": 4, "labels": {"topic": "sums"}},
    {"messages": chat("Hi", "Hello.", "Which colour is the sky?", "Blue.")},
    {"prompt": "Go"},
]
MESSAGES = [chat("Sum 2 and 2"), chat("Hi", "Hello.", "Which colour is the sky?"), chat("Go")]


def prompts(seq_len=128, **options):
    return cd.Prompts(tokenizer(), seq_len, **options)


def expected_ids():
    return [reference_ids(each, add_generation_prompt=True) for each in MESSAGES]


def test_generation_prompts_are_padded_on_the_left_and_keep_their_references():
    batch, _ = one_batch(ROWS, prompts(), batch_size=4)
    batch = pickle.loads(pickle.dumps(batch)).to("cpu")
    width = max(map(len, expected_ids()))
    assert segments(batch) == expected_ids()
    lengths = [*map(len, expected_ids()), 0]
    assert batch["attention_mask"].tolist() == [[0] * (width - n) + [1] * n for n in lengths]
    assert batch["prompt_weight"].tolist() == [1, 1, 1, 0]
    assert batch.answers == [4, "Blue.", None, None]
    assert batch.reasoning == ["2 + 2", None, None, None]
    assert batch.labels == [{"topic": "sums"}, None, None, None]
    assert batch.messages == [*MESSAGES, None]
    assert all(isinstance(value, torch.Tensor) for value in batch.values())


def test_the_answer_of_any_shape_stays_out_of_the_prompt():
    rows = [
        {"problem": "Go", "solution": "long", "answer": "short"},
        {"prompt": "Go", "chosen": "good", "rejected": "bad"},
        {"text": "Once upon", "answer": "a time"},
        {"input_ids": [5, 6, 7, 8, 9], "completion_mask": [0, 1, 0, 1, 1]},
    ]
    batch, _ = one_batch(rows, prompts())
    found = segments(batch)
    assert found[:2] == expected_ids()[2:] * 2
    assert (decode(found[2]), found[3]) == ("Once upon", [5, 6, 7])
    assert batch.answers == ["short", "good", "a time", None]


def test_a_prompt_is_never_cut():
    rows = [{"prompt": "word " * 100}, {"text": ""}, ROWS[2]]
    batch, stats = one_batch(rows, prompts(64, overflow="drop"))
    assert segments(batch) == expected_ids()[2:]
    assert stats.left_out == {"prompt_too_long": 1, "empty_prompt": 1}
    with pytest.raises(cd.ChunkDataError, match="seq_len is 64"):
        load_all(rows, prompts(64, overflow="error"))


def test_a_stock_data_loader_gives_the_same_batch():
    task = prompts()
    dataset = cd.open_dataset(cd.SequenceReader(ROWS), task, shuffle=False)
    (batch,) = DataLoader(dataset, batch_size=3, collate_fn=task.collate)
    expected, _ = one_batch(ROWS, task)
    assert (plain(batch), batch.answers) == (plain(expected), expected.answers)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@torch.no_grad()
def test_forward_and_generate_give_what_each_prompt_gives_alone(kind):
    model = tiny_model(kind)
    batch, _ = one_batch(ROWS, prompts(), batch_size=4)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    logits = model(**batch.for_model(model)).logits[:, -1]
    generated = model.generate(**batch.for_model(model), **options)[:, -4:]
    assert logits.isfinite().all()
    for row, ids in enumerate(expected_ids()):
        alone = torch.tensor([ids])
        torch.testing.assert_close(logits[row], model(alone).logits[0, -1], rtol=1e-3, atol=1e-3)
        assert generated[row].equal(model.generate(alone, **options)[0, -4:])
