"""Several virtual GPUs in one process, and the variables that hide some of them."""

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream import backends
from hsastream.backends.hsa.declarations import Hsa
from hsastream.native._launch import unwrap
from tests import loops, vgpu
from tests.backends.hsa.harness import python
from tests.backends.hsa.hip_tensor import hip_domains
from tests.kit import ONE, open_kit
from tests.transfers import test_several_devices as shared


async def trap_beside_running_work(kit, other):
    out = await kit.ints()
    async with kit.device.open_stream() as stream, other.device.open_stream() as bad:
        gate = await kit.hold(stream)
        await gate.reached()
        await kit.add(stream, out, 5)
        with pytest.raises(hs.KernelFault, match="trap"):
            await bad.run(other["trap"], **ONE)
        gate.open()
    assert np.array_equal(await out.download(), [5])


async def two_gpus():
    async with open_kit("hsa:0") as kit, open_kit("hsa:1") as other:
        await shared.test_after_takes_a_future_or_a_signal_of_another_device(kit, other)
        for on in ("the source's stream", "the target's stream"):
            with pytest.MonkeyPatch.context() as patch:
                await shared.test_a_copy_between_devices_is_ordered_on_both(kit, other, on, patch)
        await shared.test_a_failure_crosses_devices(kit, other)
        await trap_beside_running_work(kit, other)
        await trap_beside_running_work(other, kit)


def test_two_gpus_in_one_nursery(rocm):
    program = f"import trio, {__name__} as tests; trio.run(tests.two_gpus)"
    python(program, env=vgpu.environment(gpus=2) | {loops.VARIABLE: "trio"})


async def domain_of(index):
    async with hs.open_device(f"hsa:{index}", queues=1) as device:
        return unwrap(device).engine.backend._gpu.number(Hsa.AMD_AGENT_INFO_DOMAIN)


def compare_with_hip(count, blamed):
    found = backends.availability("hsa")
    domains = [trio.run(domain_of, device.index) for device in found.devices]
    assert domains == hip_domains(), (domains, hip_domains())
    assert len(set(domains)) == count, domains
    assert count or blamed in found.reason, found.reason


@pytest.mark.parametrize(
    ("lists", "count"),
    [
        ({"HIP": "2,0"}, 2),
        ({"CUDA": "1"}, 1),
        ({"HIP": "2", "CUDA": "0,1"}, 1),
        ({"ROCR": "2,1", "HIP": "1"}, 1),
        ({"HIP": "1,1,0,7,2"}, 2),
        ({"HIP": "1, 2"}, 1),
        ({"HIP": "GPU-0000000000000003,0"}, 2),
        ({"HIP": "", "CUDA": "0"}, 0),
        ({"CUDA": ""}, 0),
        ({"CUDA": "-1"}, 0),
        ({"ROCR": ""}, 0),
    ],
    ids=str,
)
def test_the_visible_devices_are_hips(rocm, lists, count):
    variables = {f"{prefix}_VISIBLE_DEVICES": listing for prefix, listing in lists.items()}
    blamed = "{}={!r}".format(*next(iter(variables.items())))
    clean = {k: v for k, v in vgpu.environment(gpus=3).items() if "_VISIBLE_DEVICES" not in k}
    program = f"import {__name__} as tests; tests.compare_with_hip({count}, {blamed!r})"
    python(program, env=clean | variables)
