"""Draw signs, and fine-tune SmolVLM on packed conversations to say what they mean.

python examples/vision.py            or            torchrun --nproc-per-node 2 examples/vision.py

A sign's meaning follows from its colour alone, so the model can answer only by looking.
"""

import argparse
import json
import random
from pathlib import Path

import torch
import torch.distributed as dist
from common import mean_over_ranks, say, start_ranks, stop_ranks
from PIL import Image, ImageDraw
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForImageTextToText, AutoProcessor

import chunkdata as cd

MEANINGS = {"red": "Red means stop.", "green": "Green means go.", "blue": "Blue means wait."}
EDGE = 256  # of an image as the model sees it. Its usual 17 tiles of 512 are too slow for a CPU.


def write_signs(folder, name, count):
    chance = random.Random(name)
    with open(folder / f"{name}.jsonl", "w") as file:
        for number in range(count):
            colour, size = [*MEANINGS][number % 3], (chance.randrange(120, 320), 160)
            image = Image.new("RGB", size, "white")
            sign = size[0] / 2, 80, chance.randrange(40, 60)
            ImageDraw.Draw(image).regular_polygon(sign, chance.choice([3, 4, 8]), fill=colour)
            image.save(folder / (path := f"{name}-{number}.jpg"))
            row = {"image": path, "question": "What now?", "response": MEANINGS[colour]}
            print(json.dumps(row), file=file)


def small_processor(name, config):
    tokens = (EDGE // config.vision_config.patch_size // config.scale_factor) ** 2
    sizes = {"size": {"longest_edge": EDGE}, "max_image_size": {"longest_edge": EDGE}}
    return AutoProcessor.from_pretrained(
        name, do_image_splitting=False, image_seq_len=tokens, **sizes
    )


def score(model, processor, args):
    """Each rank answers all questions, so that none waits for another."""
    right, task = [], cd.Prompts(processor, args.seq_len)
    for batch in cd.load(args.folder / "test.jsonl", task, batch_size=12, distributed=False):
        ids = model.generate(**batch.for_model(model), max_new_tokens=8, do_sample=False)
        said = processor.batch_decode(ids[:, batch["input_ids"].shape[1] :], True)
        right += [a.strip() == b for a, b in zip(said, batch.answers, strict=True) if b]
    return f"{sum(right)} of {len(right)} new signs right"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("runs/signs"), help="for the data")
    parser.add_argument("--signs", type=int, default=48, help="how many to train on")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    args = parser.parse_args()

    device = start_ranks()
    if dist.get_rank() == 0:
        args.folder.mkdir(parents=True, exist_ok=True)
        write_signs(args.folder, "train", args.signs)
        write_signs(args.folder, "test", 12)
    dist.barrier()

    bare = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32).to(device)
    bare.model.vision_model.requires_grad_(False)
    processor = small_processor(args.model, bare.config)
    say(f"before: {score(bare, processor, args)}")

    model = DistributedDataParallel(bare.train())
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, fused=True)
    loader = cd.load(args.folder / "train.jsonl", cd.SFT(processor, args.seq_len), batch_size=1)
    for step, batch in enumerate(loader):
        loss = model(**batch.for_model(model)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 4 == 0:
            say(f"step {step}  loss {mean_over_ranks(loss):.3f}")
    say(f"after: {score(bare.eval(), processor, args)}")


if __name__ == "__main__":
    main()
    stop_ranks()
