"""Promise 3: cancelled work that outlasts `grace` never touches a tensor unannounced."""

import threading
from functools import partial

import pytest
import structlog

import hsastream as hs
from tests import loops
from tests.interop.cancelling import cancel_when
from tests.kit import ONE, open_kit, run_script, until

torch = pytest.importorskip("torch")

SOURCE = """
#include <cooperative_groups.h>
#define ENDLESS(name, step) \\
    __global__ void name(volatile int* x) { for (x[1] = 1; !x[0];) { step; } x[2] = 5; }
ENDLESS(spin, )
ENDLESS(nap, __nanosleep(100000))
ENDLESS(compute, x[3] = 1000 * sinf(x[3] + 1))
ENDLESS(meet, __syncthreads())
ENDLESS(meet_all, cooperative_groups::this_grid().sync())
ENDLESS(talk, printf("."))
"""


@loops.each
@pytest.mark.parametrize(
    ("name", "grid", "block"),
    [
        *[(name, 1, 1) for name in ("spin", "nap", "compute", "talk")],
        *[("spin", 64, 1), ("meet", 2, 8), ("meet_all", 2, 2)],
    ],
)
async def test_a_kernel_is_stopped_and_its_stream_says_so_once(name, grid, block):
    async with open_kit("cpu", grace=0.01) as kit:
        endless, x = (await kit.device.compile(SOURCE))[name], torch.zeros(4, dtype=torch.int32)
        async with kit.device.open_stream("s", on_print=lambda _: None) as stream:
            launch = partial(stream.launch, endless, x, grid=grid, block=block)
            with structlog.testing.capture_logs() as events:
                await cancel_when(lambda: x[1], launch)
            x[0] = 1
            with pytest.raises(hs.Discarded, match="was cancelled, and stopped"):
                await stream.wait_idle()
            assert x[2] == 0
            await stream.run(endless, x, grid=grid, block=block)
            assert x[2] == 5
    assert [event["work"] for event in events] == [f"kernel {name} on <Stream s>"]


@loops.each
async def test_a_stopped_kernel_spoils_its_output_and_no_other_stream():
    async with open_kit("cpu", grace=0.01) as kit, kit.device.open_stream() as other:
        x, out, gate = torch.ones(1, dtype=torch.int32), await kit.ints(), kit.gate()
        held = await kit.hold(other)

        async def read():
            async with kit.device.open_stream() as stream:
                await stream.launch(kit["read_behind_gate"], x, out, gate.flags, **ONE)

        await cancel_when(lambda: gate._view[1], read)
        with pytest.raises(hs.Discarded, match="stopped"):
            await out.download()
        held.open()
        await held.future


@loops.each
@pytest.mark.parametrize("held_by", ["its own kernel", "an earlier kernel"])
async def test_the_rest_of_a_graph_never_runs(held_by):
    async with open_kit("cpu", grace=0.01) as kit, kit.device.open_stream() as stream:
        x, gate, own = torch.zeros(1, dtype=torch.int32), kit.gate(), held_by == "its own kernel"
        write = kit.device.external(lambda _: x.fill_(5), writes=[x])
        if own:
            first = kit["read_behind_gate"].bind(x, await kit.ints(), gate.flags, **ONE)
        else:
            first = kit["nothing"].bind(**ONE)
            await gate.hold(stream)
        launch = partial(stream.launch, kit.device.graph([first, write]))
        await cancel_when(lambda: gate._view[1] and stream.statistics().backlog, launch)
        gate.open()
        if not own:
            await gate.future
        with pytest.raises(hs.Discarded, match="was cancelled"):
            await stream.wait_idle()
    assert x.tolist() == [0]


@loops.each
async def test_what_cannot_be_stopped_raises_through_the_deadline():
    async with open_kit("cpu", grace=0.01) as kit, kit.device.open_stream() as stream:
        x, reached, go, scopes = torch.zeros(1), threading.Event(), threading.Event(), []

        def write(_):
            reached.set()
            go.wait()
            x.fill_(5)

        async def cancel():
            await until(reached.is_set)
            scopes[0].cancel()

        async with loops.task_group() as group:
            group.start_soon(cancel)
            with pytest.raises(hs.StillRunning, match="still uses a tensor"):
                async with loops.cancel_scope() as scope:
                    scopes.append(scope)
                    await stream.launch(kit.device.external(write, writes=[x]))
        go.set()
        await stream.wait_idle()
        assert x.tolist() == [5]


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.parametrize("work", ["kernel", "call"])
def test_ctrl_c_stays_itself_whether_or_not_the_work_can_be_stopped(monkeypatch, loop, work):
    script = f"""
    import signal, threading, time, torch
    from tests import loops

    flags = torch.zeros(2, dtype=torch.int32)

    def interrupt():
        while not flags[1]:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    def hang(_):
        flags[1] = 1
        threading.Event().wait()

    async def main():
        async with open_kit(None, grace=0.01) as kit:
            kernel = kit["gate"].bind(flags, **ONE)
            call = kit.device.external(hang, writes=[flags])
            threading.Thread(target=interrupt).start()
            await kit.device.open_stream().launch({work})

    try:
        loops.run(main)
    except KeyboardInterrupt:
        print("interrupted")
    """
    monkeypatch.setenv(loops.VARIABLE, loop)
    assert run_script("cpu", script).stdout == "interrupted\n"
