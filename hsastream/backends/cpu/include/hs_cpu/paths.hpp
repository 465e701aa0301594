// How far each work-item has come, which tells the lanes that a GPU would run together.
//
// In a traced module (see lockstep.py) the code is in the order of the source, and each basic block
// reports itself. A path lists, for each open call, the turns of its open loops and then its block.
#pragma once
#include "state.hpp"

#if !defined(HS_CPU_TRACED) && !defined(HS_CPU_HOOKED) && !defined(HS_CPU_CHECKED)
#define HS_UNTRACED
#elif defined(__clang__)
#define HS_UNTRACED                                                                                \
    __attribute__((no_sanitize("coverage", "alignment"), disable_sanitizer_instrumentation))
#else
#define HS_UNTRACED __attribute__((no_sanitize_coverage, no_sanitize("thread", "alignment")))
#endif

namespace hs_cpu {

// Staggered, or the tops of all stacks would compete for one set of the cache.
HS_UNTRACED HS_INLINE char *stack_top(size_t item) {
    return work->stacks + (item + 1) * HS_CPU_STACK_SIZE - item * 3 % 61 * 64 - 48;
}

#ifdef HS_CPU_TRACED
static __thread char *traced_stacks; // unlike `work`, this stays valid between launches

struct alignas(16) Path {
    static constexpr unsigned capacity = 128;
    unsigned depth;
    struct Step {
        uintptr_t frame, caller;
        uintptr_t block, turns; // a loop has turns, and goes by its last block
    } steps[capacity];
};

// A path lies above its fiber's stack.
HS_UNTRACED HS_INLINE Path &path_of(size_t item) { return ((Path *)stack_top(item))[-1]; }

// Negative if `a` is behind `b`, and 0 if they are at the same place in the same turn.
HS_UNTRACED HS_INLINE int compare(const Path &a, const Path &b) {
    for (unsigned i = 0; i < a.depth && i < b.depth; i++) {
        const Path::Step &x = a.steps[i], &y = b.steps[i];
        if (x.caller != y.caller) return x.caller < y.caller ? -1 : 1;
        if (x.block != y.block) return x.block < y.block ? -1 : 1;
        if (x.turns != y.turns) return x.turns < y.turns ? -1 : 1;
    }
    return int(b.depth) - int(a.depth);
}

HS_UNTRACED HS_INLINE void advance(Path &path, uintptr_t frame, uintptr_t block) {
    uintptr_t caller = ((uintptr_t *)frame)[1];
    Path::Step *first = path.steps, *end = first + path.depth;
    while (end > first && (end[-1].frame < frame || // calls that have returned
                           (end[-1].frame == frame && end[-1].caller != caller)))
        end--;
    if (end > first && end[-1].frame == frame) {
        uintptr_t last = (--end)->block;
        if (block > last) {
            while (end > first && end[-1].frame == frame && end[-1].block < block)
                end--; // loops that have ended
        } else if (end > first && end[-1].frame == frame && end[-1].block == last) {
            end[-1].turns++;
        } else {
            (end++)->turns = 1;
        }
    }
    if (end < first + Path::capacity) *end++ = {frame, caller, block, 0};
    path.depth = end - first;
}

extern "C" HS_UNTRACED __attribute__((used, noinline)) void __sanitizer_cov_trace_pc() {
    uintptr_t frame = *(uintptr_t *)__builtin_frame_address(0);
    size_t item = (frame - (uintptr_t)traced_stacks) / HS_CPU_STACK_SIZE;
    if (traced_stacks && item < HS_CPU_MAX_GROUP)
        advance(path_of(item), frame, (uintptr_t)__builtin_return_address(0));
}
#endif

} // namespace hs_cpu
