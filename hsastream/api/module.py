"""Loaded code: its kernels and its global variables."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, final

from numpy.typing import DTypeLike

from hsastream.api.buffer import Buffer, check_dtype
from hsastream.api.kernel import Kernel
from hsastream.args.declaration import Declaration, declare
from hsastream.args.geometry import Size
from hsastream.args.refusals import Mismatch
from hsastream.args.variables import check_variable, linker_names
from hsastream.backends.base import Entry
from hsastream.compiler.ctype import parse_signature
from hsastream.errors import ArgumentError, LoadError
from hsastream.native._launch import wrap
from hsastream.public import Public
from hsastream.runtime.code import LoadedCode

if TYPE_CHECKING:
    from hsastream.api.device import Device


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

    @property
    def warp_size(self) -> int:
        """The lanes of a warp, as its source sees them: 32, or the wave's for HIP and binaries."""
        return self._inner.warp_size

    @property
    def log(self) -> str:
        """The compiler's warnings. It is empty for a binary."""
        return self._inner.log

    def __iter__(self) -> Iterator[str]:
        return iter(self._inner.catalogue.names)

    def __contains__(self, name: str) -> bool:
        return name in self._inner.catalogue

    def __getitem__(self, name: str) -> Kernel:
        loaded = self._inner
        kernel: Kernel | None = loaded.kernels.get(name)
        if kernel is None:
            entry = loaded.catalogue.find(name)
            kernel = loaded.kernels.get(entry) or self._make(
                entry, loaded.catalogue.declaration(entry)
            )
            loaded.kernels[name] = loaded.kernels[entry] = kernel
        return kernel

    def kernel(
        self,
        name: str,
        *,
        signature: str | None = None,
        block: Size | None = None,
        shared: int | None = None,
        cooperative: bool | None = None,
        cluster: Size | None = None,
    ) -> Kernel:
        """The same as ``module[name]``, with what the kernel's binary does not record.

        Args:
          name: Its plain, demangled or linker name.
          signature: The types of its parameters, such as ``"float, const float*, int"``.
          block: The one group size that it works with.
          shared: The bytes of dynamic shared memory that every launch needs.
          cooperative: Whether all its groups run at once, as ``this_grid().sync()`` needs. By
            default they do if the compiler has seen that call.
          cluster: The groups in a cluster, on NVIDIA's sm_90 and later.

        Raises:
          LoadError: if there is no such kernel, the signature does not fit it, or the device cannot
            launch it in this way.
        """
        if all(each is None for each in (signature, block, shared, cooperative, cluster)):
            return self[name]
        if not isinstance(signature, str | None) or not isinstance(shared, int | None):
            raise ArgumentError(f"expected a str and an int, not {signature=!r} and {shared=!r}")
        entry = self._inner.catalogue.find(name)
        known = self._inner.catalogue.declaration(entry)
        declared = known
        if not all(each is None for each in (signature, block, shared)):
            types = known.types if signature is None else parse_signature(signature)
            declared = declare(entry.info, types, block, shared)
        cooperative = known.cooperative if cooperative is None else cooperative
        cluster = known.cluster if cluster is None else cluster
        return self._make(entry, replace(declared, cooperative=cooperative, cluster=cluster))

    def _make(self, entry: Entry, declaration: Declaration) -> Kernel:
        signature = self._inner.signature(entry, declaration)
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
            check_variable(name, self._inner.catalogue.variable_probe(symbol), checked)
        except Mismatch as mismatch:
            raise ArgumentError(str(mismatch)) from None
        whole = self._inner.variable(address, size)
        span = whole.derive(0, size, (size // checked.itemsize,), checked)
        return wrap(Buffer, span, None)

    def __repr__(self) -> str:
        return f"<Module of {len(self._inner.catalogue.entries)} kernels on {self._owner!r}>"
