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
from tests.transfers import peer_cases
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


def on_gpus(call, **settings):
    program = f"import trio, {__name__} as tests; trio.run(tests.{call})"
    python(program, env=vgpu.environment(**settings) | {loops.VARIABLE: "trio"})


async def two_gpus():
    async with open_kit("hsa:0") as kit, open_kit("hsa:1") as other:
        await shared.test_after_takes_a_future_or_a_signal_of_another_device(kit, other)
        await peer_cases.both_ways_in_order(kit, other, "direct")
        await shared.test_a_failure_crosses_devices(kit, other)
        await trap_beside_running_work(kit, other)
        await trap_beside_running_work(other, kit)


def test_two_gpus_in_one_nursery(rocm):
    on_gpus("two_gpus", gpus=2)


async def strangers():
    async with open_kit("hsa:0") as kit, open_kit("hsa:1") as other:
        await peer_cases.kernels_on_both_sides(kit, other, "host")


def test_gpus_that_cannot_reach_each_other_copy_through_the_host(rocm):
    on_gpus("strangers", gpus=2, small_bar=True)


async def two_readers():
    """The virtual GPU faults on memory that is not mapped for it."""
    async with open_kit("hsa:0") as kit, open_kit("hsa:1") as one, open_kit("hsa:2") as two:
        source = await kit.device.upload(np.arange(1 << 19, dtype="i4"))  # a block of ROCr's own
        with peer_cases.routes() as taken:
            for reader in (one, two, one):
                target = reader.device.empty(9999, "i4")
                async with reader.device.open_stream() as stream:
                    await stream.copy(target, source[:9999])
                assert np.array_equal(await target.download(), np.arange(9999))
        assert taken == {"direct": 3 * target.nbytes, "host": 0}


def test_a_second_peer_does_not_shut_out_the_first(rocm):
    on_gpus("two_readers", gpus=3)


async def one_is_lost(side):
    async with open_kit("hsa:0") as kit, open_kit("hsa:1") as other:
        await peer_cases.a_loss_fails_the_copy(kit, other, side)


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_gpu_that_is_lost_fails_a_direct_copy_and_spares_its_peer(rocm, side):
    on_gpus(f"one_is_lost, {side!r}", gpus=2)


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
