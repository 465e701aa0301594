"""The manual: each `python` block is a program that runs, each `py` fragment parses, and all that
it links to or leaves out is noticed."""

import ast
import dataclasses
import re

import pytest

import hsastream as hs
from docs import make_api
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


def test_the_reference_is_current():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.render(), "run `make docs`"


def undocumented(entries):
    """Names without a docstring, and fields of records that their class's docstring leaves out."""
    missing = []
    for name, thing in entries:
        text = make_api.docstring(thing)
        fields = getattr(thing, "_fields", None) or getattr(thing, "__dataclass_fields__", ())
        missing += [] if text else [name]
        missing += [f"{name}.{field}" for field in fields if f"\n  {field}: " not in text]
        if isinstance(thing, type):
            missing += undocumented((f"{name}.{key}", m) for key, m in make_api.members(thing))
    return missing


def test_all_that_is_public_has_a_docstring():
    entries = dict(make_api.entries())
    public = {*hs.__all__, *(f"bench.{name}" for name in hs.bench.__all__)} - {"bench"}
    assert public <= entries.keys()
    assert undocumented(entries.items()) == []


def test_a_missing_docstring_is_noticed():
    @dataclasses.dataclass
    class Record:
        field: int

        def method(self): ...

        @property
        def value(self): ...

    assert undocumented([("R", Record)]) == ["R", "R.field", "R.method", "R.value"]
