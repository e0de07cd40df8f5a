"""The options that choose which messages and tokens the chat tasks train."""

import inspect
import json
import random

import pytest

import chunkdata as cd
from chunkdata.chat.jinja.renderer import JinjaRenderer
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from tests.support.chat import say, template
from tests.support.conversations import (
    STOP,
    chat,
    decode,
    load_all,
    one_batch,
    reference_ids,
    runs,
    segments,
    targets,
    tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*samples so far were dropped or cut")

QWEN3 = template("qwen3")
REASONED = say("assistant", "Four.", reasoning_content="Two and two.")
THOUGHT = "<think>\nTwo and two.\n</think>\n\nFour." + STOP
LONG = chat(*[f"Message {n}" + " and" * (n % 5) for n in range(12)], system="Be brief.")


def sft(seq_len=256, **options):
    return cd.SFT(tokenizer(), seq_len, **options)


def examples(task, row):
    tally = Tally()
    return task.encode([row], BlockContext(str, tally)), tally


def newest(messages, limit, length=lambda messages: len(reference_ids(messages))):
    """The system message and the most exchanges that fit, by trying all."""
    tails = ([messages[0], *messages[start:]] for start in range(1, len(messages), 2))
    return next((tail for tail in tails if length(tail) <= limit), None)


@pytest.mark.parametrize(
    "trailing", [chat("Thanks"), [*chat("Thanks"), say("assistant", "Bad", weight=0)]]
)
def test_trailing_messages_do_not_cost_the_last_trained_turn_its_reasoning(trailing):
    batch, stats = one_batch([[*chat("Sum?"), REASONED, *trailing]], sft(chat_template=QWEN3))
    assert targets(batch) == [THOUGHT]
    assert stats.changed == {"trailing_messages": len(trailing)}


def test_trailing_messages_stay_where_they_do_no_harm():
    row = chat("Sum?", "Four.", "Thanks")
    batch, stats = one_batch([row], sft())
    assert (segments(batch), stats.changed) == ([reference_ids(row)], {})


def test_trailing_messages_do_not_cost_a_pair_its_reasoning():
    sides = {"chosen": [REASONED, *chat("Thanks")], "rejected": [REASONED | {"content": "Five."}]}
    task = cd.Preference(tokenizer(), 256, chat_template=QWEN3)
    batch, _ = one_batch([{"prompt": chat("Sum?"), **sides}], task)
    assert runs(batch["input_ids"][0], batch["completion_mask"][0]) == [THOUGHT]


@pytest.mark.parametrize("turns", ["all", "last"])
@pytest.mark.parametrize("limit", range(20, 150, 13))
def test_drop_oldest_keeps_the_system_message_and_the_most_exchanges_that_fit(limit, turns):
    found, tally = examples(sft(limit, overflow="drop_oldest", turns=turns), LONG)
    kept = newest(LONG, limit)
    if kept is None:
        assert (found, tally.left_out) == ([], {"too_long": 1})
        return
    (row,) = (example.as_row() for example in found)
    assert row["input_ids"].tolist() == reference_ids(kept)
    answers = [message["content"] + STOP for message in kept[2::2]]
    trained = runs(row["input_ids"], row["labels"] != -100)
    assert trained == (answers if turns == "all" else answers[-1:])
    lost = len(reference_ids(LONG)) - len(reference_ids(kept))
    assert tally.changed == ({"truncated": 1, "truncated_tokens": lost} if lost else {})


def test_drop_oldest_never_parts_a_call_from_its_result():
    calls = [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]
    last = [*chat("Go"), say("assistant", "", tool_calls=calls), say("tool", "1"), LONG[2]]
    options = {"chat_template": template("qwen2_5"), "overflow": "drop_oldest"}
    ids = reference_ids([LONG[0], *last], chat_template=options["chat_template"])
    (kept,), _ = examples(sft(len(ids), **options), LONG + last)
    assert kept.ids.tolist() == ids
    assert examples(sft(len(ids) - 1, **options), LONG + last)[1].left_out == {"too_long": 1}


def test_drop_oldest_shortens_the_prompts_of_pairs_and_of_generation():
    row = {"prompt": LONG[:-1], "chosen": "Yes.", "rejected": "No, not at all."}
    answers = [[say("assistant", row[side])] for side in ("chosen", "rejected")]

    def sides(prompt):
        return [reference_ids(prompt + answer)[:-1] for answer in answers]

    for pack, limit, room in ((False, 70, max), (True, 140, sum)):
        kept = newest(LONG[:-1], limit, lambda prompt, room=room: room(map(len, sides(prompt))))
        task = cd.Preference(tokenizer(), limit, overflow="drop_oldest", pack=pack)
        batch, stats = one_batch([row], task)
        assert segments(batch) == sides(kept)
        assert stats.changed["truncated"] == 1

    def served(prompt):
        return reference_ids(prompt, add_generation_prompt=True)

    kept = newest(LONG[:-1], 70, lambda prompt: len(served(prompt)))
    batch, stats = one_batch([LONG], cd.Prompts(tokenizer(), 70, overflow="drop_oldest"))
    assert (segments(batch), batch.messages) == ([served(kept)], [kept])
    assert (batch.answers, stats.changed["truncated"]) == ([LONG[-1]["content"]], 1)


@pytest.mark.parametrize("overflow", ["truncate", "drop", "drop_oldest"])
@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
def test_each_turn_of_a_long_chat_gives_what_it_gives_alone(name, overflow):
    rng, row = random.Random(0), LONG[:1]
    for n in range(20):
        thought = {"reasoning_content": "Hmm. " * rng.choice([1, 1, 1, 90])}
        row += [*chat(f"Ask {n}" + " and" * rng.randrange(9)), say("assistant", "So.", **thought)]
    options = {"chat_template": template(name), "overflow": overflow, "keep_doubtful": True}
    found, _ = examples(sft(160, turns="each", **options), row)
    alone = sft(160, turns="last", **options)
    expected = [one for end in range(3, 42, 2) for one in examples(alone, row[:end])[0]]
    assert len(expected) > 2
    assert [(e.ids.tolist(), e.flags.tolist()) for e in found] == [
        (e.ids.tolist(), e.flags.tolist()) for e in expected
    ]


def test_turns_that_cannot_fit_are_counted_without_being_rendered(monkeypatch):
    row, rendered, original = chat(*["Go on"] * 400), [], JinjaRenderer.render_all

    def counting(self, conversations, *args, **options):
        rendered.extend(len(each.messages) for each in conversations)
        return original(self, conversations, *args, **options)

    monkeypatch.setattr(JinjaRenderer, "render_all", counting)
    found, tally = examples(sft(100, turns="each"), row)
    assert sum(rendered) < 2 * len(row)
    first, second = (len(reference_ids(row[:end])) for end in (2, 4))
    total = sum(first + turn * (second - first) for turn in range(200))
    assert tally.changed["truncated_tokens"] == total - sum(len(each.ids) for each in found)
    with pytest.raises(cd.ChunkDataError, match="seq_len is 100"):
        load_all([row], sft(100, turns="each", overflow="error"))


def test_other_roles_are_trained_whole_and_once():
    row = chat("Hi", "Hello.", "More", "No.", "Bye", system="S")
    asked = [f"\n<|im_start|>user\n{text}{STOP}" for text in ("Hi", "More", "Bye")]
    batch, _ = one_batch([row], sft(train_roles=["user"]))
    assert (segments(batch), targets(batch)) == (
        [reference_ids(row)],
        [*asked[:2], asked[2] + "\n"],
    )
    batch, _ = one_batch([row], sft(train_roles=["user", "assistant"], turns="each"))
    assert targets(batch) == [asked[0], "Hello." + STOP, asked[1], "No." + STOP]


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("qwen3", REASONED),
        ("qwen3", say("assistant", THOUGHT.removesuffix(STOP))),
        ("smollm2", say("assistant", THOUGHT.removesuffix(STOP))),
    ],
)
def test_reasoning_can_be_context_only(name, answer):
    row = [*chat("Sum?"), answer]
    batch, _ = one_batch([row], sft(chat_template=template(name), train_reasoning=False))
    assert segments(batch) == [reference_ids(row, chat_template=template(name))]
    assert targets(batch) == THOUGHT.split("Two and two.")


@pytest.mark.parametrize("kind", [cd.SFT, cd.Preference, cd.Prompts])
def test_template_variables_hold_for_the_whole_task_unless_a_row_sets_them(kind):
    source = "{{ mood }}\n" + template("smollm2")
    task = kind(tokenizer(), 256, chat_template=source, chat_template_kwargs={"mood": "calm"})
    pair = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    rows = [pair | {"generation_config": {"mood": mood}} for mood in (None, "wild")]
    batch, _ = one_batch([pair, *rows], task)
    assert [decode(ids)[:4] for ids in segments(batch)[:3]] == ["calm", "calm", "wild"]


def test_a_variable_that_the_template_does_not_read_is_named():
    with pytest.raises(ValueError, match=r"enable_thinkng.*Did you mean 'enable_thinking'"):
        sft(chat_template=QWEN3, chat_template_kwargs={"enable_thinkng": False})


def test_a_greeting_is_trained_with_no_warning():
    row = [say("assistant", "Welcome."), *chat("Hi", "Hello.")]
    batch, stats = one_batch([row], sft())
    assert (segments(batch), stats.changed) == ([reference_ids(row)], {})
    assert targets(batch) == ["Welcome." + STOP, "Hello." + STOP]


def test_a_pair_needs_the_width_of_its_longer_side():
    task = cd.Preference(tokenizer(), 256, group_by_length=True)
    rows = [{"prompt": "Q", "chosen": "a " * n, "rejected": "b " * (9 - n)} for n in (1, 4, 8)]
    built = task.build(rows, BlockContext(str, Tally()))
    widths = [batch["input_ids"].shape[1] for batch in task.batches(built, [1] * 3, 1)]
    assert task.row_widths(built).tolist() == widths
    assert len(set(widths)) > 1


@pytest.mark.parametrize(
    "option",
    [
        {"group_by_length": True},
        {"train_roles": ["user", "assistant"]},
        {"train_reasoning": False},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_an_option_is_in_the_settings_and_the_repr_only_when_it_is_set(option):
    plain, task = (sft(pack=False, chat_template=QWEN3, **each) for each in ({}, option))
    assert task.settings() == plain.settings() | option == json.loads(json.dumps(task.settings()))
    (name,) = option
    assert name in inspect.signature(cd.SFT).parameters
    assert (name in repr(task), name in repr(plain)) == (True, False)
    assert repr(plain).startswith("SFT(tokenizer=<49152 tokens") and len(repr(plain)) < 200


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (cd.SFT, {"group_by_length": True}, "pack=False"),
        (cd.Preference, {"group_by_length": True, "pack": True}, "pack=False"),
        (cd.Prompts, {"group_by_length": "yes"}, "group_by_length"),
        (cd.Prompts, {"overflow": "truncate"}, "drop_oldest"),
        (cd.SFT, {"train_roles": ["human"]}, "'user'.*not 'human'"),
        (cd.SFT, {"train_roles": []}, "train_roles"),
        (cd.SFT, {"chat_template_kwargs": {"tools": []}}, "each row decides"),
        (cd.SFT, {"chat_template_kwargs": "enable_thinking=False"}, "dict of JSON"),
    ],
)
def test_an_impossible_option_is_refused(kind, options, cause):
    with pytest.raises(ValueError, match=cause):
        kind(tokenizer(), 64, **options)
