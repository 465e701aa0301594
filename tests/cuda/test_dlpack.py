"""Memory shared with PyTorch and CuPy. These need an NVIDIA GPU."""

import contextlib
import gc
import os

import ml_dtypes
import numpy as np
import pytest
import trio

import hsastream as hs
from tests.cuda.test_gpu import needs_a_gpu  # noqa: F401
from tests.kit import SOURCE, run_script


class Torch:
    def __init__(self):
        self.module = torch = pytest.importorskip("torch")
        self.side_stream = lambda: torch.cuda.stream(torch.cuda.Stream())
        self.current_stream = lambda: torch.cuda.current_stream().cuda_stream
        self.address, self.in_use = torch.Tensor.data_ptr, torch.cuda.memory_allocated

    def arange(self, n, dtype="int32"):
        return self.module.arange(n, device="cuda").to(getattr(self.module, dtype))


class CuPy:
    def __init__(self):
        self.module = cupy = pytest.importorskip("cupy")
        self.side_stream = lambda: cupy.cuda.Stream(non_blocking=True)
        self.current_stream = lambda: cupy.cuda.get_current_stream().ptr
        self.address = lambda array: array.data.ptr
        self.in_use = cupy.get_default_memory_pool().used_bytes

    def arange(self, n, dtype="int32"):
        return self.module.asarray(np.arange(n).astype(dtype))


@pytest.fixture
def backend():
    return "cuda"


@pytest.fixture(params=[Torch, CuPy])
def peer(request, needs_a_gpu):  # noqa: F811
    return request.param()


@pytest.fixture(params=["default stream", "side stream"])
def on_stream(request, peer):
    """What a peer does for the first time may wait for every kernel, so this comes before gates."""
    with peer.side_stream() if request.param == "side stream" else contextlib.nullcontext():
        tensor = peer.arange(4)
        tensor += 1
        tensor.tolist()
        yield


@pytest.mark.parametrize("dtype", ["int32", "float16", "bfloat16", "complex64", "complex128"])
async def test_both_ways_without_a_copy(device, peer, dtype):
    array = np.arange(6).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    tensor = peer.arange(6, dtype).reshape(2, 3)[1:]
    buffer = await device.from_dlpack(tensor)
    assert (buffer.address, buffer.dtype, buffer.shape) == (
        peer.address(tensor),
        array.dtype,
        (1, 3),
    )
    assert (await buffer.download()).tolist() == [[3, 4, 5]]
    ours = (await device.upload(array))[2:]
    theirs = peer.module.from_dlpack(ours)
    assert (peer.address(theirs), theirs.dtype) == (ours.address, tensor.dtype)
    assert theirs.tolist() == [2, 3, 4, 5]


async def test_an_export_returns_while_a_gate_holds_the_write(kit, peer, on_stream):
    buffer = await kit.ints(4)
    async with kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        for _ in range(40):
            write = await kit.add(stream, buffer, 1)
        tensor = peer.module.from_dlpack(buffer)
        tensor += 1
        assert not write.done()
        gate.open()
        assert tensor.tolist() == [41] * 4


async def test_an_import_waits_for_the_producer_and_the_loop_goes_on(kit, peer, on_stream):
    gate, tensor, imported = kit.gate(), peer.arange(4), []
    spin = pytest.importorskip("cupy").RawKernel(SOURCE, "gate")
    stream = pytest.importorskip("cupy").cuda.Stream.from_external(Handle(peer.current_stream()))
    spin((1,), (1,), (np.uint64(gate.flags.address),), stream=stream)
    tensor += 1

    async def adopt():
        imported.append(await kit.device.from_dlpack(tensor))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(adopt)
        await gate.reached()
        await trio.sleep(0.02)
        early = bool(imported)
        gate.open()
    assert not early
    assert list(await imported[0].download()) == [1, 2, 3, 4]


class Handle:
    def __init__(self, stream):
        self.__cuda_stream__ = lambda: (0, stream)


async def test_a_strided_tensor_is_refused(device, peer):
    square = peer.arange(16).reshape(4, 4)
    for tensor in (square.T, square[:, ::2]):
        with pytest.raises(hs.ArgumentError, match="contiguous"):
            await device.from_dlpack(tensor)


async def test_an_import_keeps_its_tensor_while_in_flight(kit, peer):
    tensor = peer.arange(1 << 16)
    gc.collect()
    with_tensor, buffer = peer.in_use(), await kit.device.from_dlpack(tensor)
    async with kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        await kit.add(stream, buffer, 1)
        del tensor, buffer
        gc.collect()
        in_flight = peer.in_use()
        gate.open()
    kit.device.statistics()
    assert in_flight == with_tensor > peer.in_use()


async def test_an_export_outlives_its_buffer_and_device(peer):
    async with hs.open_device("cuda") as device:
        tensor = peer.module.from_dlpack(await device.upload(np.arange(1000)))
        gc.collect()
        await device.upload(np.zeros(1000, int))
    gc.collect()
    assert tensor.tolist() == list(range(1000))


@pytest.mark.parametrize("first", ["torch", "hsastream"])
def test_a_step_between_two_of_pytorch(first):
    pytest.importorskip("torch")
    script = f"""
    import contextlib
    if {first == "torch"}:
        import torch
        torch.ones(1, device="cuda")

    async def main():
        async with open_kit(None) as kit, kit.device.open_stream() as stream:
            import torch
            for context in (contextlib.nullcontext(), torch.cuda.stream(torch.cuda.Stream())):
                with context:
                    for step in range(20):
                        tensor = torch.zeros(1 << 22, dtype=torch.int32, device="cuda")
                        torch.cuda._sleep(1_000_000)
                        tensor += step
                        buffer = await kit.device.from_dlpack(tensor)
                        for _ in range(30):
                            await kit.add(stream, buffer, 1)
                        result = torch.from_dlpack(buffer)
                        assert result.data_ptr() == tensor.data_ptr()
                        assert (result == step + 30).all()
        print(int(result.max()))

    trio.run(main)
    """
    assert run_script("cuda", script).stdout == "49\n"


@pytest.mark.parametrize(("visible", "count"), [("", 0), ("0", 1)])
def test_cuda_visible_devices(visible, count):
    script = """
    from hsastream.backends import availability
    found = availability("cuda")
    print(len(found.devices), "CUDA_VISIBLE_DEVICES" in (found.reason or ""))
    """
    result = run_script("cuda", script, env=os.environ | {"CUDA_VISIBLE_DEVICES": visible})
    assert result.stdout == f"{count} {not count}\n"
