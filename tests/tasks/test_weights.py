"""The oracle for a loss is each conversation by itself, with weights that the test lays out."""

from copy import deepcopy
from itertools import groupby

import pytest
import torch
from torch.nn.functional import cross_entropy

import chunkdata as cd
from tests.integrations.training import make_model
from tests.support.chat import stock_renderer
from tests.support.conversations import STOP, chat, decode, load_all, one_batch, tokenizer
from tests.support.data import write_jsonl
from tests.support.recipes import run_cli
from tests.support.resume import check_restore_at_every_step, run_epoch

pytestmark = pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")

WEIGHTS = "target_weights"
ROWS = [
    {"input_ids": list(range(10 * n, 10 * n + 3 + n % 5)), "weight": [0.001, 1, 2.5][n % 3]}
    for n in range(1, 18)
]


def tiny_experts(family="Mixtral"):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 200}
    heads = {"num_key_value_heads": 2, "num_local_experts": 4, "output_router_logits": True}
    if family == "Mixtral":
        own = {"num_attention_heads": 2, "router_aux_loss_coef": 0.5}
    else:
        own = {"kv_channels": 4, "aux_loss_coef": 0.5}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, **own)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def weighed_texts(batch, decode=decode):
    pairs = zip(
        *(batch[k].flatten().tolist() for k in ("input_ids", "target_weights")), strict=True
    )
    runs = groupby(pairs, lambda pair: pair[1])
    return sorted((decode([each for each, _ in run]), weight) for weight, run in runs if weight)


def with_weights(*weights, key="weight"):
    messages = chat(*(text for n in range(len(weights)) for text in (f"Q{n}", f"A{n}")))
    for message, weight in zip(messages[1::2], weights, strict=True):
        message[key] = weight
    return messages


@pytest.mark.parametrize("options", [{}, {"turns": "each"}, {"pack": False}], ids=str)
def test_a_rows_weight_and_its_messages_are_multiplied(options):
    rows = [
        {"messages": with_weights(0.5, 0, 1), "sample_weight": "0.25"},
        {"messages": with_weights("3", key="loss_scale")},
        {"messages": chat("Q", "plain")},
        {"text": "Bare text", "weight": 2},
    ]
    batch, _ = one_batch(rows, cd.SFT(tokenizer(), 128, weighted=True, **options))
    expected = [("A0", 0.125), ("A0", 3), ("A2", 0.25), ("are text", 2), ("plain", 1)]
    assert weighed_texts(batch) == [(text + STOP, weight) for text, weight in expected]
    assert batch["num_items_in_batch"] == batch["target_weights"].sum()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "given",
    [{"weight": 1, "sample_weight": 0.5}, {"loss_weights": [1, 1], "token_weights": [1, 2]}],
    ids=str,
)
def test_a_second_weight_is_not_passed_over(given, weighted):
    with pytest.raises(cd.ChunkDataError, match="two weights"):
        load_all([{"input_ids": [1, 2], **given}], cd.SFT(None, 4, weighted=weighted))


def test_prompts_that_are_graded_may_have_weights_and_those_that_are_trained_may_not():
    rows, task = [{"messages": with_weights(0.5), "weight": 2}], cd.Prompts(tokenizer(), 128)
    assert load_all(rows, task)[1].samples == 1
    task.keep_columns = True
    with pytest.raises(cd.ChunkDataError, match="cannot weigh"):
        load_all(rows, task)


def test_a_task_of_the_users_takes_its_sequences_weights_or_else_its_samples():
    class Weighing(cd.TokenTask, weighted=True):
        seq_len, weighted, fields = 4, "by length", ("title", "body")

        def encode(self, sample):
            yield {"input_ids": [5, 6, 7]} | sample.get("own", {})

    class Heir(Weighing, fields={"n": "int64 optional"}):
        pass

    for row, expected in [
        ({"Sample_Weight": 2, "loss_weights": [1, 1, 0.5]}, [0, 2, 1, 0]),
        ({"sample_weight": 2, "own": {"weight": [1, 3, 4]}}, [0, 3, 4, 0]),
    ]:
        batch, _ = one_batch([row | {"n": 7}], Heir())
        assert batch["target_weights"].tolist() == [expected] and batch["n"][0, 0] == 7


def test_a_conversation_that_the_template_splits_keeps_each_turns_weight():
    renderer, messages = stock_renderer("qwen3"), with_weights(0.5, 2, 4)
    for message in messages[1::2]:
        message["reasoning_content"] = "Hm"
    task = cd.SFT(renderer.tokenizer, 256, renderer=renderer, weighted=True)
    batch, stats = one_batch([{"messages": messages}], task)
    assert stats.changed["split_conversations"] == 1
    found = weighed_texts(batch, renderer.tokenizer.decode)
    assert [(text.split()[-1][:2], w) for text, w in found] == [("A0", 0.5), ("A1", 2), ("A2", 4)]


def test_tokenize_keeps_the_weights_and_a_task_without_them_refuses_its_output(tmp_path):
    rows = [{"messages": with_weights(0.5, 2)}, {"messages": chat("Q", "plain")}]
    task = cd.SFT(tokenizer(), 128, weighted=True)
    cd.tokenize(cd.SequenceReader(rows), task, tmp_path, progress=False)
    assert weighed_texts(one_batch(tmp_path, task, 2)[0]) == weighed_texts(one_batch(rows, task)[0])
    with pytest.raises(cd.ChunkDataError, match=r"'target_weights' weighs.*weighted=True"):
        load_all(tmp_path, cd.SFT(None, 128))


@pytest.mark.parametrize("options", [{}, {"keep_doubtful": True}], ids=str)
@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        (cd.SFT, {"messages": chat("Q", "A"), "weight": 0.5}, "pass weighted=True"),
        (cd.SFT, {"messages": with_weights(2)}, "a message has the weight 2.0"),
        (cd.SFT, {"input_ids": [1, 2], "loss_weights": [1, 0.5]}, "'loss_weights' weighs"),
        (cd.SFT, cd.Sample(prompt="Q", response="A", weight=0.5), "pass weighted=True"),
        (cd.Preference, {"prompt": "Q", "chosen": "A", "rejected": "B", "weight": 2}, "cannot"),
        (cd.Unpaired, {"messages": with_weights(0.5), "label": True}, "cannot weigh"),
    ],
)
def test_one_weight_that_would_be_ignored_is_an_error(task, row, message, options):
    plain = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    with pytest.raises(cd.ChunkDataError, match=message):
        load_all([plain] * 5 + [row], task(tokenizer(), 128, **options))


def test_check_needs_no_tokenizer_to_know_of_weights(tmp_path):
    write_jsonl(path := tmp_path / "a.jsonl", [{"messages": with_weights(0.5), "advantage": 1}])
    assert "pass --weighted" in run_cli("check", path).out
    result = run_cli("check", path, "--weighted", "--fields", "advantage")
    assert result.code == 0 and "weight" not in result.out and "advantage" not in result.out


def test_weights_that_change_nothing_or_that_are_the_users_need_no_option():
    row = {"input_ids": [1, 2, 3], "labels": [-100, -100, 3], "loss_weights": [0, 0, 1.0]}
    assert "labels" in one_batch([row | {"weight": 1.0}], cd.SFT(None, 4))[0]
    batch, _ = one_batch([row | {"weight": -2.0}], cd.SFT(None, 4, fields=["weight"]))
    assert batch["weight"].tolist() == [[-2, -2, -2, 0]] and "labels" in batch


@pytest.mark.parametrize("weights", [[1, -1], [1, float("inf")], [1]])
def test_bad_weights_of_tokens_are_refused(weights):
    with pytest.raises(cd.ChunkDataError, match="loss_weights"):
        load_all([{"input_ids": [1, 2], "loss_weights": weights}], cd.SFT(None, 4, weighted=True))


def plain_loss(model, batches):
    names = {int(each) // 10 for batch in batches for each in batch["input_ids"].flatten()} - {0}
    total = weight = 0
    for row in (ROWS[name - 1] for name in names):
        ids = torch.tensor(row["input_ids"])
        losses = cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="sum")
        total, weight = total + row["weight"] * losses, weight + row["weight"] * (len(ids) - 1)
    return total / weight


def mixture(size, accumulation=2):
    """The first source knows nothing of weights."""
    plain = [{"input_ids": row["input_ids"]} for row in ROWS if row["weight"] == 1]
    weighed = [row for row in ROWS if row["weight"] != 1]
    sources = {
        "plain": cd.open_dataset(cd.SequenceReader(plain), cd.SFT(None, 8)),
        "weighed": cd.open_dataset(cd.SequenceReader(weighed), cd.SFT(None, 8, weighted=True)),
    }
    return cd.ChunkLoader(cd.CombinedDataset(sources), size, accumulation_steps=accumulation)


@pytest.mark.parametrize(("ranks", "accumulation"), [(1, 1), (3, 2)])
@torch.no_grad()
def test_ranks_and_accumulation_add_up_to_the_weighted_mean(ranks, accumulation):
    model, (by_rank, _) = make_model(), run_epoch(lambda n: mixture(n, accumulation), ranks, 1)
    for first in range(0, len(by_rank[0]), accumulation):
        step = [batch for own in by_rank for batch in own[first : first + accumulation]]
        found = sum(batch.weighted_loss(model) for batch in step) / ranks
        torch.testing.assert_close(found, plain_loss(model, step))


@pytest.mark.parametrize("options", [{}, {"stride": 5}, {"packing": "best_fit"}], ids=str)
def test_pretraining_divides_by_the_weights_of_a_whole_step(options):
    """Each id tells its row, and with no EOS each target has its row's weight."""
    task = cd.Pretrain(None, 8, add_eos=False, weighted=True, **options)

    def loader(size):
        return cd.load(cd.SequenceReader(ROWS), task, batch_size=size, accumulation_steps=2)

    model, (by_rank, _) = make_model(), run_epoch(loader, 3, 1)
    for first in range(0, len(by_rank[0]), 2):
        step = [batch for own in by_rank for batch in own[first : first + 2]]
        total = weight = 0
        for batch in step:
            ids, segments, given = (batch[k][0] for k in ("input_ids", "segment_ids", WEIGHTS))
            for own in (segments == n for n in range(1, int(segments.max()) + 1)):
                logits, is_target = model(input_ids=ids[own][None]).logits[0], given[own][1:] > 0
                losses = cross_entropy(logits[:-1], ids[own][1:], reduction="none")[is_target]
                factor = ROWS[ids[own][0] // 10 - 1]["weight"]
                total, weight = total + factor * losses.sum(), weight + factor * len(losses)
        found = sum(batch.weighted_loss(model) for batch in step) / 3
        torch.testing.assert_close(found, total / weight)


@pytest.mark.parametrize("family", ["Mixtral", "JetMoe"])
def test_equal_weights_give_the_models_own_loss_with_that_of_its_router(family):
    model, rows = tiny_experts(family), [{"input_ids": [5, 6, 7, 8], "weight": 0.25}]
    own = model(input_ids=(ids := torch.tensor([rows[0]["input_ids"]])), labels=ids)
    batch, _ = one_batch(rows, cd.SFT(None, 4, weighted=True, pack=False))
    assert own.aux_loss > 0.1
    torch.testing.assert_close(batch.weighted_loss(model), own.loss)


def test_a_resume_inside_an_optimizer_step_keeps_its_normalizer():
    check_restore_at_every_step(mixture, batch_size=1)


@pytest.mark.parametrize("pack", [True, False])
def test_a_loss_that_cannot_weigh_is_refused_whatever_rows_the_batch_has(pack):
    model, task = make_model(), cd.SFT(None, 8, weighted=True, pack=pack)
    rows = [{"input_ids": [5, 6, 7]}]
    collated = task.collate(list(cd.open_dataset(cd.SequenceReader(rows), task)))
    for batch in one_batch(rows, task)[0].to("cpu"), deepcopy(collated):
        for call in (lambda: model(**batch)), (lambda: batch.for_model(model)):  # noqa: B023
            with pytest.raises(cd.ChunkDataError, match=r"batch.weighted_loss\(model\)"):
                call()
        assert "labels" not in batch and "+ | 6 7" in str(batch.show(None))
        loss = batch.weighted_loss(model)
        assert batch.pop("target_weights")[0, :3].tolist() == [0, 1, 1]
        logits = model(**batch.for_model(model)).logits[0, :2]
        torch.testing.assert_close(loss, cross_entropy(logits, torch.tensor([6, 7])))


def test_the_losses_of_sequence_shards_add_up():
    class Bigrams(torch.nn.Embedding):
        isolates_documents = True

        def forward(self, input_ids, **others):
            return {"logits": super().forward(input_ids)}

    model, (batch, _) = Bigrams(200, 200), one_batch(ROWS, cd.SFT(None, 8, weighted=True))
    shards = [batch.shard_sequence(rank, 2, balanced=True) for rank in (0, 1)]
    assert "shift_labels" not in shards[0]
    found = sum(shard.weighted_loss(model) for shard in shards)
    torch.testing.assert_close(found, batch.weighted_loss(model))


def test_the_loss_by_source_counts_the_targets_of_weighted_batches_and_shards():
    losses = cd.LossBySource(loader := mixture(32))
    batch = loader.peek()
    losses.update(batch, batch["target_weights"][:, 1:])
    whole = losses.compute()
    losses.reset()
    for shard in (batch.shard_sequence(rank, 2) for rank in (0, 1)):
        losses.update(shard, shard["shift_weights"])
    assert whole == losses.compute() and whole["plain"] == 1 < whole["weighed"]


def test_lightning_weighs_through_accumulation_or_refuses(tmp_path):
    import lightning

    from chunkdata.integrations.lightning import ChunkDataModule

    class Module(lightning.LightningModule):
        def __init__(self, loss):
            super().__init__()
            self.model, self.loss, self.seen = make_model(), loss, []

        def training_step(self, batch):
            self.seen.append(batch)
            return self.loss(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    def fit(module):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=1, accumulate_grad_batches=3, **quiet
        )
        trainer.fit(module, datamodule=ChunkDataModule(mixture(2, 1)))
        return trainer.callback_metrics

    logged = fit(module := Module(lambda model, batch: batch.weighted_loss(model)))
    own = [{"input_ids": each["input_ids"][each["source_ids"] == 0]} for each in module.seen]
    assert logged["loss/plain"] == pytest.approx(plain_loss(make_model(), own).item(), 1e-5)
    assert "loss/weighed" in logged
    plain_loss(model := make_model(), module.seen).backward()
    torch.testing.assert_close(
        module.model.lm_head.weight, model.lm_head.weight - model.lm_head.weight.grad
    )
    with pytest.raises(cd.ChunkDataError, match="weighted_loss"):
        fit(Module(lambda model, batch: model(**batch).loss))


def test_a_state_of_a_release_that_ignored_weights_ends_its_epoch_so_with_a_count(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    task = cd.SFT(None, 8).with_settings(cd.SFT.released_defaults)
    _, stats = load_all(tmp_path, task)
    assert (stats.samples, stats.changed) == (17, {"ignored_weight": 11})
