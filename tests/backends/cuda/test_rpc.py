"""The rewriting of PTX for printf, assert and host calls. ptxas stands in for the driver."""

import re
import shutil
import subprocess

import pytest

from hsastream.backends.base import Rpc
from hsastream.backends.cuda import binary, marks, ptx
from hsastream.backends.cuda.backend import own_ptx
from hsastream.backends.cuda.compiler import NvrtcCompiler
from hsastream.backends.cuda.rpc import HIDDEN_KERNEL
from hsastream.backends.cuda.toolkit import find_toolkit
from hsastream.errors import CompileError
from tests.backends.cuda.sources import HANDWRITTEN

DRIVER = 13000
SOURCE = r"""
#include <hsastream/rpc.h>
#define KERNEL extern "C" __global__ void
__device__ __noinline__ void say(int x) { printf("%d { // \n", x); }
__device__ __noinline__ void relay(int x) { if (x) relay(x - 1); say(x); }
__device__ __noinline__ void hush(int* x) { *x = 1; }
__device__ void pointed(int x) { assert(x); }
__device__ void (*pointer)(int) = pointed;
KERNEL bare() { printf("bare\n"); }
KERNEL __launch_bounds__(1024, 2) deep(int x) { relay(x); }
KERNEL quiet(int* x) { hush(x); }
KERNEL indirect(int x) { pointer(x); }
KERNEL calls(long long* x) { *x = hs_call(1, x); }
KERNEL both(char c) { say(hs_call(c)); }
"""
RPC = {
    **dict.fromkeys(("bare", "deep", "indirect"), Rpc.PRINTS),
    "calls": Rpc.CALLS,
    "both": Rpc.PRINTS | Rpc.CALLS,
}


def rpc_users(code):
    found = re.findall(r"hs_rpc\$(\w+)\[(\d)\]", code.decode("latin-1"))
    return {name: Rpc(int(value)) for name, value in found}


def kernels(cubin):
    return set(binary.kernel_names(cubin)) - {HIDDEN_KERNEL}


@pytest.fixture
def compiler():
    try:
        find_toolkit(DRIVER)
    except CompileError as error:
        pytest.skip(str(error))
    return NvrtcCompiler(90, DRIVER, bytes)


@pytest.fixture
def ptxas(tmp_path):
    program = shutil.which("ptxas") or shutil.which("/usr/local/cuda/bin/ptxas")
    if program is None:
        pytest.skip("ptxas is not installed")

    def assemble(code):
        source, cubin = tmp_path / "in.ptx", tmp_path / "out.cubin"
        source.write_bytes(code)
        subprocess.run([program, "-arch=sm_90", source, "-o", cubin], check=True)
        return cubin.read_bytes()

    return assemble


@pytest.mark.parametrize("options", [[], ["-arch=sm_90"], ["-lineinfo"], ["-G"]])
def test_rpc_follows_what_each_kernel_can_reach(compiler, ptxas, options):
    image = compiler.compile(SOURCE, options)
    assert rpc_users(image.code) == RPC
    assert set(image.probes) - {"pointer"} == kernels(ptxas(image.code)) == {*RPC, "quiet"}
    assert not re.search(rb"\.extern\s+\.func", image.code)
    assert compiler.connect(image.code) == image.code


@pytest.mark.parametrize(("name", "rpc"), [("printf", Rpc.PRINTS), ("hs_call", Rpc.CALLS)])
def test_rpc_that_the_source_does_not_show(compiler, name, rpc):
    source = '#include <hsastream/rpc.h>\nextern "C" __global__ void k() { SAY; }'
    argument = '"x"' if name == "printf" else "1"
    assert rpc_users(compiler.compile(source, [f"-DSAY={name}({argument})"]).code) == {"k": rpc}


def test_source_that_only_seems_to_use_rpc_is_a_plain_cubin(compiler):
    image = compiler.compile("__global__ void k(int x) { assert(x); }", ["-DNDEBUG"])
    assert binary.identify(image.code) == "cubin"


def test_old_handwritten_ptx_keeps_its_lines(compiler, ptxas):
    code = compiler.connect(HANDWRITTEN)
    assert rpc_users(code) == {"hello": Rpc.PRINTS}
    assert kernels(ptxas(code)) == {"hello", "quiet"}
    assert len({text[: text.index(b"quiet")].count(b"\n") for text in (code, HANDWRITTEN)}) == 1


def test_our_own_kernels_assemble(ptxas):
    assert kernels(ptxas(own_ptx().encode())) >= set(marks.NAMES)


@pytest.mark.parametrize(("driver", "version"), [(12040, (8, 4)), (12080, (8, 7)), (13000, (9, 0))])
def test_ptx_is_labelled_for_the_driver(driver, version):
    assert ptx.version(ptx.with_version(own_ptx(), ptx.newest_version(driver))) == version
