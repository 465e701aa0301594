// Small copies and fills. native/hsa/blits.c writes their packets, and has the same constants.
// They take no hidden argument and no scratch memory, so they run on any queue as it is.
#define KERNEL extern "C" __global__ void

constexpr unsigned GROUP = 256, WIDTH = 16;

struct Blit {
    char* target;
    const char* source;
    unsigned size, period;
    unsigned long long low, high;
};

static __device__ unsigned item() {
    return __builtin_amdgcn_workgroup_id_x() * GROUP + __builtin_amdgcn_workitem_id_x();
}

KERNEL hs_blit_copy(Blit blit) {
    unsigned at = item() * WIDTH;
    if (at + WIDTH <= blit.size) {
        __builtin_memcpy(blit.target + at, blit.source + at, WIDTH);
        return;
    }
#pragma clang loop unroll(disable) vectorize(disable)
    for (; at < blit.size; at++)
        blit.target[at] = blit.source[at];
}

// For a pattern whose size divides WIDTH. `low` and `high` hold it, repeated.
KERNEL hs_blit_fill(Blit blit) {
    unsigned at = item() * WIDTH;
    if (at + WIDTH <= blit.size) {
        unsigned long long words[] = {blit.low, blit.high};
        __builtin_memcpy(blit.target + at, words, WIDTH);
        return;
    }
#pragma clang loop unroll(disable) vectorize(disable)
    for (; at < blit.size; at++)
        blit.target[at] = (at & 8 ? blit.high : blit.low) >> at % 8 * 8;
}

// For any other pattern, which is at `source`.
KERNEL hs_blit_repeat(Blit blit) {
    unsigned at = item();
    if (at < blit.size) blit.target[at] = blit.source[at % blit.period];
}
