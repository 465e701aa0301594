"""Variants for the direct call. The calling thread makes them, so nothing here suspends."""

import threading
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import trio

from hsastream.args.catalogue import Catalogue
from hsastream.direct.gpu import Gpu
from hsastream.direct.places import HOST, current_gpu, place_of
from hsastream.direct.sources import bare_gpu
from hsastream.errors import ArgumentError
from hsastream.triton_support.arguments import is_nested, members
from hsastream.triton_support.compiled import Compiled, Slot
from hsastream.triton_support.source import Source
from hsastream.triton_support.variants import Compilers, Variant, Variants

T = TypeVar("T")


def complete(work: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that never suspends."""
    try:
        work.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise AssertionError("a direct call has no event loop")


def gpu_of(args: tuple[Any, ...], name: str) -> Gpu:
    """With no tensor among them, it is the current one, as for Triton."""
    values = tuple(tuple(members(each)) if is_nested(each) else each for each in args)
    place = place_of(values, name)
    if place == HOST and not any(hasattr(each, "__dlpack__") for each in members(args)):
        place = current_gpu()
    if place == HOST:
        raise ArgumentError(f"{name}: Triton takes tensors on a GPU, but these are on the host")
    return bare_gpu(place)


class GpuVariants(Variants):
    def __init__(self, source: Source, compilers: Compilers, gpu: Gpu) -> None:
        self.gpu, self._info = gpu, gpu.info()
        super().__init__(source, compilers, gpu.adopt, gpu.place, gpu.limits, self._info)
        self._variants: dict[Hashable, Variant] = {}
        self.lock = threading.RLock()  # so that threads load and tune once

    def take(self, slot: Slot, memory: Any) -> Any:
        return memory

    async def load(self, device: Any, key: Hashable, compile: Callable[[], Compiled]) -> Variant:
        compiled = compile()
        with self.lock:
            if key not in self._variants:
                program = self.gpu.load_image(image := compiled.image(hooked=False))
                catalogue = Catalogue(program.entries, image, "", {}, ())
                entry = catalogue.find(compiled.name)
                table = self.gpu.table(program, catalogue, entry, compiled.declaration)
                table.subject = compiled.binary  # which the call returns, as Triton's does
                self._variants[key] = Variant(compiled, table)
            return self._variants[key]

    async def run_blocking(self, device: Any, function: Callable[[], T]) -> T:
        return function()

    def on_device(self, open_device: Any, work: Callable[[Any], Awaitable[T]]) -> T:
        """Opens the GPU as a `Device` for the work, on a thread that has no loop yet."""

        async def main() -> T:
            async with open_device(f"{self._info.backend}:{self._info.index}") as device:
                return await work(device)

        with ThreadPoolExecutor(1, "hsastream-tuning") as pool:
            return pool.submit(trio.run, main).result()
