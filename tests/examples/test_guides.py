"""The guides, followed from top to bottom, print what they show. TRL's are in integrations/."""

import pytest

from tests.examples import preview_picture
from tests.support.docs import blocks_of, follow, set_up_for_guides


@pytest.mark.parametrize("guide", ["pretrain", "evaluate", "incidents", "migrating"])
def test_a_guide_prints_what_it_shows(guide, tmp_path, monkeypatch):
    set_up_for_guides(tmp_path, monkeypatch)
    page = f"docs/{guide}.md"
    assert [language for language, _ in blocks_of(page)].count("text") >= 3
    assert list(follow(page, {"__name__": "snippet"}))


def test_the_picture_in_the_readme_is_what_preview_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    remedy = "Run python -m tests.examples.preview_picture"
    assert preview_picture.draw() == preview_picture.PICTURE.read_text("utf-8"), remedy
