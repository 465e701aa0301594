#include "ring.h"
#include "api.h"
#include <pthread.h>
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

void hs_ring_reserve_for(hs_ring *ring, uint64_t thread) { ring->producer = thread; }

/* A block can be shared while it is this close behind the head, even once its launch is reaped. So
 * while a packet that shares one is in flight, this much behind the tail is kept as well. */
static uint64_t sharing_reach(const hs_ring *ring) { return ring->slab_size / 8; }

static bool has_slot(const hs_ring *ring) {
    if (ring->producer && ring->producer != (uint64_t)pthread_self()) return false;
    return ring->written - ring->reaped < ring->capacity;
}

static void take_slot(hs_ring *ring) {
    ring->slab_ends[ring->written++ & (ring->capacity - 1)] = ring->slab_head;
}

/* Takes the next slot with a slab block, or neither. The slab's size is a power of two. */
static char *reserve(hs_ring *ring, uint64_t size, uint64_t alignment) {
    uint64_t mask = ring->slab_size - 1;
    uint64_t start = (ring->slab_head + alignment - 1) & -alignment;
    if ((start & mask) + size > ring->slab_size) start = (start + mask) & ~mask;
    uint64_t kept = ring->last_shared > ring->reaped ? sharing_reach(ring) : 0;
    if (!has_slot(ring) || start + size - ring->slab_tail + kept > ring->slab_size) return NULL;
    ring->slab_head = start + size;
    take_slot(ring);
    return ring->slab + (start & mask);
}

static uint64_t publish(hs_ring *ring) {
    ring->publish(ring, ring->written, ring->written);
    return ring->written;
}

static hs_packet *write_packet(hs_ring *ring, const hs_plan *plan, char *kernarg) {
    hs_packet *packet = memcpy(hs_ring_slot(ring, ring->written), plan->image, sizeof *packet);
    if (HS_TYPE(packet->header) == HS_PACKET_DISPATCH) {
        packet->kernarg = kernarg;
        packet->kernarg_size = plan->kernarg_size;
    }
    return packet;
}

static hs_packet *write_dispatch(hs_ring *ring, const hs_plan *plan, const char *arguments) {
    char *kernarg = reserve(ring, plan->kernarg_size, plan->alignment);
    if (!kernarg) return NULL;
    memcpy(kernarg, arguments, plan->explicit_size);
    memcpy(kernarg + plan->explicit_size, plan->image + sizeof(hs_packet) + plan->explicit_size,
           plan->kernarg_size - plan->explicit_size);
    return write_packet(ring, plan, kernarg);
}

uint64_t hs_launch(hs_ring *ring, const hs_plan *plan, const char *arguments) {
    return write_dispatch(ring, plan, arguments) ? publish(ring) : 0;
}

uint64_t hs_launch_timed(hs_ring *ring, const hs_plan *plan, const char *arguments) {
    hs_packet *packet = write_dispatch(ring, plan, arguments);
    if (!packet) return 0;
    packet->flags |= HS_TIMED;
    return publish(ring);
}

uint64_t hs_launch_bound(hs_ring *ring, hs_bound *bound) {
    if (bound->ring == ring && ring->slab_head - bound->block <= sharing_reach(ring)) {
        if (!has_slot(ring)) return 0;
        take_slot(ring);
        char *kernarg = ring->slab + (bound->block & (ring->slab_size - 1));
        write_packet(ring, bound->plan, kernarg)->flags |= HS_SHARED;
        ring->last_shared = ring->written;
    } else {
        if (!write_dispatch(ring, bound->plan, bound->arguments)) return 0;
        bound->ring = ring;
        bound->block = ring->slab_head - bound->plan->kernarg_size;
    }
    return publish(ring);
}

uint64_t hs_launch_all(hs_ring *ring, const hs_plan *plans, uint64_t count) {
    uint64_t written = ring->written, slab_head = ring->slab_head;
    for (uint64_t index = 0; index < count; index++) {
        if (!write_dispatch(ring, &plans[index], "")) {
            ring->written = written;
            ring->slab_head = slab_head;
            return 0;
        }
    }
    ring->publish(ring, written + 1, ring->written);
    return ring->written;
}

static hs_packet *write_vendor(hs_ring *ring, enum hs_vendor_format format, bool timed) {
    hs_packet *packet = hs_ring_slot(ring, ring->written);
    *packet = (hs_packet){
        .header = HS_HEADER(HS_PACKET_VENDOR), .setup = format, .flags = timed ? HS_TIMED : 0};
    return packet;
}

uint64_t hs_copy(hs_ring *ring, uint64_t target, uint64_t source, uint64_t size, bool timed) {
    if (!reserve(ring, 0, 1)) return 0;
    hs_packet *packet = write_vendor(ring, HS_COPY, timed);
    packet->copy.target = target;
    packet->copy.source = source;
    packet->copy.size = size;
    if (!size) *packet = (hs_packet){HS_HEADER(HS_PACKET_BARRIER_AND), .flags = packet->flags};
    return publish(ring);
}

uint64_t hs_fill(hs_ring *ring, uint64_t target, uint64_t size, const char *pattern,
                 uint32_t pattern_size, bool timed) {
    if (!size) return hs_copy(ring, 0, 0, 0, timed);
    char *block = reserve(ring, pattern_size, 16);
    if (!block) return 0;
    hs_packet *packet = write_vendor(ring, HS_FILL, timed);
    packet->grid_size[0] = pattern_size;
    packet->fill.target = target;
    packet->fill.size = size;
    packet->fill.pattern = memcpy(block, pattern, pattern_size);
    return publish(ring);
}

uint64_t hs_wait(hs_ring *ring, hs_ring *other, uint64_t position) {
    if (!reserve(ring, 0, 1)) return 0;
    hs_packet *packet = write_vendor(ring, HS_WAIT, false);
    packet->wait.ring = other;
    packet->wait.position = position;
    return publish(ring);
}

uint64_t hs_reap(hs_ring *ring) {
    uint64_t completed = hs_ring_completed(ring);
    if (completed > ring->reaped) {
        ring->reaped = completed;
        ring->slab_tail = ring->slab_ends[(completed - 1) & (ring->capacity - 1)];
    }
    return ring->reaped;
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
    do {
        for (int look = 0; look < 64; look++) {
            if (hs_ring_completed(ring) >= position) return true;
            hs_pause();
        }
        if (now >= yield_at) {
            sched_yield();
            yield_at = now + YIELD_EVERY_NS;
        }
    } while ((now = hs_nanoseconds()) < deadline);
    return hs_ring_completed(ring) >= position;
}

bool hs_halted(hs_ring *ring) { return atomic_load(&ring->halted); }

void hs_cancel(hs_ring *ring, uint64_t position) {
    *hs_ring_slot(ring, position) = (hs_packet){.header = HS_HEADER(HS_PACKET_BARRIER_AND)};
}

uint64_t hs_slab_used(hs_ring *ring) { return ring->slab_head - ring->slab_tail; }
