/* The CPU's packet processor, as Python sees it. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct hs_cpu_device hs_cpu_device;
typedef struct hs_cpu_queue hs_cpu_queue;

typedef enum { HS_CPU_LOW, HS_CPU_NORMAL, HS_CPU_HIGH } hs_cpu_priority;

/* These return NULL and set errno on failure. `cores` counts a queue's own thread. */
hs_cpu_device *hs_cpu_open(uint32_t cores);
hs_cpu_queue *hs_cpu_consume(hs_cpu_device *device, uint64_t ring, hs_cpu_priority priority);

/* With `guard` bytes on each side that fault. Returns 0 and sets errno on failure. */
uint64_t hs_cpu_allocate(uint64_t size, uint64_t guard);
void hs_cpu_free(uint64_t address, uint64_t size, uint64_t guard);

/* Tells the threads to end, which they do between a kernel's groups. */
void hs_cpu_stop(hs_cpu_device *device);
/* After hs_cpu_stop: tries for a moment to cut the running groups short. True once none runs. */
bool hs_cpu_end_kernels(hs_cpu_device *device);
/* Stops and joins the threads, and frees all. */
void hs_cpu_close(hs_cpu_device *device);

/* The start and the end of a timed packet, in nanoseconds. */
const uint64_t *hs_cpu_times(hs_cpu_queue *queue, uint64_t position);
/* One try at ending the running kernel, if it is at one of these positions. The ring then halts. */
void hs_cpu_interrupt(hs_cpu_queue *queue, uint64_t first, uint64_t last);
/* Why the ring is halted. */
const char *hs_cpu_fault(hs_cpu_queue *queue);
bool hs_cpu_interrupted(hs_cpu_queue *queue);
void hs_cpu_restart(hs_cpu_queue *queue);
/* Before the first launch of a kernel that uses RPC. The mailbox lasts as long as the queue. */
void hs_cpu_set_mailbox(hs_cpu_queue *queue, uint64_t mailbox);

/* Returns NULL on failure, with the loader's reason in `error`. */
void *hs_cpu_load(const char *path, char *error, uint64_t error_size);
void *hs_cpu_symbol(void *library, const char *name);
void hs_cpu_unload(void *library);

/* In the `reserved` field of a dispatch packet. */
enum { HS_CPU_COOPERATIVE = 1 };

/* What a compiled module says of each kernel. A dispatch packet's kernel object points to one. */
typedef struct hs_cpu_work hs_cpu_work;

typedef struct {
    uint32_t offset, size, is_pointer;
} hs_cpu_parameter;

typedef struct {
    /* Runs the groups from `first` up to `end`, counted with x fastest. */
    void (*run)(const hs_cpu_work *work, uint64_t first, uint64_t end);
    const char *name; /* NULL ends a module's table */
    const char *(*probe)(void);
    const hs_cpu_parameter *parameters;
    uint32_t parameter_count, kernarg_size, kernarg_alignment;
    uint32_t shared_size, max_group_size, uses_fibers, syncs_grid;
    uint32_t rpc;               /* backends/base.py's Rpc */
    uint64_t group_nanoseconds; /* the device's note of the last launch; 0 before the first */
} hs_cpu_kernel;

/* A checked launch. Its packet's `completion_signal` points to an hs_check. */
enum hs_region_flags {
    HS_REGION_WRITABLE = 1,
    HS_REGION_SHARED = 2, /* its address counts from the module's anchor until the launch starts */
    HS_REGION_FIXED = 8,  /* nothing in the launch may write it, so it needs no shadow */
    HS_REGION_UNWATCHED = 4 /* the module's own tables and literals */
};

typedef struct {
    uint64_t address, size;
    uint64_t cell;    /* the number of its first word's shadow; regions that overlap share cells */
    uint8_t *written; /* a byte for each of its own, or NULL if all count as written */
    uint32_t flags;
} hs_region;

enum hs_event {
    HS_READ = 0,
    HS_WRITE = 1,
    HS_STRONG = 2, /* volatile or atomic */
    HS_INDIVISIBLE = 4,
    HS_ADDS = 8,
    HS_IN_GROUP = 16,     /* a `_block` atomic */
    HS_ATOMIC_STORE = 32, /* it is neither volatile nor an update */
    HS_AT_BARRIER = 64,
    HS_AT_WARP = 128,
    HS_RETURNED = 256
};

/* Why a race is one, where its two accesses do not show that. */
enum hs_cause {
    HS_UNORDERED,
    HS_LOST_UPDATE,
    HS_READER_UNFENCED,
    HS_LOCK_UNFENCED,
    HS_NARROW_FENCE,
    HS_NARROW_ATOMIC
};

enum hs_finding_kind {
    HS_NOTHING,
    HS_OUTSIDE,
    HS_READ_ONLY,
    HS_MISALIGNED,
    HS_UNWRITTEN,
    HS_RACE,
    HS_DIVERGENT,
    HS_ABSENT,
    HS_STUCK
};

#define HS_MOST_CALLS 12

typedef struct {
    uint64_t calls[HS_MOST_CALLS]; /* return addresses, the innermost first */
    uint64_t size, group;
    uint32_t depth, event, item;
} hs_witness;

typedef struct {
    uint32_t kind, cause;
    int32_t region; /* for HS_OUTSIDE, the one that the same code last used; -1 if none */
    uint64_t address;
    uint32_t alignment, mask, lanes; /* `lanes` are those that the mask is wrong about */
    uint32_t witness_count;
    hs_witness witnesses[2];
} hs_finding;

typedef struct {
    hs_region *regions;
    uint32_t region_count;
    uint64_t cells;
    uint64_t own_start, own_size; /* our thread-locals, counted from the module's anchor */
    bool may_wait;                /* for the host, or for another launch */
    hs_finding finding;
} hs_check;
