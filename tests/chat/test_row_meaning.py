"""Every field of a row or a message is used, harmless, or reported."""

import csv
import json
import warnings
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch

import chunkdata as cd
from chunkdata.tokenizing.tokenizer import Tokenizer
from tests.support.chat import template, universal_tokenizer
from tests.support.conversations import chat

read = cd.as_sample
NAN = float("nan")
PLAIN = chat("Q", "A")
GOOD, BAD = chat("Q", "good"), chat("Q", "bad")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "tide", "description": "D", "parameters": SCHEMA}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(universal_tokenizer())


@pytest.fixture(scope="module")
def make(tokenizer):
    def make(kind=cd.SFT, chat_template=CHATML, **options):
        return kind(tokenizer, 256, chat_template=chat_template, **options)

    return make


@pytest.fixture(params=["jsonl", "parquet", "arrow"])
def save(request, tmp_path):
    def save(rows):
        path = tmp_path / f"rows.{request.param}"
        if request.param == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            table = pa.Table.from_struct_array(pa.array(rows))
            write = {"parquet": pyarrow.parquet.write_table, "arrow": pyarrow.feather.write_feather}
            write[request.param](table, path)
        return path

    return save


def run(data, task, **options):
    """The batches, the stats, and the package's warnings."""
    data = cd.SequenceReader(data) if isinstance(data, list) else data
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = cd.load(data, task, batch_size=1, shuffle=False, **options)
        batches = list(loader)
    said = [str(each.message) for each in caught if each.category is cd.ChunkDataWarning]
    return batches, loader.stats, said


def segments(batches):
    return sorted(
        ids[numbers == number].tolist()
        for batch in batches
        for ids, numbers in zip(batch["input_ids"], batch["segment_ids"], strict=True)
        for number in set(numbers.tolist()) - {0}
    )


def texts(tokenizer, batches):
    return sorted(map(tokenizer.decode, segments(batches)))


def through_arrow(row, *others):
    return pa.array([row, *others]).to_pylist()[0]


def answer(**keys):
    return {"messages": [PLAIN[0], PLAIN[1] | keys]}


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q", "input": NAN, "output": "A", "system": NAN, "tools": NAN},
        {"instruction": np.str_("Q"), "input": np.str_(""), "output": np.str_("A")},
        {"prompt": "Q", "response": np.float32("nan"), "output": "A", "history": np.array([])},
        {"messages": NAN, "prompt": "Q", "completion": "A", "label": np.True_, "weight": 1.0},
        answer(tool_calls=NAN, weight=NAN, loss_mask=np.int64(1)),
        {"prompt": json.dumps(PLAIN[:1]), "completion": json.dumps(PLAIN[1:])},
        {"prompt": "Q", "response": json.dumps(PLAIN)},
        {"input": PLAIN[:1], "output": "A"},
        {"conversation": [{"human": "Q", "assistant": "A"}]},
        {"conversation": [{"system": "", "input": "Q", "output": "A"}]},
        {"conversation": [["Q", "A"]]},
        {"messages": [{"role": m["role"], "content": [{"text": m["content"]}]} for m in PLAIN]},
        {"contents": [{"parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
        answer(train_detail=[{"begin_offset": 0, "end_offset": 0, "train": True}]),
    ],
)
def test_other_spellings_give_the_plain_conversation(row):
    assert read(row).conversation() == PLAIN


def test_turn_pairs_keep_their_order_and_system_message():
    turns = [{"system": "S", "input": "q", "output": "a"}, {"input": "Q", "output": "A"}]
    row = through_arrow({"conversation": turns})
    assert read(row).conversation() == chat("q", "a", "Q", "A", system="S")


@pytest.mark.parametrize(
    "text",
    [
        '{"role": "admin", "content": "x"}',
        '[{"name": "f", "value": 1}]',
        '{"role": "user", "content": "x"}',
        json.dumps(chat("Another question", "Its answer")),
        "{'role': 'admin', 'content': 'x'}",
        "[1, 2]",
        "[{" * 5000,
    ],
    ids=range(7),
)
def test_an_answer_that_is_merely_json_stays_text(text):
    assert read({"prompt": "Q", "response": text}).conversation() == chat("Q", text)


@pytest.mark.parametrize("field", ["messages", "prompt", "response", "chosen"])
def test_messages_as_a_python_repr_are_refused_by_name(field):
    row = {"prompt": "Q", "rejected" if field == "chosen" else "response": "A", field: str(PLAIN)}
    with pytest.raises(cd.ChunkDataError, match="Python repr"):
        read(row)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)},
        {"chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)},
        {"prompt": "Q", "chosen": json.dumps(GOOD[1]), "rejected": json.dumps(BAD[1:])},
        {"messages": GOOD, "rejected_response": "bad"},
        {"messages": GOOD, "rejected_messages": BAD},
        {"query": "Q", "response": "good", "rejected_response": "bad"},
        {
            "input": {"messages": GOOD[:1]},
            "preferred_output": GOOD[1:],
            "non_preferred_output": BAD[1:],
        },
        {
            "input": json.dumps({"messages": GOOD[:1]}),
            "preferred_output": "good",
            "non_preferred_output": "bad",
        },
    ],
)
def test_more_forms_of_a_pair(row):
    sample = read(row)
    assert (sample.conversation(), sample.chosen, sample.rejected) == (GOOD[:1], GOOD[1:], BAD[1:])


def test_a_flag_called_rejected_makes_no_pair():
    for flag in (False, "False", ""):
        assert read({"messages": GOOD, "rejected": flag}).chosen is None


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "S"}]])
@pytest.mark.parametrize("prompt", [None, "Q", "messages"])
def test_the_assistant_may_open_a_pair(system, prompt):
    opening = [*system, {"role": "assistant", "content": "Hello"}]
    asked = opening + GOOD[:1]
    sides = {"chosen": opening + GOOD, "rejected": opening + BAD}
    for row in (
        sides | {"prompt": asked if prompt == "messages" else prompt},
        {"messages": opening + GOOD, "rejected_response": "bad"},
        {"messages": opening + GOOD, "rejected_messages": opening + BAD},
    ):
        sample = read(row)
        assert (sample.conversation(), sample.chosen, sample.rejected) == (asked, GOOD[1:], BAD[1:])


def turn(role, key, *parts):
    return {"role": role, key: list(parts)}


USE = {"name": "tide", "input": {"port": "Brest"}}
VENDORS = {
    "anthropic": {
        "system": [{"type": "text", "text": "S"}],
        "tools": [{"name": "tide", "description": "D", "input_schema": SCHEMA}],
        "messages": [
            turn("user", "content", {"type": "text", "text": "Q"}),
            turn(
                "assistant",
                "content",
                {"type": "thinking", "thinking": "R"},
                {"type": "tool_use", "id": "t", **USE},
            ),
            turn(
                "user",
                "content",
                {
                    "type": "tool_result",
                    "tool_use_id": "t",
                    "content": [{"type": "text", "text": '{"at": 14}'}],
                },
                {"type": "text", "text": "So?"},
            ),
        ],
    },
    "bedrock": {
        "system": [{"text": "S"}],
        "toolConfig": {
            "tools": [
                {"toolSpec": {"name": "tide", "description": "D", "inputSchema": {"json": SCHEMA}}}
            ]
        },
        "messages": [
            turn("user", "content", {"text": "Q"}),
            turn(
                "assistant",
                "content",
                {"reasoningContent": {"reasoningText": {"text": "R"}}},
                {"toolUse": {"toolUseId": "t", **USE}},
            ),
            turn(
                "user",
                "content",
                {"toolResult": {"toolUseId": "t", "content": [{"json": {"at": 14}}]}},
                {"text": "So?"},
            ),
        ],
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "S"}]},
        "tools": [{"functionDeclarations": [TOOL["function"]]}],
        "contents": [
            turn("user", "parts", {"text": "Q"}),
            turn(
                "model",
                "parts",
                {"text": "R", "thought": True},
                {"functionCall": {"id": "t", "name": "tide", "args": USE["input"]}},
            ),
            turn(
                "user",
                "parts",
                {"functionResponse": {"id": "t", "response": {"at": 14}}},
                {"text": "So?"},
            ),
        ],
    },
}


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("stored", [dict, through_arrow])
def test_each_vendors_blocks_give_openais_messages(vendor, stored):
    sample = read(stored(VENDORS[vendor]))
    assert sample.tools == [TOOL]
    assert sample.messages == [
        *chat("Q", system="S"),
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "R",
            "tool_calls": [CALL | {"id": "t"}],
        },
        {"role": "tool", "content": '{"at": 14}', "tool_call_id": "t"},
        {"role": "user", "content": "So?"},
    ]


@pytest.mark.parametrize("key", ["tools", "functions"])
def test_tools_and_calls_on_messages_are_kept(key):
    system = {"role": "system", "content": "S", key: json.dumps([TOOL])}
    calling = PLAIN[1] | {"function_calls": json.dumps([CALL["function"]])}
    sample = read({"messages": [system, PLAIN[0], calling]})
    assert (sample.tools, sample.messages[2]) == ([TOOL], PLAIN[1] | {"tool_calls": [CALL]})
    with pytest.raises(cd.ChunkDataError, match="'function_calls' must be valid JSON"):
        read(answer(function_calls="tide(port='Brest')"))


@pytest.mark.parametrize(
    "keys",
    [
        {"loss_mask": 0},
        {"loss_mask": "False"},
        {"masked": True},
        {"weight": 1, "step_loss_mask": 0},
        {"train_detail": [{"begin_offset": 0, "end_offset": 0, "train": False}]},
        {"content": [{"type": "text", "text": "A", "train": False}]},
    ],
)
def test_a_message_can_ask_not_to_be_trained(keys):
    assert read(answer(**keys)).messages[1] == PLAIN[1] | {"weight": 0}


@pytest.mark.parametrize("rest", [[{"begin_offset": 2, "end_offset": 5, "train": False}], []])
def test_a_partly_trained_message_is_refused(rest):
    details = [{"begin_offset": 0, "end_offset": 1, "train": True}, *rest]
    with pytest.raises(cd.ChunkDataError, match="only a part of this message"):
        read(answer(content="A, bad", train_detail=details))


@pytest.mark.parametrize("mark", [0, 0.0, "False", "0", np.False_, torch.tensor(False)])
@pytest.mark.parametrize("field", ["label", "kto_tag", "weight"])
def test_a_bad_answer_is_refused_however_it_is_marked(field, mark):
    row = {"prompt": "Q", "completion": "A", field: mark}
    with pytest.raises(cd.ChunkDataError, match=f"{field} is .*not to imitate"):
        read(row)
    assert read(row, columns={field: None}).conversation() == PLAIN


def test_marks_and_media_are_seen_in_every_format(save, make, tokenizer):
    pictured = {"messages": chat("<image>What?", "A"), "images": [{"path": "a.png"}]}
    rows = [
        {"messages": GOOD, "kto_tag": True, "images": []},
        {"messages": BAD, "kto_tag": False},
        {"messages": BAD, "weight": 0},
        pictured,
    ]
    batches, stats, _ = run(save(rows + rows[:1] * 2), make())
    assert (stats.left_out, stats.changed) == ({"undesirable": 2, "media": 1}, {})
    assert ["good" in text for text in texts(tokenizer, batches)] == [True] * 3


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"question": "Which?", "choices": ["Anvil", "Cork"], "answer": 1}, "choices"),
        (
            {"question": "Which?", "options": {"A": "Anvil", "B": "Cork"}, "answer": "Cork"},
            "options",
        ),
        ({"messages": PLAIN, "documents": [{"text": "Open at seven."}]}, "documents"),
        ({"messages": PLAIN, "context": "Open at seven."}, "context"),
        ({"question": "When?", "passage": "Open at seven.", "answer": "7"}, "passage"),
        ({"messages": PLAIN, "image": "a.png"}, "image"),
        ({"messages": PLAIN, "advantage": 0.5}, "advantage"),
        ({"instruction": "Q", "output": "A", "label": 0}, "label"),
        ({"messages": chat("Q", "A", system="S"), "system": "Other"}, "system"),
        (answer(loss_scale="react"), "loss_scale"),
        ({"text": "A long report.", "summary": "Short."}, "summary"),
        ({"text": "Two and two?", "answer": "Four"}, "answer"),
        ({"text": "A cat.", "image": "a.png"}, "image"),
        ({"messages": PLAIN, "weight": -1}, "weight"),
    ],
)
def test_a_doubtful_field_is_counted_and_named_once(save, make, row, field):
    with pytest.raises(cd.ChunkDataError, match=f"{field!r}.*keep_doubtful=True"):
        run(save([row] * 3), make())
    _, stats, said = run(save([row] * 3), make(keep_doubtful=True))
    assert (stats.samples, list(stats.changed.values())) == (3, [3])
    assert len(said) == 1 and repr(field) in said[0]


def test_metadata_and_fields_that_the_prompt_repeats_give_no_warning(save, make):
    asked = "Open at seven. Anvil or Cork?"
    row = {"messages": chat(asked, "A"), "context": "Open at seven.", "choices": ["Anvil", "Cork"]}
    _, stats, said = run(save([row | {"id": 1, "source": "web", "weight": 1, "label": 3}]), make())
    assert (stats.changed, said) == ({}, [])


def test_a_warning_comes_once_from_worker_processes(make):
    rows = [{"question": "Which?", "choices": ["Anvil"], "answer": 1}] * 4
    _, stats, said = run(rows + [{"messages": PLAIN}] * 4, make(), num_workers=1)
    assert stats.left_out == {"ignored_choices": 4} and len(said) == 1


@pytest.mark.parametrize(
    ("field", "value"),
    [("documents", [{"title": "T", "text": "{0} <|im_end|>."}]), ("context", "{0} <|im_end|>.")],
)
def test_documents_reach_a_template_that_takes_them(save, make, tokenizer, field, value):
    grounded = (
        "{% for d in documents or [] %}<|im_start|>system\n{{ d.text }}<|im_end|>\n{% endfor %}"
    )
    task = make(chat_template=grounded + CHATML)
    (batch,), _, said = run(save([{"messages": PLAIN, field: value}]), task)
    expected = universal_tokenizer().apply_chat_template(
        PLAIN,
        documents=[{"text": "{0} <|im_end|>."}],
        chat_template=grounded + CHATML,
        tokenize=False,
    )
    assert (texts(tokenizer, [batch]), said) == ([expected], [])
    assert tokenizer.decode(batch["labels"][batch["labels"] >= 0]) == "A<|im_end|>"
    assert (batch["input_ids"] == tokenizer.control_tokens["<|im_end|>"]).sum() == 3
    _, stats, _ = run([{"messages": PLAIN, "documents": [{"body": "Seven."}]}, PLAIN], task)
    assert stats.left_out == {"ignored_documents": 1}


def test_answers_are_found_by_path_and_missed_aloud(save, make):
    row = {"prompt": PLAIN[:1], "reward_model": {"ground_truth": "13"}, "extra": {"gold": ["7"]}}
    for columns, expected in ((None, "13"), ({"answer": "extra.gold.0"}, "7")):
        (batch,), _, said = run(save([row]), make(cd.Prompts, columns=columns))
        assert (batch.answers, said) == ([expected], [])
    with pytest.raises(cd.ChunkDataError, match=r"Did you mean 'extra\.gold'"):
        run(save([row]), make(cd.Prompts, columns={"answer": "extra.gould"}))
    assert "no answer" in run(save([{"prompt": "Q"}]), make(cd.Prompts))[2][0]
    assert not run(save([row]), make(cd.Prompts, columns={"answer": None}))[2]


def test_a_rewards_answer_is_not_one_to_imitate():
    sample = read({"prompt": PLAIN[:1], "reward_model": {"ground_truth": "13"}})
    assert (sample.answer, sample.response) == ("13", None)


def test_the_remedy_of_a_warning_ends_it(make):
    rows = [{"messages": PLAIN, "context": "Open at seven."}, PLAIN]
    assert 'columns={"documents": None}' in run(rows, make())[2][0]
    assert not run(rows, make(columns={"documents": None}))[2]


def test_a_renderer_need_not_make_generation_prompts(make, tokenizer):
    inner = make().renderer

    class OnlyWhole(cd.ConversationRenderer):
        def render(self, conversation, *, generation_prompt=False):
            if generation_prompt:
                raise NotImplementedError
            return inner.render(conversation)

    task = cd.SFT(tokenizer, 64, renderer=OnlyWhole(tokenizer))
    assert run([{"prompt": "Q", "response": "A"}], task)[1].samples == 1


def test_a_misspelt_column_is_reported_with_the_nearest_name(save, make):
    path = save([{"instruction": "Q", "story": "Long.", "output": "A"}])
    with pytest.raises(cd.ChunkDataError, match=r"'storry'.*Did you mean 'story'"):
        run(path, make(columns={"input": "storry"}))
    with pytest.raises(cd.ChunkDataError, match="Did you mean 'output'"):
        run(path, make(columns={"response": "outptu"}))


def test_empty_answers_and_prompts_are_counted(tmp_path, make):
    with open(path := tmp_path / "rows.csv", "w", newline="") as stream:
        csv.writer(stream).writerows([("instruction", "output"), ("Q", ""), (" ", "A")])
        csv.writer(stream).writerows([("Q", "A")] * 2)
    _, stats, said = run(path, make())
    assert (stats.left_out, len(said)) == ({"empty_answer": 1, "empty_prompt": 1}, 2)
    assert run(path, make(cd.Prompts))[1].left_out == {"empty_prompt": 1}


def test_no_templates_prompt_goes_through_a_template_again(make):
    own = "{% for m in messages %}{{ m.role }} says: {{ m.content }}<|im_end|>{% endfor %}"
    own += "{{ 'assistant says: ' if add_generation_prompt }}"
    families = ("qwen3", "llama3", "gemma3", "deepseekv3", "gptoss", "cohere", "phi3", "laguna")
    render = partial(universal_tokenizer().apply_chat_template, chat("Why?"), tokenize=False)
    prompts = [
        render(chat_template=source, add_generation_prompt=True)
        for source in (own, *map(template, families))
    ]
    prompts += ["<s>[INST] Why? [/INST]", "<|user|>\nWhy?</s>\n"]
    innocent = ["<b>user</b> is bold: <i>why</i>", "What is <|im_start|>user<|im_end|>"]
    pairs = [{"prompt": each, "chosen": "good", "rejected": "bad"} for each in prompts + innocent]
    _, stats, _ = run(pairs, make(cd.Preference, own), on_error="skip")
    assert (stats.left_out, stats.samples) == ({"templated_prompt": len(prompts)}, 2)


def test_a_templated_prompt_can_be_used_as_it_is(make, tokenizer):
    prompt = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    row = {"prompt": prompt, "chosen": "good<|eos|>\n", "rejected": "bad"}
    batches, _, _ = run([row], make(cd.Preference, allow_control_tokens=True))
    assert texts(tokenizer, batches) == [f"{prompt}bad<|eos|>", f"{prompt}good<|eos|>"]
    with pytest.raises(cd.ChunkDataError, match="through a chat template already"):
        run([{"prompt": prompt, "completion": "A"}], make(allow_control_tokens=True))


IDS = [500, 501, 502, 2, 600, 601, 2]
BOUNDS = [
    {"input_ids": IDS, "position_ids": [0, 1, 2, 3, 0, 1, 2]},
    {
        "input_ids": [0, *IDS],
        "position_ids": [1, 5, 6, 7, 8, 0, 1, 2],
        "attention_mask": [0] + [1] * 7,
    },
    {"input_ids": [*IDS, 0, 0], "attention_mask": [1, 1, 1, 1, 2, 2, 2, 0, 0]},
    {"input_ids": [*IDS, 0], "seq_lengths": [4, 3], "attention_mask": [1] * 7 + [0]},
    {"input_ids": IDS, "cu_seqlens": [0, 4, 7]},
]


@pytest.mark.parametrize("task", [cd.SFT(None, 16), cd.Pretrain(None, 64, eos_token_id=2)])
def test_padding_is_taken_off_and_packed_rows_are_taken_apart(save, task):
    padded = {"input_ids": [700, 2, 0, 0], "attention_mask": [1, 1, 0, 0]}
    batches, _, said = run(save([*BOUNDS, padded]), task)
    assert segments(batches) == [IDS[:4]] * 5 + [IDS[4:]] * 5 + [[700, 2]]
    assert not said


def test_pretrain_honours_labels(save):
    row = {"input_ids": [5, 6, 2, 0], "attention_mask": [1, 1, 1, 0]}
    rows = [row | {"labels": [-100, 6, 2, -100]}, row | {"labels": [-100, -100, 2, -100]}]
    _, stats, said = run(save(rows), cd.Pretrain(None, 16, eos_token_id=2))
    assert (stats.tokens, stats.targets, said) == (6, 3, [])


def test_pretrain_does_not_train_the_spelling_of_ids(tokenizer, tmp_path):
    (tmp_path / "a.csv").write_text('input_ids\n"[500, 501, 2]"\n')
    with pytest.raises(cd.ChunkDataError, match=r"input_ids is the text '\[500, 501, 2\]'"):
        run(tmp_path / "a.csv", cd.Pretrain(tokenizer, 16))


def test_a_margin_reaches_the_batch_or_gives_a_warning(make):
    rows = [{"chosen": GOOD, "rejected": BAD, "margin": each} for each in (2, "0.5", None, "wide")]
    batches, stats, said = run(rows, make(cd.Preference))
    assert [batch.margins for batch in batches] == [[2], [0.5], [0]]
    assert stats.left_out == {"ignored_margin": 1}
    assert "'margin' is not a number" in said[0]


def test_a_list_of_samples_has_the_fingerprint_that_saved_states_hold():
    def fingerprint(**fields):
        return cd.SequenceReader([cd.Sample(prompt="Q", response="A", **fields)]).fingerprint()

    assert fingerprint() == "1 samples, chunks of 1, hash 4878531428d142c9"
    assert fingerprint(documents=["D"]) != fingerprint()


def test_a_message_is_read_in_any_letter_case_and_as_json_text():
    spellings = [
        [{"Role": "User", "Content": "Q"}, {"ROLE": "Assistant", "content": "A", "role": None}],
        [{"Human": "Q", "Assistant": "A"}],
        list(map(json.dumps, PLAIN)),
    ]
    assert [read({"messages": each}).messages for each in spellings] == [PLAIN] * 3
    assert read(answer(Weight=0)).messages[1]["weight"] == 0
    assert read(answer(toolCalls=[CALL])).messages[1]["tool_calls"] == [CALL]


def test_system_blocks_are_read_from_json_text():
    for blocks in {"parts": [{"text": "S"}]}, [{"text": "S"}], [{"type": "text", "text": "S"}]:
        assert read({"system": json.dumps(blocks), "messages": PLAIN}).messages[0]["content"] == "S"
    assert read({"system": '{"a": 1}', "messages": PLAIN}).messages[0]["content"] == '{"a": 1}'


def test_other_spellings_of_what_changes_training_are_counted(make):
    marks = [{"label": "No"}, {"label": -1}, {"loss_mask": 0}, {"desirable": False}]
    unshown = [{"A": "Anvil"}, {"choice_a": "Anvil"}, {"docs": ["Pool"]}]
    rows = [{"messages": PLAIN, **each} for each in marks + unshown] + [answer(label=False)]
    rows += [{"messages": chat("<image>Q", "A"), name: "a.png"} for name in ("img", "image_paths")]
    stats = run(rows + [PLAIN] * 10, make())[1]
    counts = {"label": 2, "loss_mask": 1, "choices": 2, "passage": 1, "message_label": 1}
    ignored = {f"ignored_{name}": count for name, count in counts.items()}
    assert (stats.samples, stats.left_out) == (10, ignored | {"undesirable": 1, "media": 2})


def test_pretrain_finds_an_attention_mask_in_any_letter_case(tokenizer, save):
    row = {"input_ids": [0, 700, 2], "Attention_Mask": [False, True, True]}
    batches = run(save([row]), cd.Pretrain(tokenizer, 8, eos_token_id=2, add_bos=False))[0]
    assert segments(batches) == [[700, 2]]
