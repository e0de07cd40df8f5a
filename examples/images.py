"""Draw shapes, write them once with `optimize`, and train a small classifier on them.

python examples/images.py            or            torchrun --nproc-per-node 2 examples/images.py
"""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from common import say, start_ranks, stop_ranks
from PIL import Image, ImageDraw, ImageOps
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import chunkdata as cd

SHAPES = ("disc", "frame", "cross")
SIZE = 24


def draw(number):
    """The costly step, done once. With real photos: open the file, and perhaps resize it."""
    rng, label = random.Random(number), number % len(SHAPES)
    image = Image.new("RGB", (SIZE, SIZE), tuple(rng.choices(range(60), k=3)))
    pen, colour = ImageDraw.Draw(image), tuple(rng.choices(range(150, 256), k=3))
    width = rng.randint(10, 16)
    left, top = rng.randint(0, SIZE - width - 1), rng.randint(0, SIZE - width - 1)
    right, bottom = left + width, top + width
    if SHAPES[label] == "disc":
        pen.ellipse((left, top, right, bottom), fill=colour)
    elif SHAPES[label] == "frame":
        pen.rectangle((left, top, right, bottom), outline=colour, width=2)
    else:
        pen.line((left, top, right, bottom), fill=colour, width=2)
        pen.line((left, bottom, right, top), fill=colour, width=2)
    return {"image": image, "label": label}


def augment(sample, rngs):
    """The cheap, random step, done in each epoch. With `rngs` it repeats after a resume."""
    image = ImageOps.mirror(sample["image"]) if rngs.random.random() < 0.5 else sample["image"]
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 - 0.5, sample["label"]


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(16, len(SHAPES)),
    )


def train(loader, epochs, device):
    model = DistributedDataParallel(classifier().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for epoch in range(loader.epoch, epochs):
        loader.dataset.reset(epoch)
        counts = torch.zeros(2, dtype=torch.int64, device=device)
        for batch in loader:
            # A batch is empty if the last step has fewer samples than there are ranks.
            images, labels = batch or (torch.zeros(0, 3, SIZE, SIZE), torch.zeros(0).long())
            logits, labels = model(images.to(device)), labels.to(device)
            loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
            (loss / loader.batch_size).backward()
            optimizer.step()
            optimizer.zero_grad()
            counts[0] += len(labels)
            counts[1] += (logits.argmax(1) == labels).sum()
        dist.all_reduce(counts)
        seen, right = counts.tolist()
        say(f"epoch {epoch}: {seen} images, {right / seen:.0%} right")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/images"))
    parser.add_argument("--images", type=int, default=1500)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, help="processes on each rank; 0 for none")
    args = parser.parse_args()
    device = start_ranks()

    summary = cd.optimize(
        draw,
        range(args.images),
        args.output,
        chunk_bytes="64MB",
        num_workers=args.workers,
        overwrite=True,
    )
    say(summary)
    with cd.load(args.output, batch_size=16, transform=augment) as loader:
        train(loader, args.epochs, device)


if __name__ == "__main__":  # Worker processes import this file.
    main()
    stop_ranks()
