"""Reads what `triton.compile` returns, without importing Triton."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hsastream.args.declaration import Declaration
from hsastream.compiler.base import Image
from hsastream.compiler.ctype import CType, parse_type
from hsastream.errors import LoadError
from hsastream.triton_support.ir import Effects, find_effects


def is_triton(compiled: object) -> bool:
    return all(hasattr(compiled, name) for name in ("asm", "metadata", "src"))


def from_triton(compiled: Any) -> tuple[Image, Mapping[str, Declaration]]:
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
