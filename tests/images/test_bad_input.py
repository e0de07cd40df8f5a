"""A bad image names its row and itself, or is skipped and counted."""

import os
import struct
import zlib

import pytest
import torch

import chunkdata as cd
from tests.support.data import write_jsonl
from tests.support.images import (
    chat,
    conversations_in,
    encoded,
    model_of,
    picture,
    processor_of,
)
from tests.support.ranks import on_ranks

PNG, JPEG = encoded(picture(200, 100)), encoded(picture(200, 100), "JPEG")
GOOD = {"image": "good.png", "question": "What?", "answer": "It."}


def claiming(width, height):
    """A small file whose header says so."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


FILES = {
    "good.png": PNG,
    "cut.png": PNG[:-200],
    "cut.jpg": JPEG[:-200],
    "empty.png": b"",
    "page.jpg": b"<html>Not found</html>",
    "large.png": claiming(9000, 9000),
    "bomb.png": claiming(60_000, 60_000),
    "thin.png": encoded(picture(1500, 6)),
    "rotten.png": PNG[:100] + bytes(200) + PNG[300:],  # Both of its ends are whole.
}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name, data in FILES.items():
        (folder / name).write_bytes(data)
    for outside in tmp_path / "secret.png", tmp_path / "data2" / "secret.png":
        outside.parent.mkdir(exist_ok=True)
        outside.write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "secret.png")
    (folder / "linked").symlink_to(tmp_path / "data2")
    os.mkfifo(folder / "pipe.png")
    return folder


@pytest.fixture(scope="module")
def task():
    return cd.SFT(processor_of("qwen2_vl"), 256)


def asked(text, **more):
    return {"messages": chat(text, "It."), **more}


def with_part(kind, **more):
    return {"messages": [{"role": "user", "content": [{"type": kind, **more}]}, chat("", "It.")[1]]}


BAD = [
    ("gone.png", "missing_image", r"image 1 \('gone.png'\) is missing. Relative paths start at"),
    ("pipe.png", "missing_image", "is missing"),
    ("cut.png", "bad_image", r"image 1 \('cut.png'\) is cut or damaged"),
    ("cut.jpg", "bad_image", r"image 1 \('cut.jpg'\) is cut or damaged"),
    ("empty.png", "bad_image", "is in none of the formats JPEG"),
    ("page.jpg", "bad_image", "is in none of the formats JPEG"),
    ("large.png", "image_too_large", "9000 x 9000 pixels, and max_image_pixels is 64,000,000"),
    ("bomb.png", "image_too_large", r"\('bomb.png'\) is too large"),
    ("thin.png", "bad_image", r"processor refuses image 1 \('thin.png'\) of 1500 x 6.*aspect"),
    ("a\0b", "bad_image", "is neither a path nor an image"),
    ("data:image/png;base64,AAAA", "bad_image", "image 1 is in none of the formats"),
    ("['good.png']", "python_repr", "is a Python repr"),
    (7, "bad_image", "must be a path"),
    ({"file": "good.png"}, "bad_image", "must be a path"),
    *(
        (path, "image_outside_root", "is not under .*data, or links out of it.*image_root=")
        for path in (
            *("../secret.png", "../data2/secret.png", "link.png", "linked/secret.png"),
            *("linked/../secret.png", "{up}/secret.png", "file://{up}/secret.png"),
            *("file://{up}/data/%2e%2e/secret.png", "s3://bucket/secret.png"),
            "..\\secret.png",
        )
    ),
    (asked("<image><image>What?", images=["good.png"]), "image_count", "2 <image> .* has 1 images"),
    (asked("<image>What?", images=["good.png"] * 2), "image_count", "1 <image> .* has 2 images"),
    (asked("<image>What?", images=[]), "image_count", "the row has no image"),
    (with_part("image"), "image_count", "1 image parts, and the row has 0"),
    (with_part("video", path="a.mp4"), "media", "Remove video and audio"),
    (with_part("audio", path="a.wav"), "media", "Remove video and audio"),
    ({"messages": chat("What?", ["good.png"])}, "media", "an assistant's message holds an image"),
    ({"input_ids": [5, 6, 7], "image": "good.png"}, "media", "images beside text or token ids"),
]


@pytest.mark.parametrize(("bad", "reason", "message"), BAD)
def test_a_bad_row(folder, task, bad, reason, message):
    bad = bad.format(up=folder.parent) if isinstance(bad, str) else bad
    is_row = isinstance(bad, dict) and "file" not in bad
    path = write_jsonl(folder / "rows.jsonl", [GOOD, bad if is_row else GOOD | {"image": bad}])
    with pytest.raises(cd.ChunkDataError, match=rf"rows.jsonl, line 2.*{message}.*on_error"):
        list(cd.load(path, task, batch_size=1))
    loader = cd.load(path, task, batch_size=1, on_error="skip")
    with pytest.warns(cd.ChunkDataWarning):
        assert [len(batch.images) for batch in loader] == [1]
    assert loader.stats.left_out == {reason: 1}


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (GOOD | {"video": "a.mp4"}, "media"),
        (asked("<image>\nWhat?"), "image_count"),
        (asked("Picture 1: <img>good.png</img>\nWhat?"), "media"),
    ],
)
def test_a_doubtful_row(folder, task, row, reason):
    loader = cd.load(write_jsonl(folder / "rows.jsonl", [GOOD, row, GOOD]), task, batch_size=1)
    with pytest.warns(cd.ChunkDataWarning, match="doubtful"):
        list(loader)
    assert loader.stats.left_out == {reason: 1}


def test_the_root_and_the_limit_can_be_chosen(folder):
    path = write_jsonl(folder / "rows.jsonl", [GOOD | {"image": "data/link.png"}])
    options = {"image_root": folder.parent, "max_image_pixels": 20_000}
    assert len(list(cd.load(path, cd.SFT(processor_of("llava"), 64, **options), batch_size=1))) == 1
    task = cd.SFT(processor_of("llava"), 64, **options | {"max_image_pixels": 19_999})
    with pytest.raises(cd.ChunkDataError, match="200 x 100 pixels"):
        list(cd.load(path, task, batch_size=1))
    with pytest.raises(ValueError, match=r"image_root is for images.*processor"):
        cd.SFT(processor_of("llava").tokenizer, 64, image_root=folder)


def test_the_links_of_the_hubs_cache_are_followed(tmp_path, task):
    blobs, snapshot = (tmp_path / "datasets--a--b" / each for each in ("blobs", "snapshots/1f"))
    blobs.mkdir(parents=True), snapshot.mkdir(parents=True)
    (blobs / "9c").write_bytes(PNG)
    (snapshot / "good.png").symlink_to("../../blobs/9c")
    assert len(list(cd.load(write_jsonl(snapshot / "rows.jsonl", [GOOD]), task, batch_size=1))) == 1


def rows_with_a_rotten_image(folder, name="rotten.png", count=12, **more):
    rows = [GOOD | {"answer": f"It is {number}."} | more for number in range(count)]
    rows[3]["image"] = name
    return write_jsonl(folder / "rows.jsonl", rows)


def test_an_image_that_fails_when_decoded_stops_all_ranks(folder, task):
    path = rows_with_a_rotten_image(folder, count=1500)

    def work(loader):
        with pytest.raises(cd.ChunkDataError) as caught:
            for _ in loader:
                pass
        return str(caught.value)

    said = on_ranks(2, lambda: cd.load(path, task, batch_size=1, shuffle=False), work)
    assert sorted(each.startswith("Rank") for each in said) == [False, True]
    assert all("line 4" in each and "('rotten.png') is cut or damaged" in each for each in said)


def test_when_skipped_it_trains_nothing_and_changes_nothing_else(folder, task):
    def run(name):
        path = rows_with_a_rotten_image(folder, name)
        loader = cd.load(path, task, batch_size=2, on_error="skip", shuffle=False)
        return list(loader), loader.stats

    (folder / "sturdy.png").write_bytes(PNG)
    clean, _ = run("sturdy.png")
    with pytest.warns(cd.ChunkDataWarning, match=r"\('rotten.png'\) is cut or damaged"):
        found, stats = run("rotten.png")
    assert stats.left_out == {"undecodable_image": 1}
    model, untrained = model_of("qwen2_vl"), []
    for ours, theirs in zip(found, clean, strict=True):
        assert torch.equal(ours["input_ids"], theirs["input_ids"])
        assert model(**ours.for_model(model)).loss.isfinite()
        for row, own in conversations_in(ours):
            if not torch.equal(ours["labels"][row, own], theirs["labels"][row, own]):
                assert (ours["labels"][row, own] == -100).all()
                untrained.append(task.tokenizer.decode(ours["input_ids"][row, own]))
    assert len(untrained) == 1 and "It is 3." in untrained[0]


@pytest.mark.parametrize(
    ("kind", "options", "weights"),
    [
        (cd.Preference, {}, "pair_weight"),
        (cd.Preference, {"pack": True}, "pair_weight"),
        (cd.Prompts, {}, "prompt_weight"),
    ],
)
def test_a_pair_or_prompt_then_has_no_weight(folder, kind, options, weights):
    path = rows_with_a_rotten_image(folder, rejected="No.")
    task = kind(processor_of("qwen2_vl"), 256, **options)
    with pytest.warns(cd.ChunkDataWarning, match="rotten.png"):
        batches = list(loader := cd.load(path, task, batch_size=2, on_error="skip"))
    assert sum(each[weights].sum() for each in batches) == 11
    assert loader.stats.left_out == {"undecodable_image": 1}
    for batch in batches if kind is cd.Preference else ():
        sums = batch.sum_per_side(torch.ones_like(batch["input_ids"][:, 1:]))
        assert all(torch.equal(side > 0, batch[weights] > 0) for side in sums)


def test_an_image_that_changes_after_its_header_was_read(folder, task):
    (row,) = cd.open_dataset(write_jsonl(folder / "rows.jsonl", [GOOD]), task)
    picture(100, 200).save(folder / "good.png")
    with pytest.raises(cd.ChunkDataError, match=r"line 1.*has changed since its header was read"):
        task.collate([row])


def test_tokens_that_the_processor_does_not_give_after_all_are_an_error(folder, task):
    (row,) = cd.open_dataset(write_jsonl(folder / "rows.jsonl", [GOOD]), task)
    with pytest.raises(cd.ChunkDataError, match=r"line 1.*good.png.*gives other tokens"):
        cd.SFT(processor_of("llava"), 256).collate([row])


def test_what_cannot_carry_images_refuses_them(folder, task):
    path = write_jsonl(folder / "rows.jsonl", [GOOD])
    with pytest.raises(cd.ChunkDataError, match="images, which a tokenized row cannot hold"):
        cd.tokenize(path, task, folder.parent / "out", progress=False)
    processor = processor_of("qwen2_vl")
    blind = cd.SFT(processor.tokenizer, 256, chat_template=processor.chat_template)
    with pytest.raises(cd.ChunkDataError, match="the task that has the processor"):
        blind.collate(list(cd.open_dataset(path, task)))
    with pytest.raises(cd.ChunkDataError, match="the model's processor"):
        list(cd.load(write_jsonl(path, [asked(["good.png"])]), blind, batch_size=1))


def test_a_pair_whose_sides_have_different_images(folder):
    pair = asked("<image>What?", rejected_response="That.", images=["good.png"])
    rows = [pair | {"rejected_images": each} for each in ([], ["good.png"], ["thin.png"])]
    task = cd.Preference(processor_of("qwen2_vl"), 256)
    with pytest.raises(cd.ChunkDataError, match=r"line 3.*other images in 'rejected_images'"):
        list(cd.load(write_jsonl(folder / "rows.jsonl", rows), task, batch_size=1, shuffle=False))
