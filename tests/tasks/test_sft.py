"""SFT's masks, packing and counts, with a real chat tokenizer and a real model."""

import copy
import pickle
import random
import re

import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from torch.utils.data import DataLoader

import chunkdata as cd
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.packing import best_fit, tight_fit
from tests.support.chat import template as stock_template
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
    tiny_model,
    tokenizer,
)
from tests.support.data import NumberTokenizer, write_jsonl
from tests.support.ranks import on_ranks
from tests.support.resume import plain

pytestmark = pytest.mark.filterwarnings("ignore:.*samples so far were dropped or cut")

TWO_TURNS = chat("Hi", "Hello.", "Sum 2 and 2", "It is 4.", system="Be brief.")
ROWS = [
    TWO_TURNS,
    chat("Colour?", "Blue, I think.", system="S"),
    chat("Count", "one two three four five six", system="S"),
]


def sft(seq_len=128, **options):
    return cd.SFT(tokenizer(), seq_len, **options)


def tokenized(length, prompt=1, first=10):
    ids = list(range(first, first + length))
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def test_ids_are_the_templates_and_only_answers_and_their_stop_tokens_are_targets():
    batch, stats = one_batch(ROWS, sft(), batch_size=2)
    assert segments(batch) == list(map(reference_ids, ROWS))
    answers = [
        each["content"] + STOP for row in ROWS for each in row if each["role"] == "assistant"
    ]
    assert targets(batch) == answers
    assert {tensor.shape for tensor in batch.values() if tensor.ndim != 1} == {(2, 128), ()}
    assert "attention_mask" not in batch
    assert batch["num_items_in_batch"] == stats.targets == (batch["labels"] != -100).sum()
    assert (stats.samples, stats.rows, stats.tokens + stats.padding) == (3, 1, 256)


def test_token_types_tell_the_roles_apart():
    batch, _ = one_batch([TWO_TURNS], sft())
    ids, types = batch["input_ids"][0], batch["token_types"][0]
    for number, text in ((0, "Be brief."), (1, "Sum 2 and 2"), (2, "It is 4.")):
        assert text in "".join(runs(ids, types == number))
    assert not types[batch["segment_ids"][0] == 0].any()


def test_unpacked_batches_are_padded_by_position_though_pad_is_the_stop_token():
    assert reference_tokenizer().pad_token == STOP
    batch, stats = one_batch(ROWS, sft(pack=False, pad_to_multiple_of=8), batch_size=4)
    lengths = [len(reference_ids(row)) for row in ROWS] + [0]
    width = -(-max(lengths) // 8) * 8
    assert batch["attention_mask"].tolist() == [[1] * n + [0] * (width - n) for n in lengths]
    assert segments(batch) == list(map(reference_ids, ROWS))
    assert targets(batch) == targets(one_batch(ROWS, sft())[0])
    assert stats.padding == 4 * width - sum(lengths)


def test_the_stop_token_is_trained_with_no_pad_token_and_another_eos():
    changed = copy.deepcopy(reference_tokenizer())
    changed.pad_token, changed.eos_token = None, "<|endoftext|>"
    batch, _ = one_batch(ROWS, cd.SFT(changed, 128, pack=False))
    assert targets(batch) == targets(one_batch(ROWS, sft())[0])


def test_bos_comes_once_if_template_and_tokenizer_both_add_it_and_never_if_neither_does():
    from tokenizers.processors import TemplateProcessing

    changed = copy.deepcopy(reference_tokenizer())
    changed.bos_token = bos = "<|endoftext|>"
    changed.backend_tokenizer.post_processor = TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, 0)]
    )
    changed.chat_template = "{{ bos_token }}" + changed.chat_template
    assert changed("a")["input_ids"][0] == 0
    rows = [TWO_TURNS, {"text": "Some text."}]
    with_bos = segments(one_batch(rows, cd.SFT(changed, 128))[0])
    without = segments(one_batch(rows, sft())[0])
    assert with_bos == [[0, *ids] for ids in without]
    assert all(0 not in ids for ids in without)


def test_the_last_turn_alone_or_each_turn_as_a_sample():
    row = [*TWO_TURNS, {"role": "user", "content": "Bye"}]
    batch, _ = one_batch([row], sft(turns="last"))
    assert (segments(batch), targets(batch)) == ([reference_ids(TWO_TURNS)], ["It is 4." + STOP])
    for pack in (True, False):
        batch, stats = one_batch([row], sft(turns="each", pack=pack), batch_size=2)
        assert segments(batch) == [reference_ids(TWO_TURNS[:3]), reference_ids(TWO_TURNS)]
        assert targets(batch) == ["Hello." + STOP, "It is 4." + STOP]
        assert stats.samples == 1


@pytest.mark.parametrize(
    "row",
    [
        [*TWO_TURNS[:2], TWO_TURNS[2] | {"weight": 0}, *TWO_TURNS[3:]],
        {"prompt": TWO_TURNS[:4], "completion": TWO_TURNS[4:]},
    ],
)
def test_turns_of_no_weight_or_in_the_prompt_are_context_only(row):
    batch, _ = one_batch([row], sft())
    assert (segments(batch), targets(batch)) == ([reference_ids(TWO_TURNS)], ["It is 4." + STOP])


def test_a_template_that_rewrites_earlier_turns_is_reported_and_each_turn_is_exact():
    row = [
        each | {"reasoning_content": "Hmm."} if each["role"] == "assistant" else each
        for each in TWO_TURNS
    ]
    template = stock_template("qwen3")
    with pytest.warns(cd.ChunkDataWarning, match='turns="all"') as caught:
        _, stats = one_batch([row, row], sft(chat_template=template, turns="all"))
    assert (len(caught), stats.changed["inexact_turns"]) == (1, 2)
    batch, stats = one_batch([row], sft(256, chat_template=template, turns="each"))
    assert ["Hmm." in text for text in targets(batch)] == [True, True]
    assert "inexact_turns" not in stats.changed


def test_a_request_option_governs_only_the_last_answer():
    template = "{{ tool_choice or 'free' }}\n" + stock_template("smollm2")
    row = {"messages": TWO_TURNS, "tool_choice": "none"}
    batch, _ = one_batch([row], sft(chat_template=template, turns="each"))
    assert [decode(ids)[:4] for ids in segments(batch)] == ["free", "none"]


def test_bare_text_is_trained_whole_and_rendered_text_needs_consent():
    assert targets(one_batch([{"text": "A b c"}], sft())[0]) == [" b c" + STOP]
    rendered = [decode(reference_ids(TWO_TURNS))]
    with pytest.raises(cd.ChunkDataError, match="allow_control_tokens=True"):
        one_batch(rendered, sft())
    (ids,) = segments(one_batch(rendered, sft(allow_control_tokens=True))[0])
    assert ids[:-1] == reference_ids(TWO_TURNS)


def test_a_tokenizer_with_no_template_serves_text_and_refuses_to_guess_a_chat_format():
    task = cd.SFT(tokenizer("openai-community/gpt2"), 16)
    assert segments(one_batch(["Hello world"], task)[0]) == [[15496, 995, 50256]]
    with pytest.raises(cd.ChunkDataError, match="template"):
        one_batch([TWO_TURNS], task)


def test_lengths_3_and_2_give_3_targets_and_large_ids_do_not_wrap():
    rows = [{"input_ids": [70_000, 70_001, 70_002]}, {"input_ids": [5, 6]}]
    batch, _ = one_batch(rows, cd.SFT(None, 8), batch_size=1)
    assert batch["labels"].tolist() == [[-100, 70_001, 70_002, -100, 6, -100, -100, -100]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0, 1, 2]]
    assert batch["num_items_in_batch"] == 3


def test_13_tokens_in_a_limit_of_10_are_cut_dropped_or_refused_and_counted():
    rows = [tokenized(13), tokenized(4, first=50)]
    batch, stats = one_batch(rows, cd.SFT(None, 10, overflow="truncate"))
    assert segments(batch) == [list(range(10, 20)), [50, 51, 52, 53]]
    assert (stats.changed, stats.left_out) == ({"truncated": 1, "truncated_tokens": 3}, {})
    batch, stats = one_batch(rows, cd.SFT(None, 10, overflow="drop"))
    assert (segments(batch), stats.left_out) == ([[50, 51, 52, 53]], {"too_long": 1})
    with pytest.raises(cd.ChunkDataError, match="13 tokens, and seq_len is 10"):
        one_batch(rows, cd.SFT(None, 10, overflow="error"))


def test_a_turn_that_does_not_fit_leaves_the_samples_other_turns():
    limit = len(reference_ids(TWO_TURNS[:3]))
    batch, stats = one_batch([TWO_TURNS], sft(limit, turns="each"))
    assert targets(batch) == ["Hello." + STOP]
    assert (stats.samples, stats.changed["truncated"], stats.left_out) == (1, 1, {})


def test_rows_left_with_no_target_are_dropped_with_a_warning_and_all_of_them_with_an_error():
    bad = [chat("word " * 100, "A"), chat("No answer"), tokenized(5, prompt=5), {"text": ""}]
    with pytest.warns(cd.ChunkDataWarning, match="no whole answer fits|no answer") as caught:
        batch, stats = one_batch([*bad, *[TWO_TURNS] * 4], sft(64))
    assert (segments(batch), len(caught)) == ([reference_ids(TWO_TURNS)] * 4, 2)
    assert stats.left_out == {"too_long": 1, "no_target": 3}
    with pytest.raises(cd.ChunkDataError, match="4 of this source's first 5 rows"):
        load_all([*bad, TWO_TURNS], sft(64))
    with pytest.raises(cd.ChunkDataError, match="Every sample was left out"):
        load_all(bad[:1], sft(64, overflow="drop"))


@pytest.mark.filterwarnings("ignore:Skipping bad samples")
@pytest.mark.parametrize("turns", ["all", "each"])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"q": "Q"}, "no known shape"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "unknown role"),
        ({"prompt": "Q", "response": None}, "no response"),
        ({"input_ids": [1, 70_000]}, "token id 70000"),
        (
            {
                "messages": [
                    *TWO_TURNS,
                    *chat("Go"),
                    {"role": "assistant", "function_call": {"name": "f", "arguments": {"x": "y"}}},
                ]
            },
            "template",
        ),
    ],
)
def test_a_bad_row_is_named_by_file_and_line_or_skipped_and_counted(row, cause, turns, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": ROWS[1]}, row])
    with pytest.raises(cd.ChunkDataError, match=f"{re.escape(str(path))}, line 2.*{cause}"):
        load_all(path, sft(turns=turns))
    (batch,), stats = load_all(path, sft(turns=turns), on_error="skip", track_origins=True)
    assert segments(batch) == [reference_ids(ROWS[1])]
    assert sum(stats.left_out.values()) == 1
    assert [origin.position for origin in batch.origins[0]] == [0]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_table_gives_its_columns_in_any_letter_case_or_by_given_names(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    write = pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table
    write(pyarrow.table({"Question": ["Q"], "My reply": ["A"], "System": ["S"]}), path)
    (batch,), _ = load_all(path, sft(columns={"response": "My reply"}))
    assert segments(batch) == [reference_ids(chat("Q", "A", system="S"))]
    write(pyarrow.table({"ask": ["Q"], "reply": ["A"]}), path)
    with pytest.raises(cd.ChunkDataError, match=r"\['ask', 'reply'\] has no known shape"):
        load_all(path, sft())


def test_rows_tokenized_ahead_of_time_give_the_same_batches():
    task = pickle.loads(pickle.dumps(sft(40, turns="each")))
    rows = [each.as_row() for each in task.encode(ROWS, BlockContext(str, Tally()))]
    later = cd.SFT(None, 40, pad_token_id=task.pad_token_id)
    assert plain(load_all(rows, later)[0]) == plain(load_all(ROWS, task)[0])
    with pytest.raises(cd.ChunkDataError, match="has no tokenizer"):
        load_all(ROWS, later)


@pytest.mark.parametrize("pack", [True, False])
def test_a_stock_data_loader_gives_the_same_batch(pack):
    task = sft(48, pack=pack)
    dataset = cd.open_dataset(cd.SequenceReader(ROWS), task, shuffle=False)
    (batch,) = DataLoader(dataset, batch_size=3, collate_fn=task.collate)
    assert plain(batch) == plain(one_batch(ROWS, task, len(batch["input_ids"]))[0])


def test_packed_conversations_mix_with_pretraining_in_one_batch():
    chats = cd.open_dataset(cd.SequenceReader(ROWS), sft())
    texts = cd.open_dataset(cd.SequenceReader(["A b c"]), cd.Pretrain(tokenizer(), 128))
    with cd.ChunkLoader(cd.CombinedDataset([chats, texts]), batch_size=2) as loader:
        (batch,) = loader
    assert {" b c" + STOP, "It is 4." + STOP} < set(targets(batch))


@pytest.mark.parametrize(("middle", "spread", "fill"), [(5.9, 0.75, 0.995), (6.3, 0.2, 0.99)])
def test_rows_are_nearly_full_and_no_conversation_is_split(middle, spread, fill):
    rng = random.Random(0)
    lengths = [min(2048, int(rng.lognormvariate(middle, spread))) for _ in range(4000)]
    batches, stats = load_all(
        [{"input_ids": torch.ones(n).int()} for n in lengths], cd.SFT(None, 2048)
    )
    assert sorted(len(ids) for batch in batches for ids in segments(batch)) == sorted(lengths)
    assert sum(lengths) / (stats.rows * 2048) >= fill


@pytest.mark.parametrize("seed", range(10))
def test_packing_places_each_sequence_once_in_no_more_rows_than_best_fit(seed):
    rng = random.Random(seed)
    for _ in range(100):
        capacity = rng.randint(1, 70)
        low, high = sorted(rng.randint(1, capacity) for _ in range(2))
        lengths = [rng.randint(low, high) for _ in range(rng.randint(0, 60))]
        rows = tight_fit(lengths, capacity)
        assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
        assert all(0 < sum(lengths[index] for index in row) <= capacity for row in rows)
        assert len(rows) <= len(best_fit(lengths, capacity))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_packed_and_unpacked_rows_give_the_loss_of_each_conversation_alone(attention):
    model = tiny_model(attention=attention)
    total = count = 0
    for row in ROWS:
        ids = torch.tensor(reference_ids(row))
        losses = torch.nn.functional.cross_entropy(
            model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
        )
        for turn in range(2, len(row), 2):
            start = len(reference_ids(row[:turn], add_generation_prompt=True))
            stop = len(reference_ids(row[: turn + 1])) - 1  # before the newline
            total, count = total + losses[start - 1 : stop - 1].sum(), count + stop - start
    for task, batch_size in ((sft(96), 2), (sft(pack=False), 4)):
        batch, _ = one_batch(ROWS, task, batch_size)
        torch.testing.assert_close(model(**batch.for_model(model)).loss, total / count)


@torch.no_grad()
def test_changing_one_conversation_leaves_its_neighbours_logits_alone():
    model = tiny_model()
    rows = [[tokenized(5, first=first), tokenized(4, first=90)] for first in (10, 20)]
    batches = [one_batch(each, cd.SFT(None, 12), 1)[0] for each in rows]
    first, second = (model(**batch.for_model(model)).logits[0] for batch in batches)
    torch.testing.assert_close(first[5:9], second[5:9])
    assert not torch.allclose(first[:5], second[:5])


@pytest.mark.parametrize("pack", [True, False])
def test_micro_batches_of_1_and_9_targets_give_the_gradient_of_one_batch(pack):
    model = tiny_model()
    rows, task = [tokenized(6, prompt=5), tokenized(10)], cd.SFT(None, 10, pack=pack)

    def gradient(batches):
        model.zero_grad()
        for batch in batches:
            model(**batch.for_model(model)).loss.backward()
        return model.lm_head.weight.grad.clone()

    whole = gradient(load_all(rows, task, 2)[0])
    torch.testing.assert_close(gradient(load_all(rows, task, 1, accumulation_steps=2)[0]), whole)
    # The third rank gets nothing but filler.
    ranks = on_ranks(3, lambda: cd.load(cd.SequenceReader(rows), task, batch_size=1), list)
    torch.testing.assert_close(sum(map(gradient, ranks)) / 3, whole)


def test_bare_text_is_refused_by_a_tokenizer_with_no_eos():
    endless = NumberTokenizer()
    endless.eos_token_id = None
    with pytest.raises(cd.ChunkDataError, match="names none"):
        list(cd.load(cd.SequenceReader(["1 2 3"]), cd.SFT(endless, 8), batch_size=1))
