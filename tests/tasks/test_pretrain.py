import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from transformers import BloomConfig, BloomForCausalLM

import chunkdata as cd
from tests.support.data import EOS, NumberTokenizer, ids_of, numbered_documents, write_jsonl
from tests.support.models import mean_loss_one_by_one, tiny_llama
from tests.support.resume import check_restore_at_every_step, plain

X = -100


def loader_of(samples, seq_len, batch_size=1, track_origins=False, **options):
    task = cd.Pretrain(NumberTokenizer(), seq_len, **options)
    reader = cd.SequenceReader(samples, chunk_size=1000)
    return cd.load(reader, task, batch_size=batch_size, shuffle=False, track_origins=track_origins)


def test_concatenating_cuts_documents_and_pads_the_last_row():
    loader = loader_of(["1 2", "3 4 5 6"], 5, batch_size=3, pad_token_id=9)
    (batch,) = loader
    assert plain(batch) == {
        "input_ids": [[1, 2, 0, 3, 4], [5, 6, 0, 9, 9], [9] * 5],
        "labels": [[X, 2, 0, X, 4], [X, 6, 0, X, X], [X] * 5],
        "position_ids": [[0, 1, 2, 0, 1], [0, 1, 2, 0, 1], [0, 1, 2, 3, 4]],
        "segment_ids": [[1, 1, 1, 2, 2], [1, 1, 1, 0, 0], [0] * 5],
        "use_cache": False,
        "seq_idx": [[1, 1, 1, 2, 2], [1, 1, 1, 0, 0], [0] * 5],
        **{f"cu_seq_lens_{side}": [0, 3, 5, 8, 10, 15] for side in "qk"},
        **dict.fromkeys(["max_length_q", "max_length_k"], 5),
        "num_items_in_batch": 5,
    }
    assert {tensor.dtype for tensor in batch.values() if tensor.ndim > 1} == {torch.int64}
    stats = loader.stats
    assert (stats.rows, stats.samples, stats.tokens, stats.padding, stats.targets) == (
        2,
        2,
        8,
        7,
        5,
    )


def test_without_isolation_a_row_is_one_sequence_with_an_attention_mask():
    (batch,) = loader_of(["1", "3 4"], 7, isolate_documents=False)
    assert batch["labels"].tolist() == [[X, 0, 3, 4, 0, X, X]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 4, 0, 1]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1, 1, 0, 0]]


def test_lengths_3_and_2_give_3_targets():
    (batch,) = loader_of(["1 2 3", "4 5"], 8, add_eos=False)
    assert (batch["labels"] != X).sum() == batch["num_items_in_batch"] == 3


def test_best_fit_splits_only_documents_longer_than_a_row():
    (batch,) = loader_of(numbered_documents([5, 12, 6, 3]), 10, batch_size=3, packing="best_fit")
    lengths = [sorted(Counter(row[row > 0].tolist()).values()) for row in batch["segment_ids"]]
    assert sorted(lengths) == [[3, 7], [4, 6], [10]]


@pytest.mark.parametrize("seed", range(30))
def test_overlap_is_context_and_each_token_is_trained_once(seed):
    rng = random.Random(seed)
    texts = numbered_documents([rng.choice([1, 3, 7, 8, 25]) for _ in range(rng.randint(1, 9))])
    options = {"stride": rng.randint(1, 7), "packing": rng.choice(["concatenate", "best_fit"])}
    loader = loader_of(texts, 8, **options)
    rows = [{name: tensor[0] for name, tensor in each.items() if tensor.ndim} for each in loader]

    trained = Counter(label for row in rows for label in row["labels"].tolist() if label != X)
    assert trained == Counter(number for text in texts for number in ids_of([text])[1:])
    for row in rows:
        follows = row["labels"][1:] > EOS
        assert (row["labels"][1:] == row["input_ids"][:-1] + 1)[follows].all()
    assert (loader.stats.tokens, loader.stats.samples) == (len(ids_of(texts)), len(texts))


def test_rows_start_every_stride_tokens():
    (batch,) = loader_of(["1 2 3 4 5 6"], 4, batch_size=3, stride=2)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4], [3, 4, 5, 6], [5, 6, 0, 0]]
    assert batch["labels"].tolist() == [[X, 2, 3, 4], [X, X, 5, 6], [X, X, 0, X]]


def test_large_ids_do_not_wrap_and_text_mixes_with_ids():
    samples = ["70000", {"input_ids": [70_001]}, torch.tensor([70_002, EOS])]
    (batch,) = loader_of(samples, 6)
    assert batch["input_ids"].tolist() == [[70_000, EOS, 70_001, EOS, 70_002, EOS]]
    with pytest.raises(cd.ChunkDataError, match="token id 4294967301"):
        list(loader_of([[2**32 + 5]], 6))


def test_a_token_stream_is_isolated_at_its_eos_and_gets_no_other():
    reader = cd.TokenArrayReader(torch.tensor([1, 2, 9, 3, 9, 4, 5]))
    (batch,) = cd.load(reader, cd.Pretrain(None, 8, eos_token_id=9), batch_size=1)
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 2, 2, 3, 3, 0]]


def test_a_missing_field_is_named_or_skipped_and_counted(tmp_path):
    rows = [{"body": "1"}, {"title": "2"}, {"body": ""}, {"body": 5}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    task = cd.Pretrain(NumberTokenizer(), 4, text_field="body")
    with pytest.raises(
        cd.ChunkDataError, match=r"a\.jsonl, line 2 .*'body' is missing.*text_field"
    ):
        list(cd.load(path, task, batch_size=1, shuffle=False))
    loader = cd.load(path, task, batch_size=1, on_error="skip")
    with pytest.warns(cd.ChunkDataWarning) as caught:
        assert len(list(loader)) == 1
    assert loader.stats.left_out == {"missing_field": 1, "empty_document": 1, "bad_record": 1}
    assert any("3 of 4 samples" in str(each.message) for each in caught)
    with pytest.raises(cd.ChunkDataError, match="Every sample was left out"):
        list(cd.load(path, cd.Pretrain(NumberTokenizer(), 4), batch_size=1, on_error="skip"))


@pytest.mark.parametrize("packing", ["concatenate", "best_fit"])
def test_origins_name_each_document_of_a_row(tmp_path, packing):
    texts = numbered_documents([3, 14, 1, 5, 2] * 4)
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    task = cd.Pretrain(NumberTokenizer(), 8, packing=packing, add_eos=False)
    checked = 0
    for batch in cd.load(path, task, batch_size=3, chunk_bytes=100, track_origins=True):
        for ids, segments, origins in zip(
            batch["input_ids"], batch["segment_ids"], batch.to("cpu").origins, strict=True
        ):
            assert len(origins) == segments.max()
            for number, origin in enumerate(origins, 1):
                line = path.read_text()[origin.position :].partition("\n")[0]
                assert origin.source == str(path)
                assert " ".join(map(str, ids[segments == number].tolist())) in line
                checked += 1
    assert checked >= len(texts)


@pytest.mark.parametrize("options", [{"stride": 3}, {"isolate_documents": False}])
def test_pretraining_options_restore_at_every_step(options):
    reader = cd.SequenceReader(numbered_documents([3, 20, 6] * 3), chunk_size=2)
    task = cd.Pretrain(NumberTokenizer(), 6, **options)
    check_restore_at_every_step(
        lambda size: cd.load(reader, task, batch_size=size, cache_samples=3)
    )


@pytest.mark.parametrize(
    ("options", "name"),
    [({"seq_len": 1}, "seq_len"), ({"stride": 9}, "stride"), ({"packing": "x"}, "packing")],
)
def test_impossible_arguments_are_named(options, name):
    with pytest.raises(ValueError, match=name):
        cd.Pretrain(NumberTokenizer(), **{"seq_len": 8} | options)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_packed_loss_equals_the_loss_over_documents_one_by_one(attention):
    model, texts = tiny_llama(attention=attention), numbered_documents([5, 9, 2, 14, 7, 3])
    (batch,) = loader_of(texts, 20, batch_size=4, packing="best_fit")
    expected = mean_loss_one_by_one(model, [ids_of([text]) for text in texts])
    torch.testing.assert_close(model(**batch.for_model(model)).loss, expected)
    torch.testing.assert_close(model(**batch).loss, expected)
    masked = model(**batch | {"attention_mask": batch.additive_mask(), "use_cache": True})
    torch.testing.assert_close(masked.loss, expected)


def test_changing_one_packed_document_leaves_the_others_logits_alone():
    def logits_of_second(first, **options):
        (batch,) = loader_of([first, "7 8 9"], 8, **options)
        return model(**batch.for_model(model)).logits[0, 3:7]

    model = tiny_llama()
    torch.testing.assert_close(logits_of_second("1 2"), logits_of_second("3 4"))
    leaking = [logits_of_second(first, isolate_documents=False) for first in ("1 2", "3 4")]
    assert not torch.allclose(*leaking)


def test_micro_batches_of_1_and_9_targets_give_the_gradient_of_one_batch():
    model, texts = tiny_llama(), numbered_documents([1, 9])
    task = cd.Pretrain(NumberTokenizer(), 10, packing="best_fit")
    for batch in cd.load(cd.SequenceReader(texts), task, batch_size=1, accumulation_steps=2):
        model(**batch.for_model(model)).loss.backward()
    loss = mean_loss_one_by_one(model, [ids_of([text]) for text in texts])
    (expected,) = torch.autograd.grad(loss, model.lm_head.weight)
    torch.testing.assert_close(model.lm_head.weight.grad, expected)


def test_a_batch_with_no_target_has_no_nan_loss():
    model = tiny_llama()
    (batch,) = loader_of(["5"], 4, add_eos=False)
    assert model(**batch.for_model(model)).loss == 0


def test_for_model_adds_varlen_arguments_under_flash_attention_through_wrappers():
    model = tiny_llama()
    model.config._attn_implementation_internal = "flash_attention_2"
    (batch,) = loader_of(["1 2", "3 4 5 6"], 5, batch_size=2)
    inputs = batch.for_model(torch.nn.Sequential(model))
    assert inputs["cu_seq_lens_q"].tolist() == inputs["cu_seq_lens_k"].tolist() == [0, 3, 5, 8, 10]
    assert (inputs["cu_seq_lens_q"].dtype, inputs["max_length_q"]) == (torch.int32, 3)
    assert inputs["use_cache"] is False


def test_for_model_refuses_packed_rows_for_a_model_that_leaks():
    model = BloomForCausalLM(BloomConfig(vocab_size=16, hidden_size=8, n_layer=1, n_head=2))
    with pytest.raises(cd.ChunkDataError, match="bloom model lets packed documents see each other"):
        next(iter(loader_of(["1 2"], 4))).for_model(model)
    batch = next(iter(loader_of(["1 2"], 4, isolate_documents=False)))
    assert model(**batch.for_model(model)).loss.isfinite()


def test_for_model_refuses_packed_rows_under_an_old_transformers(monkeypatch):
    model = tiny_llama()
    monkeypatch.setattr("transformers.__version__", "4.47.1")
    with pytest.raises(
        cd.ChunkDataError, match=r"4\.47\.1 may let packed documents see each other"
    ):
        next(iter(loader_of(["1 2"], 4))).for_model(model)
    assert "labels" in next(iter(loader_of(["1 2"], 4, isolate_documents=False))).for_model(model)


def attention_by_segment(states, bounds):
    parts = np.split(states, bounds[1:-1], axis=2)
    attend = torch.nn.functional.scaled_dot_product_attention
    return torch.cat([attend(part, part, part, is_causal=True) for part in parts], 2)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_flex_mask_keeps_documents_apart():
    (batch,) = loader_of(numbered_documents([4, 7]), 16)
    states = torch.randn(1, 2, 16, 16)
    found = flex_attention(states, states, states, block_mask=batch.flex_mask())
    torch.testing.assert_close(found, attention_by_segment(states, [0, 5, 13, 16]))


@pytest.mark.gpu(1)
def test_batches_are_pinned_and_varlen_attention_keeps_documents_apart():
    from torch.nn.attention.varlen import varlen_attn

    (batch,) = loader_of(numbered_documents([4, 7]), 16)
    assert batch["input_ids"].is_pinned()
    states = torch.randn(1, 2, 16, 16, device="cuda", dtype=torch.float16)
    flat = states[0].transpose(0, 1).contiguous()
    arguments = batch.to("cuda").varlen_arguments().values()
    found = varlen_attn(flat, flat, flat, *arguments, window_size=(-1, 0))
    expected = attention_by_segment(states, [0, 5, 13, 16])[0].transpose(0, 1)
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)


def test_the_repr_shows_the_settings():
    shown = repr(cd.Pretrain(None, 8, eos_token_id=2, packing="best_fit"))
    assert shown.startswith("Pretrain(tokenizer=None, seq_len=8, packing='best_fit', ")


@pytest.mark.parametrize("streams", [None, 8])
def test_large_batches_stay_right_while_others_come_and_go(tmp_path, streams):
    ids = np.arange(1, 6_000_001, dtype=np.uint32)
    ids[999::1000] = 0
    ids.tofile(tmp_path / "a.bin")
    task = cd.Pretrain(None, 2048, eos_token_id=0)
    reader = cd.TokenReader(tmp_path / "a.bin", dtype="uint32")
    kept, seen = [], np.zeros(len(ids), np.int64)
    for step, batch in enumerate(cd.load(reader, task, batch_size=8, streams=streams)):
        seen[batch["input_ids"].numpy()] += 1
        if step % 50 == 0:
            kept.append((batch, {name: each.clone() for name, each in batch.items()}))
    assert np.array_equal(np.flatnonzero(seen == 1), ids[ids > 0])
    for batch, copy in kept:
        assert all(batch[name].equal(each) for name, each in copy.items())
        trained = batch["labels"] != -100
        assert trained.equal((batch["position_ids"] > 0) & (batch["segment_ids"] > 0))
        assert batch["labels"][trained].equal(batch["input_ids"][trained])
