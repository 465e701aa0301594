"""Instantiates kernel templates, with source that follows the user's.

Each instance gets an empty kernel whose parameter's type holds its address. That makes the compiler
emit it, and the probe of the parameter then tells which kernel the user's text means, whatever
typedefs, macros and default arguments it involves.
"""

import re
from collections.abc import Mapping, Sequence

from hsastream.compiler.demangle import demangle, demangle_type

_MARKER = "hs_instance_"


def instantiate(instances: Sequence[str]) -> str:
    if not instances:
        return ""
    lines = ["", "", "template <class hs_type, hs_type> struct hs_instance;"]
    for index, text in enumerate(instances):
        address = "&" + " ".join(text.split())
        parameter = f"hs_instance<decltype({address}), {address} >*"
        lines.append(f'#line {index + 1} "instances"')
        lines.append(f'extern "C" __global__ void {_MARKER}{index}({parameter}) {{}}')
    return "\n".join([*lines, ""])


def is_marker(symbol: str) -> bool:
    return re.fullmatch(rf"{_MARKER}\d+", symbol) is not None


def find_instances(
    instances: Sequence[str], probes: Mapping[str, str], symbols: Sequence[str]
) -> dict[str, str]:
    """The linker name of each instance that is one of these kernels."""
    found = {}
    for index, text in enumerate(instances):
        spelled = demangle_type(probes.get(f"{_MARKER}{index}", "")) or ""
        for symbol in symbols:
            if f", &({demangle(symbol)})>" in spelled:
                found[text] = symbol
    return found
