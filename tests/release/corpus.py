"""The data behind the recorded states. Never change it: the states belong to these very bytes.

Every document is a run of numbers that no other has. "Light" data goes with caches of a few kB,
where each record's size counts. "Heavy" data is the same, padded with spaces to some MB, so that a
fill has several blocks and a decoder's memory decides how many chunks are open together.

Files whose bytes a library decides are stored in `STORED`. The others are made here.
"""

import json
import struct
from pathlib import Path

import numpy as np

STORED = Path(__file__).parent.parent / "fixtures" / "release-v1"
FIRST, DOCUMENTS = 10, 360
SHARDS = {"a": slice(0, 130), "b": slice(130, 240), "c": slice(240, 330), "d": slice(330, None)}


def documents(count=DOCUMENTS, first=FIRST):
    runs = []
    for number in range(count):
        length = 1 + number * number % 7 + 20 * (number % 53 == 0)
        runs.append(list(range(first, first + length)))
        first += length
    return runs


def texts(count=DOCUMENTS, first=FIRST, heavy=False):
    return [
        str(head)
        + " " * (1 + heavy * (16_000 + number * 7919 % 40_000))
        + " ".join(map(str, rest))
        + " 1"
        for number, (head, *rest) in enumerate(documents(count, first))
    ]


def rows(count=DOCUMENTS, first=FIRST, heavy=False):
    """With a field that no task reads."""
    return [
        {"html": "<p>" * (number % 11) * (1 + 100 * heavy), "text": text}
        for number, text in enumerate(texts(count, first, heavy))
    ]


def pairs(count=120):
    return [
        {"prompt": text, "chosen": f"Yes, {text}", "rejected": "No", "html": "<p>" * (number % 11)}
        for number, text in enumerate(texts(count))
    ]


def conversations(count=120):
    roles = "user", "assistant"
    return [
        {"messages": [{"role": roles[turn % 2], "content": text} for turn in range(turns)]}
        for number, text in enumerate(texts(count))
        for turns in [2 + 2 * (number % 3 == 0)]
    ]


def lines(items, end="\n"):
    return "".join(item + end for item in items).encode()


def jsonl(records):
    return lines(map(json.dumps, records))


ENCODERS = {
    "jsonl": jsonl,
    "json": lambda records: json.dumps(records, indent=1).encode(),
    "txt": lambda records: lines(row["text"] for row in records),
    "csv": lambda records: lines(["html,text", *(",".join(row.values()) for row in records)]),
}


def token_stream(count=3000, first=FIRST):
    return np.array([token for run in documents(count, first) for token in (*run, 0)])


def npy(array):
    header = repr({"descr": "<u2", "fortran_order": False, "shape": array.shape}).ljust(117) + "\n"
    return b"\x93NUMPY\1\0v\0" + header.encode() + array.astype("<u2").tobytes()


def llmc(tokens, magic, version, dtype):
    header = struct.pack("<3I", magic, version, len(tokens)).ljust(1024, b"\0")
    return header + tokens.astype(dtype).tobytes()


def megatron(runs):
    lengths = np.array([len(run) for run in runs])
    index = [
        struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(runs), len(runs) + 1),
        lengths.astype("<i4").tobytes(),
        (2 * (lengths.cumsum() - lengths)).astype("<i8").tobytes(),
        np.arange(len(runs) + 1).astype("<i8").tobytes(),
    ]
    return np.concatenate(runs).astype("<u2").tobytes(), b"".join(index)


def generated_files():
    for weight in "light", "heavy":
        records = rows(heavy=weight == "heavy")
        for kind, encode in ENCODERS.items():
            for name, shard in SHARDS.items():
                yield f"{weight}-{kind}/{name}.{kind}", encode(records[shard])
    for name, shard in SHARDS.items():
        yield f"paragraphs/{name}.txt", lines(texts()[shard], "\n\n")
        yield f"utf16/{name}.jsonl", b"\xff\xfe" + jsonl(rows()[shard]).decode().encode("utf-16-le")
    for number, text in enumerate(texts(60)):
        yield f"whole/{number:02}.txt", text.encode()
    for number, text in enumerate(texts(28, 5000)):
        yield f"singles/{number:02}.txt", text.ljust(150_000).encode()
    # Read beside heavy files, its small chunks make a window's size follow their memory closely.
    yield "beside.jsonl", jsonl(rows(120, 5000, heavy=True))
    yield "other.jsonl", jsonl(rows(150, 5000))
    yield "small.jsonl", jsonl(rows(25, 8000))
    yield "many.jsonl", jsonl(rows(2500))
    yield "untidy.jsonl", jsonl(rows()).replace(b'"text": "1', b'"text": 1', 9) + b'{"text": ""}\n'
    yield "pairs.jsonl", jsonl(pairs())
    yield "conversations.jsonl", jsonl(conversations())
    tokens = token_stream()
    yield "bare16.bin", tokens.astype("<u2").tobytes()
    yield "bare32.bin", tokens.astype("<u4").tobytes()
    yield "llmc16.bin", llmc(tokens, 20240520, 1, "<u2")
    yield "llmc32.bin", llmc(tokens, 20240801, 7, "<u4")
    yield "stream.npy", npy(tokens)
    yield "first.npy", npy(token_stream(DOCUMENTS))
    yield "second.npy", npy(token_stream(150, 5000))
    yield "rows.npy", npy(np.arange(FIRST, FIRST + 5 * DOCUMENTS).reshape(-1, 5))
    yield from zip(("megatron.bin", "megatron.idx"), megatron(documents()), strict=True)


def generate(folder):
    for name, content in generated_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
