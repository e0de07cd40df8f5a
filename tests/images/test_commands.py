"""Images on the command line, in `batch.show`, and in what is prepared ahead of time."""

import base64
import io
import json
import re
import sys
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import chunkdata as cd
from tests.support.data import write_jsonl
from tests.support.images import (
    alone,
    chat,
    encoded,
    picture,
    processor_of,
    write_chats,
)
from tests.support.recipes import run_cli, save_bytewise

PROCESSOR = processor_of("llava")  # An image is 16 tokens.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    PROCESSOR.save_pretrained(folder := tmp_path_factory.mktemp("processor"))
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("chats"), 12)


def llava_row(image, question="<image>\nWhat is this?"):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": "A picture"}]
    return {"image": image, "conversations": turns}


def test_preview_shows_an_image_as_one_line(tmp_path, saved):
    (tmp_path / "photos").mkdir()
    picture(1200, 30).save(tmp_path / "photos" / "a.png")
    path = write_jsonl(tmp_path / "rows.jsonl", [llava_row("a.png")])
    result = run_cli("preview", path, "--processor", saved, "--image-root", tmp_path / "photos")
    assert result.out.splitlines()[4:] == [
        r"  | <s><|im_start|>user\n",
        "  # image 1 ('a.png'): 1,200 x 30 pixels, 16 tokens",
        r"  | \n",
        r"  | What is this?<|im_end|>\n",
        r"  | <|im_start|>assistant\n",
        "+ | A picture<|im_end|>",
        r"  | \n",
    ]
    assert "pass --image-root" in run_cli("preview", path, "--processor", saved).err
    assert "with --processor" in run_cli("preview", path).err
    assert "need --processor in place of --tokenizer" in run_cli("preview", path, "-t", saved).err
    assert run_cli("preview", path, "-t", saved, "--processor", saved).code == 2


def test_preview_guesses_the_task_of_captions_and_pairs(tmp_path, saved):
    picture(30, 30).save(tmp_path / "a.png")
    pair = {"prompt": "Which?", "chosen": "A", "rejected": "B"}
    for row, task, images in ({"text": "A picture"}, "sft", 1), (pair, "preference", 2):
        path = write_jsonl(tmp_path / "rows.jsonl", [row | {"image": "a.png"}])
        out = run_cli("preview", path, "--processor", saved).out
        assert out.startswith(f"Task: {task}.") and out.count("  # image 1 ('a.png')") == images


@pytest.mark.parametrize("has_processor", [True, False])
def test_check_names_the_row_and_the_image_of_each_fault(tmp_path, saved, has_processor):
    whole = encoded(picture(90, 90))
    files = {
        "good.png": whole,
        "cut.jpg": encoded(picture(90, 90), "JPEG")[:-200],
        "large.png": encoded(picture(200, 200)),
        "damaged.png": whole[:100] + bytes(200) + whole[300:],
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    rows = [llava_row(name) for name in (*files, "gone.png", "../out.png", "http://127.0.0.1/a")]
    rows += [llava_row("good.png", "<image><image>Both?"), llava_row(None, "Only text?")]
    flags = "--max-image-pixels", 10_000, *("--processor", saved) * has_processor
    result = run_cli("check", write_jsonl(tmp_path / "rows.jsonl", rows), "--json", *flags)
    problems = result.json["problems"]
    assert result.code == 1 and not result.json["left_out"]
    assert [(each["position"], each["reason"]) for each in problems] == [
        (2, "bad_image"),
        (3, "image_too_large"),
        (4, "undecodable_image"),
        (5, "missing_image"),
        (6, "image_outside_root"),
        (7, "image_url"),
        (8, "image_count"),
    ]
    for row, problem in zip(rows[1:7], problems, strict=False):
        assert problem["message"].startswith(f"image 1 ({row['image']!r})")
    assert "--fetch-urls" in problems[5]["message"]


def test_check_passes_sound_images_in_parquet_and_beside_the_data(tmp_path, data, saved):
    images = [[{"bytes": encoded(picture(30, 40, n)), "path": None}] for n in range(3)]
    rows = [{"images": each, "texts": [{"user": "What?", "assistant": "A"}]} for each in images]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    for each in path, data[0]:
        for flags in (), ("--processor", saved):
            report = run_cli("check", each, "--json", *flags).json
            assert report["ok"] and not (report["ignored_fields"] or report["split_leaks"])


def test_check_does_not_call_the_members_of_a_shard_ignored(tmp_path, saved):
    members = {"0.png": encoded(picture(30, 30)), "0.txt": b"A picture", "0.cls": b"7"}
    with tarfile.open(path := tmp_path / "a.tar", "w") as shard:
        for name, content in members.items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            shard.addfile(entry, io.BytesIO(content))
    report = run_cli("check", path, "--processor", saved, "--json").json
    assert report["ok"] and report["ignored_fields"] == {"cls": 1}


def test_the_commands_read_images_in_a_bucket_with_the_datas_options(bucket, saved):
    bucket.put("set/a.png", encoded(picture(30, 40)))
    bucket.put("set/rows.jsonl", json.dumps(llava_row("a.png")).encode())
    options = {name: each for name, each in bucket.options.items() if name != "retry_config"}
    flags = "--processor", saved, "--storage-options", json.dumps(options)
    for command, line in {"check": "0 bad", "preview": "30 x 40", "inspect": "30 x 40"}.items():
        assert line in run_cli(command, f"{bucket.url}/set/rows.jsonl", *flags).out


def test_inspect_counts_images_and_their_tokens(data, saved, decodes):
    report = run_cli("inspect", data[0], "--processor", saved, "--seq-len", 256, "--json").json
    assert not decodes
    found = [alone(PROCESSOR, each, data[0].parent) for each in data[1]]
    tokens = sum(each["input_ids"].numel() for each in found)
    count = sum(len(each.get("pixel_values", ())) for each in found)
    assert (report["tokens"], report["images"]["count"]) == (tokens, count)
    assert report["images"]["token_share"] == pytest.approx(16 * count / tokens)


@pytest.mark.parametrize("flag", ["--processor", "--tokenizer"])
def test_tokenize_refuses_images(tmp_path, data, saved, flag):
    result = run_cli("tokenize", data[0], tmp_path / "out", flag, saved)
    assert result.code == 1 and re.search("error: .*chats.jsonl.* images", result.err)


def described(number):
    return {
        "messages": chat("<image>What?", f"It shows {number}."),
        "images": [picture(40, 30, number)],
    }


def test_images_that_optimize_has_stored_are_trained(tmp_path):
    cd.optimize(described, range(4), tmp_path, chunk_size=9, num_workers=0, progress=False)
    (batch,) = cd.load(tmp_path, cd.SFT(PROCESSOR, 64, pack=False), batch_size=4, shuffle=False)
    expected = PROCESSOR.image_processor(
        [picture(40, 30, n) for n in range(4)], return_tensors="pt"
    )
    assert torch.equal(batch["pixel_values"], expected["pixel_values"])


def test_a_notebook_gets_a_bounded_number_of_small_thumbnails_and_only_text(tmp_path):
    name = '"><script>x<.png'
    Image.new("RGB", (900, 600), "red").save(tmp_path / name)
    Image.new("RGB", (300, 900), "blue").save(tmp_path / "b.png")
    rows = [{"messages": chat([name, "b.png", "<b>What?"], "A")}] * 20
    loader = cd.load(write_jsonl(tmp_path / "a.jsonl", rows), cd.SFT(PROCESSOR, 256), batch_size=9)
    shown = next(iter(loader)).show(PROCESSOR)
    page = shown._repr_html_()
    assert set(re.findall(r"<(\w+)", page)) == {"pre", "mark", "img"}
    assert str(shown).count("pixels, 16 tokens") == 40 and "<image>" not in str(shown)
    files = re.findall(r'<img src="data:image/jpeg;base64,([\w+/=]+)">', page)
    small = [Image.open(io.BytesIO(base64.b64decode(each))) for each in files]
    assert [each.size for each in small] == [(128, 85), (43, 128)] * 16
    assert small[0].getpixel((9, 9))[0] > 240 and small[1].getpixel((9, 9))[2] > 240
    (tmp_path / name).unlink()
    assert "<script" not in shown._repr_html_() and "unreadable" in shown._repr_html_()


def test_what_is_no_processor_is_refused(tmp_path, data):
    for name in save_bytewise(tmp_path / "text"), tmp_path:
        result = run_cli("preview", data[0], "--processor", name)
        assert result.code == 1 and f"The processor '{name}'" in result.err


@pytest.mark.parametrize("missing", ["PIL.Image", "transformers"])
def test_a_missing_package_names_the_extra(data, saved, monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    assert "its [images] extra" in run_cli("preview", data[0], "--processor", saved).err
    if missing != "transformers":
        with pytest.raises(ImportError, match=r"its \[images\] extra"):
            cd.SFT(PROCESSOR, 64)
