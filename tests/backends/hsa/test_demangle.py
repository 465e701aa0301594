"""Names that spell out to far more than their own length."""

import numpy as np
import pytest

from hsastream.compiler import demangle
from tests import toolchain, vgpu
from tests.kit import run_script


def doubling(levels: int) -> str:
    """Each parameter is a pair of the one before it."""
    return "_Z1f1PIiiE" + "".join(
        "S_I{0}{0}E".format(f"S{np.base_repr(n, 36)}_") for n in range(levels)
    )


def test_a_few_doublings_are_spelled():
    assert demangle.demangle(doubling(1)) == "f(P<int, int>, P<P<int, int>, P<int, int> >)"


@pytest.mark.parametrize("levels", [14, 20, 60])
def test_many_are_left_mangled_and_later_names_are_still_spelled(levels):
    assert demangle.demangle(doubling(levels)) == doubling(levels)
    pointers = ", ".join(["float*"] * (levels + 1))
    assert demangle.split_function("_Z1fPf" + "S_" * levels) == ("f", pointers)


def test_nested_packs_are_left_mangled():
    name = "_Z1fIJ" + "i" * 100 + "EEv" + "DpFvT_" * 8 + "E" * 8
    assert demangle.demangle(name) == name


def test_a_binary_with_such_a_name_is_inspected_and_loaded(rocm, tmp_path):
    name, path = doubling(60), tmp_path / "kernel.co"
    path.write_bytes(toolchain.hiprtc(f'extern "C" __global__ void {name}() {{}}'))
    script = f"""
        async def main():
            assert {name!r} in repr(hs.inspect({str(path)!r}))
            async with hs.open_device("hsa") as device:
                print((await device.load({str(path)!r}))[{name!r}].name)

        trio.run(main)
    """
    assert run_script("hsa", script, env=vgpu.environment()).stdout == f"{name}\n"
