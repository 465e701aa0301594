"""Promises 1 and 6: an exception from a signal handler never splits publishing from recording."""

import itertools
import sys

import numpy as np
import pytest
import trio

import hsastream as hs
from tests.kit import ONE, run_script


class Alarm(Exception):
    pass


def interrupt_at(moment):
    """Python runs signal handlers as a function starts, and as a call into C returns."""
    moments = itertools.count()

    def profile(frame, event, _):
        ours = frame.f_globals.get("__name__", "").startswith("hsastream.")
        if ours and event in ("call", "c_return") and next(moments) == moment:
            raise Alarm

    sys.setprofile(profile)


@pytest.mark.parametrize("call", ["launch", "launch_nowait", "done"])
@pytest.mark.parametrize("form", ["plain", "slice", "signal", "after", "held", "other stream"])
async def test_an_exception_at_each_moment_of_a_call(surviving, call, form):
    async with hs.open_device(surviving) as device:
        add = (await device.compile("__global__ void add(int* x) { *x += 1; }"))["add"]
        for moment in itertools.count():
            with trio.fail_after(20):
                if not await interrupted(device, add, call, form, moment):
                    break
        assert moment > 0
        assert (device.statistics().in_flight, device.statistics().backlog) == (0, 0)


async def interrupted(device, add, call, form, moment):
    """The launch runs wholly or not at all, and what follows it is ordered after it."""
    x = await device.upload(np.zeros(2, np.int32))
    go, counted, raised = device.signal(int(form == "held")), device.signal(1), False
    async with device.open_stream() as one, device.open_stream() as two:
        first = await (one if form in ("plain", "slice") else two).launch(add, x, **ONE)
        options = {"signal": {"signal": counted}, "after": {"after": first}, "held": {"after": go}}
        args, options = (add, x[:1] if form == "slice" else x), ONE | options.get(form, {})
        future = one.launch_nowait(*args, **options) if call == "done" else None
        try:
            interrupt_at(moment)
            if call == "launch":
                await one.launch(*args, **options)
            elif call == "launch_nowait":
                one.launch_nowait(*args, **options)
            else:
                go.set(0)
                future.done()
        except Alarm:
            raised = True
        finally:
            sys.setprofile(None)
        go.set(0)
        await two.launch(add, x, **ONE)
        seen = (await x.download())[0]
    assert seen == (await x.download())[0], moment
    assert seen == 3 or (seen == 2 and raised and call != "done"), moment
    assert form != "signal" or counted.value == 3 - seen, moment
    return raised


def test_a_real_alarm_that_keeps_raising(backend):
    script = """
    import random, signal

    class Alarm(Exception):
        pass

    def ring(number, frame):
        if armed and frame.f_globals["__name__"].startswith("hsastream."):
            raise Alarm

    async def main():
        global armed
        chance, total, accepted = random.Random(0), 4000, []
        async with open_kit(None) as kit:
            counts, done, tally = await kit.ints(total), kit.device.signal(total), kit["tally"]
            async with kit.device.open_stream() as one, kit.device.open_stream() as two:
                signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
                for index in range(total):
                    stream = one if chance.random() < 0.8 else two
                    try:
                        armed = True
                        future = stream.launch_nowait(tally, counts, index, **ONE, signal=done)
                        accepted.append(index)
                        future.done()
                    except (Alarm, hs.WouldBlock):
                        pass
                    armed = False
                    if index % 200 == 0:
                        await stream.wait_idle()
                signal.setitimer(signal.ITIMER_REAL, 0)
                ran = await counts.download()
            assert np.array_equal(ran, await counts.download())
            assert len(accepted) < total and ran[accepted].all() and ran.max() == 1
            assert done.value == total - ran.sum(), (done.value, total - ran.sum())

    armed = False
    signal.signal(signal.SIGALRM, ring)
    trio.run(main)
    """
    run_script(backend, script)
