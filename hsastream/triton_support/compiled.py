"""Reads what `triton.compile` returns."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hsastream.abi import usage
from hsastream.args.declaration import Declaration
from hsastream.args.geometry import Cover, Exactly
from hsastream.compiler.base import Image
from hsastream.compiler.ctype import CType, parse_type
from hsastream.errors import GeometryError, LoadError
from hsastream.triton_support.arguments import Meta
from hsastream.triton_support.descriptors import Lowering
from hsastream.triton_support.ir import find_effects
from hsastream.triton_support.unknowns import conceal

Path = tuple[int, ...]  # through nested tuples


@dataclass(frozen=True)
class Slot:
    """An argument, or a member of a tuple, that is no constant."""

    name: str
    path: Path
    memory: bool
    lowering: Lowering | None  # of a descriptor
    written: bool = True


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, tuple):
        for index, each in enumerate(value):
            yield from walk(each, (*path, index))
    else:
        yield path, value


def follow(value: Any, path: Path) -> Any:
    for index in path:
        value = value[index]
    return value


class Compiled:
    """How to load and launch a binary of Triton's, on any device that it suits."""

    def __init__(self, binary: Any) -> None:
        metadata = binary.metadata
        self.binary, self.name = binary, str(metadata.name)
        self.ctas: int = getattr(metadata, "num_ctas", 1)
        parameters = list(_parameters(binary))
        count = sum(len(types) for _, types in parameters)
        overridden = getattr(metadata, "ir_override", None)
        effects = None if overridden else find_effects(binary.asm.get("ttir", ""))
        understood = effects is not None and len(effects.written) == count
        written = effects.written if effects and understood else (True,) * count
        # Whether it may write to memory that is none of its arguments.
        self.indirect = effects is None or effects.indirect
        self.slots: list[Slot] = []
        types: list[CType] = []
        for slot, (first, *others) in parameters:
            self.slots.append(slot := replace(slot, written=slot.memory and written[len(types)]))
            only_read = first.pointer and not slot.written
            types += [replace(first, const=True) if only_read else first, *others]
        self.takes_memory = any(slot.memory for slot in self.slots)
        self.declaration = Declaration(
            tuple(types),
            metadata.num_warps * metadata.target.warp_size,
            metadata.shared,
            tuple(getattr(metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile")),
            cooperative=getattr(metadata, "launch_cooperative_grid", False) or None,
            cluster=self.ctas if self.ctas > 1 else None,
        )

    def image(self, *, hooked: bool) -> Image:
        """Only from PTX can what it prints reach a stream's hook."""
        assembly = self.binary.asm
        ptx = assembly.get("ptx", "")
        if hooked and ("vprintf" in ptx or "__assertfail" in ptx):
            return Image(ptx.encode())
        if hooked and ptx and "cubin" in assembly:
            return Image(usage.attach_listing(assembly["cubin"], ptx.encode()))
        return Image(assembly.get("hsaco") or assembly.get("cubin") or b"")

    def arguments(self, meta: Meta, take: Callable[[Slot, Any], Any]) -> tuple[Any, ...]:
        """Those of the kernel. `take` gives what to pass for some memory."""
        found: list[Any] = []
        for slot in self.slots:
            value = follow(meta[slot.name], slot.path)
            if slot.lowering:
                found += slot.lowering.arguments(value, take(slot, value.base), slot.written)
            else:
                found.append(take(slot, value) if slot.memory else value)
        return tuple(found)

    def groups(self, grid: Any, meta: Meta) -> Any:
        """A grid counts programs, each of which is a cluster of `ctas` groups."""
        grid = grid(conceal(meta)) if callable(grid) else grid
        if self.ctas == 1 or grid is None:
            return grid
        first, *others = (grid if isinstance(grid, tuple | list) else (grid,)) or (None,)
        if isinstance(grid, Cover | Exactly) or not hasattr(first, "__index__"):
            raise GeometryError(f"{self.name}: with num_ctas, give counts of programs, not {grid}")
        return first * self.ctas, *others


def _parameters(binary: Any) -> Iterator[tuple[Slot, list[CType]]]:
    source = binary.src
    constants, attributes = getattr(source, "constants", {}), getattr(source, "attrs", None) or {}
    maps = iter(getattr(binary.metadata, "tensordesc_meta", None) or ())
    for index, (name, spellings) in enumerate(source.signature.items()):
        position = source.fn.arg_names.index(name) if hasattr(source, "fn") else index
        for path, spelling in walk(spellings):
            if spelling == "constexpr" or (position, *path) in constants:
                continue
            lowering = None
            if spelling.startswith("tensordesc"):
                lowering = Lowering.of(spelling, next(maps, None))
                types = lowering.types()
            else:
                hints = dict(map(tuple, attributes.get((position, *path), ())))
                types = [replace(parse_type(spelling), divisor=hints.get("tt.divisibility", 1))]
            label = str(name) + "".join(f"[{each}]" for each in path)
            slot = Slot(name, path, bool(lowering) or types[0].pointer, lowering)
            yield slot, [replace(each, name=label) for each in types]


def is_triton(value: object) -> bool:
    return type(value) is Compiled or all(hasattr(value, n) for n in ("asm", "metadata", "src"))


def from_triton(value: Any) -> tuple[Image, Mapping[str, Declaration]]:
    compiled = value if type(value) is Compiled else Compiled(value)
    if compiled is not value and (compiled.ctas > 1 or any(s.lowering for s in compiled.slots)):
        raise LoadError(
            f"Triton kernel {compiled.name} has num_ctas or a tensor descriptor, which change its "
            "grid or its parameters: give its function to hs.triton"
        )
    return compiled.image(hooked=True), {compiled.name: compiled.declaration}
