"""Images as people save them give what the processor gives from a path."""

import base64
import io
import json
import struct
import tarfile
import zlib

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image

import chunkdata as cd
from tests.support.data import write_jsonl
from tests.support.images import (
    alone,
    chat,
    encoded,
    new_processor,
    picture,
    processor_of,
)
from tests.support.servers import Server, only_loopback, serve_bytes

FILES = {"a.png": encoded(picture(70, 40)), "b.jpg": encoded(picture(40, 90, 1), "JPEG")}
NAMES, BYTES = list(FILES), list(FILES.values())
TWO = chat(["a.png", "b.jpg", "Compare."], "It is wider.")
TEXT = chat("What is it?", "A picture.")
CAPTION = chat(["a.png"], "A picture.")
QUESTION = chat(["a.png", "What is this?"], "A picture.")


@pytest.fixture
def folder(tmp_path):
    for name, data in FILES.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


def check(data, chats, folder, family="qwen2_vl", loading=None, processor=None, **options):
    processor = processor or processor_of(family)
    task = cd.SFT(processor, 512, pack=False, **options)
    loader = cd.load(data, task, batch_size=1, shuffle=False, **loading or {})
    for batch, messages in zip(loader, chats, strict=True):
        expected = alone(processor, messages, folder)
        for name in expected.keys() & {"input_ids", "labels", "pixel_values", "image_grid_thw"}:
            assert torch.equal(batch[name], expected[name]), name
        assert ("pixel_values" in batch) == ("pixel_values" in expected)
    assert (loader.stats.left_out, loader.stats.changed) == ({}, {})


def said(asked, answer="It is wider."):
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]


def with_parts(*parts):
    return said([*parts, {"type": "text", "text": "Compare."}])


def sharegpt(asked, answer="It is wider."):
    return [{"from": "human", "value": asked}, {"from": "gpt", "value": answer}]


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


ROWS = {
    "TRL": {"messages": with_parts({"type": "image"}, {"type": "image"}), "images": NAMES},
    "TRL, with no parts": {"messages": said("Compare."), "images": NAMES},
    "TRL, by index": {
        "messages": with_parts({"type": "image", "index": 1}, {"type": "image", "index": 0}),
        "images": NAMES[::-1],
    },
    "parts that name the images of a list": {
        "messages": TWO,
        "images": [f"./{name}" for name in NAMES[::-1]],
    },
    "paths as they are typed": {"messages": said("Compare."), "images": [".\\a.png", " b.jpg"]},
    "LLaMA-Factory": {"messages": said("<image><image>Compare."), "images": NAMES},
    "ms-swift": {"query": "<image><image>Compare.", "response": "It is wider.", "images": NAMES},
    "LLaVA": {"id": 7, "conversations": sharegpt("<image>\n<image>\nCompare."), "image": NAMES},
    "FineVision": {"texts": [{"user": "Compare.", "assistant": "It is wider."}], "images": NAMES},
    "a list as text": {"messages": said("Compare."), "images": json.dumps(NAMES)},
    "transformers": {"messages": with_parts(*({"type": "image", "url": a} for a in NAMES))},
    "OpenAI": {
        "messages": with_parts(
            *({"type": "image_url", "image_url": {"url": data_url(each)}} for each in BYTES)
        )
    },
    "bare base64": {
        "messages": said("Compare."),
        "images": [base64.b64encode(each).decode() for each in BYTES],
    },
}


@pytest.mark.parametrize("name", ROWS)
def test_rows_in_jsonl_with_text_between_them(folder, name):
    path = write_jsonl(folder / "rows.jsonl", [ROWS[name], {"messages": TEXT}, ROWS[name]])
    check(path, [TWO, TEXT, TWO], folder)


def test_single_images_captions_and_a_column_of_any_name(folder):
    rows = [
        {"image": "a.png", "conversations": sharegpt("<image>\nWhat is this?", "A picture.")},
        {"image": "a.png", "conversations": sharegpt("What is this?\n<image>", "A picture.")},
        {"image": f"file://{folder}/a.png", "question": "What is this?", "answer": "A picture."},
        {"image_path": str(folder / "a.png"), "caption": "A picture."},
    ]
    after = chat(["What is this?", "a.png"], "A picture.")
    check(write_jsonl(folder / "rows.jsonl", rows), [QUESTION, after, QUESTION, CAPTION], folder)
    path = write_jsonl(folder / "own.jsonl", [{"x": {"photo": "a.png"}, "text": "A picture."}])
    check(path, [CAPTION], folder, columns={"images": "x.photo"})


def test_images_inside_parquet(folder):
    rows = [
        {
            "images": [{"bytes": each, "path": "gone.png"} for each in images],
            "texts": [{"user": asked, "assistant": answer, "source": "ours"}],
        }
        for images, asked, answer in [
            (BYTES, "Compare.", "It is wider."),
            ([], "What is it?", "A picture."),
        ]
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    check(folder / "rows.parquet", [TWO, TEXT], folder)


def test_webdataset_pairs(folder):
    members = {
        "0.png": BYTES[0],
        "0.txt": b"A picture.",
        "0.json": b'{"url": "http://127.0.0.1/a.png", "width": 70}',
        "1.10.jpg": BYTES[1],
        "1.2.png": BYTES[0],
        "1.json": json.dumps({"conversations": sharegpt("<image><image>Compare.")}).encode(),
        "2.json": json.dumps(TEXT).encode(),
    }
    marked = {"conversations": sharegpt("<image><image>Compare.")}
    namings = [
        marked | {"image": ["z.png", "y.jpg"]},
        marked | {"images": ["4.z.png", "4.y.jpg"]},
        {"messages": chat(["z.png", "y.jpg", "Compare."], "It is wider.")},
    ]
    for key, naming in enumerate(namings, 3):
        members |= {f"{key}.y.jpg": BYTES[1], f"{key}.z.png": BYTES[0]}
        members[f"{key}.json"] = json.dumps(naming).encode()
    with tarfile.open(folder / "shard.tar", "w") as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    check(folder / "shard.tar", [CAPTION, TWO, TEXT, TWO, TWO, TWO], folder)


@pytest.mark.parametrize(
    ("column", "value"),
    [("file_name", "a.png"), ("image_1", {"bytes": BYTES[0]}), ("Photo", data_url(BYTES[0]))],
    ids=["path", "bytes", "data URL"],
)
def test_an_image_in_another_column_is_not_lost_silently(folder, column, value):
    pq.write_table(
        pa.Table.from_pylist([{"messages": TEXT, column: value}]), path := folder / "rows.parquet"
    )
    with pytest.raises(cd.ChunkDataError, match=f"seems to have an image in '{column}'"):
        check(path, [TEXT], folder)
    with_image = chat(["a.png", "What is it?"], "A picture.")
    check(path, [with_image], folder, columns={"images": column})
    check(path, [TEXT], folder, columns={"images": None})


def test_such_a_column_may_hold_something_else(folder):
    rows = [{"messages": TEXT, "file_name": "a.pdf"}, {"messages": TEXT, "image_id": 7}]
    rows.append({"messages": QUESTION, "file_name": "b.jpg"})
    check(write_jsonl(folder / "rows.jsonl", rows), [TEXT, TEXT, QUESTION], folder)


def test_a_split_tells_pillow_images_apart_and_keeps_copies_together():
    files = [encoded(picture(32, 32, number)) for number in range(20)] * 2
    rows = [
        {"messages": said("Describe"), "images": [Image.open(io.BytesIO(each))]} for each in files
    ]
    task = cd.SFT(processor_of("qwen2_vl"), 64, pack=False)

    def seen(side):
        batches = cd.load(side, task, batch_size=8)
        return sorted(each.image.open().tobytes() for batch in batches for each in batch.images)

    sides = cd.split(cd.open_reader(rows), {"train": 0.5, "test": 0.5})
    train, test = map(seen, sides.values())
    assert len(train) + len(test) == 40
    assert min(len(train), len(test)) >= 8
    assert set(train).isdisjoint(test)
    assert seen(sides["train"]) == train  # now that all are loaded


@pytest.mark.parametrize("held", ["bytes", "paths", "decoded"])
def test_a_dataset_with_an_image_feature(folder, held):
    images = [str(folder / each) for each in NAMES]
    images = images if held == "paths" else [{"bytes": each, "path": None} for each in BYTES]
    table = datasets.Dataset.from_dict(
        {"messages": [said("Compare."), TEXT], "images": [images, []]}
    )
    table = table.cast_column("images", datasets.List(datasets.Image()))
    check(table, [TWO, TEXT], folder, loading={"transform": dict} if held == "decoded" else None)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif.tobytes()}


def with_late_exif(png):
    body = b"eXIf" + turned(6)["exif"][6:]
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    return png[:-12] + chunk + png[-12:]


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
def test_colours_and_rotations(folder, family):
    wide, alpha = picture(150, 40), picture(150, 40).convert("RGBA")
    alpha.putalpha(picture(150, 40, 1).convert("L"))
    noise = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(300, 900, 3), dtype="uint8")
    )
    files = [
        *(encoded(wide.convert(mode)) for mode in ("L", "P", "1", "LA")),
        encoded(wide.convert("P"), transparency=3),
        encoded(wide.convert("P"), "GIF"),
        encoded(alpha),
        encoded(wide.convert("CMYK"), "JPEG"),
        *(encoded(wide, "JPEG", **turned(each)) for each in range(1, 9)),
        *(encoded(wide, kind, **turned(8)) for kind in ("PNG", "WEBP", "TIFF")),
        with_late_exif(encoded(wide)),
        encoded(wide, "JPEG") + b"what a camera appends",
        # Of these, only the ends are read at first.
        encoded(noise, "JPEG", quality=99, **turned(6)),
        encoded(noise, "JPEG", quality=99, icc_profile=bytes(100_000), **turned(6)),
        with_late_exif(encoded(noise)),
    ]
    for number, data in enumerate(files):
        (folder / f"{number}.png").write_bytes(data)
    chats = [chat([f"{number}.png", "What?"], "It.") for number in range(len(files))]
    check(
        write_jsonl(folder / "rows.jsonl", [{"messages": a} for a in chats]), chats, folder, family
    )


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_vl"])
def test_an_images_tokens_stay_text_when_they_are_typed(folder, family):
    processor = processor_of(family)
    tokenizer = processor.tokenizer
    typed = f"What are <image>, {processor.image_token} and {tokenizer.image_token} for?"
    rows = [{"messages": chat(typed, typed)}, {"messages": chat(["a.png", typed], typed)}]
    path = write_jsonl(folder / "rows.jsonl", rows)
    text, both = cd.load(path, cd.SFT(processor, 512, pack=False), batch_size=1, shuffle=False)
    own = alone(processor, CAPTION, folder)["input_ids"]
    for batch, count in ((text, 0), (both, (own == tokenizer.image_token_id).sum())):
        assert (batch["input_ids"] == tokenizer.image_token_id).sum() == count
        assert tokenizer.decode(batch["input_ids"][0]).count(typed) == 2


def test_no_image_token_is_a_target_even_where_the_user_is_trained(folder):
    processor = processor_of("idefics3")
    later = chat("What?", "It.", ["a.png"], "A picture.")
    path = write_jsonl(folder / "rows.jsonl", [{"messages": later}])
    task = cd.SFT(processor, 512, train_roles=["user", "assistant"])
    (batch,) = cd.load(path, task, batch_size=1)
    trained = processor.tokenizer.decode(batch["labels"][batch["labels"] >= 0])
    assert "What?" in trained and "image" not in trained and "<row" not in trained
    is_image = batch["input_ids"] == processor.image_token_id
    assert set(batch["token_types"][is_image].tolist()) == {cd.TOKEN_TYPES["user"]}


@pytest.mark.parametrize("overflow", ["auto", "truncate", "drop_oldest"])
def test_an_image_is_never_cut(folder, overflow):
    processor = processor_of("qwen2_vl")
    messages = chat(["a.png", "What?"], "It.", ["b.jpg", "And?"], "A.")
    path, seen = write_jsonl(folder / "rows.jsonl", [{"messages": messages}]), set()
    whole = alone(processor, messages, folder)["input_ids"].shape[1]
    task = cd.SFT(processor, whole, overflow=overflow)
    for seq_len in range(whole - 25, whole + 1, 2):
        for batch in cd.open_dataset(path, shorter := task.at_length(seq_len, 0)):
            batch = shorter.collate([batch])
            tokens = (batch["input_ids"] == processor.image_token_id).sum()
            assert tokens * 4 == len(batch["pixel_values"])
            seen.add(tuple(each.image.size for each in batch.images))
    assert ((40, 90) if overflow == "drop_oldest" else (70, 40),) in seen


class Choosy(transformers.Qwen2VLImageProcessorPil):
    """It halves dark images, so their tokens do not follow from the header."""

    def __call__(self, images, **options):
        flat = transformers.image_utils.make_flat_list_of_images(self.fetch_images(images))
        flat = [each.reduce(2) if np.asarray(each).mean() < 60 else each for each in flat]
        return super().__call__(flat, **options)


def test_a_processor_that_looks_at_the_pixels_is_asked_about_each_image(folder):
    processor = new_processor("qwen2_vl")
    processor.image_processor = Choosy(patch_size=8, size=processor.image_processor.size)
    for name, shade in (("dark.png", 20), ("light.png", 200)):
        Image.new("RGB", (96, 96), (shade,) * 3).save(folder / name)
    chats = [chat([name, "What?"], "It.") for name in ("dark.png", "light.png")]
    assert len({alone(processor, each, folder)["input_ids"].shape for each in chats}) == 2
    path = write_jsonl(folder / "rows.jsonl", [{"messages": each} for each in chats])
    check(path, chats, folder, processor=processor)


def test_images_in_a_bucket(folder, bucket):
    path = write_jsonl(folder / "rows.jsonl", [ROWS["TRL"]])
    url, loading = bucket.upload(folder), {"storage_options": bucket.options}
    check(f"{url}/rows.jsonl", [TWO], folder, loading=loading)
    write_jsonl(path, [ROWS["TRL"] | {"images": ["a.png", f"{url}/b.jpg"]}])
    check(path, [TWO], folder, loading=loading, image_root=url)

    bucket.put("secret.png", BYTES[0])
    names = ["../secret.png", f"{bucket.url}/secret.png", f"{url}/../secret.png", "/secret.png"]
    rows = [{"image": name, "text": "It."} for name in ["a.png", "none.png", "*.png", *names]]
    url = bucket.put("data/others.jsonl", write_jsonl(path, rows).read_bytes())
    task = cd.SFT(processor_of("qwen2_vl"), 512)
    with pytest.warns(cd.ChunkDataWarning):
        list(loader := cd.load(url, task, batch_size=1, on_error="skip", **loading))
    assert loader.stats.left_out == {"missing_image": 2, "image_outside_root": 4}
    assert not any("secret" in request.target for request in bucket.requests)


def test_urls_are_fetched_only_on_request(folder):
    with only_loopback(), Server(lambda r: serve_bytes(r, FILES.get(r.path[1:]))) as server:
        urls = [f"{server.url}/{name}?key=hidden" for name in NAMES]
        path = write_jsonl(folder / "rows.jsonl", [ROWS["TRL"] | {"images": urls}])
        with pytest.raises(cd.ChunkDataError, match=r"line 1.*a\.png'\) is a URL.*fetch_urls=True"):
            check(path, [TWO], folder)
        assert not server.requests
        check(path, [TWO], folder, fetch_urls=True)

        write_jsonl(path, [{"image": f"{server.url}/none.png?key=hidden", "text": "It."}])
        with pytest.raises(cd.ChunkDataError, match=r"none\.png'\) cannot be fetched.*404"):
            check(path, [CAPTION], folder, fetch_urls=True)
