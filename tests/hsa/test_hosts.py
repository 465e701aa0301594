"""Hosts and settings other than the usual ones."""

from tests import vgpu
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
