"""Tiny processors and models of each family, pictures, and the processor's own answers.

`processor_of(family)` and `model_of(family)` need no checkpoint. `alone` is the oracle: one
conversation through the processor, with nothing of chunkdata.
"""

import functools
import io
import json
import types
from unittest import mock

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing

from tests.support.data import write_jsonl

FAMILIES = "idefics3", "smolvlm", "llava", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

_TEMPLATE = """\
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' }}
{%- for part in ([{'type': 'text', 'text': message.content}] if message.content is string
                 else message.content) %}
{{- 'MARKER' if part.type == 'image' else part.text | trim }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt }}"""
_TILE_TOKENS = {
    "image_token": "<image>",
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
}
_GEMMA_TOKENS = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_CLASSES = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}
_CLASSES |= {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}
_WORDS = "user assistant What is this picture of the A an It shows Describe and Compare colours"


def _tokenizer(named, more=(), adds_bos=False):
    """Of bytes and a few words. Like Gemma's, it merges newlines."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<pad>", "<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator([_WORDS, "\n\n", "\n\n\n", "\n\n\n\n"], trainer)
    inner.add_special_tokens([AddedToken(each, special=True) for each in [*named.values(), *more]])
    if adds_bos:
        inner.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    usual = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|im_end|>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, extra_special_tokens=named, **usual)


def _without_video(kind, **parts):
    """A real video processor needs torchvision."""
    with mock.patch.object(kind, "check_argument_for_proper_class", lambda *_: None):
        return kind(video_processor=types.SimpleNamespace(num_frames=1, fps=1), **parts)


def new_processor(family):
    """Also for "llava_next", "llava_onevision" and "gemma3_scan", which have no shortcut."""

    def template(marker):
        return {"chat_template": _TEMPLATE.replace("MARKER", marker)}

    if family in ("idefics3", "smolvlm"):
        tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
        sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        parts = template("<image>") | {
            "image_processor": getattr(tf, f"{_CLASSES[family]}ImageProcessorPil")(**sizes),
            "tokenizer": _tokenizer(_TILE_TOKENS, [*tiles, "<end_of_utterance>"]),
            "image_seq_len": 4,
        }
        is_smol = family == "smolvlm"
        return (
            _without_video(tf.SmolVLMProcessor, **parts)
            if is_smol
            else tf.Idefics3Processor(**parts)
        )
    if family in ("llava", "llava_next"):
        sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
        if family == "llava":
            kind, images = tf.LlavaProcessor, tf.CLIPImageProcessorPil(**sizes)
        else:
            kind = tf.LlavaNextProcessor
            images = tf.LlavaNextImageProcessorPil(**sizes, image_grid_pinpoints=_PINPOINTS)
        return kind(
            images,
            _tokenizer({"image_token": "<image>"}, adds_bos=True),
            patch_size=8,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            **template("<image>\\n"),
        )
    if family == "llava_onevision":
        images = tf.LlavaOnevisionImageProcessorPil(
            size={"height": 32, "width": 32}, image_grid_pinpoints=_PINPOINTS
        )
        return _without_video(
            tf.LlavaOnevisionProcessor,
            image_processor=images,
            tokenizer=_tokenizer({"image_token": "<image>", "video_token": "<video>"}),
            num_image_tokens=16,
            vision_feature_select_strategy="full",
            **template("<image>"),
        )
    if family.startswith("gemma3"):
        images = tf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        tokenizer, framing = _tokenizer(_GEMMA_TOKENS), template("<start_of_image>")
        processor = tf.Gemma3Processor(images, tokenizer, image_seq_length=16, **framing)
        if family == "gemma3_scan":
            scan = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 32}
            processor.images_kwargs = processor.images_kwargs | scan
        return processor
    areas = {"shortest_edge": 32 * 32, "longest_edge": 96 * 96}
    return _without_video(
        getattr(tf, f"{_CLASSES[family.removesuffix('_moe')]}Processor"),
        image_processor=tf.Qwen2VLImageProcessorPil(patch_size=8, size=areas),
        tokenizer=_tokenizer(_QWEN_TOKENS),
        **template("<|vision_start|><|image_pad|><|vision_end|>"),
    )


_PINPOINTS = [[32, 64], [64, 32], [64, 64]]
processor_of = functools.cache(new_processor)


def _config(family, tokenizer):
    layers = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    text = layers | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    text |= {"vocab_size": len(tokenizer), "pad_token_id": None}
    text |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    tower = layers | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    image = tokenizer.image_token_id
    if family in ("idefics3", "smolvlm"):
        return getattr(tf, f"{_CLASSES[family]}Config")(
            text_config=text | {"model_type": "llama"},
            vision_config=tower,
            scale_factor=2,
            image_token_id=image,
            pad_token_id=tokenizer.pad_token_id,
        )
    if family.startswith("llava"):
        parts = {"text_config": tf.LlamaConfig(**text), "image_token_index": image}
        if family == "llava_onevision":
            tower = tf.SiglipVisionConfig(**tower, vision_use_head=False)
            return tf.LlavaOnevisionConfig(
                vision_config=tower, image_grid_pinpoints=_PINPOINTS, **parts
            )
        parts |= {"vision_config": tf.CLIPVisionConfig(**tower), "vision_feature_layer": -1}
        if family == "llava_next":
            return tf.LlavaNextConfig(**parts, image_grid_pinpoints=_PINPOINTS)
        return tf.LlavaConfig(**parts, image_seq_length=16)
    if family.startswith("gemma3"):
        kinds = ["sliding_attention", "full_attention"]
        return tf.Gemma3Config(
            text_config=text | {"sliding_window": 12, "layer_types": kinds},
            vision_config=tower | {"vision_use_head": False},
            mm_tokens_per_image=16,
            image_token_index=image,
            boi_token_index=tokenizer.boi_token_id,
            eoi_token_index=tokenizer.eoi_token_id,
        )
    tower = {"depth": 2, "hidden_size": 32, "num_heads": 2, "patch_size": 8}
    if family == "qwen2_vl":
        tower |= {"embed_dim": 32}
    elif family == "qwen2_5_vl":
        tower |= {"window_size": 32, "fullatt_block_indexes": [1]}
    else:
        tower |= {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]}
    if family != "qwen2_vl":
        tower |= {"intermediate_size": 48, "out_hidden_size": 32}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(a) for name, a in _QWEN_TOKENS.items()}
    name = _CLASSES.get(family, "Qwen3VLMoe")
    if family == "qwen3_vl_moe":
        text |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return getattr(tf, f"{name}Config")(
        text_config=text | {"rope_parameters": rope}, vision_config=tower, **ids
    )


def model_of(family, attention="sdpa"):
    """A new one each time, with weights so large that any leak shows."""
    torch.manual_seed(0)
    config = _config(family, processor_of(family).tokenizer)
    model = tf.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    for weight in (each for each in model.parameters() if each.ndim > 1):
        torch.nn.init.normal_(weight, std=0.2)
    return model.eval()


def picture(width, height, seed=0):
    blots = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(blots).resize((width, height))


def encoded(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def chat(*turns):
    """The user and the assistant in turn. In a list, a name with ".png" or ".jpg" is an image."""

    def part(each):
        is_image = each.endswith((".png", ".jpg"))
        return {"type": "image", "path": each} if is_image else {"type": "text", "text": each}

    return [
        {
            "role": ("user", "assistant")[number % 2],
            "content": turn if isinstance(turn, str) else [*map(part, turn)],
        }
        for number, turn in enumerate(turns)
    ]


def write_chats(folder, count, *, has_images=lambda number: number % 4 != 1):
    """Conversations of all layouts in chats.jsonl, with their images beside it. Answers differ."""
    random, chats = np.random.default_rng(0), []
    for number in range(count):
        first, second = f"{number}a.png", f"{number}b.jpg"
        for seed, name in enumerate((first, second) * has_images(number)):
            picture(*random.integers(24, 160, 2).tolist(), 2 * number + seed).save(folder / name)
        answer = f"It shows {number}."
        layouts = [
            [[first, "What is this?"], answer],
            [[first, "Describe"], answer, [second], "The colours."],
            [["Compare ", first, second, " and this."], answer],
        ]
        chats.append(chat(*layouts[number % 3] if has_images(number) else ["What is it?", answer]))
    return write_jsonl(folder / "chats.jsonl", [{"messages": each} for each in chats]), chats


def alone(processor, messages, folder, *, prompt=False):
    """The processor's inputs for one conversation, with labels on what the assistant says."""

    def run(messages, prompt):
        located = json.loads(json.dumps(messages))
        for message in located:
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            for part in (each for each in message["content"] if "path" in each):
                part["path"] = str(folder / part["path"])
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(processor.apply_chat_template(located, add_generation_prompt=prompt, **options))

    inputs = run(messages, prompt)
    asked, opened = (run(chat("A"), each)["input_ids"][0] for each in (False, True))
    ids, header, stop = inputs["input_ids"][0], opened[len(asked) :], asked[-2]
    labels = torch.full_like(ids, -100)
    for start in range(len(header), len(ids)):
        if torch.equal(ids[start - len(header) : start], header):
            end = start + int((ids[start:] == stop).nonzero()[0]) + 1
            labels[start:end] = ids[start:end]
    return inputs if prompt else inputs | {"labels": labels[None]}


def token_losses(model, inputs):
    """`[batch, length - 1]`, with 0 where there is no target."""
    given = {name: each for name, each in inputs.items() if name != "labels"}
    logits, labels = model(**given).logits[:, :-1], inputs["labels"][:, 1:]
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def conversations_in(batch):
    """The row and the columns of each."""
    for row, numbers in enumerate(batch["segment_ids"]):
        for number in numbers.unique_consecutive().tolist():
            columns = (numbers == number).nonzero().flatten().tolist()
            if number:
                yield row, slice(columns[0], columns[-1] + 1)
