"""Work on other threads, when they are many or when there are none to be had."""

import threading

import numpy as np
import pytest

import hsastream as hs
from hsastream.compiler import demangle
from hsastream.native._launch import unwrap
from tests import loops
from tests.kit import until


def refuse(*args, **options):
    raise RuntimeError("can't start new thread")


@loops.each
async def test_a_device_with_no_more_threads_fails_calls_but_copies_and_closes(monkeypatch):
    values = np.arange(1 << 20, dtype=np.int32)
    async with hs.open_device("cpu") as device, device.open_stream() as stream:
        for module in (
            "hsastream.runtime.loops",
            "hsastream.runtime.loops.asyncio",
            "trio._threads",
        ):
            monkeypatch.setattr(f"{module}.start_thread_soon", refuse)
        with pytest.raises(RuntimeError, match="new thread"):
            await stream.run(device.external(id))
        assert np.array_equal(await (await device.upload(values)).download(), values)
    assert unwrap(device).engine.calls.wake_fd == -1


async def test_external_calls_starve_neither_the_driver_nor_one_another():
    meeting, values = threading.Barrier(101), np.arange(1 << 20)
    async with hs.open_device("cpu") as device:
        try:
            for _ in range(100):
                await device.open_stream().launch(device.external(lambda _: meeting.wait()))
            await until(lambda: meeting.n_waiting == 100)
            assert np.array_equal(await (await device.upload(values)).download(), values)
        except BaseException:
            meeting.abort()
            raise
        meeting.wait()


async def test_looking_up_a_name_starts_no_process(device, monkeypatch):
    pointers = ", ".join(f"const float* a{index}, Box* b{index}" for index in range(12))
    source = f"""struct Box {{ int n; }};
    __device__ Box box;
    __global__ void wide({pointers}) {{ box.n = 1; }}"""
    module = await device.compile(source)
    demangle.demangle_type.cache_clear()
    monkeypatch.setattr(demangle, "_speller", refuse)
    assert module["wide"].name == "wide"
    assert module.variable("box", np.int32).size == 1
