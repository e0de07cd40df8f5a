"""Preference pairs: shared prompts, TRL's layout, and the same loss packed or not."""

import pytest
import torch
from torch.utils.data import DataLoader

import chunkdata as cd
from tests.support.chat import template as stock_template
from tests.support.conversations import (
    STOP,
    chat,
    decode,
    load_all,
    one_batch,
    reference_ids,
    runs,
    segments,
    tiny_model,
    tokenizer,
)
from tests.support.ranks import on_ranks
from tests.support.resume import plain

pytestmark = pytest.mark.filterwarnings("ignore:.*samples so far were dropped or cut")


def pair(prompt, chosen, rejected):
    return {"prompt": chat(*prompt, system="S"), "chosen": chosen, "rejected": rejected}


def preference(seq_len=128, **options):
    return cd.Preference(tokenizer(), seq_len, **options)


def items(rows, task):
    return list(cd.open_dataset(cd.SequenceReader(rows), task, shuffle=False))


def completions(batch):
    rows = zip(batch["input_ids"], batch["completion_mask"], strict=True)
    return [runs(ids, mask) for ids, mask in rows]


def prompt_ids(row):
    return reference_ids(row["prompt"], add_generation_prompt=True)


def side_ids(row, side):
    """With no newline after the stop token."""
    return reference_ids([*row["prompt"], {"role": "assistant", "content": row[side]}])[:-1]


ROWS = [
    pair(["Sum 2 and 2"], "It is 4.", "No idea, sorry about that."),
    pair(["Hi", "Hello.", "Colour?"], "Blue", "Red"),
    pair(["Go"], "Yes", "No"),
]


def test_batches_have_the_chosen_half_first_and_filler_has_no_weight():
    batch, stats = one_batch(ROWS, preference(), batch_size=4)
    sides = [side_ids(row, side) for side in ("chosen", "rejected") for row in ROWS]
    assert segments(batch) == sides
    halves = [[*([row[side] + STOP] for row in ROWS), []] for side in ("chosen", "rejected")]
    assert completions(batch) == halves[0] + halves[1]
    assert batch["input_ids"].shape == (8, max(map(len, sides)))
    assert batch["attention_mask"].sum(1).tolist() == [
        *map(len, sides[:3]),
        0,
        *map(len, sides[3:]),
        0,
    ]
    assert batch["pair_weight"].tolist() == [1, 1, 1, 0]
    assert (batch["num_items_in_batch"], stats.samples) == (3, 3)


@pytest.mark.parametrize(
    "row",
    [
        pair(["Ends in a space "], "a", "b"),
        pair(["One is a prefix"], "It is", "It is 4."),
        pair(["Equal beginnings"], "It is 4.", "It is 5."),
    ],
)
def test_both_sides_begin_with_the_generation_prompt(row):
    implicit = {side: [*row["prompt"], *chat("", row[side])[1:]] for side in ("chosen", "rejected")}
    for item in items([row, implicit], preference()):
        assert item["prompt_ids"].tolist() == prompt_ids(row)
        for side in ("chosen", "rejected"):
            ids = item[f"{side}_ids"]
            assert ids[: item["prompt_len"]].tolist() == prompt_ids(row)
            assert decode(ids[item["prompt_len"] :]) == row[side] + STOP


def test_sides_share_the_prompt_if_an_answer_begins_with_whitespace_or_alone_has_reasoning():
    reasoned = {"role": "assistant", "content": "a", "reasoning_content": "Hmm."}
    spaced = items([pair(["Q"], "\n\n  a", "b")], preference())
    thinking = items(
        [pair(["Q"], reasoned, "b")], preference(chat_template=stock_template("qwen3"))
    )
    for item in spaced + thinking:
        start = item["prompt_len"]
        assert item["chosen_ids"][:start].equal(item["rejected_ids"][:start])
        assert "Q" + STOP in decode(item["prompt_ids"])
        for mask in (item["chosen_mask"], item["rejected_mask"]):
            assert mask.tolist() == [0] * start + [1] * (len(mask) - start)
    assert "Hmm." in decode(thinking[0]["chosen_ids"][thinking[0]["prompt_len"] :])


@pytest.mark.parametrize("rejected", ["black", "42", " grey", "\n", ""])
def test_with_no_template_a_prompt_that_ends_in_a_space_is_still_shared(rejected):
    row = {"prompt": "The sky is ", "chosen": "blue", "rejected": rejected}
    (item,) = items([row], preference(renderer="plain", keep_doubtful=True))
    start = item["prompt_len"]
    assert decode(item["prompt_ids"]).rstrip() == "The sky is"
    for side in ("chosen", "rejected"):
        assert item[f"{side}_ids"][:start].equal(item["prompt_ids"])
        assert decode(item[f"{side}_ids"]) == row["prompt"] + row[side] + STOP


def test_only_the_assistant_is_scored_in_a_side_of_several_turns():
    row = {"chosen": chat("Q", "a", "And?", "b"), "rejected": chat("Q", "c")}
    batch, _ = one_batch([row], preference())
    assert completions(batch) == [["a" + STOP, "b" + STOP], ["c" + STOP]]


def test_two_bare_texts_are_scored_from_where_they_differ():
    rows = [{"chosen": "The sky is blue", "rejected": "The sky is"}]
    assert completions(one_batch(rows, preference())[0]) == [[" blue" + STOP], [STOP]]


def test_truncation_keeps_the_prompt_and_pairs_that_teach_nothing_are_counted():
    long = pair(["Q"], "a " * 50, "b")
    rows = [
        long,
        pair(["Q"], "same", "same"),
        pair(["Q"], "a " * 50 + "b", "a " * 50 + "c"),
        pair(["word " * 50], "a", "b"),
    ]
    chosen, rejected = side_ids(long, "chosen"), side_ids(long, "rejected")
    for pack, kept in ((False, 48), (True, 48 - len(rejected))):
        task = preference(48, pack=pack, overflow="truncate", keep_doubtful=True)
        batch, stats = one_batch(rows, task, 1)
        assert segments(batch) == [chosen[:kept], rejected]
        assert stats.changed == {"truncated": 1, "truncated_tokens": len(chosen) - kept}
        assert stats.left_out == {
            "equal_pair": 1,
            "equal_after_truncation": 1,
            "prompt_too_long": 1,
        }
    _, stats = one_batch([long, ROWS[2]], preference(48, overflow="drop"))
    assert stats.left_out == {"too_long": 1}
    with pytest.raises(cd.ChunkDataError, match="seq_len is 48"):
        load_all([long], preference(48, overflow="error"))


def test_a_row_that_is_no_pair_is_refused():
    with pytest.raises(cd.ChunkDataError, match=r'not a pair.*columns=\{"chosen"'):
        load_all([{"prompt": "Q", "chosen": "A"}], preference())


@pytest.mark.parametrize("pack", [True, False])
def test_a_stock_data_loader_gives_the_same_batch(pack):
    task = preference(pack=pack)
    dataset = cd.open_dataset(cd.SequenceReader(ROWS), task, shuffle=False)
    (batch,) = DataLoader(dataset, batch_size=3, collate_fn=task.collate)
    assert plain(batch) == plain(one_batch(ROWS, task, 2 if pack else 3)[0])


def log_probabilities(logits, ids):
    return -torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none")


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("ranks", [1, 4])
@torch.no_grad()
def test_the_dpo_loss_is_that_of_each_side_alone(pack, ranks):
    model = tiny_model()

    def alone(row, side):
        ids = torch.tensor([side_ids(row, side)])
        return log_probabilities(model(ids).logits, ids)[0, len(prompt_ids(row)) - 1 :].sum()

    def dpo(chosen, rejected):
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected))

    def loss(batch):
        logits = model(**batch.for_model(model)).logits
        sums = batch.to("cpu").sum_per_side(log_probabilities(logits, batch["input_ids"]))
        return (dpo(*sums) * batch["pair_weight"]).sum() / batch["num_items_in_batch"]

    expected = sum(dpo(alone(row, "chosen"), alone(row, "rejected")) for row in ROWS) / len(ROWS)
    task, batch_size = preference(pack=pack), 3 if ranks == 1 else 1
    reader = cd.SequenceReader(ROWS, chunk_size=3)
    batches = on_ranks(ranks, lambda: cd.load(reader, task, batch_size=batch_size), list)
    assert not pack or max(int(batch["segment_ids"].max()) for (batch,) in batches) >= 4
    found = sum(loss(batch) for (batch,) in batches) / ranks
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
