"""The kernels behind the fills and copies that the driver cannot queue.

Each does `target[i] = source[i % period]` for words of one size. They are PTX, so that opening a
device needs no NVRTC.
"""

_WORDS = {
    1: ("b8", "w0"),
    2: ("b16", "w0"),
    4: ("b32", "w0"),
    8: ("v2.b32", "{w0, w1}"),
    16: ("v4.b32", "{w0, w1, w2, w3}"),
}
_KERNEL = """
.visible .entry repeat_{size}(.param .u64 target_, .param .u64 count_,
                              .param .u64 source_, .param .u64 period_) {{
    .reg .u64 target, count, source, period, i, j, stride, step, address;
    .reg .u32 group, groups, block, item;
    .reg .b32 w<4>;
    .reg .pred past;
    ld.param.u64 target, [target_];
    ld.param.u64 count, [count_];
    ld.param.u64 source, [source_];
    ld.param.u64 period, [period_];
    mov.u32 group, %ctaid.x;
    mov.u32 groups, %nctaid.x;
    mov.u32 block, %ntid.x;
    mov.u32 item, %tid.x;
    cvt.u64.u32 i, item;
    mad.wide.u32 i, group, block, i;
    mul.wide.u32 stride, groups, block;
    rem.u64 j, i, period;
    rem.u64 step, stride, period;
next:
    setp.ge.u64 past, i, count;
    @past ret;
    mad.lo.u64 address, j, {size}, source;
    ld.global.nc.{type} {word}, [address];
    mad.lo.u64 address, i, {size}, target;
    st.global.{type} [address], {word};
    add.u64 i, i, stride;
    add.u64 j, j, step;
    setp.ge.u64 past, j, period;
    @past sub.u64 j, j, period;
    bra next;
}}
"""

NAMES = tuple(f"repeat_{size}" for size in _WORDS)
KERNELS = "".join(
    _KERNEL.format(size=size, type=kind, word=word) for size, (kind, word) in _WORDS.items()
)
