"""Compiling, and finding kernels."""

import pytest

import hsastream as hs
from tests.kit import run_script

NAMES = """
template <class T> __global__ void fill(T* out, T value) { *out = value; }
template __global__ void fill<long>(long*, long);
namespace tools {
__global__ void put(int* out) { *out = 1; }
__global__ void put(float* out) { *out = 2; }
}
extern "C" __global__ void plain(const float* in, float* out) { *out = *in * FACTOR; }
"""


async def test_kernels_are_found_by_any_of_their_names(device):
    module = await device.compile(NAMES, ["-DFACTOR=2"])
    assert sorted(module) == ["fill<long>", "plain", "tools::put(float*)", "tools::put(int*)"]
    assert module["fill<long>"] is module["_Z4fillIlEvPT_S0_"]
    assert module["tools::put(float *)"].info.name == "_ZN5tools3putEPf"
    assert [(arg.offset, arg.size) for arg in module["plain"].info.args[:2]] == [(0, 8), (8, 8)]
    with pytest.raises(hs.LoadError, match=r"overloaded.*put\(int\*\)"):
        module["tools::put"]
    with pytest.raises(hs.LoadError, match=r"'plane'.*plain"):
        module["plane"]


async def test_a_compile_error_gives_the_users_line(device):
    with pytest.raises(hs.CompileError, match=r"(?s)kernel\.hip[:(]8.*FACTOR"):
        await device.compile(NAMES)
    with pytest.raises(hs.ArgumentError, match="list"):
        await device.compile(NAMES, "-DFACTOR=2")


async def test_junk_does_not_load(device, tmp_path):
    for junk in (b"", b"junk", b"\x7fELF" + bytes(100), tmp_path / "absent"):
        with pytest.raises(hs.LoadError):
            await device.load(junk)


def test_the_launch_log(backend):
    script = """
    os.environ["HSASTREAM_TRACE"] = "1"

    async def main():
        async with open_kit(None) as kit, kit.device.open_stream("s") as stream:
            out = await kit.ints(300)
            for _ in range(2):
                await kit.store(stream, out, 1, shared=64)

    trio.run(main)
    """
    first, second = run_script(backend, script).stderr.splitlines()
    expected = (
        'event=launch name=store stream=s mode=grid groups=2 group_size=256 asked="grid=cover'
    )
    assert first == second
    assert first.startswith(expected)
    assert " lds=64 " in first


@pytest.mark.parametrize("runtime", ["hip/hip_runtime.h", "cuda_runtime.h"])
async def test_source_as_people_save_it(device, tmp_path, runtime):
    folder = tmp_path / "mes données"
    folder.mkdir()
    source = f"""#include <{runtime}>
    #include <stdint.h>
    #include "côté header.h"  // naïve
    #define TWICE(x) \\
        (2 * (x))
    extern "C" __global__ void put(int32_t* out) {{ *out = TWICE(VALUE); }}"""
    (folder / "k é.cu").write_text(source, "utf-8-sig", newline="\r\n")
    out = device.zeros(1, "i4")
    for value in (1, 2):  # the cache must notice the header
        (folder / "côté header.h").write_text(f"#define VALUE {value}", "utf-8-sig", newline="\r\n")
        text = (folder / "k é.cu").read_bytes().decode()
        for module in [
            await device.compile(folder / "k é.cu"),
            await device.compile(text, [f"-I{folder}"]),
        ]:
            async with device.open_stream() as stream:
                await stream.fill(out, 0)
                await stream.launch(module["put"], out, grid=1, block=1)
            assert await out.download() == [2 * value]


async def test_a_file_name_given_as_source_is_explained(device):
    with pytest.raises(hs.CompileError, match=r"Path\('kernels.cu'\)"):
        await device.compile("kernels.cu")
