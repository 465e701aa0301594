/* The state of one checked launch. Only one thread touches it at a time.
 *
 *   detector.c     sets it up, turns to another group, and keeps the finding
 *   access.c       bounds, alignment, unwritten memory, and work-items that wait
 *   shadow.c       remembers accesses, and finds races among them
 *   strong.c       races among volatile and atomic accesses
 *   locks.c        locks that no fence follows
 *   order.c        which accesses happen before which
 *   convergence.c  barriers and masks that miss some work-items
 *   sites.c        numbers the places in the code
 *   heap.c         what kernels have allocated */
#pragma once
#include "check.h"
#include "core/packet.h"
#include "facts.h"
#include <stddef.h>

enum {
    HS_WARP = 32,
    HS_POISON = 0xff, /* as in debug/guards.py */
    HS_SITE_BITS = 13,
    HS_SITES = 1 << HS_SITE_BITS,
    HS_STAMP_BITS = 43,
    HS_RECENT = 4,
    HS_ABANDONED = 2 * HS_RETURNED /* a work-item's state, beside those of hs_event */
};

/* A place in the code, with the calls that led there. Site 0 is none. */
typedef struct {
    uint64_t hash;
    hs_region *region; /* the last that it used */
    uint64_t size;
    uint32_t event, depth;
    uint32_t compared;    /* one more than the site that it was last compared with */
    bool follows;         /* that site, in the code */
    bool peeks;           /* it reads a word only to decide on an atomic */
    bool polls;           /* it has read one word again and again */
    bool updates;         /* it stores to a volatile word that has just been read */
    uint8_t unfenced_for; /* as in hs_hold, when it last ran under `lock` */
    uintptr_t lock;
    uint64_t calls[HS_MOST_CALLS];
} hs_site;

/* An access. From the top: 6 bits for shadow.c, its site, HS_STRONG and HS_WRITE, then its stamp.
 * A stamp is a clock, a group and an item, in as many bits as the launch's geometry needs. */
typedef uint64_t hs_record;

/* The last plain write of some bytes, and two other accesses. */
typedef struct {
    hs_record records[3];
} hs_cell;

enum { HS_FOR_GROUP, HS_FOR_DEVICE };

/* What has been learnt through flags. */
typedef enum {
    HS_HEARD,  /* all of it */
    HS_FENCED, /* the part that a fence for the device has followed */
    HS_MISSED, /* what another group would have told, but for its fence's scope */
    HS_KNOWLEDGE_KINDS
} hs_knowledge;

/* The lock that a work-item took last, until it frees it or passes a barrier. */
typedef struct {
    uintptr_t lock;       /* or 0 */
    uint8_t unfenced_for; /* a bit for each scope that no fence has covered since */
} hs_hold;

typedef struct {
    uint64_t clock;
    hs_hold hold;
    hs_facts known[HS_KNOWLEDGE_KINDS];
    hs_facts published[2]; /* by its last fence for the group, and its last for the device */
    uint16_t place;        /* the site where it waits */
    uint16_t furthest;     /* of its accesses, the site that comes last in the code */
    uint16_t state;        /* 0 while it can run */
    bool unfenced;         /* it has used global memory since its last fence for the device */
    bool yielded, excused;
    bool narrow;    /* it is in a `_block` atomic */
    uint32_t looks; /* at the same few addresses, since it last changed anything */
    uintptr_t watched[HS_RECENT];
} hs_item;

/* A word that was written atomically, or as volatile, after a fence. */
typedef struct {
    uintptr_t address;
    uint64_t group;
    hs_facts published[2]; /* for `group` alone, and for all */
    hs_facts withheld;     /* those that earlier groups left for themselves alone */
} hs_flag;

typedef struct {
    uintptr_t start, size;
} hs_range;

typedef struct {
    uintptr_t address;
    uint64_t size;
    uint32_t event, site;
    hs_region *region;
    bool familiar; /* the work-item has lately read this word */
} hs_access;

struct hs_detector {
    hs_check *check;
    const hs_cpu_work *work;
    uint64_t mapped, groups;
    hs_range own, thread_stack, kernarg;
    uintptr_t anchor; /* of the running thread; 0 before the first group */
    uint64_t shared_size;
    uint8_t *shared_written;
    char *parked; /* in a cooperative launch, room for each group's state while another runs */

    /* The running group. */
    uint64_t group;
    uint32_t size, running;
    bool has_abandoned, has_returned;
    hs_item items[HS_CPU_MAX_GROUP];

    /* order.c. Accesses with a clock below one of these bounds have been passed on. */
    uint32_t item_bits, id_bits;
    uint64_t barrier, warp_bounds[HS_CPU_MAX_GROUP / HS_WARP];
    uint64_t lane_bounds[HS_CPU_MAX_GROUP][HS_WARP];
    uint64_t grid_barrier, latest_barrier; /* the latter is the highest of any group */
    uint32_t parted_warps;                 /* those whose `lane_bounds` are in use */
    bool fenced;
    hs_facts known[HS_KNOWLEDGE_KINDS], published; /* by the whole group, since a barrier */
    hs_fact_pool facts;
    hs_flag *flags, other_flags;
    uint64_t flag_count;

    /* shadow.c */
    hs_cell *cells, *byte_cells;
    uint64_t byte_cells_used, byte_cell_count;
    struct {
        hs_access access; /* its size is 0 if there is none */
        hs_record mine, other;
        uintptr_t at;
        uint64_t hash;
        uint32_t cause;
    } store; /* one that races unless it leaves the value as it is */
    struct {
        uintptr_t address;
        uint32_t site;
    } reads[HS_RECENT]; /* the running work-item's latest */
    uint32_t read_count, suspect;

    /* strong.c */
    struct {
        uintptr_t address; /* 0 if the running work-item has written since */
        uint64_t clock;
        hs_record other; /* an update that nothing orders before it, or 0 */
    } volatile_read;

    /* access.c */
    uint32_t latest_site;
    hs_range misaligned;
    uintptr_t first_unwritten;
    uint64_t idle, idle_since, grace, yields;

    uint32_t site_count;
    uint16_t site_table[2 * HS_SITES];
    hs_site sites[HS_SITES];
};

extern const hs_detector_calls hs_detector_entries;

/* NULL if there is no memory. */
hs_detector *hs_detector_open(const hs_packet *packet, const hs_cpu_work *work, uint64_t groups);
/* False if it has found something. */
bool hs_detector_close(hs_detector *d);
/* The groups of a cooperative launch take turns. One that resumes may not have started yet. */
void hs_detector_park(hs_detector *d);
void hs_detector_resume(hs_detector *d, uint64_t group);

/* Replaces the finding. */
hs_finding *hs_find(hs_detector *d, uint32_t kind, const hs_region *region, uintptr_t address);
void hs_add_witness(hs_detector *d, uint32_t site, uint64_t group, uint32_t item);
static inline uint32_t hs_found(const hs_detector *d) { return d->check->finding.kind; }

hs_verdict hs_access_check(hs_detector *d, uint32_t item, uintptr_t address, uint64_t size,
                           uint32_t event, void *frame);
void hs_access_changed(hs_detector *d);
void hs_access_misaligned(hs_detector *d, uint32_t item, uintptr_t address, uint32_t alignment);
void hs_access_narrow(hs_detector *d, uint32_t item, bool starts);
/* Ends what is kept only for the running work-item's latest accesses. */
void hs_access_turn_to(hs_detector *d, uint32_t item);

void hs_shadow_note(hs_detector *d, const hs_access *access);
/* Judges the last store, which has now been made. Call it before anything else is written. */
void hs_shadow_settle(hs_detector *d);
void hs_shadow_race(hs_detector *d, const hs_access *access, hs_record mine, hs_record other,
                    uintptr_t at, uint32_t cause);
/* A race, unless the store leaves the value as it is. */
void hs_shadow_doubt_store(hs_detector *d, const hs_access *access, hs_record mine, hs_record other,
                           uintptr_t at, uint32_t cause);

/* For each access that is volatile or writes, before its cells are looked at. */
void hs_strong_note(hs_detector *d, const hs_access *access, hs_record mine);
/* `loose` has a bit for each strong access in the cell that conflicts with this strong one, and
 * `before` for each that happens before it. */
void hs_strong_compare(hs_detector *d, const hs_access *access, const hs_cell *cell, hs_record mine,
                       unsigned loose, unsigned before, uintptr_t at);

void hs_lock_taken(hs_detector *d, uint32_t item, uintptr_t address);
/* For each access of a work-item that holds a lock, and then for each cell of global memory. */
void hs_lock_note(hs_detector *d, const hs_access *access);
void hs_lock_compare(hs_detector *d, const hs_access *access, const hs_cell *cell, hs_record mine,
                     unsigned before, uintptr_t at);

void hs_order_start_group(hs_detector *d);
void hs_order_barrier(hs_detector *d);
/* Every group has passed a barrier, and will pass another before it goes on. */
void hs_order_grid(hs_detector *d);
void hs_order_lanes(hs_detector *d, uint32_t first, uint32_t lanes);
void hs_order_fence(hs_detector *d, uint32_t item, uint32_t effects);
/* For a volatile or atomic access: what it learns, before it is checked, and what it tells. */
void hs_order_acquire(hs_detector *d, const hs_access *access);
void hs_order_release(hs_detector *d, const hs_access *access);
bool hs_order_knows(const hs_detector *d, hs_knowledge kind, uint64_t group, uint32_t item,
                    uint64_t clock);

void hs_arrive(hs_detector *d, uint32_t item, uint32_t event, void *frame);
hs_verdict hs_pass_warp(hs_detector *d, uint32_t first, uint32_t lanes, uint32_t mask);
hs_verdict hs_read_absent(hs_detector *d, uint32_t item, uint32_t lane, uint32_t mask);
hs_verdict hs_pass_barrier(hs_detector *d);

uint32_t hs_site_of(hs_detector *d, uint32_t event, void *frame);
/* Whether `a` is known to come after `b` in the code. Every site comes after site 0. */
bool hs_site_follows(const hs_detector *d, uint32_t a, uint32_t b);

void *hs_heap_allocate(uint64_t size);
bool hs_heap_release(void *address);
bool hs_heap_holds(uintptr_t address, uint64_t size);

static inline bool hs_within(hs_range range, uintptr_t address, uint64_t size) {
    return address - range.start < range.size && size <= range.size - (address - range.start);
}

static inline hs_range hs_running_stack(const hs_detector *d, uint32_t item) {
    return (hs_range){(uintptr_t)d->work->stacks + item * HS_CPU_STACK_SIZE, HS_CPU_STACK_SIZE};
}

/* For code that reads memory as the kernel does, which a sanitizer does not see either. */
#define HS_AS_KERNEL __attribute__((no_sanitize_thread))

#define HS_EACH_BIT(bit, bits)                                                                     \
    for (uint32_t rest_ = (bits), bit; rest_ && (bit = __builtin_ctz(rest_), true);                \
         rest_ &= rest_ - 1)
