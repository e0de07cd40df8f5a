"""The guides, followed from top to bottom, print what they show. TRL's are in integrations/."""

from pathlib import Path

import pytest

from tests.examples import preview_picture
from tests.support.data import write_jsonl
from tests.support.docs import blocks_of, follow, set_up_for_guides
from tests.support.recipes import save_bytewise


@pytest.mark.parametrize("guide", ["pretrain", "evaluate", "incidents", "migrating"])
def test_a_guide_prints_what_it_shows(guide, tmp_path, monkeypatch):
    set_up_for_guides(tmp_path, monkeypatch)
    page = f"docs/{guide}.md"
    assert [language for language, _ in blocks_of(page)].count("text") >= 3
    assert list(follow(page, {"__name__": "snippet"}))


def test_the_page_on_recipes_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Qwen").mkdir()
    save_bytewise(Path("Qwen/Qwen2.5-0.5B"), "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
    for name in ["code/0", *(f"web/{number}" for number in range(5))]:
        Path(name).parent.mkdir(exist_ok=True)
        field = "content" if "code" in name else "text"
        rows = [{field: f"This is document {number} of {name}. " * 5} for number in range(200)]
        write_jsonl(f"{name}.jsonl", rows)
    assert "chunkdata plan" in "".join(follow("docs/recipes.md", {}))
    assert Path("mixture.svg").is_file()


def test_the_picture_in_the_readme_is_what_preview_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    remedy = "Run python -m tests.examples.preview_picture"
    assert preview_picture.draw() == preview_picture.PICTURE.read_text("utf-8"), remedy
