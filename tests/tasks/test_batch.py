"""A batch's own methods: its count under mixed precision, its masks, its shards, and its text."""

import copy
import pickle
import sys
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.utils import _cast_forward_inputs, _to_kwargs
from torch.nn.attention.flex_attention import create_block_mask
from torch.overrides import TorchFunctionMode

import chunkdata as cd
from tests.support.data import NumberTokenizer, numbered_documents
from tests.support.docs import snippets_of
from tests.support.models import tiny_llama

X = -100


def batch_of(samples, seq_len, batch_size=2, task=cd.Pretrain, **options):
    reader = cd.SequenceReader(samples, chunk_size=1000)
    task = task(NumberTokenizer(), seq_len, **options)
    with cd.load(reader, task, batch_size=batch_size, shuffle=False) as loader:
        return next(iter(loader))


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_the_count_of_targets_survives_a_cast_of_the_batch(precision):
    from lightning.pytorch.plugins import HalfPrecision

    batch, cast = batch_of([[5] * 70_001], 70_002, 1), HalfPrecision(precision).convert_input
    for each in (batch, batch.to("cpu"), pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch)):
        count = cast(each)["num_items_in_batch"]
        assert (count.item(), count.dtype) == (70_001, torch.float32)
    batch["num_items_in_batch"] = batch["num_items_in_batch"] / 2
    assert cast(batch.for_model(tiny_llama()))["num_items_in_batch"] == 35_000.5


def as_fsdp_casts(batch):
    return _cast_forward_inputs(torch.bfloat16, batch)[0][0]


def as_ddp_moves(batch, device="cpu"):
    return _to_kwargs((batch,), {}, torch.device(device), False)[0][0][0]


def as_lightning_casts(batch):
    from lightning.pytorch.plugins import HalfPrecision

    return HalfPrecision("bf16-true").convert_input(batch)


@pytest.mark.parametrize("rebuild", [as_fsdp_casts, as_ddp_moves, as_lightning_casts])
@pytest.mark.parametrize(
    ("task", "names"),
    [
        (cd.SFT, ["origins"]),
        (cd.Preference, ["origins", "margins", "endings"]),
        (cd.Prompts, ["origins", "answers", "messages"]),
    ],
)
def test_a_rebuilt_batch_keeps_its_class_count_and_attributes(rebuild, task, names):
    row = {"prompt": "1 2 ", "completion": "3"}
    if task is cd.Preference:
        row = {"prompt": "1 2 ", "chosen": "3", "rejected": "4", "margin": 0.5}
    task = task(NumberTokenizer(), 8, renderer="plain")
    (batch,) = cd.load(cd.SequenceReader([row]), task, batch_size=1, track_origins=True)
    batch["num_items_in_batch"] = torch.tensor(70_001.0)
    rebuilt = rebuild(rebuild(batch))
    assert rebuilt is not batch and type(rebuilt) is type(batch)
    assert rebuilt["num_items_in_batch"].item() == 70_001
    for name in names:
        assert getattr(rebuilt, name) == getattr(batch, name) is not None


def test_a_shard_that_ddp_moves_keeps_its_origins_and_the_bounds_of_whole_rows():
    batch = batch_of(["1 2 3 4", "5 6"], 8, 1)
    batch.origins = [["a", "b"]]
    moved = as_ddp_moves(batch.shard_sequence(1, 2), "meta")
    assert moved["input_ids"].is_meta and moved.origins == [["a", "b"]]
    assert moved.varlen_arguments()["max_length_q"] == 5


def test_only_a_batch_made_of_anothers_items_takes_its_attributes():
    batch, other = batch_of(["1 2"], 4), batch_of(["3 4"], 4)
    batch.origins = [["a"], []]
    items = batch.items()
    assert [type(name) for name, _ in items] == [str] * len(batch)
    assert cd.Batch(other).origins is cd.Batch({"input_ids": batch["labels"]}).origins is None
    other.update(items)
    assert other.origins is None
    assert cd.Batch(items).origins == batch.origins
    assert copy.deepcopy(batch).origins is not batch.origins


def test_a_batch_joined_with_a_dict_is_a_plain_dict():
    batch = cd.Batch(a=torch.ones(1))
    for each in (batch | {}, {} | batch, batch.copy()):
        assert (type(each), list(each), repr(each)) == (dict, ["a"], repr(batch))


def test_compiled_code_reads_and_moves_a_batch():
    @torch.compile(backend="eager", fullgraph=True)
    def total(batch):
        return sum(each.sum() for _, each in batch.items()) + batch["a"] * ("b" in batch)

    batch = cd.Batch(a=torch.ones(()), b=torch.ones(2))
    assert total(batch) == 4
    moved = torch.compile(lambda: batch.to("cpu")["b"] * 2, backend="eager", fullgraph=can_change())
    assert moved().tolist() == [2, 2]


def can_change():
    """Whether this torch can set an item of any subclass of dict in one graph, as 2.6 cannot."""

    class Bare(dict):
        pass

    def change(items):
        items["b"] = items["a"] + 1

    try:
        torch.compile(change, backend="eager", fullgraph=True)(Bare(a=torch.ones(1)))
    except RuntimeError:
        assert torch.__version__ < "2.13"
        return False
    return True


def test_compiled_code_reads_and_changes_a_batch_in_one_graph():
    @torch.compile(backend="eager", fullgraph=can_change())
    def step(batch):
        batch["twice"] = 2 * batch["input_ids"]
        return sum(tensor.sum() for _, tensor in cd.Batch(batch.items()).items())

    batch = cd.Batch(input_ids=torch.ones(2))
    assert step(batch) == 6
    assert list(batch) == ["input_ids", "twice"]


def test_a_batchs_use_cache_stays_on_the_host_and_for_model_gives_a_plain_false():
    batch = batch_of(["1 2"], 4)
    batch["use_cache"] = torch.tensor(False)
    assert not batch.to("meta")["use_cache"] and not batch.shard_sequence(0, 2)["use_cache"]
    assert batch.for_model(tiny_llama())["use_cache"] is False


def test_the_bounds_of_a_moved_batch_are_found_without_reading_the_device():
    # Values on the meta device cannot be read at all.
    batch = batch_of(["1 2", "3 4 5 6"], 5)
    arguments = batch.to("meta").to("meta").varlen_arguments()
    assert (arguments["cu_seq_lens_q"].shape, arguments["max_length_q"]) == ((5,), 3)
    assert arguments["cu_seq_lens_q"].is_meta
    assert batch.to("meta").for_model(tiny_llama().to("meta"))["num_items_in_batch"] == 5


def test_the_bounds_follow_a_batch_that_was_changed_after_its_move():
    batch = batch_of(["1 2", "3 4 5 6"], 5).to("cpu")
    first = batch.map(lambda tensor: tensor[:1] if tensor.ndim else tensor)
    assert first.varlen_arguments()["cu_seq_lens_q"].tolist() == [0, 3, 5]
    batch["position_ids"] = torch.arange(5).repeat(2, 1)
    assert batch.varlen_arguments()["cu_seq_lens_q"].tolist() == [0, 5, 10]


@pytest.mark.parametrize("seq_len", [5, 128, 700, 1024])
def test_the_flex_mask_has_the_blocks_that_torch_finds_in_the_dense_one(seq_len):
    batch = batch_of(numbered_documents([127, 255, 3, 420, 1, 128, 500]), seq_len, 3)
    segments, found = batch["segment_ids"], batch.flex_mask()
    expected = create_block_mask(
        lambda b, h, q, k: (q >= k) & (segments[b, q] == segments[b, k]),
        *(3, None, seq_len, seq_len, "cpu"),
    )
    assert found.shape == expected.shape
    for kind in ("kv", "full_kv", "q", "full_q"):
        for name in (f"{kind}_num_blocks", f"{kind}_indices"):
            torch.testing.assert_close(getattr(found, name), getattr(expected, name))


def test_the_flex_mask_makes_nothing_larger_than_the_batch():
    class Sizes(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    batch, sizes = batch_of(numbered_documents([3000, 900]), 2048), []
    with Sizes():
        batch.flex_mask()
    assert 0 < max(sizes) <= 2 * 2048


def test_a_shard_has_its_columns_and_the_targets_across_the_cut():
    batch = batch_of(["1 2 3 4", "5 6"], 8, 1)
    assert batch["labels"].tolist() == [[X, 2, 3, 4, 0, X, 6, 0]]
    first, second = (batch.shard_sequence(rank, 2) for rank in (0, 1))
    assert first["shift_labels"].tolist() == [[2, 3, 4, 0]]
    assert second["shift_labels"].tolist() == [[X, 6, 0, X]]
    assert second["position_ids"].tolist() == [[4, 0, 1, 2]]
    assert second["num_items_in_batch"] == 6
    assert second.to("cpu").varlen_arguments()["cu_seq_lens_q"].tolist() == [0, 5, 8]
    outer, inner = (batch.shard_sequence(rank, 2, balanced=True) for rank in (0, 1))
    assert outer["input_ids"].tolist() == [[1, 2, 6, 0]]
    assert inner["shift_labels"].tolist() == [[4, 0, X, 6]]
    assert "shift_labels" not in batch


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_shards_hold_each_target_once_beside_the_token_before_it(size, balanced):
    texts = numbered_documents([7, 1, 13, 9, 4])
    batch = batch_of(texts, 24, packing="best_fit")
    shards = [batch.shard_sequence(rank, size, balanced=balanced) for rank in range(size)]
    ids, targets = (torch.cat([s[key] for s in shards]) for key in ("input_ids", "shift_labels"))
    found = zip(ids[targets != X].tolist(), targets[targets != X].tolist(), strict=True)
    numbers = [[*map(int, text.split()), 0] for text in texts]
    assert sorted(found) == sorted((n[i], n[i + 1]) for n in numbers for i in range(len(n) - 1))


def test_a_shard_of_pairs_has_the_answers_as_targets():
    pair = {"prompt": "1 2 ", "chosen": "3", "rejected": "4"}
    shard = batch_of([pair], 8, 1, cd.Preference, renderer="plain").shard_sequence(0, 2)
    assert shard["shift_labels"].tolist() == [[X, 3], [X, 4]]
    assert shard["pair_weight"].tolist() == [1]


def test_impossible_shards_and_shards_for_a_stock_attention_are_refused():
    batch = batch_of(["1 2 3"], 6)
    with pytest.raises(ValueError, match=r"6 tokens do not divide into 4 .* seq_len"):
        batch.shard_sequence(0, 2, balanced=True)
    for rank, size in [(2, 2), (-1, 2), (0, 0)]:
        with pytest.raises(ValueError, match="rank must be"):
            batch.shard_sequence(rank, size)
    with pytest.raises(ValueError, match="a shard already"):
        batch.shard_sequence(0, 3).shard_sequence(0, 2)
    shard, model = batch.shard_sequence(0, 2), tiny_llama()
    with pytest.raises(cd.ChunkDataError, match="must reach the other ranks"):
        shard.for_model(model)
    model.isolates_documents = True
    assert "shift_labels" in shard.for_model(model)


class Characters:
    eos_token_id = ord("$")

    def encode(self, text, **_):
        return list(map(ord, text))

    def decode(self, ids, **_):
        return "".join(map(chr, ids))


def test_show_marks_the_targets_and_escapes_what_would_steer_a_terminal(capsys):
    task = cd.Pretrain(Characters(), 16)
    reader = cd.SequenceReader(["a\x1b[2J\nb", "c\u202e\r"])
    (batch,) = cd.load(reader, task, batch_size=2, shuffle=False)
    shown = batch.show(Characters())
    assert capsys.readouterr().out == f"{shown}\n"
    assert str(shown).splitlines()[2:] == [
        "=== Row 1: 12 tokens, 4 of padding",
        "--- Document 1: 8 tokens, 7 trained",
        "  | a",
        r"+ | \x1b[2J\n",
        "+ | b$",
        "--- Document 2: 4 tokens, 3 trained",
        "  | c",
        r"+ | \u202e\r$",
        "",
        "=== Row 2: 0 tokens, 16 of padding",
    ]


def test_show_gives_a_notebook_html_in_which_the_data_is_text(capsys, monkeypatch):
    displayed, tags, texts = [], [], []
    ipython = SimpleNamespace(
        get_ipython=lambda: SimpleNamespace(kernel=None),
        display=SimpleNamespace(display=lambda forms, raw: displayed.append(forms)),
    )
    reader = cd.SequenceReader(["<b></pre><script>1</script>&lt;"])
    (batch,) = cd.load(reader, cd.Pretrain(Characters(), 64), batch_size=1, track_origins=True)
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    batch.show(Characters())
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(displayed[0]["text/html"])
    assert tags == ["pre", "mark"]
    assert texts[-1] == "+ | b></pre><script>1</script>&lt;$"
    assert "".join(texts) == displayed[0]["text/plain"]
    assert f"--- {batch.origins[0][0]}: " in texts[0]
    assert capsys.readouterr().out == ""


def test_the_snippets_in_the_docs_run(capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "transformers.AutoModelForCausalLM.from_pretrained", lambda _: tiny_llama(49152)
        )
        exec("".join(snippets_of("docs/models.md")), {})
    assert "+ | 4<|im_end|>" in capsys.readouterr().out
