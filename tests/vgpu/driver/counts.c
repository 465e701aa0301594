/* Counts what takes time on hardware and none here. Any thread may call these. */
#include "driver.h"

static u64 counts[COUNTED_COUNT];

void count(enum counted what) { __atomic_fetch_add(&counts[what], 1, __ATOMIC_SEQ_CST); }

void count_fences(u16 header) {
    if (BITS(header, HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE, 2) == HSA_FENCE_SCOPE_SYSTEM)
        count(SYSTEM_ACQUIRES);
    if (BITS(header, HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE, 2) == HSA_FENCE_SCOPE_SYSTEM)
        count(SYSTEM_RELEASES);
}

EXPORT void vgpu_take_counts(u64 *taken) {
    for (u32 what = 0; what < COUNTED_COUNT; what++)
        taken[what] = __atomic_exchange_n(&counts[what], 0, __ATOMIC_SEQ_CST);
}
