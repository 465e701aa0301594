"""What must be known to launch a kernel, beyond what its binary records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hsastream.abi.info import KernelInfo
from hsastream.args.geometry import Size
from hsastream.backends.base import Image
from hsastream.compiler.ctype import CType, parse_signature, parse_type
from hsastream.errors import LoadError
from hsastream.triton_support.ir import Effects, find_effects

TRITON_ADVICE = (
    "If it is a Triton kernel, load what triton.compile returns, or give module.kernel its "
    "signature=, block= (num_warps * warp_size) and shared= from Triton's metadata"
)
_MOST_SCRATCH_POINTERS = 2  # Triton's global scratch, then its profiler's


@dataclass(frozen=True)
class Declaration:
    types: tuple[CType, ...] | None = None  # of the parameters that the user passes
    block: Size | None = None  # the only group size that works
    shared: int = 0  # dynamic shared memory that every launch needs
    scratch: tuple[int, ...] = ()  # for each trailing pointer that we supply, its bytes a group


def scratch_pointers(info: KernelInfo, declared: int) -> int:
    """How many arguments follow the declared ones, if they look like Triton's; else 0."""
    rest = info.explicit_args[declared:]
    pointers = all(arg.size == 8 and arg.value_kind != "by_value" for arg in rest)
    plausible = info.language is None and pointers and len(rest) <= _MOST_SCRATCH_POINTERS
    return len(rest) if plausible else 0


def declare(
    info: KernelInfo, types: tuple[CType, ...] | None, block: Size | None, shared: int | None
) -> Declaration:
    """From `module.kernel`. Naming a block or shared size is what marks a Triton kernel."""
    count = scratch_pointers(info, len(types)) if types is not None else 0
    if not count or (block is None and shared is None):
        return Declaration(types, block, shared or 0)
    if shared is None and any(arg.value_kind == "hidden_dynamic_lds_size" for arg in info.args):
        raise LoadError(f"{info.name} uses LDS, but its size is not in the file. {TRITON_ADVICE}")
    block = info.max_flat_workgroup_size if block is None else block
    return Declaration(types, block, shared or 0, (0,) * count)


def is_triton(compiled: object) -> bool:
    return all(hasattr(compiled, name) for name in ("asm", "metadata", "src"))


def from_triton(compiled: Any) -> tuple[Image, Mapping[str, Declaration]]:
    """Reads what `triton.compile` returns, without importing Triton."""
    metadata, assembly = compiled.metadata, compiled.asm
    needs = {
        "clusters (num_ctas)": getattr(metadata, "num_ctas", 1) != 1,
        "a cooperative launch": getattr(metadata, "launch_cooperative_grid", False),
        "tensor descriptors": getattr(metadata, "tensordesc_meta", None),
    }
    for what in (what for what, needed in needs.items() if needed):
        raise LoadError(f"Triton kernel {metadata.name} needs {what}, which hsastream cannot give")
    ptx = assembly.get("ptx", "")
    if "vprintf" in ptx or "__assertfail" in ptx:  # only from PTX can its output reach the hook
        code = ptx.encode()
    else:
        code = assembly.get("hsaco") or assembly.get("cubin") or b""
    scratch = tuple(getattr(metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile"))
    block = metadata.num_warps * metadata.target.warp_size
    types, effects = _triton_types(compiled.src), triton_effects(compiled)
    if effects is not None and len(effects.written) == len(types):
        types = tuple(
            replace(ctype, const=True) if ctype.pointer and not written else ctype
            for ctype, written in zip(types, effects.written, strict=True)
        )
    return Image(code), {metadata.name: Declaration(types, block, metadata.shared, scratch)}


def triton_effects(compiled: Any) -> Effects | None:
    """None if its IR is missing, is not understood, or is not what the binary was made from."""
    if getattr(compiled.metadata, "ir_override", None):
        return None
    return find_effects(compiled.asm.get("ttir", ""))


def _triton_types(source: Any) -> tuple[CType, ...]:
    types = []
    constants = getattr(source, "constants", {})
    for index, (name, spelling) in enumerate(source.signature.items()):
        if not isinstance(spelling, str):
            raise LoadError(f"Triton parameter {name} is a tuple: pass its members one by one")
        place = (source.fn.arg_names.index(name) if hasattr(source, "fn") else index,)
        if spelling != "constexpr" and place not in constants:
            hints = dict(map(tuple, (getattr(source, "attrs", None) or {}).get(place, ())))
            divisor = hints.get("tt.divisibility", 1)
            types.append(replace(parse_type(spelling), name=str(name), divisor=divisor))
    return tuple(types)


def recorded_types(info: KernelInfo, parameters: str | None) -> tuple[CType, ...] | None:
    """The types in OpenCL's metadata, or in the parameter list of a C++ name."""
    names = [arg.type_name for arg in info.explicit_args]
    if names and all(names):
        return tuple(parse_type(str(name)) for name in names)
    return None if parameters is None else parse_signature(parameters)
