"""Loaded code: its kernels and its global variables."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from hsastream.abi.ctype import CType, parse_signature
from hsastream.abi.demangle import demangle, split_function
from hsastream.abi.probe import read_probe
from hsastream.backends.base import Entry
from hsastream.buffer import Buffer, check_dtype
from hsastream.errors import ArgumentError, LoadError
from hsastream.kernel import Kernel
from hsastream.parameters import make_parameters
from hsastream.scheduler.memory import Allocation
from hsastream.scheduler.resources import Code
from hsastream.scheduler.work import Work

if TYPE_CHECKING:
    from hsastream.device import Device


def _squeeze(name: str) -> str:
    return "".join(name.removeprefix("void ").split())


class Module:
    """Made by `device.compile` or `device.load`, and unloaded once nothing uses it."""

    def __init__(self, device: Device, code: Code, probes: Mapping[str, str], source: str) -> None:
        self.device = device
        self._code, self._probes, self._source = code, probes, source
        self._last_alone = Work()  # the last launch of a kernel that must not run beside its like
        self._kernels: dict[str, Kernel] = {}
        self._variables: dict[int, Allocation] = {}
        self._entries: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in code.program.entries:
            name = entry.info.name
            spellings = (name, entry.info.symbol, demangle(name), split_function(name)[0])
            for spelling in set(map(_squeeze, spellings)):
                self._entries[spelling].append(entry)

    def __iter__(self) -> Iterator[str]:
        """The kernels' names."""
        return (split_function(entry.info.name)[0] for entry in self._code.program.entries)

    def __contains__(self, name: str) -> bool:
        return _squeeze(name) in self._entries

    def __getitem__(self, name: str) -> Kernel:
        """The kernel of this plain, demangled or linker name."""
        kernel = self._kernels.get(name)
        if kernel is None:
            entry = self._find(name)
            kernel = next((k for k in self._kernels.values() if k._entry is entry), None)
            kernel = self._kernels[name] = kernel or Kernel(self, entry, self._known_types(entry))
        return kernel

    def kernel(self, name: str, *, signature: str | None = None) -> Kernel:
        """The same, with types declared as in `"float, const float*, int"`."""
        if signature is None:
            return self[name]
        return Kernel(self, self._find(name), parse_signature(signature))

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
        entries = self._entries.get(_squeeze(name), [])
        if len(entries) == 1:
            return entries[0]
        if entries:
            choices = ", ".join(repr(demangle(entry.info.name)) for entry in entries)
            raise LoadError(f"{name!r} is overloaded: choose one of {choices}")
        names = sorted(set(self))
        near = difflib.get_close_matches(name, names, 5, 0.5) or names[:10]
        hint = "; a template must be instantiated in the source" if "<" in name else ""
        raise LoadError(
            f"no kernel is named {name!r}; there are: {', '.join(near) or 'none'}{hint}"
        )

    def _known_types(self, entry: Entry) -> tuple[CType, ...] | None:
        """From the compiler's probe, or else from a C++ name."""
        if types := read_probe(self._probes.get(entry.info.name, "")):
            return types
        parameters = split_function(entry.info.name)[1]
        if parameters is None:
            return None
        try:
            make_parameters(entry.info, types := parse_signature(parameters))
        except LoadError:
            return None
        return types

    def __repr__(self) -> str:
        return f"<Module of {len(self._code.program.entries)} kernels on {self.device!r}>"
