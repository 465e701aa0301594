"""Variants on an open device. Each is made once, off the event loop."""

import contextlib
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from hsastream.api.signal import Signal
from hsastream.engine.engine import Engine
from hsastream.errors import ClosedResourceError, CompileError, DeviceLost, LoadError
from hsastream.native._launch import unwrap
from hsastream.triton_support.compiled import Compiled
from hsastream.triton_support.source import Source
from hsastream.triton_support.variants import Compilers, Variant, Variants

T = TypeVar("T")


@dataclass
class _Attempt:
    running: Signal
    refusal: Exception | None = None


class Once(Generic[T]):
    """Makes each key's value once. If the task at it is cancelled, one that waits takes over."""

    def __init__(self) -> None:
        self.values: dict[Hashable, T] = {}
        self._attempts: dict[Hashable, _Attempt] = {}

    async def get(self, device: Any, key: Hashable, make: Callable[[], Awaitable[T]]) -> T:
        while attempt := self._attempts.get(key):
            await attempt.running.wait()
            if attempt.refusal is not None:
                raise attempt.refusal
        if key not in self.values:
            attempt = self._attempts[key] = _Attempt(device.signal())
            try:
                self.values[key] = await make()
            except (CompileError, LoadError) as error:
                attempt.refusal = error
                raise
            finally:
                del self._attempts[key]
                with contextlib.suppress(ClosedResourceError, DeviceLost):  # which wake them too
                    attempt.running.set(0)
        return self.values[key]


class DeviceVariants(Variants):
    def __init__(self, source: Source, compilers: Compilers, engine: Engine) -> None:
        backend = engine.backend
        super().__init__(
            source, compilers, engine.adopt, backend.dlpack_device, backend.limits, backend.info
        )
        self.tunings: Once[Any] = Once()
        self._variants: Once[Variant] = Once()

    async def load(self, device: Any, key: Hashable, compile: Callable[[], Compiled]) -> Variant:
        async def make() -> Variant:
            runtime = unwrap(device)
            runtime.check_not_in_hook()
            compiled = await runtime.caller().run_in_thread(compile)
            kernel = (await device.load(compiled))[compiled.name]
            return Variant(compiled, unwrap(kernel), kernel)

        return await self._variants.get(device, key, make)

    async def run_blocking(self, device: Any, function: Callable[[], T]) -> T:
        result: T = await unwrap(device).caller().run_in_thread(function)
        return result
