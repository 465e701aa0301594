/* Keeps the thread off the event loop's core. Both spin, so on one core each takes the other's
 * time.
 *
 * Linux puts a thread on the core that woke it whenever no other is idle, as while a BLAS library's
 * threads spin. */
#include "engine.h"
#include <sched.h>

void hs_cuda_note_core(hs_cuda_engine *engine) {
    atomic_store_explicit(&engine->producer_core, sched_getcpu(), memory_order_relaxed);
}

/* False if the thread may run nowhere else. */
static bool leave_core(int core) {
    cpu_set_t allowed, others;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return false;
    others = allowed;
    CPU_CLR(core, &others);
    if (!CPU_COUNT(&others) || sched_setaffinity(0, sizeof others, &others)) return false;
    sched_setaffinity(0, sizeof allowed, &allowed);
    return true;
}

void hs_cuda_avoid_producer(hs_cuda_engine *engine) {
    if (atomic_load_explicit(&engine->producer_core, memory_order_relaxed) < 0) return;
    int core = atomic_exchange(&engine->producer_core, -1);
    engine->crowded = sched_getcpu() == core && !leave_core(core);
    for (hs_cuda_channel *channel = atomic_load(&engine->channels); channel;
         channel = channel->next)
        if (channel->ring->crowded != engine->crowded) channel->ring->crowded = engine->crowded;
}
