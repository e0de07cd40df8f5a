"""The families' stock templates, as TRL ships them, against the processor that applies them."""

import re

import pytest
import torch

import chunkdata as cd
from tests.support.chat import FOLDER
from tests.support.data import write_jsonl
from tests.support.images import alone, chat, new_processor, write_chats


@pytest.mark.parametrize(
    ("template", "family"),
    [
        ("idefics3", "idefics3"),
        ("gemma3", "gemma3"),
        ("qwen2_5_vl", "qwen2_5_vl"),
        ("qwen3_vl", "qwen3_vl"),
        ("llava_next", "llava_next"),
    ],
)
def test_ids_and_masks(template, family, tmp_path):
    processor = new_processor(family)
    source = processor.chat_template = (FOLDER / f"{template}.jinja").read_text("utf-8")
    markers = re.findall(r"<(?:start|end)_of_\w+>|\[/?INST\]|</s>", source)
    processor.tokenizer.add_tokens(sorted(set(markers)), special_tokens=True)
    path, chats = write_chats(tmp_path, 4)
    system = {"role": "system", "content": "Be brief."}
    chats += [
        chat([" An image? \n", "0a.png", "\n The text of it. "], "It shows 4."),
        chat(["0a.png"], "It shows 5.", "And?", "It shows 6."),
        *[[system, *chat(["0a.png", "What?"], "It shows 7.")]] * (template != "llava_next"),
    ]
    write_jsonl(path, [{"messages": each} for each in chats])
    rows = cd.open_dataset(path, cd.SFT(processor, 1024, pack=False), shuffle=False)
    for row, messages in zip(rows, chats, strict=True):
        assert torch.equal(row["input_ids"], alone(processor, messages, tmp_path)["input_ids"][0])
        trained = processor.decode(row["labels"][row["labels"] >= 0], skip_special_tokens=True)
        answers = [each["content"] for each in messages if each["role"] == "assistant"]
        assert "".join(trained.split()) == "".join("".join(answers).split())
