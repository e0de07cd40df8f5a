"""Rows with images that TRL's own trainers take too, and adapters that train on them."""

import functools

from transformers import TrainingArguments
from trl import DPOConfig, SFTConfig

import chunkdata as cd
from chunkdata.integrations.transformers import ChunkTrainer
from chunkdata.integrations.trl import ChunkDPOTrainer, ChunkSFTTrainer
from tests.integrations.huggingface_job import arguments
from tests.support.images import model_of, new_processor, picture, write_rows

SETTINGS = {"logging_steps": 1, "save_strategy": "no", "learning_rate": 0.02}
# Rows 4 to 7 have no image, which makes a batch of text alone.
IMAGE_COUNTS = 1, 2, 0, 1, 0, 0, 0, 0, 1, 2, 1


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
        write_rows(folder / f"{name}.jsonl", rows)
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
