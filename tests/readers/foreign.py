"""Samples, and writing and reading them with mosaicml-streaming and litdata themselves.

`python -m tests.readers.foreign write FOLDER` made tests/fixtures/foreign, with the releases in
benchmarks/peers.txt. `compare FOLDER` checks what those packages read against chunkdata.
"""

import importlib
import json
import os
import sys
import types
from decimal import Decimal
from pathlib import Path

import numpy as np
import torch

COUNT = 14
COLUMNS = {
    "id": "int",
    "text": "str",
    "blob": "bytes",
    "meta": "json",
    "any": "ndarray",
    "ids": "ndarray:uint16",
    "grid": "ndarray:float32:2,3",
    "small": "int8",
    "half": "float16",
    "huge": "str_int",
    "ratio": "str_float",
    "price": "str_decimal",
}


def text(n):
    return {"id": n, "text": " ".join(str(10 + 20 * n + word) for word in range(n % 5 + 1))}


def every_mds_type(n):
    return text(n) | {
        "blob": bytes(range(n)),
        "meta": {"é": [n, None, "語"]},
        "any": np.arange(2 * n + 2, dtype=["i8", "f4", "u1"][n % 3]).reshape(2, -1),
        "ids": np.arange(300 if n == 3 else n + 1, dtype="u2"),
        "grid": np.full((2, 3), n / 4, "f4"),
        "small": np.int8(-n),
        "half": np.float16(n / 2),
        "huge": 10**30 + n,
        "ratio": n / 7,
        "price": Decimal(n) / 100,
    }


def every_litdata_type(n):
    meta = [["a", "é"], [n, 2], [0.5], [True], [{"k": "v", "n": n, "x": 0.5, "b": True, "z": None}]]
    return text(n) | {
        "blob": bytes(range(n)),
        "meta": [*meta, [1, "a", [2]], []][n % 7],
        "inner": {"odd": bool(n % 2), "ratio": n / 7},
        "pair": (np.arange(n, dtype="u2"), np.full((2, n + 1), n / 4, "f4")),
        "vector": torch.arange(n),
        "matrix": torch.full((2, 3), n, dtype=torch.int16),
    }


def plain_rows(n):
    return text(n) | {"turns": [{"role": "user", "content": "é" * n}], "nothing": None}


def tokens(n):
    return np.append(np.arange(10 + 20 * n, 11 + 20 * n + n % 5), 0).astype("u2")


def mds(sample, columns=None, **options):
    def write(folder):
        for name in "vision", "text", "multimodal":  # These need torchvision.
            sys.modules.setdefault(f"streaming.{name}", types.ModuleType(name))
        writer = importlib.import_module("streaming").MDSWriter
        own = columns or {"id": "int", "text": "str"}
        with writer(out=str(folder), columns=own, **{"size_limit": 480, **options}) as shards:
            for n in range(COUNT):
                shards.write(sample(n))

    return sample, write


def litdata(sample, token_chunks=False, count=COUNT, **options):
    def write(folder):
        from litdata import TokensLoader
        from litdata.streaming.writer import BinaryWriter

        loader = TokensLoader() if token_chunks else None
        chunks = BinaryWriter(str(folder), item_loader=loader, **{"chunk_size": 8, **options})
        for n in range(count):
            chunks[n] = sample(n)
        chunks.done()
        chunks.merge()

    return sample, write


def with_ids(n):
    return text(n) | {"ids": tokens(n)}


ZSTD = {"compression": "zstd"}
WHOLE = ZSTD | {"compression_level": "chunk"}
READABLE = {
    "mds": mds(every_mds_type, COLUMNS, size_limit=2200),
    **{f"mds-{codec}": mds(text, compression=codec) for codec in ("gz", "bz2", "br", "snappy")},
    "mds-zstd": mds(text, compression="zstd:7"),
    "litdata": litdata(every_litdata_type),
    "litdata-arrow": litdata(plain_rows, **ZSTD),
    "litdata-frames": litdata(with_ids, compression_batch_size=3, **ZSTD),
    "litdata-samples": litdata(with_ids, compression_level="sample", **ZSTD),
    "litdata-whole": litdata(lambda n: text(n)["text"], **WHOLE),
    "litdata-tokens": litdata(tokens, True, chunk_size=25),
    "litdata-tokens-zstd": litdata(
        lambda n: torch.from_numpy(tokens(n).astype("i4")), True, chunk_size=25, **WHOLE
    ),
}
# Too large to keep.
LARGE = {
    "litdata-arrow-batches": litdata(plain_rows, count=900, chunk_size=800, **ZSTD),
    "litdata-many-frames": litdata(with_ids, count=900, chunk_size=800, **ZSTD),
    "litdata-mixed": litdata(lambda n: {"content": [[n], [str(n)]][n % 2]}, count=30),
    "litdata-long-tokens": litdata(lambda n: np.arange(n, 40_000), True, 2, chunk_size=10**6),
}
PICKLED = {
    "mds-pickle": mds(lambda n: {"thing": {n}}, {"thing": "pkl"}, size_limit=None),
    "litdata-pickle": litdata(lambda n: {"thing": {n}}),
}


def typed(value):
    """Plain data that is equal only if types, dtypes and shapes are too."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(typed, value))
    if isinstance(value, np.ndarray | torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.tolist()
    return typed(bytes(value)) if isinstance(value, memoryview) else (type(value), value)


def their_samples(folder):
    if folder.name.startswith("mds"):
        from streaming.base.compression import decompress
        from streaming.base.format import reader_from_json

        for entry in json.loads((folder / "index.json").read_text())["shards"]:
            if stored := entry["zip_data"]:
                data = decompress(entry["compression"], (folder / stored["basename"]).read_bytes())
                (folder / entry["raw_data"]["basename"]).write_bytes(data)
            yield from reader_from_json(str(folder), None, entry)
    else:
        from litdata import StreamingDataset, TokensLoader

        loader = TokensLoader(1) if "tokens" in folder.name else None
        for sample in StreamingDataset(str(folder), item_loader=loader):
            yield sample.item() if loader else sample


def main(command, root):
    import chunkdata as cd

    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    os.environ["LITDATA_CACHE_DIR"] = str(root / ".cache")
    for name, (_, write) in (READABLE | (LARGE if command == "compare" else PICKLED)).items():
        write(root / name)
    for name in READABLE | LARGE if command == "compare" else ():
        reader = cd.open_reader(root / name, chunk_bytes=100)
        ours = [sample for index in range(len(reader)) for sample in reader(index)]
        ours = np.concatenate(ours).tolist() if "tokens" in name else ours
        theirs = list(their_samples(root / name))
        assert len(theirs) >= COUNT and typed(ours) == typed(theirs), name
        print(name, "is the same")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).absolute())
