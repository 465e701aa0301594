"""What cannot give CUDA's answer on a wave is refused, or faults (promise 12)."""

import numpy as np
import pytest

import hsastream as hs
from hsastream.backends.hsa.branches import syncs_in_two_arms
from tests import toolchain
from tests.compiler.test_language import run
from tests.conftest import require

HELPER = "__device__ int first(int x) { return __shfl_sync(~0u, x, 0); }\n"


def kernel_of(body):
    return f"__global__ void k(int *out) {{ int t = threadIdx.x;\n{body} }}"


@pytest.fixture
def launch():
    """A fixture, so that a skip comes before the test and not inside its `RaisesGroup`."""
    backend = require("hsa")

    async def launch(source, *options):
        async with hs.open_device(backend) as device:
            kernel = (await device.compile(source, options=options))["k"]
            return (await run(device, kernel, np.zeros(64, np.int32), grid=1, block=64))[0]

    return launch


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if (t & 1) t = first(t); else t = first(-t);", True),
        ("if (t) { t = first(t); return; } first(t);", True),
        ("if (t) first(t); if (!t) first(t);", True),
        ("t = t ? first(t) : first(1);", True),
        ("switch (t) { case 0: first(t); break; default: __syncwarp(); }", True),
        ("auto f = [&](int x) -> int { return first(x); }; if (t) f(1); else f(2);", True),
        ("\n#define F first(t)\nif (t) for (;;) { F; } else if (out) F;", True),
        ("t = first(t); __syncthreads(); if (t < 32) t = first(t); else t = 0;", False),
        ("if (t > 9) return; t = first(t); t = first(t);", False),
        ("if constexpr (true) first(t); else first(1);", False),
        ("if (t) first(t); else { (", False),
    ],
)
def test_which_sources_get_the_check(body, expected):
    assert syncs_in_two_arms(HELPER + kernel_of(body)) == expected


@pytest.mark.parametrize(
    ("body", "options", "words"),
    [
        ("if (t & 1) out[t] = __any_sync(~0u, t); else out[0] = __any_sync(~0u, 0);", [], "arms"),
        ("if (t & 1) __syncwarp(); out[t] = t; __syncwarp();", ["-DHS_CHECK_WARPS"], "arms"),
        (
            "volatile size_t m = 0xffffffff; out[t] = __shfl_sync(m, t, warpSize - 1);",
            [],
            "make the mask an unsigned",
        ),
        ("out[t] = __shfl_down(t, 32 + *out);", [], "use warpSize"),
        ("out[t] = __shfl(t, 63 - t);", [], "no such lane"),
        ("out[t] = __shfl_down_sync(~0u, t, WARP_SIZE / 2);", ["-DWARP_SIZE=64"], "pass ~0ull"),
    ],
)
async def test_what_only_a_run_can_tell_faults_with_its_line(launch, body, options, words):
    with pytest.RaisesGroup(
        pytest.RaisesExc(hs.KernelFault, match=rf"kernel.hip:2.*{words}"),
        allow_unwrapped=True,
        flatten_subgroups=True,
    ):
        await launch(kernel_of(body), *options)


async def test_a_ballot_in_a_header_counts(launch, tmp_path):
    (tmp_path / "count.h").write_text("__device__ int count() { return __popc(__ballot(1)); }")
    source = '#include "count.h"\n' + kernel_of("out[t] = count() + warpSize;")
    assert (await launch(source, f"-I{tmp_path}") == 64).all()


def test_a_ballot_cut_short_is_refused_in_code_for_the_wave(rocm):
    source = kernel_of("unsigned m = __ballot(t & 1); out[t] = __shfl_sync(~0ull, m, 40);")
    with pytest.raises(AssertionError, match=r"kernel.hip:2.*cut to 32 bits"):
        toolchain.hiprtc(source)


def test_a_full_mask_needs_no_service_from_the_host(rocm):
    body = """if (t > *out) return;
    for (int d = 16; d; d /= 2) t += __shfl_down_sync(~0u, t, d) + __shfl_xor(t, d);
    t += __shfl_down_sync(0xffffffffull, t, out[1]);
    if (t < 32) *out = first(t);"""
    source = HELPER + kernel_of(body)
    assert b"hidden_hostcall_buffer" not in toolchain.hiprtc(source)


async def test_checking_mode_finds_calls_that_fail_to_meet(launch, monkeypatch):
    monkeypatch.setenv("HSASTREAM_CHECK", "1")
    fault = pytest.RaisesExc(hs.KernelFault, match="kernel.hip:2.*arms")
    with pytest.RaisesGroup(fault, allow_unwrapped=True, flatten_subgroups=True):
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
    with pytest.RaisesGroup(fault, allow_unwrapped=True, flatten_subgroups=True):
        await launch(TILES + kernel_of(body))


async def test_whole_tiles_may_take_different_arms(launch):
    body = TILE + "if (t & 16) out[t] = tile.shfl(t, 1); else out[t] = -tile.shfl_xor(t, 1);"
    t = np.arange(64)
    expected = np.where(t & 16, (t & -16) + 1, -(t ^ 1))
    assert (await launch(TILES + kernel_of(body)) == expected).all()
