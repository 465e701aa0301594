"""Memory shared with PyTorch and CuPy. These need an NVIDIA GPU."""

import contextlib
import gc
import os

import ml_dtypes
import numpy as np
import pytest

import hsastream as hs
from tests.backends.cuda.test_gpu import needs_a_gpu  # noqa: F401
from tests.kit import SOURCE, run_script, until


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


def hold_current_stream(kit, peer):
    gate, cupy = kit.gate(), pytest.importorskip("cupy")
    stream = cupy.cuda.Stream.from_external(Handle(peer.current_stream()))
    cupy.RawKernel(SOURCE, "gate")((1,), (1,), (np.uint64(gate.flags.address),), stream=stream)
    return gate


async def test_a_dropped_export_is_not_reused_under_its_consumer(kit, peer, on_stream):
    device, total = kit.device, peer.arange(4)
    buffer = await device.upload(np.full(4, 10, np.int32))
    total += peer.module.from_dlpack(buffer)  # loads the peer's kernel
    gate = hold_current_stream(kit, peer)
    total += peer.module.from_dlpack(buffer)
    del buffer
    others = [await device.upload(np.zeros(4, np.int32)) for _ in range(4)]
    for other in others:
        await other.wait_idle()
    used = device.statistics().pool_used_bytes
    gate.open()
    assert total.tolist() == [20, 21, 22, 23]
    await until(lambda: device.statistics().pool_used_bytes < used)


async def test_a_dropped_export_is_not_reused_under_an_external_stream(kit, needs_a_gpu):  # noqa: F811
    peer, owner = Torch(), pytest.importorskip("cupy").cuda.Stream(non_blocking=True)
    torch, device, spare = peer.module, kit.device, await kit.ints(4)
    with torch.cuda.stream(torch.cuda.ExternalStream(owner.ptr)):
        total, buffer = peer.arange(4), await device.upload(np.full(4, 10, np.int32))
        total += torch.from_dlpack(buffer)  # loads the peer's kernel
        gate = hold_current_stream(kit, peer)
        total += torch.from_dlpack(buffer)
        del buffer
        others = [await device.upload(np.zeros(4, np.int32)) for _ in range(4)]
        for other in others:
            await other.wait_idle()
        used = device.statistics().pool_used_bytes
        gate.open()
        assert total.tolist() == [20, 21, 22, 23]
        torch.from_dlpack(spare)
    await until(lambda: device.statistics().pool_used_bytes < used)


async def test_an_import_follows_its_producer_and_no_other_stream(kit, peer, on_stream):
    with peer.side_stream():
        other = peer.arange(4)
        other.tolist()
    tensor = peer.arange(4)
    gate = hold_current_stream(kit, peer)
    tensor += 1
    imported = await kit.device.from_dlpack(tensor)
    async with kit.device.open_stream() as stream:
        add = await kit.add(stream, imported, 1)
        with peer.side_stream():
            unrelated = await kit.device.from_dlpack(other)
        assert list(await unrelated.download()) == [0, 1, 2, 3]
        assert not add.done()
        gate.open()
    assert list(await imported.download()) == [2, 3, 4, 5]


async def test_a_launch_on_a_tensor_waits_for_nothing_on_the_host(kit, peer, on_stream):
    tensor, buffer = peer.arange(4), await kit.ints(4)
    async with kit.device.open_stream() as stream, kit.device.open_stream() as other:
        theirs, ours = hold_current_stream(kit, peer), await kit.hold(other)
        await kit.store(other, buffer, 100)
        tensor += 1
        await stream.launch(kit["mix"], tensor, buffer, 0, 4, grid=1, block=4)
        last = stream.launch_nowait(kit["add"], tensor, 1, 4, grid=1, block=4)
        tensor += 1
        theirs.open()
        assert not last.done()
        ours.open()
        assert tensor.tolist() == [31 * (i + 1) + 102 for i in range(4)]


async def test_an_external_call_runs_at_once_on_the_current_stream(kit, peer, on_stream):
    buffer, seen, before = await kit.ints(4), [], peer.current_stream()

    def double(native):
        seen.append(native == peer.current_stream())
        tensor = peer.module.from_dlpack(buffer)
        tensor += 1

    async with kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        await kit.store(stream, buffer, 20)
        future = await stream.launch(kit.device.external(double, writes=[buffer]))
        await kit.add(stream, buffer, 300)
        assert (seen, peer.current_stream(), future.done()) == ([True], before, False)
        gate.open()
    assert list(await buffer.download()) == [321] * 4


async def test_tensors_of_two_libraries_on_two_streams(kit):
    torch, cupy = Torch(), CuPy()
    with torch.side_stream(), cupy.side_stream():
        out, source = torch.arange(4), cupy.arange(4)
        source += 0
        source.tolist()
        gate = hold_current_stream(kit, cupy)
        source += 1
        async with kit.device.open_stream() as stream:
            await stream.launch(kit["mix"], out, source, 0, 4, grid=1, block=4)
            source += 1
            gate.open()
            assert out.tolist() == [32 * i + 1 for i in range(4)]


async def test_a_jax_array_is_read_only(kit, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp, buffer = pytest.importorskip("jax.numpy"), await kit.ints(4)
    async with kit.device.open_stream() as stream:
        for step in range(3):
            big = jnp.ones((4096, 4096))
            array = (big @ big)[0, :4].astype(jnp.int32) + step
            await stream.fill(buffer, 0)
            await stream.launch(kit["mix"], buffer, array, 0, 4, grid=1, block=4)
            assert list(await buffer.download()) == [4096 + step] * 4
        with pytest.raises(hs.ArgumentError, match="read-only"):
            await stream.launch(kit["add"], array, 1, 4, grid=1, block=4)


async def test_a_launch_cannot_join_a_capture(kit):
    torch = Torch()
    tensor = torch.arange(4)
    async with kit.device.open_stream() as stream:
        with torch.module.cuda.graph(torch.module.cuda.CUDAGraph()):
            tensor += 1
            with pytest.raises(hs.ArgumentError, match="capturing a graph"):
                await stream.launch(kit["add"], tensor, 1, 4, grid=1, block=4)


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
    assert in_flight == with_tensor
    await until(lambda: peer.in_use() < with_tensor)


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
