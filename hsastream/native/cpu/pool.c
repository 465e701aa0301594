#include "pool.h"
#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* A launch shorter than this is over before a sleeping helper could join it. */
#define WORTH_SHARING_NANOSECONDS 30000
/* A helper can leave for more urgent work only between runs of groups, so those are kept short. */
#define LONGEST_RUN_NANOSECONDS 500000

typedef struct hs_helper {
    hs_worker worker;
    hs_pool *pool;
} hs_helper;

void hs_pool_init(hs_pool *pool, uint32_t cores) {
    *pool = (hs_pool){.cores = cores, .lock = PTHREAD_MUTEX_INITIALIZER};
}

uint32_t hs_job_fibers(const hs_job *job) {
    const uint32_t *block = job->work.block;
    return job->kernel->uses_fibers ? block[0] * block[1] * block[2] : 0;
}

bool hs_job_fail(hs_job *job, const char *reason) {
    bool first = !atomic_exchange(&job->failed, true);
    if (first) strcpy(job->reason, reason);
    return first;
}

static bool run_groups(hs_worker *worker, hs_job *job, uint64_t first, uint64_t end) {
    if (hs_worker_run(worker, job, job->kernel, job->work, first, end)) return true;
    hs_job_fail(job, worker->reason);
    return false;
}

void hs_pool_interrupt(hs_pool *pool, hs_job *job) {
    pthread_mutex_lock(&pool->lock);
    hs_worker_interrupt(job->owner, job, job->kernel, pool->stopping);
    for (uint32_t i = 0; i < pool->helper_count; i++)
        hs_worker_interrupt(&pool->helpers[i].worker, job, job->kernel, pool->stopping);
    pthread_mutex_unlock(&pool->lock);
}

/* The groups that are still running may be waiting for one that failed, or that will never start.
 * A copy or a fill, which has no probe, waits for nothing. */
static void stop_others(hs_pool *pool, hs_job *job) {
    uint64_t deadline = hs_nanoseconds() + HS_GRACE_NANOSECONDS;
    while (job->running && job->kernel->probe) {
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
        if (hs_nanoseconds() >= deadline) hs_pool_interrupt(pool, job);
    }
}

/* Runs shrink, so that all threads end together. */
static uint64_t run_length(const hs_pool *pool, const hs_job *job, uint64_t first) {
    uint64_t pace = __atomic_load_n(&job->kernel->group_nanoseconds, __ATOMIC_RELAXED);
    uint64_t length = (job->groups - first) / (8 * pool->cores);
    if (pace && length > LONGEST_RUN_NANOSECONDS / pace) length = LONGEST_RUN_NANOSECONDS / pace;
    return length + 1;
}

/* Claims runs of groups, and returns how many groups it ran. A helper gives the count of `offers`
 * at which it chose this job, and stops if a later one may be more urgent. */
static uint64_t run_share(hs_pool *pool, hs_worker *worker, hs_job *job, uint32_t seen) {
    uint64_t ran = 0, first = job->claimed;
    bool failed = false;
    job->running++;
    while (first < job->groups && !job->failed && !pool->stopping) {
        if (worker != job->owner && pool->highest > job->priority && pool->offers != seen) break;
        uint64_t count = run_length(pool, job, first);
        if (!atomic_compare_exchange_weak(&job->claimed, &first, first + count)) continue;
        failed = !run_groups(worker, job, first, first + count);
        ran += count;
        first = job->claimed;
    }
    job->running--;
    if (failed) stop_others(pool, job);
    return ran;
}

static bool outranks(const hs_job *job, const hs_job *other) {
    if (job->priority != other->priority) return job->priority > other->priority;
    return job->helpers < other->helpers;
}

/* Joins the most urgent unfinished job, and of those the one that has the fewest helpers. */
static hs_job *join_job(hs_pool *pool) {
    hs_job *best = NULL;
    pthread_mutex_lock(&pool->lock);
    for (hs_job *job = pool->jobs; job; job = job->next)
        if (job->claimed < job->groups && !job->failed && (!best || outranks(job, best)))
            best = job;
    if (best) best->helpers++;
    pthread_mutex_unlock(&pool->lock);
    return best;
}

static void await_offer(hs_pool *pool, uint32_t seen) {
    for (hs_patience patience = {0}; hs_keep_spinning(&patience);)
        if (pool->offers != seen) return;
    pool->sleepers++;
    while (pool->offers == seen)
        hs_futex_wait(&pool->offers, seen, NULL);
    pool->sleepers--;
}

static void *helper_main(void *argument) {
    hs_helper *helper = argument;
    hs_pool *pool = helper->pool;
    for (uint32_t seen = pool->offers; !pool->stopping; seen = pool->offers) {
        hs_job *job = join_job(pool);
        bool able = job && hs_worker_reserve(&helper->worker, hs_job_fibers(job), false);
        if (able) run_share(pool, &helper->worker, job, seen);
        /* The job may be gone by the time of the wake, which only uses its address. */
        if (job && --job->helpers == 0) hs_futex_wake(&job->helpers, 1);
        if (!able) await_offer(pool, seen);
    }
    return NULL;
}

/* Helpers that cannot be had only make launches slower. */
static void start_helpers(hs_pool *pool) {
    pool->helpers = calloc(pool->cores - 1, sizeof *pool->helpers);
    while (pool->helpers && pool->helper_count < pool->cores - 1) {
        hs_helper *helper = &pool->helpers[pool->helper_count];
        helper->pool = pool;
        if (hs_worker_start(&helper->worker, helper_main, helper)) break;
        pool->helper_count++;
    }
}

void hs_pool_start(hs_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    if (!pool->helpers && pool->cores > 1) start_helpers(pool);
    pthread_mutex_unlock(&pool->lock);
}

static void note_highest(hs_pool *pool) {
    hs_cpu_priority highest = HS_CPU_LOW;
    for (const hs_job *job = pool->jobs; job; job = job->next)
        if (job->priority > highest) highest = job->priority;
    pool->highest = highest;
}

static void offer(hs_pool *pool, hs_job *job) {
    uint64_t wanted = job->groups - job->claimed - 1;
    pthread_mutex_lock(&pool->lock);
    if (!pool->helpers) start_helpers(pool);
    job->next = pool->jobs;
    pool->jobs = job;
    note_highest(pool);
    pthread_mutex_unlock(&pool->lock);
    pool->offers++;
    if (pool->sleepers) hs_futex_wake(&pool->offers, wanted < INT_MAX ? (int)wanted : INT_MAX);
}

static void withdraw(hs_pool *pool, hs_job *job) {
    pthread_mutex_lock(&pool->lock);
    hs_job **link = &pool->jobs;
    while (*link != job)
        link = &(*link)->next;
    *link = job->next;
    note_highest(pool);
    pthread_mutex_unlock(&pool->lock);
    for (hs_patience patience = {0}; job->helpers && hs_keep_spinning(&patience);)
        continue;
    for (uint32_t left; (left = job->helpers);)
        hs_futex_wait(&job->helpers, left, NULL);
}

static bool worth_sharing(uint64_t groups, uint64_t group_nanoseconds) {
    return groups > 1 && (double)groups * group_nanoseconds > WORTH_SHARING_NANOSECONDS;
}

/* Runs alone for as long as the launch looks short, judged first by the kernel's last launch. */
static void run_many(hs_pool *pool, hs_job *job) {
    hs_worker *worker = job->owner;
    uint64_t *note = &job->kernel->group_nanoseconds;
    uint64_t pace = __atomic_load_n(note, __ATOMIC_RELAXED), start = hs_nanoseconds(), ran = 0;
    while (ran < job->groups && pace && !worth_sharing(job->groups - ran, pace)) {
        uint64_t end = 8 * ran + 1 < job->groups ? 8 * ran + 1 : job->groups;
        if (!run_groups(worker, job, ran, end)) return;
        ran = end;
        pace = (hs_nanoseconds() - start) / ran + 1;
    }
    if (ran < job->groups) {
        job->claimed = ran;
        offer(pool, job);
        start = hs_nanoseconds();
        ran = run_share(pool, worker, job, 0);
        if (ran) pace = (hs_nanoseconds() - start) / ran + 1;
        withdraw(pool, job);
    }
    __atomic_store_n(note, pace, __ATOMIC_RELAXED);
}

static bool reserve_stacks(hs_job *job) {
    if (hs_worker_reserve(job->owner, hs_job_fibers(job), true)) return true;
    hs_job_fail(job, "no memory for the stacks of a group's work-items");
    return false;
}

bool hs_pool_run_alone(hs_pool *pool, hs_job *job) {
    if (!reserve_stacks(job)) return false;
    run_share(pool, job->owner, job, 0);
    return !job->failed;
}

bool hs_pool_run(hs_pool *pool, hs_job *job) {
    if (pool->cores == 1 && job->groups > 1) return hs_pool_run_alone(pool, job);
    if (!reserve_stacks(job)) return false;
    if (job->groups == 1) return run_groups(job->owner, job, 0, 1);
    run_many(pool, job);
    return !job->failed;
}

void hs_pool_stop(hs_pool *pool) {
    pool->stopping = true;
    pool->offers++;
    hs_futex_wake(&pool->offers, INT_MAX);
}

void hs_pool_join(hs_pool *pool) {
    for (uint32_t i = 0; i < pool->helper_count; i++)
        hs_worker_join(&pool->helpers[i].worker);
    free(pool->helpers);
    pthread_mutex_destroy(&pool->lock);
}
