"""Data that a release read by a rule that has been mended since, and its states on that data.

Record them with the release first on the path: `python tests/release/mended.py`.
"""

import gzip
import json
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np

import chunkdata as cd

FIXTURE = Path(__file__).parents[1] / "fixtures" / "mended_v2.json.gz"
EOS, FIRST, TOKENS = 2, 10, 40_000
LINES = 3000


def datatrove(folder):
    """Every id occurs once, and two documents in three lack their EOS."""
    ids, ends = np.arange(FIRST, FIRST + TOKENS), np.arange(20, TOKENS + 1, 20)
    ids[ends[::3] - 1] = EOS
    (folder / "0.ds").write_bytes(ids.astype("<u4").tobytes())
    (folder / "0.ds.index").write_bytes(ends.astype("<u8").tobytes())
    task = cd.Pretrain(None, 64, eos_token_id=EOS, pad_token_id=0)
    options = {"dtype": "uint32", "chunk_bytes": 8000, "cache_bytes": 40_000}
    return cd.open_dataset(folder / "0.ds", task, **options), set(ids.tolist()) - {EOS}


def lines(folder):
    """For tests that play a mended rule or a changed default."""
    rows = ({"input_ids": list(range(FIRST + 9 * n, FIRST + 9 * n + 9))} for n in range(LINES))
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = cd.Pretrain(None, 64, eos_token_id=EOS, pad_token_id=0)
    return cd.open_dataset(folder / "a.jsonl", task), set(range(FIRST, FIRST + 9 * LINES))


def excel(folder, **options):
    """Excel's "Unicode Text", which the release read as lines, its header among them."""
    text = "prompt\tanswer\r\n" + "".join(f"row\t{n}\r\n" for n in range(LINES))
    (folder / "a.txt").write_bytes(text.encode("utf-16"))
    return cd.load(folder / "a.txt", batch_size=4, collate_fn=list, **options)


def plain(folder, **options):
    (folder / "a.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(LINES)))
    return cd.load(folder / "a.jsonl", batch_size=4, collate_fn=list, **options)


def ids_of(batches):
    found = [each for batch in batches for each in batch["input_ids"].flatten().tolist()]
    return [each for each in found if each >= FIRST]


def record():
    records = {}
    for make in datatrove, lines:
        with tempfile.TemporaryDirectory() as folder:
            dataset, _ = make(Path(folder))
            holders = {"iterator": (iterator := iter(dataset), iterator, 200)}
            for streams in None, 4:
                loader = cd.ChunkLoader(dataset, 4, streams=streams)
                holders[f"streams={streams}"] = loader, loader, 50
            for name, (holder, batches, count) in holders.items():
                seen = ids_of(islice(batches, count))
                records[f"{make.__name__}, {name}"] = {"seen": seen, "state": holder.state_dict()}
    for make in excel, plain:
        with tempfile.TemporaryDirectory() as folder:
            loader = make(Path(folder))
            seen = [sample for batch in islice(loader, 50) for sample in batch]
            records[make.__name__] = {"seen": seen, "state": loader.state_dict()}
    FIXTURE.write_bytes(gzip.compress(json.dumps(records).encode(), mtime=0))


if __name__ == "__main__":
    record()
