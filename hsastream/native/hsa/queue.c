/* Joins a shadow ring to a hardware queue, and to another after a fault. The producer calls these.
 */
#include "fences.h"
#include <stdlib.h>
#include <string.h>

static void adopt(hs_hsa_queue *queue, uint64_t address) {
    rocr_queue *hardware = queue->hardware = (rocr_queue *)address;
    queue->packets = hardware->base_address;
    /* HSA_ALLOCATE_QUEUE_DEV_MEM puts them there. */
    queue->packets_on_device =
        hs_owner(queue->device, (uint64_t)queue->packets) == queue->device->agent;
    queue->traced = false;
    queue->mask = hardware->size - 1;
    queue->next_index = atomic_load(&hardware->write_dispatch_id);
    queue->doorbell = hardware->doorbell_signal;
}

hs_hsa_queue *hs_hsa_queue_create(hs_hsa_device *device, uint64_t ring, const hs_hsa_parts *parts) {
    uint64_t capacity = hs_hsa_ring_capacity(ring);
    size_t lists = 4 * capacity * sizeof(uint64_t) + device->most_queues * sizeof(hs_peer);
    size_t size = (sizeof(hs_hsa_queue) + lists + 63) & -(size_t)64;
    hs_hsa_queue *queue = aligned_alloc(64, size);
    if (!queue) return NULL;
    uint64_t *words = memset(queue + 1, 0, lists);
    /* No count of outside writes is HS_NEVER, so the first kernel acquires. */
    *queue = (hs_hsa_queue){.ring_doorbell = device->calls.hsa_signal_store_screlease,
                            .fences = {.outside_writes = HS_NEVER,
                                       .suspect = true,
                                       .peers = (hs_peer *)(words + 4 * capacity)},
                            .cooperative = words + 3 * capacity,
                            .parts = *parts,
                            .ring = (hs_ring *)ring,
                            .device = device,
                            .waiting = words,
                            .fill_starts = words + capacity,
                            .bells = (_Atomic uint64_t *)words + 2 * capacity,
                            .watched = HS_NEVER,
                            .refill = HS_NEVER};
    pthread_mutex_init(&queue->lock, NULL);
    return queue;
}

void hs_hsa_queue_destroy(hs_hsa_queue *queue) {
    pthread_mutex_destroy(&queue->lock);
    free(queue);
}

/* Each ring begins at another place in its slab, so that warps.h can tell its launches from those
 * of a ring that had the same addresses. */
static void stagger_slab(hs_ring *ring) {
    static _Atomic uint64_t rings;
    uint64_t start = rings++ * 256 % (ring->slab_size / 2);
    ring->slab_head = ring->slab_published = ring->slab_tail = start;
}

void hs_hsa_queue_attach(hs_hsa_queue *queue, uint64_t hardware) {
    adopt(queue, hardware);
    hs_ring *ring = queue->ring;
    stagger_slab(ring);
    ring->consumer = queue;
    ring->publish = hs_hsa_publish;
    ring->resume = hs_hsa_resume;
    ring->slow_to_publish = hs_needs_copy_engine;
    ring->watch = hs_watch;
    ring->counter = rocr_value(queue->parts.counter);
    ring->origin = atomic_load(ring->counter);
    ring->step = -1;
    hs_faults_add_queue(queue);
}

void hs_hsa_queue_restart(hs_hsa_queue *queue, uint64_t hardware, uint64_t completed) {
    hs_ring *ring = queue->ring;
    pthread_mutex_lock(&queue->device->feeding);
    const void *replaced = queue->hardware;
    adopt(queue, hardware);
    queue->sent = queue->published = completed;
    pthread_mutex_lock(&queue->lock);
    /* Tearing down the old queue may have signalled the packet that failed. */
    atomic_store(ring->counter, ring->origin - (int64_t)completed);
    queue->waiting_head = queue->waiting_tail; /* other queues count the transfers that started */
    queue->transfer.position = 0;
    for (uint64_t slot = 0; slot < ring->capacity; slot++)
        atomic_store(&queue->bells[slot], 0);
    hs_fences_restart(queue, completed);
    hs_children_restart(queue);
    hs_faults_clear(queue, replaced);
    pthread_mutex_unlock(&queue->lock);
    pthread_mutex_unlock(&queue->device->feeding);
    for (uint64_t position = completed + 1; position <= ring->written; position++)
        hs_hsa_publish(ring, position, position);
    hs_kick(queue->device);
}

bool hs_hsa_queue_was_traced(hs_hsa_queue *queue) { return queue->was_traced; }

bool hs_hsa_queue_gave_barrier(hs_hsa_queue *queue, uint64_t position) {
    return queue->cooperative[hs_slot_index(queue, position)] == position;
}

int hs_hsa_queue_ticks(hs_hsa_queue *queue, uint64_t position, uint64_t *ticks) {
    if (HS_TYPE(hs_ring_slot(queue->ring, position)->header) == HS_PACKET_VENDOR)
        return hs_transfer_ticks(queue, position, ticks);
    const hs_hsa_device *device = queue->device;
    return device->calls.hsa_amd_profiling_get_dispatch_time(
        device->agent, hs_stamp_signal(queue, position), ticks);
}

bool hs_hsa_ring_halted(uint64_t ring) { return atomic_load(&((hs_ring *)ring)->halted); }

uint64_t hs_hsa_ring_capacity(uint64_t ring) { return ((hs_ring *)ring)->capacity; }

uint64_t hs_hsa_ring_slab_size(uint64_t ring) { return ((hs_ring *)ring)->slab_size; }

uint64_t hs_hsa_ring_completed(uint64_t ring) { return hs_ring_completed((hs_ring *)ring); }
