"""What cannot give CUDA's answer on a wave is refused, or faults (promise 12)."""

import numpy as np
import pytest

import hsastream as hs
from tests import toolchain
from tests.compiler.test_language import run
from tests.conftest import require, require_wave

HELPER = "__device__ int first(int x) { return __shfl_sync(~0u, x, 0); }\n"


def kernel_of(body):
    return f"__global__ void k(int *out) {{ int t = threadIdx.x;\n{body} }}"


@pytest.fixture
def launch():
    """A fixture, so that a skip comes before the test and not inside its `RaisesGroup`."""
    backend = require("hsa")

    async def launch(source, *options, language=None):
        async with hs.open_device(backend) as device:
            kernel = (await device.compile(source, options, language=language))["k"]
            return (await run(device, kernel, np.zeros(64, np.int32), grid=1, block=64))[0]

    return launch


FAULT = {"allow_unwrapped": True, "flatten_subgroups": True}


@pytest.mark.parametrize(
    ("body", "language", "words"),
    [
        ("volatile size_t m = 0xffffffff; out[t] = __shfl_sync(m, t, 0);", "hip", "mask is of 32"),
        ("size_t m = ~0ull; out[t] = __shfl_sync(m, t, 0);", None, 'pass language="hip"'),
        ("out[t] = __shfl_down(t, 32 + *out);", "cuda", "counts on 64"),
        ("out[t] = __shfl(t, 63 - t);", "cuda", "counts on 64"),
    ],
)
async def test_what_only_a_run_can_tell_faults_with_its_line(launch, body, language, words):
    if language != "cuda":
        require_wave(64)
    with pytest.RaisesGroup(pytest.RaisesExc(hs.KernelFault, match=rf"hip:2.*{words}"), **FAULT):
        await launch(kernel_of(body), language=language)


@pytest.mark.parametrize(
    ("body", "language", "words"),
    [
        ("out[t] = warpSize;", None, "Pass language="),
        ("out[t] = __shfl_down(t, 1);", None, "Pass language="),
        ("out[t] = __popc(__ballot(t));", None, "Pass language="),
        ("out[t] = __shfl_sync(~0ull, t, 0);", None, "Pass language="),
        ("out[t] = __shfl_sync(~0ull, t, 0);", "cuda", 'pass language="hip"'),
        ("out[t] = __shfl_sync(~0u, t, 0);", "hip", 'pass language="cuda"'),
    ],
)
async def test_source_for_another_size_of_warp_is_refused_at_its_line(
    launch, body, language, words
):
    require_wave(64)  # on a wave of 32, the languages agree
    with pytest.RaisesGroup(
        pytest.RaisesExc(hs.CompileError, match=rf"(?s)hip:2.*{words}"), **FAULT
    ):
        await launch(kernel_of(body), language=language)


async def test_a_size_that_no_kernel_uses_needs_no_language(launch):
    source = "__device__ int lanes() { return warpSize; }" + kernel_of("out[t] = __shfl(t, 1, 8);")
    assert (await launch(source) == np.arange(64) // 8 * 8 + 1).all()


SWAP = (
    "struct Swap { __device__ int operator()(int v) { return __shfl_xor_sync(~0u, v, 16); } } swap;"
)
SPLIT = {
    "late": "if (t & 1) { __syncwarp(); out[t] = out[t - 1]; } out[t] += 6; __syncwarp();",
    "functor": SWAP + "if (t & 16) { out[t] = swap(t); out[0]++; } else atomicAdd(out, swap(-t));",
    "alike": "if (t & 1) out[t] = __any_sync(~0u, t); else out[0] = __any_sync(~0u, 0);",
    "loop": "for (int i = 0; i < 2 + *out; i++) if ((t & 1) == i) out[t] = __shfl_sync(~0u, t, 1);",
}


@pytest.mark.parametrize("body", SPLIT.values(), ids=SPLIT)
async def test_calls_that_fail_to_meet_trap(launch, body):
    with pytest.RaisesGroup(pytest.RaisesExc(hs.KernelFault, match="trap"), **FAULT):
        await launch(kernel_of(body))


@pytest.mark.parametrize("leaving", ["lane >= 16", "lane < 16"])
async def test_lanes_that_exit_raise_no_alarm_even_after_a_call_of_their_own(launch, leaving):
    body = f"""int lane = t % 32;
    unsigned own = lane < 16 ? 0xffff : 0xffff0000;
    __syncwarp();
    if ({leaving}) {{ out[t] = __popc(__ballot_sync(own, 1)); return; }}
    __syncwarp();
    if (lane % 16 < 8) __syncwarp(own & 0xff00ff);
    atomicAdd(out + t, __popc(__ballot_sync(~0u, 1)));"""
    assert (await launch(kernel_of(body)) == 16).all()


async def test_the_check_can_be_turned_off(launch):
    assert (await launch(kernel_of(SPLIT["alike"]), "-DHS_CHECK_WARPS=0"))[1] == 1


def test_a_wave_of_32_faults_on_a_step_for_64(rocm):
    """Only a kernel that can fail an assertion has the host's service."""
    loop = "for (int d = {}; d; d /= 2) t += {}; *out = t;"
    for call in ("__shfl_down(t, d)", "__shfl_down_sync(~0ull, t, d)"):
        for start in (16, 32):
            code = toolchain.hiprtc(kernel_of(loop.format(start, call)), arch="gfx1100")
            assert (b"hidden_hostcall_buffer" in code) == (start == 32)


def test_a_full_mask_needs_no_service_from_the_host(rocm):
    body = """if (t > *out) return;
    for (int d = 16; d; d /= 2) t += __shfl_down_sync(~0u, t, d) + __shfl_xor(t, d, 32);
    t += __shfl_down_sync(0xffffffffull, t, out[1]);
    if (t < 32) *out = first(t);"""
    source = HELPER + kernel_of(body)
    assert b"hidden_hostcall_buffer" not in toolchain.hiprtc(source)


async def test_checking_mode_finds_calls_that_fail_to_meet(launch, monkeypatch):
    monkeypatch.setenv("HSASTREAM_CHECK", "1")
    fault = pytest.RaisesExc(hs.KernelFault, match="kernel.hip:2.*arms")
    with pytest.RaisesGroup(fault, **FAULT):
        await launch(kernel_of("if (t & 1) __syncwarp(); out[t] = t; __syncwarp();"))


TILES = """#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
namespace cg = cooperative_groups;
"""
TILE = "auto tile = cg::tiled_partition<16>(cg::this_thread_block());"


@pytest.mark.parametrize(
    "call", ["out[t] = tile.shfl(t, 0)", "out[t] = cg::reduce(tile, t, cg::plus<int>())"]
)
async def test_a_tile_that_is_split_by_a_branch_faults(launch, call):
    body = TILE + f"if (t & 1) {{ {call}; out[t]++; }} else {{ t += *out; {call}; }}"
    fault = pytest.RaisesExc(hs.KernelFault, match="a tile.*arms")
    with pytest.RaisesGroup(fault, **FAULT):
        await launch(TILES + kernel_of(body), "-DHS_CHECK_WARPS")


async def test_whole_tiles_may_take_different_arms(launch):
    body = TILE + "if (t & 16) out[t] = tile.shfl(t, 1); else out[t] = -tile.shfl_xor(t, 1);"
    t = np.arange(64)
    expected = np.where(t & 16, (t & -16) + 1, -(t ^ 1))
    assert (await launch(TILES + kernel_of(body)) == expected).all()


async def test_a_launch_differs_from_the_same_one_on_a_device_that_was_closed():
    """Or else a note that the earlier one left in shared memory would trap it."""
    source = """__global__ void where(unsigned long long* out) {
        *out = ((const unsigned long long*)__builtin_amdgcn_dispatch_ptr())[5];
    }"""
    offsets = set()
    for _ in range(3):
        async with hs.open_device(require("hsa")) as device, device.open_stream() as stream:
            where, out = (await device.compile(source))["where"], device.empty(1, np.uint64)
            await stream.run(where, out, grid=1, block=1)
            offsets.add((await out.download()).item() % 4096)
    assert len(offsets) > 1
