"""Train a tiny Llama from raw text on 1 rank and again on 2, and show that it is the same run.

python examples/demo.py [--byte-tokenizer]

The text is Python's own documentation. Each run also audits the tokens that its model saw.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from common import mean_over_ranks, say, small_llama, start_ranks, stop_ranks
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from torch.distributed.run import main as torchrun
from torch.nn.parallel import DistributedDataParallel

import chunkdata as cd

GLOBAL_BATCH, SEQ_LEN = 4, 128
ROUNDING = 0.01  # Two ranks add up a gradient in another order than one.


class ByteTokenizer:
    """Any object with `encode` will do."""

    def encode(self, text):
        return list(text.encode())


def paragraphs(limit):
    """The start of the text behind `help()`, without repeats."""
    texts = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return list(dict.fromkeys(text for text in texts if len(text) > 40))[:limit]


def write_corpus(documents, folder):
    """Files of unequal sizes, which two ranks cannot share evenly."""
    cut = len(documents) // 7
    for number, part in enumerate(
        [documents[:cut], documents[cut : 3 * cut], documents[3 * cut :]]
    ):
        lines = (json.dumps({"text": text}) + "\n" for text in part)
        (folder / f"part-{number}.jsonl").write_text("".join(lines))


def train(loader, model):
    """One epoch. Returns each step's loss, and the rows that reached the model on any rank."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True)
    steps = []
    for batch in loader:
        loss = model(**batch.for_model(model)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        unpadded = zip(batch["input_ids"], batch["segment_ids"] > 0, strict=True)
        ranks = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, [ids[real].tolist() for ids, real in unpadded])
        rows = sorted(row for rank in ranks for row in rank)
        steps.append({"loss": mean_over_ranks(loss), "rows": rows})
    return steps


def audit(steps, expected):
    delivered = Counter(token for step in steps for row in step["rows"] for token in row)
    say(f"  tokens delivered: {delivered.total():,}")
    say(f"  tokens repeated:  {(delivered - expected).total():,}")
    say(f"  tokens lost:      {(expected - delivered).total():,}")
    return delivered == expected


def run_rank(args, folder):
    """Trains on the files in `folder`, and leaves a log of the steps there."""
    device = start_ranks()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    documents = paragraphs(args.documents)
    # The audit encodes the documents by itself, without chunkdata.
    if args.byte_tokenizer:
        tokenizer, eos = ByteTokenizer(), 256
        encoded = map(tokenizer.encode, documents)
    else:
        tokenizer, eos = "openai-community/gpt2", 50256
        reference = Tokenizer.from_file(hf_hub_download(tokenizer, "tokenizer.json"))
        encoded = (each.ids for each in reference.encode_batch(documents))
    expected = Counter(token for ids in encoded for token in [*ids, eos])
    say(f"Training on {ranks} x {device.type}, from {expected.total():,} tokens of raw JSONL")

    task = cd.Pretrain(tokenizer, SEQ_LEN, eos_token_id=eos)
    loader = cd.load(f"{folder}/*.jsonl", task, batch_size=GLOBAL_BATCH // ranks)
    steps = train(loader, DistributedDataParallel(small_llama(eos + 1, width=32).to(device)))
    passed = audit(steps, expected)
    stop_ranks()
    if not passed:
        sys.exit("The ranks did not see each token exactly once.")
    if rank == 0:
        Path(folder, f"{ranks}.log").write_text(json.dumps(steps))


def compare(one, two):
    """Prints the two loss curves side by side."""
    steps = list(zip(one, two, strict=True))
    print("\nstep  loss on 1 rank                on 2 ranks")
    for number in sorted({*range(0, len(steps), 1 + len(steps) // 12), len(steps) - 1}):
        losses = (step["loss"] for step in steps[number])
        bars = (f"{loss:7.4f} {'#' * round(20 * loss / one[0]['loss']):21}" for loss in losses)
        print(f"{number:4}", *bars)
    same = sum(a["rows"] == b["rows"] for a, b in steps)
    gap = max(abs(a["loss"] - b["loss"]) for a, b in steps)
    print(f"\n{same} of {len(steps)} steps held the same rows.")
    print(f"The losses differ by at most {gap:.0e}.")
    if same < len(steps) or gap > ROUNDING:
        sys.exit("The two runs are not the same.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--byte-tokenizer", action="store_true", help="needs no download")
    parser.add_argument("--documents", type=int, default=600, help="paragraphs to train on")
    parser.add_argument("--corpus", help=argparse.SUPPRESS)  # how the ranks learn the folder
    args = parser.parse_args()
    if args.corpus:
        run_rank(args, args.corpus)
        return
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(paragraphs(args.documents), Path(folder))
        run_rank(args, folder)
        launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        torchrun([*launch, __file__, *sys.argv[1:], f"--corpus={folder}"])
        compare(*(json.loads(Path(folder, f"{ranks}.log").read_text()) for ranks in (1, 2)))


if __name__ == "__main__":
    main()
