"""How kernels are listed and found, and which of their copies count as one."""

import difflib
from types import SimpleNamespace

import pytest

from hsastream.abi.binaries import as_bytes
from hsastream.amdgpu import code_object, copies
from hsastream.compiler.names import Names
from hsastream.errors import LoadError
from tests.amdgpu.binaries import code


def index(*linker_names):
    return Names(SimpleNamespace(name=name, symbol=f"{name}.kd") for name in linker_names)


@pytest.mark.parametrize(
    ("linker_names", "listed"),
    [
        (["saxpy", "_Z4fillIlEvPT_S0_"], ["saxpy", "fill<long>"]),
        (["_Z3putPi", "_Z3putPf", "put"], ["put(int*)", "put(float*)", "put"]),
        (["_ZL3putPi", "_Z3putPi"], ["_ZL3putPi", "_Z3putPi"]),
        (["_ZL3ownPi", "other", "_ZL3ownPi"], ["own#1", "other", "own#2"]),
        (["_ZL3ownPi", "_ZL3ownPf", "_ZL3ownPi"], ["own(int*)#1", "own(float*)", "own(int*)#2"]),
        (["k", "k", "k#1"], ["k#2", "k#3", "k#1"]),
        (["a b", "ab", "ab.kd"], ["a b", "ab", "ab.kd"]),
    ],
)
def test_each_listed_name_finds_its_own_kernel(linker_names, listed):
    names = index(*linker_names)
    assert list(names) == listed and all(name in names for name in listed)
    assert [names.find(name) for name in listed] == list(range(len(listed)))


def test_a_number_follows_any_spelling():
    names = index("_ZL3ownPi", "_ZL3ownPi")
    assert {names.find(f"{name}#2") for name in ("own", "void own(int *)", "_ZL3ownPi")} == {1}
    assert "own#3" not in names and 3 not in names


def test_an_ambiguous_name_is_answered_with_a_few_choices():
    with pytest.raises(LoadError, match=r"12 translation units.*'k#1', .*'k#10' and 2 more$"):
        index(*["k"] * 12).find("k")


def test_a_mistaken_name_is_compared_with_few_of_a_librarys(monkeypatch):
    compared, closest = [], difflib.get_close_matches

    def counted(name, candidates, *options):
        compared.extend(candidates)
        return closest(name, candidates, *options)

    monkeypatch.setattr(difflib, "get_close_matches", counted)
    names = index(*(f"gemm_tile{n}_{'x' * 80}" for n in range(3000)))
    with pytest.raises(LoadError, match="there are: gemm_tile1234_x"):
        names.find(f"gemm_tile1234_{'x' * 79}y")
    assert len(compared) < 100
    with pytest.raises(LoadError, match="there are: gemm_tile2999_x"):
        names.find("tile2999")


@pytest.mark.parametrize("target", ["gfx90a", "gfx1030", "gfx1100", "gfx1201"])
def test_equal_code_is_one_kernel_unless_it_reads_its_own_unit(target):
    source = """
        static __attribute__((device)) volatile int secret = {};
        extern "C" __attribute__((global)) void tell(int *out) {{ *out = secret; }}
        extern "C" __attribute__((global)) void same(int *out) {{ *out = 8; }}
    """
    units = [code_object.parse(code(target, source=source.format(n))) for n in (1, 2)]
    assert units[0].instructions == units[1].instructions
    assert len({copies.identity(unit, "same") for unit in units}) == 1
    assert len({copies.identity(unit, "tell") for unit in units}) == 2


def test_a_whole_file_is_not_copied_and_a_part_is_copied_whole():
    data = bytes(range(251)) * 10_000
    assert as_bytes(memoryview(data)) is data
    for view in (memoryview(data)[3:], memoryview(data)[::-1], memoryview(data).cast("I")[1:]):
        assert as_bytes(view) == view.tobytes()
