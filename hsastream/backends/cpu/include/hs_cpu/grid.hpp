// The barrier of a cooperative grid. native/cpu/crew.c does the waiting.
#pragma once
#include "fibers.hpp"

// A kernel that reaches this is launched cooperatively. See symbols.py.
extern "C" void hs_cpu_syncs_grid();

namespace hs_cpu {

HS_UNTRACED __attribute__((noinline, unused)) static bool is_cooperative() { return work->member; }

// The first work-item to call this after a barrier waits on behalf of its group.
HS_UNTRACED __attribute__((noinline, unused)) static void await_grid() {
    if (!work->member) fail("grid.sync() in a launch that is not cooperative");
    if (!group->counting.yes++) work->sync_grid(work);
}

} // namespace hs_cpu

template <class Grid> HS_INLINE void hs_grid_sync(Grid) {
#ifdef HS_CPU_FIRST_PASS
    hs_cpu_syncs_grid();
#endif
    __syncthreads();
    hs_cpu::await_grid();
    __syncthreads();
}

template <class Grid> HS_INLINE bool hs_grid_is_valid(Grid) { return hs_cpu::is_cooperative(); }
