"""The default corpus: real text from this machine, with no paragraph twice."""

import gzip
import html
import json
import random
import re
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from benchmarks.cache import cached

CORPUS_BYTES = 64_000_000
LEAST_BYTES = 50_000_000
# Longer files are cut between paragraphs, so that documents are about as long as web pages.
DOCUMENT_CHARACTERS = 6000

_SHARE = Path("/usr/share")
_PYTHON = sorted({Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")})
_PROSE_NAME = re.compile(r"(\.(txt|md|rst|pod|html|info(-\d+)?)|README|NEWS)(\.gz)?$")
_ROFF_BREAK = re.compile(r"^\.(PP|P|LP|TP|IP|SH|SS|sp)\b.*$", re.MULTILINE)
_ROFF_MARKUP = re.compile(
    r"^\.[BIR]{1,2} |^[.'].*\n|\\(f\(..|f.|\*?\(..|[&|^/,:%]|(?=[-. ]))", re.M
)


def default_corpus() -> Path:
    """A JSONL file with a "text" field. `mix.json` beside it gives the bytes of each kind."""
    return cached("corpus", _build) / "corpus.jsonl"


def read_texts(path: Path) -> list[str]:
    with path.open("rb") as lines:
        return [text for line in lines if line.strip() and (text := json.loads(line)["text"])]


def write_jsonl(path: Path, rows: Iterable[object]) -> None:
    with path.open("w", encoding="utf-8") as stream:
        stream.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _build(folder: Path) -> None:
    prose = [_SHARE / name for name in ("doc", "vim", "perl", "info")]
    kinds = {
        "documentation": (_texts(prose + _PYTHON, _PROSE_NAME, _without_html), 0.45),
        "docstrings": (_texts(_PYTHON, re.compile(r"\.py$"), _docstrings), 0.3),
        "manual pages": (_texts([_SHARE / "man"], re.compile(r"\.gz$"), _without_roff), 0.25),
        "source code": (_texts([*_PYTHON, Path("/usr/include")], re.compile(r"\.(py|h)$"), str), 1),
    }
    seen: set[str] = set()
    documents, mix = [], Counter[str]()
    for kind, (texts, share) in kinds.items():
        for document in _documents(texts, seen):
            if mix[kind] >= share * CORPUS_BYTES or mix.total() >= CORPUS_BYTES:
                break
            documents.append(document)
            mix[kind] += len(document.encode())
    if mix.total() < LEAST_BYTES:
        raise SystemExit(f"This machine has only {mix.total():,} bytes of text. Pass --data.")
    random.Random(0).shuffle(documents)
    write_jsonl(folder / "corpus.jsonl", ({"text": text} for text in documents))
    (folder / "mix.json").write_text(json.dumps(mix))


def _texts(roots: list[Path], name: re.Pattern[str], clean: Callable[[str], str]) -> Iterator[str]:
    paths = sorted({path for root in roots for path in root.rglob("*") if name.search(path.name)})
    random.Random(0).shuffle(paths)
    for path in paths:
        try:
            data = path.read_bytes()
            yield clean((gzip.decompress(data) if path.suffix == ".gz" else data).decode())
        except (OSError, UnicodeDecodeError):
            continue  # a broken link, a folder, or another encoding


def _documents(texts: Iterable[str], seen: set[str]) -> Iterator[str]:
    for text in texts:
        kept, size = [], 0
        for paragraph in re.split(r"\n\s*\n", text):
            key = " ".join(paragraph.split())
            # Long "paragraphs" are tables. Loaders differ in how they treat control tokens.
            if not key or key in seen or len(key) > DOCUMENT_CHARACTERS or "<|" in key:
                continue
            seen.add(key)
            kept.append(paragraph)
            size += len(paragraph)
            if size >= DOCUMENT_CHARACTERS:
                yield "\n\n".join(kept)
                kept, size = [], 0
        if size >= 200:
            yield "\n\n".join(kept)


def _without_html(text: str) -> str:
    if "<html" not in text[:2000].lower():
        return text
    text = re.sub(r"(?s)<(script|style).*?</\1>", "", text).replace("<p>", "\n\n")
    return html.unescape(re.sub(r"<[^>]*>", "", text))


def _without_roff(text: str) -> str:
    return _ROFF_MARKUP.sub("", _ROFF_BREAK.sub("", text))


def _docstrings(source: str) -> str:
    return re.sub(r"\n +", "\n", "\n\n".join(source.split('"""')[1::2]))
