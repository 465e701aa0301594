"""The priority that the driver is given for each ring's queue."""

import json

from hsastream.backends.base import Priority
from tests import vgpu
from tests.backends.hsa.harness import Gpu, python

MARK = 0x5A5A5A5A  # tells these launches from ROCr's own in the record


def trap_on_each():
    with Gpu() as gpu:
        for priority in Priority:
            ring, log = gpu.ring(priority=priority), gpu.host(3)
            ring.launch("append", log, MARK)
            failed, last = ring.launch("trap"), ring.launch("append", log, MARK)
            gpu.sleep_until(ring.halted)
            ring.cancel(failed)
            ring.consumer.restart()
            ring.wait(last)


def test_a_queue_has_its_ring_s_priority_and_so_does_its_replacement(kernels, tmp_path):
    record = tmp_path / "record"
    program = f"import {__name__} as tests; tests.trap_on_each()"
    python(program, kernels, env=vgpu.environment(record=record))
    dispatches = map(json.loads, record.read_text().splitlines())
    given = [each["priority"] for each in dispatches if f"{MARK:x}" in each["kernarg"]]
    assert given[::2] == given[1::2]
    low, normal, high, own = given[::2]
    assert low < normal < high == own
