"""The functions that `benchmarks.optimize` runs, apart so that workers import little else."""

import numpy as np
from PIL import Image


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
