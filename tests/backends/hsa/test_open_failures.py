"""Opening and using a device while the driver fails or runs short."""

import json
import subprocess
import sys

import pytest

from tests import toolchain, vgpu
from tests.backends.hsa import open_failures
from tests.kit import run_script


@pytest.fixture(scope="module")
def outcomes(rocm, tmp_path_factory):
    """An open with no failure, then one for each driver call that an open makes."""
    path = tmp_path_factory.mktemp("open") / "mark.co"
    path.write_bytes(toolchain.hiprtc(open_failures.SOURCE))
    command = [sys.executable, "-m", "tests.backends.hsa.open_failures", path]
    options = {"cwd": toolchain.ROOT, "capture_output": True, "text": True, "timeout": 110}
    result = subprocess.run(command, env=vgpu.environment(), **options)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_each_failure_gives_a_clear_error_or_a_working_device(outcomes):
    # When hsa_init crashes, or claims success after a failure, its caller can do nothing.
    assert not [o for o in outcomes if o["status"] and not o.get("hidden_by_rocr")]
    assert not [o for o in outcomes if o["status"] > 0]
    refused = [o for o in outcomes if "error" in o]
    assert {"OPEN_KFD", "MAP_MEMORY_TO_GPU", "CREATE_QUEUE"} <= {o["call"] for o in refused}
    for outcome in refused:
        assert any(cause in outcome["error"] for cause in ("/dev/kfd", "HSA_STATUS", "no GPU"))


def test_no_failure_leaks_a_thread_or_a_descriptor(outcomes):
    healthy, *others = (outcome for outcome in outcomes if not outcome["status"])
    assert healthy["nth"] == 0 and others
    for kind in ("threads", "descriptors"):
        assert not [outcome for outcome in others if outcome[kind] > healthy[kind]]


def test_the_device_opens_again_after_a_queue_was_refused(outcomes):
    retries = [o["reopens"] for o in outcomes if o.get("call") == "CREATE_QUEUE" and "error" in o]
    assert retries and all(retries)


def test_streams_work_on_the_queues_that_are_left(rocm):
    script = """
        from tests.kit import thread_names
        from tests.vgpu import control

        def queues():
            return thread_names().count("vgpu-aql")

        async def count(kit, gates, out):
            async with kit.device.open_stream() as stream:
                gates.append(await kit.hold(stream))
                for _ in range(5):
                    await kit.add(stream, out, 1)

        async def main():
            async with open_kit("hsa", queues=8) as kit:
                outs, gates = [await kit.ints() for _ in range(6)], []
                control.limit(queues=(limit := queues() + 1))
                async with trio.open_nursery() as nursery:
                    for out in outs:
                        nursery.start_soon(count, kit, gates, out)
                    while len(gates) < len(outs):
                        await trio.sleep(0.001)
                    assert queues() == limit
                    for gate in gates:
                        gate.open()
                print([int((await out.download())[0]) for out in outs])

        trio.run(main)
    """
    result = run_script("hsa", script, env=vgpu.environment())
    assert result.stdout.endswith("[5, 5, 5, 5, 5, 5]\n")
    assert "out_of_queues" in result.stdout + result.stderr


def test_a_shortage_of_memory_is_an_error_that_passes(rocm):
    script = """
        import pytest
        from hsastream.backends import hsa
        from tests.vgpu import control

        async def main():
            hsa.discover()
            control.limit(memory=0)
            with pytest.raises(hs.Error, match="OUT_OF_RESOURCES"):
                async with hs.open_device("hsa"):
                    pass
            control.limit(memory=256 << 20)
            async with open_kit("hsa") as kit, kit.device.open_stream() as stream:
                with pytest.raises(hs.OutOfMemory):
                    kit.device.empty(256 << 20, np.uint8)
                await kit.store(stream, out := await kit.ints(), 7)
                print(await out.download())

        trio.run(main)
    """
    assert run_script("hsa", script, env=vgpu.environment()).stdout == "[7]\n"
