/* What the backend's C files share. Three kinds of thread meet here: the ring's producer, the
 * device's watcher, and ROCr's own, which reports faults.
 *
 * Locks are taken in this order: the device's `feeding`, a queue's, and the fault lock of faults.c.
 */
#pragma once
#include "api.h"
#include "core/ring.h"
#include "core/window.h"
#include "kfd.h"
#include "rocr.h"
#include <pthread.h>

/* In a shadow packet's `flags`: blits.c made this dispatch, whose arguments are not in the slab. */
#define HS_BLIT (1 << 16)

typedef enum { HS_BELOW, HS_OTHER_THAN } hs_condition;

typedef struct {
    uint64_t signal;
    hs_condition until;
    int64_t value;
    uint64_t herald; /* the signal whose interrupt announces it, or 0 if none will */
} hs_wait;

/* The signals that the watcher is about to sleep on, and room for their events. */
typedef struct {
    uint32_t count;
    bool expected; /* whether work will change one of them, even if its interrupt is lost */
    hs_wait *list;
    kfd_event *events;
} hs_waits;

/* The copy or fill at the head of a ring. */
typedef struct {
    hs_packet packet;
    uint64_t position; /* 0 when nothing is left to hand to the copy engines */
    uint64_t target_agent;
    uint64_t filled; /* bytes that hold the pattern once the running round has ended */
    bool seeding;    /* whether that round is the first */
} hs_transfer;

/* How much of another queue's work this queue's fences have covered. */
typedef struct {
    uint64_t transfers; /* a count of those that were acquired */
    uint64_t released;  /* a position */
} hs_peer;

/* Under `feeding`, but for `suspect`. */
typedef struct {
    uint64_t unreleased;     /* the position of the last kernel with a release of agent scope */
    uint64_t released;       /* if that is higher, of the first system release after it */
    uint64_t restarted;      /* the first position after a fault */
    uint64_t acquired;       /* the position of the last kernel with a system acquire */
    uint64_t slab_sent;      /* the ring's `slab_head` before the packets being sent */
    uint64_t slab_acquired;  /* that, at the last system acquire */
    uint64_t outside_writes; /* the device's count, as far as it has been acquired */
    _Atomic bool suspect;    /* false only if there is no transfer or outside write to acquire */
    hs_peer *peers;          /* in the order of the device's queues */
} hs_fences;

typedef struct {
    _Atomic uint64_t signal; /* falls by one as each round ends; 0 until a kernel needs one */
    int64_t seen;            /* the watcher's own; the rest is under `feeding` */
    int64_t due;             /* the signal's value once the last round sent has ended */
    uint64_t parent;         /* the position that holds the hardware queue, or 0 */
} hs_children;

struct hs_hsa_queue {
    /* Under `feeding`. */
    uint64_t published;
    hs_window window;
    hs_packet *packets;
    bool packets_on_device;
    uint64_t mask, next_index;
    rocr_queue *hardware;
    uint64_t doorbell;
    void (*ring_doorbell)(uint64_t signal, int64_t value);
    bool traced, was_traced; /* whether a profiler takes the packets being written; or any yet */
    hs_fences fences;

    /* The producer's own. By slot: its position, if that was given a grid's barrier. */
    uint64_t *cooperative;

    /* Constant. */
    hs_hsa_parts parts;
    hs_ring *ring;
    hs_hsa_device *device;

    /* Under `lock`. `waiting` and its head change only under `feeding` too. */
    HS_OWN_LINE pthread_mutex_t lock;
    uint64_t *waiting; /* positions of transfers not yet started: a ring as large as the shadow */
    uint64_t waiting_head, waiting_tail;
    hs_transfer transfer;
    uint64_t last_copy;    /* the signal of the last that a copy engine was given, or 0 */
    uint64_t *fill_starts; /* by slot: when a timed fill of several rounds began, else 0 */

    /* The watcher will look at this queue again by the time this position has completed. */
    _Atomic uint64_t watched;
    _Atomic uint64_t sent;            /* the last position that the hardware queue was given */
    _Atomic uint64_t refill;          /* after which it is to be given more, or HS_NEVER */
    _Atomic uint64_t *bells;          /* by slot: its position, if the bell rings after that */
    _Atomic uint64_t hostcall_signal; /* 0 until a kernel needs one */
    _Atomic uint64_t last_caller;     /* the last position whose kernel may need the host */
    int64_t hostcalls_seen;           /* the watcher's own */
    hs_hsa_fault fault;               /* under the fault lock */
    const void *replaced; /* likewise: the last hardware queue, whose errors are now stale */

    hs_children children;
};

typedef struct {
    uint64_t copy, fill, repeat; /* kernel objects */
} hs_blits;

typedef enum { HS_AWAKE, HS_ON_TIMER, HS_ON_EVENTS } hs_sleep;

struct hs_hsa_device {
    hs_hsa_calls calls;
    uint64_t agent, kick;
    uint32_t gpu_id;
    int driver;
    pthread_t watcher;
    hs_waits waits;         /* the watcher's own */
    _Atomic uint32_t sleep; /* an hs_sleep, and a futex */
    _Atomic bool stopping;
    uint32_t most_queues;
    _Atomic hs_hsa_scope least_scope;
    _Atomic uint64_t outside_writes;
    _Atomic bool has_blits; /* publishes `blits` */
    hs_blits blits;

    /* Held to write to any hardware queue, as the fences of each depend on the others. */
    pthread_mutex_t feeding;

    /* Under the fault lock. */
    hs_hsa_device *next;
    hs_hsa_fault loss;
    bool muted, heeded;

    _Atomic uint32_t queue_count; /* publishes `queues`, which only grows */
    hs_hsa_queue *queues[];
};

static inline uint64_t hs_slot_index(const hs_hsa_queue *queue, uint64_t position) {
    return (position - 1) & (queue->ring->capacity - 1);
}

static inline uint64_t hs_stamp_signal(const hs_hsa_queue *queue, uint64_t position) {
    return queue->parts.stamps[hs_slot_index(queue, position)];
}

static inline bool hs_has_work(const hs_hsa_queue *queue) {
    return atomic_load(&queue->sent) > hs_ring_completed(queue->ring);
}

static inline uint64_t hs_slot_signal(const hs_hsa_queue *queue, uint64_t position) {
    return queue->parts.slots[hs_slot_index(queue, position)];
}

/* feed.c. Gives the hardware queue what its window allows. The caller holds `feeding`. */
void hs_feed(hs_hsa_queue *queue);
/* The same for a ring, and these take the lock themselves. */
void hs_hsa_publish(hs_ring *ring, uint64_t first, uint64_t last);
void hs_hsa_resume(hs_ring *ring);
/* For the watcher. Returns `refill`. */
uint64_t hs_refill(hs_hsa_queue *queue);
/* Asks for an interrupt after this position. False unless that is new, and it was the last sent. */
bool hs_add_bell(hs_hsa_queue *queue, uint64_t position);

/* blits.c. Makes a dispatch of this copy or fill, if it is small and the kernels are loaded. */
bool hs_needs_copy_engine(hs_ring *ring, const hs_packet *packet);
void hs_try_blit(hs_hsa_queue *queue, hs_packet *packet, uint64_t position);

/* children.c. These are for the holder of `feeding`. */
bool hs_is_parent(const hs_packet *packet);
void hs_submit_parent(hs_hsa_queue *queue, hs_packet *packet, uint64_t position);
/* Forgets the parent that was lost with a hardware queue. */
void hs_children_restart(hs_hsa_queue *queue);

/* waits.c */
void hs_wait_any(hs_hsa_device *device); /* of its `waits` */
void hs_kick(hs_hsa_device *device);

/* watcher.c */
void hs_watch(hs_ring *ring);
/* The thread blocks Unix signals. Returns an errno. */
int hs_start_thread(pthread_t *thread, void *(*run)(void *), void *argument);

/* transfer.c */
typedef struct {
    uint64_t position; /* to complete first, or HS_NEVER */
    bool round;        /* whether the `round` signal is to reach 0 first */
    uint64_t release;  /* a signal that is to fall below 2 first, or 0 */
} hs_transfer_needs;
/* The agent whose memory this is, or our GPU if ROCr cannot tell. */
uint64_t hs_owner(const hs_hsa_device *device, uint64_t address);
void hs_transfer_enqueue(hs_hsa_queue *queue, uint64_t position);
hs_transfer_needs hs_transfer_advance(hs_hsa_queue *queue);
int hs_transfer_ticks(hs_hsa_queue *queue, uint64_t position, uint64_t *ticks);

/* faults.c */
void hs_faults_add_device(hs_hsa_device *device);
void hs_faults_mute_device(hs_hsa_device *device);
void hs_faults_remove_device(hs_hsa_device *device);
void hs_faults_add_queue(hs_hsa_queue *queue);
void hs_faults_report(hs_hsa_queue *queue, hs_hsa_fault_kind kind, int status);
void hs_faults_clear(hs_hsa_queue *queue, const void *replaced);
/* What we had on a GPU when it was lost. */
typedef enum { HS_UNUSED, HS_IDLE, HS_WORKING } hs_stake;
hs_stake hs_faults_lose(uint32_t gpu_id, hs_hsa_fault fault);
bool hs_faults_heeded(uint32_t gpu_id);
/* 0 if no device is on this GPU. */
uint32_t hs_faults_gpu_id(uint64_t agent);

/* losses.c. Makes the process's events for faults, unless it has them. Returns an errno. */
int hs_losses_prepare(int driver);
