"""Perfetto nests a mark under a slice only if it comes before the slice's end."""

from tests.debug.test_timeline import load
from tests.kit import ONE, SOURCE
from tests.runtime.test_rpc import TALKERS


async def test_a_print_that_is_heard_late_stays_inside_its_kernel(device, tmp_path):
    say = (await device.compile(SOURCE + TALKERS))["numbered"]
    with device.trace(tmp_path / "run.json"):
        async with device.open_stream(on_print=id) as stream:
            for number in range(20):
                await stream.launch(say, number, **ONE)
    trace = load(tmp_path / "run.json")
    assert len(trace["i"]) == 20
    for span, mark in zip(trace["X"], trace["i"], strict=True):
        assert 0 <= round((mark["ts"] - span["ts"]) * 1e3) < round(span["dur"] * 1e3)
