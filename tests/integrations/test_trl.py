"""The oracle is TRL's own trainer, given each step's rows as one batch of a `Dataset`."""

import math
from collections import Counter

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from trl import DPOConfig, DPOTrainer, GRPOTrainer, RewardConfig, RewardTrainer, RLOOTrainer

import chunkdata as cd
from chunkdata.integrations.trl import ChunkDPOTrainer
from chunkdata.integrations.trl.generations import Generation
from chunkdata.models.forms import Form
from tests.integrations.huggingface_job import arguments, sft_trainer
from tests.integrations.launching import Job
from tests.integrations.training import make_model
from tests.integrations.trl_job import (
    GENERATIONS,
    ONLINE,
    PAIRS,
    PROMPTS,
    SETTINGS,
    TEMPLATE,
    TWICE,
    length_of,
    make_grpo,
    make_tokenizer,
    pair_setup,
    run_grpo,
    run_pairs,
    train_unsampled,
    with_reference,
)

METRICS = {
    DPOConfig: ["loss", "rewards/margins", "rewards/accuracies", "logps/chosen", "logps/rejected"],
    RewardConfig: ["loss", "accuracy", "margin", "mean_reward"],
}
ONE_GROUP_EACH = Counter({(number, number): GENERATIONS for number in range(len(PROMPTS))})

both_online = pytest.mark.parametrize("kind", ONLINE)

JOB = Job("tests.integrations.trl_job")


def check_against_trl(kind, run, folder):
    assert sorted(number for step in run.steps for number in step) == list(range(len(PAIRS)))
    config, model, options = pair_setup(kind)
    stock = RewardTrainer if config is RewardConfig else DPOTrainer
    for step, log in zip(run.steps, run.notes["logs"], strict=True):
        sizes = {"per_device_train_batch_size": len(step), "per_device_eval_batch_size": 99}
        settings = {"logging_steps": 1, "save_strategy": "no"} | sizes | SETTINGS[kind]
        data = Dataset.from_list([PAIRS[number] for number in step])
        made = stock(
            model, args=arguments(folder, config, **settings), train_dataset=data, **options
        )
        made.train()
        for name in METRICS[config]:
            assert log[name] == pytest.approx(made.state.log_history[0][name], 1e-4, 1e-5), name
    torch.testing.assert_close(run.weights, model.state_dict(), atol=1e-5, rtol=1e-4)
    assert not torch.equal(*(each.model.norm.weight for each in (model, pair_setup(kind)[1])))
    expected = made.evaluate(Dataset.from_list(PAIRS))
    for name in (f"eval_{name}" for name in METRICS[config]):
        assert run.notes["evaluation"][name] == pytest.approx(expected[name], 1e-4, 1e-5), name


@pytest.mark.parametrize("kind", SETTINGS)
def test_two_ranks_have_the_loss_metrics_and_weights_of_trl(job, tmp_path, kind):
    sizes = list(map(len, job[kind].steps))
    assert sizes == [8, 5] or "packed" in kind
    assert job[kind].notes["empty"] == ("singly" in kind)
    check_against_trl(kind, job[kind], tmp_path)


@pytest.mark.parametrize("kind", ["dpo", "dpo packed", "reward"])
def test_one_rank_has_the_loss_metrics_and_weights_of_trl(tmp_path, kind):
    run = run_pairs(kind, tmp_path, accumulation=2 if "packed" in kind else 4)
    assert len(run.steps) == 2
    check_against_trl(kind, run, tmp_path)


@pytest.mark.parametrize("form", [Form.POSITIONS, Form.BOUNDS | Form.ONE_ROW], ids=str)
def test_packing_changes_nothing_under_lora_in_any_form_of_batch(tmp_path, monkeypatch, form):
    monkeypatch.setattr("chunkdata.batch.batch.form_for", lambda model, width: form)

    def train(pack):
        tokenizer, settings = make_tokenizer(), {"max_steps": 2, "save_strategy": "no"}
        task = cd.Preference(tokenizer, 64, pack=pack)
        loader = cd.load(cd.SequenceReader(PAIRS), task, batch_size=len(PAIRS))
        lora = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
        options = {"train_dataset": loader, "processing_class": tokenizer, "peft_config": lora}
        args = arguments(tmp_path, DPOConfig, learning_rate=1, **settings)
        made = ChunkDPOTrainer(make_model(), args=args, **options)
        assert made.train().training_loss < math.log(2) - 0.01
        return made.model.state_dict()

    torch.testing.assert_close(train(True), train(False), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["dpo", "reward"])
def test_one_rank_finishes_the_pairs_that_two_began(job, tmp_path, kind):
    resumed = run_pairs(kind, tmp_path, 4, resume=job["folder"] / kind / "checkpoint-1")
    assert resumed.steps == job[kind].steps[1:]
    torch.testing.assert_close(resumed.weights, job[kind].weights)


@both_online
def test_stopped_on_two_ranks_and_resumed_on_one_each_prompt_is_in_one_group(job, tmp_path, kind):
    saved = job["folder"] / f"{kind} stopped" / "checkpoint-1"
    steps = job[kind, "stopped"].steps + run_grpo(tmp_path, resume=saved, kind=kind).steps
    assert list(map(len, steps)) == [8, 4, 4, 2]
    assert Counter(seen for step in steps for seen in step) == ONE_GROUP_EACH
    assert all(step[::2] == step[1::2] for step in steps)


def test_grpo_does_not_warn_of_the_empty_batch_that_it_fills(job):
    assert not [message for message in job["said"] if "batch []" in message]


@both_online
def test_filler_is_shown_to_no_reward_function_and_no_metric(job, kind):
    run = job[kind]
    assert list(map(len, run.steps)) == [8, 8, 2]  # At the end, one rank has no prompt.
    assert Counter(seen for step in run.steps for seen in step) == ONE_GROUP_EACH
    assert Counter(run.notes["evaluated"]) == ONE_GROUP_EACH
    for step, log in zip(run.steps, run.notes["logs"], strict=True):
        assert 0 <= log["reward"] - sum(secret for _, secret in step) / len(step) < 0.2


def check_against_stock(found, kind, folder, **settings):
    settings |= {"per_device_train_batch_size": 6, "logging_steps": 1, "num_generations": 2}
    args, data = arguments(folder, ONLINE[kind][1], **settings), Dataset.from_list(PROMPTS[:3])
    stock = {"grpo": GRPOTrainer, "rloo": RLOOTrainer}[kind]
    model = with_reference(folder)
    expected, expected_log = train_unsampled(
        stock(model, length_of, args, data, processing_class=make_tokenizer())
    )
    weights, log = found
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=1e-4)
    assert not torch.equal(weights["lm_head.weight"], make_model().lm_head.weight)
    for name in ("loss", "reward", "num_tokens", "completions/mean_length"):
        assert log[name] == pytest.approx(expected_log[name], abs=1e-5), name


@pytest.mark.parametrize(
    ("kind", "task", "settings"),
    [
        ("grpo", True, {"loss_type": "dapo"}),
        ("grpo", False, {"loss_type": "grpo"}),
        ("rloo", True, {"normalize_advantages": True}),
    ],
)
def test_a_short_generation_has_the_weights_of_trl(tmp_path, kind, task, settings):
    sizes = {"per_device_train_batch_size": 4, "rows": PROMPTS[:3]}
    ours = make_grpo(tmp_path, length_of, task, kind=kind, **sizes, **settings)
    check_against_stock(train_unsampled(ours), kind, tmp_path, **settings)


@both_online
def test_a_short_generation_on_two_ranks_has_the_weights_of_trl(job, tmp_path, kind):
    check_against_stock(job[kind, "short"], kind, tmp_path)


@both_online
def test_a_resume_inside_a_generation_goes_on_with_its_sampled_completions(tmp_path, kind):
    settings = {"num_iterations": 2, "batch_size": 1, "kind": kind}
    run = run_grpo(tmp_path, **settings)
    assert list(map(len, run.steps)) == [4, 0] * 4 + [2, 0]
    assert Counter(seen for step in run.steps for seen in step) == ONE_GROUP_EACH
    for step in (1, 9):
        resumed = run_grpo(tmp_path, resume=tmp_path / f"checkpoint-{step}", **settings)
        assert resumed.steps == run.steps[step:]
        torch.testing.assert_close(resumed.weights, run.weights)


@both_online
@pytest.mark.parametrize(("step", "size", "accumulation"), [(1, 8, 1), (3, 2, 4)])
def test_one_rank_finishes_the_generation_that_two_began(
    job, tmp_path, kind, step, size, accumulation
):
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    made = make_grpo(tmp_path, length_of, batch_size=4, kind=kind, **TWICE, **sizes)
    weights, _ = train_unsampled(made, job["folder"] / f"{kind} twice" / f"checkpoint-{step}")
    assert made.state.global_step == 4
    torch.testing.assert_close(weights, job[kind, "twice"], atol=1e-5, rtol=1e-4)


def test_a_generation_that_other_sizes_cannot_finish_is_refused_unless_overridden(job, tmp_path):
    saved = job["folder"] / "grpo twice" / "checkpoint-1"
    with pytest.raises(cd.ChunkDataError, match="inside a generation of 8 completions"):
        run_grpo(tmp_path, resume=saved, **TWICE)
    forced = run_grpo(tmp_path, resume=saved, force=True, **TWICE)
    assert list(map(len, forced.steps)) == [4, 0, 2, 0]


def test_a_saved_generation_keeps_its_images(tmp_path):
    Image.new("RGB", (2, 3), "red").save(tmp_path / "red.png")
    images = [[Image.open(tmp_path / "red.png")], [Image.new("L", (1, 1), 7)]]
    Generation([[{"advantages": torch.zeros(2), "images": images}]], 1, 2).save(tmp_path)
    batches, step = Generation.load(tmp_path).share(0, (1, 2, 1), "cpu")
    assert [each["images"][0][0].getpixel((0, 0)) for each in batches] == [(255, 0, 0), 7]
    assert step == 2


def test_grpo_refuses_sizes_that_split_a_batch_and_rows_without_a_prompt(tmp_path):
    with pytest.raises(ValueError, match=r"generates 4 completions .* makes 6"):
        make_grpo(tmp_path, lambda **columns: None, batch_size=3)
    with pytest.raises(cd.ChunkDataError, match=r"a row has only \['question'\]"):
        make_grpo(tmp_path, lambda **columns: None, rows=[{"question": "10"}] * 2).train()


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (cd.Preference, {"precompute_ref_log_probs": True}, "as they stream by"),
        (cd.Preference, {"padding_free": True}, "padding_free would have no effect"),
        (cd.SFT, {}, "must give pairs"),
    ],
)
def test_what_dpo_cannot_do_is_refused(tmp_path, task, settings, message):
    loader = cd.load(cd.SequenceReader(PAIRS), task(make_tokenizer(), 64), batch_size=2)
    with pytest.raises(ValueError, match=message):
        args = arguments(tmp_path, DPOConfig, **settings)
        ChunkDPOTrainer(make_model(), make_model(), args, train_dataset=loader)


def test_a_chat_template_path_that_the_task_does_not_follow_is_refused(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text(TEMPLATE.replace("ENDING", " 5 "))

    def make(**options):
        task = cd.SFT(make_tokenizer(), 64, **options)
        loader = cd.load(cd.SequenceReader(PAIRS), task, batch_size=2)
        args = {"output": tmp_path, "chat_template_path": str(path)}
        return sft_trainer(make_model(), args, train_dataset=loader)

    with pytest.raises(ValueError, match="another template than the loader's task"):
        make()
    assert make(chat_template=path).processing_class.chat_template == path.read_text()
