"""Chats, pairs and agent traces cut from the corpus, with transformers as their oracle."""

import json
import random
import re
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cache import cached
from benchmarks.checks import SEQ_LEN
from benchmarks.corpus import read_texts, write_jsonl
from benchmarks.inputs import derived

Row = dict[str, Any]
Masked = tuple[list[int], list[int]]  # ids, and which of them are trained
# SmolLM2's own template drops tool calls. Qwen2.5's uses the same control tokens.
_TEMPLATES = {"chat": "smollm2", "tools": "qwen2_5", "preference": "smollm2"}
_GEMMA_MARKERS = r"<\|[\w\"]+\|?>|<\w+\|>"
_EDGES = "", "", "", " ", "\n", "\n\n", "  ", " \n", "\n ", "\t", "\r\n"
_TOOL_NAMES = "search_docs", "read_manual", "find_symbol", "open_issue", "list_options", "explain"


class Totals(NamedTuple):
    ids: int  # their sum, over all tokens
    targets: int  # their number
    target_ids: int

    @classmethod
    def of(cls, rows: Iterator[tuple[list[int], list[int]]]) -> "Totals":
        """From each row's ids and those of them that are trained."""
        sums = [(sum(ids), len(trained), sum(trained)) for ids, trained in rows]
        return cls(*map(sum, zip(*sums, strict=True)))


class ChatData(NamedTuple):
    path: Path
    rows: int
    tokens: int
    totals: Totals
    tokenizer: Path  # with the stock template
    marked_template: str  # the same with the marks that transformers needs for masks


class Trace(NamedTuple):
    path: Path
    id_sum: int  # of the turns that fit a row, each with all that comes before it
    tokenizer: Path


def _template(name: str) -> str:
    spec = find_spec("trl")
    assert spec and spec.origin, "TRL is part of the test environment."
    return (Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def _marked_template(name: str) -> str:
    """TRL's training template, but like chunkdata not training the newline after the stop token."""

    def move_newline(block: re.Match[str]) -> str:
        return block[0].replace("<|im_end|>\\n", "<|im_end|>") + "{{- '\\n' }}"

    block = r"(?s)\{%- generation %\}.*?\{%- endgeneration %\}"
    return re.sub(block, move_newline, _template(f"{name}_training"))


def _tokenizer(template: str) -> Path:
    def build(folder: Path) -> None:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        tokenizer.chat_template = _template(template)
        if template.startswith("gemma"):
            markers = set(re.findall(_GEMMA_MARKERS, tokenizer.chat_template))
            tokenizer.add_tokens(sorted(markers), special_tokens=True)
        tokenizer.save_pretrained(folder)

    return cached(f"smollm2-with-{template}", build)


def _metaspace_tokenizer(data: Path) -> Path:
    """Built like Llama 2's and Mistral's, which are gated, and trained on the corpus."""

    def build(folder: Path) -> None:
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
        from transformers import PreTrainedTokenizerFast

        inner = Tokenizer(models.BPE(byte_fallback=True))
        inner.pre_tokenizer = pre_tokenizers.Metaspace()
        lines = "\n".join(read_texts(data))[:8_000_000].split("\n")
        inner.train_from_iterator(
            lines, trainers.BpeTrainer(vocab_size=32_000, show_progress=False)
        )
        spec = json.loads(inner.to_str())
        vocabulary = spec["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        inner = Tokenizer.from_str(json.dumps(spec))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        inner.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|im_end|>")
        tokenizer.chat_template = _template("smollm2")
        tokenizer.save_pretrained(folder)

    return derived(data, "metaspace", build)


class _Writer:
    """Makes rows from consecutive passages, so that no text comes twice."""

    def __init__(self, data: Path) -> None:
        # ASCII with no "<": transformers reads a literal such as <filename> as a control token.
        self._text = re.sub(r"[^\n -~]|<", "", "\n\n".join(read_texts(data)))
        self._position = 0
        self._random = random.Random(0)

    def _passage(self, most: int) -> str:
        size = self._random.randint(most // 8, most)
        start = self._position % (len(self._text) - size)
        self._position += size
        return self._text[start : start + size].strip() or "Go on."

    def _says(self, role: str, most: int) -> Row:
        """With the stray whitespace that real messages have at their ends."""
        text = self._passage(most)
        before, after = self._random.choices(_EDGES, k=2)
        if role == "assistant":
            # transformers would merge any more with the header's newline, and give other ids.
            before = " " if before and text[0].isalpha() else ""
        return {"role": role, "content": before + text + after}

    def _uses(self, tool: str) -> list[Row]:
        call = {"name": tool, "arguments": {"query": self._passage(80)}}
        calls = [{"type": "function", "function": call}]
        return [{"role": "assistant", "content": "", "tool_calls": calls}, self._says("tool", 400)]

    def trace(self, length: int) -> Row:
        """An agent that is asked once, and then calls tools."""
        messages = [self._says("user", 300)]
        while len(messages) < length:
            messages += self._uses(self._random.choice(_TOOL_NAMES))
        return {"messages": messages[:length]}

    def chat(self) -> Row:
        messages = [self._says("system", 150)] if self._random.random() < 0.3 else []
        for _ in range(self._random.randint(1, 3)):
            messages += [self._says("user", 300), self._says("assistant", 800)]
        return {"messages": messages}

    def tools(self) -> Row:
        names = self._random.sample(_TOOL_NAMES, 2)
        parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
        tools = [
            {"name": name, "description": self._passage(150), "parameters": parameters}
            for name in names
        ]
        messages = [self._says("user", 300)]
        for name in names[: self._random.randint(1, 2)]:
            messages += self._uses(name)
        messages.append(self._says("assistant", 600))
        return {"messages": messages, "tools": [{"type": "function", "function": t} for t in tools]}

    def preference(self) -> Row:
        answers = {side: [self._says("assistant", 1000)] for side in ("chosen", "rejected")}
        return {"prompt": [self._says("user", 600)], **answers}


def with_masks(tokenizer: Any, rows: list[Row], template: str) -> list[Masked]:
    """Each conversation's ids and assistant mask. A call takes one list of tools."""
    results: list[Masked] = []
    step = 1 if "tools" in rows[0] else 1000
    for start in range(0, len(rows), step):
        encoded = tokenizer.apply_chat_template(
            [row["messages"] for row in rows[start : start + step]],
            tools=rows[start].get("tools"),
            chat_template=template,
            return_dict=True,
            return_assistant_tokens_mask=True,
        )
        results += zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
    return results


def _sides(tokenizer: Any, rows: list[Row], template: str) -> Iterator[tuple[Masked, ...]]:
    """For each row its one conversation, or the two of a preference pair."""
    if "messages" in rows[0]:
        return zip(with_masks(tokenizer, rows, template), strict=True)

    def side(name: str) -> list[Masked]:
        whole = [{"messages": row["prompt"] + row[name]} for row in rows]
        # A completion ends with its stop token, not with the newline after it.
        return [(ids[:-1], mask[:-1]) for ids, mask in with_masks(tokenizer, whole, template)]

    return zip(side("chosen"), side("rejected"), strict=True)


def totals_of(masked: list[Masked]) -> Totals:
    return Totals.of(
        (ids, [token for token, trained in zip(ids, mask, strict=True) if trained])
        for ids, mask in masked
    )


def trace_data(data: Path, length: int) -> Trace:
    """Under Gemma 4's template, which looks at all later messages for each of them."""
    tokenizer = _tokenizer("gemma4_v10")

    def build(folder: Path) -> None:
        from transformers import AutoTokenizer

        row, reference = _Writer(data).trace(length), AutoTokenizer.from_pretrained(tokenizer)
        prefixes = (row["messages"][:end] for end in range(2, length + 1, 2))
        turns = (reference.apply_chat_template(each, return_dict=False) for each in prefixes)
        kept = takewhile(lambda ids: len(ids) <= SEQ_LEN, turns)
        write_jsonl(folder / "rows.jsonl", [row])
        (folder / "sum.json").write_text(json.dumps(sum(map(sum, kept))))

    folder = derived(data, f"trace-of-{length}", build)
    return Trace(folder / "rows.jsonl", json.loads((folder / "sum.json").read_text()), tokenizer)


def chat_data(data: Path, kind: str, count: int, *, metaspace: bool = False) -> ChatData:
    tokenizer = _metaspace_tokenizer(data) if metaspace else _tokenizer(_TEMPLATES[kind])
    template = _marked_template(_TEMPLATES[kind])

    def build(folder: Path) -> None:
        from transformers import AutoTokenizer

        make, reference = getattr(_Writer(data), kind), AutoTokenizer.from_pretrained(tokenizer)
        rows: list[Row] = []
        masked: list[Masked] = []
        while len(rows) < count:
            more = [make() for _ in range(count - len(rows))]
            for row, sides in zip(more, _sides(reference, more, template), strict=True):
                if all(len(ids) <= SEQ_LEN for ids, _ in sides):  # Loaders truncate differently.
                    rows.append(row)
                    masked += sides
        write_jsonl(folder / "rows.jsonl", rows)
        tokens = sum(len(ids) for ids, _ in masked)
        (folder / "totals.json").write_text(json.dumps([tokens, totals_of(masked)]))

    folder = derived(data, f"{count}-untidy-{kind}" + "-metaspace" * metaspace, build)
    tokens, totals = json.loads((folder / "totals.json").read_text())
    return ChatData(folder / "rows.jsonl", count, tokens, Totals(*totals), tokenizer, template)
