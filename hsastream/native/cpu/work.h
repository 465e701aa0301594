/* What the device hands to a compiled kernel. Kernels are compiled with this header too. */
#pragma once
#include "api.h"

#define HS_CPU_MAX_GROUP 1024
/* From one fiber's stack to the next. The lowest part of each is a guard. An odd number of pages
 * spreads the stacks over the sets of the TLB. */
#define HS_CPU_STACK_SIZE (260 * 1024)

struct hs_cpu_work {
    const char *kernarg;
    uint32_t block[3], items[3], groups[3];
    char *stacks; /* the running thread's, one for each work-item, if the kernel uses fibers */

    struct hs_mailbox
        *mailbox; /* the queue's, once a kernel that uses RPC has been launched there */
    uint64_t position;
    hs_cpu_queue *queue;
    void (*notify)(hs_cpu_queue *queue); /* wakes the event loop if it waits for a record */

    /* Fails the launch, and does not return. */
    void (*fail)(const char *format, ...);
    uint64_t (*nanoseconds)(void);
    void (*sleep)(uint32_t nanoseconds);
    /* Set while a record is being sent, when the thread must not be stopped from outside. */
    volatile int *in_rpc;

    /* NULL unless the launch is cooperative. See crew.h. */
    struct hs_member *member;
    void (*sync_grid)(const hs_cpu_work *work); /* once for the whole group */
    /* The group may be waiting for another to change this address. */
    void (*give_way)(const hs_cpu_work *work, const volatile void *polled);

    /* NULL unless the launch is checked. See check.h. */
    struct hs_detector *detector;
    const struct hs_detector_calls *calls;
};
