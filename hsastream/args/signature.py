"""A kernel's table, which `native/launch/prepare.c` walks, and the methods it falls back on."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn

from hsastream.abi.packet import MAY_WAIT, PACKET_BYTES, DispatchTemplate, Geometry
from hsastream.abi.tiling import DESCRIPTOR_BYTES
from hsastream.args import geometry
from hsastream.args.declaration import TRITON_ADVICE, Declaration, scratch_pointers
from hsastream.args.geometry import Cover, Exactly, Grid, Size
from hsastream.args.parameters import Blob, Local, Pointer, Scratch, make_parameters
from hsastream.args.refusals import Mismatch, check_device, used_buffers
from hsastream.args.scalars import from_ctypes
from hsastream.args.structs import Packed
from hsastream.args.tensor_maps import TensorMap, pack_tensor_map
from hsastream.backends.base import Entry, Limits
from hsastream.compiler.demangle import split_function
from hsastream.compiler.reading import parameter_names
from hsastream.errors import ArgumentError, GeometryError
from hsastream.native._launch import Op, Span, Table, unwrap

_KERNARG_ALIGNMENT = 128  # two cache lines, as HIP's runtime gives


def _template(entry: Entry) -> DispatchTemplate:
    """With room for every explicit argument, and with those that no user passes."""
    image, fields = entry.template()
    args = entry.info.explicit_args
    size = max([len(image) - PACKET_BYTES, *(arg.offset + arg.size for arg in args)])
    filled = bytearray(image.ljust(PACKET_BYTES + size, b"\0"))
    filled[48:52] = (MAY_WAIT * entry.may_wait).to_bytes(4, "little")  # the packet's `flags`
    filled[52:56] = size.to_bytes(4, "little")  # the packet's `kernarg_size`
    for arg, value in zip(args, entry.supplied, strict=False):
        start = PACKET_BYTES + arg.offset
        filled[start : start + 8] = value.to_bytes(8, "little")
    return DispatchTemplate(bytes(filled), fields)


class Signature(Table):
    """`prepare` checks and packs one launch. `implicit` is what every launch of it accesses."""

    def __init__(
        self,
        engine: object,
        limits: Limits,
        entry: Entry,
        declaration: Declaration,
        implicit: Sequence[tuple[Span, int]],
        source: str,
    ) -> None:
        self.entry = entry
        self._together = entry.cooperative or entry.cluster is not None
        self.name = split_function(entry.info.name)[0]
        self._limits, self._declaration, self._source = limits, declaration, source
        self.parameters = make_parameters(entry, declaration)
        self._given = sum(not isinstance(each, Scratch) for each in self.parameters)
        image, fields = _template(entry)
        super().__init__(
            engine=engine,
            image=image,
            rows=tuple(parameter.row() for parameter in self.parameters),
            fields=fields,
            implicit=tuple(implicit),
            alignment=max(entry.info.kernarg_segment_align, _KERNARG_ALIGNMENT),
            rpc=entry.rpc,
            **self._geometry_limits(),
        )
        self.overridden = type(self).prepare is not Table.prepare

    def _geometry_limits(self) -> dict[str, Any]:
        entry, limits, declared = self.entry, self._limits, self._declaration
        most_group_size = entry.info.max_flat_workgroup_size
        blocks = [geometry.default_block(entry, Cover([1] * axes)) for axes in (1, 2, 3)]
        try:
            smallest = self.resolve(Cover([0]), None, 0)
            if declared.block is not None:
                blocks = [smallest.block[: smallest.dimensions]] * 3
        except GeometryError:
            most_group_size = 0  # every launch then goes to `resolve`, which says what is wrong
        return {
            "grid_types": (Cover, Exactly),
            "most_block": limits.block,
            "most_groups": limits.groups,
            "most_items": (limits.items[0], 1, 1) if entry.environment else limits.items,
            "default_blocks": tuple(blocks),
            "fixed_block": bool(entry.info.reqd_workgroup_size) or declared.block is not None,
            "partial_groups": entry.partial_groups and not entry.cooperative,
            "together": self._together,
            "cluster": entry.cluster or 1,
            "most_group_size": most_group_size,
            "least_shared": max(declared.shared, 0),
            "most_shared": limits.shared_bytes - entry.info.group_segment_fixed_size,
        }

    def resolve(self, grid: Grid | None, block: Size | None, shared: int) -> Geometry:
        entry, limits, declared = self.entry, self._limits, self._declaration
        if declared.shared and isinstance(shared, int) and shared >= 0:
            shared = max(shared, declared.shared)
        wanted = block if declared.block is None else declared.block
        try:
            shape = geometry.resolve(entry, limits, grid, wanted, shared)
            other = block is not None and block is not wanted
            if other and geometry.resolve(entry, limits, grid, block, shared).block != shape.block:
                raise GeometryError(f"the kernel requires block={wanted}, not {block}")
        except GeometryError as error:
            raise GeometryError(f"{self.name}: {error}") from None
        return shape

    def quantities(self, grid: Grid | None, block: Size | None, shared: int) -> tuple[int, ...]:
        shape = self.resolve(grid, block, shared)
        if self._together and all(shape.items):
            size = math.prod(shape.block)
            most = self.entry.resident_groups(size, shape.shared)
            self.allow(size, shape.shared, most if self.entry.cooperative else 2**64 - 1)
        return shape.quantities()

    def resident_groups(self, block: Size | None, shared: int) -> int:
        shape = self.resolve(Cover([0]), block, shared)
        return self.entry.resident_groups(math.prod(shape.block), shape.shared)

    def pack_struct(self, index: int, values: tuple[Any, ...]) -> Packed:
        parameter = self.parameters[index]
        try:
            if type(values) is TensorMap:
                if parameter.size != DESCRIPTOR_BYTES:
                    raise Mismatch("a tensor map is for a `const __grid_constant__ CUtensorMap`")
                return pack_tensor_map(values, self.engine, self.entry)
            if isinstance(parameter, Blob) and parameter.layout:
                return parameter.layout.pack(self.engine, values)
            return Packed(parameter.convert(values).ljust(parameter.size, b"\0"), [], False)
        except (Mismatch, ArgumentError) as mismatch:
            raise ArgumentError(f"{self.name}, {self._label(index)}: {mismatch}") from None

    def convert(self, index: int, value: Any) -> bytes:
        layout = getattr(self.parameters[index], "layout", None)
        if type(value) is TensorMap or (layout and isinstance(value, tuple)):
            return self.pack_struct(index, value).data
        try:
            if isinstance(self.parameters[index], Pointer):
                self.engine.adopt(value)  # raises for a tensor that cannot be taken
            packed = self.parameters[index].convert(from_ctypes(value))
            if type(unwrap(value)) is Span:
                check_device(self.engine, value)
        except (Mismatch, ArgumentError) as mismatch:
            raise ArgumentError(f"{self.name}, {self._label(index)}: {mismatch}") from None
        return packed

    def used(self, uses: Any) -> tuple[Any, ...]:
        return used_buffers(self.engine, uses)

    def refuse_count(self, given: int) -> NoReturn:
        wanted, untyped = self._given, self._declaration.types is None
        missing = f": {self._label(given)} is missing" if given < wanted else ""
        if given < wanted and untyped and scratch_pointers(self.entry.info, given):
            missing += f". {TRITON_ADVICE}"
        raise ArgumentError(f"{self.name} takes {wanted} arguments, but got {given}{missing}")

    @property
    def stores_pointers(self) -> bool:
        """Whether its types show that it can leave an address in a buffer."""
        types = [
            each.ctype for each in self.parameters if isinstance(each, Pointer) and each.writes
        ]
        for ctype in (each.ctype for each in self.parameters if isinstance(each, Blob)):
            targets = (member.target for member in ctype.members) if ctype else ()
            types += (target for target in targets if target and not target.const)
        return any(ctype and ctype.holds_pointers for ctype in types)

    def pointers(self, op: Op) -> Iterator[tuple[int, str, bool]]:
        """Each of a launch's pointer arguments: its value, its name, and whether it is written."""
        block = op.image[PACKET_BYTES:]
        for index, each in enumerate(self.parameters):
            if isinstance(each, Pointer):
                name = each.name or (self._names[index] if index < self._given else "scratch")
                label = f"{name} (parameter {index + 1})" if name else f"parameter {index + 1}"
                address = int.from_bytes(block[each.offset : each.offset + 8], "little")
                yield address, label, each.writes

    def _label(self, index: int) -> str:
        parameter = self.parameters[index]
        words = (parameter.ctype and parameter.ctype.text, parameter.name or self._names[index])
        declaration = " ".join(word for word in words if word)
        return f"parameter {index + 1}" + (f" ({declaration})" if declaration else "")

    @cached_property
    def _names(self) -> list[str | None]:
        return parameter_names(self._source, self.name, self._given)


class SizedSignature(Signature):
    """For a kernel with OpenCL's `local` pointers or Triton's scratch: each launch sizes those."""

    allocate: Callable[[int], object]  # makes a Span of so many bytes

    @staticmethod
    def needed(entry: Entry, declaration: Declaration) -> bool:
        return any(
            isinstance(each, Local | Scratch) for each in make_parameters(entry, declaration)
        )

    def prepare(self, args: tuple[Any, ...], grid: Any, block: Any, shared: Any, uses: Any) -> Op:
        if len(args) != self._given:
            self.refuse_count(len(args))
        values = list(args)
        end = fixed = self.entry.info.group_segment_fixed_size
        for index, parameter in enumerate(self.parameters):
            if isinstance(parameter, Local):
                self.convert(index, values[index])
                start = -(-end // parameter.alignment) * parameter.alignment
                values[index], end = start, start + int(from_ctypes(values[index]))
        if isinstance(shared, int) and shared >= 0:
            shared += end - fixed
        for parameter in self.parameters[self._given :]:
            assert isinstance(parameter, Scratch)
            groups = math.prod(self.resolve(grid, block, shared).groups)
            values.append(self.allocate(parameter.group_bytes * groups))
        return super().prepare(tuple(values), grid, block, shared, uses)
