"""`for_model` keeps packed documents apart or refuses. `tests.sweep` tries every class."""

import copy
import sys

import pytest
import torch
from torch import nn
from transformers import (
    AttentionInterface,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import chunkdata as cd
from chunkdata.models.isolation import _CHECKED_SINCE_LEAST
from tests.support.models import tiny_llama
from tests.sweep.kernels import flash_attention, scan_kernels
from tests.sweep.tiny import tiny_model
from tests.sweep.trials import outcome_of_for_model, packed_batch

LEAKS = "lets packed documents see each other"


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("GPT2LMHeadModel", "equal"),
        ("Qwen3MoeForCausalLM", "equal"),
        ("Qwen2VLForConditionalGeneration", "equal"),
        ("Glm4vForConditionalGeneration", "equal"),
        ("BartForCausalLM", "refused"),
        ("DeepseekV32ForCausalLM", "refused"),
        ("RobertaForCausalLM", "refused"),  # It counts positions from 2.
        ("ZayaForCausalLM", "refused"),
    ],
)
def test_a_sample_of_the_sweep(name, outcome):
    assert outcome_of_for_model(tiny_model(name)) == outcome


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("LlamaForCausalLM", 2),
        ("Gemma3ForConditionalGeneration", 2),
        ("LlavaForConditionalGeneration", 2),
        ("FalconForCausalLM", 1),
        ("StableLmForCausalLM", 1),
    ],
)
def test_flash_attention_gets_the_bounds_and_one_row_only_where_it_must(name, rows):
    model = tiny_model(name)
    assert len(packed_batch().for_model(model)["input_ids"]) == 2
    with flash_attention(model):
        assert outcome_of_for_model(model) == "equal"
        assert len(packed_batch().for_model(model)["input_ids"]) == rows


@pytest.mark.gpu(1)
def test_the_real_flash_attention_keeps_documents_apart():
    pytest.importorskip("flash_attn")
    model, batch = tiny_llama().to("cuda", torch.bfloat16), packed_batch()
    model.set_attn_implementation("flash_attention_2")
    first = batch["segment_ids"] == 1
    changed = cd.Batch(batch, input_ids=batch["input_ids"].masked_fill(first, 1))
    before, after = (model(**each.for_model(model)).logits.cpu() for each in (batch, changed))
    assert torch.equal(before[~first], after[~first])
    assert not torch.equal(before[first], after[first])


@pytest.mark.parametrize("name", ["Qwen3_5ForCausalLM", "BambaForCausalLM", "Lfm2ForCausalLM"])
def test_a_hybrid_is_refused_only_without_its_kernels(name):
    model = tiny_model(name)
    with pytest.raises(cd.ChunkDataError, match=r"causal.conv1d.* need their kernels"):
        packed_batch().for_model(model)
    with scan_kernels(model):
        assert outcome_of_for_model(model) == "equal"


def test_one_row_has_the_same_loss():
    model, batch = tiny_model("FalconForCausalLM"), packed_batch()
    batch["labels"] = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    expected = model(**batch.for_model(model)).loss
    with flash_attention(model):
        torch.testing.assert_close(model(**batch.for_model(model)).loss, expected)


class Own(nn.Module):
    """A model with no config. It always draws random numbers, and has dropout."""

    def __init__(self, masked=True, placed=True, leak=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.masked, self.placed, self.leak, self.calls = masked, placed, leak, 0
        self.tokens, self.places = nn.Embedding(256, 16), nn.Embedding(50, 16)
        self.dropout, self.mix, self.head = nn.Dropout(0.5), nn.Linear(16, 16), nn.Linear(16, 256)

    def forward(self, input_ids, position_ids, use_cache):
        self.calls += 1
        torch.rand(())
        columns = torch.arange(input_ids.shape[1])
        x = self.dropout(
            self.tokens(input_ids) + self.places(position_ids if self.placed else columns)
        )
        starts = (columns - position_ids)[..., None] * self.masked
        visible = (starts <= columns) & (columns <= columns[:, None])
        x = x + self.mix(nn.functional.scaled_dot_product_attention(x, x, x, visible, scale=0.01))
        return self.head(x + self.leak * x.roll(1, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [{"masked": False}, {"placed": False}, {"leak": 0.01}])
def test_a_model_of_ones_own_that_leaks_is_refused(fault, dtype):
    with pytest.raises(cd.ChunkDataError, match=f"Own model {LEAKS}"):
        packed_batch().for_model(Own(**fault).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_one_is_probed_once_and_left_as_it_was(dtype):
    model, seen = Own().to(dtype), []
    model.head.eval()
    model.register_forward_hook(lambda *_: seen.append(1))
    state, modes = torch.get_rng_state(), [each.training for each in model.modules()]
    assert packed_batch().for_model(model).keys() == {"input_ids", "position_ids", "use_cache"}
    calls = model.calls
    packed_batch().for_model(nn.Sequential(model))
    assert model.calls == calls > 0 and not seen
    assert torch.equal(torch.get_rng_state(), state)
    assert [each.training for each in model.modules()] == modes


def test_a_probe_leaves_no_cast_of_a_weight_in_the_callers_autocast():
    model = Own()
    with torch.autocast("cpu"):
        inputs = packed_batch().for_model(model)
        # Only some releases of torch lose the gradient of a kept cast, but all use its old values.
        model.head.weight.data.zero_()
        logits = model(**inputs)
    assert torch.equal(logits, model.head.bias.to(logits.dtype).expand_as(logits))
    logits.sum().backward()
    assert all(each.grad is not None for each in model.parameters())


class Summing(Own):
    """As `mamba_ssm` does, it sums along the row and takes off the sum at a document's start."""

    def forward(self, input_ids, position_ids, use_cache):
        x = self.tokens(input_ids)
        sums = (x + 100).cumsum(1)
        starts = (torch.arange(input_ids.shape[1]) - position_ids)[..., None].expand_as(x)
        own = sums - (sums - x).gather(1, starts) - 100 * position_ids[..., None]
        return self.head(x + own + self.leak * x.roll(1, 1))


def test_the_rounding_of_a_sum_across_documents_is_no_leak_but_a_faint_leak_is():
    assert "position_ids" in packed_batch().for_model(Summing())
    with pytest.raises(cd.ChunkDataError, match=LEAKS):
        packed_batch().for_model(Summing(leak=0.003))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hybrid_may_round_with_earlier_documents_but_not_see_them(dtype):
    model = tiny_model("BambaForCausalLM").to(dtype)
    source = sys.modules[type(model).__module__]

    def rounding(states, *args, **options):
        sums = (states.float() + 1).cumsum(1)
        return scan((states + sums - sums).to(states.dtype), *args, **options)

    def leaking(*args, **options):
        return convolve(*args, **options | {"seq_idx": None})

    with scan_kernels(model), pytest.MonkeyPatch.context() as patch:
        scan, convolve = source.mamba2_chunk_scan, source.causal_conv1d_fn
        patch.setattr(source, "mamba2_chunk_scan", rounding)
        assert "seq_idx" in packed_batch().for_model(copy.deepcopy(model))
        patch.setattr(source, "causal_conv1d_fn", leaking)
        with pytest.raises(cd.ChunkDataError, match=LEAKS):
            packed_batch().for_model(model)


def on_meta(model):
    return model.to("meta")


def with_zeros(model):
    nn.init.zeros_(model.mix.weight)
    return model


def with_a_collective(model):
    model.mix.register_forward_hook(lambda _, __, output: torch.distributed.all_reduce(output))
    return model


@pytest.mark.parametrize(
    ("change", "cause"),
    [(on_meta, "meta device"), (with_zeros, "still zero"), (with_a_collective, "other ranks")],
)
def test_a_model_that_cannot_be_probed_is_refused_until_vouched_for(change, cause):
    model = change(Own())
    with pytest.raises(cd.ChunkDataError, match=rf"{cause}.* model\.isolates_documents = True"):
        packed_batch().for_model(model)
    assert model.training
    model.isolates_documents = True
    assert "position_ids" in packed_batch().for_model(nn.Sequential(model))


def test_a_swept_type_needs_no_probe_whatever_its_head():
    scorer = LlamaForSequenceClassification(tiny_llama().config)
    assert "position_ids" in packed_batch().for_model(scorer)
    assert "position_ids" in packed_batch().for_model(tiny_llama().to("meta"))


class NewConfig(LlamaConfig):
    model_type = "new"


class Smoothing(nn.Module):
    def forward(self, states):
        return states + states.roll(1, 1)


class Forgetful(LlamaForCausalLM):
    def forward(self, input_ids, **_):
        return super().forward(input_ids, use_cache=False)


def test_what_the_sweep_did_not_see_in_a_transformers_model_is_probed(monkeypatch):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    config = tiny_llama().config
    new = LlamaForCausalLM(NewConfig(**config.to_diff_dict() | {"model_type": "new"})).eval()
    assert outcome_of_for_model(new) == "equal"

    changed = tiny_llama()
    changed.model.layers[0].mlp = Smoothing()
    monkeypatch.setitem(AttentionInterface._global_mapping, "unmasked", sdpa_attention_forward)
    for model in (changed, Forgetful(config), tiny_llama(attention="unmasked")):
        with pytest.raises(cd.ChunkDataError, match=LEAKS):
            packed_batch().for_model(model)


def test_a_later_transformers_is_probed(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "9.0.0")
    assert outcome_of_for_model(tiny_llama()) == "equal"
    monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)
    assert outcome_of_for_model(tiny_llama()) == "refused"


def test_an_earlier_transformers_is_probed_and_needs_that_for_all_but_checked_models(monkeypatch):
    hybrid, unchecked = tiny_model("BambaForCausalLM"), tiny_model("GPT2LMHeadModel")
    monkeypatch.setattr("transformers.__version__", "5.6.0")
    assert outcome_of_for_model(copy.deepcopy(unchecked)) == "equal"
    assert "position_ids" in packed_batch().for_model(tiny_llama().to("meta"))
    with pytest.raises(cd.ChunkDataError, match=r"on the meta device\. Upgrade transformers to"):
        packed_batch().for_model(unchecked.to("meta"))
    with scan_kernels(hybrid), pytest.raises(cd.ChunkDataError, match="Upgrade transformers to"):
        packed_batch().for_model(hybrid)
    monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)
    assert outcome_of_for_model(tiny_llama()) == "refused"


@pytest.mark.parametrize("kind", _CHECKED_SINCE_LEAST.split())
def test_a_model_that_needs_no_probe_in_any_release_is_right_in_this_one(kind):
    """A name is added to that list only once this has passed under each release."""
    model = tiny_model(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
    model.isolates_documents = True  # It gets the sweep's form, as when it is sharded.
    for attention in ["eager"] + ["sdpa"] * model._supports_sdpa:
        model.set_attn_implementation(attention)
        assert outcome_of_for_model(model) == "equal"
    with flash_attention(model):
        assert outcome_of_for_model(model) == "equal"


def test_a_probe_compiles_nothing_and_may_be_called_from_compiled_code():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model = Own()
    model.mix = torch.compile(model.mix, backend=backend)
    packed_batch().for_model(torch.compile(model, backend=backend))
    assert model.calls and not graphs
    batch = packed_batch()
    step = torch.compile(lambda model: batch.for_model(model), backend=backend)
    assert "position_ids" in step(Own())
