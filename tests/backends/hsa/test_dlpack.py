"""DLPack with the real HIP runtime, which shares the process's ROCr."""

import ctypes
import os
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import trio

import hsastream as hs
from tests import toolchain, vgpu
from tests.backends.hsa import workloads
from tests.backends.hsa.harness import python
from tests.backends.hsa.hip_tensor import COUNT, SOURCE, Tensor
from tests.kit import open_kit
from tests.vgpu import control
from tests.vgpu.selftest import hip

FILLED = np.arange(COUNT) + 100


@pytest.fixture(scope="module")
def run(rocm, tmp_path_factory):
    code = tmp_path_factory.mktemp("dlpack") / "tensor.co"
    code.write_bytes(toolchain.hiprtc(SOURCE))

    def run(check, *arguments, gpus=1, **variables):
        program = (
            f"import trio, {__name__} as tests; trio.run(tests.{check.__name__}, *{arguments})"
        )
        python(program, code, env=vgpu.environment(gpus=gpus) | variables)

    return run


def tensor(**options):
    return Tensor(Path(sys.argv[1]).read_bytes(), **options)


def copies_of(stem):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split(maxsplit=5)[-1] for line in lines if f"/{stem}" in line}


async def import_while_it_is_filled(kit, theirs):
    async def use():
        ours = await kit.device.from_dlpack(theirs)
        assert gate[0], "the import did not wait"
        assert (ours.address, ours.shape, ours.dtype) == (theirs.pointer.value, (COUNT,), np.int32)
        async with kit.device.open_stream() as stream:
            await kit.add(stream, ours, 1)

    gate = theirs.fill_behind_gate()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(use)
        await trio.sleep(0.3)  # which ends only if the import leaves the loop free
        gate[0] = 1
    assert theirs.tolist() == (FILLED + 1).tolist()


async def export_while_it_is_filled(kit, theirs):
    ours = await kit.ints(COUNT + 1)
    async with kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        await kit.store(stream, ours, 21)
        threading.Timer(0.05, gate.open).start()
        assert theirs.double_from(ours[1:]) == ours.address + 4
    assert theirs.tolist() == [42] * COUNT


async def share_and_count(direction):
    """HIP releases only for its own kernels, and its copy engines do not look in L2."""
    theirs = tensor()
    async with hs.open_device("hsa") as device, device.open_stream() as stream:
        step = (await device.compile(workloads.SOURCE))["step"]
        ours = await device.upload(np.zeros(COUNT, np.uint32))

        async def fences_of_a_kernel():
            control.take_counts()
            await stream.run(step, ours, grid=1, block=COUNT)
            return control.take_counts()[:2]

        await fences_of_a_kernel()  # those of the upload may be counted too
        assert [await fences_of_a_kernel() for _ in range(2)] == [(0, 0), (0, 0)]
        if direction == "export":
            ours.__dlpack__()
            assert control.take_counts().system_releases == 1
        else:
            ours = (await device.from_dlpack(theirs)).view(np.uint32)
        assert [await fences_of_a_kernel() for _ in range(2)] == [(1, 1), (1, 1)]


@pytest.mark.parametrize("direction", ["export", "import"])
def test_shared_memory_is_fenced_at_system_scope(run, direction):
    run(share_and_count, direction)


async def export_without_ordering():
    async with open_kit("hsa") as kit, kit.device.open_stream() as stream:
        ours, gate = await kit.ints(), await kit.hold(stream)
        await kit.store(stream, ours, 21)
        threading.Timer(0.2, gate.open).start()
        ours.__dlpack__(stream=-1)
        assert np.asarray(gate.flags)[0], "the cache was written back before the kernel had run"


def test_an_export_follows_pending_work_even_if_the_consumer_asks_for_no_order(run):
    run(export_without_ordering)


async def both_ways(first, bundle=None):
    def start_hip():
        if bundle:
            library = ctypes.CDLL(f"{bundle}/libamdhip64.so")
            hip._library = lambda name: library
        return tensor()

    theirs = start_hip() if first == "hip" else None
    async with open_kit("hsa") as kit:
        theirs = theirs or start_hip()
        await import_while_it_is_filled(kit, theirs)
        await export_while_it_is_filled(kit, theirs)
    (rocr,) = copies_of("libhsa-runtime64")
    assert rocr.startswith(bundle or str(vgpu.rocm_prefix().resolve()))
    assert len(copies_of("libamdhip64")) == 1


@pytest.mark.parametrize("first", ["hip", "hsastream"])
def test_memory_is_shared_and_ordered_both_ways(run, first):
    run(both_ways, first)


def make_wheel(rocm, package, rocr_name):
    """Copies of ROCr and HIP that know each other by another name than an installed ROCm's."""
    folder, installed = package / "lib", b"libhsa-runtime64.so.1\0"
    folder.mkdir(parents=True)
    (package / "__init__.py").write_text("raise AssertionError('it was imported')")
    renamed = rocr_name.encode().ljust(len(installed), b"\0")
    for source, target in [("libhsa-runtime64.so", rocr_name), ("libamdhip64.so",) * 2]:
        (folder / target).write_bytes(
            (rocm / "lib" / source).read_bytes().replace(installed, renamed)
        )
    for path in (rocm / "lib").glob("*.so*"):
        if not path.name.startswith(("libhsa-runtime64", "libamdhip64")):
            (folder / path.name).symlink_to(path)
    return folder


@pytest.mark.parametrize(
    ("first", "package", "rocr_name"),
    [("hsastream", "torch", "libhsa-runtime64.so"), ("hip", "other", "libhsa-runtime64-a.so")],
)
def test_a_wheel_with_its_own_rocr_is_shared(run, rocm, tmp_path, first, package, rocr_name):
    site = tmp_path / "sité packages"
    run(both_ways, first, str(make_wheel(rocm, site / package, rocr_name)), PYTHONPATH=str(site))
    shutil.rmtree(site)


async def transfers():
    theirs = tensor()
    async with open_kit("hsa") as kit, kit.device.open_stream() as stream:
        ours = await kit.device.from_dlpack(theirs)
        await stream.fill(ours, 7)
        await stream.copy(ours[:2], np.int32([1, 2]))
        await stream.copy(ours[2:4], await kit.device.upload(np.int32([3, 4])))
        await stream.copy(ours[4:8], ours[:4])
        expected = [1, 2, 3, 4] * 2 + [7] * (COUNT - 8)
        assert (await ours.download()).tolist() == theirs.tolist() == expected
        with pytest.raises(hs.ArgumentError, match="contiguous"):
            await kit.device.from_dlpack(tensor(step=2))
        with pytest.raises(hs.ArgumentError, match="upload"):
            await kit.device.from_dlpack(np.zeros(1))


def test_copies_and_fills_reach_an_import_and_a_strided_one_is_refused(run):
    run(transfers)


async def without_hip():
    async with hs.open_device("hsa") as one, hs.open_device("hsa") as two:
        shared = await two.from_dlpack(await one.upload(FILLED))
        assert np.array_equal(await shared.download(), FILLED)
    assert not copies_of("libamdhip64")


def test_an_import_does_not_load_hip(run):
    run(without_hip)


async def renumbered():
    async with open_kit("hsa:1") as kit:
        await import_while_it_is_filled(kit, theirs := tensor(device=1))
        await export_while_it_is_filled(kit, theirs)
        with pytest.raises(hs.ArgumentError, match="move it there"):
            await kit.device.from_dlpack(tensor(device=0))
    del os.environ["HIP_VISIBLE_DEVICES"]
    async with hs.open_device("hsa:1") as device:
        with pytest.raises(hs.ArgumentError, match="another GPU"):
            await device.from_dlpack(theirs)


def test_device_numbers_are_hips(run):
    run(renumbered, gpus=2, HIP_VISIBLE_DEVICES="1,0")
