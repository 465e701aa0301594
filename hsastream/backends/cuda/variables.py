"""Finds a cubin's variables, and which of them its kernels use.

A cubin's kernels share one table of addresses, so only the PTX that it was made from can tell.
The same report says which kernels synchronise their grid, and which may spin on memory.
"""

import io
import re
from collections import defaultdict

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from hsastream.abi import usage
from hsastream.abi.references import References, Variable
from hsastream.backends.cuda import binary, ptx, rpc

GRID_WORKSPACE = "%envreg1"  # the register in which a cooperative launch passes its barrier
POLLING = "<polls>"  # what a function that polls memory is said to use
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


def grid_users(cubin: bytes) -> set[str]:
    """The kernels that are known to synchronise their grid."""
    return _users(usage.attached(cubin), GRID_WORKSPACE)


def never_waiting(cubin: bytes) -> set[str]:
    """The kernels that are known not to wait for the host or for another kernel."""
    uses = usage.attached(cubin)
    return uses.keys() - _users(uses, POLLING) if POLLING in uses else set()


def _users(uses: usage.Usage, what: str) -> set[str]:
    direct = {name for name, used in uses.items() if what in used}
    return direct | {name for name, used in uses.items() if not direct.isdisjoint(used)}


def usage_in(code: bytes) -> usage.Usage:
    """Of PTX, in which every use of a variable spells its name."""
    outline = ptx.Outline(code.decode("latin-1"))
    text, at, declarations = outline.code, 0, []
    uses: defaultdict[str, set[str]] = defaultdict(set, {GRID_WORKSPACE: set(), POLLING: set()})
    printing = rpc.printing_functions(outline)  # they wait only for the event loop
    for function in outline.functions:
        declarations += text[at : function.head.start()].split(";")
        at = function.end
        uses[function.name].update(_NAME.findall(text, function.head.end(), at))
        if function.name not in printing and outline.polls(function):
            uses[function.name].add(POLLING)
        if function.head["kind"] == "entry":
            uses[function.name] |= outline.reachable(function.name)
    for declaration in (*declarations, *text[at:].split(";")):
        declared, _, value = declaration.partition("=")
        for name in _NAME.findall(declared):
            uses[name].update(_NAME.findall(value))
    return {name: used & uses.keys() for name, used in uses.items()}
