/* What a checked module tells the detector. Kernels are compiled with this header too.
 *
 * An `item` is a work-item's number in its group. A `frame` is that of a function which the
 * kernel's code has called, and from which the frame pointers lead up its stack. */
#pragma once
#include "work.h"

typedef struct hs_detector hs_detector;

typedef enum {
    HS_GO,
    HS_YIELD,   /* it seems to wait for another work-item: let the others run, then ask again */
    HS_ABANDON, /* never run these work-items again; the others may yet explain what they met */
    HS_STOP     /* fail the launch */
} hs_verdict;

enum hs_fence { HS_RELEASES = 1, HS_ACQUIRES = 2, HS_WHOLE_DEVICE = 4 };

typedef struct hs_detector_calls {
    /* `anchor` is the thread-local from which the addresses of shared arrays count. */
    void (*start_group)(hs_detector *, const hs_cpu_work *, void *anchor, uint64_t group,
                        uint32_t size);
    /* Before the access is made. */
    hs_verdict (*access)(hs_detector *, uint32_t item, uintptr_t address, uint64_t size,
                         uint32_t event, void *frame);
    /* The running work-item's atomic has changed its target. */
    void (*changed)(hs_detector *);
    /* Its exchange has made this word other than 0, as the taking of a lock does. */
    void (*locked)(hs_detector *, uint32_t item, uintptr_t address);
    /* It has used this address as that of a type that needs more alignment. */
    void (*misaligned)(hs_detector *, uint32_t item, uintptr_t address, uint32_t alignment);
    void (*fence)(hs_detector *, uint32_t item, uint32_t effects);
    /* It starts or ends a `_block` atomic. */
    void (*narrow)(hs_detector *, uint32_t item, bool starts);
    /* It has come to a barrier or a warp operation, or has returned. */
    void (*arrive)(hs_detector *, uint32_t item, uint32_t event, void *frame);
    /* These lanes of the warp that starts at `first` go on together. `mask` is all that they named,
     * or `lanes` if the operation has no mask. */
    hs_verdict (*pass_warp)(hs_detector *, uint32_t first, uint32_t lanes, uint32_t mask);
    /* Its shuffle reads a lane that took no part. */
    hs_verdict (*read_absent)(hs_detector *, uint32_t item, uint32_t lane, uint32_t mask);
    /* Each work-item is at a barrier or has ended. */
    hs_verdict (*pass_barrier)(hs_detector *);
    void *(*allocate)(uint64_t size);
    bool (*release)(void *address); /* false if `allocate` did not give it */
} hs_detector_calls;
