"""Guards under a limit on address space."""

from tests.kit import run_script

LIMITED = """
    import resource, pytest

    SOURCE = "__global__ void put(char* out, long long index) { out[index] = 1; }"
    ROOM, SIZE = 512 << 20, 1 << 20

    async def main():
        async with hs.open_device("cpu") as device:
            put, held = (await device.compile(SOURCE))["put"], []
            async with device.open_stream() as stream:
                await stream.run(put, device.empty(1, np.int8), 0, grid=1, block=1)
            mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            before = resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(resource.RLIMIT_AS, (mapped + ROOM, before[1]))
            with pytest.raises(hs.OutOfMemory, match="left under the limit on address space"):
                while True:
                    held.append(device.empty(SIZE, np.int8))
            resource.setrlimit(resource.RLIMIT_AS, before)
            assert len(held) * SIZE > 0.85 * ROOM, len(held)
            for buffer, index in zip(held[-3:], (-1, SIZE, SIZE + 10_000)):
                with pytest.raises(hs.KernelFault, match="memory fault"):
                    async with device.open_stream() as stream:
                        await stream.run(put, buffer, index, grid=1, block=1)

    trio.run(main)
"""


def test_buffers_get_most_of_a_limited_address_space_and_overruns_still_fault():
    run_script("cpu", LIMITED)
