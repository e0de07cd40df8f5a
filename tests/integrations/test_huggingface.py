import json
import math
import shutil
import warnings
from itertools import islice

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from torch.utils.data import DataLoader, default_collate
from transformers import TrainerCallback
from transformers.integrations import deepspeed

import chunkdata as cd
from chunkdata.integrations.accelerate import prepare_loader
from chunkdata.integrations.transformers import ChunkTrainer
from tests.integrations.huggingface_job import (
    RESUMES,
    arguments,
    run_accelerate,
    run_trainer,
    saved_in,
    sft_trainer,
    trainer,
)
from tests.integrations.launching import Job
from tests.integrations.training import (
    BATCHES,
    RATE,
    SEQ_LEN,
    TEXTS,
    check_epochs,
    check_resumed,
    check_weights,
    evaluation_loss,
    loss_per_target,
    make_loader,
    make_model,
    pieces_of,
    recording,
    write_corpus,
)
from tests.support.data import NumberTokenizer, ids_of, real_tokens, write_jsonl
from tests.sweep.tiny import tiny_model

every_trainer = pytest.mark.parametrize("name", ["trainer", "trl", "accelerate"])

JOB = Job("tests.integrations.huggingface_job")


@every_trainer
@pytest.mark.parametrize("accumulation", RESUMES)
def test_two_ranks_see_each_token_once_and_learn_what_one_plain_process_does(
    job, name, accumulation
):
    run = job[name, accumulation, None]
    assert len(run.steps) == 2 * math.ceil(BATCHES / accumulation)
    check_epochs(run.steps, 2)
    check_weights(run.steps, run.weights)


@every_trainer
def test_a_resume_continues_identically_also_from_the_last_step_of_an_epoch(job, name):
    for accumulation, steps in RESUMES.items():
        for step in steps:
            check_resumed(job[name, accumulation, None], job[name, accumulation, step], step)


@pytest.mark.parametrize("name", ["trainer", "trl"])
def test_the_evaluation_loss_is_the_loss_per_target(job, name):
    run = job[name, 2, None]
    assert run.notes["eval_loss"] == pytest.approx(evaluation_loss(run.weights), rel=1e-5)


@pytest.mark.parametrize("name", ["trainer", "trl", "heedless"])
def test_two_ranks_learn_the_same_with_a_model_that_uses_no_count(job, name):
    run = job[name, "means"]
    check_epochs(run.steps, 2)
    check_weights(run.steps, run.weights)
    assert run.notes["eval_loss"] == pytest.approx(evaluation_loss(run.weights), rel=1e-5)


@pytest.mark.parametrize("make", [trainer, sft_trainer])
@pytest.mark.parametrize("name", ["Qwen2_5_VL", "Qwen3VL"])
def test_a_vision_model_gets_the_gradient_of_one_big_batch(tmp_path, name, make):
    documents = [[5, 6], [7], list(range(10, 18)), [20, 21, 22]]  # The second has no target.
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]}
    model = tiny_model(f"{name}ForConditionalGeneration", rope_parameters=rope)
    loss = loss_per_target(model, documents)
    gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    norm = torch.cat([each.flatten() for each in gradients if each is not None]).norm()

    def row(ids):
        labels, positions = torch.tensor([[-100, *ids[1:]]]), torch.arange(len(ids))[None]
        return cd.Batch(input_ids=torch.tensor([ids]), labels=labels, position_ids=positions)

    reader = cd.SequenceReader([{"ids": ids} for ids in documents])
    loader = cd.load(reader, batch_size=1, collate_fn=lambda rows: row(rows[0]["ids"]))
    args = {"output": tmp_path, "gradient_accumulation_steps": 4, "max_grad_norm": 1e9}
    made = make(model, args | {"logging_steps": 1, "save_strategy": "no"}, train_dataset=loader)
    made.train()
    log = made.state.log_history[0]
    assert (log["loss"], log["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_trls_count_of_tokens_on_two_ranks_has_no_padding(job):
    assert job["trl", 4, None].notes["tokens"] == 2 * len(ids_of(TEXTS))


@pytest.mark.parametrize("pack", [True, False])
def test_trls_count_of_tokens_has_no_padding_or_filler(tmp_path, pack):
    rows = [{"prompt": "2 3 ", "completion": "4 " * n} for n in range(1, 4)]
    task = cd.SFT(NumberTokenizer(), 16, renderer="plain", pack=pack)
    loader = cd.load(cd.SequenceReader(rows), task, batch_size=4)
    made = sft_trainer(make_model(), {"output": tmp_path, "logging_steps": 1}, train_dataset=loader)
    made.train()
    assert made.state.log_history[0]["num_tokens"] == 4 + 5 + 6


def test_named_evaluation_loaders_and_predict_see_every_target(tmp_path):
    def metrics(prediction):
        return {"targets": int((prediction.label_ids != -100).sum())}

    model, loader = make_model(), make_loader(write_corpus(tmp_path), "best_fit")
    made = trainer(model, {"output": tmp_path}, eval_dataset={"a": loader}, compute_metrics=metrics)
    found = made.evaluate() | made.predict(loader).metrics
    lengths = [len(ids_of([text])) for text in TEXTS]
    targets = sum(length - math.ceil(length / SEQ_LEN) for length in lengths)
    assert found["eval_a_targets"] == found["test_targets"] == targets
    assert found["eval_a_loss"] == pytest.approx(evaluation_loss(model.state_dict()), rel=1e-5)


@pytest.mark.parametrize("pack", [True, False])
def test_sft_trainer_has_the_plain_loss_on_the_rows_of_the_sft_task(tmp_path, pack):
    chats = [{"prompt": f"Say {'a ' * n}", "completion": "a " * n} for n in range(1, 4)]
    task = cd.SFT("HuggingFaceTB/SmolLM2-135M-Instruct", 128, pack=pack)
    loader = cd.load(write_jsonl(tmp_path / "chats.jsonl", chats), task, batch_size=3)
    model = make_model()
    model.resize_token_embeddings(49152, mean_resizing=False)
    (batch,) = loader
    expected = model(**batch.for_model(model)).loss.item()
    made = sft_trainer(model, {"output": tmp_path, "save_strategy": "no"}, train_dataset=loader)
    assert made.train().training_loss == pytest.approx(expected, rel=1e-5)


def test_the_logged_epoch_is_the_loaders(job):
    assert job["trainer", 2, 4].notes["epoch"] == job["trainer", 4, 2].notes["epoch"] == 2


def test_one_rank_finishes_the_epoch_that_two_began(job):
    # Step 1 took 8 of the 22 or 23 rows; one rank takes 4 a step.
    resumed = run_trainer(trainer, job["folder"], 2, resume=1, max_steps=5)
    steps = job["trainer", 2, None].steps[:1] + resumed.steps
    check_epochs(steps, 1)
    check_weights(steps, resumed.weights)


def test_a_callback_that_ends_epochs_early_repeats_nothing(tmp_path):
    class EndEveryEpoch(TrainerCallback):
        def on_step_end(self, args, state, control, **objects):
            control.should_epoch_stop = True

    model, loader = make_model(), make_loader(write_corpus(tmp_path))
    args = {"output": tmp_path, "max_steps": 3, "gradient_accumulation_steps": 4}
    with recording(model) as run:
        trainer(model, args, train_dataset=loader, callbacks=[EndEveryEpoch()]).train()
    check_epochs(run.steps, 1)


def test_a_loader_that_reads_everything_on_each_rank_is_refused(job):
    assert "among 1 ranks, but the trainer has 2" in job["alone"]


def test_a_dataset_that_trainer_or_prepare_would_shard_again_is_refused(job):
    assert ["shards it again" in str(message) for message in job["sharded twice"]] == [True] * 4


def test_a_dataset_may_be_read_inside_a_loop_over_other_prepared_data(job):
    (rows,) = job["read inside"]
    assert rows


def test_a_dataset_on_one_rank_may_be_prepared(tmp_path):
    dataset = make_loader(write_corpus(tmp_path)).dataset
    stock = Accelerator(cpu=True).prepare(DataLoader(dataset, 2))
    assert sorted(token for batch in stock for token in real_tokens(batch)) == sorted(ids_of(TEXTS))


@pytest.mark.parametrize("difference", ["seed", "no position"])
def test_a_checkpoint_of_other_data_is_refused_unless_overridden(job, tmp_path, difference):
    checkpoint = tmp_path / "checkpoint-1"
    shutil.copytree(saved_in(job["folder"], trainer, 2) / checkpoint.name, checkpoint)
    if difference == "no position":
        state = json.loads((checkpoint / "trainer_state.json").read_text())
        del state["stateful_callbacks"]["ChunkLoaderPosition"]
        (checkpoint / "trainer_state.json").write_text(json.dumps(state))

    def resume(**options):
        model, loader = make_model(), make_loader(job["folder"], seed=1)
        # One rank needs 11 or 12 batches for a whole epoch.
        args = {"output": tmp_path, "max_steps": 4, "gradient_accumulation_steps": 4}
        args["restore_callback_states_from_checkpoint"] = True
        with recording(model) as run:
            trainer(model, args, train_dataset=loader, **options).train(str(checkpoint))
        return run

    with pytest.raises(cd.ChunkDataError, match="force_override_state_dict"):
        resume()
    check_epochs(resume(force_override_state_dict=True).steps, 1)


def test_the_model_gets_what_flash_attention_needs_to_keep_documents_apart(tmp_path):
    model, loader = make_model(), make_loader(write_corpus(tmp_path))
    made = trainer(model, {"output": tmp_path}, train_dataset=loader)
    model.config._attn_implementation = "flash_attention_2"
    made.state.max_steps = 1
    inputs = next(iter(made.get_train_dataloader()))
    starts = (inputs["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    assert inputs["cu_seq_lens_q"].tolist() == [*starts, inputs["input_ids"].numel()]
    assert inputs["use_cache"] is False


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (trainer, {"gradient_accumulation_steps": 3}, "accumulation_steps=2"),
        (trainer, {"per_device_train_batch_size": 3}, "batch_size=2"),
        (trainer, {"auto_find_batch_size": True}, "auto_find_batch_size"),
        (sft_trainer, {"assistant_only_loss": True}, "assistant_only_loss would have no effect"),
    ],
)
def test_settings_that_the_loader_cannot_follow_are_refused(tmp_path, make, settings, message):
    loader = make_loader(write_corpus(tmp_path), accumulation_steps=2)
    with pytest.raises(ValueError, match=message):
        make(make_model(), {"output": tmp_path} | settings, train_dataset=loader)


def test_a_dataset_in_place_of_a_loader_is_refused(tmp_path):
    dataset = make_loader(write_corpus(tmp_path)).dataset
    with pytest.raises(ValueError, match="must be a ChunkLoader, not a ChunkDataset"):
        ChunkTrainer(make_model(), arguments(tmp_path), train_dataset=dataset)


def calls_of(monkeypatch, name):
    calls, method = [], getattr(cd.ChunkLoader, name)

    def counted(*args, **options):
        calls.append(options)
        return method(*args, **options)

    monkeypatch.setattr(cd.ChunkLoader, name, counted)
    return calls


def by_epochs(folder, epochs, resume=None, accumulation=4, **settings):
    settings |= {"max_steps": -1, "num_train_epochs": epochs, "logging_steps": 1}
    args = {"output": folder, "gradient_accumulation_steps": accumulation} | settings
    model, held_out = make_model(), make_loader(folder, "best_fit")
    made = trainer(model, args, train_dataset=make_loader(folder), eval_dataset=held_out)
    with recording(model) as run:
        made.train(resume and str(folder / f"checkpoint-{resume}"))
    history = made.state.log_history
    run.notes["rates"] = [log["learning_rate"] / RATE for log in history if "learning_rate" in log]
    run.notes["evaluated"] = [log["step"] for log in history if "eval_loss" in log]
    return run


def test_num_train_epochs_sets_a_schedule_that_is_counted_once(tmp_path, monkeypatch):
    counts, states = (calls_of(monkeypatch, name) for name in ("estimate_steps", "state_dict"))
    whole = by_epochs(write_corpus(tmp_path), 2, lr_scheduler_type="linear")
    assert len(states) <= 1  # at the turn of the epoch, not at each step
    check_epochs(whole.steps, 2)
    assert whole.notes["rates"] == pytest.approx([1 - step / 6 for step in range(6)])
    for step in (2, 3, 6):
        check_resumed(whole, by_epochs(tmp_path, 2, step, lr_scheduler_type="linear"), step)
    assert len(counts) == 1
    # With half as many rows to a step, twice as many steps are left.
    resized = by_epochs(tmp_path, 2, 3, accumulation=2, lr_scheduler_type="linear")
    check_epochs(resized.steps, 1)
    assert resized.notes["rates"][-1] == pytest.approx(1 / 9)


@pytest.mark.parametrize("counted", [4, 40])
def test_the_last_epoch_ends_with_its_data_whatever_was_counted(tmp_path, monkeypatch, counted):
    monkeypatch.setattr(cd.ChunkLoader, "estimate_steps", lambda loader, exact: counted)
    run = by_epochs(write_corpus(tmp_path), 2, save_steps=5, eval_strategy="steps", eval_steps=4)
    check_epochs(run.steps, 2)
    assert {each.name for each in tmp_path.glob("checkpoint-*")} == {"checkpoint-5", "checkpoint-6"}
    assert run.notes["evaluated"] == [4, 6]


def test_a_fraction_of_an_epoch_is_a_number_of_steps(tmp_path):
    assert len(by_epochs(write_corpus(tmp_path), 1.5, accumulation=3).steps) == 6


def test_an_evaluation_loader_without_batches_is_refused(tmp_path):
    reader = cd.open_reader(write_corpus(tmp_path) / "*.jsonl")
    empty = cd.split(reader, {"train": 0.9999, "test": 0.0001})["test"]
    loader = cd.load(empty, cd.Pretrain(NumberTokenizer(), SEQ_LEN), batch_size=2)
    with pytest.raises(cd.ChunkDataError, match="No sample falls in this split"):
        trainer(make_model(), {"output": tmp_path}, eval_dataset=loader).evaluate()


def test_packed_rows_stay_apart_under_a_collate_fn_that_makes_a_plain_dict(tmp_path):
    def train(model, collate_fn):
        loader = make_loader(write_corpus(tmp_path), collate_fn=collate_fn)
        made = trainer(model, {"output": tmp_path}, train_dataset=loader)
        model.config.use_cache = True  # With a cache, the model ignores the documents' bounds.
        with recording(model) as run:
            made.train()
        return run

    def without_positions(rows):
        return {name: default_collate(rows)[name] for name in ("input_ids", "labels")}

    def with_a_mask(rows):
        return default_collate(rows) | {"attention_mask": torch.ones(len(rows), SEQ_LEN)}

    run = train(make_model(), default_collate)
    assert len(run.steps[0]) > 2
    check_weights(run.steps, run.weights)
    for collate_fn in (without_positions, with_a_mask):
        with pytest.raises(cd.ChunkDataError, match="they would see each other"):
            train(make_model(), collate_fn)


@pytest.mark.parametrize(
    "setting",
    [
        {"seed": 7},
        {"data_seed": 7},
        {"train_sampling_strategy": "group_by_length"},
        {"max_length": 64},
        {"dataloader_drop_last": True},
        {"per_device_eval_batch_size": 3},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_about_the_data_that_the_loader_does_not_follow_is_named(tmp_path, setting):
    loader = make_loader(write_corpus(tmp_path))
    with pytest.warns(cd.ChunkDataWarning, match=f"{next(iter(setting))}="):
        args = {"output": tmp_path} | setting
        sft_trainer(make_model(), args, train_dataset=loader).evaluate(loader)


def test_settings_that_agree_pass_and_the_replaced_batch_size_is_logged(tmp_path, caplog):
    loader = make_loader(write_corpus(tmp_path), seed=7)
    with warnings.catch_warnings():
        warnings.simplefilter("error", cd.ChunkDataWarning)
        args = {"output": tmp_path, "seed": 7, "max_length": SEQ_LEN}
        sft_trainer(make_model(), args, train_dataset=loader)
    assert "per_device_train_batch_size is 2, from the loader's batch_size" in caplog.text


def test_deepspeeds_auto_batch_size_is_the_loaders(tmp_path, monkeypatch):
    class Config(deepspeed.HfTrainerDeepSpeedConfig, HfDeepSpeedConfig):
        """As transformers makes it where DeepSpeed is installed. It uses none of DeepSpeed."""

    monkeypatch.setattr(deepspeed, "dep_version_check", lambda name: None)
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", None)
    args = arguments(tmp_path, gradient_accumulation_steps=3)
    args.deepspeed = {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"}
    args.hf_deepspeed_config = filled = Config(args.deepspeed)
    filled.trainer_config_process(args)
    ChunkTrainer(make_model(), args, train_dataset=make_loader(write_corpus(tmp_path)))
    assert filled.config == {"train_micro_batch_size_per_gpu": 2, "train_batch_size": 6}
    assert filled.mismatches == []


def test_a_prepared_scheduler_takes_one_step_for_each_optimizer_step(job):
    assert job["rates"] == pytest.approx([3, 3, 2, 2, 1, 1])


@pytest.mark.parametrize(("taken", "trained"), [(2, 2), (3, 2)])
def test_accelerate_resumes_from_the_start_of_an_unfinished_step(folder, taken, trained):
    def prepared():
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        return accelerator, prepare_loader(accelerator, make_loader(folder))

    accelerator, batches = prepared()
    before = list(islice(batches, taken))
    accelerator.save_state(folder / "saved")
    accelerator, batches = prepared()
    accelerator.load_state(folder / "saved")
    tokens = [token for batch in (*before[:trained], *batches) for token in real_tokens(batch)]
    assert sorted(tokens) == sorted(ids_of(TEXTS))


def test_accelerate_loads_a_checkpoint_of_other_data_only_if_overridden(job):
    def resume(**options):
        accelerator, loader = Accelerator(cpu=True), make_loader(job["folder"], seed=1)
        batches = prepare_loader(accelerator, loader, **options)
        accelerator.load_state(saved_in(job["folder"], run_accelerate, 2) / "1")
        return sorted(token for batch in batches for token in real_tokens(batch))

    with pytest.raises(cd.ChunkDataError, match="force_override_state_dict"):
        resume()
    assert resume(force_override_state_dict=True) == sorted(ids_of(TEXTS))


def test_the_phases_of_a_recipe_are_trained_once(tmp_path):
    def made(**settings):
        sources = {"a": make_loader(write_corpus(tmp_path)).dataset}
        phases = [{"tokens": 6 * SEQ_LEN, "weights": {"a": 1}}]
        loader = cd.ChunkLoader(cd.CombinedDataset(sources, phases=phases), 2, rewind=False)
        return trainer(make_model(), {"output": tmp_path} | settings, train_dataset=loader)

    assert made(max_steps=-1).train().global_step == 3
    assert made(max_steps=-1).train(str(tmp_path / "checkpoint-1")).global_step == 3
    assert made(max_steps=-1, num_train_epochs=2).train().global_step == 6
    assert made(max_steps=4).train().global_step == 3


@pytest.mark.filterwarnings("ignore:.*max_passes")
@pytest.mark.parametrize("limit", [{}, {"num_train_epochs": 4}, {"max_steps": 40}])
def test_max_passes_holds_whatever_the_length_of_the_run(tmp_path, limit):
    def train(checkpoint=None):
        sources, model = [make_loader(write_corpus(tmp_path)).dataset], make_model()
        loader = cd.ChunkLoader(cd.CombinedDataset(sources, [1], cycle=True, max_passes=1), 2)
        args = {"output": tmp_path, "max_steps": -1} | limit
        with recording(model) as run:
            trainer(model, args, train_dataset=loader).train(checkpoint)
        return run.steps

    check_epochs(steps := train(), 1)
    assert train(str(tmp_path / "checkpoint-9")) == steps[9:]
    assert train(True) == []


@pytest.mark.parametrize(("batch_size", "accumulation", "rows"), [(1, 4, 4), (4, 1, 4), (2, 1, 2)])
def test_a_schedule_resumed_in_another_shape_ends_with_the_data(
    tmp_path, batch_size, accumulation, rows
):
    # Most bytes are in rows that are dropped, so they say nothing of the steps that are left.
    samples = [{"text": text} for text in TEXTS] + [{"text": "", "junk": "x" * 3000}] * 40
    path = write_jsonl(tmp_path / "a.jsonl", samples)

    def rates(batch_size, accumulation, checkpoint=None):
        task = cd.Pretrain(NumberTokenizer(), SEQ_LEN, pad_token_id=1)
        options = {"transform": lambda row: row if row["text"] else None, "chunk_bytes": 4000}
        loader = cd.load(path, task, batch_size=batch_size, shuffle=False, **options)
        args = {"output": tmp_path, "max_steps": -1, "num_train_epochs": 2, "logging_steps": 1}
        args |= {"lr_scheduler_type": "linear", "gradient_accumulation_steps": accumulation}
        made = trainer(make_model(), args, train_dataset=loader)
        made.train(checkpoint)
        return [log["learning_rate"] for log in made.state.log_history if "learning_rate" in log]

    whole, resumed = rates(2, 2), rates(batch_size, accumulation, str(tmp_path / "checkpoint-3"))
    assert whole == pytest.approx([RATE * (12 - step) / 12 for step in range(12)])
    steps = 12 if rows == 4 else 3 + 5 + 11  # An epoch has 22 rows.
    assert resumed[4:] == pytest.approx([RATE * (steps - n) / steps for n in range(4, steps)])


def test_an_evaluation_file_in_the_training_folder_is_refused(tmp_path):
    def made(train, evaluation):
        task = cd.Pretrain(NumberTokenizer(), SEQ_LEN)
        train, evaluation = (cd.load(each, task, batch_size=2) for each in (train, evaluation))
        args = {"output": tmp_path / "out"}
        return trainer(make_model(), args, train_dataset=train, eval_dataset={"a": evaluation})

    (folder := tmp_path / "data").mkdir()
    large, small = write_corpus(folder) / "large.jsonl", folder / "small.jsonl"
    (link := tmp_path / "link.jsonl").symlink_to(small)
    for train, evaluation in (folder, small), (folder / "*.jsonl", link):
        with pytest.raises(cd.ChunkDataError, match=r"(small|link)\.jsonl is evaluated on"):
            made(train, evaluation)
    made(large, small)
    made([large, small], small)
    made(*cd.split(cd.open_reader(folder), {"a": 0.5, "b": 0.5}).values())


@pytest.mark.parametrize("collated", [False, True])
def test_a_model_that_is_given_the_batch_itself_keeps_documents_apart(tmp_path, collated):
    loader, model = make_loader(write_corpus(tmp_path)), make_model()
    batches = DataLoader(loader.dataset, 2, collate_fn=loader.task.collate) if collated else loader
    for batch in batches:
        pieces = pieces_of(batch["input_ids"], batch["position_ids"])
        torch.testing.assert_close(model(**batch).loss, loss_per_target(model, pieces))
