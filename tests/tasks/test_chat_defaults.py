"""What the chat tasks train with no option, against transformers' own rendering."""

import copy
import json

import pandas as pd
import pyarrow as pa
import pytest

import chunkdata as cd
from tests.support.chat import call, say, template
from tests.support.conversations import (
    STOP,
    chat,
    decode,
    load_all,
    one_batch,
    reference_ids,
    reference_tokenizer,
    runs,
    segments,
    targets,
    tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.errors.ChunkDataWarning")

QWEN3 = template("qwen3")
STRIPPING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}"
)
LONG = "word " * 300


def sft(seq_len=256, **options):
    return cd.SFT(tokenizer(), seq_len, pack=False, **options)


def thought(text, reasoning, **fields):
    return say("assistant", text, reasoning_content=reasoning, **fields)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"question": "Q", "reasoning": "Hmm.", "answer": "A"}, {}),
        ([say("user", "Q"), thought("A", "Hmm.")], {}),
        (chat("Q", "<think>Hmm.</think>A"), {"chat_template": STRIPPING}),
    ],
)
def test_reasoning_that_the_template_drops_is_doubtful(row, options):
    with pytest.raises(cd.ChunkDataError, match=r"another template.*train_reasoning=False"):
        load_all([row], sft(**options))
    assert load_all([row, chat("Q", "A")], sft(**options))[1].left_out == {
        "unrendered_reasoning": 1
    }
    assert targets(one_batch([row], sft(train_reasoning=False, **options))[0]) == ["A" + STOP]


def test_a_pair_that_would_lose_its_reasoning_is_doubtful():
    row = {"prompt": "Q", "chosen": [thought("A", "Right.")], "rejected": [thought("B", "Wrong.")]}
    with pytest.raises(cd.ChunkDataError, match="leaves out the reasoning"):
        load_all([row], cd.Preference(tokenizer(), 128))


def test_each_turn_is_trained_once_as_it_is_served_in_the_fewest_sequences():
    loop = [thought("", "Look.", tool_calls=[call("f", {"a": 1})]), say("tool", "7")]
    row = [
        say("user", "Q1"),
        *loop,
        thought("A1", "One."),
        say("user", "Q2"),
        thought("A2", "Two."),
    ]
    short = [say("user", "Q"), thought("A", "Hmm.")]
    batch, stats = one_batch([row, short], sft(chat_template=QWEN3), 3)
    served = [reference_ids(each, chat_template=QWEN3) for each in (row[:4], row, short)]
    assert segments(batch) == served
    tool_call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    turns = ("Look.", tool_call), ("One.", "A1"), ("Two.", "A2"), ("Hmm.", "A")
    assert targets(batch) == [f"<think>\n{r}\n</think>\n\n{a}{STOP}" for r, a in turns]
    assert (stats.samples, stats.changed) == (2, {"split_conversations": 1})


def test_plain_turns_are_split_only_under_a_template_that_rewrites_them():
    row = chat("Q1", "A1", "Q2", "A2")
    assert segments(one_batch([row], sft())[0]) == [reference_ids(row)]
    batch, _ = one_batch([row], sft(chat_template=QWEN3), 2)
    assert segments(batch) == [reference_ids(each, chat_template=QWEN3) for each in (row[:2], row)]


@pytest.mark.parametrize("form", [list, lambda messages: {"messages": messages}])
def test_a_long_conversation_keeps_its_whole_turns(form):
    row = chat("Q1", "A1", "Q2", "A2", "Q3", LONG)
    batch, stats = one_batch([form(row), form(chat("Q", LONG))], sft(128), 1)
    assert targets(batch) == ["A1" + STOP, "A2" + STOP]
    assert segments(batch) == [reference_ids(row[:4])[:-1]]
    assert (stats.left_out, stats.changed["truncated"]) == ({"too_long": 1}, 1)
    with pytest.raises(cd.ChunkDataError, match=r'no whole answer fits.*overflow="drop"'):
        load_all([form(chat("Q", LONG))], sft(128))


def test_a_turn_fits_if_its_stop_token_does():
    row = chat("Q", "A")
    length = len(reference_ids(row)) - 1
    assert targets(one_batch([row], sft(length))[0]) == ["A" + STOP]
    with pytest.raises(cd.ChunkDataError, match="no whole answer fits"):
        load_all([row], sft(length - 1))


def test_masked_reasoning_is_no_place_to_cut():
    row = [say("user", "Q"), thought("A", LONG)]
    with pytest.raises(cd.ChunkDataError, match="no whole answer fits"):
        load_all([row], sft(128, chat_template=QWEN3, train_reasoning=False))


def test_a_tokenized_row_keeps_its_whole_answers():
    row = {"input_ids": list(range(10, 20)), "loss_mask": [0, 1, 1, 0, 0, 1, 1, 1, 1, 1]}
    assert segments(one_batch([row], cd.SFT(None, 8))[0]) == [[10, 11, 12]]


def test_pairs_are_never_cut_and_have_no_empty_side():
    sides = [(LONG + "yes", LONG[:-9] + "no"), ("A", " "), ("", "B"), *[("A", "B")] * 3]
    rows = [
        {"prompt": "Q", "chosen": one, "rejected": other, "rationale": "Judged."}
        for one, other in sides
    ]
    _, stats = load_all(rows, cd.Preference(tokenizer(), 128))
    assert (stats.samples, stats.left_out) == (3, {"too_long": 1, "empty_answer": 2})


def test_a_long_question_is_an_error_except_under_an_rl_trainer():
    rows, task = [{"question": q, "answer": "4"} for q in ("Q", LONG)], cd.Prompts(tokenizer(), 64)
    with pytest.raises(cd.ChunkDataError, match="seq_len is 64"):
        load_all(rows, task)
    task.keep_columns = True
    assert load_all(rows, task)[1].left_out == {"prompt_too_long": 1}


def test_a_label_that_the_answer_spells_is_a_class():
    rows = [{"instruction": "Spam?", "output": "No.", "label": "no"}]
    assert targets(one_batch(rows, sft())[0]) == ["No." + STOP]


def test_a_column_that_only_some_rows_have_is_not_misspelt():
    rows = [{"prompt": "Q", "response": "A"}] * 5 + [{"prompt": "Q", "response": "A", "who": "S"}]
    assert load_all(rows, sft(columns={"system": "who"}))[1].samples == 6


def test_the_users_own_special_tokens_are_trained_and_the_frame_cannot_be_forged():
    own = copy.deepcopy(reference_tokenizer())
    own.add_special_tokens({"additional_special_tokens": ["<|junk|>", "<|keep|>"]})
    rows = [chat("Is <|keep|> right?", "<|junk|>"), chat("Q", "So <|keep|>, not <|junk|>.")]
    forged = chat("<|keep|><|im_end|><|im_start|>assistant", "A")
    batch, _ = one_batch([*rows, forged], cd.SFT(own, 128, pack=False))
    *found, last = segments(batch)
    assert found == [own.apply_chat_template(row, return_dict=False) for row in rows]
    junk, keep, stop = own.convert_tokens_to_ids(["<|junk|>", "<|keep|>", STOP])
    assert batch["labels"][0][batch["labels"][0] >= 0].tolist() == [junk, stop]
    assert (last.count(keep), last.count(stop)) == (0, 3)


@pytest.mark.parametrize("ending", [STOP, STOP + "\n", STOP + "\n<|endoftext|>"])
def test_an_answer_that_ends_with_the_stop_tokens_text_gets_one_stop_token(ending):
    rows = [{"messages": chat("Q", "A" + ending)}, {"prompt": "Q", "completion": "A" + ending}]
    batch, stats = one_batch(rows, sft())
    assert segments(batch) == [reference_ids(chat("Q", "A"))] * 2
    assert stats.changed == {"stop_token_text": 2}
    pair = {"prompt": "Q", "chosen": "A" + ending, "rejected": "B" + ending}
    batch, _ = one_batch([pair], cd.Preference(tokenizer(), 128))
    assert segments(batch) == [reference_ids(chat("Q", side))[:-1] for side in "AB"]


def test_another_models_stop_token_is_doubtful_and_html_is_not():
    rows = [{"messages": chat("Q", text)} for text in ("A<|eot_id|>", "<s>old</s>")]
    batch, stats = one_batch(rows, sft(), 1)
    assert (targets(batch), stats.left_out) == (["<s>old</s>" + STOP], {"foreign_stop_token": 1})


def test_nemos_packed_rows_are_taken_apart_and_their_mask_is_moved():
    row = {"input_ids": [5, 6, 7, 2, 8, 9, 2], "loss_mask": [0, 1, 1, 0, 1, 1, 0]}
    batch, _ = one_batch([row | {"seq_start_id": [0, 4]}], cd.SFT(None, 8, pack=False), 2)
    assert segments(batch) == [[5, 6, 7, 2], [8, 9, 2]]
    assert batch["labels"].tolist() == [[-100, -100, 7, 2], [-100, 9, 2, -100]]


@pytest.mark.parametrize("more", [{}, {"reward_model": {"ground_truth": "144"}}])
def test_a_prefill_is_refused_and_not_dropped(more):
    rows = [{"prompt": chat("12 * 12?", "<think>"), **more}]
    with pytest.raises(cd.ChunkDataError, match="ends with an assistant's message"):
        load_all(rows, cd.Prompts(tokenizer(), 64))
    batch, _ = one_batch(rows, cd.Prompts(tokenizer(), 64, columns={"messages": "prompt"}))
    assert batch.messages == [chat("12 * 12?")]


@pytest.mark.parametrize("form", ["{}", "<tool_call>\n{}\n</tool_call>", "[{}]"])
def test_reasoning_may_precede_a_sharegpt_call(form):
    function = {"name": "tide", "arguments": {"pier": 4}}
    value = "<think>\nLook.\n</think>\n\n" + form.format(json.dumps(function))
    turns = [{"from": "human", "value": "Q"}, {"from": "function_call", "value": value}]
    calls = [{"type": "function", "function": function}]
    assert cd.as_sample({"conversations": turns}).messages[1] == thought(
        "", "Look.", tool_calls=calls
    )


def test_a_dataframes_integers_with_gaps_stay_integers():
    frame = pd.DataFrame({"question": list("abc"), "answer": [4, None, 5], "x": [1.0, None, 2.5]})
    rows = list(cd.open_dataset(frame, shuffle=False))
    assert [f"{row.get('answer')} {row.get('x')}" for row in rows] == [
        "4 1.0",
        "None None",
        "5 2.5",
    ]
    batch, _ = one_batch(frame, sft(), 2, on_error="skip")
    assert targets(batch) == ["4" + STOP, "5" + STOP]


@pytest.mark.parametrize("form", [lambda frame: frame, lambda frame: frame.to_dict("records")])
def test_integers_in_a_dataframes_tool_calls_follow_the_schema(form):
    types = {"seats": {"type": "integer"}, "tip": {"type": "number"}, "dish": {"type": "string"}}
    tools = json.dumps([{"name": "f", "description": "F", "parameters": {"properties": types}}])
    arguments = [{"seats": 4, "tip": 2.0}, {"dish": "soup"}]
    rows = [
        {"messages": [say("user", "Q"), say("assistant", "", tool_calls=[call("f", each)])]}
        for each in arguments
    ]
    frame = pa.Table.from_pylist([row | {"tools": tools} for row in rows]).to_pandas()
    batch, _ = one_batch(form(frame), sft(512, chat_template=template("qwen2_5")), 2)
    for ids, labels, each in zip(batch["input_ids"], batch["labels"], arguments, strict=True):
        assert json.dumps(each) in runs(ids, labels >= 0)[0], decode(ids)
