"""Which kernels are known never to use RPC, in each generation's machine code."""

import dataclasses

import pytest

from hsastream.amdgpu import code_object, hidden
from hsastream.amdgpu.target import Target
from tests import toolchain

PROCESSORS = ["gfx90a", "gfx950", "gfx1010", "gfx1030", "gfx1100", "gfx1151", "gfx1201"]

PLAIN = """
#define KERNEL extern "C" [[gnu::visibility("protected"), clang::amdgpu_kernel]] void
#define GLOBAL __attribute__((address_space(1)))
#define ORDER __ATOMIC_SEQ_CST
KERNEL silent_saxpy(float a, GLOBAL float *x, GLOBAL float *y) {
    unsigned i = __builtin_amdgcn_workitem_id_x();
    y[i] += a * x[i] / y[i + 1];
}
KERNEL silent_fence(GLOBAL int *flag) {
    __atomic_store_n(flag, __atomic_load_n(flag + 1, ORDER), ORDER);
    __atomic_thread_fence(ORDER);
}
#ifdef __gfx950__
KERNEL silent_lds_load(GLOBAL int *from, __attribute__((address_space(3))) int *to) {
    __builtin_amdgcn_global_load_lds(from, to, 16, 0, 0);
}
#endif
KERNEL swap(GLOBAL int *p) { p[1] = __atomic_exchange_n(p, 1, ORDER); }
KERNEL lock(GLOBAL int *p) { __scoped_atomic_fetch_or(p, 2, ORDER, __MEMORY_SCOPE_DEVICE); }
KERNEL push(GLOBAL long *p, long old) { __atomic_compare_exchange_n(p, &old, 1, 0, ORDER, ORDER); }
KERNEL flat(long **p) { __atomic_fetch_add(*(long *volatile *)p, 1, ORDER); }
KERNEL buffer(int *p) {
    auto resource = __builtin_amdgcn_make_buffer_rsrc(p, 0, 4, 0);
    __builtin_amdgcn_raw_ptr_buffer_atomic_add_i32(1, resource, 0, 0, 0);
}
KERNEL call(void (*function)()) { function(); }
"""
HIP = r"""
#define KERNEL extern "C" __global__ void
KERNEL silent(float *x) { x[threadIdx.x] *= blockDim.x; }
KERNEL say(int x) { printf("%d\n", x); }
KERNEL check(int x) { assert(x); }
KERNEL allocate(void **p) { *p = malloc(8); }
"""


def rpc_users(code: code_object.CodeObject) -> set[str]:
    return {name for name, kernel in code.kernels.items() if not hidden.known_silent(code, kernel)}


@pytest.mark.parametrize("arch", [*PROCESSORS, "gfx11-generic", "gfx9-4-generic"])
def test_calls_and_atomics_are_found(arch):
    binary = toolchain.freestanding(PLAIN, "-mcode-object-version=6", arch=arch, release=22)
    code = code_object.parse(binary)
    assert code.target.processor == arch and {"silent_saxpy", "silent_fence"} < set(code.kernels)
    assert rpc_users(code) == {"swap", "lock", "push", "flat", "buffer", "call"}


@pytest.mark.parametrize("arch", ["gfx1100", "gfx1151", "gfx1201"])
def test_hips_own_rpc_is_found(arch):
    code = code_object.parse(toolchain.hiprtc(HIP, arch=arch))
    assert set(code.kernels) - rpc_users(code) == {"silent"}


@pytest.mark.parametrize("processor", ["gfx803", "gfx1310", "gfx<0x7f>"])
def test_other_encodings_are_never_called_silent(processor):
    code = code_object.parse(toolchain.freestanding(PLAIN, release=22))
    assert rpc_users(dataclasses.replace(code, target=Target(processor))) == set(code.kernels)
