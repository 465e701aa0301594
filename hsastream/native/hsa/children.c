/* Holds a hardware queue for a kernel that enqueues others, and runs them there in rounds.
 *
 * Only the ring's producer calls these. A parent is sent without its counter, and what follows it
 * stays in the shadow ring until `finish`. A barrier ends each round and wakes the event loop, so
 * the hardware queue is empty when the next is sent. A ring has our `publish` only while a parent
 * is expected or running. */
#include "packets.h"

/* Marks a parent's template, above the fields of PATCH_BITS. See backends/hsa/entry.py. */
#define PARENT (1ull << 63)

/* All fences are of system scope: between rounds the host reads and changes the device queue. */
static void end_round(hs_hsa_queue *queue) {
    queue->children.due--;
    submit_barrier(queue, 0, HS_SYSTEM_FENCES, queue->children.signal);
    ring_doorbell(queue);
}

static bool is_parent(const hs_packet *packet) {
    return HS_TYPE(packet->header) == HS_PACKET_DISPATCH && packet->completion_signal & PARENT;
}

static void publish(hs_ring *ring, uint64_t first, uint64_t last) {
    hs_hsa_queue *queue = ring->consumer;
    if (queue->children.parent) return;
    uint64_t position = first;
    while (position <= last && !is_parent(hs_ring_slot(ring, position)))
        position++;
    if (position > first) hs_publish_plain(ring, first, position - 1);
    if (position > last) {
        if (last >= queue->children.expected) ring->publish = hs_publish_plain;
        return;
    }
    hs_packet *packet = hs_ring_slot(ring, position);
    packet->flags |= HS_HOST_MEMORY;
    /* The blocks of the positions that are held have yet to be placed. */
    queue->fences.slab_published = ring->slab_ends[hs_slot_index(queue, position)];
    place_kernargs(queue, position, position);
    atomic_store_explicit(&queue->sent, position, memory_order_relaxed);
    begin_packets(queue);
    submit_work(queue, packet, position, hs_stamp_signal(queue, position));
    queue->children.parent = position;
    end_round(queue);
}

void hs_hsa_children_attach(hs_hsa_queue *queue, uint64_t signal) {
    atomic_store(&queue->children.signal, signal);
    hs_kick(queue->device);
}

void hs_hsa_children_expect(hs_hsa_queue *queue, uint64_t position) {
    queue->children.expected = position;
    queue->ring->publish = publish;
}

uint64_t hs_hsa_children_due(hs_hsa_queue *queue) {
    const hs_children *children = &queue->children;
    if (!children->parent || atomic_load(&queue->ring->halted)) return 0;
    return atomic_load(rocr_value(children->signal)) == children->due ? children->parent : 0;
}

void hs_hsa_children_run(hs_hsa_queue *queue, const char *packets, const uint64_t *signals,
                         uint32_t count) {
    begin_packets(queue);
    for (uint32_t index = 0; index < count; index++) {
        hs_packet packet;
        memcpy(&packet, packets + index * sizeof packet, sizeof packet);
        packet.header = HS_HEADER(HS_PACKET_DISPATCH);
        patch_queue_arguments(queue, &packet);
        atomic_store_explicit(rocr_value(signals[index]), 1, memory_order_relaxed);
        write_header(queue, write_body(queue, &packet, signals[index]), &packet, HS_SYSTEM_FENCES);
    }
    end_round(queue);
}

void hs_hsa_children_finish(hs_hsa_queue *queue) {
    hs_ring *ring = queue->ring;
    uint64_t position = queue->children.parent;
    queue->children.parent = 0;
    submit_barrier(queue, 0, 0, queue->parts.counter);
    submit_bell(queue, position);
    ring_doorbell(queue);
    publish(ring, position + 1, ring->published);
    /* No bell could be added during the hold. */
    if (atomic_load(&ring->wake_at) == ring->published) hs_add_bell(queue);
    hs_kick(queue->device);
}

void hs_children_restart(hs_hsa_queue *queue) {
    hs_children *children = &queue->children;
    children->parent = 0;
    if (children->signal) children->due = atomic_load(rocr_value(children->signal));
}

int hs_hsa_children_ticks(hs_hsa_queue *queue, uint64_t signal, uint64_t *ticks) {
    const hs_hsa_device *device = queue->device;
    return device->calls.hsa_amd_profiling_get_dispatch_time(device->agent, signal, ticks);
}

static bool is_known(const hs_hsa_device *device, uint64_t address) {
    rocr_pointer_info info = {.size = sizeof info};
    int status = device->calls.hsa_amd_pointer_info(address, &info, NULL, NULL, NULL);
    return status == ROCR_STATUS_SUCCESS && info.type;
}

bool hs_hsa_children_reach(hs_hsa_queue *queue, uint64_t address, uint64_t size) {
    return is_known(queue->device, address) && is_known(queue->device, address + size - 1);
}

void hs_hsa_children_acquire(hs_hsa_queue *queue) { hs_hsa_device_acquire(queue->device); }
