"""Kernels, and launches of them that are checked and packed."""

from __future__ import annotations

import contextlib
import copy
import math
import re
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hsastream import fastpath, geometry
from hsastream.abi.ctype import parse_signature
from hsastream.abi.demangle import split_function
from hsastream.abi.info import KernelInfo
from hsastream.abi.packet import EMPTY_PACKET, Geometry
from hsastream.backends.base import Entry, Talk
from hsastream.buffer import Buffer
from hsastream.declaration import TRITON_ADVICE, Declaration, scratch_pointers
from hsastream.errors import ArgumentError, GeometryError, LoadError
from hsastream.geometry import Grid, Size
from hsastream.native._core import ffi, lib
from hsastream.parameters import (
    Local,
    Mismatch,
    Pointer,
    Supplied,
    describe,
    is_collection,
    make_parameters,
    may_hide_addresses,
    packer,
)
from hsastream.scheduler import queue as queue_module
from hsastream.scheduler.queue import Queue
from hsastream.shortcut import NOTHING

if TYPE_CHECKING:
    from hsastream.device import Device
    from hsastream.future import Future
    from hsastream.module import Module
    from hsastream.scheduler.lane import Lane

_MOST_PLANS = 512
_KERNARG_ALIGNMENT = 128  # two cache lines, as HIP's runtime gives


class Plan:
    """A kernel with a geometry: all of a launch but its explicit arguments."""

    __slots__ = ("_image", "_pinned", "geometry", "native", "talk")

    def __init__(self, entry: Entry, shape: Geometry, explicit_size: int) -> None:
        empty = not all(shape.items)
        packet, kernarg = (EMPTY_PACKET, b"") if empty else entry.plan(shape)
        kernarg = kernarg.ljust(explicit_size, b"\0")
        alignment = max(entry.info.kernarg_segment_align, _KERNARG_ALIGNMENT)
        self.geometry, self.talk = shape, Talk.NEVER if empty else entry.talk
        self._set(packet + kernarg, len(kernarg), explicit_size, alignment)

    def _set(self, image: bytes, *sizes: int) -> None:
        self._image, self._pinned = image, ffi.from_buffer(image)
        self.native = ffi.new("hs_plan *", (self._pinned, *sizes))

    def connected(self, entry: Entry, queue: Queue) -> Plan:
        """For a kernel that talks: a plan for the queue's next position only."""
        image = queue.consumer.connect(entry, queue.retired + len(queue.works) + 1, self._image)
        if image is self._image:
            return self
        plan, native = copy.copy(self), self.native
        plan._set(image, native.kernarg_size, native.explicit_size, native.alignment)
        return plan


class Kernel:
    """One of a module's kernels. Launch it on a stream, or `bind` it."""

    def __init__(self, module: Module, entry: Entry, declaration: Declaration) -> None:
        self.module = module
        self.info: KernelInfo = entry.info
        self.name = split_function(entry.info.name)[0]
        self._entry = entry
        self._scheduler = module.device._scheduler
        self._declaration = declaration
        self._slots = make_parameters(entry, declaration)
        self._parameters = [slot for slot in self._slots if not isinstance(slot, Supplied)]
        self._special = [
            (index, slot)
            for index, slot in enumerate(self._slots)
            if isinstance(slot, Local | Supplied)
        ]
        self._packer = packer(self._slots)
        self._plans: dict[tuple[object, object, object], Plan] = {}
        self._fast: fastpath.FastPath = fastpath.decline
        if not entry.talk:
            self._fast = fastpath.for_kernel(self._slots, self._packer.pack)
        needed = max(self.info.kernarg_segment_size, self.info.kernarg_segment_align)
        if needed > (most := queue_module.SLAB_BYTES // 4):
            raise LoadError(f"{self.name} takes {needed} bytes of arguments; the limit is {most}")

    def bind(
        self,
        *args: Any,
        grid: Grid | None = None,
        block: Size | None = None,
        shared: int = 0,
        uses: Iterable[Buffer] = (),
    ) -> Bound:
        """Checks and packs a launch once, for `stream.launch` to take any number of times."""
        return Bound(self, args, grid, block, shared, uses)

    def _plan(self, grid: Grid | None, block: Size | None, shared: int) -> Plan:
        key = tuple(tuple(part) if isinstance(part, list) else part for part in (grid, block))
        try:
            return self._plans[key[0], key[1], shared]
        except (KeyError, TypeError):
            pass
        try:
            shape = self._resolve(grid, block, shared)
        except GeometryError as error:
            raise GeometryError(f"{self.name}: {error}") from None
        self._scheduler.check_open(losing=True)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        plan = Plan(self._entry, shape, self._packer.size)
        with contextlib.suppress(TypeError):  # a 0-d array is a size, but no key
            self._plans[key[0], key[1], shared] = plan
        return plan

    def _resolve(self, grid: Grid | None, block: Size | None, shared: int) -> Geometry:
        limits, declared = self._scheduler.backend.limits, self._declaration
        if declared.shared and isinstance(shared, int) and shared >= 0:
            shared = max(shared, declared.shared)
        wanted = block if declared.block is None else declared.block
        shape = geometry.resolve(self._entry, limits, grid, wanted, shared)
        if block is None or wanted is block:
            return shape
        if geometry.resolve(self._entry, limits, grid, block, shared).block != shape.block:
            raise GeometryError(f"the kernel requires block={wanted}, not {block}")
        return shape

    def _convert(
        self, args: tuple[Any, ...], reads: list[Buffer], writes: list[Buffer]
    ) -> list[Any]:
        """A value for each slot of the kernarg block."""
        if len(args) != len(self._parameters):
            raise self._count_error(len(args))
        values = []
        for parameter, value in zip(self._parameters, args, strict=True):
            try:
                values.append(parameter.convert(value))
                if isinstance(value, Buffer) and isinstance(parameter, Pointer):
                    _check_device(self.module.device, value)
                    (writes if parameter.writes else reads).append(value)
            except Mismatch as mismatch:
                label = self._label(self._parameters.index(parameter))
                raise ArgumentError(f"{self.name}, {label}: {mismatch}") from None
        for index, slot in self._special:
            if isinstance(slot, Supplied):
                values.insert(index, slot.value)
        return values

    def _place_locals(self, values: list[Any], shared: int) -> int:
        """Turns the sizes of `local` pointers into offsets. Returns all the dynamic LDS."""
        end = fixed = self.info.group_segment_fixed_size
        for index, slot in self._special:
            if isinstance(slot, Local):
                start = -(-end // slot.alignment) * slot.alignment
                values[index], end = start, start + values[index]
        return shared + end - fixed if end > fixed and isinstance(shared, int) else shared

    def _add_scratch(self, values: list[Any], shape: Geometry, writes: list[Buffer]) -> None:
        for index, slot in self._special:
            if isinstance(slot, Supplied) and slot.group_bytes:
                size = slot.group_bytes * math.prod(shape.groups)
                writes.append(self.module.device.empty(size, "uint8"))
                values[index] = writes[-1].address

    def _count_error(self, given: int) -> ArgumentError:
        wanted = len(self._parameters)
        missing = f": {self._label(given)} is missing" if given < wanted else ""
        if (
            given < wanted
            and self._declaration.types is None
            and scratch_pointers(self.info, given)
        ):
            missing += f". {TRITON_ADVICE}"
        return ArgumentError(f"{self.name} takes {wanted} arguments, but got {given}{missing}")

    def _label(self, index: int) -> str:
        parameter = self._parameters[index]
        words = (parameter.ctype and parameter.ctype.text, parameter.name or self._names[index])
        declaration = " ".join(word for word in words if word)
        return f"parameter {index + 1}" + (f" ({declaration})" if declaration else "")

    @cached_property
    def _names(self) -> list[str | None]:
        """Compilers keep no parameter names. These are a guess from the source, for messages."""
        name = re.escape(self.name.partition("<")[0].rpartition("::")[2])
        for found in re.finditer(rf"\b{name}\s*\(([^()]*)\)\s*\{{", self.module._source):
            names = [ctype.name for ctype in parse_signature(found[1])]
            if len(names) == len(self._parameters):
                return names
        return [None] * len(self._parameters)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}>"


class Bound:
    """A launch that is checked and packed. It keeps its buffers alive."""

    def __init__(
        self,
        kernel: Kernel,
        args: tuple[Any, ...],
        grid: Grid | None,
        block: Size | None,
        shared: int,
        uses: Iterable[Buffer] = (),
    ) -> None:
        self.kernel, self._scheduler, self._asked = kernel, kernel._scheduler, (grid, block)
        self._reads: list[Buffer] = []
        self._writes: list[Buffer] = []
        values = kernel._convert(args, self._reads, self._writes)
        self._plan = kernel._plan(grid, block, kernel._place_locals(values, shared))
        kernel._add_scratch(values, self._plan.geometry, self._writes)
        self._packed = kernel._packer.pack(*values)
        self._writes += used_buffers(kernel.module.device, uses)
        self._buffers = (*self._reads, *self._writes)
        self._fast: fastpath.FastPath = _first_launch

    def _make_fast_path(self) -> fastpath.FastPath:
        if self._plan.talk:
            return fastpath.decline
        self._pinned = ffi.from_buffer(self._packed)
        self._native = ffi.new("hs_bound *", (self._plan.native, self._pinned))
        return fastpath.for_bound(len(self._reads), len(self._writes))

    def _opaque(self) -> bool:
        """Whether its arguments could hold addresses that `uses=` does not list."""
        values = self.kernel._packer.unpack(self._packed)
        return any(map(may_hide_addresses, self.kernel._slots, values))

    def _write(self, queue: Queue, timed: bool, plan: Plan | None = None) -> int:
        launch = lib.hs_launch_timed if timed else lib.hs_launch
        position: int = launch(queue.ring, (plan or self._plan).native, self._packed)
        return position

    def __repr__(self) -> str:
        return f"<Bound {self.kernel.name}>"


def _first_launch(lane: Lane, queue: Queue, bound: Bound, *rest: object) -> Future | None:
    """A `cached_property` would do, but it slows every later access to the object's attributes."""
    lane.scheduler.check_caller()
    bound._fast = bound._make_fast_path()
    return bound._fast(lane, queue, bound, *rest)


def _check_device(device: Device, buffer: Buffer) -> None:
    if buffer.device is not device:
        raise Mismatch(
            f"the buffer is on another device ({buffer.device!r}, not {device!r}): copy it over"
        )


def used_buffers(device: Device, uses: Iterable[Buffer] | None) -> list[Buffer]:
    if uses is None or uses is NOTHING:
        return []
    buffers: list[Any] = list(uses) if is_collection(uses) else [uses]
    try:
        for buffer in buffers:
            if not isinstance(buffer, Buffer):
                raise Mismatch(f"expected buffers, but got {describe(buffer)}")
            _check_device(device, buffer)
    except Mismatch as mismatch:
        raise ArgumentError(f"uses=: {mismatch}") from None
    return buffers
