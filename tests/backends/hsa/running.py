"""Runs kernels that use RPC through the public interface, in a process on a virtual GPU."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import anyio
import pytest

import hsastream as hs
from tests import loops, vgpu
from tests.backends.hsa.harness import python


def on_gpu(arch: str, queues: int = 2, **builders: Callable[[], bytes]) -> Callable:
    """A test for each builder, which passes the body a device and the module that was built."""

    def decorate(body: Callable) -> Callable:
        async def main() -> None:
            async with hs.open_device("hsa", queues=queues) as device:
                await body(device, await device.load(sys.argv[1]))

        @pytest.mark.parametrize("variant", builders)
        def test(variant: str, rocm: Path, tmp_path: Path) -> None:
            (binary := tmp_path / "kernels.co").write_bytes(builders[variant]())
            program = f"import {body.__module__} as tests; tests.{body.__name__}.body()"
            python(program, binary, env=vgpu.environment(arch=arch))

        test.body = lambda: loops.run(main)
        return test

    return decorate


def with_binaries(
    arch: str = "gfx90a", *, small_bar: bool = False, **builders: Callable[[], bytes]
) -> Callable:
    """One test in one process. The body gets every binary by its keyword, and opens the device."""

    def decorate(body: Callable) -> Callable:
        async def main() -> None:
            await body(**{name: Path(sys.argv[1], name).read_bytes() for name in builders})

        def test(rocm: Path, tmp_path: Path) -> None:
            for name, build in builders.items():
                (tmp_path / name).write_bytes(build())
            program = f"import {body.__module__} as tests; tests.{body.__name__}.body()"
            python(program, tmp_path, env=vgpu.environment(arch=arch, small_bar=small_bar))

        test.body = lambda: loops.run(main)
        return test

    return decorate


async def run(device, kernel, *args, grid=1, block=1, shared=0, fault=None, **options) -> list[str]:
    """What one launch printed, with "!" before stderr's. It must fail with a match of `fault`."""
    lines = []

    async def launch() -> None:
        def hear(message: hs.Message) -> None:
            lines.append("!" * message.stderr + message.text)

        async with device.open_stream(on_print=hear, **options) as stream:
            await stream.run(kernel, *args, grid=grid, block=block, shared=shared)

    if fault is None:
        await launch()
    else:
        with pytest.raises(hs.KernelFault, match=fault):
            await launch()
    return lines


async def side_by_side(device, kernel, expected: Callable[[int], list[str]], **geometry) -> None:
    """Several streams launch `kernel(tag)` at once, and each must hear only its own."""

    async def rpc(tag: int) -> None:
        for _ in range(3):
            assert sorted(await run(device, kernel, tag, **geometry)) == sorted(expected(tag))

    async with anyio.create_task_group() as nursery:
        for tag in range(7):
            nursery.start_soon(rpc, tag)


def switches(thread_name: str) -> int:
    """How often our threads of this name have gone to sleep."""
    statuses = [path.read_text() for path in Path("/proc/self/task").glob("*/status")]
    ours = [text for text in statuses if text.startswith(f"Name:\t{thread_name}\n")]
    assert ours
    return sum(int(text.split("\nvoluntary_ctxt_switches:")[1].split()[0]) for text in ours)


def falls_asleep(thread_name: str) -> bool:
    for _ in range(50):
        before = switches(thread_name)
        time.sleep(0.05)
        if switches(thread_name) == before:
            return True
    return False
