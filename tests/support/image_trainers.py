"""Rows with images that TRL's own trainers take too, and adapters that train on them."""

import functools

from transformers import TrainingArguments
from trl import DPOConfig, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer, SFTConfig

import chunkdata as cd
from chunkdata.integrations.transformers import ChunkTrainer
from chunkdata.integrations.trl import (
    ChunkDPOTrainer,
    ChunkGRPOTrainer,
    ChunkRLOOTrainer,
    ChunkSFTTrainer,
)
from tests.integrations.huggingface_job import arguments
from tests.support.data import write_jsonl
from tests.support.images import model_of, new_processor, picture

SETTINGS = {"logging_steps": 1, "save_strategy": "no", "learning_rate": 0.02}
# Rows 4 to 7 have no image, which makes a batch of text alone.
IMAGE_COUNTS = 1, 2, 0, 1, 0, 0, 0, 0, 1, 2, 1
ONLINE = {
    "grpo": (ChunkGRPOTrainer, GRPOTrainer, GRPOConfig),
    "rloo": (ChunkRLOOTrainer, RLOOTrainer, RLOOConfig),
}


@functools.cache
def processor_for(family):
    """With nothing after the stop token, which TRL would train and chunkdata would not."""
    processor = new_processor(family)
    processor.chat_template = processor.chat_template.replace("<|im_end|>\\n", "<|im_end|>")
    return processor


def said(role, text, images=0):
    parts = [{"type": "image"}] * images + [{"type": "text", "text": text}]
    return [{"role": role, "content": parts}]


def write_data(folder):
    """sft.jsonl, dpo.jsonl and prompts.jsonl, with their images."""
    prompts, answers, pairs = [], [], []
    for number, count in enumerate(IMAGE_COUNTS):
        names = [f"{number}-{place}.png" for place in range(count)]
        for place, name in enumerate(names):
            picture(40 + 9 * number, 130 - 60 * place, 2 * number + place).save(folder / name)
        prompts.append({"prompt": said("user", f"What is {number}?", count), "images": names})
        good = said("assistant", f"It shows {number}" + " and this" * (number % 3))
        answers.append(prompts[-1] | {"completion": good})
        pairs.append(prompts[-1] | {"chosen": good, "rejected": said("assistant", "A picture")})
    for name, rows in {"prompts": prompts, "sft": answers, "dpo": pairs}.items():
        write_jsonl(folder / f"{name}.jsonl", rows)
    return folder


def loader_for(folder, kind, family, pack, batch_size=1, **options):
    if kind == "dpo":
        task = cd.Preference(processor_for(family), 400, pack=pack)
    else:
        task, kind = cd.SFT(processor_for(family), 160, pack=pack), "sft"
    return cd.load(folder / f"{kind}.jsonl", task, batch_size=batch_size, shuffle=False, **options)


def adapter_for(kind, family, loader, output, **settings):
    """For two optimizer steps. `kind` is "trainer", "sft" or "dpo"."""
    model, processor = model_of(family), processor_for(family)
    config = {"trainer": TrainingArguments, "sft": SFTConfig, "dpo": DPOConfig}[kind]
    args = arguments(output, config, **SETTINGS | {"max_steps": 2} | settings)
    options = {"train_dataset": loader, "processing_class": processor}
    if kind == "dpo":
        return ChunkDPOTrainer(model, reference_for(family), args, **options)
    return (ChunkTrainer if kind == "trainer" else ChunkSFTTrainer)(model, args, **options)


def reference_for(family):
    """Unlike the policy, so that its log-probabilities do not cancel out."""
    model = model_of(family)
    model.lm_head.weight.data *= 0.9
    return model


def online(kind, family, data, output, prompts, processor=None, **settings):
    """It generates greedily, and cuts each prompt's two completions to unlike lengths."""
    ours, stock, config = ONLINE[kind]
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2 * prompts}
    greedy = {"max_completion_length": 3, "top_k": 1, "beta": 0.0, "shuffle_dataset": False}
    args, seen = arguments(output, config, **SETTINGS | sizes | greedy | settings), []

    def reward(completion_ids, images, **_):
        seen.extend([image.size for image in row] for row in images[::2])
        return [float(len(each)) for each in completion_ids]

    kind = ours if isinstance(data, cd.ChunkLoader) else stock
    options = {"train_dataset": data, "processing_class": processor or processor_for(family)}
    made = kind(model_of(family), reward, args, **options)
    generate = made._generate_single_turn

    def cut(*given):
        result = generate(*given)
        for completion in (result[0] if config is GRPOConfig else result)[::2]:
            del completion[1:]
        return result

    made._generate_single_turn = cut
    return made, seen


def prompts_of(folder, family, batch_size, **options):
    task = cd.Prompts(processor_for(family), 128)
    return cd.load(folder / "prompts.jsonl", task, batch_size=batch_size, shuffle=False, **options)
