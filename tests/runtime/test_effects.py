"""What a device does to its process ends with it: see "Effects on the process" in the manual."""

import pytest

from tests.kit import run_script

STATE = """
    import ctypes, resource, signal, time
    from pathlib import Path
    from tests.kit import thread_names

    libc = ctypes.CDLL(None)
    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (hard, hard))

    def handler(number):
        action = (ctypes.c_size_t * 32)()
        libc.sigaction(number, None, action)
        return action[0]

    def environment():
        entries = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ")
        return sorted(iter(iter(entries).__next__, None))

    def settings():
        return {
            "environment": environment(),
            "limits": Path("/proc/self/limits").read_text(),
            "handlers": [handler(number) for number in signal.valid_signals()],
            "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
            "cores": os.sched_getaffinity(0),
            "niceness": os.nice(0),
        }

    def changed(before):
        return [name for name, value in settings().items() if value != before[name]]

    def our_threads():
        return [name for name in thread_names() if name.startswith(("hs-", "hsastream"))]
"""


def test_listing_and_closing_leave_the_process_as_it_was(backend):
    script = """
    async def use():
        async with open_kit(None) as kit, kit.device.open_stream() as stream:
            await kit.add(stream, out := await kit.ints(), 1)
            assert await out.download() == [1]
            assert our_threads()

    async def main():
        before = settings()
        hs.devices()
        assert not changed(before) and not our_threads(), changed(before)
        await use()
        descriptors = len(os.listdir("/proc/self/fd"))  # with those of the vendor's runtime
        await use()
        assert not changed(before), changed(before)
        assert len(os.listdir("/proc/self/fd")) <= descriptors

    trio.run(main)
    while our_threads():  # idle workers leave by themselves
        time.sleep(0.01)
    """
    run_script(backend, STATE + script)


@pytest.mark.parametrize("backend", ["hsa"], indirect=True)
def test_settings_are_restored_though_a_kernel_is_stuck(backend):
    script = """
    async def main():
        before = settings()
        async with hs.open_device(grace=0) as device:
            with trio.CancelScope() as scope:
                async with device.open_stream() as stream:
                    await (await (await Kit.load(device)).hold(stream)).reached()
                    scope.cancel()
        assert not changed(before), changed(before)

    trio.run(main)
    """
    assert "kernel_stuck" in run_script(backend, STATE + script).stderr
