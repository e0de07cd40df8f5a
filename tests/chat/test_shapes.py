"""Rows as people save them become the right sample."""

import copy
import json

import numpy as np
import pyarrow as pa
import pytest
import torch

import chunkdata as cd
from tests.support.conversations import chat

read = cd.as_sample
PLAIN = chat("Q", "A")
SYSTEM = chat("Q", "A", system="S")
REASONED = [PLAIN[0], PLAIN[1] | {"reasoning_content": "R"}]


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


SHARED = sharegpt(("system", "S"), ("Human", "Q"), ("gpt", "A"))


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def answered(**message):
    """The assistant's message, as read."""
    return read({"messages": [PLAIN[0], {"role": "assistant", **message}]}).messages[1]


@pytest.mark.parametrize(
    ("row", "shape", "expected"),
    [
        ({"messages": PLAIN, "id": 3}, "messages", PLAIN),
        (PLAIN, "messages", PLAIN),
        ({"messages": json.dumps(PLAIN), "tools": ""}, "messages", PLAIN),
        ({"messages": np.array(PLAIN)}, "messages", PLAIN),
        ({"prompt": "Q", "messages": PLAIN, "answer": "42"}, "messages", PLAIN),
        ({"messages": PLAIN, "system": "S"}, "messages", SYSTEM),
        ({"messages": PLAIN[:1], "response": "A"}, "messages", PLAIN),
        ({"conversations": SHARED}, "sharegpt", SYSTEM),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, "alpaca", PLAIN),
        ({"instruction": "Q", "input": "I", "output": "A"}, "alpaca", chat("Q\n\nI", "A")),
        ({"instruction": "Q", "context": "I", "response": "A"}, "alpaca", chat("Q\n\nI", "A")),
        ({"instruction": "Q", "output": "A", "prompt": "### Q A"}, "alpaca", PLAIN),
        (
            {"instruction": "Q", "output": "A", "system": "S", "history": [["q", "a"]]},
            "alpaca",
            chat("q", "a", "Q", "A", system="S"),
        ),
        ({"prompt": "Q", "response": "A", "messages": None}, "prompt_response", PLAIN),
        ({"input": "Q", "output": "A"}, "prompt_response", PLAIN),
        ({"prompt": "", "query": "Q", "response": "", "output": "A"}, "prompt_response", PLAIN),
        ({"problem": "Q", "solution": "other", "messages": PLAIN}, "messages", PLAIN),
        ({"prompt": "Q", "reasoning": "R", "response": PLAIN[1:]}, "prompt_response", REASONED),
        ({"prompt": "Q", "completion": "A"}, "prompt_completion", PLAIN),
        ({"prompt": PLAIN[:1], "completion": PLAIN[1:]}, "prompt_completion", PLAIN),
        ({"Question": "Q", "ANSWER": "A"}, "question_answer", PLAIN),
        ({"question": "Q", "answer": 0}, "question_answer", chat("Q", "0")),
        ({"problem": "Q", "solution": "A", "answer": "4"}, "question_answer", PLAIN),
        ({"question": "Q", "reasoning": "R", "answer": "A"}, "reasoning", REASONED),
    ],
)
def test_a_shape_gives_its_conversation_and_leaves_the_row_alone(row, shape, expected):
    before = repr(row)
    sample = read(row)
    assert (sample.format, sample.conversation()) == (shape, expected)
    assert repr(row) == before
    assert read(sample) == sample


def test_text_and_metadata_are_kept():
    assert read("T") == read({"text": "T", "url": "u"}) == cd.Sample(text="T", format="text")
    sample = read({"question": "Q", "answer": [1, 2], "labels": {"topic": "sums"}})
    assert (sample.answer, sample.response, sample.labels) == ([1, 2], None, {"topic": "sums"})


def test_request_options_join_the_generation_config():
    row = {"messages": PLAIN, "generation_config": '{"thinking": false}', "tool_choice": "none"}
    assert read(row).generation_config == {"thinking": False, "tool_choice": "none"}


def test_columns_name_fields_and_win_over_other_forms():
    row = {"ask": "Q", "text": "A", "response": "no", "messages": chat("x", "y"), "kind": 1}
    sample = read(row, columns={"prompt": "ask", "response": "text", "labels": "kind"})
    assert (sample.conversation(), sample.labels) == (PLAIN, 1)
    assert read("Q", columns={"prompt": "text"}).prompt == "Q"
    with pytest.raises(ValueError, match="The meanings are messages"):
        read(row, columns={"ask": "prompt"})


def test_a_named_field_is_not_overruled_by_fields_that_were_not_named():
    alpaca = {"instruction": "Q", "input": "I", "output": "A", "text": "whole"}
    assert read(alpaca, columns={"text": "text"}) == read("whole")
    pair = {"prompt": "Q", "chosen": "good", "rejected": "bad", "gold": "A"}
    sample = read(pair, columns={"response": "gold"})
    assert (sample.conversation(), sample.chosen) == (PLAIN, None)
    with pytest.raises(cd.ChunkDataError, match="'gold' would be lost"):
        read({"messages": chat("Q", "other"), "gold": "A"}, columns={"response": "gold"})


def test_two_different_prompts_are_joined_once_they_are_named():
    row = {"instruction": "Solve.", "question": "Q", "answer": "A"}
    with pytest.raises(cd.ChunkDataError, match=r"'question' would be lost.*columns="):
        read(row)
    assert read(row, columns={"input": "question"}).conversation() == chat("Solve.\n\nQ", "A")


def test_typed_parts_become_content_reasoning_and_calls():
    parts = [
        {"type": "reasoning", "value": "R"},
        {"type": "text", "text": "a", "image_url": None},
        {"type": "text", "value": "b"},
        {"type": "tool_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
    ]
    expected = {"content": "ab", "reasoning_content": "R", "tool_calls": [call("f", x=1)]}
    assert answered(content=parts) == {"role": "assistant", **expected}


def test_media_parts_stay_parts():
    parts = [{"type": "image"}, {"type": "text", "text": "Q"}]
    assert read([{"role": "user", "content": parts}]).messages[0]["content"] == parts


def test_null_content_and_arguments_as_a_string_are_kept_whole():
    function = {"name": "f", "arguments": '{"x": "say \\"hi\\"", "y": null}'}
    message = answered(content=None, tool_calls=[{"id": "1", "function": function}])
    assert message["content"] == ""
    assert message["tool_calls"] == [call("f", x='say "hi"', y=None) | {"id": "1"}]
    assert answered(tool_calls=[call("f", y=None)])["tool_calls"] == [call("f", y=None)]


def test_a_call_keeps_arguments_under_another_name_and_the_text_beside_it():
    calls = [{"name": "f", "args": {"x": 1}}]
    expected = {"role": "assistant", "content": "Wait.", "tool_calls": [call("f", x=1)]}
    assert answered(content="Wait.", tool_calls=calls) == expected
    assert answered(role="function_call", content="Wait.", tool_calls=calls) == expected


def test_null_keys_that_arrow_adds_are_taken_out():
    def row(name, key):
        schema = {"type": "object", "properties": {key: {"type": "integer"}}}
        calls = [call(name, **{key: 1})]
        return {
            "messages": [PLAIN[0], {"role": "assistant", "content": "", "tool_calls": calls}],
            "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
        }

    rows = [row("f", "x"), row("g", "y")]
    padded = pa.Table.from_pylist(rows).to_pylist()
    assert padded != rows
    for original, sample in zip(rows, map(read, padded), strict=True):
        assert (sample.messages, sample.tools) == (original["messages"], original["tools"])


def test_sharegpt_tool_roles_become_calls_and_results():
    turns = sharegpt(
        ("human", "Q"),
        ("gpt", "Wait."),
        ("function_call", '[{"name": "f", "arguments": {"x": 1}}, {"name": "g"}]'),
        ("observation", {"ok": "é"}),
    )
    row = {"conversations": turns, "tools": '[{"name": "f", "default": null}]'}
    before = copy.deepcopy(row)
    sample = read(row)
    assert sample.messages[1:] == [
        {"role": "assistant", "content": "Wait.", "tool_calls": [call("f", x=1), call("g")]},
        {"role": "tool", "content": '{"ok": "é"}'},
    ]
    assert sample.tools == [{"type": "function", "function": {"name": "f", "default": None}}]
    assert row == before


GOOD, BAD = chat("Q", "good")[1:], chat("Q", "bad")[1:]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
        {"question": "Q", "chosen": "good", "rejected": "bad", "system": ""},
        {"prompt": PLAIN[:1], "chosen": GOOD, "rejected": BAD},
        {"chosen": chat("Q", "good"), "rejected": chat("Q", "bad")},
        {"chosen_messages": chat("Q", "good"), "rejected_messages": chat("Q", "bad")},
        {"prompt": "Q", "chosen": chat("Q", "good"), "rejected": chat("Q", "bad")},
        {"messages": chat("Q", "good"), "chosen": chat("Q", "good"), "rejected": chat("Q", "bad")},
        {"messages": chat("Q", "good"), "chosen": "good", "rejected": "bad"},
        {"conversations": sharegpt(("human", "Q")), "chosen": GOOD[0], "rejected": BAD[0]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"},
    ],
)
def test_every_form_of_a_pair_gives_one_prompt_and_two_answers(row):
    sample = read(row)
    assert sample.format == "preference"
    assert (sample.conversation(), sample.chosen, sample.rejected) == (PLAIN[:1], GOOD, BAD)


def test_an_implicit_prompt_is_split_off_at_messages_or_whole_words():
    sample = read(
        {"chosen": chat("q", "a", "Q", "It is"), "rejected": chat("q", "a", "Q", "It is 4")}
    )
    assert sample.conversation() == chat("q", "a", "Q")
    sample = read({"chosen": "The sky is blue.", "rejected": "The sky is black."})
    assert (sample.text, sample.chosen[0]["content"]) == ("The sky is", " blue.")


@pytest.mark.parametrize(
    "mask",
    [
        {"labels": [-100, -100, 7]},
        {"labels": torch.tensor([-100, -100, 7])},
        {"completion_mask": [0, 0, 1]},
        {"assistant_masks": [True, False, True], "completion_mask": np.array([0, 1, 1])},
    ],
)
def test_tokenized_rows_keep_their_mask(mask):
    sample = read({"input_ids": [5, 70_000, 7], "messages": PLAIN, **mask})
    assert (sample.format, sample.labels) == ("tokenized", None)
    assert sample.input_ids.tolist() == [5, 70_000, 7]
    assert sample.loss_mask.tolist() == [False, False, True]


def test_the_padding_of_a_tokenized_row_is_taken_off():
    sample = read({"input_ids": [5, 6, 0], "labels": [5, 6, 0], "attention_mask": [1, 1, 0]})
    assert (sample.input_ids.tolist(), sample.loss_mask.tolist()) == ([5, 6], [True, True])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"q": "Q", "a": "A"}, r"\['q', 'a'\] has no known shape.*columns="),
        (7, "named fields"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "unknown role 'narrator'"),
        ({"messages": [{"role": "user", "text": "x"}]}, "role and content"),
        ({"messages": ["Q", "A"]}, "role and content"),
        ({"messages": "Q: A"}, "valid JSON"),
        ({"messages": [{"role": "user", "content": [{"type": "smell"}]}]}, "smell"),
        ({"messages": [PLAIN[1] | {"weight": -0.5}]}, "a number from 0 up"),
        ({"messages": [PLAIN[0] | {"tool_calls": [call("f")]}]}, "must be assistant"),
        ({"conversations": sharegpt(("function_call", "f(1)"))}, "a tool call must be valid JSON"),
        ({"prompt": "Q", "response": ["A", "B"]}, "the response must be text"),
        ({"messages": PLAIN, "chosen": "yes", "rejected": "no"}, "ends with an answer"),
        ({"prompt": PLAIN, "completion": "more"}, "'completion' would be lost"),
        ({"messages": chat("q", "a"), "prompt": "Q", "response": "A"}, "'prompt' would be lost"),
        ({"messages": SYSTEM[:1], "prompt": "Q", "response": "A"}, "'prompt' would be lost"),
        ({"prompt": "Q", "input": "I", "context": "C", "output": "A"}, "'context' would be lost"),
        ({"text": "Q", "response": "A"}, "'response' would be lost"),
        ({"messages": PLAIN, "label": False}, "label is false"),
        ([{"role": "assistant", "content": None, "refusal": "No."}], "under 'refusal'"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "with": {"x": 1}}]}], "and arguments"),
        ({"chosen": "yes", "rejected": "no"}, "no prompt"),
        ({"chosen": chat("Q", "A"), "rejected": chat("P", "A")}, "do not share their prompt"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "unshifted"),
        ({"input_ids": [1, 2, 3], "completion_mask": [0, 1]}, "2 entries for 3"),
        ({"input_ids": [[1, 2], [3]]}, "flat list"),
        ({"input_ids": [1, -2]}, "between 0 and"),
        ({"input_ids": [1, 2], "seq_lengths": [1, 1]}, "packed already"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(row, cause):
    with pytest.raises(cd.ChunkDataError, match=cause):
        read(row)


def test_a_completion_marked_as_undesirable_is_not_taken_for_one_to_imitate():
    assert read({"prompt": "Q", "completion": "A", "label": True}).response == "A"
    with pytest.raises(cd.ChunkDataError, match="label is false"):
        read({"prompt": "Q", "completion": "A", "label": False})


def test_a_mistyped_response_column_does_not_fall_back_to_the_answer():
    assert read({"question": "Q", "answer": "4"}, columns={"response": "soluton"}).response is None
