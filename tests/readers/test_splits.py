import datetime
import json
import random

import numpy as np
import pandas as pd
import pytest

import chunkdata as cd
from tests.support.data import ListReader, NumberTokenizer, write_jsonl
from tests.support.resume import check_resize_chain, count_units, run_epoch

FRACTIONS = {"train": 0.8, "validation": 0.2}


def read(reader):
    return [sample for index in range(len(reader)) for sample in reader(index)]


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "numbers.jsonl", range(2000))


@pytest.mark.parametrize("custom", [False, True])
def test_sides_are_disjoint_and_independent_of_chunks_epoch_and_ranks(path, custom):
    def sides(chunks):
        reader = cd.open_reader(path, chunk_bytes=9000 // chunks)
        return cd.split(ListReader([2000 // chunks] * chunks) if custom else reader, FRACTIONS)

    train, validation = map(read, sides(1).values())
    assert sorted(train + validation) == list(range(2000))
    assert len(validation) == pytest.approx(400, abs=55)

    def make_loader(batch_size):
        loader = cd.load(sides(20)["validation"], batch_size=batch_size, collate_fn=list, seed=5)
        loader.dataset.reset(3)
        return loader

    assert sorted(count_units(run_epoch(make_loader, 3, 16)[0], list).elements()) == validation
    loader = make_loader(64)
    list(loader)
    assert loader.stats.left_out == {"other_split": len(train)}


def test_sides_never_change_between_releases(path):
    held_out = {"rest": 0.997, "few": 0.003}
    assert read(cd.split(cd.open_reader(path), held_out, key="record")["few"]) == [
        283,
        366,
        602,
        1807,
    ]
    assert read(cd.split(ListReader([2000]), held_out, key="record")["few"]) == [
        507,
        575,
        719,
        899,
        1099,
        1777,
        1787,
        1823,
    ]


def test_subsamples_nest_and_are_independent_of_splits(path):
    train = cd.split(cd.open_reader(path), FRACTIONS)["train"]
    small, large = (set(read(cd.subsample(train, fraction))) for fraction in (0.1, 0.5))
    assert small < large < set(read(train))
    assert len(large) == pytest.approx(800, abs=70)
    assert len(read(cd.split(train, FRACTIONS)["validation"])) == pytest.approx(320, abs=55)


def test_a_key_keeps_groups_together(path):
    sides = cd.split(cd.open_reader(path), FRACTIONS, key=lambda number: number // 10)
    train, validation = ({number // 10 for number in read(side)} for side in sides.values())
    assert (train & validation, len(train | validation)) == (set(), 200)


def test_token_files_split_the_same_under_any_task_and_chunk_size(tmp_path):
    np.arange(1, 700_001, dtype=np.uint32).tofile(tmp_path / "a.bin")

    def tokens(side, chunk_bytes, eos):
        reader = cd.TokenReader(tmp_path / "a.bin", dtype="uint32", chunk_bytes=chunk_bytes)
        task = cd.Pretrain(None, 4096, eos_token_id=eos)
        batches = cd.load(cd.split(reader, FRACTIONS)[side], task, batch_size=8)
        return np.concatenate([each["input_ids"][each["segment_ids"] > 0] for each in batches])

    both = np.concatenate([tokens("train", 50_000, 40_000), tokens("validation", 900_000, 7)])
    assert np.array_equal(np.sort(both), np.arange(1, 700_001))


def test_a_split_resumes_and_refuses_the_other_sides_state(tmp_path):
    path = write_jsonl(tmp_path / "numbers.jsonl", range(80))
    sides = cd.split(cd.open_reader(path, chunk_bytes=30), FRACTIONS)

    def make_loader(batch_size, side="train"):
        return cd.load(sides[side], batch_size=batch_size, collate_fn=list)

    check_resize_chain(make_loader, list, read(sides["train"]), random.Random(0))
    with pytest.raises(cd.ChunkDataError, match=r"part 0 to 0\.8.*part 0\.8 to 1"):
        make_loader(1, "validation").load_state_dict(make_loader(1).state_dict())


def test_raw_files_keep_their_sides_when_the_folder_moves(tmp_path):
    def held_out(folder):
        folder.mkdir()
        for number in range(30):
            (folder / f"{number}.jpg").write_bytes(b"image %d" % number)
        side = cd.split(cd.open_reader(folder, format="raw"), FRACTIONS)["validation"]
        return [sample["bytes"] for sample in read(side)]

    assert held_out(tmp_path / "here") == held_out(tmp_path / "there") != []


def test_a_header_in_another_case_serves_a_split_too(tmp_path):
    (tmp_path / "a.csv").write_text("id,Text\n1,5 6\n")
    reader = cd.subsample(cd.open_reader(tmp_path), 1)
    (batch,) = cd.load(reader, cd.Pretrain(NumberTokenizer(), 3), batch_size=1)
    assert batch["input_ids"].tolist() == [[5, 6, 0]]


def test_a_subsample_is_mixed_by_its_own_size(path):
    whole, part = cd.open_reader(path), cd.subsample(cd.open_reader(path), 0.1)
    loader = cd.ChunkLoader(cd.CombinedDataset([cd.open_dataset(r) for r in (whole, part)]), 110)
    next(iter(loader))
    kept = len(read(part))
    assert sum(loader.source_ids) == round(110 * kept / (2000 + kept))


def test_timestamps_split_and_a_failing_key_is_named(path):
    days = [{"day": datetime.date(2020, 1, day)} for day in range(1, 30)]
    assert 0 < len(read(cd.subsample(cd.SequenceReader(days), 0.5))) < 29
    with pytest.raises(cd.ChunkDataError, match=r"numbers\.jsonl: the split's key failed"):
        list(cd.open_dataset(cd.subsample(cd.open_reader(path), 0.5, key=lambda row: row["url"])))


def test_bad_fractions_and_unhashable_samples_are_refused():
    with pytest.raises(ValueError, match="add up to 1"):
        cd.split(ListReader([1]), {"train": 0.9, "test": 0.2})
    with pytest.raises(ValueError, match="at most 1"):
        cd.subsample(ListReader([1]), 10)
    with pytest.raises(cd.ChunkDataError, match="Pass key="):
        read(cd.subsample(cd.SequenceReader([object()]), 0.5))


# Never change these: a release that moved records to another side would train on held-out data.
STORED_SIDES = {
    "jsonl": [9, 10, 15, 19],
    "npy": [0, 1, 2, 7, 12, 14, 16, 17],
    "custom": [0, 3, 8, 9, 11, 16, 17, 23, 24, 27],
}


@pytest.mark.parametrize("kind", STORED_SIDES)
def test_records_stay_on_the_sides_that_they_had_in_the_first_release(kind, tmp_path):
    if kind == "npy":
        np.save(tmp_path / "a.npy", np.arange(30, dtype=np.uint16).repeat(2).reshape(-1, 2))
    else:
        write_jsonl(tmp_path / "a.jsonl", [[number] for number in range(30)])
    reader = cd.open_reader(tmp_path)
    reader = cd.SequenceReader(read(reader)) if kind == "custom" else reader
    side = cd.split(reader, FRACTIONS, key="record")["validation"]
    assert [row[0] for row in read(side)] == STORED_SIDES[kind]


def held_out(path, **options):
    return read(cd.split(cd.open_reader(path), FRACTIONS, **options)["validation"])


def test_a_text_keeps_its_side_under_any_id_and_format(tmp_path):
    texts = [f"Café number {n}." for n in range(300)]
    rows = [{"id": n, "Text": text} for n, text in enumerate(texts * 2)]
    write_jsonl(tmp_path / "a.jsonl", rows)
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    pd.DataFrame(rows)[["Text", "id"]].to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.txt").write_bytes("\r\n".join(texts).encode())
    expected = held_out(tmp_path / "a.txt")
    assert len(expected) == pytest.approx(60, abs=22)
    for name in "a.jsonl", "a.csv", "a.parquet":
        assert [row["Text"] for row in held_out(tmp_path / name)] == expected * 2


def said(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[n % 2], each), strict=True)) for n, each in enumerate(texts)]


SHAPES = {
    "pair": lambda q, a: {"prompt": q, "chosen": a, "rejected": "No"},
    "listed pair": lambda q, a: {"prompt": said(q), "chosen": said(q, a)[1:], "rejected": []},
    "implicit pair": lambda q, a: {"chosen": said(q, a), "rejected": said(q, "No")},
    "transcript": lambda q, a: {
        "chosen": f"\n\nHuman: {q}\n\nAssistant: {a}",
        "rejected": f"\n\nHuman: {q}\n\nAssistant: No",
    },
    "continued text": lambda q, a: {"chosen": f"{q} {a}", "rejected": f"{q} Answer none"},
    "messages": lambda q, a: {"messages": [{"role": "system", "content": a}, *said(q, a, a, q)]},
    "messages as JSON": lambda q, a: {"messages": json.dumps(said(q, a))},
    "parts": lambda q, a: {"messages": said([{"type": "text", "text": q}], a)},
    "sharegpt": lambda q, a: {
        "conversations": said(q, a, keys=("from", "value"), roles=("human", "gpt"))
    },
    "alpaca": lambda q, a: {"instruction": q[:5], "input": q[5:], "output": a, "text": q + a},
    "question": lambda q, a: {"question": q, "answer": a},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_all_rows_of_a_prompt_are_on_one_side_in_any_shape(tmp_path, shape):
    prompts = [f"Solve\n{n} + {n}?" for n in range(200)]
    write_jsonl(tmp_path / "plain.jsonl", [{"prompt": q, "n": n} for n, q in enumerate(prompts)])
    expected = [row["n"] for row in held_out(tmp_path / "plain.jsonl")]
    assert len(expected) == pytest.approx(40, abs=18)
    rows = [
        SHAPES[shape](q, f"Answer {k}") | {"n": n} for k in range(3) for n, q in enumerate(prompts)
    ]
    assert [row["n"] for row in held_out(write_jsonl(tmp_path / "a.jsonl", rows))] == expected * 3


def test_other_records_and_ids_keep_their_sides_in_another_format(tmp_path):
    rows = [{"x": n, "y": n % 2 == 0, "z": n if n % 3 else None} for n in range(200)]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    expected = [row["x"] for row in held_out(write_jsonl(tmp_path / "a.jsonl", rows))]
    assert [int(row["x"]) for row in held_out(tmp_path / "a.csv")] == expected != []
    ids = np.arange(600, dtype=np.uint16).reshape(-1, 3)
    np.save(tmp_path / "a.npy", ids)
    write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": each, "id": 1} for each in ids.tolist()])
    expected = [row["input_ids"] for row in held_out(tmp_path / "ids.jsonl")]
    assert [each.tolist() for each in held_out(tmp_path / "a.npy")] == expected != []


@pytest.mark.parametrize("hold", [lambda data: cd.ChunkLoader(data, 4), iter])
def test_a_state_of_the_released_rule_asks_for_it_by_name(path, hold):
    def holder(**options):
        return hold(cd.open_dataset(cd.split(cd.open_reader(path), FRACTIONS, **options)["train"]))

    with pytest.raises(cd.ChunkDataError, match='pass key="record"'):
        holder().load_state_dict(holder(key="record").state_dict())
    with pytest.raises(ValueError, match='or "record"'):
        holder(key="text")
