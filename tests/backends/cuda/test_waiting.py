"""Which kernels may spin on memory, going by their PTX. NVRTC needs no GPU."""

import pytest

from hsastream.abi import usage
from hsastream.backends.cuda import binary, variables
from hsastream.backends.cuda.compiler import NvrtcCompiler
from tests.backends.cuda.test_compiler import DRIVER, toolkit
from tests.optional import needs

__all__ = ["toolkit"]

HELPERS = """
__device__ __noinline__ int peek(int* f) { return *(volatile int*)f; }
__device__ __noinline__ int take(int* f) { return atomicExch(f, 0); }
__device__ int (*volatile chosen)(int*) = peek;
__device__ int acquire(int* f) {
    int seen;
    asm volatile("ld.acquire.sys.b32 %0, [%1];" : "=r"(seen) : "l"(f) : "memory");
    return seen;
}
"""
WAITING = {
    "flag": "while (!*(volatile int*)f) {}",
    "acquired": "while (!acquire(f)) {}",
    "uncached": "while (!__ldcv(f)) {}",
    "lock": "while (atomicCAS(f, 0, 1)) {}",
    "called": "while (!peek(f)) {}",
    "returned": "while (!take(f)) {}",
    "indirect": "while (!chosen(f)) {}",
}
PROMPT = {
    "plain": "f[0] = f[1] + __ldg(f + 2);",
    "counts": "atomicAdd(f, 1); atomicExch(f + 1, 2); atomicCAS(f + 2, 0, 1);",
    "signals": "*(volatile int*)f = 1;",
    "shares": "__shared__ int s[2]; ((volatile int*)s)[0] = 1; *f = atomicAdd(s, 1);"
    "f[1] = ((volatile int*)s)[1];",
}


def source_of(bodies):
    kernels = (f'extern "C" __global__ void {n}(int* f) {{ {b} }}\n' for n, b in bodies.items())
    return "".join(kernels)


def never_waiting(ptx):
    return variables.never_waiting(usage.attach(b"", variables.usage_in(ptx)))


@pytest.mark.parametrize("options", [[], ["-lineinfo"]])
def test_only_a_kernel_that_can_see_a_later_write_may_wait(toolkit, options):
    source = HELPERS + source_of(WAITING | PROMPT)
    cubin = NvrtcCompiler(90, DRIVER, bytes).compile(source, options).code
    assert variables.never_waiting(cubin) & set(binary.kernel_names(cubin)) == PROMPT.keys()
    assert not variables.never_waiting(cubin[:-1])  # with no report, any may


def test_a_call_to_the_host_may_wait_but_printing_does_not(toolkit):
    bodies = {"prints": 'printf("%d", *f);', "asserts": "assert(*f);", "calls": "*f = hs_call(1);"}
    source = "#include <hsastream/rpc.h>\n" + source_of(bodies)
    rewritten = NvrtcCompiler(90, DRIVER, bytes).compile(source, []).code
    assert never_waiting(rewritten) & bodies.keys() == {"prints", "asserts"}


@pytest.mark.parametrize("spins", [False, True])
def test_a_triton_kernel_brings_its_ptx(spins):
    triton = needs("triton")
    import triton.language as tl

    from hsastream.triton_support.compiled import from_triton

    @triton.jit
    def work(x, spins: tl.constexpr):
        tl.atomic_add(x, 1)
        tl.atomic_add(x + tl.arange(0, 128), tl.load(x + 128 + tl.arange(0, 128)))
        if spins:
            while tl.atomic_cas(x, 0, 1) != 0:
                pass

    source = triton.compiler.ASTSource(work, {"x": "*i32", "spins": "constexpr"}, {"spins": spins})
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    built = triton.compile(source, target, {"enable_fp_fusion": True})
    code = from_triton(built)[0].code
    assert binary.identify(code) == "cubin"
    assert ("work" in never_waiting(usage.attached_listing(code))) != spins
