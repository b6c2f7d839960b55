"""The examples in the manual and the docstrings run, and the manual's links lead somewhere."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest

import patchpca

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- needs a download -->\n)?```python\n(.*?)```", re.S)


def examples(page):
    return [code for download, code in EXAMPLE.findall(page.read_text("utf-8")) if not download]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for code in examples(page):
        exec(compile(code, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_docstring_examples():
    package = Path(patchpca.__file__).parent
    sources = [path for path in package.rglob("*.py") if ">>>" in path.read_text("utf-8")]
    assert sources
    for path in sources:
        module = import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
        assert doctest.testmod(module).failed == 0
