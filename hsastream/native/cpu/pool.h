/* Helper threads, shared by a device's queues, that spread a large launch over the cores.
 *
 * Any queue's thread may run a job. Linking it under the lock publishes it. That thread claims
 * groups like any helper, so a job finishes even when every helper is held by another. Helpers
 * prefer the highest priority, and leave a lower job for it between runs of groups. */
#pragma once
#include "core/ring.h"
#include "worker.h"
#include <sched.h>

/* How long an idle thread looks for more work before it sleeps. */
#define HS_SPIN_NANOSECONDS 50000
/* How long the other groups of a failed launch have to finish, and to say what they have to say. */
#define HS_GRACE_NANOSECONDS 200000000

typedef struct hs_job {
    hs_cpu_kernel *kernel;
    hs_cpu_work work;
    uint64_t groups;
    hs_cpu_priority priority;
    char *reason;     /* written by the first to fail */
    hs_worker *owner; /* its queue's thread */

    struct hs_job *next;
    _Atomic uint64_t claimed;
    _Atomic uint32_t helpers, running; /* the latter counts the owner too */
    _Atomic bool failed, interrupted;  /* the latter if that was its first failure */
} hs_job;

/* How many stacks a thread needs to run one of its groups. */
uint32_t hs_job_fibers(const hs_job *job);
/* Whether this is its first failure. */
bool hs_job_fail(hs_job *job, const char *reason);

typedef struct {
    uint32_t cores;
    _Atomic bool stopping;

    HS_OWN_LINE pthread_mutex_t lock;
    hs_job *jobs;
    struct hs_helper *helpers; /* started by the first large launch, or by hs_pool_start */
    uint32_t helper_count;
    _Atomic uint32_t offers, sleepers;
    _Atomic hs_cpu_priority highest; /* among `jobs` */
} hs_pool;

void hs_pool_init(hs_pool *pool, uint32_t cores);
/* Starts the helpers now. They inherit the niceness of the thread that starts them. */
void hs_pool_start(hs_pool *pool);
/* False if a group failed. Once the pool is stopping, groups may be left out. */
bool hs_pool_run(hs_pool *pool, hs_job *job);
/* The same, with no helpers. */
bool hs_pool_run_alone(hs_pool *pool, hs_job *job);
/* One try, from any thread, at ending the running groups of a job that has failed. */
void hs_pool_interrupt(hs_pool *pool, hs_job *job);
void hs_pool_stop(hs_pool *pool);
/* After hs_pool_stop, when no job is running. */
void hs_pool_join(hs_pool *pool);

/* One step of a brief busy wait: false once it has lasted long enough. */
typedef struct {
    uint32_t steps;
    uint64_t deadline;
} hs_patience;

static inline bool hs_keep_spinning(hs_patience *patience) {
    hs_pause();
    if (++patience->steps % 32) return true;
    sched_yield(); /* whoever we wait for may need this very core */
    uint64_t now = hs_nanoseconds();
    if (!patience->deadline) patience->deadline = now + HS_SPIN_NANOSECONDS;
    return now < patience->deadline;
}
