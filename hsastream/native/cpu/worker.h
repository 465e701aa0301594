/* A thread that runs kernels and survives their faults. Others touch only its atomic fields. */
#pragma once
#include "work.h"
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#define HS_REASON_SIZE 1024

typedef struct {
    pthread_t thread;
    void *(*main)(void *);
    void *argument;
    stack_t signal_stack;
    char *stacks;
    uint32_t stack_count, guard_mappings;

    sigjmp_buf escape;
    volatile sig_atomic_t in_kernel, in_rpc;
    /* The launch that the thread is running, and one that it has been told to leave. */
    const void *_Atomic job, *_Atomic unwanted;
    _Atomic uintptr_t code_start, code_end; /* of the unwanted launch's module */
    _Atomic bool closing;                   /* nobody will read its mailbox again */
    /* Why the last hs_worker_run failed. */
    int signal, signal_code;
    uintptr_t address, stack_pointer;
    char reason[HS_REASON_SIZE];
} hs_worker;

/* The fault handlers stay in place while anyone holds them. */
void hs_handlers_hold(void);
void hs_handlers_release(void);

/* Returns 0 or an error number. The worker is zeroed beforehand. */
int hs_worker_start(hs_worker *worker, void *(*main)(void *), void *argument);
void hs_worker_join(hs_worker *worker);

/* Whether the worker has stacks for `count` fibers. One that is not `essential` goes without when
 * their guards would take too many of the process's mappings. */
bool hs_worker_reserve(hs_worker *worker, uint32_t count, bool essential);
/* From another thread: makes the worker's hs_worker_run fail if it is running `job`. That is safe
 * only in the kernel's own code, which holds no lock, so it may take several tries. */
void hs_worker_interrupt(hs_worker *worker, const void *job, const hs_cpu_kernel *kernel,
                         bool closing);
/* False after a fault, with `reason` set. */
bool hs_worker_run(hs_worker *worker, const void *job, const hs_cpu_kernel *kernel,
                   hs_cpu_work work, uint64_t first, uint64_t end);
