"""Conversations about JPEGs of the sizes that cameras and the web give, made from noise."""

import json
import os
import random
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.cache import cached

SIZES = (
    *((4032, 3024), (3264, 2448), (2048, 1536), (1920, 1080), (1600, 1200), (1280, 720)),
    *((1024, 768), (1080, 1080), (800, 1200), (640, 480), (500, 375), (1500, 500)),
)
_ORIENTATION, _UPRIGHT, _SIDEWAYS = 0x0112, 1, 6
_ROW_GROUP = 16
_WORDS = "the a red small dog tree house road light stands near behind two people with and on"


def _photo(size: tuple[int, int], seed: int) -> Image.Image:
    """Shapes at several scales, and grain, so that it compresses about as a photograph does."""
    generator, image = np.random.default_rng(seed), Image.new("RGB", size)
    for cells, share in (4, 1.0), (40, 0.35), (size[0] // 8, 0.15), (size[0] // 2, 0.06):
        shape = max(1, cells * size[1] // size[0]), cells, 3
        layer = Image.fromarray(generator.integers(256, size=shape, dtype=np.uint8))
        image = Image.blend(image, layer.resize(size, Image.Resampling.BILINEAR), share)
    return image


def _write_photos(folder: Path) -> None:
    for number, size in enumerate(SIZES):
        exif = Image.Exif()
        exif[_ORIENTATION] = _UPRIGHT if number % 3 else _SIDEWAYS
        _photo(size, number).save(folder / f"{number}.jpg", quality=90, exif=exif)


def photos() -> Path:
    return cached("photos", _write_photos)


def conversations(count: int) -> list[dict[str, Any]]:
    """In TRL's form. Of every ten, three have no image and one has two."""
    chance, rows = random.Random(0), []

    def message(role: str, words: float, images: int = 0) -> dict[str, Any]:
        text = " ".join(chance.choices(_WORDS.split(), k=1 + min(int(words), 600)))
        parts = [{"type": "image"}] * images + [{"type": "text", "text": text}]
        return {"role": role, "content": parts}

    for number in range(count):
        images = (1, 0, 1, 1, 2, 0, 1, 1, 0, 1)[number % 10]
        question = message("user", chance.lognormvariate(2.5, 0.6), images)
        answer = message("assistant", chance.lognormvariate(4.3, 0.9))
        names = [f"{chance.randrange(len(SIZES))}.jpg" for _ in range(images)]
        rows.append({"messages": [question, answer], "images": names})
    return rows


def _write_named(count: int, folder: Path) -> None:
    lines = (json.dumps(row) + "\n" for row in conversations(count))
    (folder / "chats.jsonl").write_text("".join(lines))


def _write_embedded(count: int, folder: Path) -> None:
    files = {path.name: path.read_bytes() for path in photos().iterdir()}
    rows = [
        row | {"images": [{"bytes": files[name], "path": name} for name in row["images"]]}
        for row in conversations(count)
    ]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, folder / "chats.parquet", _ROW_GROUP, use_dictionary=False)


def named(count: int) -> Path:
    """JSONL, whose paths start at `photos()`."""
    return cached(f"photo-chats-{count}", partial(_write_named, count))


def embedded(count: int, copies: int) -> Path:
    """Parquet files that hold their images. They are links to one, to spare the disk."""
    first = cached(f"photo-table-{count}", partial(_write_embedded, count)) / "chats.parquet"

    def link(folder: Path) -> None:
        for number in range(copies):
            os.link(first, folder / f"{number}.parquet")

    return cached(f"photo-tables-{count}-{copies}", link)
