"""SFT's short cut for plain chats gives what the way of all other rows gives."""

import random

import pytest

import chunkdata as cd
from chunkdata.chat.jinja.layouts import Layouts
from chunkdata.chat.jinja.renderer import JinjaRenderer
from chunkdata.readers.origins import Origin
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from tests.support.chat import say, stock_renderer
from tests.support.conversations import chat, reference_ids, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:This chat template rewrites")

EDGES = ["", "", "", "", " ", "\n", "\n\n", " \t", "\r\n"]
ODD_TEXTS = ["", " ", "\u00a0a", "a\x0c", "<think>a</think>b", "<|im_end|>", "{0}", "so " * 200]
ODD_FIELDS = [{"system": "S"}, {"tools": None}, {"id": 3}, {"label": False}, {"weight": 0.5}]


def random_row(rng):
    def text():
        core = rng.choice(ODD_TEXTS) if rng.random() < 0.06 else f"Text {rng.randrange(99)} é"
        return rng.choice(EDGES) + core + rng.choice(EDGES)

    messages = chat(*(text() for _ in range(rng.choice([2, 2, 3, 4, 4]))))
    if rng.random() < 0.2:
        messages.insert(0, say("system", text()))
    if rng.random() < 0.1:
        rng.choice(messages).update(rng.choice([{"weight": 0}, {"role": "who"}, {"role": []}]))
    if rng.random() < 0.2:
        names = {"user": "human", "assistant": "gpt"}
        turns = [{"from": names.get(str(m["role"])), "value": m["content"]} for m in messages]
        return {"conversations": turns}
    return {"messages": messages} | (rng.choice(ODD_FIELDS) if rng.random() < 0.2 else {})


def outcome(task, rows):
    context = BlockContext(lambda index: Origin("rows", "row", index), Tally(), "skip")
    examples = task.encode(rows, context)
    return [(e.sample, e.part, e.ids.tolist(), e.flags.tolist()) for e in examples], context.tally


@pytest.mark.parametrize("name", ["smollm2", "llama3", "qwen3", "gemma4_v10", "mistral_v3"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"turns": "last", "train_roles": ["user", "assistant"], "overflow": "drop"},
        {"train_roles": ["system"], "overflow": "error"},
        {"train_reasoning": False, "overflow": "drop_oldest"},
    ],
    ids=["default", "last", "system", "oldest"],
)
def test_examples_and_counts_are_those_of_the_general_way(name, options, monkeypatch):
    rng, renderer = random.Random(name), stock_renderer(name)
    rows = [random_row(rng) for _ in range(60)]
    task = cd.SFT(renderer.tokenizer, 100, renderer=renderer, **options)
    found = outcome(task, rows)
    monkeypatch.setattr(Layouts, "lay_out_plain", lambda *_: None)
    assert found == outcome(task, rows)
    assert found[0] or found[1].left_out


def test_untidy_plain_chats_take_the_short_cut_and_get_transformers_ids(monkeypatch):
    chats = [chat(f" Ask {n}\n", "So. \n", "\nAnd?", "No.")[: 2 + n % 2 * 2] for n in range(9)]
    monkeypatch.setattr(JinjaRenderer, "render_all", None)
    examples, tally = outcome(cd.SFT(tokenizer(), 256), [{"messages": each} for each in chats])
    assert [ids for _, _, ids, _ in examples] == list(map(reference_ids, chats))
    assert not tally


def test_a_lone_surrogate_in_a_plain_chat_is_counted_once():
    examples, tally = outcome(cd.SFT(tokenizer(), 256), [{"messages": chat("a\ud800", "b")}])
    assert [ids for _, _, ids, _ in examples] == [reference_ids(chat("a\ufffd", "b"))]
    assert tally.changed == {"lone_surrogate": 1}
