"""What the prelude adds to hiprtc. Wave32 code cannot run here, so it is compared instead."""

import ctypes
import io
import subprocess
from importlib.resources import files

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import hsastream as hs
from hsastream.amdgpu import code_object
from hsastream.compiler.rtc import prelude_of, read_source
from tests import toolchain, vgpu
from tests.compiler.test_language import run
from tests.conftest import require, require_wave
from tests.kit import run_script

WAVE32 = ["gfx1100", "gfx1151", "gfx1201"]
WARP = """
extern "C" __global__ void warp(const int *in, unsigned long long *out) {{
    int t = threadIdx.x, value = in[t];
    out[t] = {0};
    out[64 + t] = {1};
    out[128 + t] = ~{2};
    out[192 + t] = {3};
    out[256 + t] = {4};
}}
"""
HIP_OWN = WARP.format(
    "__shfl(value, 5)",
    "({lanes})(__ballot(value) & 0x0f0f0f0f)",
    "({lanes})__ballot(value)",
    "({lanes})(__ballot(value > 3) & 0x0f0f0f0f) != 0",
    "({lanes})__ballot(!(value != 4)) == 0",
)
CUDA_STYLE = WARP.format(
    "__shfl_sync({all}, value, 5)",
    "__ballot_sync({some}, value)",
    "__ballot_sync({all}, value)",
    "__any_sync({some}, value > 3)",
    "__all_sync({all}, value != 4)",
)
NARROW = CUDA_STYLE.replace("{all}", "0xffffffff").replace("{some}", "0x0f0f0f0f")
WIDE = CUDA_STYLE.replace("{all}", "~0ull").replace("{some}", "0xf0f0f0f0full")
NARROW_OWN = HIP_OWN.replace("{lanes}", "unsigned")
WIDE_OWN = HIP_OWN.replace("{lanes}", "unsigned long long").replace("0x0f0f0f0f", "0xf0f0f0f0full")


UNCHECKED = "-DHS_CHECK_WARPS=0"


def text_of(code):
    return ELFFile(io.BytesIO(code)).get_section_by_name(".text").data()


@pytest.fixture
def new_clang(rocm, tmp_path):
    """Compiles hiprtc's header and the prelude with a clang that has no macro for the wave size."""
    library = ctypes.CDLL(str(rocm / "lib" / "libhiprtc-builtins.so"))
    start = ctypes.addressof(ctypes.c_char.in_dll(library, "__hipRTC_header"))
    header = ctypes.string_at(start, ctypes.c_uint.in_dll(library, "__hipRTC_header_size").value)
    header = header.rstrip(b"\0").decode()

    def build(source, arch, lanes, *more):
        text = header.replace("__AMDGCN_WAVEFRONT_SIZE", str(lanes)) + prelude_of("hsa")
        text += read_source("backends/hsa/warps.h") + source
        (tmp_path / "in.hip").write_text(text)
        options = ["-O3", "-std=c++17", "-w", "-nogpuinc", "-D__HIPCC_RTC__", "--cuda-device-only"]
        options += ["--no-gpu-bundle-output", f"--offload-arch={arch}", "-S", "in.hip", "-o", "-"]
        options.append(f"-I{files('hsastream.compiler') / 'include'}")
        command = toolchain._clang(*options, *more, libraries=False, release=22)
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return result.stdout.partition("\nwarp:")[2].partition("s_endpgm")[0] or result.stderr

    return build


@pytest.mark.parametrize("arch", WAVE32)
def test_a_32_bit_mask_covers_a_wave_of_32(arch):
    ours, own = (toolchain.hiprtc(each, UNCHECKED, arch=arch) for each in (NARROW, NARROW_OWN))
    assert code_object.parse(ours).kernels["warp"].wavefront_size == 32
    assert text_of(ours) == text_of(own)


@pytest.mark.parametrize("choice", [["gfx942"], ["gfx1100", "-mwavefrontsize64"]])
def test_warp_size_needs_a_language_on_a_wave_of_64(choice):
    source = "__global__ void k(int *v) { *v = warpSize; }"
    with pytest.raises(AssertionError, match="the language is unclear"):
        toolchain.hiprtc(source, *choice[1:], arch=choice[0])


@pytest.mark.parametrize(("arch", "lanes"), [*((arch, 32) for arch in WAVE32), ("gfx950", 64)])
def test_masks_with_a_later_compiler(new_clang, arch, lanes):
    hip, cuda = ([UNCHECKED, f"-DHS_WARPS_OF_{language}"] for language in ("hip", "cuda"))
    wide, narrow = new_clang(WIDE, arch, lanes, *hip), new_clang(NARROW, arch, lanes, *cuda)
    assert "ds_bpermute" in wide and wide == new_clang(WIDE_OWN, arch, lanes, *hip)
    assert "ds_bpermute" in narrow
    if lanes == 32:
        assert narrow == new_clang(NARROW_OWN, arch, lanes, *cuda)
    assert "ds_bpermute" in new_clang(NARROW, arch, lanes)


LANE = np.arange(64)
TILES = "#include <cooperative_groups/reduce.h>\nusing namespace cooperative_groups;\n"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__shfl(t, 40) + warpSize + __popcll(__activemask())", 40 + 64 + 64),
        ("__shfl_sync(~0ull, t, 40) + warpSize + __reduce_add_sync(~0ull, t)", 40 + 64 + 2016),
        ("__shfl_xor_sync(~0ull, t, 32)", LANE ^ 32),
        ("__popcll(__ballot(t > 3))", 60),
        ("__shfl(t, 1) + __AMDGCN_WAVEFRONT_SIZE", 65),
        ("[](int x) { for (int d = 32; d; d /= 2) x += __shfl_xor(x, d); return x; }(t)", 2016),
        ("__reduce_add_sync(__ballot(1), t) + warpSize", 2016 + 64),
        ("__lane_id()", LANE),
        ("reduce(tiled_partition<64>(this_thread_block()), t, plus<int>()) + warpSize", 2016 + 64),
    ],
)
async def test_code_for_64_lanes_has_the_whole_wave(expression, expected):
    require_wave(64)
    source = (
        f"{TILES} __global__ void k(int *out) {{ int t = threadIdx.x; out[t] = {expression}; }}"
    )
    async with hs.open_device(require("hsa")) as device:
        kernel = (await device.compile(source, language="hip"))["k"]
        (out,) = await run(device, kernel, np.zeros(64, np.int32), grid=1, block=64)
    assert (out == expected).all(), out


def run_kernel(source, *options):
    script = f"""
        async def main():
            async with open_kit("hsa") as kit, kit.device.open_stream() as stream:
                module = await kit.device.compile({source!r}, options={options!r})
                await stream.launch(module["k"], out := await kit.ints(4), **ONE)
                print(*await out.download())

        trio.run(main)
    """
    return run_script("hsa", script, env=vgpu.environment()).stdout.split()


@pytest.mark.parametrize("sized", ["-fsized-deallocation", "-fno-sized-deallocation"])
def test_every_form_of_new_and_delete_whatever_the_release(rocm, sized):
    source = """
    struct Plain { int value = 3; __device__ ~Plain() {} };
    struct alignas(8192) Wide { int value = 5; __device__ ~Wide() {} };
    template <class T> __device__ T *kept(T *object) { T *volatile seen = object; return seen; }
    __global__ void k(int *out) {
        Plain *one = kept(new Plain), *many = kept(new Plain[9]);
        Wide *wide = kept(new Wide), *wides = kept(new Wide[2]);
        out[0] = one->value + many[8].value, out[1] = wide->value + wides[1].value;
        out[2] = (volatile uintptr_t &)wide % 8192 + (volatile uintptr_t &)wides % 8192;
        new (out + 3) int(7);
        delete one, delete[] many, delete wide, delete[] wides;
    }"""
    release = ["-UHIP_VERSION_MAJOR", "-DHIP_VERSION_MAJOR=7"]
    assert run_kernel(source, sized, *release) == ["6", "10", "0", "7"]


@pytest.mark.parametrize("linkage", ["", "inline"])
def test_a_source_may_define_its_own_new(rocm, linkage):
    source = f"""
    __device__ int pool[8], calls;
    __device__ {linkage} void *operator new(size_t) {{ return pool + calls++; }}
    __device__ {linkage} void *operator new(size_t, void *at) noexcept {{ return at; }}
    __global__ void k(int *out) {{
        int *volatile first = new int(4), *volatile second = new int[1];
        out[0] = first == pool, out[1] = second == pool + 1, out[2] = pool[0];
        new (out + 3) int(7);
    }}"""
    assert run_kernel(source) == ["1", "1", "4", "7"]
