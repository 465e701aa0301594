// Lets the rest of a group run while one work-item waits in a loop for a flag or a lock.
#pragma once
#include "warp.hpp"

namespace hs_cpu {

constexpr unsigned polls_in_a_turn = 1024;
__attribute__((unused)) static __thread unsigned polls;

// symbols.py looks for this one too.
extern "C" void hs_cpu_polls();

HS_UNTRACED __attribute__((noinline, unused)) static void give_way() {
#ifndef HS_CPU_FIRST_PASS
    if (!running || *work->in_rpc) return;
    uint3 index = threadIdx; // not the fiber's own, if that plays several work-items
    meet(holds_its_warp, spin_site, 0, false);
    threadIdx = index;
#endif
}

// Comes before each atomic and each volatile read. Giving way is harmless, so it is done now and
// then without asking whether the work-item really waits. The detector has its own rule.
HS_INLINE void poll() {
#if defined(HS_CPU_FIRST_PASS)
    hs_cpu_polls();
#elif !defined(HS_CPU_CHECKED)
    if (__builtin_expect(++polls % polls_in_a_turn == 0, false)) give_way();
#endif
}

} // namespace hs_cpu
