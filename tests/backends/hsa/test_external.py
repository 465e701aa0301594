"""External calls and launches on tensors, in order with the real HIP runtime's streams."""

import os
import sys
import types
from ctypes import c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest
import trio
import trio.testing

import hsastream as hs
from hsastream.backends.hsa import producer
from tests import toolchain, vgpu
from tests.backends.hsa.exchange import ExchangeTensor
from tests.backends.hsa.harness import python
from tests.backends.hsa.hip_tensor import COUNT, SOURCE, Tensor
from tests.kit import open_kit, until
from tests.vgpu import control
from tests.vgpu.selftest import hip

FILLED = np.arange(COUNT) + 100
MORE_SOURCE = """
extern "C" __global__ void hold(volatile int* flags) {
    flags[1] = 1;
    __threadfence_system();
    while (!flags[0]) __builtin_amdgcn_s_sleep(8);
}
"""


@pytest.fixture(scope="module")
def run(rocm, tmp_path_factory):
    path = tmp_path_factory.mktemp("external") / "tensor.co"
    path.write_bytes(toolchain.hiprtc(SOURCE + MORE_SOURCE))

    def run(check, *arguments, gpus=1, **variables):
        program = (
            f"import trio, {check.__module__} as t; trio.run(t.{check.__name__}, *{arguments})"
        )
        python(program, path, env=vgpu.environment(gpus=gpus) | variables)

    return run


def code():
    return Path(sys.argv[1]).read_bytes()


def copy_async(target, source, stream):
    size = c_size_t(4 * COUNT)
    hip.call("hipMemcpyAsync", target, source, size, hip.COPY_DEFAULT, stream)


async def let_the_device_run(kit):
    """Round trips on another queue, in which work that wrongly got ahead would be done."""
    async with kit.device.open_stream() as stream:
        for _ in range(5):
            await stream.run(kit["nothing"], grid=1, block=1)
    await trio.testing.wait_all_tasks_blocked()


async def between_kernels():
    """HIP can block to copy memory that it did not allocate, so that copy precedes its gate."""
    module, flags = hip.Module(code()), hip.shared_words(2)
    before, after = hip.shared_words(COUNT), hip.shared_words(COUNT)
    doubled, copied = (hip.upload(np.zeros(COUNT, np.int32)) for _ in range(2))
    async with open_kit("hsa") as kit, kit.device.open_stream() as stream:
        source, target = await kit.ints(COUNT), await kit.ints(COUNT)

        def library(native):
            theirs = c_void_p(native)
            copy_async(hip.address(before), c_void_p(source.address), theirs)
            module.launch("hold", 1, 1, hip.address(flags), stream=theirs)
            module.launch("twice", 1, COUNT, doubled, c_void_p(source.address), stream=theirs)
            copy_async(copied, doubled, theirs)
            module.launch("twice", 1, COUNT, c_void_p(target.address), copied, stream=theirs)
            copy_async(hip.address(after), copied, theirs)

        call = kit.device.external(library, reads=[source], writes=[target])
        for value in (21, 4):  # the first call is what makes our kernels fence at system scope
            flags[:] = 0
            gate = await kit.hold(stream)
            await kit.store(stream, source, value)
            called = await stream.launch(call)
            later = await kit.add(stream, target, 1)
            await gate.reached()
            await let_the_device_run(kit)
            early = bool(flags[1])
            gate.open()
            await until(lambda: flags[1])
            await let_the_device_run(kit)
            done = called.done(), later.done()
            flags[0] = 1
            assert (early, done) == (False, (False, False))
            assert (await target.download()).tolist() == [4 * value + 1] * COUNT
            assert (before.tolist(), after.tolist()) == ([value] * COUNT, [2 * value] * COUNT)


def test_hips_kernels_and_copies_run_between_ours(run):
    run(between_kernels)


async def failing():
    module, flags = hip.Module(code()), hip.shared_words(2)
    async with open_kit("hsa") as kit, kit.device.open_stream() as stream:
        buffer = await kit.ints(COUNT)
        pointer = c_void_p(buffer.address)

        def twice(native):
            module.launch("twice", 1, COUNT, pointer, pointer, stream=c_void_p(native))

        def broken(native):
            module.launch("hold", 1, 1, hip.address(flags), stream=c_void_p(native))
            twice(native)
            raise KeyError("mine")

        future = await stream.launch(kit.device.external(broken, writes=[buffer]))
        await until(lambda: flags[1])
        await let_the_device_run(kit)
        done = future.done()
        flags[0] = 1
        assert not done, "HIP could still write to the buffer"
        for wait in (future.wait, buffer.download):
            with pytest.raises(KeyError, match="mine"):
                await wait()
        await stream.fill(buffer, 3)
        await stream.launch(kit.device.external(twice, writes=[buffer]))
        assert (await buffer.download()).tolist() == [6] * COUNT


def test_a_call_that_raises_fails_once_the_work_it_queued_is_over(run):
    run(failing)


async def both_ways(shows_stream):
    theirs = (ExchangeTensor if shows_stream else Tensor)(code())
    async with open_kit("hsa") as kit, kit.device.open_stream() as stream:

        async def add_then_double():
            await stream.launch(kit["add"], theirs, 1, COUNT, grid=1, block=COUNT)
            theirs.launch("twice", theirs.pointer)

        for ours_first in (False, True):
            their_gate, our_gate = theirs.fill_behind_gate(), await kit.hold(stream)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(add_then_double)
                await our_gate.reached()
                if ours_first:
                    our_gate.open()
                else:
                    their_gate[0] = 1
                await let_the_device_run(kit)
                their_gate[0] = 1
                our_gate.open()
            hip.call("hipStreamSynchronize", theirs.stream)
            assert theirs.tolist() == (2 * (FILLED + 1)).tolist()


@pytest.mark.parametrize("shows_stream", [True, False])
def test_a_launch_on_a_tensor_is_ordered_both_ways_with_its_stream(run, shows_stream):
    run(both_ways, shows_stream)


class ReadyArray(Tensor):
    """As JAX's, once nothing is pending on it. No stream is waited for then."""

    def is_ready(self):
        return True

    def __dlpack__(self, stream=None):
        return super().__dlpack__(None)


async def fences_for_a_ready_array(shows_stream):
    sys.modules["jax"] = types.SimpleNamespace(Array=ReadyArray)
    theirs = (ExchangeTensor if shows_stream else ReadyArray)(code())
    async with open_kit("hsa") as kit, kit.device.open_stream() as stream:
        ours = await kit.ints(COUNT)

        async def fences_of_reading(source):
            control.take_counts()
            await stream.run(kit["mix"], ours, source, 0, COUNT, grid=1, block=COUNT)
            return control.take_counts()[:2]

        await fences_of_reading(ours)
        assert await fences_of_reading(ours) == (0, 0)
        assert [await fences_of_reading(theirs) for _ in range(2)] == [(1, 1), (1, 1)]


@pytest.mark.parametrize("shows_stream", [True, False])
def test_a_tensor_with_no_pending_work_is_still_fenced_at_system_scope(run, shows_stream):
    run(fences_for_a_ready_array, shows_stream)


async def refused(reason, visible):
    calls = []
    async with open_kit("hsa") as kit, kit.device.open_stream() as stream:
        if visible is None:
            producer.LIBRARY_NAMES = ("libabsent.so",)
        else:
            os.environ["HIP_VISIBLE_DEVICES"] = visible
        with pytest.raises(hs.DeviceUnavailable, match=f"needs a HIP stream.*{reason}"):
            await stream.run(kit.device.external(calls.append))
        await stream.run(kit["nothing"], grid=1, block=1)
    assert not calls


@pytest.mark.parametrize(
    ("reason", "visible"), [("libabsent", None), ("no ROCm-capable", "-1"), ("another GPU", "1")]
)
def test_a_call_is_refused_if_hip_cannot_reach_the_gpu(run, reason, visible):
    run(refused, reason, visible, gpus=2)
