"""The kernels that store a channel's mark within a graph, or after a large copy: see `native/cuda`.

Each stores after the kernel before it has ended, and ends before the next starts. Its release
store therefore publishes all that the one wrote, and cannot be lost to a fault in the other.
"""

# From here on a mark can start while its kernel runs, and wait there for the kernel's end.
EARLY_CAPABILITY = 90

_KERNEL = """
.visible .entry {name}(.param .u64 mark_, .param .u64 value_) {{
    .reg .u64 mark, value;
    ld.param.u64 mark, [mark_];
    ld.param.u64 value, [value_];
    {wait}
    st.release.sys.global.{type} [mark], value;
    ret;
}}
"""
_TYPES = {"mark_first": "u64", "mark_next": "u8"}

# Holds a dispatch's place in a graph, with room for the most arguments that a batch takes.
_PLACEHOLDER = """
.visible .entry placeholder(.param .align 8 .b8 arguments[512]) { ret; }
"""

NAMES = (*_TYPES, "placeholder")


def start_early(capability: int) -> bool:
    return capability >= EARLY_CAPABILITY


def kernels(capability: int) -> str:
    wait = "griddepcontrol.wait;" if start_early(capability) else ""
    stores = (_KERNEL.format(name=name, type=kind, wait=wait) for name, kind in _TYPES.items())
    return "".join(stores) + _PLACEHOLDER
