"""Finds a cubin's variables, and which of them its kernels use.

A cubin's kernels share one table of addresses, so only the PTX that it was made from can tell.
"""

import io
import re
from collections import defaultdict

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from hsastream.abi import usage
from hsastream.abi.references import References, Variable
from hsastream.backends.cuda import binary, ptx

GRID_WORKSPACE = "%envreg1"  # the register in which a cooperative launch passes its barrier
_NAME = re.compile(r"(?<![\w$%.])[A-Za-z_$%][\w$]*")


def references(*cubins: bytes) -> list[References]:
    """Of each of the cubins that has variables."""
    return [
        usage.references(cubin, _variables(cubin), binary.kernel_names(cubin))
        for cubin in cubins
        if binary.has_variables(cubin)
    ]


def _variables(cubin: bytes) -> dict[int, Variable]:
    sections = list(ELFFile(io.BytesIO(cubin)).iter_sections())
    homes = {index: section.name for index, section in enumerate(sections)}
    table = next(each for each in sections if isinstance(each, SymbolTableSection))
    return {
        node: Variable(symbol.name, symbol["st_size"], home.startswith(".nv.global"))
        for node, symbol in enumerate(table.iter_symbols())
        if (home := homes.get(symbol["st_shndx"], "")).startswith(binary.VARIABLE_SECTIONS)
        and symbol["st_size"]
        and not symbol.name.startswith(binary.NOT_VARIABLES)
    }


def report(cubin: bytes, code: bytes) -> usage.Usage:
    """What the PTX says that the cubin cannot. It is empty if there is nothing."""
    return usage_in(code) if GRID_WORKSPACE.encode() in code or binary.has_variables(cubin) else {}


def grid_users(cubin: bytes) -> set[str]:
    """The kernels that are known to synchronise their grid."""
    uses = usage.attached(cubin)
    direct = {name for name, used in uses.items() if GRID_WORKSPACE in used}
    return direct | {name for name, used in uses.items() if not direct.isdisjoint(used)}


def usage_in(code: bytes) -> usage.Usage:
    """Of PTX, in which every use of a variable spells its name."""
    outline = ptx.Outline(code.decode("latin-1"))
    text, at, declarations = outline.code, 0, []
    uses: defaultdict[str, set[str]] = defaultdict(set, {GRID_WORKSPACE: set()})
    for function in outline.functions:
        declarations += text[at : function.head.start()].split(";")
        at = function.end
        uses[function.name].update(_NAME.findall(text, function.head.end(), at))
        if function.head["kind"] == "entry":
            uses[function.name] |= outline.reachable(function.name)
    for declaration in (*declarations, *text[at:].split(";")):
        declared, _, value = declaration.partition("=")
        for name in _NAME.findall(declared):
            uses[name].update(_NAME.findall(value))
    return {name: used & uses.keys() for name, used in uses.items()}
