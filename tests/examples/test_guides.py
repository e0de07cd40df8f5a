"""The guides, followed from top to bottom, print what they show. TRL's are in integrations/."""

import runpy
from pathlib import Path

import pytest

from tests.examples import preview_picture
from tests.support.docs import blocks_of, follow, set_up_for_guides
from tests.support.torchrun import ROOT


@pytest.mark.parametrize("guide", ["pretrain", "nanogpt", "evaluate", "incidents", "migrating"])
def test_a_guide_prints_what_it_shows(guide, tmp_path, monkeypatch):
    set_up_for_guides(tmp_path, monkeypatch)
    page = f"docs/{guide}.md"
    assert [language for language, _ in blocks_of(page)].count("text") >= 3
    assert list(follow(page, {"__name__": "snippet"}))


def test_the_page_on_recipes_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = runpy.run_path(ROOT / "examples" / "steering_data.py")
    data["write_data"](tmp_path)
    data["write_tokenizer"](tmp_path / "tokenizer")
    assert "chunkdata plan" in "".join(follow("docs/recipes.md", {}))
    assert Path("mixture.svg").is_file()
    shown, used = Path("recipe.yaml"), ROOT / "examples" / "steering.yaml"
    assert shown.read_text().splitlines()[1:] == used.read_text().splitlines()[1:]


def test_the_picture_in_the_readme_is_what_preview_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    remedy = "Run python -m tests.examples.preview_picture"
    assert preview_picture.draw() == preview_picture.PICTURE.read_text("utf-8"), remedy
