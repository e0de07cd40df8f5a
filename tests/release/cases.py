"""What was recorded. Add cases if you like, but never change one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import chunkdata as cd
from tests.release import corpus
from tests.release.corpus import STORED
from tests.release.oracle import Contents
from tests.support.data import NumberTokenizer

LIGHT = {"chunk_bytes": 1500, "cache_bytes": 4000, "seed": 5}
HEAVY = {"chunk_bytes": 60_000, "cache_bytes": "7MB", "seed": 5}
LONG_CHUNKS = {"chunk_bytes": 100_000, "cache_bytes": 2000, "seed": 5}
PARQUET = STORED / "light-parquet"
CODECS = "gz", "zst", "bz2", "xz"

# A stop is the layouts (ranks, batch size, accumulation steps) that a run went through, the
# epoch, and what its state must be, if anything, beyond lying as deep as can be.
ONE_RANK = ([(1, 6, 1)], 0, None)
RESIZED = ([(3, 2, 1), (2, 3, 1)], 0, "resized")
RESIZED_TWICE = ([(2, 2, 1), (4, 1, 1), (3, 2, 1)], 1, "resized twice")
IN_GROUP = ([(2, 2, 3)], 0, "in a group")
HAND_OVER = ([(3, 2, 1)], 0, "hand-over")
ALL_STOPS = ONE_RANK, RESIZED, RESIZED_TWICE, IN_GROUP, HAND_OVER


@dataclass(frozen=True)
class Case:
    dataset: Callable  # of the folder of generated files
    deep: str  # where a state is best taken: in a later "fill", "block", "window", "lap"
    stops: tuple = (ONE_RANK, RESIZED)
    options: dict = field(default_factory=dict)
    unit: str = "number"  # what arrives once: each "number", "target" or "segment"
    ends: str = "all"  # with "all" sources, the "first", the "phases", a "whole step", or "never"
    # Where not all is delivered: each source's number of documents, and its first number.
    sources: tuple = ((corpus.DOCUMENTS, 10), (150, 5000), (25, 8000))


@cache
def smol():
    return cd.SFT("HuggingFaceTB/SmolLM2-135M-Instruct", 8).tokenizer


@cache
def chat(task, seq_len=256, **options):
    return task(smol(), seq_len, **options)


def numbers(seq_len=16, **options):
    return cd.Pretrain(NumberTokenizer(), seq_len, **options)


def ids(seq_len=128):
    return cd.Pretrain(None, seq_len, eos_token_id=0)


def files(names, task=numbers, sizes=LIGHT, **options):
    """A name is that of a generated file, or the whole path of a stored one."""
    names = names if isinstance(names, list) else [names]
    return lambda folder: cd.open_dataset(
        [folder / name for name in names], task and task(), **sizes | options
    )


class Chunks(cd.ChunkDataReader):
    """Chunks of very unequal sizes, some of them empty."""

    def __init__(self, samples, lazy=False, scale=1):
        self.chunks, self.lazy = [], lazy
        while samples:
            size = scale * (7, 0, 31, 2, 12, 55, 1)[len(self.chunks) % 7]
            self.chunks.append(samples[:size])
            samples = samples[size:]

    def __len__(self):
        return len(self.chunks)

    def __call__(self, index):
        return iter(self.chunks[index]) if self.lazy else self.chunks[index]


class Backwards(cd.DistributedChunkSampler):
    def __iter__(self):
        order = [(self.epoch - place) % self.num_chunks for place in range(self.num_chunks)]
        return iter(order[self.rank :: self.num_replicas])


def custom(task=None, count=corpus.DOCUMENTS, first=10, lazy=False, scale=1, **options):
    options = {"cache_samples": 40, "seed": 5} | options
    return lambda folder: cd.open_dataset(
        Chunks(corpus.texts(count, first), lazy, scale), task and task(), **options
    )


def backwards(folder):
    reader = Chunks(corpus.texts(), lazy=True)
    sampler = Backwards(None, num_chunks=len(reader), shuffle=True, seed=5)
    return cd.ChunkDataset(sampler, reader, cache_samples=40)


def of_reader(make_reader, task=numbers, **options):
    options = {"cache_bytes": 3000, "cache_samples": 40, "seed": 5} | options
    return lambda folder: cd.open_dataset(make_reader(folder), task and task(), **options)


def opened(name):
    return lambda folder: cd.open_reader(folder / name, chunk_bytes=1500)


def long_parquet(folder):
    """Only a chunk of over eight pieces keeps its reader open, and is charged for it."""
    return cd.open_reader(
        [STORED / "long-parquet", folder / "singles"], chunk_bytes="20MB", document="file"
    )


def side(make_reader, **options):
    fractions = {"train": 0.8, "validation": 0.2}
    options = {"key": "record"} | options  # the released default, which a state must ask for
    return lambda folder: cd.split(make_reader(folder), fractions, **options)["train"]


def mixture(sources, **options):
    return lambda folder: cd.CombinedDataset(
        {name: make(folder) for name, make in sources.items()}, **options
    )


def parallel(join):
    sources = files("light-jsonl", None), custom(count=300, first=5000, lazy=True, seed=6)
    return lambda folder: cd.ParallelDataset([make(folder) for make in sources], join)


def joined(samples, rngs):
    return {"first": samples[0]["text"], "second": samples[1], "coin": rngs.random.random() < 0.5}


def thinned(row, rngs):
    """What it drops follows from the row, and what it adds from the generator."""
    if not row["html"]:
        return None
    return {"text": row["text"] + " 1" * rngs.random.randrange(3)}


def shifting(step):
    return {"web": 1 + step % 5, "code": 2, "small": 1}


WEB, CODE, SMALL = files("light-jsonl"), files("other.jsonl"), files("small.jsonl")
THREE = {"web": WEB, "code": CODE, "small": SMALL}
WEIGHTS = {"web": 0.5, "code": 0.3, "small": 0.2}
CUSTOM = {"long": custom(lazy=True), "short": custom(count=90, first=5000, scale=3)}
AS_LISTS = {"collate_fn": list}
ONE_STOP = (RESIZED,)

CASES = {
    "jsonl": Case(WEB, "fill window", ALL_STOPS),
    "jsonl, no task": Case(files("light-jsonl", None), "fill window", ALL_STOPS),
    "jsonl, no task, blocks": Case(
        files("many.jsonl", None, chunk_bytes=9000, cache_bytes=150_000),
        "block window",
        (([(1, 64, 1)], 0, None),),
    ),
    "jsonl, heavy": Case(files("heavy-jsonl", sizes=HEAVY), "block window", ALL_STOPS),
    "jsonl, unshuffled": Case(files("light-jsonl", shuffle=False), "window"),
    "jsonl, chunks shuffled": Case(files("light-jsonl", shuffle_cache=False), "window"),
    "jsonl, drop_last": Case(WEB, "window", options={"drop_last": True}, ends="whole step"),
    "jsonl, bad records": Case(files("untidy.jsonl", on_error="skip"), "window"),
    "jsonl, transform": Case(files("light-jsonl", transform=thinned), "window"),
    "jsonl, utf-16": Case(files("utf16"), "fill", ONE_STOP),
    "paragraphs": Case(files("paragraphs", document="paragraph"), "window", ONE_STOP),
    "whole files": Case(files("whole", None, document="file", cache_bytes=600), "window", ONE_STOP),
    **{
        f"{kind}{suffix}": Case(files(f"{weight}-{kind}", task, sizes), deep, stops)
        for kind in ("json", "txt", "csv")
        for suffix, weight, task, sizes, deep, stops in [
            ("", "light", numbers, LIGHT, "window", (ONE_RANK, RESIZED)),
            (", no task", "light", None, LIGHT, "", ONE_STOP),
            (", heavy", "heavy", numbers, HEAVY, "window", (ONE_RANK,)),
        ]
    },
    **{
        kind: Case(files(STORED / f"light-{kind}"), "fill window")
        for kind in ("feather", "arrow", "tar.gz", "json.gz", "txt.zst", "csv.xz")
    },
    **{
        f"{kind}, no task": Case(files(STORED / f"light-{kind}", None), "fill", ONE_STOP)
        for kind in ("feather", "arrow", "tar.gz", "jsonl.bz2")
    },
    "parquet": Case(files(PARQUET), "window"),
    "parquet, long chunks": Case(files(PARQUET, sizes=LONG_CHUNKS), "fill window"),
    "parquet, no task": Case(files(PARQUET, None, LONG_CHUNKS), "fill", ONE_STOP),
    "parquet, transform": Case(files(PARQUET, transform=thinned), "window", ONE_STOP),
    "jsonl.gz, one file": Case(files(STORED / "light-jsonl.gz/a.jsonl.gz"), "fill", ALL_STOPS),
    **{
        f"{kind}, heavy": Case(
            files([STORED / f"heavy-{kind}", "beside.jsonl"], sizes=HEAVY),
            "window" if kind in ("parquet", "feather") else "fill",
            (ONE_RANK,),
        )
        for kind in ("parquet", "feather", "arrow.zst", "tar.gz", *(f"jsonl.{c}" for c in CODECS))
    },
    "parquet, heavy and long": Case(
        of_reader(long_parquet, cache_bytes="14MB"), "fill", (ONE_RANK,)
    ),
    "optimize": Case(files(STORED / "optimized"), "window"),
    "optimize, no task": Case(files(STORED / "optimized", None), "block", ONE_STOP),
    "tokenize, pretrain": Case(files(STORED / "tokenized", partial(ids, 16)), "window", ONE_STOP),
    "tokenize, sft": Case(
        files(STORED / "tokenized-sft", lambda: cd.SFT(None, 192)), "", ONE_STOP, unit="segment"
    ),
    "bare uint16": Case(files("bare16.bin", ids, dtype="uint16"), "window"),
    "bare uint32": Case(files("bare32.bin", ids, dtype="uint32"), "window", ONE_STOP),
    "llm.c uint16": Case(files("llmc16.bin", ids), "window", ONE_STOP),
    "llm.c uint32": Case(files("llmc32.bin", ids, chunk_bytes=9000), "window", ONE_STOP),
    "npy": Case(files("stream.npy", ids), "window", ONE_STOP),
    "npy of rows": Case(files("rows.npy", partial(ids, 16), chunk_bytes=400), "window"),
    "megatron": Case(files("megatron.bin", partial(ids, 16), chunk_bytes=400), "window"),
    "megatron, no task": Case(
        files("megatron.bin", None, chunk_bytes=400), "window", ONE_STOP, AS_LISTS
    ),
    "SequenceReader": Case(
        of_reader(lambda _: cd.SequenceReader(corpus.rows(), chunk_size=17), None), "window"
    ),
    "TokenArrayReader": Case(
        of_reader(lambda _: cd.TokenArrayReader(corpus.token_stream(), chunk_bytes=5000), ids),
        "window",
    ),
    "IterableReader": Case(of_reader(lambda _: cd.IterableReader(corpus.texts())), "fill"),
    "best fit": Case(files("light-jsonl", partial(numbers, packing="best_fit")), "window"),
    "stride": Case(files("light-jsonl", partial(numbers, stride=11)), "window", unit="target"),
    "not isolated": Case(
        files("light-jsonl", partial(numbers, isolate_documents=False)), "window", ONE_STOP
    ),
    **{
        name: Case(files(path, task, cache_bytes=6000), "window", stops, unit="segment")
        for name, path, task, stops in [
            ("sft", "conversations.jsonl", partial(chat, cd.SFT), (RESIZED, IN_GROUP)),
            ("sft, unpacked", "conversations.jsonl", partial(chat, cd.SFT, pack=False), ONE_STOP),
            ("sft, each", "conversations.jsonl", partial(chat, cd.SFT, 80, turns="each"), ONE_STOP),
            ("sft, parquet", STORED / "pairs.parquet", partial(chat, cd.SFT), (ONE_RANK,)),
            ("preference", STORED / "pairs.parquet", partial(chat, cd.Preference), (ONE_RANK,)),
            (
                "preference, packed",
                "pairs.jsonl",
                partial(chat, cd.Preference, pack=True),
                (ONE_RANK, RESIZED),
            ),
            ("prompts", STORED / "pairs.parquet", partial(chat, cd.Prompts), (ONE_RANK,)),
        ]
    },
    "custom lists": Case(custom(), "window", ALL_STOPS),
    "custom iterators": Case(custom(lazy=True), "fill window", ALL_STOPS),
    "custom iterators, task": Case(custom(numbers, lazy=True), "fill window"),
    "custom, blocks": Case(
        custom(partial(numbers, 256), 4500, scale=60, cache_samples=5000), "block", (ONE_RANK,)
    ),
    "sampler subclass": Case(backwards, "fill window", (ONE_RANK, RESIZED, RESIZED_TWICE)),
    "split": Case(of_reader(side(opened("light-jsonl"))), "fill window"),
    "split of parquet": Case(of_reader(side(opened(PARQUET))), "window", ONE_STOP),
    "split by key": Case(
        of_reader(side(opened("light-csv"), key=lambda row: row["text"])), "fill", ONE_STOP
    ),
    "split of a custom reader": Case(
        of_reader(side(lambda _: Chunks(corpus.texts(), lazy=True)), None), "fill window"
    ),
    "subsample": Case(
        of_reader(lambda folder: cd.subsample(opened("light-jsonl")(folder), 0.6)), "window"
    ),
    "mixture": Case(mixture(THREE), "fill window", ALL_STOPS),
    "mixture, heavy": Case(
        mixture(
            {
                "web": files("heavy-jsonl", sizes=HEAVY, cache_bytes="10MB"),
                "code": files("beside.jsonl", sizes=HEAVY, cache_bytes="10MB"),
            }
        ),
        "window",
        (ONE_RANK,),
    ),
    "mixture, per stream": Case(mixture(THREE, batching_method="per_stream"), "window"),
    "mixture, until one ends": Case(
        mixture({"web": WEB, "code": CODE}, weights=[0.65, 0.35], iterate_over_all=False),
        "window",
        ends="first",
    ),
    "mixture, cycling": Case(
        mixture(THREE, weights=WEIGHTS, cycle=True, seed=3),
        "window lap",
        (ONE_RANK, RESIZED, RESIZED_TWICE, IN_GROUP),
        ends="never",
    ),
    "mixture, weights by step": Case(
        mixture(THREE, weights=shifting, cycle=True), "window lap", ends="never"
    ),
    "mixture, cycling per stream": Case(
        mixture(THREE, weights=WEIGHTS, cycle=True, batching_method="per_stream"),
        "window lap",
        ends="never",
    ),
    "mixture of custom readers, cycling": Case(
        mixture(CUSTOM, weights=[1, 2], cycle=True),
        "fill lap",
        ends="never",
        sources=((corpus.DOCUMENTS, 10), (90, 5000)),
    ),
    "mixture of custom readers": Case(mixture(CUSTOM), "fill window"),
    "parallel": Case(
        parallel(joined), "fill window", ends="first", sources=((corpus.DOCUMENTS, 10), (300, 5000))
    ),
}

# Iterated without a ChunkLoader, as StatefulDataLoader does.
ITERATED = (
    "jsonl",
    "jsonl, no task, blocks",
    "jsonl.gz, heavy",
    "parquet",
    "custom iterators",
    "sampler subclass",
    "split",
)


def one(count=corpus.DOCUMENTS, first=10, **options):
    return Contents([corpus.documents(count, first)], **options)


def several(*sources, **options):
    return Contents([corpus.documents(*each) for each in sources], **options)


def contents_of(name):
    """What the raw data of a case holds."""
    case, documents = CASES[name], corpus.documents()
    if name.startswith(("split", "subsample")) or name == "sft, each":
        return Contents(None)  # A hash or a chat template decides what is kept.
    if case.unit == "segment":
        count = 70 if name == "tokenize, sft" else 120
        return one(count, added=None, segments=1 + name.startswith("preference"))
    if name.endswith("transform"):
        return Contents([[run for n, run in enumerate(documents) if n % 11]], added="random")
    if name.startswith(("bare", "llm.c")) or name in ("npy", "TokenArrayReader"):
        return one(3000, added=1)
    if name.startswith("megatron"):
        return one(added=1)
    if name == "jsonl, bad records":
        broken = [run for run in documents if str(run[0]).startswith("1")][:9]
        return Contents([[run for run in documents if run not in broken]])
    if name == "npy of rows":
        return Contents([[range(n, n + 5) for n in range(10, 1810, 5)]], added=1)
    if name.endswith(", heavy") and name.split(",")[0] not in corpus.ENCODERS:
        return several((360, 10), (120, 5000))
    sources = {
        "jsonl, no task, blocks": [(2500, 10)],
        "whole files": [(60, 10)],
        "jsonl.gz, one file": [(130, 10)],
        "parquet, heavy and long": [(520, 10_000), (28, 5000)],
        "custom, blocks": [(4500, 10)],
        "mixture of custom readers": [(360, 10), (90, 5000)],
        "mixture, until one ends": case.sources[:2],
    }.get(name, case.sources if name.startswith(("mixture", "parallel")) else [(360, 10)])
    return several(*sources, in_order=name == "jsonl, unshuffled")
