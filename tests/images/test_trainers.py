"""The oracle is TRL's own trainer and vision collator, given each step's rows as one batch."""

import functools
import json

import lightning
import pytest
import torch
from accelerate import Accelerator
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from transformers import TrainingArguments
from trl import (
    DPOConfig,
    DPOTrainer,
    RewardConfig,
    SFTConfig,
    SFTTrainer,
)

import chunkdata as cd
from chunkdata.integrations.accelerate import prepare_loader
from chunkdata.integrations.lightning import ChunkDataModule
from chunkdata.integrations.transformers import ChunkTrainer
from chunkdata.integrations.trl import (
    ChunkDPOTrainer,
    ChunkRewardTrainer,
    ChunkSFTTrainer,
)
from chunkdata.integrations.trl.generations import Generation
from tests.integrations.conftest import fresh_accelerate  # noqa: F401
from tests.integrations.huggingface_job import arguments
from tests.integrations.launching import Job, job, launch  # noqa: F401
from tests.integrations.training import make_model
from tests.jobs.image_trainers import CASES, ONLINE_CASES
from tests.support.image_trainers import (
    IMAGE_COUNTS,
    SETTINGS,
    adapter_for,
    loader_for,
    online,
    processor_for,
    prompts_of,
    reference_for,
    write_data,
)
from tests.support.images import encoded, model_of, new_processor, picture

JOB = Job("tests.jobs.image_trainers", write_data)
FAMILIES = "idefics3", "qwen2_vl", "gemma3"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("images"))


def dataset_of(folder, name, numbers):
    rows = [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
    return Dataset.from_list([rows[number] for number in numbers]).with_transform(
        lambda columns: (
            columns
            | {"images": [[Image.open(folder / n) for n in row] for row in columns["images"]]}
        )
    )


def steps_of(loader, rows, count=2):
    """The numbers of each step's samples."""
    traces = (cd.trace(loader, step, global_batch=rows) for step in range(count))
    return tuple(
        tuple(origin["line"] - 1 for row in each.rows for origin in row["origins"])
        for each in traces
    )


@functools.cache
def by_trl(folder, is_dpo, family, steps):
    """Each step's loss, and the weights."""
    model, losses = model_of(family), []
    for step in steps:
        settings = SETTINGS | {"per_device_train_batch_size": len(step), "max_length": None}
        options = {
            "args": arguments(folder / "trl", DPOConfig if is_dpo else SFTConfig, **settings),
            "train_dataset": dataset_of(folder, "dpo" if is_dpo else "sft", step),
            "processing_class": processor_for(family),
        }
        if is_dpo:
            made = DPOTrainer(model, reference_for(family), **options)
        else:
            made = SFTTrainer(model, **options)
        made.train()
        losses.append(made.state.log_history[0]["loss"])
    return losses, model.state_dict()


def check_weights(family, found, expected):
    """The changes are compared, since they are small beside the weights."""
    start = model_of(family).state_dict()
    ours, theirs = (
        {name: each[name] - start[name] for name in start} for each in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-6, rtol=2e-3)
    assert any(each.abs().max() > 1e-4 for name, each in ours.items() if ".vis" in name)


def check_against_trl(folder, kind, family, steps, losses, weights):
    expected = by_trl(folder, kind == "dpo", family, steps)
    assert losses == pytest.approx(expected[0], rel=1e-3)
    check_weights(family, weights, expected[1])


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["trainer", "sft", "dpo"])
def test_accumulated_batches_train_as_trl_trains_one(folder, tmp_path, kind, family, pack):
    size = 1 if pack else 2
    loader = loader_for(folder, kind, family, pack, size)
    steps = steps_of(loader, 2 * size)
    assert pack or (4, 5, 6, 7) in steps
    made = adapter_for(kind, family, loader, tmp_path, gradient_accumulation_steps=2)
    made.train()
    logs = made.state.log_history[:2]
    check_against_trl(
        folder, kind, family, steps, [a["loss"] for a in logs], made.model.state_dict()
    )
    if kind == "sft":
        assert logs[-1]["num_tokens"] == loader.stats.tokens


def test_two_ranks_train_as_trl_though_one_has_no_image(job, folder, tmp_path):  # noqa: F811
    for (kind, family), weights in zip(ONLINE_CASES, job["generated"], strict=True):
        stock, _ = online(
            kind, family, dataset_of(folder, "prompts", range(6)), tmp_path, 2, max_steps=3
        )
        stock.train()
        check_weights(family, weights, stock.model.state_dict())
    for (kind, family, pack), run in zip(CASES, job["runs"], strict=True):
        steps = steps_of(loader_for(folder, kind, family, pack), 2)
        assert [bool(IMAGE_COUNTS[number]) for number in steps[1]] == [False, True]
        check_against_trl(folder, kind, family, steps, *run)


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3"])
def test_all_columns_may_reach_the_model_and_tokens_may_be_counted(folder, tmp_path, family):
    loader = loader_for(folder, "trainer", family, True, 2)
    steps = steps_of(loader, 2)
    settings = {"remove_unused_columns": False, "include_num_input_tokens_seen": "non_padding"}
    made = adapter_for("trainer", family, loader, tmp_path, **settings)
    made.train()
    losses = [log["loss"] for log in made.state.log_history[:2]]
    check_against_trl(folder, "trainer", family, steps, losses, made.model.state_dict())


@pytest.mark.parametrize(("kind", "family"), [("trainer", "qwen2_vl"), ("sft", "gemma3")])
def test_each_sources_loss_is_logged_and_evaluated(folder, tmp_path, kind, family):
    rows = (folder / "sft.jsonl").read_text().splitlines(keepends=True)
    task, numbers, sources = cd.SFT(processor_for(family), 128, image_root=folder), {}, {}
    for name, has_images in {"photos": True, "text": False}.items():
        numbers[name] = tuple(
            n for n, count in enumerate(IMAGE_COUNTS) if bool(count) == has_images
        )
        (path := tmp_path / f"{name}.jsonl").write_text("".join(rows[n] for n in numbers[name]))
        sources[name] = cd.open_dataset(path, task)
    loader = cd.ChunkLoader(cd.CombinedDataset(sources), 2)
    settings = {"max_steps": 1, "gradient_accumulation_steps": 8}
    made = adapter_for(kind, family, loader, tmp_path, **settings)
    before = made.evaluate(cd.load(tmp_path / "photos.jsonl", task, batch_size=2))["eval_loss"]
    made.train()
    expected = {name: by_trl(folder, False, family, (own,))[0][0] for name, own in numbers.items()}
    log = next(each for each in made.state.log_history if "loss" in each)
    assert {name: log[f"loss/{name}"] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert before == pytest.approx(expected["photos"], rel=1e-3)


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_lora_on_packed_rows_trains_as_in_trl(folder, tmp_path, kind):
    family, is_dpo = "qwen2_vl", kind == "dpo"
    (step,) = steps_of(loader := loader_for(folder, kind, family, True), 1, 1)
    sides = {
        ChunkDPOTrainer if is_dpo else ChunkSFTTrainer: (loader, {}),
        DPOTrainer if is_dpo else SFTTrainer: (
            dataset_of(folder, kind, step),
            {"per_device_train_batch_size": len(step)},
        ),
    }
    weights = []
    for trainer, (data, sizes) in sides.items():
        args = arguments(tmp_path, DPOConfig if is_dpo else SFTConfig, **SETTINGS | sizes)
        options = {"train_dataset": data, "processing_class": processor_for(family)}
        lora = LoraConfig(r=2, target_modules=["qkv", "q_proj"])
        made = trainer(model_of(family), args=args, peft_config=lora, **options)
        made.train()
        weights.append({n: a for n, a in made.model.state_dict().items() if "lora_B" in n})
    torch.testing.assert_close(*weights, atol=1e-7, rtol=2e-3)
    assert all(each.any() for each in weights[0].values())


def test_accelerate_and_lightning_keep_what_a_batch_knows_of_its_images(folder):
    family, rate = "qwen2_vl", SETTINGS["learning_rate"]
    steps = steps_of(loader_for(folder, "sft", family, True), 2)
    _, expected = by_trl(folder, False, family, steps)

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), model_of(family)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), rate))
    batches = prepare_loader(accelerator, loader_for(folder, "sft", family, True))
    for _, batch in zip(range(4), batches, strict=False):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch.for_model(model)).loss)
            optimizer.step()
            optimizer.zero_grad()
    check_weights(family, model.state_dict(), expected)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model_of(family).train()

        def training_step(self, batch):
            return self.model(**batch.for_model(self.model)).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), rate)

    options = {"max_steps": 2, "accumulate_grad_batches": 2, "barebones": True}
    data = ChunkDataModule(loader_for(folder, "sft", family, True))
    lightning.Trainer(accelerator="cpu", **options).fit(module := Module(), datamodule=data)
    check_weights(family, module.model.state_dict(), expected)


def with_a_damaged_image(folder):
    """That of row 1, whose header and end are sound."""
    data = encoded(picture(49, 130))
    (write_data(folder) / "1-0.png").write_bytes(data[:100] + bytes(200) + data[300:])
    return folder


@pytest.mark.parametrize("pack", [True, False])
def test_dpo_trains_the_other_pairs_beside_a_skipped_image(folder, tmp_path, pack):
    loader = loader_for(with_a_damaged_image(tmp_path), "dpo", "idefics3", pack, 3, on_error="skip")
    (step,) = steps_of(loader, 3, 1)
    assert 1 in step
    made = adapter_for("dpo", "idefics3", loader, tmp_path, max_steps=1)
    with pytest.warns(cd.ChunkDataWarning, match="1-0.png"):
        made.train()
    others, loss = tuple(n for n in step if n != 1), made.state.log_history[0]["loss"]
    check_against_trl(folder, "dpo", "idefics3", (others,), [loss], made.model.state_dict())


@pytest.mark.filterwarnings("ignore:shuffle_dataset")
@pytest.mark.parametrize(
    ("kind", "family"), [*(("grpo", family) for family in FAMILIES), ("rloo", "qwen2_vl")]
)
def test_online_trainers_generate_and_train_as_trl(folder, tmp_path, kind, family):
    runs = []
    for data in prompts_of(folder, family, 4), dataset_of(folder, "prompts", range(8)):
        made, seen = online(kind, family, data, tmp_path, 4, max_steps=2)
        made.train()
        runs.append((made.model.state_dict(), seen))
    assert runs[0][1] == runs[1][1] and [*map(len, runs[0][1])] == [*IMAGE_COUNTS[:8]]
    check_weights(family, runs[0][0], runs[1][0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [1, 2])
def test_a_prompt_whose_image_is_skipped_is_not_generated_from(tmp_path, size):
    loader = prompts_of(with_a_damaged_image(tmp_path), "idefics3", size, on_error="skip")
    made, seen = online("grpo", "idefics3", loader, tmp_path, size, max_steps=3 if size == 1 else 2)
    made.train()
    assert seen == [[(40, 130)], [], [(67, 130)]]


@pytest.mark.filterwarnings("ignore:shuffle_dataset")
def test_a_resume_inside_a_generation_has_its_images(folder, tmp_path):
    settings = {"max_steps": 2, "num_iterations": 2, "save_strategy": "steps"}
    weights = []
    for checkpoint in None, str(tmp_path / "checkpoint-1"):
        loader = prompts_of(folder, "idefics3", 2)
        made, _ = online("grpo", "idefics3", loader, tmp_path, 2, **settings)
        made.train(checkpoint)
        weights.append(made.model.state_dict())
    check_weights("idefics3", *weights)


def test_mixed_prompts_are_refused_where_a_sharded_model_would_hang(folder, tmp_path):
    made, _ = online("grpo", "idefics3", prompts_of(folder, "idefics3", 2), tmp_path, 2)
    batches = iter(made.train_dataset)
    made.is_fsdp_enabled = True
    assert len(made._filled([next(batches)], 2)) == 2
    with pytest.raises(cd.ChunkDataError, match=r"others have none.* Train under DDP"):
        made._filled([next(batches)], 2)


def test_a_generation_is_shared_anew_where_only_some_ranks_had_images():
    text, pictured = (
        {"advantages": torch.zeros(1)},
        {"advantages": torch.ones(1), "images": [["a"]]},
    )
    for ranks, expected in ([text, pictured], [[], ["a"]]), ([pictured, text], [["a"], []]):
        (batch,), _ = Generation([[each] for each in ranks], 1, 2).share(0, (1, 1, 2), "cpu")
        assert batch["images"] == expected


def test_what_would_lose_or_misplace_images_is_refused_at_the_start(folder, tmp_path):
    other = new_processor("idefics3")
    other.image_processor.do_image_splitting = False
    other.tokenizer.chat_template = other.chat_template
    for processor in other, other.tokenizer:
        with pytest.raises(ValueError, match="Pass that processor as processing_class"):
            online("grpo", "idefics3", prompts_of(folder, "idefics3", 2), tmp_path, 2, processor)
    with pytest.raises(ValueError, match="reward models take no images"):
        pairs = loader_for(folder, "dpo", "idefics3", False)
        ChunkRewardTrainer("unused", arguments(tmp_path, RewardConfig), train_dataset=pairs)
    with pytest.raises(cd.ChunkDataError, match="give SFT, Preference or Prompts the model's"):
        list(cd.load(folder / "dpo.jsonl", cd.Unpaired(other, 128), batch_size=2))
    with pytest.raises(cd.ChunkDataError, match="takes none of pixel_values"):
        blind = make_model()
        loader = loader_for(folder, "sft", "idefics3", True)
        ChunkTrainer(blind, arguments(tmp_path, TrainingArguments), train_dataset=loader).train()
