"""Train a tiny Llama on 2 ranks from Python's own documentation, and audit the tokens it saw.

python examples/demo.py [--byte-tokenizer]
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

RANKS, BATCH_SIZE, SEQ_LEN = 2, 2, 128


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


def train(loader, model, expected_tokens):
    """One epoch. Returns a count of the token ids that reached this rank's model."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True)
    seen, losses = Counter(), []
    for batch in loader:
        loss = model(**batch.for_model(model)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        seen.update(batch["input_ids"][batch["segment_ids"] > 0].tolist())
        losses.append(mean_over_ranks(loss))
        done = loader.stats.tokens / expected_tokens
        if loader.step == 1 or loader.step % 10 == 0 or done == 1:
            say(f"step {loader.step:4}  {done:4.0%}  loss {sum(losses) / len(losses):.2f}")
            losses.clear()
    return seen


def run_rank(args):
    """Whether the audit passed."""
    device = start_ranks()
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
    say(
        f"{len(documents):,} documents, {expected.total():,} tokens, {RANKS} ranks on {device.type}"
    )

    task = cd.Pretrain(tokenizer, SEQ_LEN, eos_token_id=eos)
    loader = cd.load(args.corpus, task, batch_size=BATCH_SIZE)
    model = DistributedDataParallel(small_llama(eos + 1, width=32).to(device))
    seen = train(loader, model, expected.total())

    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, seen)
    delivered = sum(counts, Counter())
    say(f"tokens delivered: {delivered.total():,}")
    say(f"tokens repeated:  {(delivered - expected).total():,}")
    say(f"tokens lost:      {(expected - delivered).total():,}")
    return delivered == expected


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--byte-tokenizer", action="store_true", help="needs no download")
    parser.add_argument("--documents", type=int, default=1000, help="paragraphs to train on")
    parser.add_argument("--corpus", help=argparse.SUPPRESS)  # how the ranks learn the folder
    args = parser.parse_args()
    if args.corpus:
        passed = run_rank(args)
        stop_ranks()
        if not passed:
            sys.exit("The ranks did not see each token exactly once.")
        return
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(paragraphs(args.documents), Path(folder))
        launch = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
        torchrun([*launch, __file__, *sys.argv[1:], f"--corpus={folder}"])


if __name__ == "__main__":
    main()
