"""Rewrites PTX so that printf, assert and `hs_call` go through the stream's mailbox.

The functions of `rpc.hpp` take the place of the external ones. A kernel that can reach them gets
one more parameter, which each thread first stores to shared memory, where they find it. The user's
lines keep their numbers.
"""

import re
import struct
from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_

from hsastream.backends.base import Rpc
from hsastream.backends.cuda import ptx
from hsastream.compiler.rtc import read_source

LINK = struct.Struct("<QQ")  # the hidden parameter: the mailbox, and the launch's position
# A global of this name and then the kernel's has as many bytes as the value of its `Rpc`.
RPC_VARIABLE = "hs_rpc$"
HIDDEN_KERNEL = "hs_register_limit"
PRINTF, CALL = "vprintf", "hs_call_words"

_SERVICES = {
    PRINTF: ("hs_vprintf", Rpc.PRINTS),
    "__assertfail": ("hs_assertfail", Rpc.PRINTS),
    CALL: (CALL, Rpc.CALLS),
}
_LEAST_VERSION, _LEAST_TARGET = (6, 3), 70  # for nanosleep
_PARAMETER = f".param .align 8 .b8 hs_link_parameter[{LINK.size}]"
_SHARED = f" .shared .align 16 .b8 hs_link[{LINK.size}];"
_PROLOGUE = (
    " { .reg .b64 hs_box, hs_position; ld.param.b64 hs_box, [hs_link_parameter];"
    " ld.param.b64 hs_position, [hs_link_parameter+8];"
    " st.shared.v2.b64 [hs_link], {hs_box, hs_position};"
    " bar.sync 0; }"  # without it, racecheck reports these equal stores as a race
)
_SOURCES = ("native/core/mailbox.h", "compiler/include/hs_rpc.hpp", "backends/cuda/rpc.hpp")

Edit = tuple[int, int, str]  # a range of the text, and what takes its place


def services_source() -> str:
    return "\n".join(map(read_source, _SOURCES)).replace("#pragma once", "")


def mentioned(code: bytes) -> bool:
    """Whether a cubin, PTX or a compiler's log names any function that we replace."""
    return any(name.encode() in code for name in _SERVICES)


def needs(code: bytes) -> dict[str, Rpc]:
    """By kernel, what PTX asks of the host if it is not rewritten. An assert then asks nothing."""
    outline = ptx.Outline(code.decode("latin-1"))
    kernels = (each.name for each in outline.functions if each.head["kind"] == "entry")
    reached = {name: outline.reachable(name) & {PRINTF, CALL} for name in kernels}
    return {
        kernel: reduce(or_, (_SERVICES[name][1] for name in names))
        for kernel, names in reached.items()
        if names
    }


def printing_functions(outline: ptx.Outline) -> set[str]:
    """Those that `rewrite` added for printf and assert."""
    ours = (name for name, rpc in _SERVICES.values() if rpc == Rpc.PRINTS)
    return {function for name in ours for function in outline.reachable(name)}


def rewrite(code: bytes, services: Callable[[], bytes]) -> bytes:
    """`services` gives the PTX of `services_source()`. Code that needs none comes back as it is."""
    if not mentioned(code):
        return code
    text = code.decode("latin-1")  # any bytes in comments survive
    outline = ptx.Outline(text)
    wanted = {f.name for f in outline.functions if f.head["extern"] and f.name in _SERVICES}
    header = re.search(r"\.target\s+sm_(\d+)[^.]*\.address_size\s+64", outline.code)
    if not wanted or header is None:
        return code
    edits = [
        (*header.span(1), str(max(int(header[1]), _LEAST_TARGET))),
        (header.end(), header.end(), _SHARED),
        *_redirect(outline, wanted),
    ]
    tail = ["", _definitions(services().decode())]
    for kernel in (function for function in outline.functions if function.head["kind"] == "entry"):
        reached = outline.reachable(kernel.name) & wanted
        if rpc := reduce(or_, (_SERVICES[name][1] for name in reached), Rpc.NONE):
            edits += _connect(kernel.head)
            if kernel.head["end"] == "{":
                tail.append(f".visible .global .b8 {RPC_VARIABLE}{kernel.name}[{rpc.value}];")
    text = _apply(text, edits) + "\n".join([*tail, ""])
    return ptx.with_version(text, max(ptx.version(text), _LEAST_VERSION)).encode("latin-1")


def _redirect(outline: ptx.Outline, wanted: set[str]) -> Iterator[Edit]:
    """Turns their declarations into forward declarations of ours."""
    for head in (function.head for function in outline.functions if function.name in wanted):
        if head["extern"]:
            yield head.start(), head.start() + len(".extern"), ""
        if (at := outline.code.find(".noreturn", *head.span())) >= 0:
            yield at, at + len(".noreturn"), ""
    for found in re.finditer(rf"(?<![\w$%])({'|'.join(wanted)})(?![\w$])", outline.code):
        yield *found.span(), _SERVICES[found[0]][0]


def _connect(head: re.Match[str]) -> Iterator[Edit]:
    if head["parameters"] is None:
        yield head.end("name"), head.end("name"), f"({_PARAMETER})"
    else:
        comma = ", " if head["parameters"].strip() else ""
        yield head.end("parameters"), head.end("parameters"), comma + _PARAMETER
    if head["end"] == "{":
        yield head.end(), head.end(), _PROLOGUE


def _definitions(services: str) -> str:
    """Private to the module, and under names that the user's own strings do not have."""
    body = services.partition(".address_size 64")[2].rstrip("\0")
    body = re.sub(r"\.maxntid.*", ".maxnreg 32", body)
    return re.sub(r"\.(visible|weak)\s+", "", body).replace("$str", "$hs_str")


def _apply(text: str, edits: list[Edit]) -> str:
    parts: list[str] = []
    at = 0
    for start, end, replacement in sorted(edits):
        parts += (text[at:start], replacement)
        at = end
    return "".join(parts) + text[at:]
