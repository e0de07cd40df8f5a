"""A recipe with images beside text."""

import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import chunkdata as cd
from tests.support.data import write_jsonl
from tests.support.images import (
    chat,
    conversations_in,
    encoded,
    picture,
    processor_of,
)
from tests.support.recipes import run_cli

PROCESSOR, COUNT = processor_of("llava"), 40
RECIPE = """\
task: {name: sft, processor: ./processor, seq_len: 96}
sources:
  signs: {paths: signs.jsonl, image_root: pictures, validation: 25%, max_passes: 1}
  more: {paths: more/rows.jsonl, exclude: ["more/rows.jsonl:2"], max_passes: 1}
  web: {paths: web.jsonl, task: pretrain, max_passes: 1}
phases:
  - {tokens: 600, global_batch: 2, weights: {signs: 2, more: 1, web: 1}}
  - {tokens: 9K, global_batch: 3, seq_len: 192, weights: {signs: 2, more: 1, web: 1}}
"""


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """All rows ask the same, and image n is only in the row whose answer is n."""
    folder = tmp_path_factory.mktemp("recipe")
    PROCESSOR.save_pretrained(folder / "processor")
    for place, file, first in ("pictures", "signs.jsonl", 0), ("more", "more/rows.jsonl", COUNT):
        (folder / place).mkdir()
        numbers = range(first, first + COUNT)
        for number in numbers:
            picture(40, 30, number).save(folder / place / f"{number}.png")
        rows = [{"messages": chat([f"{n}.png", "What?"], str(n))} for n in numbers]
        write_jsonl(folder / file, rows)
    write_jsonl(folder / "web.jsonl", [{"text": f"A picture of {n}."} for n in range(90)])
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder / "recipe.yaml"


def answers_in(batch):
    """Of the conversations, once each is seen to have the pixels of its own image."""
    pixels = iter(batch.get("pixel_values", ()))
    for row, own in conversations_in(batch):
        if PROCESSOR.image_token_id in (ids := batch["input_ids"][row, own]):
            answer = ids[batch["labels"][row, own] >= 0]
            number = int(PROCESSOR.decode(answer, skip_special_tokens=True))
            expected = PROCESSOR.image_processor(picture(40, 30, number), return_tensors="pt")
            assert torch.equal(next(pixels), expected["pixel_values"][0])
            yield number
    assert next(pixels, None) is None


@pytest.mark.filterwarnings("ignore:The run ends")
def test_each_image_is_trained_once_held_out_or_excluded(recipe):
    batches = list(cd.load_recipe(recipe, batch_size=2))
    assert {each["input_ids"].shape[1] for each in batches} == {96, 192}
    assert any(not each.images for each in batches)
    trained = Counter(number for each in batches for number in answers_in(each))
    held_out = [n for a in cd.load_validation(recipe, batch_size=2)["signs"] for n in answers_in(a)]
    assert 4 <= len(held_out) <= 16 and max(held_out) < COUNT
    assert trained + Counter(held_out) == Counter(set(range(2 * COUNT)) - {COUNT + 1})


def test_planning_tracing_and_opening_decode_nothing(recipe, decodes):
    plan = run_cli("plan", recipe, "--exact", "--json").json
    assert plan["sources"]["more"]["tokens"] > 16 * COUNT
    step = run_cli("trace", recipe, "--step", plan["phases"][1]["first_step"]).out
    assert ".png'): 40 x 30 pixels, 16 tokens" in step
    assert list(cd.load_validation(recipe, batch_size=2)) == ["signs"]
    assert not decodes


@pytest.mark.parametrize(
    "image",
    [
        lambda n: {"image_path": f"{n}.png"},
        lambda n: {"images": [{"bytes": encoded(picture(9, 9, n)), "path": None}]},
    ],
)
def test_rows_that_differ_only_in_their_image_go_to_both_sides(image):
    rows = [{"question": "What?", "answer": "A"} | image(n) for n in range(COUNT)]
    sides = cd.split(cd.SequenceReader(rows), {"train": 0.5, "test": 0.5})
    loaders = (cd.load(each, batch_size=COUNT, collate_fn=list) for each in sides.values())
    assert all(10 <= len(next(iter(each))) <= 30 for each in loaders)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("tokenizer: ./processor", "image_root is for images"),
        ("processor: ./processor, tokenizer: gpt2", "line 1: The processor has its own tokenizer"),
        ("processor: ./nothing", "line 1: The processor .*nothing' cannot be loaded"),
    ],
)
def test_a_wrong_task_is_refused_with_its_line(recipe, task, message):
    (path := recipe.with_name("wrong.yaml")).write_text(
        RECIPE.replace("processor: ./processor", task)
    )
    with pytest.raises(cd.ChunkDataError, match=message):
        cd.load_recipe(path, batch_size=2)


def test_urls_are_fetched_only_if_the_recipe_asks(recipe, tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=recipe.with_name("pictures"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/7.png"
        write_jsonl(tmp_path / "a.jsonl", [{"messages": chat([url, "What?"], "7")}])
        task = f"task: {{name: sft, processor: {recipe.with_name('processor')}, seq_len: 96}}\n"
        (path := tmp_path / "recipe.yaml").write_text(task + "sources: {a: a.jsonl}")
        with pytest.raises(cd.ChunkDataError, match="is a URL"):
            list(cd.load_recipe(path, batch_size=1))
        path.write_text(task + "sources: {a: {paths: a.jsonl, fetch_urls: true}}")
        assert [[*answers_in(each)] for each in cd.load_recipe(path, batch_size=1)] == [[7]]
        server.shutdown()
