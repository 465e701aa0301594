#include "crew.h"
#include "detector.h"
#include <limits.h>
#include <stdlib.h>

/* A group that finds the same value so many times running is taken to be waiting, and sleeps. */
#define LOOKS_BEFORE_SLEEP 16
#define SLEEP_NANOSECONDS 50000

typedef struct hs_member {
    hs_worker worker;
    hs_crew *crew;
    struct hs_member *next;
    uint32_t group;
    _Atomic uint32_t called; /* 0 while it has nothing to do */
    _Atomic bool busy;       /* with the crew's job */

    const volatile void *polled;
    uint32_t value, looks;
} hs_member;

void hs_crew_init(hs_crew *crew) {
    *crew = (hs_crew){.in_use = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER};
}

static void announce(_Atomic uint32_t *word) {
    ++*word;
    hs_futex_wake(word, INT_MAX);
}

/* A turn is long in coming, so a checked group sleeps at once. */
static void await_news(hs_crew *crew, uint32_t seen) {
    for (hs_patience patience = {0}; !crew->turn && hs_keep_spinning(&patience);)
        if (crew->news != seen) return;
    hs_futex_wait(&crew->news, seen, NULL);
}

/* False if the launch has failed. */
static bool take_turn(hs_member *member) {
    hs_crew *crew = member->crew;
    for (uint32_t seen = crew->news; !crew->job->failed; seen = crew->news) {
        if (crew->turn == member) {
            hs_detector_resume(crew->job->work.detector, member->group);
            return true;
        }
        await_news(crew, seen);
    }
    return false;
}

static void pass_turn(hs_member *member) {
    hs_crew *crew = member->crew;
    hs_member *next = member;
    do
        next = next->next ? next->next : crew->members;
    while (!next->busy && next != member);
    hs_detector_park(crew->job->work.detector);
    crew->turn = next;
    announce(&crew->news);
}

static void leave_if_failed(const hs_cpu_work *work) {
    if (work->member->crew->job->failed) work->fail("another group has failed");
}

static void let_others_run(const hs_cpu_work *work) {
    pass_turn(work->member);
    take_turn(work->member);
    leave_if_failed(work);
}

static void sync_grid(const hs_cpu_work *work) {
    hs_crew *crew = work->member->crew;
    uint32_t passed = crew->barriers_passed;
    if (++crew->arrived == crew->job->groups) {
        if (work->detector) hs_order_grid(work->detector);
        crew->arrived = 0;
        crew->barriers_passed++;
        announce(&crew->news);
    }
    for (;;) {
        uint32_t seen = crew->news;
        /* Read first, since a group may return as soon as this barrier is passed. */
        const hs_member *returned = crew->returned;
        if (crew->barriers_passed != passed) return;
        leave_if_failed(work);
        if (returned)
            work->fail("block %u has returned, while block %u waits for it in grid.sync()",
                       returned->group, work->member->group);
        if (work->detector)
            let_others_run(work);
        else
            await_news(crew, seen);
    }
}

HS_AS_KERNEL static uint32_t word_at(const volatile void *address) {
    return __atomic_load_n((const uint32_t *)((uintptr_t)address & -4), __ATOMIC_RELAXED);
}

static void give_way(const hs_cpu_work *work, const volatile void *polled) {
    if (work->detector) return let_others_run(work);
    leave_if_failed(work);
    hs_member *member = work->member;
    uint32_t value = word_at(polled);
    member->looks = polled == member->polled && value == member->value ? member->looks + 1 : 0;
    member->polled = polled;
    member->value = value;
    if (member->looks < LOOKS_BEFORE_SLEEP)
        sched_yield();
    else
        work->sleep(SLEEP_NANOSECONDS);
}

static void run_group(hs_member *member) {
    hs_crew *crew = member->crew;
    hs_job *job = crew->job;
    hs_cpu_work work = job->work;
    work.member = member;
    work.sync_grid = sync_grid;
    work.give_way = give_way;
    member->polled = NULL;
    if (!work.detector || take_turn(member)) {
        if (hs_worker_run(&member->worker, job, job->kernel, work, member->group,
                          member->group + 1)) {
            crew->returned = member;
        } else {
            hs_job_fail(job, member->worker.reason);
            announce(&crew->progress);
        }
    }
    member->busy = false;
    if (work.detector && !job->failed) pass_turn(member);
    announce(&crew->news);
    if (--crew->present == 0) announce(&crew->progress);
}

static void *member_main(void *argument) {
    hs_member *member = argument;
    for (;;) {
        for (hs_patience patience = {0}; !member->called && hs_keep_spinning(&patience);)
            continue;
        while (!atomic_exchange(&member->called, 0))
            hs_futex_wait(&member->called, 0, NULL);
        bool stopping = member->crew->stopping; /* if so, no call comes after this look */
        if (member->busy) run_group(member);
        if (stopping) return NULL;
    }
}

static hs_member *start_member(hs_crew *crew) {
    hs_member *member = calloc(1, sizeof *member);
    if (!member) return NULL;
    member->crew = crew;
    member->group = crew->member_count;
    if (hs_worker_start(&member->worker, member_main, member)) return free(member), NULL;
    crew->member_count++;
    return member;
}

/* No group starts unless all can. */
static bool muster(hs_crew *crew, const hs_job *job) {
    hs_member **link = &crew->members;
    for (uint64_t group = 0; group < job->groups; group++, link = &(*link)->next) {
        if (!*link && !(*link = start_member(crew))) return false;
        if (!hs_worker_reserve(&(*link)->worker, hs_job_fibers(job), true)) return false;
    }
    return true;
}

static void call(hs_crew *crew, hs_job *job) {
    crew->job = job;
    crew->present = job->groups;
    crew->arrived = 0;
    crew->returned = NULL;
    crew->turn = NULL;
    for (hs_member *each = crew->members; each && each->group < job->groups; each = each->next) {
        each->busy = true;
        announce(&each->called);
    }
    if (!job->work.detector) return;
    crew->turn = crew->members;
    announce(&crew->news);
}

/* After a failure, groups that never wait where we can see it have to be interrupted. */
static void watch(hs_crew *crew, hs_job *job) {
    uint64_t deadline = 0;
    for (uint32_t seen = crew->progress; crew->present; seen = crew->progress) {
        if (job->failed && !deadline) deadline = hs_nanoseconds() + HS_GRACE_NANOSECONDS;
        hs_futex_wait(&crew->progress, seen,
                      deadline ? &(struct timespec){.tv_nsec = 1000000} : NULL);
        if (!deadline || hs_nanoseconds() < deadline) continue;
        for (hs_member *each = crew->members; each; each = each->next)
            hs_worker_interrupt(&each->worker, job, job->kernel, crew->stopping);
    }
}

void hs_crew_interrupt(hs_crew *crew) {
    announce(&crew->news);
    announce(&crew->progress);
}

bool hs_crew_run(hs_crew *crew, hs_job *job) {
    pthread_mutex_lock(&crew->in_use);
    pthread_mutex_lock(&crew->lock);
    if (!crew->stopping) {
        if (muster(crew, job))
            call(crew, job);
        else
            hs_job_fail(job, "no threads or no stacks for all groups of a cooperative launch");
    }
    pthread_mutex_unlock(&crew->lock);
    watch(crew, job);
    pthread_mutex_unlock(&crew->in_use);
    return !job->failed;
}

void hs_crew_stop(hs_crew *crew) {
    pthread_mutex_lock(&crew->lock);
    crew->stopping = true;
    for (hs_member *each = crew->members; each; each = each->next)
        announce(&each->called);
    pthread_mutex_unlock(&crew->lock);
}

void hs_crew_join(hs_crew *crew) {
    for (hs_member *each = crew->members, *next; each; each = next) {
        next = each->next;
        hs_worker_join(&each->worker);
        free(each);
    }
    pthread_mutex_destroy(&crew->in_use);
    pthread_mutex_destroy(&crew->lock);
}
