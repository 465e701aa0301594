"""Imports point one way, and only `backends/` knows one backend from another."""

import re

from tests.kit import ROOT

LAYERS = ["native abi errors log", "rpc", "backends", "scheduler", "", "bench", "cli __main__"]
PACKAGE = ROOT / "hsastream"


def height(name):
    return next((i for i, names in enumerate(LAYERS) if name in names.split()), LAYERS.index(""))


def modules():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if part != "__init__":
            yield part, path, path.read_text(encoding="utf-8")


def test_no_module_imports_from_a_higher_layer():
    pattern = re.compile(r"^\s*from hsastream(?:\.| import )(\w+)", re.MULTILINE)
    found = [
        (path.name, part, used) for part, path, text in modules() for used in pattern.findall(text)
    ]
    assert len(found) > 100
    assert [entry for entry in found if height(entry[2]) > height(entry[1])] == []


def test_nothing_above_the_backends_names_one():
    pattern = re.compile(r"backends\.(hsa|cuda|cpu)|backend (==|!=|in) ")
    assert [
        path for part, path, text in modules() if part != "backends" and pattern.search(text)
    ] == []
