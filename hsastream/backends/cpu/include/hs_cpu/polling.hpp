// Lets the rest of a group, and of a cooperative grid, run while a work-item waits in a loop.
#pragma once
#include "warp.hpp"

namespace hs_cpu {

constexpr unsigned polls_in_a_turn = 1024;
__attribute__((unused)) static __thread unsigned polls;

// symbols.py looks for this one too.
extern "C" void hs_cpu_polls();

HS_UNTRACED __attribute__((noinline, unused)) static void
give_way([[maybe_unused]] const volatile void *polled) {
#ifndef HS_CPU_FIRST_PASS
    if (!running || *work->in_rpc) return;
    if (work->member) work->give_way(work, polled);
    uint3 index = threadIdx; // not the fiber's own, if that plays several work-items
    meet(holds_its_warp, spin_site, 0, false);
    threadIdx = index;
#endif
}

// Comes before each atomic and each volatile read. Giving way is harmless, so it is done now and
// then without asking whether the work-item really waits. The detector has its own rule.
HS_INLINE void poll([[maybe_unused]] const volatile void *address) {
#if defined(HS_CPU_FIRST_PASS)
    hs_cpu_polls();
#elif !defined(HS_CPU_CHECKED)
    if (__builtin_expect(++polls % polls_in_a_turn == 0, false)) give_way(address);
#endif
}

} // namespace hs_cpu
