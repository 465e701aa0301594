"""Hosts and settings other than the usual ones."""

import re
import shutil

import pytest

from tests import toolchain, vgpu
from tests.kit import run_script


def test_hostcall_is_refused_without_pcie_atomics_and_other_kernels_run(rocm):
    script = """
        import pytest

        async def main():
            async with open_kit("hsa") as kit:
                module = await kit.device.compile('__global__ void say() { printf("hi"); }')
                with pytest.raises(hs.DeviceUnavailable, match="PCIe atomics"):
                    async with kit.device.open_stream() as stream:
                        await stream.launch(module["say"], **ONE)
                async with kit.device.open_stream() as stream:
                    await kit.store(stream, out := await kit.ints(), 7)
                print(await out.download())

        trio.run(main)
    """
    assert run_script("hsa", script, env=vgpu.environment(no_atomics=True)).stdout == "[7]\n"


def test_a_grid_has_at_most_65535_groups_in_y(rocm):
    script = """
        import pytest

        async def main():
            async with open_kit("hsa") as kit:
                kit["nothing"].bind(grid=(1, 65535), block=1)
                with pytest.raises(hs.GeometryError, match="65535"):
                    kit["nothing"].bind(grid=(1, 65536), block=1)

        trio.run(main)
    """
    run_script("hsa", script, env=vgpu.environment())


def test_packets_in_device_memory(rocm):
    script = """
        async def main():
            async with open_kit("hsa") as kit, kit.device.open_stream() as stream:
                out = await kit.ints()
                await stream.launch(kit.device.graph([kit["add"].bind(out, 1, 1, **ONE)] * 20))
                print(await out.download())

        trio.run(main)
    """
    variables = vgpu.environment() | {"HSA_ALLOCATE_QUEUE_DEV_MEM": "1"}
    assert run_script("hsa", script, env=variables).stdout == "[20]\n"


def test_a_failed_open_names_the_shortage(rocm):
    script = """
        from hsastream.backends import hsa
        from tests.vgpu import control

        async def attempt(**limits):
            control.limit(**limits)
            try:
                async with hs.open_device("hsa"):
                    return None
            except hs.Error as error:
                return error

        async def main():
            hsa.discover()
            refusals = []
            while error := await attempt(memory=1 << 20 + len(refusals)):
                refusals.append(error)
            assert any("cannot make a queue" in str(error) for error in refusals)
            assert all(isinstance(error, hs.OutOfMemory) for error in refusals), refusals
            error = await attempt(queues=0, memory=1 << 30)
            assert isinstance(error, hs.DeviceUnavailable) and "no more to give" in str(error)

        trio.run(main)
    """
    run_script("hsa", script, env=vgpu.environment())


COMPILE = """
    from hsastream.amdgpu.target import Target
    from hsastream.backends.hsa.compiler import HiprtcCompiler

    compiler = HiprtcCompiler(Target({arch!r}))
    try:
        compiler.identity
        print(*compiler.compile('extern "C" __global__ void built() {{}}', ()).probes)
    except hs.CompileError as error:
        print(error)
"""
REPORT = "from hsastream import cli; cli.main(['devices', '--verbose'])"


def compile_with(env, arch="gfx942"):
    return run_script("hsa", COMPILE.format(arch=arch), env=env)


def wheel(rocm, folder, *names):
    """A PyTorch that has these libraries under their plain names, and must not be imported."""
    lib = folder / "torch" / "lib"
    lib.mkdir(parents=True)
    (lib.parent / "__init__.py").write_text("raise SystemExit('imported')")
    shutil.copy(rocm / "lib" / "libhiprtc.so", lib)  # through a link it would find its neighbours
    for name in ("libnuma.so.1", *names):
        (lib / name).symlink_to(rocm / "lib" / name)
    return vgpu.environment() | {"PYTHONPATH": str(folder), "ROCM_PATH": ""}


def test_the_comgr_of_a_wheel_that_is_not_imported(rocm, tmp_path):
    assert compile_with(wheel(rocm, tmp_path, "libamd_comgr.so")).stdout == "built\n"


def test_a_comgr_that_does_not_load_is_named(rocm, tmp_path):
    env = wheel(rocm, tmp_path)
    (comgr := tmp_path / "torch/lib/libamd_comgr.so").write_text("damaged")
    assert f"needs the comgr library of its ROCm: {comgr}" in compile_with(env).stdout


def test_a_wheel_that_does_not_load_is_passed_over_aloud(rocm, tmp_path):
    env = wheel(rocm, tmp_path) | {"ROCM_PATH": str(rocm)}
    (hiprtc := tmp_path / "torch/lib/libhiprtc.so").write_text("damaged")
    result = compile_with(env)
    assert result.stdout == "built\n" and str(hiprtc) in result.stderr


def test_a_gpu_that_is_newer_than_hiprtc(rocm):
    assert "cannot compile for gfx1399" in compile_with(vgpu.environment(), "gfx1399").stdout


@pytest.mark.parametrize("name", ["libhsa-runtime64.so.1", "libhiprtc.so"])
def test_a_library_in_rocm_path_that_does_not_load_is_not_replaced(rocm, tmp_path, name):
    (tmp_path / "lib").mkdir()
    (broken := tmp_path / "lib" / name).write_text("damaged")
    env = vgpu.environment() | {"ROCM_PATH": str(tmp_path), "LD_LIBRARY_PATH": str(rocm / "lib")}
    said = compile_with(env) if "hiprtc" in name else run_script("hsa", REPORT, env=env)
    assert f"{broken} is in ROCM_PATH, but does not load ({broken}: file too short)" in said.stdout
    assert "Install" not in said.stdout


@pytest.mark.parametrize("nvidia", [False, True])
def test_wsl_is_named_and_the_cpu_is_not_chosen_silently(tmp_path, nvidia):
    script = f"""
        from hsastream import backends
        from hsastream.backends import cuda
        from hsastream.backends.hsa import driver

        driver.DRIVER, driver.WSL_DRIVER = "{tmp_path}/kfd", "{tmp_path}/dxg"
        driver.WSL_NVIDIA, cuda.hardware_present = "{tmp_path}/nvidia-smi", lambda: False
        del os.environ["HSASTREAM_DEVICE"]

        async def main():
            async with hs.open_device() as device:
                print(device.backend, backends.availability("hsa").reason)

        trio.run(main)
    """
    for name in ["dxg", "nvidia-smi"][: 1 + nvidia]:
        (tmp_path / name).touch()
    result = run_script("hsa", script)
    assert result.stdout.startswith("cpu this is WSL 2") and "load amdgpu" not in result.stdout
    assert (
        "WSL 2" in result.stderr
    ) is not nvidia  # there, a warning is the cuda backend's to give


def test_generic_code_asks_for_a_newer_rocr(rocm, tmp_path):
    code = bytearray(toolchain.hiprtc("__global__ void k() {}", "-mcode-object-version=5"))
    code[8], code[48], code[51] = 4, 0x5F, 1  # version 6, gfx9-4-generic, generic version 1
    (path := tmp_path / "generic.co").write_bytes(code)
    script = f"""
        import pytest

        async def main():
            async with hs.open_device() as device:
                with pytest.raises(hs.LoadError, match="gfx9-4-generic.*newer ROCr.*arch=gfx942"):
                    await device.load("{path}")

        trio.run(main)
    """
    run_script("hsa", script, env=vgpu.environment())


def test_the_report_gives_what_is_loaded(rocm):
    env = vgpu.environment(arch="gfx90a") | {"VGPU_KFD_MINOR": "13"}
    report = run_script("hsa", REPORT, env=env).stdout
    rocr, hiprtc = (
        (rocm / "lib" / f"lib{name}.so").resolve() for name in ("hsa-runtime64", "hiprtc")
    )
    rocr_version, hip_version = (re.search(r"\.so\.([\d.]+)", p.name)[1] for p in (rocr, hiprtc))
    assert f"{rocr} ({rocr_version}" in report and f"{hiprtc} (HIP {hip_version}, clang" in report
    assert "/dev/kfd (KFD 1.13, " in report and re.search(r"target +gfx90a:", report)
