"""`hs.inspect` and its command."""

import json

import pytest

import hsastream as hs
from hsastream.cli import main
from tests.amdgpu.binaries import adder, clang_bundle, code

LONG = "long_" * 60
SOURCE = f"""
{adder(LONG)}
template <class T> __attribute__((global)) void fill(T *out, T value) {{ *out = value; }}
template __attribute__((global)) void fill<long>(long *, long);
extern "C" __attribute__((global)) void AAAAAAAAAAAA() {{}}
"""


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "déjà vu.hsaco"
    binary = code("gfx90a:sramecc+:xnack-", source=SOURCE)
    path.write_bytes(binary.replace(b"AAAAAAAAAAAA", b"[/b]:cat:\x1b[m"))
    return path


def test_a_path_or_bytes(path):
    (found,) = hs.inspect(path)
    assert [found] == hs.inspect(str(path)) == hs.inspect(bytearray(path.read_bytes()))
    assert (found.target, found.version) == ("amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-", 5)
    fill = found.kernels["_Z4fillIlEvPT_S0_"]
    assert isinstance(fill, hs.KernelInfo)
    assert [(arg.offset, arg.value_kind) for arg in fill.args[:2]] == [
        (0, "global_buffer"),
        (8, "by_value"),
    ]


def test_errors_are_load_errors(tmp_path):
    for given in (tmp_path, tmp_path / "absent", "a\0b", b"text", None):
        with pytest.raises(hs.LoadError):
            hs.inspect(given)


def test_the_table_keeps_names_whole_and_as_text(path, capsys):
    assert main(["inspect", str(path)]) == 0
    output = capsys.readouterr().out
    assert output.count(LONG) == output.count(r"[/b]:cat:\x1b[m") == 2
    for text in ("void fill<long>(long*, long)", "_Z4fillIlEvPT_S0_", "global_buffer", "xnack-"):
        assert text in output
    assert "\x1b" not in output and max(map(len, output.splitlines())) < len(LONG) + 80


def test_json(tmp_path, capsys):
    (tmp_path / "bundle").write_bytes(clang_bundle("gfx90a", "gfx942", compress=True))
    assert main(["inspect", str(tmp_path / "bundle"), "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)
    assert (first["target"][-6:], second["target"][-6:]) == ("gfx90a", "gfx942")
    assert first["kernels"]["add"]["args"][0]["size"] == 8


def test_the_command_reports_a_bad_file(path, capsys):
    path.write_bytes(path.read_bytes()[:1000])
    assert main(["inspect", str(path)]) == 2
    assert "truncated" in capsys.readouterr().err
