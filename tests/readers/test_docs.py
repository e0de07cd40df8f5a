import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "readers.md"


@pytest.mark.parametrize("number", [0, 1])
def test_the_snippets_and_their_assertions_hold(tmp_path, monkeypatch, number):
    snippets = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    assert len(snippets) == 2
    monkeypatch.chdir(tmp_path)
    exec(snippets[number], {})
