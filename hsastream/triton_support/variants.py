"""A Triton function's compiled variants on one device."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

from hsastream.args.signature import Signature
from hsastream.backends.base import Limits
from hsastream.errors import LoadError
from hsastream.interop.libraries import Place
from hsastream.interop.tensors import is_tensor, strided
from hsastream.triton_support.arguments import Meta, Mode, Reader
from hsastream.triton_support.compiled import Compiled, Slot
from hsastream.triton_support.source import Source, target_of

T = TypeVar("T")
Compilers = dict[Hashable, Callable[[], Compiled]]  # each compiles once, for every device


@dataclass(frozen=True)
class Variant:
    compiled: Compiled
    table: Signature
    kernel: Any = None  # the `Kernel`, on an open device


class Variants(ABC):
    """Its `device` arguments are the `Device`, or None for the direct call."""

    def __init__(
        self,
        source: Source,
        compilers: Compilers,
        adopt: Any,
        place: Place,
        limits: Limits,
        info: Any,
    ) -> None:
        self.source, self.place, self.reader = source, place, Reader(adopt)
        self._compilers, self._limits = compilers, limits
        self._target = target_of(info.backend, info.arch, limits.warp_size)
        self.model = info.name, info.arch, limits.compute_units
        self._seen: dict[Hashable, Variant] = {}  # by the arguments' own keys

    @abstractmethod
    async def load(self, device: Any, key: Hashable, compile: Callable[[], Compiled]) -> Variant:
        """Once for each key. `compile` blocks."""

    @abstractmethod
    async def run_blocking(self, device: Any, function: Callable[[], T]) -> T:
        """Off the event loop, if there is one."""

    def take(self, slot: Slot, memory: Any) -> Any:
        """What a table is given for a buffer or a tensor."""
        return strided(memory) if is_tensor(memory) else memory

    def _split(self, meta: Meta) -> tuple[tuple[Any, ...], Meta]:
        """A value for each parameter, and the compiler's options."""
        options = meta.copy()
        try:
            return tuple(map(options.pop, self.source.parameters)), options
        except KeyError as missing:
            raise self.source.missing(missing.args[0]) from None

    def _key(self, values: tuple[Any, ...], options: Meta) -> Hashable:
        modes = self.source.modes + bytes([Mode.CONSTANT]) * len(options)
        return self.reader.key((*values, *options.values()), modes), *options

    def find(self, meta: Meta) -> Variant | None:
        return self._seen.get(self._key(*self._split(meta)))

    async def get(self, device: Any, meta: Meta) -> Variant:
        values, options = self._split(meta)
        simple = tuple(map(self.reader.simplify, values))
        for checked in zip(self.source.parameters, values, simple, strict=True):
            self.source.check(*checked)
        for name, value in options.items():
            self.source.check(name, value, value)
        key, seen = self._key(simple, options), self._key(values, options)
        compiler = _shared(partial(self.source.compile, self._target, simple, options))
        compiler = self._compilers.setdefault((self._target, key), compiler)
        variant = self._seen[seen] = await self.load(device, key, partial(self._fitting, compiler))
        return variant

    def _fitting(self, compiler: Callable[[], Compiled]) -> Compiled:
        compiled, most = compiler(), self._limits.shared_bytes
        if (needed := compiled.declaration.shared) > most:
            raise LoadError(
                f"{self.source.name} needs {needed} bytes of shared memory, but a group can have "
                f"{most}: use smaller blocks, or a lower num_stages"
            )
        return compiled


def _shared(function: Callable[[], T]) -> Callable[[], T]:
    """A cancelled task leaves its thread running, and the next task's thread takes its result."""
    lock, remembered = threading.Lock(), cache(function)

    def call() -> T:
        with lock:
            return remembered()

    return call
