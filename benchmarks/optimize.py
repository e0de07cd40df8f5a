"""`optimize` against `litdata.optimize`, and `tokenize` against the stock tokenizer.

python -m benchmarks.optimize [--data FILE] [--repeats N] [--quick]

A time covers the whole call, the start of its workers included, but not loading a tokenizer.
Workers import this module, so it imports neither chunkdata nor litdata at the top.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image

WORKERS = 2
CHUNK_BYTES = "64MB"


def features(number):
    values = np.arange(number, number + 512, dtype=np.float32)
    return {"id": number, "name": f"sample {number}", "values": values}


def photo(folder, number):
    return {"id": number, "image": Image.open(f"{folder}/{number % 100}.jpg")}


def draw_photos(folder):
    rng = np.random.default_rng(0)
    for number in range(100):
        blots = Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8))
        blots.resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")


@contextmanager
def printing_to_stderr():
    """Standard output is for the tables, and litdata's workers print to it."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def timed(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def check(condition, fault):
    if not condition:
        raise SystemExit(f"Wrong output: {fault}.")


def read_back(folder):
    import chunkdata as cd

    reader = cd.open_reader(folder)
    return chain.from_iterable(map(reader, range(len(reader))))


def check_samples(name, samples, fn, count):
    """Every id in order, and the content of some."""
    found = 0
    for sample in samples:
        check(sample["id"] == found, f"{name} gave sample {sample['id']} for {found}")
        for key, value in fn(found).items() if found % 97 == 0 else ():
            check(np.array_equal(sample[key], value), f"{name} changed {key} of sample {found}")
        found += 1
    check(found == count, f"{name} wrote {found} samples of {count}")


def time_optimize(name, fn, count, checked):
    import litdata

    import chunkdata as cd

    optimize = {"chunkdata": cd.optimize, "litdata": litdata.optimize}[name]
    options = {"chunk_bytes": CHUNK_BYTES, "num_workers": WORKERS, "keep_data_ordered": True}
    with tempfile.TemporaryDirectory() as scratch, printing_to_stderr():
        for variable in ("DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER"):
            os.environ[variable] = f"{scratch}/{variable}"
        folder = f"{scratch}/output"
        seconds = timed(optimize, fn, list(range(count)), folder, **options)
        if checked and name == "chunkdata":
            check_samples(name, read_back(folder), fn, count)
        elif checked:
            # It decodes images to tensors, or not, by what is installed: only count its samples.
            chunks = json.loads(Path(folder, "index.json").read_text())["chunks"]
            check(sum(chunk["chunk_size"] for chunk in chunks) == count, "litdata lost samples")
    return seconds


def tokenize_with_stock(tokenizer, data, output):
    """The usual script at its best: batches, on all cores, with no offsets."""
    eos = [tokenizer.token_to_id("<|endoftext|>")]
    with open(data, "rb") as lines, open(output, "wb") as tokens:
        while batch := list(islice(lines, 1000)):
            texts = [json.loads(line)["text"] for line in batch if line.strip()]
            rows = tokenizer.encode_batch_fast([text for text in texts if text])
            ids = chain.from_iterable(row.ids + eos for row in rows)
            np.fromiter(ids, "<u2").tofile(tokens)


def time_tokenize(data, repeats):
    """The seconds of each of our runs and of the stock tokenizer's one, and the tokens."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    import chunkdata as cd

    path, ours = hf_hub_download("openai-community/gpt2", "tokenizer.json"), []
    with tempfile.TemporaryDirectory() as scratch:
        reference, folder = Path(scratch, "stock.bin"), Path(scratch, "output")
        stock = Tokenizer.from_file(path)
        stock.encode_special_tokens = True  # Literals of control tokens stay text, as ours do.
        theirs = timed(tokenize_with_stock, stock, data, reference)
        expected = reference.read_bytes()
        for _ in range(repeats):
            task = cd.Pretrain(path, 2048)  # a new one, whose cache of words is cold
            ours.append(timed(cd.tokenize, data, task, folder, overwrite=True, progress=False))
            written = b"".join(file.read_bytes() for file in sorted(folder.glob("*.bin")))
            check(written == expected, "our tokens are not the stock tokenizer's")
    return ours, [theirs], len(expected) // 2


def row(work, rival, ours, theirs, target):
    def seconds(runs):
        extremes = f" ({min(runs):.2f} to {max(runs):.2f})" if len(runs) > 1 else ""
        return f"{statistics.median(runs):.2f}{extremes}"

    ratio = statistics.median(theirs) / statistics.median(ours)
    verdict = f"{target}x: {'reached' if ratio >= target else '**missed**'}"
    return f"| {work} | {seconds(ours)} | {rival} | {seconds(theirs)} | {ratio:.2f}x | {verdict} |"


def main():
    import tokenizers

    from benchmarks.cache import cached
    from benchmarks.corpus import default_corpus
    from benchmarks.peers import use_peers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help='JSONL with "text"')
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that all runs")
    args = parser.parse_args()
    use_peers()
    scale, repeats = (100, 1) if args.quick else (1, args.repeats)

    print("| Work | chunkdata, s | Rival | Rival, s | Speed-up | Target |\n" + "| --- " * 6 + "|")
    for title, fn, count in (
        ("samples of 2 KB", features, 100_000 // scale),
        ("JPEG images", partial(photo, str(cached("photos", draw_photos))), 3000 // scale),
    ):
        runs = {"chunkdata": [], "litdata": []}
        for repeat in range(repeats):
            for name, seconds in runs.items():
                seconds.append(time_optimize(name, fn, count, checked=repeat == 0))
        work = f"`optimize`, {count:,} {title}, {WORKERS} workers"
        print(row(work, "`litdata.optimize`", *runs.values(), 1), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        data = args.data or default_corpus()
        if args.quick:
            with open(data, "rb") as lines:
                data = Path(scratch, "head.jsonl")
                data.write_bytes(b"".join(islice(lines, 500)))
        ours, theirs, tokens = time_tokenize(data, repeats)
    work = f"`tokenize`, JSONL to {tokens / 1e6:.1f} million GPT-2 tokens"
    print(row(work, f"tokenizers {tokenizers.__version__}", ours, theirs, 10))


if __name__ == "__main__":
    main()
