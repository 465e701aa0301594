"""The manual: each `python` block is a program that runs, each `py` fragment parses, and all that
it links to or leaves out is noticed."""

import ast
import re

import pytest

import hsastream as hs
from tests.kit import ROOT, run_script

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(pattern.findall(page.read_text(encoding="utf-8")), 1)
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_programs_run(backend, code, tmp_path):
    script = f"os.chdir({str(tmp_path)!r}); exec({code!r}, {{'__name__': '__main__'}})"
    assert run_script(backend, script).stdout


@pytest.mark.parametrize("code", blocks("py"))
def test_fragments_parse(code):
    assert ast.parse(code).body


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), target


def test_the_reference_names_all_that_is_public():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    classes = (
        hs.Device,
        hs.Stream,
        hs.Buffer,
        hs.Future,
        hs.Signal,
        hs.Module,
        hs.Kernel,
        hs.Graph,
    )
    names = [*hs.__all__, *(name for kind in classes for name in dir(kind) if name[0] != "_")]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
