"""A device and its process: Ctrl-C, exit, fork, threads, and a short form of the stress."""

import contextlib
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import hsastream as hs
from hsastream.native._core import lib
from hsastream.native._launch import unwrap
from tests import loops
from tests.kit import ONE, ROOT, open_kit, run_script, script_command, script_options


def test_ctrl_c_on_a_kernel_that_never_ends(backend):
    script = """
    async def main():
        async with hs.open_device(grace=0.2) as device, device.open_stream() as stream:
            gate = await (await Kit.load(device)).hold(stream)
            await gate.reached()
            print("waiting", flush=True)
            await gate.future

    trio.run(main)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(script_command(script), **pipes, **script_options(backend)) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGINT
    assert errors.endswith("KeyboardInterrupt\n")
    assert "kernel_stuck" in errors and "kernel gate" in errors


def test_ctrl_c_at_any_moment_leaves_nothing_half_published(backend):
    """A timer interrupts hundreds of times, wherever the program is."""
    script = """
    import random, signal

    async def main(total=30_000):
        async with open_kit(None) as kit:
            streams = [kit.device.open_stream() for _ in range(2)]
            counts, other = await kit.ints(total), await kit.ints(4)
            tally = kit["tally"]
            graph = kit.device.graph([kit["add"].bind(other, 0, 4, grid=1, block=4)] * 3)
            returned, numbers, interrupts = np.zeros(total, int), iter(range(total)), 0
            interrupt = signal.getsignal(signal.SIGINT)
            signal.signal(signal.SIGALRM, lambda _, frame: interrupt(signal.SIGINT, frame))
            while True:
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))
                    for number in numbers:
                        stream = streams[number // 7 % 2]
                        future = await stream.launch(tally, counts, number, **ONE)
                        returned[number] = 1
                        if number % 50 == 0:
                            await stream.fill(other[1:], 1)
                            await stream.launch(graph, after=future)
                            await future
                    await trio.sleep_forever()
                except KeyboardInterrupt:
                    interrupts += 1
                    if not numbers.__length_hint__():
                        break
            ran = await counts.download()
            for stream in streams:
                await stream.wait_idle()
            assert interrupts > 20 and (ran <= 1).all() and (ran >= returned).all()
            assert (ran - returned).sum() <= interrupts
            assert kit.device.statistics().slab_used_bytes == 0

    trio.run(main)
    """
    run_script(backend, script)


@loops.each
@pytest.mark.parametrize(
    ("ending", "status"), [("return", 0), ("raise KeyError", 1), ("sys.exit(7)", 7)]
)
@pytest.mark.parametrize("stuck", [False, True])
def test_leaving_with_work_in_flight_and_handles_in_globals(backend, ending, status, stuck):
    script = f"""
    from tests import loops

    async def main():
        global kit, stream, buffer, view, gate, future
        async with hs.open_device(grace={0.05 if stuck else 30}) as device:
            kit = await Kit.load(device)
            buffer = device.zeros(1000, np.int32, memory="host")
            view = np.asarray(buffer)
            async with loops.cancel_scope() as scope:
                async with device.open_stream() as stream:
                    gate = await kit.hold(stream)
                    for _ in range(100):
                        future = await kit.add(stream, buffer, 1)
                    if not {stuck}:
                        gate.open()
                    scope.cancel()
            {ending}

    loops.run(main)
    """
    result = run_script(backend, script, status=status)
    assert ("kernel_stuck" in result.stderr) == stuck


def test_fork(backend, monkeypatch):
    # Unlike its usual allocator, glibc's checking one may be left locked in a forked child.
    monkeypatch.delenv("MALLOC_CHECK_", raising=False)
    script = """
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)

    async def work(kit):
        async with kit.device.open_stream() as stream:
            out = await kit.ints()
            await kit.store(stream, out, 5)
        assert await out.download() == [5]

    async def alone():
        async with open_kit(None) as kit:
            await work(kit)

    async def refused(call):
        try:
            result = call()
            await result
        except RuntimeError as error:
            return "spawn" in str(error)

    async def forking():
        async with open_kit(None) as kit, kit.device.open_stream() as stream:
            out = await kit.ints()
            future = await kit.store(stream, out, 1)
            if os.fork() == 0:
                calls = [lambda: kit.store(stream, out, 2), lambda: kit.ints(), out.download]
                calls += [future.wait, lambda: stream.fill(out, 3), kit.device.open_stream]
                os._exit(0 if all([await refused(call) for call in calls]) else 1)
            assert os.wait()[1] == 0
            assert await out.download() == [1]
            await work(kit)

    if os.fork() == 0:
        trio.run(alone)
        os._exit(0)
    assert os.wait()[1] == 0
    trio.run(forking)
    """
    run_script(backend, script)


async def test_another_thread_is_refused(kit):
    device, out = kit.device, await kit.ints()
    async with device.open_stream() as stream:
        bound, signal = kit["tally"].bind(out, 0, **ONE), device.signal(1)
        await stream.run(bound)
        future = await stream.run(bound)  # and now the fast path is open
        for call in [
            lambda: stream.launch_nowait(bound),
            lambda: stream.launch_nowait(bound, after=[future]),
            lambda: stream.launch_nowait(kit["tally"], out, 0, **ONE),
            lambda: trio.run(lambda: stream.launch(kit["tally"], out, 0, **ONE)),
            lambda: trio.run(future.wait),
            lambda: trio.run(out.download),
            lambda: device.empty(1, np.int32),
            lambda: signal.set(0),
            future.done,
            device.statistics,
        ]:
            with pytest.raises(RuntimeError, match="the thread that opened it"):
                await trio.to_thread.run_sync(call)
    assert await out.download() == [2]


async def test_another_thread_is_refused_even_as_the_device_closes(backend):
    inside, closed = threading.Event(), threading.Event()

    class Slow(tuple):
        def __len__(self):
            inside.set()
            closed.wait()
            return 2

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as finally_:
        finally_.callback(closed.set)
        async with hs.open_device(backend) as device:
            kernel = (await device.compile('extern "C" __global__ void k(int2 pair) {}'))["k"]
            stream = device.open_stream()
            for _ in range(2):
                await stream.run(kernel, (1, 2), **ONE)
            stray = pool.submit(stream.launch_nowait, kernel, Slow((1, 2)), **ONE)
            assert inside.wait(20)
    with pytest.raises(RuntimeError, match="the thread that opened it"):
        stray.result()


@contextlib.contextmanager
def waiting_for_the_gil(action):
    """Another thread does `action`, but only once this one lets go of its own accord."""
    may_run, interval = threading.Event(), sys.getswitchinterval()
    rival = threading.Thread(target=lambda: may_run.wait() and action())
    sys.setswitchinterval(100)
    try:
        rival.start()
        may_run.set()
        yield
    finally:
        sys.setswitchinterval(interval)
        rival.join()


async def test_a_launch_keeps_the_gil(kit):
    """Getting it back from a busy thread takes milliseconds."""
    out, turns = await kit.ints(), []
    async with kit.device.open_stream() as stream:
        for _ in range(2):
            await stream.run(kit["tally"], out, 0, **ONE)
        with waiting_for_the_gil(lambda: turns.append(1)):
            for _ in range(900):
                stream.launch_nowait(kit["tally"], out, 0, **ONE)
            assert not turns


async def test_a_spinning_wait_lets_other_threads_run(kit):
    async with kit.device.open_stream() as stream:
        gate = await kit.hold(stream)
        await gate.reached()
        with waiting_for_the_gil(gate.open):
            task = unwrap(gate.future)
            assert lib.hs_spin(task.queue.ring, task.position, 10 * 10**9)


async def test_use_after_close_is_refused(backend):
    async with open_kit(backend) as kit:
        device, stream, signal = kit.device, kit.device.open_stream(), kit.device.signal(1)
        out, host = await kit.ints(), device.empty(1, np.int32, memory="host")
        future = await stream.run(kit["tally"], out, 0, **ONE)
    await future
    for call in [
        lambda: stream.launch(kit["tally"], out, 0, **ONE),
        lambda: stream.fill(out, 1),
        lambda: device.upload([1]),
        lambda: device.compile(""),
        lambda: kit["store"].bind(out, 1, 1, **ONE),
        lambda: kit.module.variable("x", np.int32),
        lambda: np.asarray(host),
        lambda: np.from_dlpack(host),
        out.download,
        signal.wait,
        device.open_stream,
    ]:
        with pytest.raises(trio.ClosedResourceError, match="closed"):
            await call()


async def test_running_out_of_memory_is_survived(kit):
    device, hoard = kit.device, []
    for memory in ("device", "host"):
        with pytest.raises(hs.OutOfMemory):
            hoard.append(device.empty(1 << 46, np.uint8, memory))
    with pytest.raises(hs.OutOfMemory):
        await device.upload(np.broadcast_to(np.uint8(0), 1 << 46))
    async with device.open_stream() as stream:
        await kit.store(stream, out := await kit.ints(), 3)
    assert await out.download() == [3]


@loops.each
@pytest.mark.parametrize("cores", [[], ["--one-core"]], ids=["all cores", "one core"])
def test_a_short_stress(backend, cores):
    sizes = ["--launches=30000", "--tasks=100", "--opens=20"]
    command = [sys.executable, "-m", "tests.stress", f"--device={backend}", *sizes, *cores]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=110)
    assert result.returncode == 0, result.stderr
    assert "each ran once" in result.stdout


def test_ctrl_c_while_the_device_opens(backend):
    script = """
    import signal, threading
    from hsastream.runtime import lifetime

    def interrupted(*arguments, real=lifetime.Engine):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return real(*arguments)

    async def main():
        async with hs.open_device():
            await trio.sleep_forever()

    lifetime.Engine = interrupted
    trio.run(main)
    """
    assert run_script(backend, script, status=-signal.SIGINT).stderr.endswith("KeyboardInterrupt\n")
