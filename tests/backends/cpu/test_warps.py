"""On cpu, lanes meet as they do on a GPU that runs a warp in lockstep (promise 12)."""

import random
from pathlib import Path

import numpy as np
import pytest

import hsastream as hs
from hsastream.backends.cpu import lockstep
from hsastream.backends.cpu.compiler import HostCompiler
from hsastream.compiler.demangle import split_function
from hsastream.native._launch import unwrap
from tests.backends.cpu.test_compiler import compiler, device
from tests.compiler.test_language import run

__all__ = ["compiler", "device"]

LANES = np.arange(32, dtype=np.uint32)
HELPER = """
__device__ void mix(unsigned& v) {
    if (v >> 9 & 1) v = v * 31 + __activemask();
    v = v * 31 + __shfl_xor(v, 1);
}
"""


class Warp:
    """The reference: all lanes at once, under a mask."""

    def __init__(self):
        self.v = LANES * np.uint32(2654435761)

    def bit(self, shift):
        return (self.v >> shift & 1).astype(bool)

    def add(self, active, values):
        self.v = np.where(active, self.v * np.uint32(31) + values, self.v)

    def vote(self, active):
        self.add(active, (np.uint32(1) << LANES)[active].sum(dtype=np.uint32))

    def run(self, statements, active, left=None):
        """Returns the lanes that reach the end. Those that jump are put in `left`."""
        for kind, shift, first, second in statements:
            taken = active & self.bit(shift)
            if kind == "vote":
                self.vote(active)
            elif kind == "call":
                self.vote(active & self.bit(9))
                self.add(active, np.where(active, self.v, np.uint32(0))[LANES ^ 1])
            elif kind == "if":
                active = self.run(first, taken, left) | self.run(second, active & ~taken, left)
            elif kind in ("break", "continue"):
                left[kind] |= taken
                active = active & ~taken
            else:
                looping = active
                for turn in range(4):
                    looping = looping & (turn <= (LANES + shift) % 4)
                    jumped = {name: np.zeros(32, bool) for name in ("break", "continue")}
                    looping = self.run(first, looping, jumped) | jumped["continue"]
        return active


def generate(rng, depth, jumps=()):
    statements = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["vote", "call", *jumps, *(["if", "if", "for", "do"] if depth else [])])
        inner = {"for": ("break", "continue"), "do": ("break",)}.get(kind, jumps)
        nested = kind in ("if", "for", "do")
        bodies = [generate(rng, depth - 1, inner) if nested else [] for _ in range(2)]
        statements.append((kind, rng.randint(3, 20), *bodies))
    return statements


def spell(statements):
    forms = {
        "vote": "v = v * 31 + __ballot(1);",
        "call": "mix(v);",
        "if": "if (v >> {0} & 1) {{ {1} }} else {{ {2} }}",
        "break": "if (v >> {0} & 1) break;",
        "continue": "if (v >> {0} & 1) continue;",
        "for": "for (unsigned i = 0; i <= (t + {0}) % 4; i++) {{ {1} }}",
        "do": "{{ unsigned i = 0; do {{ {1} }} while (++i <= (t + {0}) % 4); }}",
    }
    return " ".join(forms[kind].format(n, spell(a), spell(b)) for kind, n, a, b in statements)


async def test_lanes_meet_again_after_branches_loops_and_calls(device):
    programs = [generate(random.Random(seed), 3) for seed in range(8)]
    kernels = (
        f"__global__ void k{seed}(unsigned* out) {{ unsigned t = threadIdx.x % 32, "
        f"v = t * 2654435761u; {spell(program)} out[blockIdx.x * 64 + threadIdx.x] = v; }}"
        for seed, program in enumerate(programs)
    )
    module = await device.compile(HELPER + "\n".join(kernels))
    for seed, program in enumerate(programs):
        warp = Warp()
        warp.run(program, np.ones(32, bool))
        (out,) = await run(device, module[f"k{seed}"], np.zeros(1280, np.uint32), grid=20, block=64)
        assert out.tolist() == warp.v.tolist() * 40, spell(program)


VOLATILE = """
__global__ void reduce(int* out) {
    __shared__ int s[64];
    int t = threadIdx.x;
    s[t] = t;
    __syncthreads();
    if (t < 32) {
        volatile int* v = s;
        v[t] += v[t + 32]; v[t] += v[t + 16]; v[t] += v[t + 8];
        for (int step = 4; step; step /= 2) v[t] += v[t + step];
    }
    if (t == 0) atomicAdd(out, s[0]), atomicMax(out + 1, s[0]), printf("");
}
__global__ void scan(int* out) {
    extern __shared__ int dynamic[];
    volatile int* v = dynamic;
    int t = threadIdx.x;
    v[t] = t;
    for (int step = 1; step < 32; step *= 2)
        if (t >= step) v[t] += v[t - step];
    out[t] = v[t];
}
__global__ void wait(int* out) {
    __shared__ int lock;
    __shared__ volatile int flag, sum;
    int t = threadIdx.x;
    lock = flag = sum = 0;
    __syncthreads();
    if (t) while (!flag) {} else flag = 1;
    while (atomicCAS(&lock, 0, 1)) {}
    sum += t;
    atomicExch(&lock, 0);
    __syncthreads();
    *out = sum;
}
"""


async def test_volatile_shared_memory_keeps_a_warp_in_step(device, tmp_path):
    (tmp_path / "steps.h").write_text(VOLATILE)
    module = await device.compile('#include "steps.h"', [f"-I{tmp_path}"])
    (out,) = await run(device, module["reduce"], np.zeros(2, np.int32), grid=9, block=64)
    assert out.tolist() == [9 * 2016, 2016]
    (out,) = await run(device, module["scan"], np.zeros(32, np.int32), grid=1, block=32, shared=128)
    assert out.tolist() == np.cumsum(LANES).tolist()
    (out,) = await run(device, module["wait"], np.zeros(1, np.int32), grid=1, block=32)
    assert out[0] == 496


SPELLED = """
#define QUALIFIER vola ## tile
template <class T> struct Steady { typedef T QUALIFIER type; };
struct Cell { int QUALIFIER value; };
template <class T> __device__ void scan(T* v, int* out) {
    int t = threadIdx.x;
    v[t] = t;
    for (int step = 1; step < 32; step *= 2)
        if (t >= step) v[t] += v[t - step];
    out[t] = v[t];
}
__global__ void trait(int* out) { __shared__ Steady<int>::type s[32]; scan(s, out); }
__global__ void member(int* out) { __shared__ Cell s[32]; scan(&s->value, out); }
"""


async def test_lockstep_does_not_depend_on_the_spelling(device):
    module = await device.compile(SPELLED)
    for name in ("trait", "member"):
        (out,) = await run(device, module[name], np.zeros(32, np.int32), grid=1, block=32)
        assert out.tolist() == np.cumsum(LANES).tolist(), name


# The turn passes from the last work-item to the first, through warps and within them.
RELAY = """__global__ void relay(int* out) {
    __shared__ int near;
    int t = threadIdx.x, mine = (blockDim.x - 1 - t) / 16;
    %s
    if (t %% 16) return;
    while (%s != mine) {}
    out[1 + mine] = t;
    %s;
}"""
NEAR = "near = 0; __syncthreads();"


@pytest.mark.parametrize(
    "parts",
    [
        ("", "atomicOr(out, 0)", "atomicAdd(out, 1)"),
        (NEAR, "atomicCAS(&near, -1, 0)", "atomicExch(&near, mine + 1)"),
        ("", "*(volatile int*)out", "*out = mine + 1"),
        (NEAR, "*(volatile int*)&near", "*(volatile int*)&near = mine + 1"),
        ("", "__atomic_load_n(out, __ATOMIC_ACQUIRE)", "atomicAdd(out, 1)"),
    ],
    ids=["atomic", "shared atomic", "volatile", "shared volatile", "atomic load"],
)
async def test_a_work_item_may_wait_for_another_of_its_group(device, parts):
    kernel = (await device.compile(RELAY % parts))["relay"]
    (out,) = await run(device, kernel, np.zeros(7, np.int32), grid=1, block=96)
    assert out[1:].tolist() == [80, 64, 48, 32, 16, 0]


async def test_work_items_that_give_way_each_run_once_under_their_own_index(device):
    module = await device.compile("""__global__ void k(int* out) {
        auto own = [=] { return out + ((blockIdx.x * 3 + threadIdx.z) * 4 + threadIdx.y) * 5; };
        for (int i = 0; i < 700 * threadIdx.x + 1; i++) atomicAdd(own() + threadIdx.x, 1);
    }""")
    (out,) = await run(device, module["k"], np.zeros((84, 5), np.int32), grid=7, block=(5, 4, 3))
    assert out.tolist() == [[1, 701, 1401, 2101, 2801]] * 84


async def test_many_atomics_do_not_part_a_warp(device):
    module = await device.compile("""__global__ void k(int* out) {
        for (int i = 0; i < 100 * threadIdx.x; i++) atomicMax(out + 32, 0);
        out[threadIdx.x] = __popc(__ballot(1));
    }""")
    (out,) = await run(device, module["k"], np.zeros(33, np.int32), grid=1, block=32)
    assert out[:32].tolist() == [32] * 32


async def test_a_compiler_that_cannot_trace_names_the_kernel_or_the_line(monkeypatch):
    monkeypatch.setattr(lockstep, "tracing_family", lambda version: None)
    source = """__global__ void k(int* out) { // for a compiler that cannot trace
        if (threadIdx.x < 8) *out = __any(1);
        *out = __all(1);
    }"""
    async with hs.open_device("cpu") as device:
        with pytest.raises(hs.CompileError, match=r"\(int\*\): volatile.*__syncwarp"):
            await device.compile(VOLATILE + "// for a compiler that cannot trace")
        kernel = (await device.compile(source))["k"]
        with pytest.raises(hs.KernelFault, match="line 3: lanes have diverged"):
            await run(device, kernel, np.zeros(1, np.int32), grid=1, block=32)


def test_other_modules_are_not_traced():
    source = """__global__ void k(int* out) {
        __shared__ int s[32]; // not volatile int* s
        s[threadIdx.x] = __shfl_xor_sync(~0u, *out, 1);
        *out = s[*out];
    }"""
    assert b"__sanitizer_cov" not in HostCompiler().compile(source, []).code
    traced = source.replace("_sync(~0u,", "(")
    assert b"__sanitizer_cov" in HostCompiler().compile(traced, []).code


MASKED = """
__global__ void k(int* out) {
    int t = threadIdx.x, alike;
    if (t >= 8) return;
    int* row = out + 8 * t;
    row[0] = __shfl_down_sync(0xff, t + 1, 4);
    row[1] = __reduce_add_sync(0xff, t - 5);
    row[2] = __reduce_min_sync(0xff, t - 5);
    row[3] = __reduce_max_sync(0xff, unsigned(t - 5));
    row[4] = __reduce_or_sync(t < 4 ? 0x0f : 0xf0, 1u << t);
    row[5] = __match_any_sync(0xff, t % 2);
    row[6] = __match_all_sync(t < 4 ? 0x0f : 0xf0, t / 5, &alike);
    row[7] = alike;
}
"""


async def test_operations_among_some_lanes():
    async with hs.open_device("cpu") as device:
        kernel = (await device.compile(MASKED))["k"]
        (out,) = await run(device, kernel, np.zeros((8, 8), np.int32), grid=1, block=32)
    low = [[t + 5, -12, -5, -1, 0x0F, 0x55 << t % 2, 0x0F, 1] for t in range(4)]
    high = [[0, -12, -5, -1, 0xF0, 0x55 << t % 2, 0, 0] for t in range(4)]
    assert out.tolist() == low + high


MIXED = """
__device__ int total;
__constant__ int step; // libc has one too
static __device__ int hidden;
template <class T> __device__ T& slot() { static T value; return value; }
__shared__ int tile[32];

__global__ void vote(int* out) {
    int lanes = __popc(__ballot(threadIdx.x < 5));
    if (threadIdx.x == 0) total += lanes * step, hidden += 2, slot<int>() += 3;
}
__global__ void lockstep(int* out) {
    volatile int* v = tile;
    v[threadIdx.x] = threadIdx.x;
    out[threadIdx.x] = v[31 - threadIdx.x];
}
__global__ void plain(volatile int* out) {
    if (threadIdx.x == 0) out[0] = total += step, out[1] = ++slot<int>();
}
__global__ void barrier(int* out) {
    tile[threadIdx.x] = threadIdx.x;
    __syncthreads();
    out[threadIdx.x] = tile[31 - threadIdx.x] + tile[1];
}
__global__ void peek(int* out) { *out = hidden; }
"""


def library_of(address):
    """The inode of the file that is mapped there."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= address < end:
            return line.split()[4]
    raise LookupError(address)


def untraced(module):
    program = unwrap(module).code.program
    home = library_of(program._base)
    entries = (entry for entry in program.entries if library_of(entry._address) != home)
    return {split_function(entry.info.name)[0] for entry in entries}


async def test_other_kernels_are_not_traced_and_share_the_variables(device):
    for module in [await device.compile(MIXED) for _ in range(2)]:  # each load has its own
        assert untraced(module) == {"plain", "barrier"}
        async with device.open_stream() as stream:
            await stream.fill(module.variable("step", np.int32), 10)
        expected = {
            "vote": [],
            "plain": [60, 4],
            "peek": [2],
            "lockstep": [*range(31, -1, -1)],
            "barrier": [*range(32, 0, -1)],
        }
        for name, values in expected.items():
            (out,) = await run(device, module[name], np.zeros(32, np.int32), grid=1, block=32)
            assert out[: len(values)].tolist() == values, name
        assert await module.variable("total", np.int32).download() == [60]


async def test_a_function_pointer_passes_between_the_kernels_of_a_traced_module(device):
    module = await device.compile("""
        __device__ int lane() { return threadIdx.x + 1; }
        __device__ int (*chosen)();
        __global__ void choose(int* out) { chosen = lane; }
        __global__ void call(int* out) { out[threadIdx.x] = chosen() * __any(1); }
    """)
    for name in ("choose", "call"):
        (out,) = await run(device, module[name], np.zeros(4, np.int32), grid=1, block=4)
    assert out.tolist() == [1, 2, 3, 4]


WIDE = """__global__ void k(int* out, int form) {
    int t = threadIdx.x;
    if (form == 0) out[t] = __shfl_down_sync(~0u, t, 33);
    if (form == 1) out[t] = __shfl_down(t, 32);
    if (form == 2) out[t] = __shfl_sync(~0ull, t, 0, 64);
}"""


async def test_shuffles_beyond_32_lanes():
    async with hs.open_device("cpu") as device:
        kernel, out = (await device.compile(WIDE))["k"], device.zeros(32, np.int32)
        async with device.open_stream() as stream:
            await stream.run(kernel, out, 0, grid=1, block=32)
        assert (await out.download()).tolist() == [*range(1, 32), 31]
        for form in (1, 2):
            with pytest.raises(hs.KernelFault, match=f"line {form + 3}: a shuffle counts on 64"):
                async with device.open_stream() as stream:
                    await stream.run(kernel, device.zeros(32, np.int32), form, grid=1, block=32)
