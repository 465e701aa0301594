"""How many queues a device makes, and a ROCr that cannot bear to be refused one."""

import contextlib

import pytest

from hsastream.backends.hsa import hip_runtime, libraries, runtime, slots, topology
from hsastream.backends.hsa.visibility import visible_gpus
from hsastream.errors import OutOfMemory
from tests import vgpu
from tests.backends.hsa.harness import Gpu, isolated
from tests.kit import run_script
from tests.vgpu import control

COUNT_QUEUES = """
    import contextlib
    from tests.kit import thread_names

    async def main():
        async with open_kit("hsa", queues={queues}) as kit, contextlib.AsyncExitStack() as streams:
            out = await kit.ints()
            await out.download()
            gates = []
            for _ in range(10):
                stream = await streams.enter_async_context(kit.device.open_stream())
                gates.append(await kit.hold(stream))
            print(thread_names().count("vgpu-aql"))
            for gate in gates:
                gate.open()

    trio.run(main)
"""


@pytest.mark.parametrize(
    ("queue_slots", "queues", "made"), [(4, None, 4), (24, None, 10), (2, None, 3), (4, 5, 7)]
)
def test_the_default_fits_the_gpu_with_every_queue_counted(rocm, queue_slots, queues, made):
    env = vgpu.environment(queue_slots=queue_slots)
    assert run_script("hsa", COUNT_QUEUES.format(queues=queues), env=env).stdout == f"{made}\n"


@isolated()
def test_slots_are_left_for_hip_once_it_is_loaded():
    def defaults():
        for count in (3, 4, 8, 12, 24):
            slots.queue_slots = lambda _, count=count: count
            yield slots.default_queues(gpu)

    (gpu,) = visible_gpus(runtime.shared_runtime())
    assert list(defaults()) == [1, 2, 6, 8, 8]
    libraries.open_library(hip_runtime.LIBRARY_NAMES)
    assert list(defaults()) == [1, 1, 3, 6, 8]


@isolated(gpus=2, queue_slots=7)
def test_a_gpu_that_sysfs_does_not_describe_is_taken_to_be_small():
    with Gpu(1) as gpu:
        assert gpu.backend.default_queues == 5
    topology._NODES += "/absent"
    with Gpu(1) as gpu:
        assert gpu.backend.default_queues == 2


@isolated()
def test_rocm_7_is_not_asked_for_a_queue_that_memory_is_short_for():
    def call(name, *arguments):
        called.append(name)
        real(name, *arguments)

    rocr, called = runtime.shared_runtime(), []
    real, rocr.call, rocr.revision = rocr.call, call, 11
    with Gpu() as gpu:
        gpu.ring()
        control.limit(memory=256 << 20)
        spare = gpu.backend.allocate(8 << 20, "host")
        with contextlib.suppress(OutOfMemory):
            while True:
                gpu.allocate(2 << 20, "host")
        gpu.backend.free(spare, 8 << 20, "host")
        called.clear()
        with pytest.raises(OutOfMemory, match="cannot make a queue with under"):
            gpu.ring()
        assert "hsa_queue_create" not in called
        control.limit()
        ring = gpu.ring()
        ring.wait(ring.launch("append", gpu.host(2), 1))
