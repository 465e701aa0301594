/* A ring of packets with its kernarg slab, shared by the core and one backend.
 *
 * One thread, the event loop's, produces. Positions count packets from 1. The core fills slots and
 * calls `publish`; the backend runs them strictly one after another and moves `counter`. Slots and
 * slab blocks are reused only after the producer has reaped their positions. A full ring refuses.
 */
#pragma once
#include "packet.h"
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define HS_NEVER UINT64_MAX
#define HS_OWN_LINE _Alignas(64)

typedef struct hs_ring {
    /* Set by hs_ring_create. */
    hs_packet *packets;
    uint64_t capacity; /* a power of two */
    int wake_fd;

    /* Set by the backend before the first packet. */
    void *consumer;
    /* Hands over positions `first` to `last`, already written. Must not block. */
    void (*publish)(struct hs_ring *ring, uint64_t first, uint64_t last);
    /* The producer has just cleared `stopped`. Must not block. */
    void (*resume)(struct hs_ring *ring);
    /* Optional: whether `publish` would start this copy or fill itself, which takes a while. */
    bool (*slow_to_publish)(struct hs_ring *ring, const hs_packet *packet);
    /* Optional: runs what is written and not published on another library's stream, from this
     * thread, and leaves packets that wait for that. It is any waits, and then one dispatch or an
     * empty packet. False if it has run nothing. */
    bool (*borrow)(struct hs_ring *ring, void *stream);
    /* Optional: `wake_at` was just set to a position that has not completed. Must not block. */
    void (*watch)(struct hs_ring *ring);
    /* Optional: somebody is about to wait for this published position, or is polling for it. Must
     * not block. */
    void (*hurry)(struct hs_ring *ring, uint64_t position);
    /* Optional, with a word for each slot: there the producer stores the low half of a position
     * whose end nobody can observe by itself. That can change at any time, so it is only advice. */
    _Atomic uint32_t *unobserved;
    /* The last completed position is `origin + step * *counter`: HSA signals count down. */
    _Atomic int64_t *counter;
    int64_t origin, step;

    /* The producer's own. */
    HS_OWN_LINE uint64_t written, published, reaped;
    char *slab;
    uint64_t slab_size, slab_head, slab_published, slab_tail;
    uint64_t *slab_ends;  /* by slot: `slab_head` after that packet */
    uint64_t last_shared; /* the position of the last HS_SHARED packet */

    /* The backend calls hs_ring_notify once this position has completed. */
    HS_OWN_LINE _Atomic uint64_t wake_at;
    /* Set by hs_ring_halt; the backend clears it when it restarts the ring. */
    _Atomic bool halted;
    /* Set by the backend while its thread has no core to itself. A producer that polls then calls
     * `hurry` for each look. */
    _Atomic bool attended;

    /* From the time `recall_at` on, the producer wants these positions back if they can be had. */
    HS_OWN_LINE _Atomic uint64_t recall_first, recall_last, recall_at;
    /* The backend's answer, or 0. It reads no packet from here on until the producer clears it. */
    _Atomic uint64_t stopped;
} hs_ring;

/* Takes back all that is written and not published. */
void hs_retract(hs_ring *ring);
/* Whether the block that began at this value of `slab_head` can serve another packet. */
bool hs_can_share(const hs_ring *ring, uint64_t block);
/* As hs_write, for one packet whose arguments are still in such a block. */
uint64_t hs_write_shared(hs_ring *ring, const char *packet, uint64_t block, bool timed);

static inline hs_packet *hs_ring_slot(const hs_ring *ring, uint64_t position) {
    return &ring->packets[(position - 1) & (ring->capacity - 1)];
}

static inline void hs_ring_observe(const hs_ring *ring, uint64_t position, bool observed) {
    if (!ring->unobserved) return;
    _Atomic uint32_t *word = &ring->unobserved[(position - 1) & (ring->capacity - 1)];
    atomic_store_explicit(word, observed ? ~position : position, memory_order_relaxed);
}

static inline bool hs_ring_observed(const hs_ring *ring, uint64_t position) {
    _Atomic uint32_t *word = &ring->unobserved[(position - 1) & (ring->capacity - 1)];
    return atomic_load_explicit(word, memory_order_relaxed) != (uint32_t)position;
}

/* Sequentially consistent, so that a waiter who sets `wake_at` and then reads the counter cannot
 * cross with a consumer who moves the counter and then reads `wake_at`. */
static inline uint64_t hs_ring_completed(const hs_ring *ring) {
    return (uint64_t)(ring->origin + ring->step * atomic_load(ring->counter));
}

/* Wakes the event loop if it awaits a position up to `completed`. */
static inline void hs_ring_notify(hs_ring *ring, uint64_t completed) {
    uint64_t awaited = atomic_load(&ring->wake_at);
    while (awaited <= completed) {
        if (atomic_compare_exchange_weak(&ring->wake_at, &awaited, HS_NEVER)) {
            eventfd_write(ring->wake_fd, 1);
            return;
        }
    }
}

/* The packet after the last completed one failed. The counter stays put until a restart. */
static inline void hs_ring_halt(hs_ring *ring) {
    atomic_store(&ring->halted, true);
    eventfd_write(ring->wake_fd, 1);
}

static inline uint64_t hs_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static inline bool hs_ring_recalls(const hs_ring *ring, uint64_t position) {
    return position <= ring->recall_last && position >= ring->recall_first &&
           hs_nanoseconds() >= ring->recall_at;
}

/* The backend's next position is recalled, and it has not started that. */
static inline void hs_ring_stop(hs_ring *ring, uint64_t position) {
    atomic_store(&ring->stopped, position);
    eventfd_write(ring->wake_fd, 1);
}

static inline void hs_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline void hs_prefetch_to_write(const void *line) {
#if defined(__x86_64__)
    __asm__("prefetchw %0" ::"m"(*(const char *)line)); /* the builtin needs -mprfchw for this */
#else
    __builtin_prefetch(line, 1);
#endif
}

/* Sleeps while `*word == expected`, at most for `timeout` unless that is NULL. May return early. */
static inline void hs_futex_wait(_Atomic uint32_t *word, uint32_t expected,
                                 const struct timespec *timeout) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, expected, timeout, NULL, 0);
}

static inline void hs_futex_wake(_Atomic uint32_t *word, int count) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, count, NULL, NULL, 0);
}
