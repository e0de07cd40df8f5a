"""The oracles are TRL's own trainers, and plain losses of each row by itself."""

import pytest
import torch
from datasets import Dataset
from torch.nn.functional import cross_entropy
from transformers import TrainingArguments
from trl import DPOConfig, KTOConfig, KTOTrainer, RLOOConfig, SFTConfig

import chunkdata as cd
from chunkdata.integrations.transformers import ChunkTrainer
from chunkdata.integrations.trl import (
    ChunkDPOTrainer,
    ChunkKTOTrainer,
    ChunkRLOOTrainer,
    ChunkSFTTrainer,
)
from chunkdata.models.forms import Form
from tests.integrations.fields_job import (
    ANSWERS,
    KTO,
    OF_TOKENIZED,
    TOKENIZED,
    kto_setup,
    run_kto,
    run_stored,
    run_tokenized,
    stored_pairs,
)
from tests.integrations.huggingface_job import arguments
from tests.integrations.launching import Job
from tests.integrations.test_trl import check_against_trl
from tests.integrations.training import RATE, make_model
from tests.integrations.trl_job import PAIRS, make_tokenizer
from tests.tasks.test_weights import tiny_experts

JOB = Job("tests.integrations.fields_job")


class Unprepared(KTOTrainer):
    """TRL would shuffle the rows, and so pair other answers for the KL term."""

    def _prepare_dataset(self, dataset, *others):
        return dataset


def prepared_by_trl(batches, folder):
    """The rows of these batches. TRL mismatches those of a batch, and shuffles no evaluation."""
    model, options = kto_setup()
    args, rows = arguments(folder, KTOConfig), []
    stock = KTOTrainer(model, args=args, train_dataset=Dataset.from_list(ANSWERS), **options)
    for batch in batches:
        args.per_device_train_batch_size = len(batch)
        data = Dataset.from_list([ANSWERS[number] for number in batch])
        rows.append(stock._prepare_dataset(data, options["processing_class"], args, "eval"))
    return rows


def check_kto(kind, run, folder, before=None, accumulates=False):
    """Ranks' batches make one batch of TRL's, and accumulated ones stay apart."""
    model, options = kto_setup()
    model.load_state_dict(before or model.state_dict())
    steps = run.notes["batches"]
    prepared = iter(prepared_by_trl([batch for step in steps for batch in step], folder))
    for step, log in zip(steps, run.notes["logs"], strict=True):
        data = Dataset.from_list([row for _ in step for row in next(prepared)])
        accumulation = len(step) if accumulates else 1
        settings = KTO[kind][1] | {"logging_steps": 1, "save_strategy": "no", "max_steps": 1}
        settings["per_device_train_batch_size"] = max(2, len(data) // accumulation)
        args = arguments(folder, KTOConfig, gradient_accumulation_steps=accumulation, **settings)
        stock = Unprepared(model, args=args, train_dataset=data, **options)
        stock.train()
        expected = stock.state.log_history[0]
        names = ["loss", "kl"] + ["rewards/chosen", "logps/rejected", "entropy"] * (not accumulates)
        for name in names:
            assert log.get(name, 99) == pytest.approx(expected.get(name, 99), 1e-4, 1e-5), name
    torch.testing.assert_close(run.weights, model.state_dict(), atol=1e-5, rtol=1e-4)
    assert not torch.equal(model.lm_head.weight, make_model().lm_head.weight)


@pytest.mark.parametrize(("kind", "busy"), [("kto", 2), ("kto short", 1)])
def test_kto_on_two_ranks_has_the_loss_metrics_and_weights_of_trl(job, tmp_path, kind, busy):
    run = job[kind]
    assert sorted(name for step in run.steps for name in step) == list(range(KTO[kind][0]))
    sizes = sorted(map(len, run.notes["batches"][-1]))
    assert len(set(sizes)) == len(sizes) == busy  # ranks with unlike numbers of rows, or with none
    assert all(log["kl"] > 0 for log in run.notes["logs"])
    check_kto(kind, run, tmp_path)


def test_one_rank_finishes_the_answers_that_two_began(job, tmp_path):
    from safetensors.torch import load_file

    saved = job["folder"] / "kto" / "checkpoint-1"
    resumed = run_kto("kto", tmp_path, resume=saved)
    rest = sorted(name for step in resumed.steps for name in step)
    assert rest == job["kto"].steps[1]
    del resumed.notes["logs"][0]
    check_kto("kto", resumed, tmp_path, load_file(saved / "model.safetensors"))


def test_accumulated_kto_has_the_weights_of_trl(tmp_path):
    run = run_kto("kto short", tmp_path, accumulation=2)
    assert [list(map(len, step)) for step in run.notes["batches"]] == [[4, 4], [1]]
    check_kto("kto short", run, tmp_path, accumulates=True)


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (cd.Unpaired, {"precompute_ref_log_probs": True}, "as rows stream by"),
        (cd.Preference, {}, r"chunkdata.Unpaired\(tokenizer"),
    ],
)
def test_what_kto_cannot_do_is_refused(tmp_path, task, settings, message):
    loader = cd.load(cd.SequenceReader(PAIRS), task(make_tokenizer(), 64), batch_size=2)
    with pytest.raises(ValueError, match=message):
        args = arguments(tmp_path, KTOConfig, **settings)
        ChunkKTOTrainer(make_model(), make_model(), args, train_dataset=loader)


def test_stored_references_give_what_trl_gets_with_the_second_model(job, tmp_path):
    packed = run_stored(tmp_path, pack=True)
    for run in job["stored"], packed:
        assert not any(run.notes["references"])
        check_against_trl("dpo", run, tmp_path)
    resumed = run_stored(tmp_path, False, 4, job["folder"] / "stored" / "checkpoint-1")
    assert resumed.steps == job["stored"].steps[1:]
    torch.testing.assert_close(resumed.weights, job["stored"].weights)


def dpo_trainer(folder, rows, held_out=None, reference=None, trainer=ChunkDPOTrainer, **options):
    task = cd.Preference(tokenizer := make_tokenizer(), 64, **options)
    train, held_out = (
        each and cd.load(cd.SequenceReader(each), task, batch_size=2, shuffle=False)
        for each in (rows, held_out)
    )
    loaders = {"train_dataset": train, "eval_dataset": held_out, "processing_class": tokenizer}
    args = arguments(folder, DPOConfig, max_steps=1, save_strategy="no")
    return trainer(make_model(), reference, args, **loaders)


def test_pairs_without_stored_references_among_others_are_refused(tmp_path, caplog):
    stored = stored_pairs()
    for rows, held_out in ((stored[:1] + PAIRS[1:2], None), (stored, PAIRS)):
        with pytest.raises(cd.ChunkDataError, match=r"sample \d: this pair has no ref_chosen"):
            dpo_trainer(tmp_path, rows, held_out)
    later = cd.load(cd.SequenceReader(PAIRS), cd.Preference(make_tokenizer(), 64), batch_size=2)
    with pytest.raises(cd.ChunkDataError, match="A pair of this step has no ref_chosen"):
        dpo_trainer(tmp_path, stored).evaluate(later)
    assert not dpo_trainer(tmp_path, stored, reference=make_model()).precompute_ref_logps
    assert "ref_chosen_logps are not used" in caplog.text


def test_the_fields_of_packed_pairs_reach_compute_loss_a_side_a_row(tmp_path):
    seen = []

    class Mine(ChunkDPOTrainer):
        def compute_loss(self, model, inputs, *args, **options):
            seen.append(dict(inputs))
            return super().compute_loss(model, inputs, *args, **options)

    rows = [pair | {"name": number + 100} for number, pair in enumerate(stored_pairs())]
    dpo_trainer(tmp_path, rows, trainer=Mine, pack=True, fields=["name"]).train()
    ids, mask, names = (seen[0][key] for key in ("input_ids", "attention_mask", "name"))
    assert len(ids) > 4 and torch.equal(names, ids[:, 1:2] * mask)


def plain_loss(kind, model, numbers):
    total = weight = 0
    for row in (TOKENIZED[number] for number in numbers):
        ids = torch.tensor(row["input_ids"])
        logits = model(input_ids=ids[None]).logits[0, :-1]
        if kind == "distillation":
            teacher = torch.zeros_like(logits)
            top = torch.tensor(row["top_ids"]), torch.tensor(row["top_logprobs"]).softmax(-1)
            teacher.scatter_(1, top[0][:-1], top[1][:-1])
            losses, weights = cross_entropy(logits, teacher, reduction="none"), 1 + 0 * ids[1:]
        else:
            losses = cross_entropy(logits, ids[1:], reduction="none")
            weights = row["weight"] * torch.tensor(row["loss_weights"][1:])
        total, weight = total + (losses * weights).sum(), weight + weights.sum()
    return total / weight


def check_plainly(kind, run):
    assert sorted(name for step in run.steps for name in step) == list(range(len(TOKENIZED)))
    optimizer = torch.optim.SGD((model := make_model()).parameters(), RATE)
    for step, log in zip(run.steps, run.notes["logs"], strict=True):
        (loss := plain_loss(kind, model, step)).backward()
        assert log["loss"] == pytest.approx(loss.item(), 1e-4)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(run.weights, model.state_dict(), atol=1e-5, rtol=1e-4)
    expected = plain_loss(kind, model, range(len(TOKENIZED))).item()
    assert run.notes["evaluation"]["eval_loss"] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("kind", OF_TOKENIZED)
def test_two_ranks_have_the_loss_of_the_unpacked_rows_and_one_resumes(job, tmp_path, kind):
    check_plainly(kind, job[kind])
    resumed = run_tokenized(kind, tmp_path, 4, job["folder"] / kind / "checkpoint-1")
    assert resumed.steps == job[kind].steps[1:] != []
    torch.testing.assert_close(resumed.weights, job[kind].weights)


@pytest.mark.parametrize("kind", ["weights", "distillation"])
def test_fields_and_weights_follow_a_batch_that_becomes_one_row(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("chunkdata.batch.batch.form_for", lambda *_: Form.BOUNDS | Form.ONE_ROW)
    check_plainly(kind, run_tokenized(kind, tmp_path))


def test_a_loss_that_would_pass_over_the_weights_is_refused(tmp_path):
    loader = cd.load(cd.SequenceReader(TOKENIZED), cd.SFT(None, 12, weighted=True), batch_size=2)
    args = arguments(tmp_path, label_smoothing_factor=0.1)
    with pytest.raises(ValueError, match="label_smoothing_factor would train all targets alike"):
        ChunkTrainer(make_model(), args, train_dataset=loader).train()


def test_fields_that_nothing_reads_are_told_of_and_kept_from_the_model(tmp_path):
    task, model, given = cd.SFT(None, 12, weighted=True, fields=["top_ids"]), make_model(), set()
    model.model.register_forward_pre_hook(lambda *call: given.update(call[2]), with_kwargs=True)
    loader = cd.load(cd.SequenceReader(TOKENIZED), task, batch_size=2)
    with pytest.warns(cd.ChunkDataWarning, match=r"Nothing reads the task's fields \['top_ids'\]"):
        trainer = ChunkTrainer(model, arguments(tmp_path, max_steps=1), train_dataset=loader)
    trainer.train()
    assert "position_ids" in given and not given & {"top_ids", "target_weights"}


@pytest.mark.parametrize(
    ("kind", "config"), [(ChunkTrainer, TrainingArguments), (ChunkSFTTrainer, SFTConfig)]
)
def test_equal_weights_give_the_loss_of_none_with_that_of_a_router(tmp_path, kind, config):
    def losses(weighted, **given):
        rows = [{"input_ids": [5, 6, 7, 8 + n], **given} for n in range(4)]
        task = cd.SFT(None, 4, weighted=weighted, pack=False)
        train, held_out = (cd.load(cd.SequenceReader(rows), task, batch_size=2) for _ in "ab")
        settings = {"max_steps": 1, "gradient_accumulation_steps": 2, "save_strategy": "no"}
        options = {"eval_dataset": held_out, "processing_class": make_tokenizer()}
        args = arguments(tmp_path, config, **settings)
        trainer = kind(tiny_experts(), args, train_dataset=train, **options)
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"]

    assert losses(True, weight=0.01) == pytest.approx(losses(False), 1e-5)


def test_fields_are_refused_where_trl_makes_the_rows_itself(tmp_path):
    task = cd.Prompts(tokenizer := make_tokenizer(), 64, fields={"gain": "float32 [] optional"})
    loader = cd.load(cd.SequenceReader(PAIRS), task, batch_size=2)
    options = {"train_dataset": loader, "processing_class": tokenizer}
    with pytest.raises(ValueError, match="reward functions get every column"):
        ChunkRLOOTrainer(make_model(), len, arguments(tmp_path, RLOOConfig), **options)
