"""Promise 10: printf and host calls."""

import contextlib
import io

import anyio
import numpy as np
import pytest

import hsastream as hs
from hsastream.backends.base import Rpc
from hsastream.native._launch import unwrap
from tests import loops
from tests.kit import ONE, SOURCE, open_kit, run_script

pytestmark = pytest.mark.loops("trio", "asyncio")

TALKERS = r"""
#include <hsastream/rpc.h>
KERNEL numbered(int tag) { printf("%d %d\n", tag, INDEX); }
KERNEL flood(int lines) { for (int i = 0; i < lines; i++) printf("%d %d\n", INDEX, i); }
__device__ __noinline__ void greet(const char* who) { printf("hello %s, 100%%\n", who); }
KERNEL forms(long long big, float real) {
    printf("no arguments\n");
    printf("%c", 'x');
    printf("%lld %5.2f|%-6s|%.3s %*d %#x %hhd %e é\n", big, real, "hi", "a longer string",
           4, -7, 255u, (signed char)-3, 1e-300);
    greet("world");
}
KERNEL print_then_wait(volatile int* flags) {
    printf("waiting\n");
    while (!flags[0]) PAUSE();
}
KERNEL call(long long* out) {
    out[0] = hs_call(7);
    out[1] = hs_call(7, -1, 1ll << 40, 3, 4u, (short)5, 6);
}
KERNEL call_each(long long* out, int opcode) { out[INDEX] = hs_call(opcode, INDEX); }
"""


@pytest.fixture
async def talkers(device):
    return await device.compile(SOURCE + TALKERS)


async def test_messages_carry_their_text_stream_and_kernel(device, talkers):
    messages = []
    async with device.open_stream(on_print=messages.append) as stream:
        await stream.run(talkers["forms"], -(2**40), 2.5, **ONE)
        assert [message.text for message in messages] == [
            "no arguments\n",
            "x",
            "-1099511627776  2.50|hi    |a l   -7 0xff -3 1.000000e-300 é\n",
            "hello world, 100%\n",
        ]
    assert {message[1:] for message in messages} == {(stream, talkers["forms"], False)}


async def test_a_kernel_that_does_not_print_is_left_alone(talkers):
    assert unwrap(talkers["saxpy"]).entry.rpc == Rpc.NONE


@pytest.mark.parametrize("queues", [1, 2])
async def test_every_line_reaches_its_own_streams_slow_hook_first(backend, queues):
    async def worker(module, tag):
        lines = []

        async def slow(message):
            await anyio.sleep(0.001 if len(lines) % 200 == 0 else 0)
            lines.append(message.text)

        async with module.device.open_stream(on_print=slow) as stream:
            await stream.run(module["numbered"], tag, grid=100, block=64)
            assert sorted(lines) == sorted(f"{tag} {index}\n" for index in range(6400))

    async with hs.open_device(backend, queues=queues) as device, anyio.create_task_group() as tasks:
        module = await device.compile(SOURCE + TALKERS)
        for tag in (1, 2):
            tasks.start_soon(worker, module, tag)


async def test_a_stalled_hook_stalls_only_its_own_kernel(kit, talkers):
    go, count, others = anyio.Event(), 0, []

    async def stalled(message):
        nonlocal count
        await go.wait()
        count += 1

    device, out = kit.device, await kit.ints()
    async with device.open_stream(on_print=stalled) as one:
        flooding = await one.launch(talkers["flood"], 400, grid=1, block=64)
        await kit.store(one, out, 1)
        async with device.open_stream(on_print=others.append) as two:
            await two.run(talkers["numbered"], 0, **ONE)
        while not unwrap(one).hooks.behind():
            await anyio.sleep(0.001)
        await anyio.sleep(0.05)
        assert (len(others), flooding.done(), one.statistics().in_flight) == (1, False, 1)
        go.set()
    assert (count, await out.download()) == (400 * 64, [1])


async def test_output_arrives_while_the_kernel_runs(kit, talkers):
    gate = kit.gate()
    async with kit.device.open_stream(on_print=lambda message: gate.open()) as stream:
        await stream.run(talkers["print_then_wait"], gate.flags, **ONE)


async def test_without_a_hook_text_goes_to_sys_stdout(kit, talkers):
    async with kit.device.open_stream() as stream:
        with contextlib.redirect_stdout(io.StringIO()) as captured:
            for tag in range(50):
                await stream.launch(talkers["numbered"].bind(tag, **ONE))
            await stream.launch(talkers["numbered"], 0, grid=0, block=1)
            await stream.run(kit["nothing"], **ONE)
    assert captured.getvalue() == "".join(f"{tag} 0\n" for tag in range(50))


async def test_kernels_are_served_with_nobody_awaiting_and_while_a_launch_waits(kit, talkers):
    lines, enough = [], anyio.Event()

    def hook(message):
        lines.append(message.text)
        if len(lines) == 64 * 300:
            enough.set()

    async with kit.device.open_stream(on_print=hook) as stream:
        await stream.launch(talkers["flood"], 300, grid=1, block=64)
        await enough.wait()
        await stream.launch(talkers["flood"], 300, grid=1, block=64)
        for _ in range(3000):
            await stream.launch(kit["nothing"], **ONE)
    assert len(lines) == 2 * 64 * 300


@pytest.mark.parametrize("awaited", [True, False])
async def test_a_hook_that_raises_fails_its_launch(kit, talkers, awaited):
    seen, out = [], await kit.ints()

    def hook(message):
        seen.append(message)
        raise KeyError(len(seen))

    with contextlib.nullcontext() if awaited else pytest.raises(KeyError, match=r"^1$"):
        async with kit.device.open_stream(on_print=hook) as stream:
            await stream.launch(talkers["numbered"], 0, grid=2, block=64)
            dependent = await kit.add(stream, out, 1)
            if awaited:
                with pytest.raises(KeyError, match=r"^1$"):
                    await dependent
                await kit.store(stream, hs.output(out), 10)
    assert len(seen) == 128
    with contextlib.nullcontext() if awaited else pytest.raises(KeyError, match=r"^1$"):
        assert await out.download() == [10]


async def test_a_hook_that_waits_for_the_device_gets_an_error(kit, talkers):
    buffer = await kit.ints()

    async def in_a_child_task(message):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(message.stream.wait_idle)

    async def for_its_own_launch(message):
        await future

    for hook in (lambda _: buffer.download(), for_its_own_launch, in_a_child_task):
        async with kit.device.open_stream(on_print=hook) as stream:
            future = await stream.launch(talkers["numbered"], 0, **ONE)
            with pytest.raises((RuntimeError, ExceptionGroup)) as caught:
                await future
            assert "cannot wait for this device" in repr(caught.value)


async def test_handlers_answer_host_calls(device, talkers):
    calls, out = [], device.zeros(2, np.int64)

    def handler(*words):
        calls.append(words)
        return -sum(words) if words else None

    async with device.open_stream(handlers={7: handler}) as stream:
        await stream.run(talkers["call"], out, **ONE)
    assert calls == [(), (-1, 2**40, 3, 4, 5, 6)]
    assert list(await out.download()) == [0, -(2**40) - 17]


async def test_an_async_handler_lets_a_kernel_await_a_channel(device, talkers):
    send, receive = anyio.create_memory_object_stream(0)
    out = device.zeros(200, np.int64)

    async def next_item(index):
        return 1000 * await receive.receive() + index

    async with send, receive, device.open_stream(handlers={1: next_item}) as stream:
        future = await stream.launch(talkers["call_each"], out, 1, grid=2, block=100)
        for item in range(200):
            assert not future.done()
            await send.send(item)
    items, indices = np.divmod(await out.download(), 1000)
    assert sorted(items) == list(indices) == list(range(200))


@pytest.mark.parametrize(
    ("handlers", "error", "message"),
    [
        ({}, hs.KernelFault, r"call_each.*hs_call\(9\) has no handler"),
        ({9: lambda index: 1 / 0}, ZeroDivisionError, None),
        ({9: lambda index: 1.5}, hs.ArgumentError, "64-bit integer"),
    ],
)
async def test_a_call_that_cannot_be_answered_fails_the_launch(
    kit, talkers, handlers, error, message
):
    out, after = (kit.device.zeros(n, t, "host") for n, t in [(3, np.int64), (1, np.int32)])
    async with kit.device.open_stream(handlers=handlers) as stream:
        await stream.launch(talkers["call_each"], out, 9, grid=1, block=3)
        with pytest.raises(error, match=message):
            await (await kit.store(stream, after, 1))
    assert (list(np.asarray(out)), np.asarray(after)) == ([-1] * 3, [0])


@loops.each
async def test_a_cancelled_stream_stops_its_hooks_but_its_kernels_are_answered(backend, capsys):
    hooked, cancelled = [], []

    async def forever(what):
        hooked.append(what)
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.append(what)

    async with loops.cancel_scope() as scope:
        async with open_kit(backend, grace=60) as kit:
            module = await kit.device.compile(SOURCE + TALKERS)
            out = kit.device.zeros(2, np.int64, memory="host")
            view = np.asarray(out)
            async with (
                kit.device.open_stream(on_print=forever) as one,
                kit.device.open_stream(handlers={9: forever}) as two,
            ):
                await one.launch(module["flood"], 400, grid=1, block=64)
                calling = await two.launch(module["call_each"], out, 9, grid=1, block=1)
                while len(hooked) < 2:
                    await anyio.sleep(0.001)
                scope.cancel()
    assert (len(hooked), len(cancelled), view[0]) == (2, 2, -1)
    assert capsys.readouterr().out.count("\n") == 400 * 64 - 1
    with pytest.raises(hs.Discarded):
        await calling


async def test_bad_hooks_are_refused(device):
    for options in ({"on_print": 1}, {"handlers": [print]}, {"handlers": {-1: print}}):
        with pytest.raises(hs.ArgumentError, match=next(iter(options))):
            device.open_stream(**options)


def test_memory_stays_bounded_under_a_flood(backend):
    """`benchmarks/rpc.py --flood` goes on to ten million lines."""
    lines = 1000 if backend == "hsa" else 8000
    script = f"""
    import resource
    from tests.runtime.test_rpc import SOURCE, TALKERS

    async def main():
        async with hs.open_device() as device:
            flood, peaks = (await device.compile(SOURCE + TALKERS))["flood"], []
            async with device.open_stream(on_print=lambda message: None) as stream:
                for lines in (200, {lines}):
                    await stream.run(flood, lines, grid=2, block=64)
                    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert peaks[1] - peaks[0] < 10_000, peaks

    trio.run(main)
    """
    run_script(backend, script)


async def test_a_hook_may_launch(kit, talkers):
    count = await kit.ints()
    async with kit.device.open_stream() as other:

        def hook(message):
            return other.launch_nowait(kit["tally"], count, 0, **ONE)

        async with kit.device.open_stream(on_print=hook) as stream:
            await stream.launch(talkers["numbered"], 0, grid=1, block=5)
    assert await count.download() == [5]


async def test_a_broken_stdout_is_one_error(kit, talkers):
    (closed := io.StringIO()).close()
    with contextlib.redirect_stdout(closed), pytest.raises(ValueError, match="closed file"):
        async with kit.device.open_stream() as stream:
            gate = await kit.hold(stream)
            for tag in range(50):
                await stream.launch(talkers["numbered"], tag, **ONE)
            gate.open()


async def test_a_long_message_arrives_whole_or_fails_its_launch(device, backend):
    module = await device.compile('__global__ void say(const char* text) { printf("%s", text); }')
    messages = []

    async def say(length):
        text = await device.upload(np.frombuffer(b"x" * length + bytes(1), np.int8))
        async with device.open_stream(on_print=messages.append) as stream:
            await stream.run(module["say"], text, **ONE)
        assert messages.pop().text == "x" * length

    await say(1000 if backend == "hsa" else 65_000)
    if backend != "hsa":  # whose limit is 1 MiB
        with pytest.raises(hs.KernelFault, match="printf was cut at 65,536 bytes"):
            await say(70_000)
        assert len(messages[0].text) > 65_000
