"""The manual: each `python` block is a program that runs, each `py` fragment parses, and all that
it links to or leaves out is noticed.

A program must print what the comments on its `print` lines show. It runs on every backend, unless
the line above it says otherwise, as in `<!-- on: cpu cuda; needs: torch -->`.
"""

import ast
import dataclasses
import json
import re
from collections import Counter

import pytest

import hsastream as hs
from docs import make_api
from hsastream import backends
from tests import toolchain
from tests.conftest import require, require_cooperation, require_triton_target
from tests.kit import ROOT, run_script
from tests.optional import need, needs

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
BACKENDS = ["cpu", "hsa", "cuda"]


def blocks(page, language):
    """Each block's code, and the lists in the comment above it."""
    pattern = rf"^(?:<!-- ([^\n]*) -->\n)?```{language}\n(.*?)^```"
    found = re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [
        (code, {key: words.split() for key, words in re.findall(r"(\w+): ([^;]+)", comment)})
        for comment, code in found
    ]


def joined(page, language):
    return "".join(code for code, _ in blocks(page, language))


def run(backend, code, folder):
    """From a file, since Triton and checking mode read the source."""
    (folder / "app.py").write_text(code, encoding="utf-8")
    script = f"import runpy; os.chdir({str(folder)!r}); runpy.run_path('app.py', None, '__main__')"
    return run_script(backend, script).stdout


def provide(name, backend, page, folder):
    """A package, cooperative launches, or a binary of the page's `cpp` block."""
    device = backends.availability(backend).devices[0]
    if name == "cooperation":
        require_cooperation(device)
    elif name.endswith(".hsaco"):
        (folder / name).write_bytes(toolchain.hiprtc(joined(page, "cpp"), arch=device.arch))
    else:
        need(name)
    if name == "torch" and backend != "cpu" and not needs(name).cuda.is_available():
        pytest.skip("this PyTorch sees no GPU")
    if name == "triton":
        require_triton_target(device)


PROGRAMS = [
    pytest.param(backend, page, code, said.get("needs", []), id=f"{backend}-{page.stem}-{number}")
    for page in PAGES
    if page != TUTORIAL
    for number, (code, said) in enumerate(blocks(page, "python"), 1)
    for backend in said.get("on", BACKENDS)
]


@pytest.mark.parametrize(("backend", "page", "code", "wanted"), PROGRAMS)
def test_programs_run(backend, page, code, wanted, tmp_path):
    require(backend)
    for name in wanted:
        provide(name, backend, page, tmp_path)
    output = " ".join(run(backend, code, tmp_path).split())
    assert output
    for shown in re.findall(r"print\(.*\)  # (.*)", code):
        assert shown.removesuffix(" ...") in output.replace("[ ", "[")


def test_the_tutorial_prints_what_it_shows(backend, tmp_path):
    """Its steps make one program, which checks its own answers against NumPy's."""
    output = run(backend, joined(TUTORIAL, "python"), tmp_path)
    assert re.sub(r"block is (64|512)", "block is 256", output) == joined(TUTORIAL, "text")
    events = json.loads((tmp_path / "alarms.json").read_bytes())["traceEvents"]
    kernels = Counter(event["name"] for event in events if event.get("cat") == "kernel")
    assert kernels == {"smooth": 3 * 16, "count_above": 16}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_fragments_parse(page):
    assert all(ast.parse(code).body for code, _ in blocks(page, "py"))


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
