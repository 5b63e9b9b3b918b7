"""The code in the README, the manual and the docstrings runs."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

from tests.ranks import on_ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path):
    def run(rank):
        import os
        import sys
        import types

        os.chdir(tmp_path)
        os.environ["MPLBACKEND"] = "agg"
        module = sys.modules["page"] = types.ModuleType("page")
        text = page.read_text()
        for block in BLOCK.finditer(text):
            padding = "\n" * text.count("\n", 0, block.start(1))  # keeps the page's line numbers
            exec(compile(padding + block[1], str(page), "exec"), vars(module))

    on_ranks(1, run, group=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_to_files(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_examples_in_docstrings_give_what_they_show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tried = 0
    for file in sorted(ROOT.glob("statetree/**/*.py")):
        if ">>>" in file.read_text():
            name = ".".join(file.relative_to(ROOT).with_suffix("").parts)
            result = doctest.testmod(importlib.import_module(name.removesuffix(".__init__")))
            assert not result.failed, name
            tried += result.attempted
    assert tried > 10
