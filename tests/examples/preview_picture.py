"""Draws the README's picture from what `chunkdata preview` prints.

python -m tests.examples.preview_picture   # writes docs/preview.svg
"""

import os
import tempfile
from html import escape

from tests.support.data import write_jsonl
from tests.support.docs import run_block
from tests.support.torchrun import ROOT

PICTURE = ROOT / "docs" / "preview.svg"
COMMAND = "chunkdata preview chats.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    ("system", "Be brief."),
    ("user", "Name a prime."),
    ("assistant", "Seven."),
    ("user", "And an even one?"),
    ("assistant", "Two is the only one."),
]
COLOURS = {"$": "#ffffff", "+": "#7ee787"}
WIDTH, LINE, MARGIN = 720, 19, 16


def draw():
    """Writes its data into the current folder."""
    messages = [{"role": role, "content": text} for role, text in CHAT]
    write_jsonl("chats.jsonl", [{"messages": messages}])
    lines = [f"$ {COMMAND}", *run_block("bash", COMMAND, {}).splitlines()]
    texts = "".join(
        f'<text x="{MARGIN}" y="{MARGIN + 14 + LINE * number}" xml:space="preserve" '
        f'fill="{COLOURS.get(line[:1], "#b1bac4")}">{escape(line)}</text>\n'
        for number, line in enumerate(lines)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" '
        f'height="{2 * MARGIN + LINE * len(lines)}" font-family="monospace" font-size="14">\n'
        f'<rect width="100%" height="100%" rx="8" fill="#161b22"/>\n{texts}</svg>\n'
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        PICTURE.write_text(draw(), "utf-8")
