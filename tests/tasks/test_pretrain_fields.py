"""Fields and weights under Pretrain. The oracle is that each value follows from its id."""

import json
import random
from collections import Counter
from itertools import islice

import pytest
import torch

import chunkdata as cd
from tests.support.data import NumberTokenizer, real_tokens
from tests.support.resume import check_restore_at_every_step, run_epoch

BOS, EOS, PAD = 1, 0, 2
FIELDS = {"top": "float32 [2]", "sample": "int64 []"}


def row_of(number, ids):
    top = [[n / 4, -n] if n > PAD else [0.0, 0.0] for n in ids]
    return {"input_ids": ids, "top": top, "sample": number}


def rows_of(kind, rng):
    rows = []
    for number in range(1, 25):
        ids = [100 * number + n for n in range(rng.randint(3, 30))]
        padding, further = [PAD] * (34 - len(ids)), {}
        if kind == "inner EOS":
            ids[1] = EOS
        elif kind == "padded":
            ids = padding + ids
        elif kind == "bounds":
            further = {"attention_mask": [1] + [2] * (len(ids) - 1) + [0] * len(padding)}
            ids += padding
        rows.append(row_of(number, ids) | further)
    return rows


def loaded(rows, seq_len=16, batch_size=2, **options):
    options = {"fields": FIELDS, "bos_token_id": BOS, "pad_token_id": PAD} | options
    task = cd.Pretrain(NumberTokenizer(), seq_len, **options)
    reader = cd.SequenceReader(rows, chunk_size=100)
    return cd.load(reader, task, batch_size=batch_size, track_origins=True)


def check(batch):
    ids, numbers = batch["input_ids"], batch["segment_ids"]
    assert (batch["top"].dtype, batch["sample"].dtype) == (torch.float32, torch.int64)
    assert torch.equal(batch["top"], torch.stack([ids / 4, -ids], -1) * (ids > PAD)[..., None])
    for row, origins in enumerate(batch.origins):
        samples = [0, *(each.position + 1 for each in origins)]
        assert batch["sample"][row].tolist() == [samples[n] for n in numbers[row]]


@pytest.mark.parametrize("task", [{}, {"stride": 11}, {"packing": "best_fit"}], ids=str)
@pytest.mark.parametrize("kind", ["plain", "inner EOS", "padded", "bounds"])
def test_fields_are_cut_and_packed_with_their_ids_on_any_rank(kind, task):
    rows = rows_of(kind, random.Random(0))
    by_rank, _ = run_epoch(lambda size: loaded(rows, 16, size, **task), 2, 2)
    found = set()
    for batch in (batch for batches in by_rank for batch in batches):
        check(batch)
        found.update(real_tokens(batch))
    assert found == {n for row in rows for n in row["input_ids"]} - {PAD} | {BOS, EOS}


def test_fields_follow_a_resume_and_a_change_of_length():
    rows, state, found = rows_of("inner EOS", random.Random(1)), None, Counter()
    for seq_len, steps in (16, 3), (7, 4), (40, None):
        loader = loaded(rows, seq_len)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)), adapt=True)
        for batch in islice(loader, steps):
            check(batch)
            found.update(n for n in real_tokens(batch) if n > PAD)
        state = loader.state_dict()
    assert found == Counter(n for row in rows for n in row["input_ids"] if n > PAD)
    check_restore_at_every_step(lambda size: loaded(rows, 32, size))


def test_a_text_takes_a_sample_s_field_and_its_ids_take_a_token_s():
    (batch,) = loaded([{"text": "5 6", "advantage": 0.5}], 6, 1, fields=["advantage"])
    assert batch["advantage"].tolist() == [[0.5, 0.5, 0.5, 0.5, 0, 0]]
    (batch,) = loaded([row_of(1, [8, 9]) | {"text": "5 6 7"}], 6, 1)
    check(batch)
    assert real_tokens(batch) == [BOS, 8, 9, EOS]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (row_of(1, [8, 9]) | {"input_ids": [7, 8, 9]}, "2 entries for 3 input_ids"),
        (row_of(1, [8, 9]) | {"input_ids": None, "text": "8 9"}, "no input_ids"),
        ({"input_ids": [8, 9], "sample": 1}, "no value for the field 'top'"),
    ],
)
def test_a_field_that_does_not_fit_is_a_bad_row(row, message):
    with pytest.raises(cd.ChunkDataError, match=message):
        list(loaded([row]))


@pytest.mark.parametrize(
    ("row", "weights"),
    [
        ({"text": "5 6 7", "weight": "0.5"}, [0, 0.5, 0.5, 0.5, 0.5, 0]),
        ({"input_ids": [5, 6, 7], "loss_weights": [3, 0, 0.5], "weight": 4}, [0, 12, 0, 2, 2, 0]),
    ],
)
def test_weights_are_applied_or_refused(row, weights):
    (batch,) = loaded([row], 6, 1, fields=None, weighted=True)
    assert batch["target_weights"].tolist() == [weights] and "labels" not in batch
    with pytest.raises(cd.ChunkDataError, match=r"weighted=True.*ignore_fields="):
        list(loaded([row], 6, 1, fields=None))
    (batch,) = loaded([row], 6, 1, fields=None, ignore_fields=["weight", "loss_weights"])
    assert batch["labels"].tolist() == [[-100, 5, 6, 7, EOS, -100]]


def test_a_weight_that_is_a_field_is_only_carried():
    (batch,) = loaded([{"text": "5", "weight": 0.5}], 3, 1, fields=["weight"])
    assert batch["weight"].tolist() == [[0.5] * 3] and "labels" in batch


def test_tokenize_refuses_to_lose_fields(tmp_path):
    with pytest.raises(ValueError, match="fields and weights would be lost"):
        cd.tokenize([row_of(1, [8])], cd.Pretrain(NumberTokenizer(), 8, fields=FIELDS), tmp_path)


@pytest.mark.parametrize("given", [{"weight": "0,5"}, {"loss_mask": [0.5, 1, 1]}], ids=str)
def test_a_weight_that_cannot_be_read_as_one_is_not_taken_for_1(given):
    task = cd.Pretrain(None, 8, eos_token_id=2, weighted=True)
    with pytest.raises(cd.ChunkDataError, match=f"ignored_{next(iter(given))}"):
        list(cd.load(cd.SequenceReader([{"input_ids": [5, 6, 7], **given}]), task, batch_size=1))
