"""Samples come back as they went in, or are refused."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

import chunkdata as cd
from tests.optimizing.functions import read_back, same, write

FIXTURE = Path(__file__).parents[1] / "fixtures" / "optimized-v1"


def described(value):
    """Plain data that is equal only for equal types and contents."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return type(value), str(value.dtype), tuple(value.shape), repr(value.tolist())
    if isinstance(value, Image.Image):
        return "image", value.mode, value.size, value.tobytes(), value.getpalette()
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    return type(value), repr(value)


def picture(mode="RGB", seed=0):
    pixels = (np.arange(24 * 16 * 3) * (seed + 7) % 251).astype(np.uint8).reshape(16, 24, 3)
    return Image.fromarray(pixels).convert(mode)


def everything(n):
    """The fixture of format version 1 holds these samples for 0, 1 and 2. Never change them."""
    return {
        "int": n - 2**62,
        "float": [0.1, float("nan"), float("-inf")][n % 3],
        "bool": n % 2 == 0,
        "text": "naïve 日本語\x00" * n,
        "bytes": b"\x00\xff" * n,
        "sometimes": None if n % 2 == 0 else "here",
        "never": None,
        "scalar": np.float32(n / 3),
        "ids": np.arange(n, dtype=np.uint16),
        "matrix": np.arange(6.0 * n).reshape(3, 2 * n),
        "mask": torch.arange(3) > n,
        "bfloat16": torch.full((2, n), n / 3, dtype=torch.bfloat16),
        "numbers": list(range(n)),
        "pair": (n, "x"),
        "nested": None if n == 1 else {"deep": {"tensor": torch.tensor(n)}, "words": ["a", None]},
        "messages": [{"role": "user"}, {"calls": [1, 2.5, (n, np.arange(2))], 3: b"k"}],
        "by_number": {n: "n"},
        "image": picture(seed=n),
    }


def test_samples_come_back_with_their_types(tmp_path):
    write(everything, range(9), tmp_path)
    assert described(read_back(tmp_path)) == described([everything(n) for n in range(9)])


def test_the_output_of_format_version_1_stays_readable():
    assert json.loads((FIXTURE / "chunkdata.json").read_text())["version"] == 1
    assert described(read_back(FIXTURE)) == described([everything(n) for n in range(3)])


DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
DTYPES += ["complex64", "complex128"]
VALUES = [
    *(np.arange(6).astype(dtype).reshape(2, 3).T for dtype in DTYPES),
    *(torch.arange(6).to(getattr(torch, dtype))[::2] for dtype in DTYPES),
    *(torch.ones(3, 2).to(dtype).T for dtype in (torch.bfloat16, torch.float8_e4m3fn)),
    *(np.float16(0.1), np.uint64(2**64 - 1), np.bool_(True), np.array(3.5), torch.zeros(0)),
    *((), {}, [], [[]], [None], [b"a"], [True], [0.5], [[1], [2, 3]], [torch.ones(1), picture()]),
    *(picture(mode) for mode in ("1", "L", "P", "RGBA", "CMYK", "F", "I")),
    *(0, "", b"", False),
]


def test_every_kind_of_value_works_alone_in_a_field_and_beside_none(tmp_path):
    for number, value in enumerate(VALUES):
        for name, samples in {
            "alone": [value, value],
            "field": [{"x": None}, {"x": value}, {"x": None}, {"x": value}, {"x": None}],
        }.items():
            write(samples.__getitem__, range(len(samples)), tmp_path / f"{name}{number}")
            assert described(read_back(tmp_path / f"{name}{number}")) == described(samples)


def test_arrays_keep_their_values_whatever_their_byte_order_and_are_writable(tmp_path):
    write(lambda n: np.array([1, 256], ">i4"), [0], tmp_path)
    (array,) = read_back(tmp_path)
    array += 1
    assert array.tolist() == [2, 257]


def test_a_buffer_that_fn_reuses_is_copied(tmp_path):
    def refill(_):
        sample = {"array": np.zeros(1), "list": [0]}
        for number in range(3):
            sample["array"][0] = sample["list"][0] = number
            yield sample

    write(refill, [0], tmp_path)
    assert [(s["array"][0], s["list"]) for s in read_back(tmp_path)] == [(n, [n]) for n in range(3)]


def test_pyarrow_alone_reads_the_files(tmp_path):
    write(lambda n: {"text": "a" * n, "ids": np.arange(n), "at": {"n": n}}, range(6), tmp_path)
    files = sorted(tmp_path.glob("*.arrow"))
    table = pa.concat_tables(pa.ipc.open_file(file).read_all() for file in files)
    table.validate(full=True)
    assert table.to_pylist() == [
        {"text": "a" * n, "ids": list(range(n)), "at": {"n": n}} for n in range(6)
    ]


def test_an_image_keeps_its_own_file_only_while_its_pixels_are_unchanged(tmp_path):
    path = tmp_path / "photo.jpg"
    picture().save(path)

    def variant(name):
        image = Image.open(io.BytesIO(path.read_bytes()) if name == "in memory" else path)
        if name == "loaded":
            image.load()
        elif name == "painted":
            image.paste((255, 0, 0), (0, 0, 4, 4))
        elif name == "draft":
            image.draft("L", (12, 8))
        return image

    names = ["lazy", "in memory", "loaded", "painted", "draft"]
    write(variant, names, tmp_path / "out", chunk_size=10)
    (file,) = (tmp_path / "out").glob("*.arrow")
    stored = pa.ipc.open_file(file).read_all()["value"].to_pylist()
    assert [data == path.read_bytes() for data in stored] == [True, True, True, False, False]
    assert described(read_back(tmp_path / "out")) == described(list(map(variant, names)))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"a": 1}, {"b": 1}, r"sample is a dict with the keys \['b'\], but .*\['a'\] for input 0"),
        ({"a": 1}, {"a": 1.5}, r"sample\['a'\] is float, but int for input 0"),
        ({"a": (1, "x")}, {"a": (1, b"x")}, r"sample\['a'\]\[1\] is bytes, but str"),
        ([1], ["a"], "a list of str items, but a list of int items"),
        (np.zeros(2), np.zeros(2, "f4"), "1-D float32 ndarray, but a 1-D float64 ndarray"),
        (1, Path("x"), "a PosixPath cannot be stored"),
        ("a", "a\ud800", "lone surrogate"),
        (1, 2**63, "too large for int64"),
        ([1], [2**63], "too large for int64"),
        (np.zeros(1), np.array(["a"]), "only plain arrays of numbers"),
    ],
)
def test_a_sample_that_does_not_fit_names_its_input(tmp_path, first, second, message):
    samples = {"good.txt": first, "bad.txt": second}
    with pytest.raises(cd.ChunkDataError, match=rf"Input 1 \('bad.txt'\): .*{message}"):
        write(samples.get, list(samples), tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "bytes instead of"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b"aaaa", b"aaab")), "checksum"),
        (lambda file: shutil.copy(file, str(file).replace("-00000.", "-00009.")), "another run"),
        (lambda file: (file.parent / "chunkdata.json").unlink(), "has no chunkdata.json"),
        (lambda file: (file.parent / "chunkdata.json").write_text("{"), "cut or corrupt"),
        (
            lambda file: (file.parent / "chunkdata.json").write_text('{"version": 2}'),
            "format version 2.*Upgrade",
        ),
    ],
)
def test_damaged_output_is_refused(tmp_path, damage, message):
    write(same, ["aaaa"] * 9, tmp_path)
    damage(min(tmp_path.glob("*.arrow")))
    with pytest.raises(cd.ChunkDataError, match=message):
        read_back(tmp_path)


def test_an_image_that_was_cut_is_named_or_counted_when_it_is_decoded(tmp_path):
    picture().save(whole := io.BytesIO(), "JPEG")
    files = [whole.getvalue(), whole.getvalue()[:-60]]
    write(lambda data: [Image.open(io.BytesIO(data)), 0], files, tmp_path)
    with pytest.raises(cd.ChunkDataError, match=r"\.arrow, row 1: an image cannot be decoded"):
        list(cd.load(tmp_path, batch_size=2, collate_fn=list))
    with cd.load(tmp_path, batch_size=2, collate_fn=len, on_error="skip") as loader:
        with pytest.warns(cd.ChunkDataWarning):
            assert list(loader) == [1]
        assert loader.stats.left_out == {"bad_record": 1}


def test_the_manifest_stands_for_all_files_and_a_glob_for_some(tmp_path):
    write(same, range(9), tmp_path)
    assert read_back(tmp_path / "chunkdata.json") == list(range(9))
    assert read_back(tmp_path / "part-*[04]-*.arrow") == list(range(8))
