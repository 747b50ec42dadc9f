import re
import runpy
import shlex
from pathlib import Path

import pytest

from anyattn import _cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def text(page):
    return page.read_text(encoding="utf-8")


def pages(chosen):
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pages([page for page in PAGES if EXAMPLE.search(text(page))])
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's examples share one namespace. `<!-- not run -->` marks one that needs more than a CPU."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in EXAMPLE.finditer(text(page)):
        padding = "\n" * text(page).count("\n", 0, example.start(1))
        exec(compile(padding + example[1], str(page), "exec"), namespace)


@pages(PAGES)
def test_commands_parse(page):
    joined = text(page).replace("\\\n", " ")
    for line in re.findall(r"^(?:\$ )?anyattn ((?:bench|demo|doctor|explain|run) .*)", joined, re.MULTILINE):
        assert _cli.parse(shlex.split(line, comments=True)).command == line.split()[0]


@pages(PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`.*?`", "", FENCED.sub("", text(page)))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text(PAGES[0])] == []


def test_the_support_page_is_what_the_backends_declare():
    script = runpy.run_path(str(ROOT / "docs" / "support.py"))
    assert text(script["PAGE"]) == script["page"](), "run python docs/support.py"
