"""The trainers log a mixture's loss by source, with no code from their user."""

import pytest

import chunkdata as cd
from chunkdata.integrations.lightning import ChunkDataModule
from chunkdata.models.forms import Form
from tests.integrations.huggingface_job import trainer
from tests.integrations.launching import Job
from tests.integrations.lightning_job import Module, make_trainer
from tests.integrations.losses_job import EVERY, RUNS
from tests.integrations.training import TEXTS, loss_per_target, make_model, write_corpus
from tests.support.data import write_jsonl

JOB = Job("tests.integrations.losses_job")
FIRST_OF_SMALL = int(TEXTS[20].split()[0])


def check_logs(steps, logs):
    """Against the documents of those steps, each by itself."""
    model, expected = make_model(), []
    for first in range(0, len(steps), EVERY):
        sources = {}
        for piece in (piece for step in steps[first : first + EVERY] for piece in step):
            if len(piece) > 1:
                name = "loss/small" if piece[0] >= FIRST_OF_SMALL else "loss/large"
                sources.setdefault(name, []).append(piece)
        expected.append({name: loss_per_target(model, own).item() for name, own in sources.items()})
    assert list(map(len, expected)) == [2, 1]  # The small source has paused.
    assert logs == [pytest.approx(each, rel=1e-5) for each in expected]


def test_two_ranks_log_the_loss_of_each_source_since_the_last_log(job):
    for name in RUNS:
        check_logs(*job[name])


@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_a_model_that_takes_one_row_is_scored_in_parts(name, tmp_path, monkeypatch):
    monkeypatch.setattr("chunkdata.batch.batch.form_for", lambda *_: Form.ONE_ROW)
    monkeypatch.setattr("chunkdata.integrations.training_losses._SCORED_LOGITS", 1000)
    model = make_model()
    check_logs(*RUNS[name](write_corpus(tmp_path), model))
    assert not any(each._forward_hooks for each in model.modules())


@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_a_model_with_no_logits_trains_and_that_is_said_once(name, tmp_path, caplog):
    model = make_model()
    model.register_forward_hook(lambda _, __, output: type(output)(loss=output.loss))
    steps, logs = RUNS[name](write_corpus(tmp_path), model)
    assert (len(steps), logs) == (4, [])
    assert caplog.text.count("The loss by source is not logged") == 1


def test_the_trainers_take_the_validation_loaders_of_a_recipe(tmp_path):
    documents = {"a": [[n, n + 1, n + 2] for n in range(1, 40)], "b": [[n, 7] for n in range(30)]}
    for name, own in documents.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"input_ids": ids} for ids in own])
    (path := tmp_path / "recipe.yaml").write_text(
        "task: {name: pretrain, seq_len: 8, add_eos: false, packing: best_fit}\n"
        "sources: {a: {paths: a.jsonl, validation: 0.2}, b: {paths: b.jsonl, validation: 0.2}}"
    )
    loader, held_out = (load(path, batch_size=2) for load in (cd.load_recipe, cd.load_validation))
    expected = []
    for name in documents:
        sides = cd.split(cd.open_reader(tmp_path / f"{name}.jsonl"), {"a": 0.8, "b": 0.2})
        own = [list(each["input_ids"]) for each in cd.open_dataset(sides["b"])]
        expected.append(pytest.approx(loss_per_target(make_model(), own).item(), rel=1e-5))

    made = trainer(make_model(), {"output": tmp_path}, train_dataset=loader, eval_dataset=held_out)
    metrics = made.evaluate()
    assert [metrics["eval_a_loss"], metrics["eval_b_loss"]] == expected

    class OfSeveral(Module):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch)

    results = make_trainer().validate(OfSeveral(), datamodule=ChunkDataModule(loader, held_out))
    assert [loss for each in results for loss in each.values()] == expected
