// Lets the rest of a group run while one work-item waits in a loop for a flag or a lock.
#pragma once
#include "warp.hpp"

namespace hs_cpu {

constexpr unsigned polls_in_a_turn = 1024;

HS_UNTRACED __attribute__((noinline, unused)) static void give_way() {
    if (running && !*work->in_rpc) meet(holds_its_warp, spin_site, 0, false);
}

// Comes before each atomic and each volatile read. Giving way is harmless, so it is done now and
// then without asking whether the work-item really waits. The detector has its own rule.
HS_INLINE void poll() {
#if defined(HS_CPU_FIRST_PASS)
    hs_cpu_needs_fibers();
#elif !defined(HS_CPU_CHECKED)
    static __thread unsigned polls;
    if (__builtin_expect(++polls % polls_in_a_turn == 0, false)) give_way();
#endif
}

} // namespace hs_cpu
