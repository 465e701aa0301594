"""A Triton function's compiled variants on one device. Each is made once, off the event loop."""

import contextlib
import threading
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Generic, TypeVar

from hsastream.api.kernel import Kernel
from hsastream.api.signal import Signal
from hsastream.engine.engine import Engine
from hsastream.errors import ClosedResourceError, CompileError, DeviceLost, LoadError
from hsastream.native._launch import specialisation, unwrap
from hsastream.triton_support.arguments import simplifier
from hsastream.triton_support.source import Compiled, Source, target_of

T = TypeVar("T")
Meta = dict[str, Any]  # arguments, constants and the compiler's options, by name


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


@dataclass(frozen=True)
class Variant:
    kernel: Kernel
    passed: tuple[str, ...]  # the parameters that it takes
    indirect: bool  # it may write to memory that is none of its arguments

    def arguments(self, meta: Meta) -> tuple[Any, ...]:
        return tuple(map(meta.__getitem__, self.passed))


class Variants:
    def __init__(self, source: Source, engine: Engine) -> None:
        backend = engine.backend
        self.source = source
        self.adopt, self.simplify = engine.adopt, simplifier(engine.adopt)
        self.configs: Once[Any] = Once()  # the autotuners' choices
        self._target = target_of(backend.info.backend, backend.info.arch, backend.limits.warp_size)
        self._variants: Once[Variant] = Once()
        self._seen: dict[Hashable, Variant] = {}  # the same, by the arguments' own keys
        self._compilers: dict[Hashable, Callable[[], Compiled]] = {}

    def _split(self, meta: Meta) -> tuple[tuple[Any, ...], Meta]:
        """A value for each parameter, and the compiler's options."""
        options = meta.copy()
        try:
            return tuple(map(options.pop, self.source.parameters)), options
        except KeyError as missing:
            raise self.source.missing(missing.args[0]) from None

    def _key(self, values: tuple[Any, ...], options: Meta) -> Hashable:
        key, _ = specialisation(values, self.source.modes, self.adopt, self.simplify)
        return key, *options.items()

    def find(self, meta: Meta) -> Variant | None:
        key = self._key(*self._split(meta))
        try:
            return self._seen.get(key)
        except TypeError:
            return None  # `get` says which value has no hash

    async def get(self, device: Any, meta: Meta) -> Variant:
        values, options = self._split(meta)
        simple = tuple(map(self.simplify, values))
        for checked in zip(self.source.parameters, values, simple, strict=True):
            self.source.check(*checked)
        key, seen = self._key(simple, options), self._key(values, options)
        make = partial(self._make, device, key, simple, options)
        variant = self._seen[seen] = await self._variants.get(device, key, make)
        return variant

    async def _make(
        self, device: Any, key: Hashable, values: tuple[Any, ...], options: Mapping[str, Any]
    ) -> Variant:
        runtime, name = unwrap(device), self.source.name
        runtime.check_not_in_hook()
        compiler = _shared(partial(self.source.compile, self._target, values, options))
        compiled = await runtime.caller().run_in_thread(self._compilers.setdefault(key, compiler))
        metadata, most = compiled.binary.metadata, device.limits.shared_bytes
        if metadata.shared > most:
            raise LoadError(
                f"{name} needs {metadata.shared} bytes of shared memory, but a group can have "
                f"{most}: use smaller blocks, or a lower num_stages"
            )
        module = await device.load(compiled.binary)
        del self._compilers[key]
        return Variant(module[metadata.name], compiled.passed, compiled.indirect)


def _shared(function: Callable[[], T]) -> Callable[[], T]:
    """A cancelled task leaves its thread running, and the next task's thread takes its result."""
    lock, remembered = threading.Lock(), cache(function)

    def call() -> T:
        with lock:
            return remembered()

    return call
