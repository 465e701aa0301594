"""NVRTC needs no GPU, so it can show anywhere that the portable headers compile."""

import dataclasses

import pytest

from hsastream.backends.cuda.compiler import NvrtcCompiler
from hsastream.backends.cuda.toolkit import find_toolkit
from hsastream.errors import CompileError
from tests.compiler import test_library

DRIVER = 13000


def toolkit():
    try:
        return find_toolkit(DRIVER)
    except CompileError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", ["STANDARD", "INTRINSICS", "NARROW"])
def test_the_library_compiles(name):
    toolkit()
    source = getattr(test_library, name)
    image = NvrtcCompiler(90, DRIVER, bytes).compile(source, [])
    assert len(image.probes) == source.count("__global__")


def test_the_standard_headers_need_no_toolkit_headers():
    compiler = NvrtcCompiler(90, DRIVER, bytes)
    compiler._toolkit = dataclasses.replace(toolkit(), includes=())
    assert set(compiler.compile(test_library.STANDARD, []).probes) == {"standard", "complexes"}
