"""Loaded code: its kernels and its global variables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from hsastream.abi.ctype import parse_signature
from hsastream.abi.demangle import split_function
from hsastream.abi.names import Names
from hsastream.abi.probe import read_probe
from hsastream.backends.base import Entry, Program
from hsastream.buffer import Buffer, check_dtype
from hsastream.declaration import Declaration, declare, recorded_types
from hsastream.errors import ArgumentError, LoadError
from hsastream.geometry import Size
from hsastream.kernel import Kernel
from hsastream.parameters import make_parameters
from hsastream.scheduler.memory import Allocation
from hsastream.scheduler.resources import Code
from hsastream.scheduler.work import Work

if TYPE_CHECKING:
    from hsastream.device import Device


class Module:
    """Made by `device.compile` or `device.load`, and unloaded once nothing uses it."""

    def __init__(
        self,
        device: Device,
        code: Code[Program],
        names: Names,
        probes: Mapping[str, str],
        source: str,
        declared: Mapping[str, Declaration],
    ) -> None:
        self.device = device
        self._code, self._probes, self._source = code, probes, source
        self._declared = declared
        self._last_alone = Work()  # the last launch of a kernel that must not run beside its like
        self._kernels: dict[str, Kernel] = {}
        self._variables: dict[int, Allocation] = {}
        self._names = names
        self._by_entry: dict[Entry, Kernel] = {}

    def __iter__(self) -> Iterator[str]:
        """For each kernel, the simplest name that finds it."""
        return iter(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Kernel:
        """The kernel of this plain, demangled or linker name."""
        kernel = self._kernels.get(name)
        if kernel is None:
            entry = self._find(name)
            kernel = self._by_entry.get(entry) or Kernel(self, entry, self._known(entry))
            self._kernels[name] = self._by_entry[entry] = kernel
        return kernel

    def kernel(
        self,
        name: str,
        *,
        signature: str | None = None,
        block: Size | None = None,
        shared: int | None = None,
    ) -> Kernel:
        """The same, with what the binary does not record: types, as in `"float, const float*"`, the
        one group size that it works with, and the dynamic shared memory that it needs."""
        if signature is None and block is None and shared is None:
            return self[name]
        if not isinstance(signature, str | None) or not isinstance(shared, int | None):
            raise ArgumentError(f"expected a str and an int, not {signature=!r} and {shared=!r}")
        entry = self._find(name)
        types = self._known(entry).types if signature is None else parse_signature(signature)
        return Kernel(self, entry, declare(entry.info, types, block, shared))

    def variable(self, name: str, dtype: DTypeLike) -> Buffer:
        """A `__device__` or `__constant__` global. List it in `uses=` to order launches with it."""
        self.device._scheduler.check_open()
        checked, found = check_dtype(dtype), self._code.program.variable(name)
        if found is None:
            raise LoadError(f"the module has no global variable named {name!r}")
        address, size = found
        if size % checked.itemsize:
            raise ArgumentError(f"{name} has {size} bytes, not a whole number of {checked}")
        allocation = Allocation(address, size, "device", self._code)
        allocation = self._variables.setdefault(address, allocation)
        return Buffer(self.device, allocation, (size // checked.itemsize,), checked)

    def _find(self, name: str) -> Entry:
        if not isinstance(name, str):
            raise ArgumentError(f"a kernel's name is a str, but got {name!r}")
        return self._code.program.entries[self._names.find(name)]

    def _known(self, entry: Entry) -> Declaration:
        """From Triton, the compiler's probe, or else what the binary records."""
        name = entry.info.name
        if name in self._declared:
            return self._declared[name]
        if types := read_probe(self._probes.get(name, "")):
            return Declaration(types)
        guess = Declaration(recorded_types(entry.info, split_function(name)[1]))
        try:
            make_parameters(entry, guess)
        except LoadError:  # an empty struct has no slot, say
            return Declaration()
        return guess

    def __repr__(self) -> str:
        return f"<Module of {len(self._code.program.entries)} kernels on {self.device!r}>"
