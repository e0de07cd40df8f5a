"""What a hub name, a path or an object holds: a tokenizer, named tokens and chat templates."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from chunkdata.errors import ChunkDataError
from chunkdata.storage.retries import Unavailable
from chunkdata.tokenizing.originals import (
    JsonOriginal,
    ObjectOriginal,
    Original,
    TiktokenOriginal,
)

_TOKEN_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_TEMPLATES_FOLDER = "additional_chat_templates"


@dataclass
class Description:
    original: Original
    named_tokens: dict[str, str] = field(default_factory=dict)  # such as {"eos_token": "</s>"}
    named_ids: dict[str, Any] = field(default_factory=dict)  # such as {"eos_token_id": 2}
    chat_templates: dict[str, str] = field(default_factory=dict)  # "default", "tool_use", ...


def is_processor(value: Any) -> bool:
    return hasattr(value, "image_processor") and hasattr(value, "tokenizer")


def describe(given: Any) -> Description:
    if isinstance(given, str | os.PathLike):
        return _from_files(os.fspath(given))
    template = getattr(given, "chat_template", None)
    if is_processor(given):
        # A processor's template may differ from its tokenizer's, and is the one that serves.
        given = given.tokenizer
        template = template or getattr(given, "chat_template", None)
    original = _original_of(given)
    names = [f"{role}_token" for role in _TOKEN_ROLES]
    extra = getattr(given, "special_tokens_map", {})
    return Description(
        original,
        _named_tokens({name: getattr(given, name, None) for name in names} | extra),
        {f"{name}_id": getattr(given, f"{name}_id", None) for name in names},
        _templates(template),
    )


def _original_of(given: Any) -> Original:
    inner = getattr(given, "backend_tokenizer", given)
    if type(inner).__name__ == "CompiledTokenizer":
        # It offers its tokenizer.json only through the pickle protocol.
        return JsonOriginal(inner.__reduce__()[1][0].decode())
    if hasattr(inner, "to_str"):
        return JsonOriginal(inner.to_str())
    if hasattr(given, "encode_single_token"):
        return TiktokenOriginal(given)
    if callable(getattr(given, "encode", None)):
        return ObjectOriginal(given)
    raise ValueError(
        "tokenizer must be a hub name, a path, or an object with encode(text), "
        f"not a {type(given).__name__}."
    )


def _from_files(name: str) -> Description:
    path = os.path.expanduser(name)
    folder: str | None
    if os.path.isfile(path):
        folder, spec_name = os.path.split(path)
    else:
        is_path = os.path.isdir(path) or os.path.isabs(path) or name.startswith(".")
        folder, spec_name = path if is_path else None, "tokenizer.json"
    read = _hub_reader(name) if folder is None else _folder_reader(folder)
    try:
        spec = read(spec_name)
        if spec is None:
            raise FileNotFoundError(f"found no {spec_name} there")
        original = JsonOriginal(spec)
        special, settings, model = (
            json.loads(read(file) or "{}")
            for file in ("special_tokens_map.json", "tokenizer_config.json", "config.json")
        )
        templates = _templates(read("chat_template.jinja") or settings.get("chat_template"))
        for each in _named_template_files(folder):
            if template := read(f"{_TEMPLATES_FOLDER}/{each}"):
                templates[each.removesuffix(".jinja")] = template
    except Unavailable as error:
        raise ChunkDataError(
            f"The tokenizer {name!r} cannot be loaded: {error}\nTo use only what the Hub's cache "
            "holds, set HF_HUB_OFFLINE=1."
        ) from error
    except Exception as error:  # tokenizers raises bare Exceptions, and the hub many kinds
        raise ChunkDataError(
            f"The tokenizer {name!r} cannot be loaded: {error}\nGive a hub name, folder or file "
            "with a tokenizer.json, or load the tokenizer yourself and pass the object."
        ) from error
    return Description(
        original,
        _named_tokens(special) | _named_tokens(settings),
        {f"{role}_token_id": model.get(f"{role}_token_id") for role in _TOKEN_ROLES},
        templates,
    )


def _named_template_files(folder: str | None) -> list[str]:
    if folder is None:  # Listing the hub would fail offline, and only this one is used unasked.
        return ["tool_use.jinja"]
    return sorted(path.name for path in Path(folder, _TEMPLATES_FOLDER).glob("*.jinja"))


def _folder_reader(folder: str) -> Callable[[str], str | None]:
    def read(name: str) -> str | None:
        path = os.path.join(folder, name)
        return _read_text(path) if os.path.isfile(path) else None

    return read


def _hub_reader(repository: str) -> Callable[[str], str | None]:
    from chunkdata.storage.hub import download  # slow, and workers never need it

    def read(name: str) -> str | None:
        path = download(repository, name, usual=name == "tokenizer_config.json")
        return None if path is None else _read_text(path)

    return read


def _read_text(path: str) -> str:
    with open(path, encoding="utf-8-sig") as file:
        return file.read()


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else getattr(value, "content", value)
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _templates(value: Any) -> dict[str, str]:
    if isinstance(value, list):
        return {entry["name"]: entry["template"] for entry in value}
    return {"default": value} if isinstance(value, str) else dict(value or {})
