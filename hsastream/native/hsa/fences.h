/* Chooses the fences of each packet. These are for the holder of `feeding`.
 *
 * A kernel that touches only device memory fences at agent scope, as HIP's do. That serves every
 * later kernel on any queue of this GPU. System scope writes back or invalidates the whole L2, and
 * is kept for those who do not go through it: the host, the copy engines and other libraries. */
#pragma once
#include "device.h"

#define HS_ACQUIRE_AGENT (1 << 9)
#define HS_ACQUIRE_SYSTEM (2 << 9)
#define HS_RELEASE_AGENT (1 << 11)
#define HS_RELEASE_SYSTEM (2 << 11)
#define HS_SYSTEM_FENCES (HS_ACQUIRE_SYSTEM | HS_RELEASE_SYSTEM)
#define HS_FENCE_BITS (15 << 9)

/* Whether the queue's next kernel could meet stale lines in L2. It must then acquire. */
bool hs_take_staleness(hs_hsa_queue *queue);
/* The fences of a barrier that must come before the transfer at this position, or 0 for none. */
uint16_t hs_transfer_fences(hs_hsa_queue *queue, uint64_t position);
/* Forgets the fences that were lost with a hardware queue. */
void hs_fences_restart(hs_hsa_queue *queue, uint64_t completed);

/* HIP has a system acquire between any two uses of a kernarg address, and so must we. A block is
 * last read within an eighth of a lap of being written, so one every half lap is enough. A blit's
 * block recurs with its slot. */
static inline bool hs_kernargs_recur(const hs_hsa_queue *queue, const hs_packet *packet,
                                     uint64_t position) {
    const hs_ring *ring = queue->ring;
    if (packet->flags & HS_BLIT) return position - queue->fences.acquired >= ring->capacity;
    uint64_t end = ring->slab_ends[hs_slot_index(queue, position)];
    return end - queue->fences.slab_acquired >= ring->slab_size / 2;
}

static inline void hs_note_release(hs_fences *fences, uint64_t position) {
    if (fences->released <= fences->unreleased) fences->released = position;
}

/* For a dispatch, or a packet that does nothing. */
static inline uint16_t hs_work_fences(hs_hsa_queue *queue, const hs_packet *packet,
                                      uint64_t position) {
    hs_fences *fences = &queue->fences;
    bool restarted = position == fences->restarted;
    if (HS_TYPE(packet->header) != HS_PACKET_DISPATCH && !restarted) return 0;
    const hs_hsa_device *device = queue->device;
    hs_hsa_scope least = atomic_load_explicit(&device->least_scope, memory_order_relaxed);
    bool release = restarted || packet->flags & HS_HOST_MEMORY || least == HS_HSA_SYSTEM;
    bool stale = atomic_load(&fences->suspect) && hs_take_staleness(queue);
    bool acquire = release || stale || least == HS_HSA_SYSTEM_ACQUIRE ||
                   hs_kernargs_recur(queue, packet, position);
    if (acquire) {
        fences->acquired = position;
        fences->slab_acquired = fences->slab_sent;
    }
    if (release)
        hs_note_release(fences, position);
    else
        fences->unreleased = position;
    return (acquire ? HS_ACQUIRE_SYSTEM : HS_ACQUIRE_AGENT) |
           (release ? HS_RELEASE_SYSTEM : HS_RELEASE_AGENT);
}
