/* Finds whether the thread has a core to itself, and keeps it off the event loop's.
 *
 * Both spin, so on one core each takes the other's time. Linux puts a thread on the core that woke
 * it, though another may be idle by then. With none idle, as while a BLAS library's threads spin,
 * the thread would wait out whole time slices on any other, so it stays and stands by. */
#include "engine.h"
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>

enum { LOOK_EVERY_NS = 2000000 };

void hs_cuda_note_core(hs_cuda_engine *engine) {
    atomic_store_explicit(&engine->producer_core, sched_getcpu(), memory_order_relaxed);
}

/* The machine's threads that want to run just now, or 0 if it does not say. */
static int runnable_threads(void) {
    char text[128] = "";
    int count = 0, file = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    if (read(file, text, sizeof text - 1) > 0) sscanf(text, "%*s %*s %*s %d", &count);
    close(file);
    return count;
}

static bool leave_core(int core) {
    cpu_set_t allowed, others;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return false;
    others = allowed;
    CPU_CLR(core, &others);
    if (!CPU_COUNT(&others) || sched_setaffinity(0, sizeof others, &others)) return false;
    sched_setaffinity(0, sizeof allowed, &allowed);
    return true;
}

bool hs_cuda_cores_are_short(void) {
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) == 1) return true;
    static _Atomic long cores;
    if (!cores) cores = sysconf(_SC_NPROCESSORS_ONLN);
    return runnable_threads() > cores;
}

void hs_cuda_look_at_cores(hs_cuda_engine *engine, uint64_t now) {
    bool noted = atomic_load_explicit(&engine->producer_core, memory_order_relaxed) >= 0;
    int core = noted ? atomic_exchange(&engine->producer_core, -1) : -1;
    bool shared = noted ? sched_getcpu() == core : engine->crowded;
    if (now - engine->cores_seen_at > LOOK_EVERY_NS || (shared && !engine->contended)) {
        engine->cores_seen_at = now;
        engine->contended = hs_cuda_cores_are_short();
    }
    if (shared && !engine->contended) {
        shared = noted && !leave_core(core);
        engine->contended = shared;
    }
    if (shared != engine->crowded) engine->crowded = shared;
    hs_cuda_ask_attendance(engine, engine->contended);
}
