#include "ring.h"
#include "api.h"
#include <sched.h>
#include <stdlib.h>
#include <string.h>

hs_ring *hs_ring_create(uint64_t capacity, uint64_t slab, uint64_t slab_size, int wake_fd) {
    size_t per_slot = sizeof(hs_packet) + sizeof(uint64_t);
    hs_ring *ring = aligned_alloc(64, (sizeof *ring + capacity * per_slot + 63) & -(size_t)64);
    if (!ring) return NULL;
    *ring = (hs_ring){.packets = (hs_packet *)(ring + 1),
                      .capacity = capacity,
                      .wake_fd = wake_fd,
                      .slab = (char *)slab,
                      .slab_size = slab_size,
                      .wake_at = HS_NEVER};
    ring->slab_ends = (uint64_t *)(ring->packets + capacity);
    for (uint64_t slot = 0; slot < capacity; slot++)
        ring->packets[slot] = (hs_packet){.header = HS_PACKET_INVALID};
    return ring;
}

void hs_ring_destroy(hs_ring *ring) { free(ring); }

/* A block can be shared while it is this close behind the head, even once its launch is reaped. So
 * while a packet that shares one is in flight, this much behind the tail is kept as well. */
static uint64_t sharing_reach(const hs_ring *ring) { return ring->slab_size / 8; }

static bool has_slot(const hs_ring *ring) { return ring->written - ring->reaped < ring->capacity; }

/* Takes the next slot, and copies a packet into it. */
static hs_packet *take_slot(hs_ring *ring, const void *packet) {
    ring->slab_ends[ring->written++ & (ring->capacity - 1)] = ring->slab_head;
    return memcpy(hs_ring_slot(ring, ring->written), packet, sizeof(hs_packet));
}

/* The slab's size is a power of two, and no block wraps around its end. */
static char *take_block(hs_ring *ring, uint64_t size, uint64_t alignment) {
    uint64_t mask = ring->slab_size - 1;
    uint64_t start = (ring->slab_head + alignment - 1) & -alignment;
    if ((start & mask) + size > ring->slab_size) start = (start + mask) & ~mask;
    uint64_t kept = ring->last_shared > ring->reaped ? sharing_reach(ring) : 0;
    if (start + size - ring->slab_tail + kept > ring->slab_size) return NULL;
    ring->slab_head = start + size;
    return ring->slab + (start & mask);
}

void hs_retract(hs_ring *ring) {
    ring->written = ring->published;
    ring->slab_head = ring->slab_published;
}

uint64_t hs_write(hs_ring *ring, const char *image, uint64_t size, uint64_t alignment, bool timed) {
    for (const char *at = image, *end = image + size; at < end;) {
        hs_packet packet;
        memcpy(&packet, at, sizeof packet);
        const char *arguments = at + sizeof packet, *next = arguments + packet.kernarg_size;
        bool has_block = packet.kernarg_size || HS_TYPE(packet.header) == HS_PACKET_DISPATCH;
        /* A fill's pattern is where a dispatch has its arguments. */
        if (!has_slot(ring) ||
            (has_block && !(packet.kernarg = take_block(ring, packet.kernarg_size, alignment)))) {
            hs_retract(ring);
            return 0;
        }
        if (has_block) memcpy(packet.kernarg, arguments, packet.kernarg_size);
        if (timed && (at == image || next == end)) packet.flags |= HS_TIMED;
        take_slot(ring, &packet);
        at = next;
    }
    return ring->written;
}

bool hs_can_share(const hs_ring *ring, uint64_t block) {
    return ring->slab_head - block <= sharing_reach(ring);
}

uint64_t hs_write_shared(hs_ring *ring, const char *packet, uint64_t block, bool timed) {
    if (!has_slot(ring)) {
        hs_retract(ring);
        return 0;
    }
    hs_packet *slot = take_slot(ring, packet);
    slot->kernarg = ring->slab + (block & (ring->slab_size - 1));
    slot->flags |= HS_SHARED | (timed ? HS_TIMED : 0);
    return ring->last_shared = ring->written;
}

uint64_t hs_write_wait(hs_ring *ring, hs_ring *other, uint64_t position) {
    hs_ring_observe(other, position, true);
    hs_packet wait = {
        .header = HS_HEADER(HS_PACKET_VENDOR), .setup = HS_WAIT, .wait = {other, position}};
    return hs_write(ring, (const char *)&wait, sizeof wait, 1, false);
}

void hs_publish(hs_ring *ring) {
    uint64_t first = ring->published + 1;
    ring->published = ring->written;
    ring->slab_published = ring->slab_head;
    ring->publish(ring, first, ring->written);
    /* The consumer read these lines last, so they are in its cache and not in ours. */
    hs_prefetch_to_write(hs_ring_slot(ring, ring->written + 2));
    hs_prefetch_to_write(ring->slab + ((ring->slab_head + 255) & -128 & (ring->slab_size - 1)));
}

void hs_release(hs_ring *ring, uint64_t position) {
    if (position <= ring->reaped) return;
    ring->reaped = position;
    ring->slab_tail = ring->slab_ends[(position - 1) & (ring->capacity - 1)];
}

uint64_t hs_completed(hs_ring *ring) { return hs_ring_completed(ring); }

void hs_wake_at(hs_ring *ring, uint64_t position) {
    atomic_store(&ring->wake_at, position);
    uint64_t completed = hs_ring_completed(ring);
    if (completed >= position)
        hs_ring_notify(ring, completed);
    else if (ring->watch)
        ring->watch(ring);
}

/* The consumer may need this very core, so the first yield comes early. The others are rare, since
 * in a sandbox each takes microseconds, during which the answer lies unread. */
bool hs_spin(hs_ring *ring, uint64_t position, uint64_t nanoseconds) {
    enum { YIELD_EVERY_NS = 16000 };
    uint64_t now = hs_nanoseconds(), deadline = now + nanoseconds, yield_at = now;
    if (ring->hurry) ring->hurry(ring, position);
    for (; now < deadline; now = hs_nanoseconds()) {
        bool attended = atomic_load_explicit(&ring->attended, memory_order_relaxed);
        for (int look = 0; look < (attended ? 1 : 64); look++) {
            if (hs_ring_completed(ring) >= position) return true;
            hs_pause();
        }
        if (attended) {
            ring->hurry(ring, position);
        } else if (now >= yield_at) {
            sched_yield();
            yield_at = now + YIELD_EVERY_NS;
        }
    }
    return hs_ring_completed(ring) >= position;
}

void hs_observe(hs_ring *ring, uint64_t position, bool observed) {
    hs_ring_observe(ring, position, observed);
}

bool hs_halted(hs_ring *ring) { return atomic_load(&ring->halted); }

/* One range serves for several, as a stop between them only costs a moment. */
void hs_recall(hs_ring *ring, uint64_t first, uint64_t last, uint64_t nanoseconds) {
    bool under_way = ring->recall_last > hs_ring_completed(ring);
    if (!under_way) ring->recall_at = hs_nanoseconds() + nanoseconds;
    if (!under_way || first < ring->recall_first) ring->recall_first = first;
    if (last > ring->recall_last) ring->recall_last = last;
}

uint64_t hs_stopped(hs_ring *ring) { return atomic_load(&ring->stopped); }

void hs_resume(hs_ring *ring) {
    ring->recall_last = 0;
    ring->stopped = 0;
    ring->resume(ring);
}

void hs_cancel(hs_ring *ring, uint64_t position) {
    *hs_ring_slot(ring, position) = (hs_packet){.header = HS_HEADER(HS_PACKET_BARRIER_AND)};
}

uint64_t hs_slab_used(hs_ring *ring) { return ring->slab_head - ring->slab_tail; }
