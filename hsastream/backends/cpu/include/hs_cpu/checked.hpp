// Tells the detector (native/cpu/check.h) what a checked kernel does, and obeys its verdicts.
#pragma once
#include "../../../../native/cpu/check.h"

namespace hs_cpu {

// Null if the launch is not checked. Its address is the anchor of the module's thread-locals.
__attribute__((used)) static __thread hs_detector *detector;

// All that an access needs, in one place, as each use of a thread-local is a call.
struct Watcher {
    const hs_cpu_work *work; // null unless a checked work-item is running
    unsigned item;
};
static __thread Watcher watcher;

#define HS_TELL(call, ...) hs_cpu::work->calls->call(hs_cpu::detector, ##__VA_ARGS__)
#define HS_ITEM hs_cpu::watcher.item
// Our own RPC code is left alone, and so is all that runs outside a work-item.
#define HS_WATCHING (hs_cpu::watcher.work && !*hs_cpu::watcher.work->in_rpc)

// Returns whether the work-items go on.
HS_UNTRACED static inline bool obey(hs_verdict verdict) {
    if (verdict == HS_STOP) work->fail("the check found a fault");
    return verdict != HS_ABANDON;
}

HS_UNTRACED __attribute__((noinline, unused)) static void arrive(unsigned event) {
    const Watcher now = watcher;
    if (now.work)
        now.work->calls->arrive(now.work->detector, now.item, event, __builtin_frame_address(0));
}

HS_UNTRACED __attribute__((noinline, unused)) static void read_absent(unsigned lane) {
    if (detector && running->site == any_site)
        obey(HS_TELL(read_absent, HS_ITEM, lane, running->mask));
}

HS_UNTRACED static inline bool pass_warp(const Fiber *lanes, unsigned active) {
    const Fiber &leader = lanes[__builtin_ctz(active)];
    if (!detector || leader.site == spin_site) return true;
    unsigned mask = leader.site == any_site ? leader.mask : active;
    return obey(HS_TELL(pass_warp, lanes - group->fibers, active, mask));
}

HS_UNTRACED static inline bool pass_barrier() { return !detector || obey(HS_TELL(pass_barrier)); }

HS_UNTRACED static inline void start_group(uint64_t number, unsigned size) {
    if (!detector) return;
    HS_TELL(start_group, work, &detector, number, size);
    watcher = {work, 0};
}

} // namespace hs_cpu
