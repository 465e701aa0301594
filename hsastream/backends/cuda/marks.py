"""Two kernels that `native/cuda` needs: one stores a channel's mark after a large copy, and the
other holds a dispatch's place in a graph, with room for the most arguments that a batch takes."""

NAMES = ("mark", "placeholder")
KERNELS = """
.visible .entry mark(.param .u64 word_, .param .u64 value_) {
    .reg .u64 word, value;
    ld.param.u64 word, [word_];
    ld.param.u64 value, [value_];
    st.release.sys.global.u64 [word], value;
    ret;
}
.visible .entry placeholder(.param .align 8 .b8 arguments[512]) { ret; }
"""
