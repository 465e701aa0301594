"""The kernels behind copies and fills. They are PTX, so that opening a device needs no NVRTC.

Each `repeat` does `target[i] = source[i % period]` for words of one size. `transfer` copies bytes,
or with no source fills them with a pattern of 16. It moves 16 at a time if both sides allow.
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
_TRANSFER = """
.visible .entry transfer(.param .u64 target_, .param .u64 size_, .param .u64 source_,
                         .param .u64 low_, .param .u64 high_) {
    .reg .u64 target, size, source, low, high, first, stride, whole, i, address, a, b;
    .reg .u32 group, groups, block, item, shift, byte;
    .reg .pred copies, past, upper;
    ld.param.u64 target, [target_];
    ld.param.u64 size, [size_];
    ld.param.u64 source, [source_];
    ld.param.u64 low, [low_];
    ld.param.u64 high, [high_];
    mov.u32 group, %ctaid.x;
    mov.u32 groups, %nctaid.x;
    mov.u32 block, %ntid.x;
    mov.u32 item, %tid.x;
    cvt.u64.u32 first, item;
    mad.wide.u32 first, group, block, first;
    mul.wide.u32 stride, groups, block;
    setp.ne.u64 copies, source, 0;
    or.b64 a, target, source;
    and.b64 a, a, 15;
    setp.ne.u64 past, a, 0;
    and.b64 whole, size, -16;
    selp.u64 whole, 0, whole, past;
    shl.b64 i, first, 4;
    mov.u64 a, low;
    mov.u64 b, high;
words:
    setp.ge.u64 past, i, whole;
    @past bra rest;
    add.u64 address, source, i;
    @copies ld.global.v2.u64 {a, b}, [address];
    add.u64 address, target, i;
    st.global.v2.u64 [address], {a, b};
    mad.lo.u64 i, stride, 16, i;
    bra words;
rest:
    add.u64 i, whole, first;
bytes:
    setp.ge.u64 past, i, size;
    @past ret;
    and.b64 a, i, 8;
    setp.ne.u64 upper, a, 0;
    selp.u64 a, high, low, upper;
    cvt.u32.u64 shift, i;
    and.b32 shift, shift, 7;
    shl.b32 shift, shift, 3;
    shr.u64 a, a, shift;
    cvt.u32.u64 byte, a;
    add.u64 address, source, i;
    @copies ld.global.u8 byte, [address];
    add.u64 address, target, i;
    st.global.u8 [address], byte;
    add.u64 i, i, stride;
    bra bytes;
}
"""

NAMES = (*(f"repeat_{size}" for size in _WORDS), "transfer")
KERNELS = _TRANSFER + "".join(
    _KERNEL.format(size=size, type=kind, word=word) for size, (kind, word) in _WORDS.items()
)
