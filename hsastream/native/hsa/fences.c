/* The fences that one queue owes to what happened on the others. See fences.h.
 *
 * Work that depends on another queue's is published only once the host has seen that complete. So
 * the counters, read as it is sent, cover all that a packet may depend on. */
#include "fences.h"

/* Passes over the transfers of `other` that precede this queue's next packet. */
static bool pass_transfers(hs_hsa_queue *queue, const hs_hsa_queue *other, uint64_t *passed) {
    if (*passed == other->waiting_head) return false;
    uint64_t before = *passed, capacity = other->ring->capacity;
    uint64_t completed = other == queue ? HS_NEVER : hs_ring_completed(other->ring);
    if (other->waiting_head - *passed > capacity) *passed = other->waiting_head - capacity;
    while (*passed < other->waiting_head && other->waiting[*passed & (capacity - 1)] <= completed)
        ++*passed;
    return *passed != before;
}

bool hs_take_staleness(hs_hsa_queue *queue) {
    hs_fences *fences = &queue->fences;
    const hs_hsa_device *device = queue->device;
    atomic_store(&fences->suspect, false); /* first, so that no other thread's notice is lost */
    uint64_t outside_writes = atomic_load(&device->outside_writes);
    bool stale = fences->outside_writes != outside_writes, unfinished = false;
    fences->outside_writes = outside_writes;
    for (uint32_t index = 0; index < atomic_load(&device->queue_count); index++) {
        const hs_hsa_queue *other = device->queues[index];
        uint64_t *passed = &fences->peers[index].transfers;
        stale |= pass_transfers(queue, other, passed);
        unfinished |= *passed != other->waiting_head;
    }
    if (unfinished) atomic_store(&fences->suspect, true);
    return stale;
}

static void warn_queues(hs_hsa_device *device) {
    for (uint32_t index = 0; index < atomic_load(&device->queue_count); index++)
        atomic_store(&device->queues[index]->fences.suspect, true);
}

/* Whether a finished kernel of `other` may have left writes in L2 since we last released for it. */
static bool take_unreleased(const hs_hsa_queue *other, uint64_t *covered) {
    const hs_fences *theirs = &other->fences;
    if (theirs->unreleased <= *covered) return false;
    uint64_t completed = hs_ring_completed(other->ring);
    bool released = theirs->released > theirs->unreleased && theirs->released <= completed;
    bool owed = completed > *covered && !released;
    *covered = completed;
    return owed;
}

/* A transfer's target needs this as much as its source: a late write-back would overwrite it. */
uint16_t hs_transfer_fences(hs_hsa_queue *queue, uint64_t position) {
    hs_fences *fences = &queue->fences;
    hs_hsa_device *device = queue->device;
    bool owed = fences->unreleased > fences->released || position == fences->restarted;
    for (uint32_t index = 0; index < atomic_load(&device->queue_count); index++)
        if (device->queues[index] != queue)
            owed |= take_unreleased(device->queues[index], &fences->peers[index].released);
    if (owed) hs_note_release(fences, position);
    warn_queues(device);
    return owed ? HS_SYSTEM_FENCES : 0;
}

void hs_fences_restart(hs_hsa_queue *queue, uint64_t completed) {
    hs_fences *fences = &queue->fences;
    fences->restarted = completed + 1;
    fences->unreleased = completed;
    fences->released = 0;
    fences->acquired = fences->slab_acquired = 0;
    for (uint32_t index = 0; index < atomic_load(&queue->device->queue_count); index++)
        fences->peers[index] = (hs_peer){0};
    atomic_store(&fences->suspect, true);
}

void hs_hsa_device_acquire(hs_hsa_device *device) {
    atomic_fetch_add(&device->outside_writes, 1);
    warn_queues(device);
}

void hs_hsa_device_set_scope(hs_hsa_device *device, hs_hsa_scope least) {
    atomic_store(&device->least_scope, least);
}
