"""References travel through the loader, and pixels are made last and a little ahead."""

import pickle
import random
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import chunkdata as cd
from chunkdata.loader import pixels
from tests.support.data import write_jsonl
from tests.support.images import (
    alone,
    conversations_in,
    encoded,
    model_of,
    new_processor,
    picture,
    processor_of,
    write_chats,
)
from tests.support.resume import check_resize_chain, check_restore_at_every_step


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("chats"), 36)


@pytest.fixture(scope="module")
def task():
    return cd.SFT(processor_of("llava"), 160)


def units(batch):
    """Each conversation's ids, with a sum for each of its images."""
    sums = iter(batch.get("pixel_values", torch.zeros(0, 1)).double().flatten(1).sum(1).tolist())
    for row, own in conversations_in(batch):
        ids = batch["input_ids"][row, own]
        count = int((ids == processor_of("llava").image_token_id).sum()) // 16
        yield *ids.tolist(), *(round(next(sums), 3) for _ in range(count))
    assert next(sums, None) is None


@pytest.fixture(scope="module")
def expected(data):
    found = [alone(processor_of("llava"), each, data[0].parent) for each in data[1]]
    return [next(units(each | {"segment_ids": each["attention_mask"]})) for each in found]


def units_of(batches):
    return sorted(unit for batch in batches for unit in units(batch))


def test_each_conversation_arrives_once_with_its_own_pixels_on_any_ranks(data, task, expected):
    def make(batch_size):
        return cd.load(data[0], task, batch_size=batch_size, chunk_bytes=1500)

    check_restore_at_every_step(make, ranks=2, batch_size=2)
    for seed in range(3):
        check_resize_chain(make, units, expected, random.Random(seed), most_steps=2)


def test_a_resume_at_another_length_finds_the_images(data, task, expected):
    loader = cd.load(data[0], task, batch_size=2)
    before = [next(iter(loader))]
    longer = cd.load(data[0], cd.SFT(processor_of("llava"), 300), batch_size=2)
    longer.load_state_dict(loader.state_dict(), adapt=True)
    assert units_of([*before, *longer]) == sorted(expected)


def test_a_state_knows_the_processors_settings(data):
    state = cd.load(data[0], cd.SFT(new_processor("idefics3"), 256), batch_size=1).state_dict()
    processor = new_processor("idefics3")
    moved = cd.SFT(processor, 256, image_root=data[0].parent)
    cd.load(data[0], moved, batch_size=1).load_state_dict(state)
    processor.image_processor.do_image_splitting = False
    with pytest.raises(cd.ChunkDataError, match="processor is 'Idefics3Processor, hash"):
        cd.load(data[0], cd.SFT(processor, 256), batch_size=1).load_state_dict(state)


def test_skipping_planning_and_tracing_decode_nothing(data, task, decodes):
    loader = cd.load(data[0], task, batch_size=2)
    steps = loader.estimate_steps(exact=True)
    assert str(cd.plan(loader))
    assert "It shows" in str(cd.trace(loader, steps - 1))
    loader.skip(steps - 1)
    assert not decodes
    (batch,) = loader
    assert sorted(decodes) == sorted(each.image.size for each in batch.images)


def test_pixels_are_made_ahead_but_not_far(data, task, decodes, monkeypatch):
    monkeypatch.setattr(pixels, "_AHEAD_BYTES", 0)
    counts = [len(each.images) for each in cd.load(data[0], task, batch_size=2)]
    decodes.clear()
    with cd.load(data[0], task, batch_size=2, num_threads=2) as loader:
        next(batches := iter(loader)), next(batches)
        deadline = time.monotonic() + 60
        while len(decodes) < sum(counts[:3]) + 1 and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.2)
        assert len(decodes) == sum(counts[:3]) + 1 < sum(counts)


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_large_images_reach_the_processor_scaled_and_get_the_same_pixels(family, monkeypatch):
    processor, given = processor_of(family), []
    sizes = np.random.default_rng(0).integers(60, 700, (40, 2)).tolist()
    images = [picture(*size, n) for n, size in enumerate([*sizes, [400, 400], [401, 400]])]
    expected = [processor.image_processor([[each]], return_tensors="pt") for each in images]
    rows = [{"image": encoded(each), "text": "A"} for each in images]
    task = cd.SFT(processor, 256, pack=False)
    items = list(cd.open_dataset(cd.SequenceReader(rows), task, shuffle=False))
    task.collate(items[:1])  # which tries the shortcut

    def noting(texts, images, call=task.processor.call, **options):
        given.append(max(images[0][0].size))
        return call(texts, images, **options)

    monkeypatch.setattr(task.processor, "call", noting)
    for item, theirs in zip(items, expected, strict=True):
        assert torch.equal(task.collate([item])["pixel_values"], theirs["pixel_values"])
    assert len(given) == len(images) and max(given) == 96


def test_a_peek_and_a_skip_in_mid_run_change_no_batch(data, task):
    whole = list(cd.load(data[0], task, batch_size=1))
    loader = cd.load(data[0], task, batch_size=1)
    batches = iter(loader)
    found = [next(batches), loader.peek(), next(batches)]
    loader.skip(7)
    found += batches
    assert [[*units(each)] for each in found] == [
        [*units(each)] for each in [*whole[:2], whole[1], *whole[9:]]
    ]


def test_an_excluded_conversation_loses_its_images(data, task, expected):
    loader = cd.load(data[0], task, batch_size=2, exclude=["chats.jsonl:1", "chats.jsonl:3"])
    assert units_of(loader) == sorted([expected[1], *expected[3:]])


@pytest.mark.parametrize("method", ["stratified", "per_stream"])
def test_a_text_source_mixes_with_images(data, task, expected, tmp_path, method):
    texts = write_jsonl(tmp_path / "web.jsonl", [{"text": f"Page {n} of it."} for n in range(60)])
    sources = {
        "web": cd.open_dataset(texts, cd.Pretrain(processor_of("llava"), 160)),
        "chats": cd.open_dataset(data[0], task),
    }
    batches = list(cd.ChunkLoader(cd.CombinedDataset(sources, batching_method=method), 3))
    assert set(expected) < set(units_of(batches))
    model = model_of("llava")
    assert all(model(**each.for_model(model)).loss.isfinite() for each in batches)


def test_two_processors_cannot_share_a_batch(data, task):
    tasks = task, cd.SFT(processor_of("idefics3"), 160)
    with pytest.raises((ValueError, cd.ChunkDataError), match="processor"):
        cd.CombinedDataset([cd.open_dataset(data[0], each) for each in tasks])


def test_a_stock_dataloader_and_a_collate_of_ones_own(data, task, expected):
    stock = DataLoader(cd.open_dataset(data[0], task), 2, collate_fn=task.collate)
    batches = [pickle.loads(pickle.dumps(each)) for each in stock]  # as a worker sends them
    own = cd.load(data[0], task, batch_size=2, collate_fn=lambda rows: task.collate(rows[::-1]))
    assert units_of(batches) == units_of(own) == sorted(expected)
    assert "pixel_values" in batches[0].for_model(model_of("llava"))
    assert len(pickle.dumps(batches[0].handle)) < 200


def test_worker_processes_give_the_same_batches(data, task, expected):
    with cd.load(data[0], task, batch_size=2, num_workers=1) as loader:
        assert units_of(loader) == sorted(expected)


@pytest.mark.parametrize("row_group_size", [8, 1000])
def test_rows_are_full_where_a_few_images_fill_a_usual_block(tmp_path, row_group_size):
    random = np.random.default_rng(0)
    noise = encoded(Image.fromarray(random.integers(256, size=(40, 40, 3), dtype=np.uint8)))
    rows = [
        # Zeros after a PNG's end stand in for pixels that would take long to decode.
        {"image": {"bytes": noise + bytes(150_000 + n)}, "text": "It" + " is" * random.integers(12)}
        for n in range(1000)
    ]
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size, use_dictionary=False)
    loader = cd.load(path, cd.SFT(processor_of("llava"), 320), batch_size=1)
    assert sum(len(batch.images) for batch in loader) == len(rows)
    assert loader.stats.padding / loader.stats.tokens < 0.04
