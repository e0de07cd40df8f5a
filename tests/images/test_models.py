"""Each conversation has in a batch the ids, losses and gradients that it has alone."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers

import chunkdata as cd
from tests.support.data import write_jsonl
from tests.support.images import (
    FAMILIES,
    SMOLVLM,
    alone,
    chat,
    conversations_in,
    model_of,
    picture,
    processor_of,
    token_losses,
    write_chats,
)
from tests.support.models import tiny_llama
from tests.sweep.kernels import FLASH, flash_attention

UNLISTED = "llava_next", "llava_onevision", "qwen3_vl_moe", "gemma3_scan"
SEQ_LEN = 700


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("chats"), 8)


@pytest.fixture(scope="module")
def oracle(data):
    """For a family, each conversation's inputs by its ids."""

    @functools.cache
    def of(family):
        path, chats = data
        found = [alone(processor_of(family), each, path.parent) for each in chats]
        return {tuple(each["input_ids"][0].tolist()): each for each in found}

    return of


def batches_of(data, family, pack=True):
    seq_len = SEQ_LEN if family in UNLISTED[:2] + UNLISTED[3:] else 256
    task = cd.SFT(processor_of(family), seq_len, pack=pack)
    return list(cd.load(data[0], task, batch_size=2 if pack else 3))


def gradient_of(model):
    trained = (each for each in model.parameters() if each.requires_grad)
    grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in trained]
    model.zero_grad()
    return torch.cat([each.flatten() for each in grads])


def check_losses(model, batches, expected, arrange=None, tolerance=1e-4):
    seen, wanted = [], {}
    for key, inputs in expected.items():
        wanted[key] = token_losses(model, inputs)[0]
        wanted[key].sum().backward()
    one_by_one = gradient_of(model)
    for batch in batches:
        inputs = arrange(batch) if arrange else batch.for_model(model)
        flat = torch.nn.functional.pad(token_losses(model, inputs), (0, 1))
        losses = flat.view(batch["input_ids"].shape)
        for row, own in conversations_in(batch):
            seen.append(key := tuple(batch["input_ids"][row, own].tolist()))
            assert torch.equal(batch["labels"][row, own], expected[key]["labels"][0])
            torch.testing.assert_close(losses[row, own][:-1], wanted[key], atol=tolerance, rtol=0)
        losses.sum().backward()
    assert sorted(seen) == sorted(expected)
    together = gradient_of(model)
    assert (together - one_by_one).norm() < tolerance * one_by_one.norm()


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("family", FAMILIES + UNLISTED)
def test_losses_and_gradients_are_those_of_each_conversation_alone(data, oracle, family, pack):
    batches = batches_of(data, family, pack)
    assert not pack or max(int(each["segment_ids"].max()) for each in batches) > 1
    check_losses(model_of(family), batches, oracle(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_under_eager_and_flash_attention_too(data, oracle, family):
    batches, model = batches_of(data, family), model_of(family, "eager")
    check_losses(model, batches, oracle(family))
    with flash_attention(model), pytest.MonkeyPatch.context() as patch:
        if family == "gemma3":
            with pytest.raises(cd.ChunkDataError, match=r"needs masks.*sdpa.*pack=False"):
                next(each for each in batches if each.images).for_model(model)
            return
        # The tower must not take the bounds of the text for its own.
        patch.setattr(model.config.vision_config, "_attn_implementation_internal", FLASH)
        check_losses(model, batches, oracle(family))


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_call_is_right_or_fails(data, oracle, family, pack):
    batches, model = batches_of(data, family, pack), model_of(family)
    if not pack or family in ("idefics3", "smolvlm"):
        check_losses(model, batches, oracle(family), arrange=dict)
        return
    for batch in (each for each in batches if each.images):
        with pytest.raises((ValueError, RuntimeError, IndexError)):
            model(**batch)


@pytest.mark.parametrize("family", FAMILIES + UNLISTED[:3])
def test_a_blank_image_reaches_the_weights_that_a_real_one_does(data, family, monkeypatch):
    batches = list(
        cd.load(data[0], cd.SFT(processor_of(family), SEQ_LEN, pack=False), batch_size=1)
    )
    model, reached = model_of(family), []
    text, real = (next(b for b in batches if bool(b.images) == each) for each in (False, True))
    expected = model(**text.for_model(model)).logits
    monkeypatch.setattr("chunkdata.batch.batch.process_group_started", lambda: True)
    for batch in (real, text):
        model.zero_grad()
        output = model(**batch.for_model(model))
        output.loss.backward()
        reached.append({name for name, each in model.named_parameters() if each.grad is not None})
    assert reached[1] == reached[0] and torch.equal(output.logits, expected)


def renamed(model):
    model.config.model_type = "new"
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_sees_text_that_looks_ahead_and_finds_the_masks(data, oracle, dtype):
    """Gemma under another name, whose own masks leak future tokens in a packed row."""
    model = renamed(model_of("gemma3")).to(dtype)
    batch = next(each for each in batches_of(data, "gemma3") if each.images)
    assert batch.for_model(model)["attention_mask"].keys() == {
        "full_attention",
        "sliding_attention",
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_is_right_for_text_only_is_refused_and_trains_unpacked(data, dtype):
    model = renamed(model_of("llava")).to(dtype)
    packed = next(each for each in batches_of(data, "llava") if each.images)
    assert "pixel_values" in packed.for_model(copy.deepcopy(model))

    # It lets all images of a batch see each other.
    projector = model.model.multi_modal_projector
    projector.register_forward_hook(lambda _, __, out: out + 0.05 * (out.mean(0) - out))
    with pytest.raises(cd.ChunkDataError, match=r"other logits than it has alone.*pack=False"):
        packed.for_model(model)
    assert "pixel_values" in batches_of(data, "llava", False)[0].for_model(model)


def test_a_faint_look_at_the_next_token_is_refused_in_half_precision(data):
    """It shows only with images, and moves the logits by less than their rounding with shapes."""
    model = renamed(model_of("llava")).bfloat16()

    def look_ahead(module, args, kwargs):
        states, positions = kwargs["inputs_embeds"], kwargs["position_ids"]
        if has_images[-1] and positions is not None:
            goes_on = (positions > 0).roll(-1, 1)[..., None]
            kwargs["inputs_embeds"] = states + 0.02 * states.roll(-1, 1) * goes_on
        return args, kwargs

    has_images = []
    model.model.register_forward_pre_hook(
        lambda _, __, given: has_images.append(given["pixel_values"] is not None), with_kwargs=True
    )
    model.model.language_model.register_forward_pre_hook(look_ahead, with_kwargs=True)
    with pytest.raises(cd.ChunkDataError, match="lets tokens see later ones"):
        next(each for each in batches_of(data, "llava") if each.images).for_model(model)


def test_what_cannot_take_the_images_is_refused(data):
    batch = next(each for each in batches_of(data, "llava") if each.images)
    with pytest.raises(cd.ChunkDataError, match="LlamaForCausalLM takes none of pixel_values"):
        batch.for_model(tiny_llama())
    with pytest.raises(cd.ChunkDataError, match="without context parallelism"):
        batch.shard_sequence(0, 2)
    unknown = renamed(model_of("llava"))
    cd.Batch({name: batch[name] for name in ("input_ids", "position_ids")}).for_model(unknown)
    with pytest.raises(cd.ChunkDataError, match=r"meta device.*pack=False"):
        batch.for_model(unknown.to("meta"))


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_5_vl", "llava_next"])
def test_each_side_of_a_pair_scores_as_it_does_alone(data, tmp_path, family, pack):
    (path, chats), processor, model = data, processor_of(family), model_of(family)
    worse = {"role": "assistant", "content": "Colours."}
    rows = [{"prompt": each[:-1], "chosen": each[-1:], "rejected": [worse]} for each in chats[:5]]
    expected = []
    for each in chats[:5]:
        asked = alone(processor, each[:-1], path.parent, prompt=True)["input_ids"].shape[1]
        sides = [alone(processor, [*each[:-1], last], path.parent) for last in (each[-1], worse)]
        expected.append(
            [float(token_losses(model, s)[0, asked - 1 :].sum().detach()) for s in sides]
        )

    task = cd.Preference(processor, SEQ_LEN, pack=pack, image_root=path.parent)
    found = []
    for batch in cd.load(write_jsonl(tmp_path / "pairs.jsonl", rows), task, batch_size=2):
        inputs = batch.for_model(model) | {"labels": batch["input_ids"]}
        sums = torch.stack(batch.sum_per_side(token_losses(model, inputs).detach()), 1)
        found += sums[batch["pair_weight"] > 0].tolist()
    np.testing.assert_allclose(sorted(found), sorted(expected), atol=1e-3)


@pytest.mark.parametrize("family", ["idefics3", "llava", "gemma3", "qwen3_vl", "llava_next"])
def test_prompts_generate_what_they_do_alone(data, family):
    (path, chats), processor, model = data, processor_of(family), model_of(family)
    options = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    answers = 0
    loader = cd.load(path, cd.Prompts(processor, SEQ_LEN), batch_size=3, shuffle=False)
    for start, batch in zip(range(0, len(chats), 3), loader, strict=True):
        together = torch.stack(model.generate(**batch.for_model(model), **options).logits, 1)
        for logits, each in zip(together, chats[start : start + 3], strict=False):
            inputs = alone(processor, each[:-1], path.parent, prompt=True)
            expected = torch.cat(model.generate(**inputs, **options).logits)
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
            answers += 1
    assert answers == len(chats)


def sizes_to_try(count):
    edges = [(1, 1), (2, 3), (5, 5), (96, 96), (97, 96), (96, 33), (512, 513), (2048, 1025)]
    drawn = np.exp(np.random.default_rng(0).uniform(np.log(30), np.log(2500), (count, 2)))
    return edges + [(700, 9), (11, 900)] + [tuple(each) for each in drawn.astype(int).tolist()]


def check_ids(processor, sizes, folder, **cheaply):
    for number, size in enumerate(sizes):
        picture(*size).save(folder / f"{number}.jpg")
    chats = [chat([f"{number}.jpg", "What is this?"], "It.") for number in range(len(sizes))]
    path = write_jsonl(folder / "sizes.jsonl", [{"messages": each} for each in chats])
    rows = list(cd.open_dataset(path, cd.SFT(processor, 4096, pack=False), shuffle=False))
    for row, each, size in zip(rows, chats, sizes, strict=True):
        text = processor.apply_chat_template(each)
        image = str(folder / each[0]["content"][0]["path"])
        expected = processor(text=[text], images=[[image]], **cheaply)["input_ids"][0]
        assert row["input_ids"].tolist() == list(expected), size


@pytest.mark.parametrize("family", ["idefics3", "llava", "gemma3", "gemma3_scan", "qwen2_vl"])
def test_ids_from_headers_are_the_processors(family, tmp_path):
    check_ids(processor_of(family), sizes_to_try(15), tmp_path)


@pytest.fixture(scope="module")
def smolvlm():
    return transformers.AutoProcessor.from_pretrained(SMOLVLM)


@pytest.mark.parametrize("edge", [2048, 1100])
def test_the_ids_of_smolvlm_on_many_sizes(smolvlm, edge, tmp_path):
    processor = copy.copy(smolvlm)
    processor.image_processor = copy.deepcopy(smolvlm.image_processor)
    processor.image_processor.size = {"longest_edge": edge}
    cheaply = {"resample": 0, "do_rescale": False, "do_normalize": False, "do_pad": False}
    check_ids(processor, sizes_to_try(40), tmp_path, **cheaply)


def test_the_pixels_of_smolvlm_bit_for_bit(smolvlm, tmp_path):
    picture(640, 300).save(tmp_path / "a.jpg")
    messages = chat(["a.jpg", "What is this?"], "Blots.")
    path = write_jsonl(tmp_path / "chats.jsonl", [{"messages": messages}])
    (batch,) = cd.load(path, task := cd.SFT(smolvlm, 1024), batch_size=1)
    expected = alone(smolvlm, messages, tmp_path)
    assert task.processor.shades is not None and expected["pixel_attention_mask"].all()
    assert torch.equal(batch["pixel_values"], expected["pixel_values"])


def test_the_real_smolvlm(tmp_path):
    # One small tile, as in the guide. One of the usual size takes seconds.
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 256}}
    processor = transformers.AutoProcessor.from_pretrained(
        SMOLVLM, do_image_splitting=False, image_seq_len=16, **sizes
    )
    picture(300, 200).save(tmp_path / "a.jpg")
    picture(100, 250, 1).save(tmp_path / "b.png")
    chats = [
        chat(["a.jpg", "What is this?"], "Blots of colour.", "Sure?", "Yes."),
        chat("What is 2 + 2?", "It is four."),
        chat(["Describe ", "b.png"], "A tall blur."),
    ]
    path = write_jsonl(tmp_path / "chats.jsonl", [{"messages": each} for each in chats])
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    model.requires_grad_(False)
    for part in model.model.connector, model.model.text_model.layers[0]:  # behind all the rest
        part.requires_grad_(True)
    found = [alone(processor, each, tmp_path) for each in chats]
    expected = {tuple(each["input_ids"][0].tolist()): each for each in found}
    (batch,) = cd.load(path, cd.SFT(processor, sum(map(len, expected)) + 3), batch_size=1)
    check_losses(model, [batch], expected, tolerance=1e-3)
