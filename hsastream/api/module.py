"""Loaded code: its kernels and its global variables."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, final

from numpy.typing import DTypeLike

from hsastream.api.buffer import Buffer, check_dtype
from hsastream.api.kernel import Kernel
from hsastream.args.declaration import Declaration, declare, recorded_types
from hsastream.args.geometry import Size
from hsastream.args.parameters import make_parameters
from hsastream.args.refusals import Mismatch
from hsastream.args.signature import Signature, SizedSignature
from hsastream.args.variables import check_variable, linker_names
from hsastream.backends.base import Entry, Program, Rpc, Unplaced
from hsastream.compiler.ctype import parse_signature
from hsastream.compiler.demangle import Spelling, demangle, split_function
from hsastream.compiler.names import Names
from hsastream.compiler.probe import read_probe
from hsastream.engine import queues
from hsastream.engine.engine import Engine
from hsastream.engine.history import LAUNCH, TRANSFER, WRITES
from hsastream.engine.memory import BYTE, tracked
from hsastream.engine.resources import Code
from hsastream.errors import ArgumentError, LoadError
from hsastream.native._launch import Allocation, History, Span, wrap
from hsastream.public import Public

if TYPE_CHECKING:
    from hsastream.api.device import Device

_EXCLUSION = Unplaced()  # of a variable that the kernels which must take turns all write


@dataclass
class LoadedCode:
    engine: Engine
    code: Code[Program]
    entries: Sequence[Entry]  # those that the user wrote
    names: Names
    probes: Mapping[str, str]
    source: str
    declared: Mapping[str, Declaration]
    spellings: Sequence[Spelling]  # so that no look-up starts a process
    kernels: dict[str | Entry, Kernel] = field(default_factory=dict)
    variables: dict[int | Unplaced, Span] = field(default_factory=dict)

    def find(self, name: str) -> Entry:
        if not isinstance(name, str):
            raise ArgumentError(f"a kernel's name is a str, but got {name!r}")
        return self.entries[self.names.find(self.unscoped(name))]

    def unscoped(self, name: str) -> str:
        """Takes the source's namespaces off an `extern "C"` kernel, whose binary has none."""
        *scopes, last = name.removeprefix("::").split("::")
        if not scopes or name in self.names or not self.names.is_only_c(last):
            return name
        opened = " ".join(re.findall(r"\bnamespace\s+([\w\s:]+)\{", self.source))
        return last if set(scopes) <= set(re.findall(r"\w+", opened)) else name

    def variable_probe(self, name: str) -> str:
        """By a linker name or its demangled form. It is empty where the compiler could not tell."""
        found = (probe for symbol, probe in self.probes.items() if demangle(symbol) == name)
        return self.probes.get(name) or next(found, "")

    def declaration(self, entry: Entry) -> Declaration:
        """From Triton, the compiler's probe, or else what the binary records."""
        name = entry.info.name
        if name in self.declared:
            return self.declared[name]
        if types := read_probe(self.probes.get(name, "")):
            return Declaration(types)
        guess = Declaration(recorded_types(entry.info, split_function(name)[1]))
        try:
            make_parameters(entry, guess)
        except LoadError:  # an empty struct has no slot, say
            return Declaration()
        return guess

    def variable(self, address: int | Unplaced, size: int) -> Span:
        """Each has a history of its own, so one with no known address can have any."""
        if address not in self.variables:
            allocation = Allocation("device", self.code)
            start = address if isinstance(address, int) else 0
            place = History(start, size), start, size
            self.variables[address] = Span(self.engine, allocation, *place, (size,), BYTE)
        return self.variables[address]

    def scratch(self, size: int) -> Span:
        return tracked(self.engine.resources.allocate(size, "device"), (size,), BYTE)

    def implicit_accesses(self, entry: Entry) -> Iterator[tuple[Span, int]]:
        for address, size, writes in entry.globals():
            yield self.variable(address, size), LAUNCH | writes * WRITES
        if Rpc.EXCLUSIVE in entry.rpc:  # a write that reads nothing, so that no failure spreads
            yield self.variable(_EXCLUSION, 1), TRANSFER | WRITES


@final
class Module(Public[LoadedCode]):
    """Loaded code, made by `Device.compile` or `Device.load`. It is unloaded once nothing uses it.

    ``module[name]`` gives a `Kernel` by its plain, demangled or linker name, or raises `LoadError`.
    ``list(module)`` gives the simplest name of each, and ``name in module`` works too.
    """

    __slots__ = ()

    @property
    def device(self) -> Device:
        """The `Device` that it is loaded on."""
        device: Device = self._owner
        return device

    def __iter__(self) -> Iterator[str]:
        return iter(self._inner.names)

    def __contains__(self, name: str) -> bool:
        return isinstance(name, str) and self._inner.unscoped(name) in self._inner.names

    def __getitem__(self, name: str) -> Kernel:
        loaded = self._inner
        kernel = loaded.kernels.get(name)
        if kernel is None:
            entry = loaded.find(name)
            kernel = loaded.kernels.get(entry) or self._make(entry, loaded.declaration(entry))
            loaded.kernels[name] = loaded.kernels[entry] = kernel
        return kernel

    def kernel(
        self,
        name: str,
        *,
        signature: str | None = None,
        block: Size | None = None,
        shared: int | None = None,
    ) -> Kernel:
        """The same as ``module[name]``, with what the kernel's binary does not record.

        Args:
          name: Its plain, demangled or linker name.
          signature: The types of its parameters, such as ``"float, const float*, int"``.
          block: The one group size that it works with.
          shared: The bytes of dynamic shared memory that every launch needs.

        Raises:
          LoadError: if there is no such kernel, or the signature does not fit it.
        """
        if signature is None and block is None and shared is None:
            return self[name]
        if not isinstance(signature, str | None) or not isinstance(shared, int | None):
            raise ArgumentError(f"expected a str and an int, not {signature=!r} and {shared=!r}")
        entry = self._inner.find(name)
        known = self._inner.declaration(entry)
        types = known.types if signature is None else parse_signature(signature)
        return self._make(entry, declare(entry.info, types, block, shared))

    def _make(self, entry: Entry, declaration: Declaration) -> Kernel:
        loaded, info = self._inner, entry.info
        needed = max(info.kernarg_segment_size, info.kernarg_segment_align)
        if needed > (most := queues.SLAB_BYTES // 4):
            name = split_function(info.name)[0]
            raise LoadError(f"{name} takes {needed} bytes of arguments; the limit is {most}")
        kind = SizedSignature if SizedSignature.needed(entry, declaration) else Signature
        implicit, limits = list(loaded.implicit_accesses(entry)), loaded.engine.backend.limits
        signature = kind(loaded.engine, limits, entry, declaration, implicit, loaded.source)
        if isinstance(signature, SizedSignature):
            signature.allocate = loaded.scratch
        signature.subject = kernel = wrap(Kernel, signature, self)
        return kernel

    def variable(self, name: str, dtype: DTypeLike) -> Buffer:
        """A ``__device__`` or ``__constant__`` global, as a flat buffer.

        Work on it is ordered with the kernels whose code uses it, as if it were their argument.

        Args:
          name: Its name in the source, with any namespace.
          dtype: The type of its items.

        Raises:
          LoadError: if the module has no such variable.
          ArgumentError: if its size is no multiple of the dtype's, or the source declares it with
            another type.
        """
        self._inner.engine.check_open()
        if not isinstance(name, str):
            raise ArgumentError(f"a variable's name is a str, but got {name!r}")
        checked, program = check_dtype(dtype), self._inner.code.program
        for symbol in linker_names(name):
            if found := program.variable(symbol):
                break
        else:
            raise LoadError(f"the module has no global variable named {name!r}")
        address, size = found
        if size % checked.itemsize:
            raise ArgumentError(f"{name} has {size} bytes, not a whole number of {checked}")
        try:
            check_variable(name, self._inner.variable_probe(symbol), checked)
        except Mismatch as mismatch:
            raise ArgumentError(str(mismatch)) from None
        whole = self._inner.variable(address, size)
        span = whole.derive(0, size, (size // checked.itemsize,), checked)
        return wrap(Buffer, span, None)

    def __repr__(self) -> str:
        return f"<Module of {len(self._inner.entries)} kernels on {self._owner!r}>"
