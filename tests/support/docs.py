"""The Python snippets of the manual, for the tests that run them."""

import re

from tests.support.torchrun import ROOT


def snippets_of(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert snippets
    return snippets
