"""The manual's snippets run, its links lead somewhere, and it names the whole API.

Pages whose snippets need a bucket, a trainer or a chat model are run beside those tests, and
the guides in examples/test_guides.py.
"""

import re
import subprocess
import sys
from unittest.mock import patch

import pytest

import chunkdata as cd
from chunkdata.tasks.protocol import TASKS
from tests.support.data import write_jsonl
from tests.support.docs import snippets_of
from tests.support.torchrun import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "CONTRIBUTING.md",
        *(f"docs/{name}.md" for name in ["api", "changes", "chat-masks", "distributed", "mixing"]),
        "docs/fields.md",
    ],
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    documents = 4 if page == "README.md" else 200  # it trains a real model
    for name in ("web", "code"):
        rows = [{"text": f"This is {name} document {number}. " * 5} for number in range(documents)]
        write_jsonl(tmp_path / "data" / f"{name}.jsonl", rows)
    with patch.dict(TASKS):  # One defines a task.
        for snippet in snippets_of(page):
            exec(snippet, {"__name__": "snippet"})


def test_the_reader_snippets_run_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets = snippets_of("docs/readers.md")
    assert len(snippets) == 4
    for snippet in snippets:
        exec(snippet, {})


def test_the_optimize_snippet_runs_as_a_script(tmp_path):
    (tmp_path / "script.py").write_text(snippets_of("docs/optimize.md")[0])
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output.count("torch.Size([100, 8])") == 10


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), anchor


def test_the_api_page_names_every_export():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in cd.__all__ if f"`{name}`" not in page] == []


@pytest.mark.parametrize("name", sorted(set(cd.__all__) - {"TOKEN_TYPES"}))
def test_an_export_has_a_docstring_for_the_site(name):
    docstring = getattr(cd, name).__doc__
    assert docstring and not docstring.startswith(f"{name}(")  # as a dataclass makes one up


def test_the_readme_and_the_site_list_every_page():
    readme, site = ((ROOT / name).read_text("utf-8") for name in ("README.md", "mkdocs.yml"))
    pages = [page.name for page in (ROOT / "docs").glob("*.md")]
    assert [name for name in pages if f"(docs/{name}" not in readme or name not in site] == []
