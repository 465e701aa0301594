// Runs a warp in lockstep at each volatile access to shared memory, as older reductions assume.
#pragma once
#include "warp.hpp"

namespace hs_cpu {

// This is traced, which adds the place of the access to the lane's path.
__attribute__((noinline, no_sanitize_thread)) static void keep_step(unsigned site) {
    meet(~0u, site, 0, false);
}

// Whether the lane has looked at one address very often, and changed nothing. Strict lockstep would
// then hang, as the lane that holds a lock or sets a flag may be further on.
HS_UNTRACED static inline bool spins(const volatile void *address, bool changes) {
    static __thread const volatile void *watched[warpSize];
    static __thread unsigned looks[warpSize];
    unsigned lane = lane_of(running);
    if (changes || watched[lane] != address) watched[lane] = address, looks[lane] = 0;
    return ++looks[lane] > 4096;
}

HS_UNTRACED static inline void after_exchange(const volatile void *address, bool changed) {
    if (running && !*work->in_rpc && spins(address, changed)) keep_step(spin_site);
}

// Shared memory is thread-local, so it lies around any other thread-local of the module.
HS_UNTRACED static inline bool is_shared(void *address) {
    return uintptr_t(address) - uintptr_t(&group) + HS_CPU_SHARED_SPAN < 2 * HS_CPU_SHARED_SPAN;
}

} // namespace hs_cpu
