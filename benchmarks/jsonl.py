"""Raw JSONL to shuffled, packed batches."""

import itertools
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import fastokens
import msgspec
import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, SEQ_LEN, Oracle, expect, timed_epoch
from benchmarks.corpus import read_texts
from benchmarks.inputs import EOS, derived, gpt2, reference_ids, repeated, size_name
from benchmarks.options import Options, run_alone
from benchmarks.packing import Tensors, packed, tensors_of, text_task
from benchmarks.peers import PIPELINES
from benchmarks.processes import Run, fresh, in_turn
from benchmarks.report import Findings, against, runs_table, speeds

SHARDS = 16  # Peers shuffle and share out whole files, so everyone reads several.
TEXTS_PER_CALL = 1000
SHUFFLE_BUFFER = 10_000

# Reads the texts of a folder, many at a time.
Texts = Callable[[], Iterable[list[str]]]


def with_chunkdata(folder: Path, oracle: Oracle) -> Run:
    load = partial(cd.load, folder, text_task(), batch_size=BATCH_SIZE)
    return timed_epoch(load, oracle)


def _stream(folder: Path) -> Any:
    import datasets

    files = sorted(map(str, folder.iterdir()))
    if worker := get_worker_info():  # `iter(batch_size)` does not share files out by itself
        files = files[worker.id :: worker.num_workers]
    return datasets.load_dataset("json", data_files=files, split="train", streaming=True)


def with_stock_datasets(folder: Path, oracle: Oracle) -> Run:
    import datasets  # noqa: F401 - before the clock starts
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(gpt2(), split_special_tokens=True)

    def tokenize(rows: dict[str, list[str]]) -> Any:
        texts = [text for text in rows["text"] if text]
        return tokenizer(texts, return_attention_mask=False, verbose=False)

    def batches() -> Iterator[Tensors]:
        rows = _stream(folder).select_columns("text").shuffle(seed=0, buffer_size=SHUFFLE_BUFFER)
        rows = rows.map(tokenize, batched=True, remove_columns="text")
        return packed(
            np.fromiter(itertools.chain(*([*ids, EOS] for ids in part["input_ids"])), np.uint16)
            for part in rows.iter(TEXTS_PER_CALL)
        )

    return timed_epoch(batches, oracle)


def datasets_texts(folder: Path) -> Texts:
    import datasets  # noqa: F401 - before the clock starts

    def read() -> Iterator[list[str]]:
        rows = _stream(folder).with_format("arrow").shuffle(seed=0, buffer_size=SHUFFLE_BUFFER)
        return (part["text"].to_pylist() for part in rows.iter(TEXTS_PER_CALL))

    return read


def zephon_texts(folder: Path) -> Texts:
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    def read() -> Iterator[list[str]]:
        source = StaticMixtureWorkSource(
            [Dataset.from_path("text", str(folder))],
            {"text": 1.0},
            shuffle_within_shard=True,
            exhausted_policy="redistribute",
        )
        for batch in Pipeline(source).batch(TEXTS_PER_CALL, drop_last=False):
            yield [record.payload["text"] for record in batch.records]

    return read


def plain_texts(folder: Path) -> Texts:
    """No loader at all: it holds a whole file, mixes no files, and cannot resume."""

    def read() -> Iterator[list[str]]:
        decoder = msgspec.json.Decoder()
        for path in sorted(folder.iterdir()):
            texts = [row["text"] for row in decoder.decode_lines(path.read_bytes())]
            random.Random(0).shuffle(texts)
            yield texts

    return read


def _fast_tokenizer() -> Any:
    """Its first call sets up its tables, which `Pretrain` does before the clock starts too."""
    tokenizer = fastokens.Tokenizer.from_file(str(gpt2() / "tokenizer.json"))
    tokenizer.encode_batch_flat(["Hello, world!"])
    return tokenizer


class TokenRuns(IterableDataset[NDArray[Any]]):
    def __init__(self, texts: Texts) -> None:
        self._texts, self._tokenizer = texts, _fast_tokenizer()

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return map(self._encode, self._texts())

    def _encode(self, texts: list[str]) -> NDArray[Any]:
        texts = [text for text in texts if text]
        ids, offsets = self._tokenizer.encode_batch_flat(texts, split_special_tokens=True)
        return np.insert(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")[1:], EOS)


def with_fastokens(
    source: Callable[[Path], Texts], workers: int, folder: Path, oracle: Oracle
) -> Run:
    if workers:  # The workers take the cores, and a thread pool would not survive their fork.
        os.environ["FASTOKENS_BPE_THREADS"] = "1"
    runs = TokenRuns(source(folder))
    # A hop between processes is dear, so workers send long runs of ids rather than batches.
    loader = DataLoader(runs, batch_size=None, num_workers=workers)
    return timed_epoch(lambda: packed(run.numpy() for run in loader), oracle)


def _convert(folder: Path, target: Path) -> None:
    from litdata.streaming.writer import BinaryWriter

    # Small chunks, so that each of a Pipeline's lanes has some.
    chunks = BinaryWriter(str(target), chunk_bytes=1 << 20)
    texts = (text for path in sorted(folder.iterdir()) for text in read_texts(path))
    for number, text in enumerate(texts):
        chunks[number] = {"text": text}
    chunks.done()
    chunks.merge()


def _without_padding(rows: list[dict[str, Any]]) -> Tensors:
    return tensors_of(np.concatenate([row["input_ids"][: row["cu_seqlens"][-1]] for row in rows]))


def with_pipeline(converted: Path, how: dict[str, Any], _: Path, oracle: Oracle) -> Run:
    from litdata import Pipeline

    encode = partial(_fast_tokenizer().encode_batch_flat, split_special_tokens=True)
    # It passes no options to a tokenizer, and the corpus mentions special tokens.
    tokenizer = SimpleNamespace(
        encode_batch_flat=encode, encode=lambda text: np.frombuffer(encode([text])[0], "<u4")
    )

    def batches() -> Iterable[Tensors]:
        texts = Pipeline.from_path(str(converted), batch_decode=1, **how)
        rows = texts.tokenize(tokenizer, eos_token_id=EOS).pack(SEQ_LEN, flush_every_k_chunks=0)
        return rows.batch(BATCH_SIZE, collate_fn=_without_padding)

    return timed_epoch(batches, oracle)


def tokenizer_alone(threads: int, folder: Path, oracle: Oracle) -> Run:
    if threads > 1:
        os.environ["FASTOKENS_BPE_THREADS"] = "1"
    encode = partial(_fast_tokenizer().encode_batch_flat, split_special_tokens=True)
    parts = [read_texts(path) for path in sorted(folder.iterdir())]
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        results = list((pool.map if threads > 1 else map)(encode, parts))
        seconds = time.perf_counter() - start
    id_sum = sum(int(np.frombuffer(ids, "<u4").sum()) for ids, _ in results)
    expect("The sum of all ids", id_sum + EOS * sum(map(len, parts)), oracle.id_sum)
    return {"speed": oracle.tokens / seconds / 1e6, "seconds": seconds}


def race(options: Options, copies: int) -> Findings:
    """The slow peers take part only on one copy of the corpus."""
    folder = repeated(options.data, copies, files=SHARDS * copies)
    oracle, size = Oracle(reference_ids(options.data), copies), size_name(options.data, copies)
    converted = derived(
        options.data, f"litdata-text-{copies}", lambda at: fresh(partial(_convert, folder, at))
    )
    stock, zephon = "datasets streaming, as it comes", "Zephon + fastokens"
    slow = {stock: with_stock_datasets, zephon: partial(with_fastokens, zephon_texts, 0)}
    peers = {
        "datasets streaming + fastokens": partial(with_fastokens, datasets_texts, 0),
        "datasets streaming + fastokens, 2 workers": partial(with_fastokens, datasets_texts, 2),
        **{name: partial(with_pipeline, converted, how) for name, how in PIPELINES.items()},
    }
    alone = {
        "fastokens alone, on its own 2 threads": partial(tokenizer_alone, 1),
        "fastokens alone, called from 2 threads": partial(tokenizer_alone, 2),
    }
    calls: dict[str, Callable[[Path, Oracle], Run]] = {
        "chunkdata": with_chunkdata,
        **(slow if copies == 1 else {}),
        **peers,
        "plain loop + fastokens": partial(with_fastokens, plain_texts, 0),
        **alone,
    }
    repeats = {name: options.fewer_repeats if name in slow else options.repeats for name in calls}
    runs = in_turn({name: partial(call, folder, oracle) for name, call in calls.items()}, repeats)
    rivals = runs.keys() & {*peers, zephon}
    targets = [
        against(f"{size} of JSONL against the best peer", runs, rivals, "x", 1.4, 2),
        against(f"{size} of JSONL as a share of the tokenizer alone", runs, alone, "%", 65, 85),
    ]
    if copies == 1:
        targets += [against("Raw JSONL against datasets as it comes", runs, [stock], "x", 20, 50)]
    head = f"{size}, {oracle.tokens / 1e6:.0f} million tokens"
    table = runs_table(head, runs, speed="Million tokens a second", first="First batch, s")
    panels = {f"{size} of raw JSONL, million tokens a second": speeds(runs)}
    return Findings(table, targets, runs, panels)


def measure(options: Options) -> Findings:
    new, long = race(options, 1), race(options, 2 * options.copies)
    note = (
        "GPT-2 tokens, from opening the files to the last batch. Tokenizers are freshly loaded. "
        "In the first table all text is new, so their caches stay cold. The second repeats the "
        "corpus, so start-up counts for little, but the tokenizer is faster than on new text. The "
        "plain loop is no loader: it shuffles only within a file, and cannot resume. litdata's "
        "Pipeline has fastokens too. It reads the text in its own format, and the conversion is "
        "not timed."
    )
    markdown = "\n\n".join([note, new.markdown, long.markdown])
    runs = {"new": new.runs, "repeated": long.runs}
    return Findings(markdown, new.targets + long.targets, runs, new.panels | long.panels)


if __name__ == "__main__":
    run_alone(measure, __doc__)
